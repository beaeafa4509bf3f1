/* Attention for single tokens, in one kernel. A block takes a span of one cache head's keys, for a team of up to eight
 * of the queries that share it, so a key is read once for them all. Its warps take 16 keys at a time straight from
 * memory to the tensor cores, each with its own online softmax. Long contexts use more spans, and the last block of a
 * team to finish merges them. The grid does not depend on the position, so a graph can replay it. */
#include "runtime/cuda/head.cuh"

namespace gk_cuda {
namespace {

constexpr int TEAM = 8, WARPS = TEAM, THREADS = WARPS * WARP, KEYS = 16;
constexpr int PART = 128; /* Values of a head that a warp loads at once. */
constexpr int MIN_SPAN = 256, MAX_SPANS = 32;

COMMON_FN int teams_of(const gk_attend_step &step) {
    return divide_up(step.heads / step.kv_heads, TEAM);
}

/* A span's result for one query: its top score and total weight, two spare floats, and its sums. */
COMMON_FN int partial_size(const gk_attend_step &step) {
    return 4 + round_up(step.value_size, 4);
}

template <int SIZE> struct Shared {
    float2 rotations[SIZE / 2];
    __align__(16) __half queries[TEAM][SIZE + 32]; /* The gap puts neighboring rows in different banks. */
    union {
        __align__(16) float heads[WARPS][SIZE];
        __align__(16) float sums[WARPS][TEAM][64 + 4];
    };
    float tops[WARPS][TEAM], totals[WARPS][TEAM];
};

/* What one warp has gathered. With g for lane/4 and t for lane%4, `top` and `total` are query g's, the second for this
 * lane's keys only. sums[4c + j] is values 64c + 8g + 2j and the next, each for queries 2t and 2t + 1. */
template <int SIZE> struct Gathered {
    float top = Max::identity, total = 0, sums[SIZE / 16][4] = {};

    /* Keys from `first`, which is at `row` of the cache, up to `end`. */
    DEVICE_FN void add(const gk_attend_step &step, const View &view, const CachedHead &keys, const CachedHead &values,
                       const __half *query, int first, int row, int end) {
        const int lane = opaque(lane_index()), g = lane >> 2, t = lane & 3;
        auto exists = [&](int key) { return first + key >= view.begin && first + key < end; };
        uint4 v[PART / 16];
        auto load_values = [&](int part) {
            values.load(v, row, [&](int i) {
                int key = 2 * t + i % 2 + i / 2 % 2 * 8;
                return CachedHead::Piece{key, part + i / 4 * 64 + 8 * g, exists(key)};
            });
        };
        float scores[2][4] = {};
#pragma unroll 1
        for (int part = 0; part < (SIZE == PART ? PART : keys.size); part += PART) {
            uint4 k[PART / 16];
            keys.load(k, row, [&](int i) {
                return CachedHead::Piece{i % 2 * 8 + g, part + i / 2 * 32 + 8 * t, exists(i % 2 * 8 + g)};
            });
#pragma unroll
            for (int i = 0; i < PART / 16; i++) {
                uint4 q = *(const uint4 *)(query + part + i / 2 * 32 + 8 * t), key = keys.halves(k[i]);
                multiply_fragments(scores[i % 2], {q.x, 0, q.y, 0}, key.x, key.y);
                multiply_fragments(scores[i % 2], {q.z, 0, q.w, 0}, key.z, key.w);
            }
        }

        load_values(0);
        float weights[4], new_top = top;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            weights[i] = view.score(scores[i / 2][i % 2], first + i / 2 * 8 + 2 * t + i % 2, step.softcap);
            new_top = fmaxf(new_top, weights[i]);
        }
        new_top = reduce_lanes<Max>(new_top, 4);
        float keep = __expf(top - new_top);
        top = new_top, total *= keep;
#pragma unroll
        for (int i = 0; i < 4; i++)
            total += weights[i] = __expf(weights[i] - top);
        rescale(keep);

        uint32_t low = to_half_pair(weights[0], weights[1]), high = to_half_pair(weights[2], weights[3]);
#pragma unroll
        for (int part = 0; part < SIZE; part += PART) {
            if (part >= values.size)
                break;
            if (part > 0)
                load_values(part);
#pragma unroll
            for (int c = 0; c < PART / 64; c++) {
                uint4 a = values.halves(v[4 * c]), b = values.halves(v[4 * c + 1]);
                uint4 a8 = values.halves(v[4 * c + 2]), b8 = values.halves(v[4 * c + 3]);
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    auto pairs = [j](uint4 x, uint4 y, int which) {
                        return __byte_perm(word_of(x, j), word_of(y, j), which ? 0x7632 : 0x5410);
                    };
                    multiply_fragments(sums[part / 16 + 4 * c + j],
                                       {pairs(a, b, 0), pairs(a, b, 1), pairs(a8, b8, 0), pairs(a8, b8, 1)}, low, high);
                }
            }
        }
    }

