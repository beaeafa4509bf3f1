/* ggkit quantize: its options, operands and rules. */
#include "cli/quantize.h"

#include <stdlib.h>
#include <strings.h>

#include "cli/calibrate.h"
#include "format/gguf.h"

static const cli_option type_options[] = {
    {"--output-tensor-type", CLI_TEXT, "TYPE", "type of the output tensor, or of an embedding that serves as one"},
    {"--token-embedding-type", CLI_TEXT, "TYPE", "type of the token embedding"},
    {"--leave-output-tensor", CLI_FLAG, NULL, "keep the output tensor as it is"},
    {"--tensor-type", CLI_TEXT, "REGEX=TYPE", "type of the matrices whose names match (repeatable; the first wins)"},
    {"--recipe", CLI_PATH, "FILE", "more such rules, one on each line"},
    {"--tensor-type-file", CLI_PATH, "FILE", "more such rules, with any white space between them"},
    {"--save-recipe", CLI_OUTPUT, "FILE", "write the types chosen, in the form that --recipe reads"},
    {"--pure", CLI_FLAG, NULL, "use the recipe's base type without its exceptions"},
    {"--allow-requantize", CLI_FLAG, NULL, "round tensors that are already quantized to another type"},
    {"--imatrix", CLI_PATH, "FILE", "importance matrix from `ggkit imatrix` or llama-imatrix"},
    {"--calibrate", CLI_PATH, "TEXT", "collect the importance matrix from this text first"},
    {"--target-size", CLI_SIZE, "SIZE", "in place of TYPE, choose the best mix for a file of this size, such as 4.2G"},
    {"--target-bpw", CLI_REAL, "BITS", "the same for this many bits per weight", 0, 32},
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
    {"--max-buffer-size", CLI_TEXT, "N", "ignored, for llama-quantize's sake: memory use is always small"},
    {"--dry-run", CLI_FLAG, NULL, "show each tensor's type and the size, and write no model"},
    {"--json", CLI_FLAG, NULL, "report as JSON, with each tensor's error"},
    {0},
};

/* "models/x-f16.gguf" gives "models/x-Q4_K_M.gguf". */
static const char *default_output(gk_arena *arena, const char *input, const char *label) {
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
                           label)
        .ptr;
}

static bool has_any(const cli_args *args, const char *const *names) {
    while (*names && !cli_has(args, *names))
        names++;
    return *names != NULL;
}

/* IN [OUT] TYPE [THREADS], where other options may say enough to do without TYPE. */
static gk_status read_operands(cli_quantize_job *j, gk_error *err) {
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
        else if (!j->mix && !has_any(j->args, changes))
            return gk_fail(err, GK_ERR_ARGUMENT, "no TYPE given; add one such as Q4_K_M, or COPY to keep the types");
    }
    const char *threads = cli_operand(j->args, next);
    if (threads) {
        char *end;
        long count = strtol(threads, &end, 10);
        if (end == threads || *end || count < 0 || count > 4096 || cli_operand(j->args, next + 1))
            return gk_fail(err, GK_ERR_ARGUMENT, "'%s' is out of place; only a number of threads may follow TYPE",
                           cli_operand(j->args, cli_operand_count(j->args) - 1));
        if (cli_has(j->args, "--threads") && count != j->write.threads)
            return gk_fail(err, GK_ERR_ARGUMENT, "THREADS and --threads conflict; give one of them");
        j->write.threads = (int)count;
    }
    if (cli_has(j->args, "--dry-run"))
        j->output = NULL;
    else if (!j->output)
        j->output = default_output(&j->arena, cli_operand(j->args, 0),
                                   j->recipe ? j->recipe->name
                                   : j->mix  ? "MIX"
                                             : "COPY");
    return gk_arena_check(&j->arena, err);
}

static gk_status check_options(const cli_quantize_job *j, gk_error *err) {
    static const char *const conflicts[][2] = {
        {"--include-weights", "--exclude-weights"},
        {"--imatrix", "--calibrate"},
        {"--target-size", "--target-bpw"},
        {"--target-size", "--prune-layers"},
        {"--target-bpw", "--prune-layers"},
        {"--target-size", "--pure"},
        {"--target-bpw", "--pure"},
        {"--keep-split", "--split-max-size"},
    };
    static const char *const need_imatrix[] = {"--include-weights", "--exclude-weights", "--target-size",
                                               "--target-bpw"};
    static const char *const need_text[] = {"--chunks", "--band", "--gradient-tokens"};
    static const char *const single[] = {"--imatrix", "--calibrate", "--prune-layers", "--save-recipe"};
    for (size_t i = 0; i < GK_COUNT(need_text); i++)
        if (cli_has(j->args, need_text[i]) && !cli_has(j->args, "--calibrate"))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s applies to --calibrate TEXT; add that, or leave it out",
                           need_text[i]);
    for (size_t i = 0; i < GK_COUNT(single); i++)
        if (cli_nth(j->args, single[i], 1))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s is given twice; give it once", single[i]);
    for (size_t i = 0; i < GK_COUNT(conflicts); i++)
        if (cli_has(j->args, conflicts[i][0]) && cli_has(j->args, conflicts[i][1]))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s and %s conflict; give one of them", conflicts[i][0],
                           conflicts[i][1]);
    for (size_t i = 0; i < GK_COUNT(need_imatrix); i++)
        if (cli_has(j->args, need_imatrix[i]) && !cli_has(j->args, "--imatrix") && !cli_has(j->args, "--calibrate"))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s needs calibration; add --calibrate TEXT or --imatrix FILE",
                           need_imatrix[i]);
    if (j->mix && j->recipe)
        return gk_fail(err, GK_ERR_ARGUMENT, "a target size chooses the types itself; leave out %s", j->recipe->name);
    return GK_OK;
}

