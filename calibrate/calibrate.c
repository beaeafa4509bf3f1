#include "calibrate/calibrate.h"

#include "calibrate/collect.h"
#include "calibrate/compose.h"
#include "calibrate/probe.h"
#include "calibrate/sensitivity.h"

static gk_status find_text(const gk_calibration *options, gk_context *context, gk_corpus *corpus, gk_error *err) {
    const gk_reading *reading = &options->reading;
    if (!options->own_text)
        return gk_reading_start(reading, context, 1, corpus, err);
    GK_TRY(gk_compose_prepare(context, reading->text, reading->chunks, corpus, err));
    if (reading->on_start)
        reading->on_start(reading->user, context, corpus);
    return gk_compose(context, options->seed, &options->progress, corpus, err);
}

static gk_status measure(const gk_plan *plan, const gk_calibration *options, gk_context *context, gk_corpus *corpus,
                         gk_imatrix *imatrix, gk_error *err) {
    GK_TRY(gk_plan_check_inputs(plan, &options->progress, err)); /* Loading has marked every weight as used. */
    GK_TRY(gk_check_room_to_collect(&gk_context_model(context)->program, imatrix->band, err));
    GK_TRY(find_text(options, context, corpus, err));
    bool backwards = gk_has_gradients(&gk_context_model(context)->program);
    /* First, so that its working memory is gone before the correlations fill theirs. */
    if (options->gradient_tokens > 0)
        GK_TRY((backwards ? gk_measure_sensitivities : gk_probe_sensitivities)(
            context, corpus, options->gradient_tokens, &options->progress, imatrix, err));
    GK_TRY(gk_narrow_sketches(imatrix->file, err));
    GK_TRY(gk_collect_inputs(context, corpus, &options->progress, imatrix, err));
    gk_imatrix_set_own_share(imatrix, options->own_text ? 1 : 0);
    return gk_arena_check(&imatrix->file->arena, err);
}

gk_status gk_calibrate(const gk_plan *plan, const gk_calibration *options, gk_imatrix **out, gk_error *err) {
    gk_loaded loaded;
    gk_corpus corpus = {0};
    *out = NULL;
    GK_TRY(gk_imatrix_create(options->reading.text, options->band, out, err));
    gk_status status = gk_load(NULL, plan, &options->reading.loading, &loaded, err);
    if (status == GK_OK)
        status = measure(plan, options, loaded.context, &corpus, *out, err);
    gk_corpus_free(&corpus);
    gk_unload(&loaded);
    return status;
}
