/* The way back, for applications that are frozen on an old format. */
#ifndef GK_MODEL_EXPORT_H
#define GK_MODEL_EXPORT_H

#include "format/stream.h"

/* Writes a canonical LLaMA model as GGJT version 3, changing the plan to match. What the format cannot carry is added
 * to the plan's notes. */
gk_status gk_export_ggjt(gk_plan *plan, const char *path, const gk_writing *options, gk_error *err);

#endif
