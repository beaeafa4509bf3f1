/* What all vocabularies share: telling known ones apart, and keeping tokens unique. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "migrate/steps.h"

uint64_t gk_fingerprint(uint64_t hash, const gk_str *strings, size_t count) {
    for (size_t i = 0; i < count; i++)
        hash = XXH3_64bits_withSeed(strings[i].ptr, strings[i].len, hash);
    return hash;
}

gk_str gk_padding_token(gk_arena *arena, size_t id) {
    return gk_arena_printf(arena, "[PAD%zu]", id);
}

gk_status gk_rename_duplicates(gk_migration *m, gk_str *tokens, int32_t *types, size_t count, size_t *renamed,
                               gk_error *err) {
    gk_arena *arena = &m->plan->arena;
    gk_strmap first = {0};
    bool enough_memory = gk_strmap_reserve(&first, count);
    for (size_t id = count; enough_memory && id-- > 0;)
        enough_memory = gk_strmap_put(&first, tokens[id], (int32_t)id);
    *renamed = 0;
    for (size_t id = 0; enough_memory && id < count; id++) {
        if (gk_strmap_get(&first, tokens[id]) == (int32_t)id)
            continue;
        tokens[id] = gk_padding_token(arena, id);
        for (size_t n = 2; gk_strmap_get(&first, tokens[id]) >= 0 && !arena->failed; n++)
            tokens[id] = gk_arena_printf(arena, "[PAD%zu.%zu]", id, n);
        types[id] = GK_TOKEN_UNUSED;
        ++*renamed;
    }
    gk_strmap_free(&first);
    return enough_memory ? gk_arena_check(arena, err) : gk_fail_memory(err);
}
