/* Linear probing. The bits of a slot under `mask` hold a position plus one, or 0 if it is free. The others hold more
 * of the hash, so that few strings are ever compared. */
#include "base/string_index.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/str.h"

enum { BATCH = 32 };

/* Seeded by an address, which a file cannot know, so it cannot choose strings that collide. */
static inline uint64_t hash_of(const gk_string_index *index, gk_str text) {
    return XXH3_64bits_withSeed(text.ptr, text.len, (uintptr_t)index->slots);
}

/* The slot that holds the text, or the free one that would. *tag is what belongs in its upper bits. */
static inline uint32_t *find_slot(const gk_string_index *index, gk_str text, uint64_t hash, uint32_t *tag) {
    *tag = (uint32_t)(hash >> 32) & ~index->mask;
    for (;; hash++) {
        uint32_t *slot = &index->slots[hash & index->mask];
        if (!*slot || ((*slot & ~index->mask) == *tag && gk_str_equal(index->strings[(*slot & index->mask) - 1], text)))
            return slot;
    }
}

/* Hashing them all first lets their cache misses overlap. */
static void insert_batch(gk_string_index *index, uint32_t first, uint32_t count) {
    uint64_t hashes[BATCH];
    for (uint32_t i = 0; i < count; i++) {
        hashes[i] = hash_of(index, index->strings[first + i]);
        __builtin_prefetch(&index->slots[hashes[i] & index->mask]);
    }
    for (uint32_t i = 0, tag; i < count; i++) {
        uint32_t *slot = find_slot(index, index->strings[first + i], hashes[i], &tag);
        index->has_repeats |= *slot != 0;
        if (!*slot)
            *slot = tag | (first + i + 1);
    }
}

bool gk_string_index_build(gk_string_index *index, gk_arena *arena, const gk_str *strings, size_t count) {
    size_t capacity = 2;
    while (capacity < count + count / 2 + 1)
        capacity *= 2;
    *index = (gk_string_index){
        .strings = strings, .slots = GK_NEW(arena, uint32_t, capacity), .mask = (uint32_t)capacity - 1};
    if (!index->slots)
        return false;
    memset(index->slots, 0, capacity * sizeof *index->slots); /* A fresh page that is read first faults twice. */
    for (size_t first = 0; first < count; first += BATCH)
        insert_batch(index, (uint32_t)first, (uint32_t)GK_MIN(count - first, BATCH));
    return true;
}

int32_t gk_string_index_find(const gk_string_index *index, gk_str text) {
    uint32_t tag;
    return (int32_t)(*find_slot(index, text, hash_of(index, text), &tag) & index->mask) - 1;
}
