/* Where a string is in an array that never changes. At four bytes a slot, the index of a large vocabulary stays in the
 * processor's cache while it is built, which a general map's does not. */
#ifndef GK_BASE_STRING_INDEX_H
#define GK_BASE_STRING_INDEX_H

#include "base/arena.h"

typedef struct gk_string_index {
    const gk_str *strings;
    uint32_t *slots;
    uint32_t mask;
    bool has_repeats;
} gk_string_index;

/* For fewer than 2^30 strings. False if memory runs out. */
bool gk_string_index_build(gk_string_index *index, gk_arena *arena, const gk_str *strings, size_t count);

/* The first position of the string, or -1. */
int32_t gk_string_index_find(const gk_string_index *index, gk_str text);

#endif
