/* ggkit quantize: each option adds a stage to the input's plan, and one pass then writes it. */
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "cli/cli.h"
#include "cli/quantize_report.h"
#include "format/gguf.h"
#include "migrate/migrate.h"
#include "quantize/lora.h"
#include "quantize/surgery.h"
#include "tools/open.h"
#include "tools/quantize.h"

static const cli_option type_options[] = {
    {"--output-tensor-type", CLI_TEXT, "TYPE", "type of the output tensor, or of an embedding that serves as one"},
    {"--token-embedding-type", CLI_TEXT, "TYPE", "type of the token embedding"},
    {"--leave-output-tensor", CLI_FLAG, NULL, "keep the output tensor as it is"},
    {"--tensor-type", CLI_TEXT, "REGEX=TYPE", "type of the matrices whose names match (repeatable; the first wins)"},
    {"--recipe", CLI_PATH, "FILE", "more such rules, one on each line"},
    {"--tensor-type-file", CLI_PATH, "FILE", "more such rules, with any white space between them"},
    {"--save-recipe", CLI_PATH, "FILE", "write the types chosen, in the form that --recipe reads"},
    {"--pure", CLI_FLAG, NULL, "use the recipe's base type without its exceptions"},
    {"--allow-requantize", CLI_FLAG, NULL, "round tensors that are already quantized to another type"},
    {"--imatrix", CLI_PATH, "FILE", "importance matrix from `ggkit imatrix` or llama-imatrix"},
    {"--include-weights", CLI_TEXT, "TEXT", "use the matrix only for tensors with TEXT in their names (repeatable)"},
    {"--exclude-weights", CLI_TEXT, "TEXT", "do not use the matrix for those tensors (repeatable)"},
    {0},
};

static const cli_option model_options[] = {
    {"--take", CLI_TEXT, "REGEX=FILE", "take the matching tensors from another file of the model (repeatable)"},
    {"--lora", CLI_PATH, "ADAPTER[:SCALE]", "merge a ggla or GGUF adapter (repeatable)"},
    {"--untie", CLI_FLAG, NULL, "give a model with tied embeddings an output tensor of its own"},
    {"--prune-layers", CLI_TEXT, "N,N,...", "leave out these layers, counted from 0"},
    {"--override-kv", CLI_TEXT, "KEY=TYPE:VALUE", "set a metadata key (repeatable)"},
    {"--keep-split", CLI_FLAG, NULL, "write as many parts as IN has"},
    {"--dry-run", CLI_FLAG, NULL, "show each tensor's type and the size, and write no model"},
    {"--json", CLI_FLAG, NULL, "report as JSON, with each tensor's error"},
    {0},
};

typedef struct {
    const cli_args *args;
    gk_arena arena;
    const char *output; /* NULL for a dry run. */
    const gk_recipe *recipe;
    gk_write_options write;
    gk_rules rules;
    gk_plan *plan;
    gk_imatrix *imatrix;
    bool *taken;
    gk_choice *choices;
} job;

/* "models/x-f16.gguf" gives "models/x-Q4_K_M.gguf". */
static const char *default_output(gk_arena *arena, const char *input, const gk_recipe *recipe) {
    static const char *const endings[] = {".gguf", ".bin", ".safetensors", ".pth", "-f16", "-bf16", "-f32"};
    gk_str stem = gk_cstr(input);
    if (gk_str_starts(stem, "hf:")) {
        stem.len = strcspn(input, "@");
        stem = gk_cstr(gk_path_name(gk_arena_str(arena, stem).ptr));
    }
    while (stem.len > 1 && gk_str_ends(stem, "/"))
        stem.len--;
    for (size_t i = 0; i < GK_COUNT(endings); i++) {
        size_t len = strlen(endings[i]);
        if (stem.len > len && strncasecmp(stem.ptr + stem.len - len, endings[i], len) == 0)
            stem.len -= len;
    }
    return gk_arena_printf(arena, "%.*s%s-%s.gguf", (int)stem.len, stem.ptr, gk_str_ends(stem, ".") ? "/model" : "",
                           recipe ? recipe->name : "COPY")
        .ptr;
}

