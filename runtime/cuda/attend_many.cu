/* Attention for a batch, on tensor cores. A block takes 64 queries of one head and passes over its keys a tile at a
 * time with an online softmax, so scores never leave the registers. Each warp has 16 queries. In every fragment, a
 * lane holds rows lane/4 and lane/4 + 8, and columns 2 * (lane%4) and the next of each eight. */
#include "runtime/cuda/head.cuh"

namespace gk_cuda {
namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP, WARP_QUERIES = 16, QUERIES = WARPS * WARP_QUERIES;
constexpr int BLOCK_HEADS = 4 * WARPS;

/* Warps take a token's heads in turn: queries go back where they were, keys and values into the cache. */
__global__ void __launch_bounds__(THREADS)
    place_kernel(const __grid_constant__ gk_attend_step step, Sequences batch, int first_head, int end_head) {
    __shared__ __align__(16) float heads[WARPS][GK_MAX_HEAD_SIZE];
    __shared__ float2 rotations[GK_MAX_HEAD_SIZE / 2];
    const Token token = batch.tokens[blockIdx.x];
    const State &state = token.states[batch.step];
    find_rotations(step, state, token.position, rotations);
    __syncthreads();
    take_turn();
    float *qkv = batch.qkv[blockIdx.x], *head = heads[threadIdx.x / WARP];
    first_head += blockIdx.y * BLOCK_HEADS;
    for (int index = first_head + warp_index(); index < min(first_head + BLOCK_HEADS, end_head); index += WARPS) {
        if (index >= step.heads) {
            append_head(step, state, qkv, index - step.heads, token.position, rotations, head);
            continue;
        }
        prepare_head(step, qkv, index, rotations, head);
        for (int at = lane_index(); at < step.head_size; at += WARP)
            qkv[head_column(step, index) + at] = head[at];
    }
}

/* The output columns that fit a warp's registers. A longer head takes two blocks, which both work out the scores. */
constexpr int MAX_PART = 128;

/* Keys or values in shared memory. */
template <int KEYS, int SIZE> struct Tile {
    static constexpr int SHARE = KEYS * SIZE / 8 / THREADS;
    __align__(16) __half rows[KEYS][SIZE + 8]; /* The gap puts eight rows in different banks. */

    /* From column `part`. Only the keys from `begin` to `end` of the tile exist. */
    DEVICE_FN void fill(const CachedHead &head, int row, int part, int begin, int end) {
        uint4 stored[SHARE];
        const int first = threadIdx.x / (SIZE / 8), at = threadIdx.x % (SIZE / 8) * 8, stride = KEYS / SHARE;
        head.load(stored, row, [&](int i) {
            int key = first + i * stride;
            return CachedHead::Piece{key, part + at, key >= begin && key < end};
        });
#pragma unroll
        for (int i = 0, key = first; i < SHARE; i++, key += stride)
            *(uint4 *)&rows[key][at] = head.halves(stored[i]);
    }
};

/* One warp's queries, of up to SIZE values, and what they have gathered so far. `r` picks one of a lane's two rows. */
template <int SIZE> struct Queries {
    static constexpr int KEYS = SIZE > MAX_PART ? KEY_TILE / 2 : KEY_TILE, PART = GK_MIN(SIZE, MAX_PART);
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
        int lane = lane_index();
#pragma unroll
        for (int d = 0; d < SIZE / 16; d++)
#pragma unroll
            for (int k = 0; k < KEYS / 16; k++) {
                uint32_t b[4];
                uint4 a = {fragments[d][0], fragments[d][1], fragments[d][2], fragments[d][3]};
                load_fragments<false>(b, &keys.rows[16 * k + lane / 16 * 8 + lane % 8][16 * d + lane / 8 % 2 * 8]);
                multiply_fragments(scores[2 * k], a, b[0], b[1]);
                multiply_fragments(scores[2 * k + 1], a, b[2], b[3]);
            }
    }

