/* The sampling that a checkpoint recommends. */
#ifndef GK_CONVERT_SAMPLING_H
#define GK_CONVERT_SAMPLING_H

#include "convert/json.h"

/* Sets general.sampling.* from the folder's generation_config.json, if it has one. */
gk_status gk_convert_sampling(gk_plan *plan, const char *folder, gk_error *err);

/* Sets one of those keys, or for NULL removes it. */
bool gk_is_sampling_key(const char *key);
gk_status gk_set_sampling_key(gk_plan *plan, const char *key, json_object *given, gk_error *err);

#endif