static bool has_any(const cli_args *args, const char *const *names) {
    while (*names && !cli_has(args, *names))
        names++;
    return *names != NULL;
}

/* IN [OUT] TYPE [THREADS], where other options may say enough to do without TYPE. */
static gk_status read_operands(job *j, gk_error *err) {
    static const char *const changes[] = {"--recipe", "--tensor-type-file", "--take", "--lora", NULL};
    const char *first = cli_operand(j->args, 1);
    bool first_is_type = first && gk_recipe_find(first, &j->recipe, err) == GK_OK;
    int next = first_is_type ? 2 : 3;
    if (first && !first_is_type && !cli_operand(j->args, 2) && !strpbrk(first, "./"))
        return GK_ERR_ARGUMENT; /* A mistyped type, not a file. */
    if (!first_is_type) {
        j->output = first;
        if (cli_operand(j->args, 2))
            GK_TRY(gk_recipe_find(cli_operand(j->args, 2), &j->recipe, err));
        else if (!has_any(j->args, changes))
            return gk_fail(err, GK_ERR_ARGUMENT, "no TYPE given; add one such as Q4_K_M, or COPY to keep the types");
    }
    const char *threads = cli_operand(j->args, next);
    if (threads) {
        char *end;
        long count = strtol(threads, &end, 10);
        if (end == threads || *end || count < 0 || count > 4096 || cli_operand(j->args, next + 1))
            return gk_fail(err, GK_ERR_ARGUMENT, "'%s' is out of place; only a number of threads may follow TYPE",
                           cli_operand(j->args, cli_operand_count(j->args) - 1));
        j->write.threads = (int)count;
    }
    if (cli_has(j->args, "--dry-run"))
        j->output = NULL;
    else if (!j->output)
        j->output = default_output(&j->arena, cli_operand(j->args, 0), j->recipe);
    return gk_arena_check(&j->arena, err);
}

static gk_status add_flag_rule(job *j, const char *flag, const char *pattern, gk_error *err) {
    if (!cli_has(j->args, flag))
        return GK_OK;
    const char *type = strcmp(flag, "--leave-output-tensor") == 0 ? "COPY" : cli_text(j->args, flag, "");
    return gk_rules_add(&j->rules, gk_cstr(pattern), gk_cstr(type), flag, err);
}

/* From the most particular option to the least. */
static gk_status read_rules(job *j, gk_error *err) {
    const char *text;
    j->rules.arena = &j->arena;
    GK_TRY(add_flag_rule(j, "--output-tensor-type", "^output\\.weight$", err));
    GK_TRY(add_flag_rule(j, "--leave-output-tensor", "^output\\.weight$", err));
    GK_TRY(add_flag_rule(j, "--token-embedding-type", "^(per_layer_)?token_embd\\.weight$", err));
    for (int i = 0; (text = cli_nth(j->args, "--tensor-type", i)); i++)
        GK_TRY(gk_rules_parse(&j->rules, gk_cstr(text), "--tensor-type", err));
    for (int i = 0; (text = cli_nth(j->args, "--recipe", i)); i++)
        GK_TRY(gk_rules_read(&j->rules, text, false, err));
    for (int i = 0; (text = cli_nth(j->args, "--tensor-type-file", i)); i++)
        GK_TRY(gk_rules_read(&j->rules, text, true, err));
    return GK_OK;
}

static gk_status open_source(job *j, const char *source, gk_plan **out, gk_error *err) {
    const char *path;
    GK_TRY(cli_resolve_source(&j->arena, source, false, &path, err));
    GK_TRY(gk_open_model(path, out, err));
    cli_print_notes(*out);
    (*out)->note_count = 0;
    return GK_OK;
}

