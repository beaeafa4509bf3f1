/* Sensitivities for a program that cannot be run backwards. */
#ifndef GK_CALIBRATE_PROBE_H
#define GK_CALIBRATE_PROBE_H

#include "calibrate/corpus.h"
#include "quantize/imatrix.h"

/* Adds to imatrix->file the same tensors as gk_measure_sensitivities. Each matrix is tried on a share of `tokens`. */
gk_status gk_probe_sensitivities(gk_context *context, const gk_corpus *corpus, int tokens, const gk_progress *progress,
                                 gk_imatrix *imatrix, gk_error *err);

#endif
