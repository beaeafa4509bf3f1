/* Whether the shards of a model belong together, from their headers alone. */
#ifndef GK_FORMAT_SPLIT_H
#define GK_FORMAT_SPLIT_H

#include "format/plan.h"

/* `model` has the first shard's metadata and the tensors of all; `later` are the `count` other shards, in order. The
 * error names the foreign one. */
gk_status gk_split_check(const gk_plan *model, const gk_plan *const *later, size_t count, gk_error *err);

#endif