    /* Each query's sums, by the factor that its lanes give. */
    DEVICE_FN void rescale(float factor) {
        const int t = lane_index() % 4;
        const float factors[2] = {__shfl_sync(ALL_LANES, factor, 8 * t), __shfl_sync(ALL_LANES, factor, 8 * t + 4)};
#pragma unroll
        for (int i = 0; i < SIZE / 4; i++)
            sums[i / 4][i % 4] *= factors[i % 2];
    }
};

template <int SIZE> DEVICE_FN float top_of(const Shared<SIZE> &shared, int query) {
    float top = Max::identity;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        top = fmaxf(top, shared.tops[warp][query]);
    return top;
}

/* Joins the warps' results, and gives warp q query q's: put(at, sum) for each value, after weigh(top, total). */
template <int KEY_SIZE, int SIZE, class Weigh, class Put>
DEVICE_FN void merge_warps(Shared<KEY_SIZE> &shared, Gathered<SIZE> &own, int size, Weigh weigh, Put put) {
    const int warp = threadIdx.x / WARP, lane = lane_index(), g = lane / 4, t = lane % 4;
    own.total = reduce_lanes<Sum>(own.total, 4);
    if (t == 0)
        shared.tops[warp][g] = own.top, shared.totals[warp][g] = own.total;
    __syncthreads();
    own.rescale(__expf(own.top - top_of(shared, g)));
    float top = top_of(shared, warp), total = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++)
        total += shared.totals[from][warp] * __expf(shared.tops[from][warp] - top);
    weigh(top, total);
#pragma unroll
    for (int c = 0; c < SIZE / 64; c++) {
        if (64 * c >= size)
            break;
        if (c > 0)
            __syncthreads();
#pragma unroll
        for (int query = 0; query < 2; query++) {
            Eight x;
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.v[i] = own.sums[4 * c + i / 2][i % 2 * 2 + query];
            store_eight(&shared.sums[warp][2 * t + query][8 * g], x);
        }
        __syncthreads();
#pragma unroll
        for (int at = lane; at < 64; at += WARP) {
            float sum = 0;
#pragma unroll
            for (int from = 0; from < WARPS; from++)
                sum += shared.sums[from][warp][at];
            if (64 * c + at < size)
                put(64 * c + at, sum);
        }
    }
}

/* True for the last block of the team to have left its result in memory. */
DEVICE_FN bool is_last_span(unsigned *spans_done, int spans) {
    __threadfence();
    __syncthreads();
    unsigned last = spans - 1;
    bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicInc(spans_done, last) == last); /* It wraps to zero. */
    __threadfence();
    return is_last;
}

