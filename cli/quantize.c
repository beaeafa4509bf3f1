/* ggkit quantize: its options, operands and rules. */
#include <stdlib.h>
#include <strings.h>

#include "api/quantize.h"
#include "cli/model.h"
#include "cli/report.h"

typedef struct {
    const cli_args *args;
    gk_arena *arena;
    gk_quantize_job job;
    gk_quantize_set set; /* Empty unless several types are named. */
    const char *folder;  /* OUT, if that is one. */
    gk_rules rules;
    gk_calibration calibration;
} request;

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
    {"--lora", CLI_PATH, "ADAPTER[:SCALE]", "merge an adapter: GGUF, ggla or a PEFT folder (repeatable)"},
    {"--lora-scaled", CLI_PATH, "ADAPTER:SCALE", "the same, as llama.cpp spells it"},
    {"--untie", CLI_FLAG, NULL, "give a model with tied embeddings an output tensor of its own"},
    {"--prune-layers", CLI_TEXT, "N,N,...", "leave out these layers, counted from 0"},
    {"--override-kv", CLI_TEXT, "KEY=TYPE:VALUE", "set a metadata key (repeatable)"},
    {"--keep-split", CLI_FLAG, NULL, "write as many parts as IN has"},
    {"--max-buffer-size", CLI_TEXT, "N", "ignored, for llama-quantize's sake: memory use is always small"},
    {"--dry-run", CLI_FLAG, NULL, "show each tensor's type and the size, and write no model"},
    {"--json", CLI_FLAG, NULL, "report as JSON, with each tensor's error"},
    {0},
};

/* A mix is called by its target, since the name is checked before the types are chosen. */
static const char *label_of(const request *r, const gk_recipe *recipe) {
    if (recipe || !r->job.mix)
        return recipe ? recipe->name : "COPY";
    if (!r->job.target_bytes)
        return gk_arena_printf(r->arena, "MIX-%gbpw", r->job.target_bits).ptr;
    gk_size_text size = gk_format_bytes(r->job.target_bytes);
    const char *unit = size.text;
    gk_str number = gk_take_word(&unit, " ");
    return gk_arena_printf(r->arena, "MIX-%.*s%s", GK_STR_ARG(number), unit).ptr;
}

/* "models/x-f16.gguf" gives "models/x-Q4_K_M.gguf", or that name in the folder given. */
static const char *default_output(const request *r, const gk_recipe *recipe) {
    static const char *const endings[] = {".gguf", ".bin", ".safetensors", ".pth", "-f16", "-bf16", "-f32"};
    gk_str stem = gk_cstr(gk_hub_output_base(r->arena, cli_operand(r->args, 0)));
    while (stem.len > 1 && gk_str_ends(stem, "/"))
        stem.len--;
    for (size_t i = 0; i < GK_COUNT(endings); i++) {
        size_t len = strlen(endings[i]);
        if (stem.len > len && strncasecmp(stem.ptr + stem.len - len, endings[i], len) == 0)
            stem.len -= len;
    }
    const char *path = gk_arena_printf(r->arena, "%.*s%s-%s.gguf", GK_STR_ARG(stem),
                                       gk_str_ends(stem, ".") ? "/model" : "", label_of(r, recipe))
                           .ptr;
    return r->folder ? gk_arena_printf(r->arena, "%s%s", r->folder, gk_path_name(path)).ptr : path;
}

/* TYPE, or several with commas between them. */
static gk_status read_types(request *r, const char *list, gk_error *err) {
    if (!strchr(list, ','))
        return gk_recipe_find(list, &r->job.recipe, err);
    gk_set_member *members = GK_NEW(r->arena, gk_set_member, strlen(list));
    size_t count = 0;
    for (; *list; count++) {
        const char *name = gk_arena_str(r->arena, gk_take_word(&list, ", ")).ptr;
        GK_TRY(gk_arena_check(r->arena, err));
        GK_TRY(gk_recipe_find(name, &members[count].recipe, err));
        members[count].output = default_output(r, members[count].recipe);
        for (size_t i = 0; i < count; i++)
            if (members[i].recipe == members[count].recipe)
                return gk_fail(err, GK_ERR_ARGUMENT, "%s repeats a type of the set; name each once", name);
    }
    r->set = (gk_quantize_set){members, count, cli_has(r->args, "--dry-run"), cli_report_member};
    return GK_OK;
}

