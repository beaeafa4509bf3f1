/* Any model, whatever its container, as a plan. */
#ifndef GK_TOOLS_OPEN_H
#define GK_TOOLS_OPEN_H

#include "format/plan.h"

/* A GGUF, an old file or a checkpoint, as a canonical model. */
gk_status gk_open_model(const char *path, gk_plan **out, gk_error *err);

#endif
