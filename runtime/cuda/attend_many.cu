/* Attention for a batch, on tensor cores. A block takes 64 queries of one head and passes over its keys a tile at a
 * time with an online softmax, so scores never leave the registers. Each warp has 16 queries. In every fragment, a
 * lane holds rows lane/4 and lane/4 + 8, and columns 2 * (lane%4) and the next of each eight. */
#include "runtime/cuda/head.cuh"

namespace gk_cuda {
namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP, WARP_QUERIES = 16, QUERIES = WARPS * WARP_QUERIES;

/* One warp per head of a token: queries go back where they were, keys and values into the cache. */
__global__ void __launch_bounds__(THREADS) place_heads(gk_attend_step step, Cache cache, int first_position, Rows qkv) {
    __shared__ __align__(16) float heads[WARPS][MAX_HEAD];
    await_previous_kernel();
    int warp = threadIdx.x / WARP, index = blockIdx.y * WARPS + warp, position = first_position + blockIdx.x;
    int kv_index = index - step.heads;
    if (kv_index >= 2 * step.kv_heads)
        return;
    prepare_head(step, qkv[blockIdx.x], index, position, heads[warp]);
    if (kv_index >= 0) {
        __half *cached = kv_index < step.kv_heads ? cache.keys : cache.values;
        store_head(step, heads[warp], cached + cache_offset(step, cache, kv_index % step.kv_heads, position));
        return;
    }
    for (int at = threadIdx.x % WARP; at < step.head_size; at += WARP)
        qkv[blockIdx.x][index * step.head_size + at] = heads[warp][at];
}

/* The output columns that fit a warp's registers. A longer head takes two blocks, which both work out the scores. */
constexpr int MAX_PART = 128;

/* Keys or values in shared memory. */
template <int KEYS, int SIZE> struct Tile {
    __align__(16) __half rows[KEYS][SIZE + 8]; /* The gap puts eight rows in different banks. */

    /* What is missing becomes zero: a stale NaN would survive a weight of 0. */
    DEVICE_FN void fill(const __half *src, int pitch, int keys, int size) {
#pragma unroll
        for (int i = 0; i < KEYS * SIZE / 8 / THREADS; i++) {
            int piece = i * THREADS + threadIdx.x, key = piece / (SIZE / 8), at = piece % (SIZE / 8) * 8;
            *(uint4 *)&rows[key][at] = key < keys && at < size ? *(const uint4 *)(src + key * pitch + at) : uint4{};
        }
    }
};

/* One warp's queries, of up to SIZE values, and what they have gathered so far. `r` picks one of a lane's two rows. */
template <int SIZE> struct Queries {
    static constexpr int KEYS = SIZE > MAX_PART ? 32 : 64, PART = GK_MIN(SIZE, MAX_PART);
    using Scores = float[KEYS / 8][4];

    uint32_t fragments[SIZE / 16][4];
    float sum[PART / 8][4] = {};
    float top[2] = {Max::identity, Max::identity}, total[2] = {0, 0}; /* `total` covers this lane's columns only. */

    DEVICE_FN void load(int r, const float *query, int head_size) {
#pragma unroll
        for (int eight = 0; eight < SIZE / 8; eight++) {
            int at = 8 * eight + threadIdx.x % 4 * 2;
            float2 pair = at < head_size ? *(const float2 *)(query + at) : float2{};
            fragments[eight / 2][eight % 2 * 2 + r] = to_half_pair(pair.x, pair.y);
        }
    }

    DEVICE_FN void multiply_keys(const Tile<KEYS, SIZE> &keys, Scores &scores) const {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int d = 0; d < SIZE / 16; d++)
#pragma unroll
            for (int k = 0; k < KEYS / 16; k++) {
                uint32_t b[4];
                load_fragments<false>(b, &keys.rows[16 * k + lane / 16 * 8 + lane % 8][16 * d + lane / 8 % 2 * 8]);
                multiply_fragments(scores[2 * k], fragments[d], b[0], b[1]);
                multiply_fragments(scores[2 * k + 1], fragments[d], b[2], b[3]);
            }
    }

