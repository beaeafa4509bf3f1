/* ggkit compare: what each of several versions of a model loses against the first. */
#include "cli/report.h"

#include "calibrate/divergence.h"
#include "calibrate/plot.h"
#include "cli/json.h"
#include "cli/model.h"

static const cli_option options[] = {
    {"--plot", CLI_OUTPUT, "FILE", "draw divergence against size as an SVG chart"},
    {"--force", CLI_FLAG, NULL, "replace the chart if it exists"},
    {"--json", CLI_FLAG, NULL, "print the result as JSON"},
    {0},
};

typedef struct job {
    const cli_args *args;
    gk_arena arena;
    int count;
    gk_plan **plans;
    cli_model *models;
    gk_corpus corpus;
    gk_divergence *results;
} job;

static void print_table(const job *j) {
    int width = (int)strlen("model");
    for (int i = 0; i < j->count; i++)
        width = GK_MAX(width, (int)strlen(j->plans[i]->path));
    printf("%-*s %11s %6s %11s %22s %22s %9s %9s\n", width, "model", "size", "bits", "perplexity", "change",
           "mean KL divergence", "99% KL", "same top");
    for (int i = 0; i < j->count; i++) {
        const gk_divergence *r = &j->results[i];
        cli_print_text(stdout, gk_cstr(j->plans[i]->path), width);
        printf(" %11s %6.2f %11.4f", gk_format_bytes(j->plans[i]->origin.bytes).text,
               gk_plan_bits_per_weight(j->plans[i]), r->perplexity);
        if (i > 0)
            printf(" %+11.4f +/- %6.4f %9.6f +/- %8.6f %9.5f %8.2f%%", r->change, r->change_error, r->kl, r->kl_error,
                   r->kl_p99, 100 * r->same_top);
        putchar('\n');
    }
}

static int print_json(const job *j) {
    json_object *root = cli_json_object(NULL, NULL);
    cli_json_text(root, "text", j->corpus.path);
    cli_json_int(root, "chunks", j->corpus.chunk_count);
    cli_json_int(root, "chunk_size", j->corpus.chunk_size);
    json_object *models = cli_json_array(root, "models");
    for (int i = 0; models && i < j->count; i++) {
        const gk_divergence *r = &j->results[i];
        json_object *model = cli_json_object(models, NULL);
        cli_json_text(model, "path", j->plans[i]->path);
        cli_json_int(model, "bytes", (int64_t)j->plans[i]->origin.bytes);
        cli_json_real(model, "bits_per_weight", gk_plan_bits_per_weight(j->plans[i]));
        cli_json_real(model, "perplexity", r->perplexity);
        cli_json_real(model, "perplexity_error", r->perplexity_error);
        cli_json_real(model, "perplexity_change", r->change);
        cli_json_real(model, "perplexity_change_error", r->change_error);
        cli_json_real(model, "kl_mean", r->kl);
        cli_json_real(model, "kl_mean_error", r->kl_error);
        cli_json_real(model, "kl_p99", r->kl_p99);
        cli_json_real(model, "same_top", r->same_top);
    }
    return cli_json_print(root);
}

static gk_status save_plot(job *j, const char *path, gk_error *err) {
    gk_point *points = GK_NEW(&j->arena, gk_point, (size_t)j->count);
    GK_TRY(gk_arena_check(&j->arena, err));
    for (int i = 1; i < j->count; i++)
        points[i - 1] = (gk_point){j->plans[i]->path, (double)j->plans[i]->origin.bytes, j->results[i].kl};
    gk_buf svg = {0};
    gk_plot_divergence(&svg, j->plans[0]->path, j->corpus.path, points, j->count - 1);
    gk_status status = svg.failed ? gk_fail_memory(err)
                                  : gk_outfile_save(path, NULL, cli_has(j->args, "--force"), gk_buf_str(&svg), err);
    gk_buf_free(&svg);
    return status;
}

