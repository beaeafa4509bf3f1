/* Rebuilding the merges of a byte-level BPE vocabulary from its tokens alone. */
#ifndef GK_MIGRATE_MERGES_H
#define GK_MIGRATE_MERGES_H

#include "base/arena.h"
#include "base/strmap.h"

/* Sets splits[id] to the length of the left side of the merge that makes token `id`, or to 0 if none does. `tokens`
 * are raw bytes, and `ids` holds those that merges may make; `splits` starts as zeros. */
void gk_rebuild_merges(const gk_str *tokens, size_t count, const gk_strmap *ids, uint16_t *splits);

/* That merge as GGUF stores it. */
gk_str gk_spell_merge(gk_arena *arena, gk_str token, size_t split);

#endif
