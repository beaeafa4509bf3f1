/* From options to an importance matrix. */
#include "cli/calibrate.h"

#include <limits.h>

#include "calibrate/collect.h"
#include "calibrate/sensitivity.h"
#include "cli/model.h"

enum { DEFAULT_GRADIENT_TOKENS = 4096 };

const cli_option cli_calibrate_table[] = {
    {"-c --ctx-size", CLI_INT, "N", "tokens in each chunk of the text (default 512)", 4, INT_MAX},
    {"--chunks", CLI_INT, "N", "use at most N chunks of the text (default: all)", -1, INT_MAX},
    {"--band", CLI_INT, "N", "keep correlations within N columns, a multiple of 256 (default 1024; 0 for none)", 0,
     GK_BAND_MAX},
    {"--gradient-tokens", CLI_INT, "N", "tokens to measure sensitivities on (default 4096; 0 for none)", 0, INT_MAX},
    {"-ngl --gpu-layers --n-gpu-layers", CLI_INT, "N", "layers to run on the GPU; -1 for all", -1, INT_MAX},
    {"-dev --device", CLI_TEXT, "NAME", "run on this device: cpu, cuda0, vulkan0, ..."},
    {0},
};

static gk_status calibrate(const cli_args *args, gk_context *context, const gk_corpus *corpus, bool sensitivities,
                           gk_imatrix *imatrix, gk_error *err) {
    gk_progress progress = cli_progress();
    int tokens = sensitivities ? (int)cli_int(args, "--gradient-tokens", DEFAULT_GRADIENT_TOKENS) : 0;
    cli_print_model(args, context);
    fprintf(stderr, "text:    %d chunks of %d tokens\n", corpus->chunk_count, corpus->chunk_size);
    /* First, so that its working memory is gone before the correlations fill theirs. */
    if (tokens > 0)
        GK_TRY(gk_measure_sensitivities(context, corpus, tokens, &progress, imatrix, err));
    return gk_collect_inputs(context, corpus, &progress, imatrix, err);
}

gk_status cli_calibrate(const cli_args *args, const gk_plan *plan, const char *text, bool sensitivities,
                        gk_imatrix **out, gk_error *err) {
    *out = NULL;
    int64_t band = cli_int(args, "--band", GK_BAND_DEFAULT);
    if (band % GK_BAND_STEP != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "--band must be a multiple of %d", GK_BAND_STEP);
    GK_TRY(gk_imatrix_create(text, band, out, err));

    cli_model model;
    gk_corpus corpus = {0};
    gk_status status = cli_model_load(args, NULL, plan, &model, err);
    gk_progress progress = cli_progress();
    if (status == GK_OK) /* Loading has marked every weight as used. */
        status = gk_plan_check_inputs(plan, &progress, err);
    if (status == GK_OK)
        status = cli_read_corpus(args, &model, text, 1, &corpus, err);
    if (status == GK_OK)
        status = calibrate(args, model.context, &corpus, sensitivities, *out, err);
    cli_progress_clear();
    gk_corpus_free(&corpus);
    cli_model_close(&model);
    return status;
}