/* IN [OUT] TYPE [THREADS], where other options may say enough to do without TYPE. */
static gk_status read_operands(request *r, gk_error *err) {
    const char *first = cli_operand(r->args, 1);
    bool first_is_type = first && read_types(r, first, err) == GK_OK;
    int next = first_is_type ? 2 : 3;
    if (first && !first_is_type && !cli_operand(r->args, 2) && !strpbrk(first, "./") && !gk_path_is_folder(first))
        return GK_ERR_ARGUMENT; /* A mistyped type, not a file. */
    if (!first_is_type) {
        r->folder = first ? cli_output_folder(r->args, first) : NULL;
        r->job.output = r->folder ? NULL : first;
        if (cli_operand(r->args, 2))
            GK_TRY(read_types(r, cli_operand(r->args, 2), err));
        else if (!r->job.mix && !cli_has(r->args, "--recipe --tensor-type-file --take --lora --lora-scaled"))
            return gk_fail(err, GK_ERR_ARGUMENT, "no TYPE given; add one such as Q4_K_M, or COPY to keep the types");
    }
    if (r->set.count && r->job.output)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: several types need a folder; end OUT with a slash", first);
    const char *threads = cli_operand(r->args, next);
    if (threads) {
        char *end;
        long count = strtol(threads, &end, 10);
        if (end == threads || *end || count < 0 || count > 4096 || cli_operand(r->args, next + 1))
            return gk_fail(err, GK_ERR_ARGUMENT, "'%s' is out of place; only a number of threads may follow TYPE",
                           cli_operand(r->args, cli_operand_count(r->args) - 1));
        if (cli_has(r->args, "--threads") && count != r->job.write.threads)
            return gk_fail(err, GK_ERR_ARGUMENT, "THREADS and --threads conflict; give one of them");
        r->job.write.threads = (int)count;
    }
    if (cli_has(r->args, "--dry-run"))
        r->job.output = NULL;
    else if (!r->job.output)
        r->job.output = default_output(r, r->job.recipe);
    return gk_arena_check(r->arena, err);
}

static gk_status check_options(const request *r, gk_error *err) {
    static const char *const conflicts[][2] = {
        {"--include-weights", "--exclude-weights"},
        {"--imatrix", "--calibrate"},
        {"--imatrix", "--self-calibrate"},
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
        if (cli_has(r->args, need_text[i]) && !cli_has(r->args, "--calibrate --self-calibrate"))
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "%s applies to --calibrate TEXT or --self-calibrate; add one, or leave it out",
                           need_text[i]);
    for (size_t i = 0; i < GK_COUNT(single); i++)
        if (cli_nth(r->args, single[i], 1))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s is given twice; give it once", single[i]);
    for (size_t i = 0; i < GK_COUNT(conflicts); i++)
        if (cli_has(r->args, conflicts[i][0]) && cli_has(r->args, conflicts[i][1]))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s and %s conflict; give one of them", conflicts[i][0],
                           conflicts[i][1]);
    for (size_t i = 0; i < GK_COUNT(need_imatrix); i++)
        if (cli_has(r->args, need_imatrix[i]) && !cli_has(r->args, "--imatrix --calibrate --self-calibrate"))
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "%s needs calibration; add --self-calibrate, --calibrate TEXT or --imatrix FILE",
                           need_imatrix[i]);
    if (r->set.count && cli_has(r->args, "--save-recipe --target-size --target-bpw"))
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "--save-recipe and a target size apply to one file; leave them out, or the list of types");
    if (r->job.mix && r->job.recipe)
        return gk_fail(err, GK_ERR_ARGUMENT, "a target size chooses the types itself; leave out %s",
                       r->job.recipe->name);
    return GK_OK;
}

