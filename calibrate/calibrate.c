#include "calibrate/calibrate.h"

#include "calibrate/collect.h"
#include "calibrate/sensitivity.h"

static gk_status measure(const gk_plan *plan, const gk_calibration *options, gk_context *context, gk_corpus *corpus,
                         gk_imatrix *imatrix, gk_error *err) {
    GK_TRY(gk_plan_check_inputs(plan, &options->progress, err)); /* Loading has marked every weight as used. */
    GK_TRY(gk_corpus_read(options->text, gk_context_model(context)->tokenizer, gk_context_length(context), 1,
                          options->chunks, corpus, err));
    if (options->on_start)
        options->on_start(options->user, context, corpus);
    /* First, so that its working memory is gone before the correlations fill theirs. */
    if (options->gradient_tokens > 0)
        GK_TRY(gk_measure_sensitivities(context, corpus, options->gradient_tokens, &options->progress, imatrix, err));
    return gk_collect_inputs(context, corpus, &options->progress, imatrix, err);
}

gk_status gk_calibrate(const gk_plan *plan, const gk_calibration *options, gk_imatrix **out, gk_error *err) {
    gk_model_options loading = options->loading;
    loading.context = &options->context;
    gk_model *model;
    gk_context *context = NULL;
    gk_corpus corpus = {0};
    *out = NULL;
    GK_TRY(gk_imatrix_create(options->text, options->band, out, err));
    GK_TRY(gk_model_load_plan(plan, &loading, &model, err));
    gk_status status = gk_context_create(model, &options->context, &context, err);
    if (status == GK_OK)
        status = measure(plan, options, context, &corpus, *out, err);
    gk_corpus_free(&corpus);
    gk_context_free(context);
    gk_model_free(model);
    return status;
}
