#include "calibrate/load.h"

#include "base/system.h"
#include "migrate/migrate.h"

/* Learned positions end where they end; other kinds only get worse past the trained length. */
static void warn_of_length(const gk_loaded *loaded, const gk_loading *options, int wanted) {
    int held = gk_context_length(loaded->context);
    uint32_t trained = loaded->model->hparams.context;
    if (wanted > held)
        options->note("the model has only %d positions, so the context holds that many", held);
    else if ((uint32_t)held > trained && options->model.rope_freq_base == 0 && options->model.rope_freq_scale == 0)
        options->note("the model was trained on %u tokens of context, and may do badly beyond them", trained);
}

gk_status gk_load(const char *path, const gk_plan *plan, const gk_loading *options, gk_loaded *out, gk_error *err) {
    *out = (gk_loaded){0};
    double start = gk_seconds();
    gk_context_options context = options->context;
    gk_model_options model = options->model;
    model.context = &context;
    context.length = options->trained_length ? GK_TRAINED_LENGTH : context.length;
    GK_TRY(gk_model_load_with(path, plan, &model, gk_open_adapter, &out->model, err));
    GK_TRY(gk_context_create(out->model, &context, &out->context, err));
    out->seconds = gk_seconds() - start;
    if (options->note)
        warn_of_length(out, options, options->trained_length ? 0 : context.length);
    return GK_OK;
}

void gk_unload(gk_loaded *loaded) {
    gk_context_free(loaded->context);
    gk_model_free(loaded->model);
}

gk_status gk_reading_start(const gk_reading *reading, const gk_context *context, int least, gk_corpus *out,
                           gk_error *err) {
    GK_TRY(gk_corpus_read(reading->text, gk_context_model(context)->tokenizer, reading->parse_special,
                          gk_context_length(context), least, reading->chunks, out, err));
    if (reading->on_start)
        reading->on_start(reading->user, context, out);
    return GK_OK;
}