    /* Turns a row of products into weights. `lead` is how far its query is past the tile's first key. */
    DEVICE_FN void soften(int r, Scores &scores, float scale, float slope, int lead) {
        float new_top = top[r];
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            int distance = lead - (i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2);
            float &score = scores[i / 2][2 * r + i % 2];
            score = distance < 0 ? -INFINITY : scale * score - slope * distance;
            new_top = fmaxf(new_top, score);
        }
        new_top = reduce_lanes<Max>(new_top, 4);
        float keep = __expf(top[r] - new_top);
        top[r] = new_top;
        total[r] *= keep;
#pragma unroll
        for (int i = 0; i < PART / 4; i++)
            sum[i / 2][2 * r + i % 2] *= keep;
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            float &score = scores[i / 2][2 * r + i % 2];
            score = __expf(score - new_top);
            total[r] += score;
        }
    }

    DEVICE_FN void gather_values(const Tile<KEYS, PART> &values, const Scores &weights) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            const float *left = weights[2 * k], *right = weights[2 * k + 1];
            const uint32_t a[4] = {to_half_pair(left[0], left[1]), to_half_pair(left[2], left[3]),
                                   to_half_pair(right[0], right[1]), to_half_pair(right[2], right[3])};
#pragma unroll
            for (int d = 0; d < PART / 16; d++) {
                uint32_t b[4];
                load_fragments<true>(b, &values.rows[16 * k + lane % 16][16 * d + lane / 16 * 8]);
                multiply_fragments(sum[2 * d], a, b[0], b[1]);
                multiply_fragments(sum[2 * d + 1], a, b[2], b[3]);
            }
        }
    }

    /* Every lane calls it; those whose row is past the batch pass a size of 0. */
    DEVICE_FN void store(int r, float *output, int size) const {
        float inverse = __fdividef(1, reduce_lanes<Sum>(total[r], 4));
#pragma unroll
        for (int eight = 0; eight < PART / 8; eight++) {
            int at = 8 * eight + threadIdx.x % 4 * 2;
            if (at < size)
                *(float2 *)(output + at) = {sum[eight][2 * r] * inverse, sum[eight][2 * r + 1] * inverse};
        }
    }
};

template <int SIZE>
__global__ void __launch_bounds__(THREADS)
    attend_tiles(gk_attend_step step, Cache cache, int position, Rows qkv, Rows output, int count) {
    constexpr int KEYS = Queries<SIZE>::KEYS, PART = Queries<SIZE>::PART, PARTS = SIZE / PART;
    __shared__ Tile<KEYS, SIZE> keys;
    __shared__ Tile<KEYS, PART> values;
    await_previous_kernel();
    int part = blockIdx.x % PARTS * PART, pitch = padded(step.head_size);
    int head = blockIdx.x / PARTS, kv_head = head / (step.heads / step.kv_heads), column = head * step.head_size;
    int block_first = (gridDim.y - 1 - blockIdx.y) * QUERIES; /* Late queries have the most to do, so they go first. */
    int warp_first = block_first + threadIdx.x / WARP * WARP_QUERIES, token = warp_first + threadIdx.x % WARP / 4;
    int end = position + min(block_first + QUERIES, count);
    float slope = step.alibi ? __ldg(step.alibi + head) : 0;

    Queries<SIZE> queries;
#pragma unroll
    for (int r = 0; r < 2; r++)
        queries.load(r, qkv[min(token + 8 * r, count - 1)] + column, step.head_size);
#pragma unroll 1
    for (int first = 0; first < end; first += KEYS) {
        size_t offset = cache_offset(step, cache, kv_head, first);
        __syncthreads();
        keys.fill(cache.keys + offset, pitch, end - first, pitch);
        values.fill(cache.values + offset + part, pitch, end - first, pitch - part);
        __syncthreads();
        if (warp_first >= count || first >= position + warp_first + WARP_QUERIES)
            continue;
        typename Queries<SIZE>::Scores scores = {};
        queries.multiply_keys(keys, scores);
#pragma unroll
        for (int r = 0; r < 2; r++)
            queries.soften(r, scores, step.scale, slope, position + token + 8 * r - first);
        queries.gather_values(values, scores);
    }
#pragma unroll
    for (int r = 0; r < 2; r++)
        queries.store(r, output[min(token + 8 * r, count - 1)] + column + part,
                      token + 8 * r < count ? step.head_size - part : 0);
}

} // namespace

void attend_many(Queue &queue, const gk_attend_step &step, Cache cache, int position, Rows qkv, Rows output,
                 int count) {
    queue.launch(place_heads, {dim3(count, divide_up(step.heads + 2 * step.kv_heads, WARPS)), THREADS}, step, cache,
                 position, qkv);
    auto kernel = step.head_size <= 64    ? attend_tiles<64>
                  : step.head_size <= 128 ? attend_tiles<128>
                                          : attend_tiles<256>;
    int parts = divide_up(step.head_size, MAX_PART);
    queue.launch(kernel, {dim3(step.heads * parts, divide_up(count, QUERIES)), THREADS}, step, cache, position, qkv,
                 output, count);
}

} // namespace gk_cuda
