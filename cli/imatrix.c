/* ggkit imatrix: what a text shows of each matrix's inputs and of how much the matrix matters. */
#include <inttypes.h>
#include <limits.h>

#include "api/imatrix.h"
#include "cli/model.h"

enum { DEFAULT_GRADIENT_TOKENS = 4096 };

const cli_option cli_calibrate_table[] = {
    {"--self-calibrate", CLI_FLAG, NULL, "calibrate on prose, code, chat and other languages that the model writes"},
    {"-s --seed", CLI_INT, "N", "with --self-calibrate, which text it writes (default 0)", 0, UINT32_MAX},
    {"--parse-special", CLI_FLAG, NULL, "read the names of control tokens in the text as those tokens"},
    {"-c --ctx-size", CLI_INT, "N", "tokens in each chunk of the text (default 512)", 4, INT_MAX},
    {"--chunks", CLI_INT, "N", "use at most N chunks of the text (default: all, or 32 of the model's own)", -1,
     INT_MAX},
    {"--band", CLI_INT, "N", "keep correlations within N columns, a multiple of 256 (default 1024; 0 for none)", 0,
     GK_BAND_MAX},
    {"--gradient-tokens", CLI_INT, "N", "tokens to measure sensitivities on (default 4096; 0 for none)", 0, INT_MAX},
    {"-ngl --gpu-layers --n-gpu-layers", CLI_INT, "N", "layers to run on the GPU; all, or auto for what fits", -1,
     INT_MAX},
    {"-dev --device", CLI_TEXT, "NAME", "run on this device: cpu, cuda0, vulkan0, ..."},
    CLI_EXPERT_OPTIONS,
    {0},
};

static void announce(const void *args, const gk_context *context, const gk_corpus *corpus) {
    cli_announce(args, context, corpus);
    fprintf(stderr, "text:    %d chunks of %d tokens\n", corpus->chunk_count, corpus->chunk_size);
}

gk_status cli_read_calibration(const cli_args *args, const char *text, gk_calibration *out, gk_error *err) {
    *out = (gk_calibration){.reading = cli_reading(args, text),
                            .own_text = cli_has(args, "--self-calibrate"),
                            .seed = (uint64_t)cli_int(args, "--seed", 0),
                            .band = (int)cli_int(args, "--band", GK_BAND_DEFAULT),
                            .gradient_tokens = (int)cli_int(args, "--gradient-tokens", DEFAULT_GRADIENT_TOKENS),
                            .progress = cli_progress()};
    out->reading.on_start = announce;
    out->reading.loading.note = NULL;
    out->reading.parse_special = cli_has(args, "--parse-special");
    if (out->own_text && text)
        return gk_fail(err, GK_ERR_ARGUMENT, "--self-calibrate takes the place of a text; give one of the two");
    if (cli_has(args, "--seed") && !out->own_text)
        return gk_fail(err, GK_ERR_ARGUMENT, "--seed applies to --self-calibrate; add that, or leave it out");
    if (out->reading.parse_special && !text)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "--parse-special applies to a text from a file; name one, or leave it out");
    if (out->own_text)
        out->reading.text = gk_arena_printf(cli_arena(args), GK_OWN_TEXT ", seed %" PRIu64, out->seed).ptr;
    GK_TRY(gk_arena_check(cli_arena(args), err));
    return out->band % GK_BAND_MULTIPLE == 0
               ? GK_OK
               : gk_fail(err, GK_ERR_ARGUMENT, "--band must be a multiple of %d", GK_BAND_MULTIPLE);
}

static const cli_option options[] = {
    CLI_MODEL_OPTIONS("the model: " CLI_MODEL_FORMS),
    {"-f --file", CLI_PATH, "FILE", "the calibration text; - for standard input"},
    {"-o --output --output-file", CLI_OUTPUT, "FILE", "where to write the result (default imatrix.gguf)"},
    {"--in-file", CLI_PATH, "FILE", "add in an earlier importance matrix, ours or llama-imatrix's (repeatable)"},
    {"--small", CLI_FLAG, NULL, "write only what llama.cpp reads, for publishing"},
    {"--force", CLI_FLAG, NULL, "replace the output if it exists"},
    CLI_THREADS_OPTION,
    {"-b --batch-size", CLI_INT, "N", "tokens evaluated at once (default: what suits the device)", 1, 1 << 16},
    {"--process-output", CLI_FLAG, NULL, "accepted as llama-imatrix takes it; the output tensor is always covered"},
    {"--output-format", CLI_TEXT, "gguf", "accepted as llama-imatrix takes it; only GGUF is written"},
    {"--no-ppl", CLI_FLAG, NULL, "accepted as llama-imatrix takes it; no perplexity is computed"},
    {"--list-devices", CLI_FLAG, NULL, "list the devices and exit"},
    {0},
};

