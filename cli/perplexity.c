/* ggkit perplexity: how well a model predicts a text. */
#include <math.h>

#include "api/measure.h"
#include "cli/model.h"

static const cli_option options[] = {
    {"--json", CLI_FLAG, NULL, "print the result as JSON"},
    {0},
};

static int print_json(const char *model, const gk_perplexity *found) {
    json_object *root = json_object_new_object();
    gk_json_put_text(root, "model", model);
    gk_json_put_text(root, "text", found->corpus.path);
    gk_json_put_int(root, "chunks", found->chunks);
    gk_json_put_int(root, "chunk_size", found->corpus.chunk_size);
    gk_json_put_real(root, "perplexity", found->value);
    gk_json_put_real(root, "perplexity_error", found->error);
    gk_json_put_real(root, "seconds", found->seconds);
    return cli_json_print(root);
}

static bool print_chunk(const void *args, const gk_perplexity *p) {
    if (p->chunks == 1)
        fprintf(stderr, "text:    %d chunks of %d tokens, about %.0f s\n", p->corpus.chunk_count, p->corpus.chunk_size,
                ceil(p->seconds * p->corpus.chunk_count));
    return cli_has(args, "--json") || (printf("[%d]%.4f,", p->chunks, p->value) >= 0 && fflush(stdout) == 0);
}

static int run(const cli_args *args) {
    const char *path = cli_model_path(args);
    if (!path || !cli_has(args, "-f"))
        return cli_usage(args, "name a model with -m FILE and a text with -f FILE");
    gk_reading reading = cli_reading(args, cli_text(args, "-f", NULL));
    gk_perplexity found = {0};
    gk_error err;
    int status = CLI_OK;
    if (cli_find(args, path, GK_NEED_RUNNABLE, &path, &err) != GK_OK ||
        cli_add_adapters(args, &reading.loading.model, &err) != GK_OK ||
        gk_measure_perplexity(path, &reading, print_chunk, &found, &err) != GK_OK)
        status = ferror(stdout) ? CLI_FAILED : cli_fail(&err);
    else if (cli_has(args, "--json"))
        status = print_json(path, &found);
    else
        printf("\nFinal estimate: PPL = %.4f +/- %.5f\n", found.value, found.error);
    gk_corpus_free(&found.corpus);
    return status;
}

const cli_command cli_perplexity = {
    .name = "perplexity",
    .operands = "[MODEL]",
    .summary = "measure how well a model predicts a text",
    .details = "Cuts the text into chunks of -c tokens (default 512) and scores the second half of each, as\n"
               "llama-perplexity does. Lower is better. It prints the running value after each chunk.\n"
               "\n"
               "  ggkit perplexity -m model.gguf -f wiki.test.raw --chunks 20\n",
    .options = {cli_model_table, cli_text_table, options, cli_adapter_table, cli_load_table},
    .max_operands = 1,
    .run = run,
};
