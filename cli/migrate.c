/* ggkit migrate: options, and the upgrade of one file. */
#include "cli/migrate.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "format/sniff.h"
#include "migrate/gunzip.h"
#include "migrate/migrate.h"
#include "migrate/staleness.h"
#include "model/chat_templates.h"

static const cli_option migrate_table[] = {
    {"--eps", CLI_REAL, "X", "the norms' epsilon", 1e-30, 1},
    {"--rope-freq-base", CLI_REAL, "X", "RoPE base, such as 1000000 for Code Llama", 1, 1e30},
    {"--rope-freq-scale", CLI_REAL, "X", "linear RoPE scale, such as 0.25 for four times the context", 1e-6, 1e6},
    {"-c --context-length --ctx-size", CLI_INT, "N", "the context length that the model was trained for", 1, INT32_MAX},
    {"--name", CLI_TEXT, "TEXT", "the model's name (default: the file's)"},
    {"--vocab-dir", CLI_PATH, "PATH", "take the vocabulary from this tokenizer file, or the folder that holds it"},
    {"--chat-template", CLI_TEXT, "NAME", "store a chat template: " GK_CHAT_TEMPLATE_NAMES},
    {"--widen", CLI_TEXT, "TYPE", "the type for blocks that have no modern twin; F32 is exact"},
    {"--base", CLI_PATH, "MODEL", "the model that a LoRA adapter belongs to"},
    {"--gqa", CLI_INT, "N", "check that there are N query heads to a KV head; it is never needed", 1, 65536},
    {"-i --input", CLI_PATH, "IN", "the same as an operand"},
    {"-o --output", CLI_OUTPUT, "OUT", "the output; a folder, if there are several inputs"},
    {"--no-trial", CLI_FLAG, NULL, "keep the assumed settings, instead of trying the model under each"},
    {"--dry-run", CLI_FLAG, NULL, "report, but write nothing"},
    {"--json", CLI_FLAG, NULL, "report as JSON"},
    {0},
};

const char *cli_migrate_output(gk_arena *arena, const char *input, const char *folder) {
    gk_str stem = gk_model_stem(folder ? gk_path_name(input) : input);
    bool gguf = strcasecmp(stem.ptr + stem.len, ".gguf") == 0;
    const char *slash = folder && !gk_str_ends(gk_cstr(folder), "/") ? "/" : "";
    return gk_arena_printf(arena, "%s%s%.*s%s.gguf", folder ? folder : "", slash, (int)stem.len, stem.ptr,
                           gguf ? ".migrated" : "")
        .ptr;
}

static const char *shard_pattern(gk_arena *arena, const char *output) {
    size_t len = strlen(output) - (gk_str_ends(gk_cstr(output), ".gguf") ? strlen(".gguf") : 0);
    const char *pattern = gk_arena_printf(arena, "%.*s-*-of-*.gguf", (int)len, output).ptr;
    return arena->failed ? output : pattern;
}

static gk_status migrate_file(const cli_migrate_settings *settings, const char *input, const char *output,
                              const char *folder, bool copy_canonical, json_object *json, cli_migrated *result,
                              gk_error *err) {
    gk_migration migration;
    GK_TRY(gk_migration_prepare(input, &settings->options, settings->gqa, folder, &migration, err));
    if (migration.canonical && !copy_canonical)
        output = NULL;
    if (output && settings->dry_run && !settings->write.overwrite && gk_path_exists(output))
        gk_plan_note(migration.plan, "%s already exists, so writing it will take --force", output);
    gk_status status = output && !settings->dry_run ? gk_migration_complete(&migration, output, &settings->write, err)
                                                    : gk_arena_check(&migration.plan->arena, err);
    cli_progress_clear();
    *result = (cli_migrated){migration.canonical, migration.request.tried && !migration.request.trial.predicts_text};
    if (status == GK_OK && output && settings->write.split_max_bytes)
        output = shard_pattern(&migration.plan->arena, output);
    if (status == GK_OK && json)
        cli_migrate_json(json, &migration, output, settings->dry_run);
    else if (status == GK_OK && !settings->json)
        cli_migrate_print(&migration, output, settings->dry_run);
    gk_plan_free(migration.plan);
    return status;
}

gk_status cli_migrate_file(const cli_migrate_settings *settings, const char *input, const char *output,
                           bool copy_canonical, json_object *json, cli_migrated *result, gk_error *err) {
    gk_arena arena = {0};
    const char *folder = settings->dry_run ? NULL : gk_path_folder(&arena, output);
    gk_status status = arena.failed ? gk_fail_memory(err)
                                    : migrate_file(settings, input, output, folder, copy_canonical, json, result, err);
    gk_arena_free(&arena);
    return status;
}

static int migrate_one(const cli_migrate_settings *settings, const char *input, const char *output) {
    gk_arena arena = {0};
    gk_error err;
    bool named = output != NULL;
    cli_migrated result;
    if (!output || gk_path_is_folder(output))
        output = cli_migrate_output(&arena, input, output);
    json_object *json = settings->json ? cli_json_object(NULL, NULL) : NULL;
    gk_status status = gk_arena_check(&arena, &err);
    if (status == GK_OK)
        status = cli_migrate_file(settings, input, output, named, json, &result, &err);
    gk_arena_free(&arena);
    if (status == GK_OK)
        return settings->json ? cli_json_print(json) : CLI_OK;
    json_object_put(json);
    return cli_fail(&err);
}