/* As in llama-imatrix, one use may name several files with commas between them. */
static gk_status read_files(const cli_args *args, gk_texts *out, gk_error *err) {
    gk_arena *arena = cli_arena(args);
    gk_texts given = cli_all(args, "--in-file");
    const char **paths = NULL;
    size_t count = 0, capacity = 0;
    for (size_t i = 0; i < given.count; i++) {
        const char *rest = given.items[i], *separators = gk_path_exists(rest) ? "" : ",";
        do {
            if (!(paths = gk_arena_grow(arena, paths, count, &capacity, 4, sizeof *paths)))
                return gk_fail_memory(err);
            paths[count++] = gk_arena_str(arena, gk_take_word(&rest, separators)).ptr;
        } while (*rest);
    }
    *out = (gk_texts){paths, count};
    return gk_arena_check(arena, err);
}

static gk_status check_options(const cli_args *args, gk_error *err) {
    static const char *const for_collecting[] = {"--chunks", "--ctx-size", "--band", "--gradient-tokens"};
    bool collects = cli_has(args, "-f --self-calibrate");
    if (collects ? !cli_model_path(args) : !cli_has(args, "--in-file"))
        return gk_fail(
            err, GK_ERR_ARGUMENT,
            "name a model with -m FILE and a text with -f FILE or --self-calibrate, or files with --in-file");
    for (size_t i = 0; i < GK_COUNT(for_collecting); i++)
        if (!collects && cli_has(args, for_collecting[i]))
            return gk_fail(err, GK_ERR_ARGUMENT, "%s applies to -f FILE or --self-calibrate; add one, or leave it out",
                           for_collecting[i]);
    if (cli_has(args, "--small") && (cli_int(args, "--band", 0) || cli_int(args, "--gradient-tokens", 0)))
        return gk_fail(err, GK_ERR_ARGUMENT, "--small keeps nothing of --band or --gradient-tokens; leave one out");
    if (strcmp(cli_text(args, "--output-format", "gguf"), "gguf") != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "only --output-format gguf is written; today's llama-quantize reads it");
    return GK_OK;
}

static gk_status make(const cli_args *args, gk_plan **model, gk_error *err) {
    gk_calibration calibration;
    GK_TRY(check_options(args, err));
    GK_TRY(cli_read_calibration(args, cli_text(args, "-f", NULL), &calibration, err));
    gk_imatrix_job job = {.calibration = calibration.reading.text ? &calibration : NULL,
                          .band_is_default = !cli_has(args, "--band"),
                          .small = cli_has(args, "--small"),
                          .output = cli_text(args, "-o", "imatrix.gguf"),
                          .write = cli_write_options(args),
                          .on_note = cli_print_note};
    GK_TRY(read_files(args, &job.files, err));
    if (cli_model_path(args))
        GK_TRY(cli_open(args, cli_model_path(args), GK_FORM_CANONICAL, model, err));
    job.model = *model;
    gk_imatrix_summary made;
    GK_TRY(gk_make_imatrix(&job, &made, err));
    cli_progress_clear();
    printf("wrote %s: %zu matrices, %.0f tokens\n", cli_escaped(job.output).text, made.matrices, made.tokens);
    return GK_OK;
}

static int run(const cli_args *args) {
    gk_plan *model = NULL;
    gk_error err;
    int status = make(args, &model, &err) == GK_OK ? CLI_OK : cli_fail(&err);
    gk_plan_free(model);
    return status;
}

const cli_command cli_imatrix = {
    .name = "imatrix",
    .operands = "[MODEL]",
    .summary = "collect an importance matrix for quantizing",
    .details = "Runs a text through the model and records each matrix's inputs, how they correlate, and how much an\n"
               "error in the matrix moves the output. `ggkit quantize --imatrix` uses all three; llama-quantize reads\n"
               "the same file and uses the first. Tens of thousands of tokens of varied text are enough.\n"
               "\n"
               "  ggkit imatrix -m model-f16.gguf -f calibration.txt -o model.imatrix.gguf --chunks 64\n"
               "  ggkit imatrix -m model-f16.gguf --self-calibrate -o own.imatrix.gguf\n"
               "  ggkit imatrix --in-file model.imatrix.gguf --in-file own.imatrix.gguf -o both.imatrix.gguf\n"
               "  ggkit imatrix --in-file both.imatrix.gguf --small -o published.imatrix.gguf\n",
    .options = {options, cli_calibrate_table},
    .max_operands = 1,
    .run = run,
};
