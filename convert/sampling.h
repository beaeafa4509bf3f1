/* The sampling that a checkpoint recommends. */
#ifndef GK_CONVERT_SAMPLING_H
#define GK_CONVERT_SAMPLING_H

#include "format/plan.h"

/* Sets general.sampling.* from the folder's generation_config.json, if it has one. */
gk_status gk_convert_sampling(gk_plan *plan, const char *folder, gk_error *err);

#endif
