/* Making one file of a model that came in pieces. */
#ifndef GK_API_MERGE_H
#define GK_API_MERGE_H

#include "format/stream.h"

/* `first` is a first shard, a first byte part, or shards that were joined with cat. *plan, which must start as NULL,
 * has the notes; free it either way. */
gk_status gk_merge(const char *first, const char *output, const gk_writing *options, gk_plan **plan, gk_error *err);

#endif
