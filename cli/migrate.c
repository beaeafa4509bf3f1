/* ggkit migrate */
#include "cli/report.h"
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

static const char *const outcome_names[] = {"upgraded", "edited", "planned", "done", "canonical", "skipped", "failed"};

typedef struct {
    bool dry_run, as_json, many;
    json_object *json; /* One object, or for many files a list. */
} reporter;

static void report_result(void *user, const gk_migration *migration, const char *output) {
    const reporter *r = user;
    cli_progress_clear();
    if (r->as_json)
        cli_migrate_json(r->many ? gk_json_put_object(r->json, NULL) : r->json, migration, output, r->dry_run);
    else
        cli_migrate_print(migration, output, r->dry_run);
    fflush(stdout);
}

static void report_row(void *user, const gk_migrate_row *row) {
    const reporter *r = user;
    if (!r->as_json || row->reported)
        return;
    json_object *json = gk_json_put_object(r->json, NULL);
    gk_json_put_text(json, "input", row->input);
    gk_json_put_text(json, "status", outcome_names[row->outcome]);
    gk_json_put_text(json, row->detail ? "error" : "output", row->detail ? cli_advise(row->detail).text : row->output);
}

static void print_table(const gk_migrate_table *table, const size_t *totals) {
    int width = 0;
    for (const gk_migrate_row *row = table->rows; row; row = row->next)
        width = GK_MAX(width, (int)strlen(row->input));
    putchar('\n');
    for (const gk_migrate_row *row = table->rows; row; row = row->next) {
        bool more = row->outcome != GK_CANONICAL;
        printf("%-10s ", outcome_names[row->outcome]);
        cli_print_text(stdout, gk_cstr(row->input), more ? width + 2 : 0);
        cli_print_text(stdout, gk_cstr(!more ? "" : row->detail ? cli_advise(row->detail).text : row->output), 0);
        printf("%s%s\n", row->warning ? "; warning: " : "", row->warning ? row->warning : "");
    }
    const char *separator = "";
    for (int i = 0; i < GK_OUTCOME_COUNT; i++)
        if (totals[i]) {
            printf("%s%zu %s%s", separator, totals[i], i == GK_DONE ? "already " : "", outcome_names[i]);
            separator = ", ";
        }
    fputs(*separator ? "\n" : "", stdout);
}

static void print_unlisted(const gk_migrate_table *table, FILE *stream) {
    const struct {
        size_t count;
        const char *one, *many;
    } kinds[] = {{table->later_parts, "later part of a model", "later parts of models"},
                 {table->earlier_outputs, "earlier output", "earlier outputs"},
                 {table->other_files, "file that is no model", "files that are no models"}};
    bool any = false;
    for (size_t i = 0; i < GK_COUNT(kinds); i++)
        if (kinds[i].count) {
            fprintf(stream, "%s%zu %s", any ? ", " : "not listed: ", kinds[i].count,
                    kinds[i].count == 1 ? kinds[i].one : kinds[i].many);
            any = true;
        }
    fputs(any ? "\n" : "", stream);
}

static int report_table(const gk_migrate_table *table, const reporter *r, gk_texts inputs) {
    size_t totals[GK_OUTCOME_COUNT] = {0};
    for (const gk_migrate_row *row = table->rows; row; row = row->next)
        totals[row->outcome]++;
    if (table->rows && r->as_json && cli_json_print(json_object_get(r->json)) != CLI_OK)
        return CLI_FAILED;
    if (table->rows && !r->as_json)
        print_table(table, totals);
    print_unlisted(table, r->as_json || !table->rows ? stderr : stdout);
    if (table->models == 0)
        return cli_failf("%s: there is no old model or GGUF file in it; for a checkpoint, use ggkit convert",
                         inputs.items[0]);
    if (totals[GK_FAILED] && inputs.count > 1)
        return cli_failf("%zu of the files could not be upgraded", totals[GK_FAILED]);
    return totals[GK_FAILED]
               ? cli_failf("%s: %zu of its files could not be upgraded", inputs.items[0], totals[GK_FAILED])
               : CLI_OK;
}

