/* Running a text through a model, on any device, to fill an importance matrix. */
#ifndef GK_CALIBRATE_COLLECT_H
#define GK_CALIBRATE_COLLECT_H

#include "calibrate/corpus.h"
#include "quantize/imatrix.h"

/* Fails if the products in bands of this width would not fit in memory. */
gk_status gk_check_room_to_collect(const gk_program *program, int64_t band, gk_error *err);

/* Adds an entry for every matrix that the model multiplies by, with products if the empty `imatrix` has a band. */
gk_status gk_collect_inputs(gk_context *context, const gk_corpus *corpus, const gk_progress *progress,
                            gk_imatrix *imatrix, gk_error *err);

#endif
