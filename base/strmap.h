/* A hash table from strings to non-negative integers. `= {0}` is empty. It points at its keys and copies none. */
#ifndef GK_BASE_STRMAP_H
#define GK_BASE_STRMAP_H

#include "ggkit_format.h"

typedef struct gk_strmap {
    struct gk_strmap_slot *slots;
    size_t count, capacity;
    uint64_t seed;
} gk_strmap;

/* Makes room for `count` keys in all. False if memory runs out. */
bool gk_strmap_reserve(gk_strmap *map, size_t count);

/* Adds the key or replaces its value. False if memory runs out. */
bool gk_strmap_put(gk_strmap *map, gk_str key, int32_t value);

/* -1 if absent. */
int32_t gk_strmap_get(const gk_strmap *map, gk_str key);

void gk_strmap_free(gk_strmap *map);

#endif