/* Scripts pass these to every command or for every type, and the result is what they mean. */
static void note_idle_options(const request *r) {
    static const char *const for_running[] = {"--ctx-size", "--gpu-layers", "--device", "--cpu-moe", "--n-cpu-moe"};
    for (size_t i = 0; i < GK_COUNT(for_running); i++)
        if (cli_has(r->args, for_running[i]) && !cli_has(r->args, "--calibrate --self-calibrate"))
            cli_note("note: %s has no effect without --calibrate", for_running[i]);
    if (cli_has(r->args, "--gradient-tokens") && !r->job.mix)
        cli_note("note: --gradient-tokens has no effect without a target size");
    if (cli_has(r->args, "--pure") && !r->job.recipe && !r->set.count)
        cli_note("note: --pure has no effect without a recipe");
}

static gk_status add_flag_rule(request *r, const char *flag, const char *pattern, gk_error *err) {
    if (!cli_has(r->args, flag))
        return GK_OK;
    const char *type = strcmp(flag, "--leave-output-tensor") == 0 ? "COPY" : cli_text(r->args, flag, "");
    return gk_rules_add(&r->rules, gk_cstr(pattern), gk_cstr(type), flag, err);
}

/* From the most particular option to the least. */
static gk_status read_rules(request *r, gk_error *err) {
    const char *text;
    r->rules.arena = r->arena;
    GK_TRY(add_flag_rule(r, "--output-tensor-type", "^output\\.weight$", err));
    GK_TRY(add_flag_rule(r, "--leave-output-tensor", "^output\\.weight$", err));
    GK_TRY(add_flag_rule(r, "--token-embedding-type", "^(per_layer_)?token_embd\\.weight$", err));
    gk_texts given = cli_all(r->args, "--tensor-type");
    for (size_t i = 0; i < given.count; i++)
        GK_TRY(gk_rules_parse(&r->rules, gk_cstr(given.items[i]),
                              gk_arena_printf(r->arena, "--tensor-type %s", given.items[i]).ptr, err));
    for (int i = 0; (text = cli_nth(r->args, "--recipe", i)); i++)
        GK_TRY(gk_rules_read(&r->rules, text, false, err));
    for (int i = 0; (text = cli_nth(r->args, "--tensor-type-file", i)); i++)
        GK_TRY(gk_rules_read(&r->rules, text, true, err));
    return GK_OK;
}

static gk_status read_donors(request *r, gk_error *err) {
    gk_texts given = cli_all(r->args, "--take");
    gk_donor *donors = GK_NEW(r->arena, gk_donor, given.count);
    for (size_t i = 0; donors && i < given.count; i++) {
        const char *text = given.items[i], *equals = strchr(text, '=');
        if (!equals || equals == text || !equals[1])
            return gk_fail(err, GK_ERR_ARGUMENT, "--take: '%s' lacks a pattern or a file; write REGEX=FILE", text);
        donors[i].pattern = gk_arena_str(r->arena, (gk_str){text, (size_t)(equals - text)}).ptr;
        GK_TRY(cli_find(r->args, equals + 1, GK_NEED_ANY, &donors[i].path, err));
    }
    r->job.donors = donors;
    r->job.donor_count = given.count;
    return gk_arena_check(r->arena, err);
}

static gk_status read_request(request *r, gk_error *err) {
    GK_TRY(read_operands(r, err));
    GK_TRY(check_options(r, err));
    note_idle_options(r);
    GK_TRY(read_rules(r, err));
    GK_TRY(cli_read_calibration(r->args, cli_text(r->args, "--calibrate", NULL), &r->calibration, err));
    r->calibration.gradient_tokens *= r->job.mix;
    r->job.calibration = r->calibration.reading.text ? &r->calibration : NULL;
    GK_TRY(cli_read_adapters(r->args, &r->job.adapters, &r->job.adapter_count, err));
    GK_TRY(read_donors(r, err));
    return r->job.output ? cli_make_folder(r->args, r->folder, err) : GK_OK;
}

static int make_one(const request *r, gk_plan *plan) {
    gk_error err;
    gk_quantized result;
    if (gk_quantize(plan, &r->job, &result, &err) != GK_OK)
        return cli_fail(&err);
    return cli_report_quantized(plan, &r->job, &result, cli_has(r->args, "--json"));
}