static gk_status open_model(job *j, gk_error *err) {
    GK_TRY(open_source(j, cli_operand(j->args, 0), &j->plan, err));
    if (cli_has(j->args, "--untie"))
        GK_TRY(gk_untie_output(j->plan, err));
    j->taken = GK_NEW(&j->arena, bool, j->plan->tensor_count);
    const char *text;
    for (int i = 0; (text = cli_nth(j->args, "--take", i)); i++) {
        const char *equals = strchr(text, '=');
        if (!equals || equals == text || !equals[1])
            return gk_fail(err, GK_ERR_ARGUMENT, "--take: '%s' lacks a pattern or a file; write REGEX=FILE", text);
        const char *pattern = gk_arena_str(&j->arena, (gk_str){text, (size_t)(equals - text)}).ptr;
        gk_plan *donor;
        GK_TRY(gk_arena_check(&j->arena, err));
        GK_TRY(open_source(j, equals + 1, &donor, err));
        GK_TRY(gk_take_tensors(j->plan, pattern, donor, j->taken, err));
    }
    return gk_arena_check(&j->arena, err);
}

static gk_status open_imatrix(job *j, gk_error *err) {
    bool include = cli_has(j->args, "--include-weights"), exclude = cli_has(j->args, "--exclude-weights");
    const char *path = cli_text(j->args, "--imatrix", NULL),
               *flag = include ? "--include-weights" : "--exclude-weights";
    if (include && exclude)
        return gk_fail(err, GK_ERR_ARGUMENT, "--include-weights and --exclude-weights conflict; give one of them");
    if (!path)
        return include || exclude ? gk_fail(err, GK_ERR_ARGUMENT, "%s has nothing to act on; add --imatrix", flag)
                                  : GK_OK;
    GK_TRY(gk_imatrix_open(path, &j->imatrix, err));
    size_t count = 0;
    while (cli_nth(j->args, flag, (int)count))
        count++;
    const char **parts = GK_NEW(&j->arena, const char *, count);
    if (!parts)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        parts[i] = cli_nth(j->args, flag, (int)i);
    return gk_imatrix_select(j->imatrix, parts, count, include, err);
}

static gk_status merge_adapters(job *j, gk_error *err) {
    const char *text;
    for (int i = 0; (text = cli_nth(j->args, "--lora", i)); i++) {
        const char *colon = gk_path_exists(text) ? NULL : strrchr(text, ':');
        char *end = NULL;
        float scale = colon ? strtof(colon + 1, &end) : 1;
        if (colon && (end == colon + 1 || *end || !isfinite(scale)))
            return gk_fail(err, GK_ERR_ARGUMENT, "--lora: '%s' is no file, and '%s' no scale; write ADAPTER:0.5", text,
                           colon + 1);
        const char *path = colon ? gk_arena_str(&j->arena, (gk_str){text, (size_t)(colon - text)}).ptr : text;
        gk_plan *adapter;
        GK_TRY(gk_arena_check(&j->arena, err));
        GK_TRY(gk_migrate_open_adapter(path, j->plan, &adapter, err));
        cli_print_notes(adapter);
        GK_TRY(gk_lora_merge(j->plan, adapter, scale, err));
    }
    return GK_OK;
}

static gk_status choose_types(job *j, gk_error *err) {
    gk_choose_options options = {j->recipe, cli_has(j->args, "--pure"), j->imatrix != NULL, &j->rules, j->taken};
    return gk_choose_types(j->plan, &options, &j->choices, err);
}

