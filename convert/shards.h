/* Meta's shards each hold all of every vector and a slice of every matrix, and nothing says which model they are of. */
#ifndef GK_CONVERT_SHARDS_H
#define GK_CONVERT_SHARDS_H

#include "format/plan.h"

/* Fails, naming the foreign shard, unless one tensor's `parts`, which come from `paths`, can be of one model. With
 * `may_repeat`, two shards may hold the same slice. */
gk_status gk_shards_check(const gk_tensor *parts, const char *const *paths, size_t count, bool may_repeat,
                          gk_error *err);

/* Whether two tensors have the same type, shape and bytes. It stops reading at the first row that differs. */
gk_status gk_tensors_equal(const gk_tensor *a, const gk_tensor *b, bool *equal, gk_error *err);

#endif