/* Scripts pass these to every command or for every type, and the result is what they mean. */
static void note_idle_options(const cli_quantize_job *j) {
    static const char *const for_running[] = {"--ctx-size", "--gpu-layers", "--device"};
    for (size_t i = 0; i < GK_COUNT(for_running); i++)
        if (cli_has(j->args, for_running[i]) && !cli_has(j->args, "--calibrate"))
            cli_note("note: %s has no effect without --calibrate", for_running[i]);
    if (cli_has(j->args, "--gradient-tokens") && !j->mix)
        cli_note("note: --gradient-tokens has no effect without a target size");
    if (cli_has(j->args, "--pure") && !j->recipe)
        cli_note("note: --pure has no effect without a recipe");
}

static gk_status add_flag_rule(cli_quantize_job *j, const char *flag, const char *pattern, gk_error *err) {
    if (!cli_has(j->args, flag))
        return GK_OK;
    const char *type = strcmp(flag, "--leave-output-tensor") == 0 ? "COPY" : cli_text(j->args, flag, "");
    return gk_rules_add(&j->rules, gk_cstr(pattern), gk_cstr(type), flag, err);
}

/* From the most particular option to the least. */
static gk_status read_rules(cli_quantize_job *j, gk_error *err) {
    const char *text;
    j->rules.arena = &j->arena;
    GK_TRY(add_flag_rule(j, "--output-tensor-type", "^output\\.weight$", err));
    GK_TRY(add_flag_rule(j, "--leave-output-tensor", "^output\\.weight$", err));
    GK_TRY(add_flag_rule(j, "--token-embedding-type", "^(per_layer_)?token_embd\\.weight$", err));
    for (int at = 0; (text = cli_next(j->args, "--tensor-type", &at));)
        GK_TRY(gk_rules_parse(&j->rules, gk_cstr(text), gk_arena_printf(&j->arena, "--tensor-type %s", text).ptr, err));
    for (int i = 0; (text = cli_nth(j->args, "--recipe", i)); i++)
        GK_TRY(gk_rules_read(&j->rules, text, false, err));
    for (int i = 0; (text = cli_nth(j->args, "--tensor-type-file", i)); i++)
        GK_TRY(gk_rules_read(&j->rules, text, true, err));
    return GK_OK;
}

static gk_status write_recipe(const cli_quantize_job *j, const char *path, gk_outfile **file, gk_error *err) {
    gk_buf text = {0};
    gk_buf_printf(&text, "# Tensor types for `ggkit quantize IN OUT --recipe FILE`.\n");
    for (size_t i = 0; i < j->plan->tensor_count; i++)
        if (gk_is_quantized_by_recipes(j->plan, &j->plan->tensors[i]) || j->choices[i].type != j->choices[i].from)
            gk_rule_format(&text, j->plan->tensors[i].name, j->choices[i].type);
    gk_output output = gk_output_for(path, GK_KIND_OTHER, j->plan, &j->write);
    gk_status status = text.failed ? gk_fail_memory(err) : gk_outfile_create(&output, text.len, file, err);
    if (status == GK_OK)
        status = gk_outfile_write(*file, 0, text.data, text.len, err);
    gk_buf_free(&text);
    return status;
}

/* The recipe gets its name only if the model does. */
static gk_status write_outputs(cli_quantize_job *j, gk_error *err) {
    GK_TRY(cli_quantize_prepare_report(j, err));
    const char *recipe_path = cli_text(j->args, "--save-recipe", NULL);
    size_t parts = (size_t)j->plan->origin.parts;
    if (cli_has(j->args, "--keep-split") && parts > 1)
        j->write.split_parts = parts;
    gk_outfile *recipe = NULL;
    gk_status status = recipe_path ? write_recipe(j, recipe_path, &recipe, err) : GK_OK;
    if (status == GK_OK && j->output)
        status = gk_gguf_write(j->plan, j->output, &j->write, err);
    if (status == GK_OK && recipe)
        status = gk_outfile_commit(recipe, err);
    gk_outfile_close(recipe);
    return status;
}

static gk_status quantize(cli_quantize_job *j, gk_error *err) {
    GK_TRY(read_operands(j, err));
    GK_TRY(check_options(j, err));
    note_idle_options(j);
    GK_TRY(read_rules(j, err));
    GK_TRY(cli_quantize_plan(j, err));
    cli_print_notes(j->plan);
    if (j->output || j->mix) { /* A mix has seen the ranges already. */
        gk_status status = write_outputs(j, err);
        if (!gk_stopped_at_range(status, j->plan, j->choices))
            return status;
    }
    GK_TRY(gk_keep_out_of_range(j->plan, j->choices, &j->write, err));
    return write_outputs(j, err);
}

static int run(const cli_args *args) {
    cli_quantize_job j = {.args = args, .write = cli_write_options(args)};
    j.mix = cli_has(args, "--target-size") || cli_has(args, "--target-bpw");
    gk_error err;
    int status = quantize(&j, &err) == GK_OK ? cli_quantize_report(&j) : cli_fail(&err);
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
               "  ggkit quantize model-f16.gguf out.gguf --target-size 4.2G --calibrate text.txt\n"
               "  ggkit quantize old-q4_0.bin out.gguf --take '^output.weight=old-f16.bin'",
    .options = {type_options, model_options, cli_calibrate_table, cli_write_table},
    .min_operands = 1,
    .max_operands = 4,
    .run = run,
};
