/* From a model and a text to an importance matrix. */
#ifndef GK_CALIBRATE_CALIBRATE_H
#define GK_CALIBRATE_CALIBRATE_H

#include "calibrate/corpus.h"
#include "quantize/imatrix.h"

typedef struct gk_calibration {
    const char *text;
    int chunks; /* 0 for all. */
    int band;
    int gradient_tokens; /* Sensitivities are needed only to choose a mix. */
    gk_model_options loading;
    gk_context_options context; /* Its length is that of a chunk. */
    gk_progress progress;
    /* If set, it is called once the model and the text are loaded. */
    void (*on_start)(const void *user, const gk_context *context, const gk_corpus *corpus);
    const void *user;
} gk_calibration;

/* Runs the text through the model that `plan` describes, which need not be a file yet. Free *out either way. */
gk_status gk_calibrate(const gk_plan *plan, const gk_calibration *options, gk_imatrix **out, gk_error *err);

#endif
