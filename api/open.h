/* Any model, whatever its container, as a plan. */
#ifndef GK_API_OPEN_H
#define GK_API_OPEN_H

#include "format/plan.h"

/* A GGUF, an old file or a checkpoint, as a canonical model. Unless `trial` is NULL, an old file's settings are tried,
 * with that progress. */
gk_status gk_open_model(const char *path, const gk_progress *trial, gk_plan **out, gk_error *err);

#endif