static gk_status measure(job *j, gk_error *err) {
    const char *text = cli_text(j->args, "-f", NULL), *plot = cli_text(j->args, "--plot", NULL);
    gk_context **contexts = GK_NEW(&j->arena, gk_context *, (size_t)j->count);
    j->results = GK_NEW(&j->arena, gk_divergence, (size_t)j->count);
    GK_TRY(gk_arena_check(&j->arena, err));
    for (int i = 0; plot && i < j->count; i++) {
        gk_writing write = cli_write_options(j->args);
        GK_TRY(gk_check_output(plot, GK_KIND_OTHER, j->plans[i], &write, err));
    }
    for (int i = 0; i < j->count; i++) {
        GK_TRY(cli_model_load(j->args, NULL, j->plans[i], &j->models[i], err));
        contexts[i] = j->models[i].context;
    }
    GK_TRY(cli_read_corpus(j->args, &j->models[0], text, 1, &j->corpus, err));
    cli_print_model(j->args, contexts[0]);
    gk_progress progress = cli_progress();
    GK_TRY(gk_measure_divergence(contexts, j->count, &j->corpus, &progress, j->results, err));
    cli_progress_clear();
    return plot ? save_plot(j, plot, err) : GK_OK;
}

static gk_status open_all(job *j, gk_error *err) {
    int count = cli_operand_count(j->args);
    j->plans = GK_NEW(&j->arena, gk_plan *, (size_t)count);
    j->models = GK_NEW(&j->arena, cli_model, (size_t)count);
    GK_TRY(gk_arena_check(&j->arena, err));
    for (; j->count < count; j->count++)
        GK_TRY(cli_open(j->args, cli_operand(j->args, j->count), GK_FORM_CANONICAL, &j->plans[j->count], err));
    return GK_OK;
}

static int compare(job *j) {
    gk_error err;
    if (open_all(j, &err) != GK_OK)
        return cli_fail(&err);
    if (!cli_has(j->args, "-f"))
        return cli_compare_files(j->args, j->plans, j->count);
    if (measure(j, &err) != GK_OK)
        return cli_fail(&err);
    if (cli_has(j->args, "--json"))
        return print_json(j);
    print_table(j);
    return CLI_OK;
}

static int run(const cli_args *args) {
    if (cli_has(args, "--list-devices"))
        return cli_list_devices();
    if (cli_operand_count(args) < 2)
        return cli_usage(args, "name a base model and at least one other");
    if (cli_has(args, "--plot") && !cli_has(args, "-f"))
        return cli_usage(args, "--plot draws divergence on a text; name one with -f FILE");
    job j = {args};
    int status = compare(&j);
    for (int i = 0; i < j.count; i++) {
        cli_model_close(&j.models[i]);
        gk_plan_free(j.plans[i]);
    }
    gk_corpus_free(&j.corpus);
    gk_arena_free(&j.arena);
    return status;
}

const cli_command cli_compare = {
    .name = "compare",
    .operands = "BASE OTHER...",
    .summary = "measure what other versions of a model lose, or list how files differ",
    .details =
        "With -f, runs the text through all the models and prints each one's size, perplexity and KL divergence\n"
        "from BASE. Without it, lists the differences in metadata and each tensor's error. A model may be a\n"
        "GGUF, an old .bin file, a checkpoint folder, hf:ORG/REPO[:TAG] or ollama:NAME[:TAG].\n"
        "\n"
        "  ggkit compare f16.gguf q4_0.gguf q4_k_m.gguf -f wiki.test.raw --chunks 20 --plot sizes.svg\n"
        "  ggkit compare old-q4_0.bin new-q4_0.gguf\n",
    /* The shared table, less the options that name a model. */
    .options = {cli_text_table, options, cli_model_table + CLI_MODEL_OPTION_COUNT, cli_load_table},
    .max_operands = -1,
    .run = run,
};
