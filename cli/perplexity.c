/* ggkit perplexity: how well a model predicts a text. */
#include <math.h>

#include "base/system.h"
#include "calibrate/corpus.h"
#include "cli/json.h"
#include "cli/model.h"

static const cli_option options[] = {
    {"--json", CLI_FLAG, NULL, "print the result as JSON"},
    {0},
};

static int print_json(const char *model, const gk_corpus *corpus, const gk_mean *loss, double seconds) {
    json_object *root = cli_json_object(NULL, NULL);
    cli_json_text(root, "model", model);
    cli_json_text(root, "text", corpus->path);
    cli_json_int(root, "chunks", corpus->chunk_count);
    cli_json_int(root, "chunk_size", corpus->chunk_size);
    cli_json_real(root, "perplexity", exp(loss->value));
    cli_json_real(root, "perplexity_error", exp(loss->value) * gk_mean_error(loss));
    cli_json_real(root, "seconds", seconds);
    return cli_json_print(root);
}

static int score(const cli_args *args, const gk_corpus *corpus, gk_context *context) {
    bool json = cli_has(args, "--json");
    cli_print_model(args, context);
    gk_mean loss = {0};
    double start = gk_seconds();
    for (int chunk = 0; chunk < corpus->chunk_count; chunk++) {
        gk_error err;
        if (gk_corpus_score(corpus, chunk, context, &loss, &err) != GK_OK)
            return cli_fail(&err);
        if (chunk == 0)
            fprintf(stderr, "text:    %d chunks of %d tokens, about %.0f s\n", corpus->chunk_count, corpus->chunk_size,
                    ceil((gk_seconds() - start) * corpus->chunk_count));
        if (!json && (printf("[%d]%.4f,", chunk + 1, exp(loss.value)) < 0 || fflush(stdout) != 0))
            return CLI_FAILED;
    }
    if (json)
        return print_json(gk_context_model(context)->plan->path, corpus, &loss, gk_seconds() - start);
    printf("\nFinal estimate: PPL = %.4f +/- %.5f\n", exp(loss.value), exp(loss.value) * gk_mean_error(&loss));
    return CLI_OK;
}

static int run(const cli_args *args) {
    if (cli_has(args, "--list-devices"))
        return cli_list_devices();
    if (!cli_model_path(args) || !cli_has(args, "-f"))
        return cli_usage(args, "name a model with -m FILE and a text with -f FILE");
    cli_model model;
    gk_corpus corpus = {0};
    gk_error err;
    bool ready = cli_model_load(args, cli_model_path(args), NULL, &model, &err) == GK_OK &&
                 cli_read_corpus(args, &model, cli_text(args, "-f", NULL), 2, &corpus, &err) == GK_OK;
    int status = ready ? score(args, &corpus, model.context) : cli_fail(&err);
    gk_corpus_free(&corpus);
    cli_model_close(&model);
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
    .options = {cli_model_table, cli_text_table, options, cli_load_table},
    .max_operands = 1,
    .run = run,
};
