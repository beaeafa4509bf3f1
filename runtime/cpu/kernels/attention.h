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
        /* What is masked must weigh exactly 0: any trace of it would break ties in rounding. */
        vf score = v_load(scores + i), weights = (vf)((vi)v_exp(score - max) & (score != -INFINITY));
        v_store(scores + i, weights);
        sums += weights;
    }
    query->max = max;
    query->sum = query->sum * worth + v_sum(sums);
    return worth;
}

typedef float block_scores[FLOAT_TILE][GK_CPU_KEY_BLOCK];

/* `count` positions from this slot of the cache on, for `rows` queries. */
typedef struct cache_block {
    const gk_cpu_cache *cache;
    size_t slot;
    int count, rows;
} cache_block;

INLINE const uint16_t *scales_at(cache_block block, gk_cpu_plane plane, int dimension) {
    return plane.scales + (size_t)dimension / GK_CACHE_BLOCK * block.cache->capacity + block.slot;
}

INLINE void score_keys(gk_type_id type, cache_block block, const gk_cpu_query *queries, block_scores scores) {
    const int size = block.cache->head_size, step = type == GK_TYPE_F16 ? size : GK_CACHE_BLOCK;
    for (int i = 0; i < block.count; i += PANEL)
        for (int d = 0; d < size; d += step) {
            vf totals[2 * FLOAT_TILE] = {0};
            const uint8_t *keys = block.cache->keys.data + ((block.slot + i) * size + d * PANEL) * float_size(type);
            multiply_panel((float_rows){(const float *)queries + d, block.rows, QUERY_FLOATS, 1}, type, keys,
                           GK_MIN(step, size - d), totals);
            EACH(j, 2 * block.rows) {
                float *dst = scores[j / 2] + i + j % 2 * LANES;
                if (type == GK_TYPE_Q8_0)
                    totals[j] =
                        v_fma(totals[j], v_load_halves(scales_at(block, block.cache->keys, d) + i + j % 2 * LANES),
                              d ? v_load(dst) : (vf){0});
                v_store(dst, totals[j]);
            }
        }
}

/* The scales of values go into the weights, which are far fewer. */
INLINE void mix_values(gk_type_id type, cache_block block, block_scores weights, const float *worth,
                       gk_cpu_query *queries) {
    _Alignas(vf) block_scores scaled;
    const gk_cpu_cache *cache = block.cache;
    for (int d = 0; d < cache->value_size; d += PANEL) {
        for (int i = 0; type == GK_TYPE_Q8_0 && d % GK_CACHE_BLOCK == 0 && i < block.count; i += LANES) {
            vf scales = v_load_halves(scales_at(block, cache->values, d) + i);
            EACH(r, block.rows) {
                v_store(scaled[r] + i, v_load(weights[r] + i) * scales);
            }
        }
        vf totals[2 * FLOAT_TILE];
        EACH(j, 2 * block.rows) {
            totals[j] = v_load(queries[j / 2].out + d + j % 2 * LANES) * worth[j / 2];
        }
        const uint8_t *values =
            cache->values.data + ((size_t)d * cache->capacity + block.slot * PANEL) * float_size(type);
        multiply_panel(
            (float_rows){(float *)(type == GK_TYPE_Q8_0 ? scaled : weights), block.rows, GK_CPU_KEY_BLOCK, 1}, type,
            values, block.count, totals);
        store_totals(totals, block.rows, queries->out + d, QUERY_FLOATS);
    }
}

INLINE void attend_block(const gk_cpu_cache *cache, int first, int count, gk_cpu_query *queries, int rows) {
    _Alignas(vf) block_scores scores;
    cache_block block = {cache, (size_t)(first % cache->capacity), count, rows};
    if (cache->keys.scales)
        score_keys(GK_TYPE_Q8_0, block, queries, scores);
    else
        score_keys(GK_TYPE_F16, block, queries, scores);
    float worth[FLOAT_TILE];
    for (int r = 0; r < rows; r++)
        worth[r] = weigh_scores(&queries[r], scores[r], first, count, cache->softcap);
    if (cache->values.scales)
        mix_values(GK_TYPE_Q8_0, block, scores, worth, queries);
    else
        mix_values(GK_TYPE_F16, block, scores, worth, queries);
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
