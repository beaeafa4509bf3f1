/* A calibration text that the model writes itself. */
#ifndef GK_CALIBRATE_COMPOSE_H
#define GK_CALIBRATE_COMPOSE_H

#include "calibrate/corpus.h"
#include "format/stream.h"

/* Makes room for `chunks` chunks of the context's length, or for a default number if that is 0. `name` is for
 * messages. It fails for an encoder. Free the corpus either way. */
gk_status gk_compose_prepare(const gk_context *context, const char *name, int chunks, gk_corpus *out, gk_error *err);

/* Fills the chunks. The text depends on the seed and on the device's arithmetic, but not on the number of threads. */
gk_status gk_compose(gk_context *context, uint64_t seed, const gk_progress *progress, gk_corpus *corpus, gk_error *err);

#endif