/* By one warp, for one query. */
DEVICE_FN void merge_spans(const gk_attend_step &step, int head, const float *partials, int spans, float *output) {
    for (int at = 4 * lane_index(); at < step.value_size; at += 4 * WARP) {
        float top = Max::identity, total = 0, sums[4] = {};
#pragma unroll 8
        for (int span = 0; span < spans; span++) {
            const float *partial = partials + span * partial_size(step);
            float2 own = __ldcg((const float2 *)partial);
            float4 x = __ldcg((const float4 *)(partial + 4 + at));
            float new_top = fmaxf(top, own.x), keep = __expf(top - new_top), weight = __expf(own.x - new_top);
            top = new_top, total = keep * total + weight * own.y;
            sums[0] = keep * sums[0] + weight * x.x, sums[1] = keep * sums[1] + weight * x.y;
            sums[2] = keep * sums[2] + weight * x.z, sums[3] = keep * sums[3] + weight * x.w;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (at + i < step.value_size)
                output[at + i] = __fdividef(sums[i], softmax_divisor(step, head, top, total));
    }
}

/* The grid is tokens, by teams, by spans. If it `appends`, the blocks whose span ends with the token put its key and
 * value in the cache first; where a cache head has several teams, each writes the same bytes. */
template <int SIZE>
__global__ void __launch_bounds__(THREADS, SIZE == PART ? 2 : 1)
    attend_kernel(const __grid_constant__ gk_attend_step step, Sequences batch, SplitScratch scratch, bool appends) {
    __shared__ Shared<SIZE> shared;
    const int warp = warp_index(), lane = lane_index(), group = step.heads / step.kv_heads;
    const int kv_head = blockIdx.y / teams_of(step), skipped = blockIdx.y % teams_of(step) * TEAM;
    const int first_head = kv_head * group + skipped, members = min(TEAM, group - skipped);
    const Token token = batch.tokens[blockIdx.x];
    const State &state = token.states[batch.step];
    const View view(step, first_head + min(lane / 4, members - 1), token.position, token.end);
    const CachedHead keys(state.keys, state.length, kv_head, step.head_size);
    const CachedHead values(state.values, state.length, kv_head, step.value_size);

    const int origin = view.begin / KEYS * KEYS, length = state.length;
    const int span = max(MIN_SPAN, round_up(divide_up(view.end - origin, gridDim.z), KEYS));
    const int spans = divide_up(view.end - origin, span), begin = origin + blockIdx.z * span;
    const int end = min(begin + span, view.end);
    auto fetch = [&](int first) {
        if (first >= end)
            return;
        prefetch(keys.row(first % length), KEYS * keys.pitch);
        prefetch(values.row(first % length), KEYS * values.pitch);
    };
    fetch(begin + warp * KEYS);
    if (begin < end)
        find_rotations(step, state, token.position, shared.rotations);
    __syncthreads();
    take_turn();
    if (begin >= end)
        return;

    const float *qkv = batch.qkv[blockIdx.x];
    for (int job = warp; job < members + (appends && end == view.end ? 2 : 0); job += WARPS) {
        if (job >= members) {
            append_head(step, state, qkv, (job - members) * step.kv_heads + kv_head, token.position, shared.rotations,
                        shared.heads[warp]);
            continue;
        }
        prepare_head(step, qkv, first_head + job, shared.rotations, shared.heads[warp]);
        for (int at = 8 * lane; at < round_up(step.head_size, PART); at += 8 * WARP)
            *(uint4 *)&shared.queries[job][at] = to_halves(load_eight(shared.heads[warp] + at));
    }
    __syncthreads();

    Gathered<GK_MIN(SIZE, GK_COMMON_VALUE_SIZE)> own;
#pragma unroll 1
    for (int first = begin + warp * KEYS; first < end; first += WARPS * KEYS) {
        fetch(first + WARPS * KEYS);
        own.add(step, view, keys, values, shared.queries[min(lane / 4, members - 1)], first, first % length, end);
    }

    const int head = first_head + min(warp, members - 1), team = blockIdx.x * gridDim.y + blockIdx.y;
    float *output = batch.output[blockIdx.x] + head * step.value_size, factor = 1;
    float *partials = spans > 1 ? scratch.partials + (team * TEAM + warp) * gridDim.z * partial_size(step) : nullptr;
    float *target = partials ? partials + blockIdx.z * partial_size(step) + 4 : output;
    merge_warps(
        shared, own, step.value_size,
        [&](float top, float total) {
            if (!partials)
                factor = __fdividef(1, softmax_divisor(step, head, top, total));
            else if (lane == 0)
                target[-4] = top, target[-3] = total;
        },
        [&](int at, float sum) {
            if (warp < members)
                target[at] = sum * factor;
        });
    if (spans > 1 && is_last_span(scratch.spans_done + team, spans) && warp < members)
        merge_spans(step, head, partials, spans, output);
}

} // namespace

/* Spans are added only while there are processors without a block. */
size_t partial_floats(const Card &card, const gk_attend_step &step) {
    return (size_t)card.processors * TEAM * partial_size(step);
}

void attend_few(Queue &queue, const gk_attend_step &step, const Sequences &batch, SplitScratch scratch) {
    bool appends = batch.count == 1 && !step.cache_from;
    if (batch.count > 1 && !step.cache_from)
        place_heads(queue, step, batch, false);
    int tokens = batch.sequences * batch.count, teams = step.kv_heads * teams_of(step);
    int spans = GK_MIN(GK_MAX(queue.card.processors / teams / tokens, 1), MAX_SPANS);
    auto kernel = step.head_size <= 128   ? attend_kernel<128>
                  : step.head_size <= 256 ? attend_kernel<256>
                                          : attend_kernel<GK_MAX_HEAD_SIZE>;
    queue.launch(kernel, {dim3(tokens, teams, spans), THREADS}, step, batch, scratch, appends);
}

} // namespace gk_cuda
