/* Training adds one token per merge. So when a token's bytes are encoded with the merges of all earlier tokens, exactly
 * two pieces remain, and they are its own merge. A merge's rank is then the id of the token that it makes. */
#include "migrate/merges.h"

#include <string.h>

#include "model/vocab.h"

/* Twice the longest in any published vocabulary. It bounds the quadratic search below. */
enum { MAX_TOKEN_BYTES = 1024, NO_MERGE = INT32_MAX };

typedef struct pieces {
    const char *text;
    const gk_strmap *ids;
    const uint16_t *splits;
    size_t count;
    uint16_t start[MAX_TOKEN_BYTES + 1];
    int32_t rank[MAX_TOKEN_BYTES]; /* Of joining each piece to the next. */
} pieces;

static void rank_pair(pieces *p, size_t left) {
    p->rank[left] = NO_MERGE;
    if (left + 1 == p->count)
        return;
    int32_t id = gk_strmap_get(p->ids, (gk_str){p->text + p->start[left], p->start[left + 2] - p->start[left]});
    if (id >= 0 && p->splits[id] == p->start[left + 1] - p->start[left])
        p->rank[left] = id;
}

static bool merge_best_pair(pieces *p) {
    size_t best = 0;
    for (size_t i = 1; i < p->count; i++)
        if (p->rank[i] < p->rank[best])
            best = i;
    if (p->rank[best] == NO_MERGE)
        return false;
    p->count--;
    memmove(&p->start[best + 1], &p->start[best + 2], (p->count - best) * sizeof *p->start);
    memmove(&p->rank[best], &p->rank[best + 1], (p->count - best) * sizeof *p->rank);
    rank_pair(p, best);
    if (best > 0)
        rank_pair(p, best - 1);
    return true;
}

void gk_rebuild_merges(const gk_str *tokens, size_t count, const gk_strmap *ids, uint16_t *splits) {
    pieces p = {.ids = ids, .splits = splits};
    for (size_t id = 0; id < count; id++) {
        if (tokens[id].len < 2 || tokens[id].len > MAX_TOKEN_BYTES || gk_strmap_get(ids, tokens[id]) != (int32_t)id)
            continue;
        p.text = tokens[id].ptr;
        p.count = tokens[id].len;
        for (size_t i = 0; i <= p.count; i++)
            p.start[i] = i;
        for (size_t i = 0; i < p.count; i++)
            rank_pair(&p, i);
        while (merge_best_pair(&p))
            ;
        splits[id] = p.count == 2 ? p.start[1] : 0;
    }
}

gk_str gk_spell_merge(gk_arena *arena, gk_str token, size_t split) {
    gk_str left = gk_spell_bytes(arena, (gk_str){token.ptr, split});
    gk_str right = gk_spell_bytes(arena, (gk_str){token.ptr + split, token.len - split});
    return gk_arena_printf(arena, "%.*s %.*s", (int)left.len, left.ptr, (int)right.len, right.ptr);
}
