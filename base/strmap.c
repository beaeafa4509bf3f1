/* Open addressing with linear probing, never more than half full. */
#include "base/strmap.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/str.h"

struct gk_strmap_slot {
    gk_str key;
    uint32_t hash;
    uint32_t value_plus_one; /* 0: the slot is free. */
};

static struct gk_strmap_slot *find_slot(const gk_strmap *map, gk_str key, uint32_t hash) {
    for (size_t i = hash;; i++) {
        struct gk_strmap_slot *slot = &map->slots[i & (map->capacity - 1)];
        if (!slot->value_plus_one || (slot->hash == hash && gk_str_equal(slot->key, key)))
            return slot;
    }
}

static uint32_t hash_key(const gk_strmap *map, gk_str key) {
    return (uint32_t)XXH3_64bits_withSeed(key.ptr, key.len, map->seed);
}

bool gk_strmap_reserve(gk_strmap *map, size_t count) {
    if (count <= map->capacity / 2)
        return true;
    if (count > INT32_MAX)
        return false;
    gk_strmap grown = {.count = map->count, .capacity = 16, .seed = map->seed};
    while (grown.capacity / 2 < count)
        grown.capacity *= 2;
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (!grown.slots)
        return false;
    /* A randomized address as the seed keeps a file from choosing keys that collide. */
    if (!map->slots)
        grown.seed = (uintptr_t)grown.slots;
    for (size_t i = 0; map->slots && i < map->capacity; i++)
        if (map->slots[i].value_plus_one)
            *find_slot(&grown, map->slots[i].key, map->slots[i].hash) = map->slots[i];
    free(map->slots);
    *map = grown;
    return true;
}

bool gk_strmap_put(gk_strmap *map, gk_str key, int32_t value) {
    if (!gk_strmap_reserve(map, map->count + 1))
        return false;
    uint32_t hash = hash_key(map, key);
    struct gk_strmap_slot *slot = find_slot(map, key, hash);
    map->count += !slot->value_plus_one;
    *slot = (struct gk_strmap_slot){key, hash, (uint32_t)value + 1};
    return true;
}

int32_t gk_strmap_get(const gk_strmap *map, gk_str key) {
    return map->count ? (int32_t)(find_slot(map, key, hash_key(map, key))->value_plus_one - 1) : -1;
}

void gk_strmap_free(gk_strmap *map) {
    free(map->slots);
    *map = (gk_strmap){0};
}
