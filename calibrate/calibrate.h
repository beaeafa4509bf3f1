/* From a model and a text to an importance matrix. */
#ifndef GK_CALIBRATE_CALIBRATE_H
#define GK_CALIBRATE_CALIBRATE_H

#include "calibrate/load.h"
#include "quantize/imatrix.h"

enum { GK_DEFAULT_CHUNK = 512 };

#define GK_OWN_TEXT "self-calibration"

typedef struct gk_calibration {
    gk_reading reading;
    bool own_text; /* The model writes the text, and reading.text is only its name. */
    uint64_t seed; /* For that. */
    int band;
    int gradient_tokens; /* Sensitivities are needed only to choose a mix. */
    gk_progress progress;
} gk_calibration;

/* Runs the text through the model that `plan` describes, which need not be a file yet. Free *out either way. */
gk_status gk_calibrate(const gk_plan *plan, const gk_calibration *options, gk_imatrix **out, gk_error *err);

#endif