/* The files beside the model that were read count among its inputs, so that no output replaces one. */
static gk_status check_outputs(job *j, gk_error *err) {
    static const char *const flags[] = {"--imatrix", "--recipe", "--tensor-type-file"};
    const char *path, *recipe = cli_text(j->args, "--save-recipe", NULL);
    const gk_source *source;
    for (size_t f = 0; f < GK_COUNT(flags); f++)
        for (int i = 0; (path = cli_nth(j->args, flags[f], i)); i++)
            if (gk_plan_open_source(j->plan, path, &source, err) == GK_ERR_MEMORY) /* A pipe needs no protection. */
                return GK_ERR_MEMORY;
    if (recipe && j->output && strcmp(recipe, j->output) == 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: is both the model and --save-recipe; name two files", recipe);
    if (recipe)
        GK_TRY(gk_outfile_check(recipe, j->plan, j->write.overwrite, err));
    bool in_parts = j->write.split_max_bytes || (cli_has(j->args, "--keep-split") && j->plan->origin.parts > 1);
    return j->output && !in_parts ? gk_outfile_check(j->output, j->plan, j->write.overwrite, err) : GK_OK;
}

static gk_status save_recipe(const job *j, const char *path, gk_error *err) {
    gk_buf text = {0};
    gk_buf_printf(&text, "# Tensor types for `ggkit quantize IN OUT --recipe FILE`.\n");
    for (size_t i = 0; i < j->plan->tensor_count; i++)
        if (gk_is_quantized_by_recipes(&j->plan->tensors[i]) || j->choices[i].type != j->choices[i].from)
            gk_rule_format(&text, j->plan->tensors[i].name, j->choices[i].type);
    gk_status status =
        text.failed ? gk_fail_memory(err) : gk_outfile_save(path, j->plan, j->write.overwrite, gk_buf_str(&text), err);
    gk_buf_free(&text);
    return status;
}

static gk_status build_plan(job *j, gk_error *err) {
    const char *text;
    GK_TRY(choose_types(j, err));
    GK_TRY(merge_adapters(j, err));
    GK_TRY(check_outputs(j, err));
    gk_quantize_options options = {j->recipe, j->imatrix, cli_has(j->args, "--allow-requantize")};
    GK_TRY(gk_quantize_apply(j->plan, j->choices, &options, err));
    if ((text = cli_text(j->args, "--prune-layers", NULL)))
        GK_TRY(gk_prune_layers(j->plan, text, j->choices, err));
    for (int i = 0; (text = cli_nth(j->args, "--override-kv", i)); i++)
        GK_TRY(gk_meta_assign(&j->plan->meta, text, err));
    return gk_arena_check(&j->plan->arena, err);
}

static gk_status quantize(job *j, gk_error *err) {
    GK_TRY(read_operands(j, err));
    GK_TRY(read_rules(j, err));
    GK_TRY(open_imatrix(j, err));
    GK_TRY(open_model(j, err));
    GK_TRY(build_plan(j, err));
    cli_print_notes(j->plan);
    size_t parts = (size_t)j->plan->origin.parts;
    if (cli_has(j->args, "--keep-split") && parts > 1)
        j->write.split_max_tensors = (j->plan->tensor_count + parts - 1) / parts;
    if (j->output)
        GK_TRY(gk_gguf_write(j->plan, j->output, &j->write, err));
    const char *recipe = cli_text(j->args, "--save-recipe", NULL);
    return recipe ? save_recipe(j, recipe, err) : GK_OK;
}

static int run(const cli_args *args) {
    job j = {.args = args, .write = cli_write_options(args)};
    gk_error err;
    int status = quantize(&j, &err) == GK_OK ? cli_quantize_report(j.plan, j.choices, j.output, cli_has(args, "--json"))
                                             : cli_fail(&err);
    gk_plan_free(j.plan);
    gk_imatrix_free(j.imatrix);
    gk_arena_free(&j.arena);
    return status;
}

const cli_command cli_quantize = {
    .name = "quantize",
    .operands = "IN [OUT] TYPE [THREADS]",
    .summary = "make a smaller model, with any type for any tensor",
    .details = "IN is a GGUF, an old .bin file, a checkpoint folder or hf:ORG/REPO. Without OUT,\n"
               "model-f16.gguf becomes model-TYPE.gguf. TYPE, in any letter case, is one of:\n"
               "\n"
               "  Q2_K_S Q2_K Q3_K_S Q3_K_M Q3_K_L IQ4_XS IQ4_NL Q4_0 Q4_1 Q4_K_S Q4_K_M\n"
               "  Q5_0 Q5_1 Q5_K_S Q5_K_M Q6_K Q8_0 F16 BF16 F32 COPY\n"
               "\n"
               "Examples:\n"
               "  ggkit quantize model-f16.gguf Q4_K_M\n"
               "  ggkit quantize model-f16.gguf out.gguf Q4_0 --output-tensor-type f16\n"
               "  ggkit quantize model-f16.gguf Q4_K_S --tensor-type 'ffn_down=q6_k' --dry-run\n"
               "  ggkit quantize old-q4_0.bin out.gguf --take '^output.weight=old-f16.bin'",
    .options = {type_options, model_options, cli_write_table},
    .min_operands = 1,
    .max_operands = 4,
    .run = run,
};