/* Whether a second operand is something to upgrade, as it is when a wildcard matched two files, and not the output. */
static bool is_an_input(const char *path) {
    gk_file_kind kind;
    struct stat info;
    if (gk_sniff_gzip(path, &kind, NULL))
        return true;
    if (gk_sniff_path(path, &kind, NULL) != GK_OK || kind == GK_KIND_FOLDER)
        return false;
    if (kind == GK_KIND_LEGACY || cli_is_later_part(path))
        return true;
    if (kind != GK_KIND_GGUF) /* A failed download, say, or a checkpoint. */
        return strcasecmp(path + gk_model_stem(path).len, ".bin") == 0 && stat(path, &info) == 0 && info.st_size > 0;
    gk_plan *plan = NULL;
    gk_staleness stale;
    bool needs_upgrade = gk_open_stale(path, &plan, NULL) == GK_OK && gk_find_staleness(plan, &stale, NULL) == GK_OK &&
                         (stale.departure || stale.refusal);
    gk_plan_free(plan);
    return needs_upgrade;
}

static int migrate(const cli_args *args, const char **inputs) {
    int count = 0;
    for (const char *input; (input = cli_nth(args, "-i", count));)
        inputs[count++] = input;
    int named = count;
    for (const char *operand; (operand = cli_operand(args, count - named));)
        inputs[count++] = operand;
    const char *output = cli_text(args, "-o", NULL);
    if (count == 0)
        return cli_usage(args, "name the files or folders to upgrade");
    if (!output && count == 2 && named < 2 && !is_an_input(inputs[1]))
        output = inputs[--count];
    const char *template_name = cli_text(args, "--chat-template", NULL);
    cli_migrate_settings settings = {
        .options = {.name = cli_text(args, "--name", NULL),
                    .chat_template = template_name ? gk_chat_template_named(template_name) : NULL,
                    .vocab_path = cli_text(args, "--vocab-dir", NULL),
                    .context_length = (int)cli_int(args, "-c", 0),
                    .eps = (float)cli_real(args, "--eps", 0),
                    .rope_freq_base = (float)cli_real(args, "--rope-freq-base", 0),
                    .rope_freq_scale = (float)cli_real(args, "--rope-freq-scale", 0),
                    .widen = cli_text(args, "--widen", NULL),
                    .base = cli_text(args, "--base", NULL),
                    .no_trial = cli_has(args, "--no-trial")},
        .gqa = (int)cli_int(args, "--gqa", 0),
        .write = cli_write_options(args),
        .dry_run = cli_has(args, "--dry-run"),
        .json = cli_has(args, "--json"),
    };
    settings.options.threads = settings.write.threads;
    settings.options.progress = settings.write.progress;
    if (template_name && !settings.options.chat_template)
        return cli_usage(args, "there is no chat template %s; choose from " GK_CHAT_TEMPLATE_NAMES, template_name);
    if (count == 1 && !gk_path_is_folder(inputs[0]))
        return migrate_one(&settings, inputs[0], output);
    if (cli_has(args, "--split-max-size"))
        return cli_usage(args, "--split-max-size takes one model, not a folder or several");
    if (output && !gk_path_is_folder(output) && (gk_path_exists(output) || gk_model_stem(output).len < strlen(output)))
        return cli_usage(args, "with a folder or several inputs, the output is a folder, and %s names a file", output);
    return cli_migrate_many(&settings, inputs, count, output);
}

static int run_migrate(const cli_args *args) {
    size_t count = (size_t)cli_operand_count(args) + 1;
    for (int i = 0; cli_nth(args, "-i", i); i++)
        count++;
    const char **inputs = (const char **)calloc(count, sizeof *inputs);
    int status = inputs ? migrate(args, inputs) : cli_failf("out of memory");
    free((void *)inputs);
    return status;
}

const cli_command cli_migrate = {
    .name = "migrate",
    .operands = "IN... [OUT]",
    .summary = "upgrade an old .bin model, a LoRA adapter or a stale GGUF, without re-quantizing",
    .details = "IN is a file or a folder. OUT defaults to IN's name with .gguf for .bin; with several inputs, give a\n"
               "folder with -o. A file that needs upgrading is always an input. Settings that the file lacks are\n"
               "found by trying the model, or assumed. The report says which, and the options override both.\n"
               "Every weight is checked before OUT gets its name.\n"
               "\n"
               "  ggkit migrate ggml-model-q4_0.bin\n"
               "  ggkit migrate renamed-llama2.bin.gz --eps 1e-5 -c 4096 --chat-template llama2\n"
               "  ggkit migrate ggml-adapter-model.bin adapter.gguf --base llama-7b.gguf\n"
               "  ggkit migrate *.bin -o upgraded\n"
               "  ggkit migrate ~/models --dry-run\n",
    .options = {migrate_table, cli_write_table},
    .min_operands = 0,
    .max_operands = -1,
    .run = run_migrate,
};
