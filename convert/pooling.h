/* How sentence-transformers makes one vector of a text. */
#ifndef GK_CONVERT_POOLING_H
#define GK_CONVERT_POOLING_H

#include "model/arch.h"

/* Sets pooling_type if the folder has a modules.json. An encoder with steps that GGUF cannot hold is refused. */
gk_status gk_convert_pooling(gk_plan *plan, const char *folder, const gk_arch *arch, gk_error *err);

#endif