static int make_set(request *r, const gk_plan *plan) {
    gk_error err;
    bool json = cli_has(r->args, "--json");
    r->set.state = json ? json_object_new_array() : NULL;
    if ((json && !r->set.state ? gk_fail_memory(&err) : gk_quantize_each(plan, &r->job, &r->set, &err)) == GK_OK)
        return json ? cli_json_print(r->set.state) : CLI_OK;
    json_object_put(r->set.state);
    return cli_fail(&err);
}

static int run(const cli_args *args) {
    bool include = cli_has(args, "--include-weights");
    request r = {.args = args,
                 .arena = cli_arena(args),
                 .job = {.rules = &r.rules,
                         .pure = cli_has(args, "--pure"),
                         .allow_requantize = cli_has(args, "--allow-requantize"),
                         .mix = cli_has(args, "--target-size") || cli_has(args, "--target-bpw"),
                         .target_bytes = (uint64_t)cli_int(args, "--target-size", 0),
                         .target_bits = cli_real(args, "--target-bpw", 0),
                         .imatrix = cli_text(args, "--imatrix", NULL),
                         .weights = cli_all(args, include ? "--include-weights" : "--exclude-weights"),
                         .include_weights = include,
                         .untie = cli_has(args, "--untie"),
                         .pruned_layers = cli_text(args, "--prune-layers", NULL),
                         .assignments = cli_all(args, "--override-kv"),
                         .recipe_output = cli_text(args, "--save-recipe", NULL),
                         .keep_split = cli_has(args, "--keep-split"),
                         .write = cli_write_options(args)}};
    gk_error err;
    gk_plan *plan = NULL;
    bool opened = read_request(&r, &err) == GK_OK &&
                  cli_open(args, cli_operand(args, 0), GK_FORM_CANONICAL, &plan, &err) == GK_OK;
    int status = !opened ? cli_fail(&err) : r.set.count ? make_set(&r, plan) : make_one(&r, plan);
    gk_plan_free(plan);
    return status;
}

const cli_command cli_quantize = {
    .name = "quantize",
    .operands = "IN [OUT] TYPE [THREADS]",
    .summary = "make a smaller model, with any type for any tensor",
    .details = "IN is a GGUF, an old .bin file, a checkpoint folder, hf:ORG/REPO[:TAG] or ollama:NAME[:TAG].\n"
               "Without OUT, or if it is a folder, model-f16.gguf becomes model-TYPE.gguf. Several types with\n"
               "commas between them make a set, with one calibration. TYPE, in any letter case, is one of:\n"
               "\n"
               "  Q2_K Q2_K_L IQ3_S IQ3_M Q3_K_S Q3_K_M Q3_K_L Q3_K_XL IQ4_XS IQ4_NL MXFP4_MOE Q4_0 Q4_1\n"
               "  Q4_K_S Q4_K_M Q4_K_L Q5_0 Q5_1 Q5_K_S Q5_K_M Q5_K_L Q6_K Q6_K_L Q8_0 F16 BF16 F32 COPY\n"
               "  With calibration only: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M Q2_K_S IQ3_XXS IQ3_XS\n"
               "\n"
               "Examples:\n"
               "  ggkit quantize model-f16.gguf Q4_K_M\n"
               "  ggkit quantize model-f16.gguf release/ Q4_K_M,IQ3_M,Q8_0 --self-calibrate\n"
               "  ggkit quantize model-f16.gguf out.gguf Q4_0 --output-tensor-type f16\n"
               "  ggkit quantize model-f16.gguf Q4_K_S --tensor-type 'ffn_down=q6_k' --dry-run\n"
               "  ggkit quantize model-f16.gguf out.gguf --target-size 4.2G --self-calibrate\n"
               "  ggkit quantize old-q4_0.bin out.gguf --take '^output.weight=old-f16.bin'",
    .options = {type_options, model_options, cli_calibrate_table, cli_write_table},
    .min_operands = 1,
    .max_operands = 4,
    .run = run,
};