    /* Turns a row of products into weights. `first` is the tile's first key. */
    DEVICE_FN void soften(int r, Scores &scores, const View &view, float softcap, int first) {
        float new_top = top[r];
        auto score_all = [&](auto score_of) {
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                float &score = scores[i / 2][2 * r + i % 2];
                score = score_of(score, first + i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2);
                new_top = fmaxf(new_top, score);
            }
        };
        if (softcap > 0)
            score_all([&](float product, int key) { return view.score(product, key, softcap); });
        else if (view.slope != 0 || first < view.begin || first + KEYS > view.end)
            score_all([&](float product, int key) { return view.score(product, key, 0); });
        else
            score_all([&](float product, int) { return view.scale * product; });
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
        int lane = lane_index();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            const float *left = weights[2 * k], *right = weights[2 * k + 1];
            const uint4 a = {to_half_pair(left[0], left[1]), to_half_pair(left[2], left[3]),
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
    DEVICE_FN void store(int r, const gk_attend_step &step, int head, float *output, int size) const {
        float inverse = __fdividef(1, softmax_divisor(step, head, top[r], reduce_lanes<Sum>(total[r], 4)));
#pragma unroll
        for (int eight = 0; eight < PART / 8; eight++) {
            int at = 8 * eight + threadIdx.x % 4 * 2;
            if (at < size)
                *(float2 *)(output + at) = {sum[eight][2 * r] * inverse, sum[eight][2 * r + 1] * inverse};
        }
    }
};

template <int SIZE>
__global__ void __launch_bounds__(THREADS, 2)
    attend_tiles(const __grid_constant__ gk_attend_step step, Sequences batch) {
    constexpr int KEYS = Queries<SIZE>::KEYS, PART = Queries<SIZE>::PART;
    __shared__ Tile<KEYS, SIZE> key_tile;
    __shared__ Tile<KEYS, PART> value_tile;
    const int head = blockIdx.x, kv_head = head / (step.heads / step.kv_heads), part = blockIdx.z * PART;
    const int block_first = (gridDim.y - 1 - blockIdx.y) * QUERIES; /* Late queries have the most to do. */
    const int warp_first = block_first + warp_index() * WARP_QUERIES, row = warp_first + lane_index() / 4;
    const Token token = batch.tokens[0];
    const State &state = token.states[batch.step];
    const CachedHead keys(state.keys, state.length, kv_head, step.head_size);
    const CachedHead values(state.values, state.length, kv_head, step.value_size);
    auto view_of = [&](int of) { return View(step, head, token.position + min(of, batch.count - 1), token.end); };
    const View views[2] = {view_of(row), view_of(row + 8)};
    const int begin = view_of(block_first).begin, end = view_of(block_first + QUERIES - 1).end, length = state.length;
    const int warp_end = warp_first < batch.count ? view_of(warp_first + WARP_QUERIES - 1).end : 0;
    take_turn();

    Queries<SIZE> queries;
#pragma unroll
    for (int r = 0; r < 2; r++)
        queries.load(r, batch.qkv[min(row + 8 * r, batch.count - 1)] + head_column(step, head), step.head_size);
#pragma unroll 1
    for (int first = begin / KEYS * KEYS; first < end; first += KEYS) {
        __syncthreads();
        key_tile.fill(keys, first % length, 0, begin - first, end - first);
        value_tile.fill(values, first % length, part, begin - first, end - first);
        __syncthreads();
        if (first >= warp_end)
            continue;
        typename Queries<SIZE>::Scores scores = {};
        queries.multiply_keys(key_tile, scores);
#pragma unroll
        for (int r = 0; r < 2; r++)
            queries.soften(r, scores, views[r], step.softcap, first);
        queries.gather_values(value_tile, scores);
    }
#pragma unroll
    for (int r = 0; r < 2; r++)
        queries.store(r, step, head, batch.output[min(row + 8 * r, batch.count - 1)] + head * step.value_size + part,
                      row + 8 * r < batch.count ? step.value_size - part : 0);
}

} // namespace

void place_heads(Queue &queue, const gk_attend_step &step, const Sequences &batch, bool with_queries) {
    int first = with_queries ? 0 : step.heads, end = step.heads + (step.cache_from ? 0 : 2 * step.kv_heads);
    queue.launch(place_kernel, {dim3(batch.count, divide_up(end - first, BLOCK_HEADS)), THREADS}, step, batch, first,
                 end);
}

void attend_many(Queue &queue, const gk_attend_step &step, const Sequences &batch) {
    place_heads(queue, step, batch, true);
    auto kernel = step.head_size <= 64    ? attend_tiles<64>
                  : step.head_size <= 128 ? attend_tiles<128>
                                          : attend_tiles<LARGEST_TILED_HEAD>;
    dim3 grid(step.heads, divide_up(batch.count, QUERIES), divide_up(step.value_size, MAX_PART));
    queue.launch(kernel, {grid, THREADS, 0, true}, step, batch);
}

} // namespace gk_cuda