static int migrate(const cli_args *args, const gk_migrate_job *job, reporter *r, gk_texts inputs, const char *output) {
    gk_migrate_table table = {0};
    gk_migrate_row row = {.input = inputs.items[0], .output = output};
    gk_error err;
    r->json = !r->as_json ? NULL : r->many ? json_object_new_array() : json_object_new_object();
    if (!r->many && (!output || gk_path_is_folder(output)))
        row.output = gk_migrate_output(&table.arena, gk_hub_output_base(&table.arena, row.input), output);
    gk_status status = gk_arena_check(&table.arena, &err);
    if (status == GK_OK && !r->many)
        status = cli_find(args, row.input, GK_NEED_GGUF, &row.input, &err);
    if (status == GK_OK)
        status =
            r->many ? gk_migrate_many(job, inputs, output, &table, &err) : gk_migrate_file(job, &row, output, &err);
    int result = status != GK_OK ? cli_fail(&err)
                 : r->many       ? report_table(&table, r, inputs)
                 : r->as_json    ? cli_json_print(json_object_get(r->json))
                                 : CLI_OK;
    json_object_put(r->json);
    gk_arena_free(&table.arena);
    return result;
}

static int run_migrate(const cli_args *args) {
    gk_texts named = cli_all(args, "-i"), operands = cli_all(args, NULL);
    const char **names = GK_NEW(cli_arena(args), const char *, named.count + operands.count);
    if (!names)
        return cli_failf("out of memory");
    gk_texts inputs = {names, named.count + operands.count};
    for (size_t i = 0; i < inputs.count; i++)
        names[i] = i < named.count ? named.items[i] : operands.items[i - named.count];
    const char *output = cli_text(args, "-o", NULL);
    if (inputs.count == 0)
        return cli_usage(args, "name the files or folders to upgrade");
    /* A wildcard may have matched just two files. */
    if (!output && inputs.count == 2 && named.count < 2 && !gk_awaits_migration(names[1]))
        output = names[--inputs.count];
    reporter r = {.dry_run = cli_has(args, "--dry-run"),
                  .as_json = cli_has(args, "--json"),
                  .many = inputs.count > 1 || gk_path_is_folder(names[0])};
    const char *template_name = cli_text(args, "--chat-template", NULL);
    gk_migrate_job job = {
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
        .dry_run = r.dry_run,
        .on_result = report_result,
        .on_row = report_row,
        .on_note = cli_print_note,
        .user = &r,
    };
    job.options.threads = job.write.threads;
    job.options.progress = job.write.progress;
    if (template_name && !job.options.chat_template)
        return cli_usage(args, "there is no chat template %s; choose from " GK_CHAT_TEMPLATE_NAMES, template_name);
    if (r.many && cli_has(args, "--split-max-size"))
        return cli_usage(args, "--split-max-size takes one model, not a folder or several");
    if (r.many && output && !gk_path_is_folder(output) &&
        (gk_path_exists(output) || gk_model_stem(output).len < strlen(output)))
        return cli_usage(args, "with a folder or several inputs, the output is a folder, and %s names a file", output);
    return migrate(args, &job, &r, inputs, output);
}

const cli_command cli_migrate = {
    .name = "migrate",
    .operands = "IN... [OUT]",
    .summary = "upgrade an old .bin model, a LoRA adapter or a stale GGUF, without re-quantizing",
    .details = "IN is a file or a folder. OUT defaults to IN's name with .gguf for .bin; with several inputs, give a\n"
               "folder with -o. A file that needs upgrading is always an input. Settings that the file lacks are\n"
               "found by trying the model, or assumed. The report says which, and the options override both.\n"
               "Every weight is checked before OUT gets its name. A single IN may also be an hf: or ollama: name.\n"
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
