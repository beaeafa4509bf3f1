/* Attention over one head's cache. Queries go through it a block of positions at a time, keeping a running softmax.
 * Scoring and mixing are both products with a panel, so queries that share the cache share each load from it. */
#ifndef GK_RUNTIME_CPU_KERNELS_ATTENTION_H
#define GK_RUNTIME_CPU_KERNELS_ATTENTION_H

#include "runtime/cpu/kernels/floating.h"
#include "runtime/cpu/kernels/rowwise.h"

enum { QUERY_FLOATS = sizeof(gk_cpu_query) / sizeof(float) };

/* Turns a query's scores for the positions from `first` on into weights. Returns what its output so far is now
 * worth. `scores` has room for `count` rounded up to a panel. */
static float weigh_scores(gk_cpu_query *query, float *scores, int first, int count, float softcap) {
    int padded = (int)gk_round_up(count, PANEL), visible = GK_MAX(0, GK_MIN(count, query->position + 1 - first));
    for (int i = 0; softcap > 0 && i < padded; i += LANES)
        v_store(scores + i, soft_cap(v_load(scores + i), softcap));
    if (query->slope != 0)
        for (int i = 0; i < visible; i++)
            scores[i] -= query->slope * (float)(query->position - first - i);
    for (int i = 0; i < GK_MIN(query->first - first, visible); i++)
        scores[i] = -INFINITY;
    for (int i = visible; i < padded; i++)
        scores[i] = -INFINITY;

    vf top = v_splat(query->max), sums = {0};
    for (int i = 0; i < padded; i += PANEL)
        top = v_max(top, v_max(v_load(scores + i), v_load(scores + i + LANES)));
    float max = v_largest(top), worth = v_exp(v_splat(query->max - max))[0];
    for (int i = 0; i < padded; i += LANES) {
        vf weights = v_exp(v_load(scores + i) - max);
        v_store(scores + i, weights);
        sums += weights;
    }
    query->max = max;
    query->sum = query->sum * worth + v_sum(sums);
    return worth;
}

INLINE void attend_block(const gk_cpu_cache *cache, int first, int count, gk_cpu_query *queries, int rows) {
    _Alignas(vf) float scores[FLOAT_TILE][GK_CPU_KEY_BLOCK];
    const size_t slot = (size_t)(first % cache->capacity);
    for (int i = 0; i < count; i += PANEL) {
        vf totals[2 * FLOAT_TILE] = {0};
        const uint16_t *keys = cache->keys + (slot + i) * cache->head_size;
        multiply_panel((float_rows){.first = (float *)queries, .count = rows, .row_stride = QUERY_FLOATS, .stride = 1},
                       GK_TYPE_F16, keys, cache->head_size, totals);
        store_totals(totals, rows, (float *)scores + i, GK_CPU_KEY_BLOCK);
    }
    float worth[FLOAT_TILE];
    for (int r = 0; r < rows; r++)
        worth[r] = weigh_scores(&queries[r], scores[r], first, count, cache->softcap);
    for (int d = 0; d < cache->value_size; d += PANEL) {
        vf totals[2 * FLOAT_TILE];
        EACH(j, 2 * rows) {
            totals[j] = v_load(queries[j / 2].out + d + j % 2 * LANES) * worth[j / 2];
        }
        const uint16_t *values = cache->values + (size_t)d * cache->capacity + slot * PANEL;
        multiply_panel(
            (float_rows){.first = (float *)scores, .count = rows, .row_stride = GK_CPU_KEY_BLOCK, .stride = 1},
            GK_TYPE_F16, values, count, totals);
        store_totals(totals, rows, queries->out + d, QUERY_FLOATS);
    }
}

static void attend(const gk_cpu_cache *cache, int first, int end, gk_cpu_query *queries, int count) {
    for (; first < end; first += GK_CPU_KEY_BLOCK)
        for (int done = 0, rows; done < count; done += rows) {
            int left = count - done;
            rows = left >= FLOAT_TILE && left != 8 ? FLOAT_TILE : GK_MIN(left, 4); /* Eight are best as two fours. */
            int visible = GK_MIN(end, queries[done + rows - 1].position + 1) - first;
            int block = GK_MIN(visible, GK_CPU_KEY_BLOCK);
            switch (block > 0 && first + block > queries[done].first ? rows : 0) {
            case 0: break;
            case 1: attend_block(cache, first, block, queries + done, 1); break;
            case 2: attend_block(cache, first, block, queries + done, 2); break;
            case 3: attend_block(cache, first, block, queries + done, 3); break;
            case 4: attend_block(cache, first, block, queries + done, 4); break;
            default: attend_block(cache, first, block, queries + done, FLOAT_TILE); break;
            }
        }
}

#endif
