/* ggkit compare: what each of several versions of a model loses against the first. */
#include <ctype.h>

#include "api/measure.h"
#include "cli/model.h"
#include "cli/report.h"

static const cli_option options[] = {
    {"--plot", CLI_OUTPUT, "FILE", "draw divergence against size as an SVG chart"},
    {"--force", CLI_FLAG, NULL, "replace the chart if it exists"},
    {"--markdown", CLI_FLAG, NULL, "print the table in Markdown, for a model card"},
    {"--json", CLI_FLAG, NULL, "print the result as JSON"},
    {0},
};

static void print_table(const gk_comparison *c) {
    int width = (int)strlen("model");
    for (int i = 0; i < c->count; i++)
        width = GK_MAX(width, (int)strlen(c->plans[i]->path));
    printf("%-*s %11s %6s %11s %22s %22s %9s %9s\n", width, "model", "size", "bits", "perplexity", "change",
           "mean KL divergence", "99% KL", "same top");
    for (int i = 0; i < c->count; i++) {
        const gk_divergence *r = &c->results[i];
        cli_print_text(stdout, gk_cstr(c->plans[i]->path), width);
        printf(" %11s %6.2f %11.4f", gk_format_bytes(c->plans[i]->origin.bytes).text,
               gk_plan_bits_per_weight(c->plans[i]), r->perplexity);
        if (i > 0)
            printf(" %+11.4f +/- %6.4f %9.6f +/- %8.6f %9.5f %8.2f%%", r->change, r->change_error, r->kl, r->kl_error,
                   r->kl_p99, 100 * r->same_top);
        putchar('\n');
    }
}

/* A file's name stays text: each character that Markdown or HTML could take for markup is written as a reference. */
static void print_markdown_name(const char *path) {
    gk_str whole = gk_cstr(path);
    while (whole.len > 1 && gk_str_ends(whole, "/"))
        whole.len--;
    const char *start = whole.ptr + whole.len;
    while (start > path && start[-1] != '/')
        start--;
    gk_quoted name;
    gk_escape_terminal_into(name.text, sizeof name.text, (gk_str){start, (size_t)(whole.ptr + whole.len - start)});
    for (const char *c = name.text; *c; c++) {
        bool within_word = c > name.text && isalnum((uint8_t)c[-1]) && isalnum((uint8_t)c[1]);
        if (strchr("\\`*[]<>|&~$", *c) || (*c == '_' && !within_word))
            printf("&#%d;", *c);
        else
            putchar(*c);
    }
}

static void print_markdown(const gk_comparison *c) {
    puts("| File | Size | Bits per weight | Perplexity | Mean KL divergence | 99% KL | Same top token |\n"
         "|---|---:|---:|---:|---:|---:|---:|");
    for (int i = 0; i < c->count; i++) {
        const gk_divergence *r = &c->results[i];
        fputs("| ", stdout);
        print_markdown_name(c->plans[i]->path);
        printf(" | %s | %.2f | %.4f |", gk_format_bytes(c->plans[i]->origin.bytes).text,
               gk_plan_bits_per_weight(c->plans[i]), r->perplexity);
        if (i > 0)
            printf(" %.6f ± %.6f | %.5f | %.2f%% |\n", r->kl, r->kl_error, r->kl_p99, 100 * r->same_top);
        else
            puts(" base | | |");
    }
    printf("\nMeasured with `ggkit compare` on %d chunk%s of %d tokens from ", c->corpus.chunk_count,
           c->corpus.chunk_count == 1 ? "" : "s", c->corpus.chunk_size);
    print_markdown_name(strcmp(c->corpus.path, "-") == 0 ? "standard input" : c->corpus.path);
    puts(".");
}

static int print_json(const gk_comparison *c) {
    json_object *root = json_object_new_object();
    gk_json_put_text(root, "text", c->corpus.path);
    gk_json_put_int(root, "chunks", c->corpus.chunk_count);
    gk_json_put_int(root, "chunk_size", c->corpus.chunk_size);
    json_object *models = gk_json_put_array(root, "models");
    for (int i = 0; models && i < c->count; i++) {
        const gk_divergence *r = &c->results[i];
        json_object *model = gk_json_put_object(models, NULL);
        gk_json_put_text(model, "path", c->plans[i]->path);
        gk_json_put_int(model, "bytes", (int64_t)c->plans[i]->origin.bytes);
        gk_json_put_real(model, "bits_per_weight", gk_plan_bits_per_weight(c->plans[i]));
        gk_json_put_real(model, "perplexity", r->perplexity);
        gk_json_put_real(model, "perplexity_error", r->perplexity_error);
        gk_json_put_real(model, "perplexity_change", r->change);
        gk_json_put_real(model, "perplexity_change_error", r->change_error);
        gk_json_put_real(model, "kl_mean", r->kl);
        gk_json_put_real(model, "kl_mean_error", r->kl_error);
        gk_json_put_real(model, "kl_p99", r->kl_p99);
        gk_json_put_real(model, "same_top", r->same_top);
    }
    return cli_json_print(root);
}

static int compare(const cli_args *args, gk_comparison *c) {
    gk_error err;
    for (; cli_operand(args, c->count); c->count++)
        if (cli_open(args, cli_operand(args, c->count), GK_FORM_CANONICAL, &c->plans[c->count], &err) != GK_OK)
            return cli_fail(&err);
    if (!c->reading.text)
        return cli_compare_files(args, c->plans, c->count);
    if (gk_compare_models(c, &err) != GK_OK)
        return cli_fail(&err);
    cli_progress_clear();
    if (cli_has(args, "--json"))
        return print_json(c);
    (cli_has(args, "--markdown") ? print_markdown : print_table)(c);
    return CLI_OK;
}

static int run(const cli_args *args) {
    if (cli_operand_count(args) < 2)
        return cli_usage(args, "name a base model and at least one other");
    if (cli_has(args, "--plot") && !cli_has(args, "-f"))
        return cli_usage(args, "--plot draws divergence on a text; name one with -f FILE");
    if (cli_has(args, "--markdown") && !cli_has(args, "-f"))
        return cli_usage(args, "--markdown gives divergence on a text; name one with -f FILE");
    if (cli_has(args, "--markdown") && cli_has(args, "--json"))
        return cli_usage(args, "--markdown and --json conflict; give one of them");
    gk_comparison c = {.plans = GK_NEW(cli_arena(args), gk_plan *, (size_t)cli_operand_count(args)),
                       .reading = cli_reading(args, cli_text(args, "-f", NULL)),
                       .plot = cli_text(args, "--plot", NULL),
                       .write = cli_write_options(args)};
    if (!c.plans)
        return cli_failf("out of memory");
    int status = compare(args, &c);
    for (int i = 0; i < c.count; i++)
        gk_plan_free(c.plans[i]);
    gk_corpus_free(&c.corpus);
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
