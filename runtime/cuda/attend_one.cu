/* Attention for one token in one kernel. A block takes one query head and a span of its keys; a few lanes share each
 * key and keep an online softmax. Long contexts use more spans, and the last block of a head to finish merges them.
 * The grid does not depend on the position, so a graph can replay it. */
#include "runtime/cuda/head.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = MAX_HEAD; /* At the end, each thread owns one value of the head. */
constexpr int DEPTH = 4;          /* Keys, and values, that a lane has in flight. */
constexpr int MIN_SPAN = 128, MAX_SPANS = 32, PREFETCH_KEYS_PER_WARP = 16;

/* About one for each processor of a large card, which leaves room there for the next kernel to start early. */
constexpr int WANTED_BLOCKS = 128;

int span_limit(const gk_attend_step &step, int context) {
    return GK_MIN(GK_MIN(GK_MAX(WANTED_BLOCKS / step.heads, 1), MAX_SPANS), divide_up(context, MIN_SPAN));
}

/* A softmax-weighted sum before its division: weights are exp(score - top), and they add up to `total`. */
template <class Value> struct Weighted {
    float top, total;
    Value sum;
};

/* The keys and values of a cache head. The newest are in shared memory, since another block may be storing them. */
struct History {
    const __half *keys, *values, *new_key, *new_value;
    int position, pitch;

    DEVICE_FN uint4 key(int index, int at) const {
        return *(const uint4 *)((index == position ? new_key : keys + (size_t)index * pitch) + at);
    }
    DEVICE_FN uint4 value(int index, int at) const {
        return *(const uint4 *)((index == position ? new_value : values + (size_t)index * pitch) + at);
    }
};

/* Each group of `lanes` lanes takes its turn of the keys, eight values to a lane. */
DEVICE_FN Weighted<Eight> scan(const History &history, const float *query, float scale, float slope, int lanes,
                               int begin, int end) {
    int group = threadIdx.x / lanes, groups = THREADS / lanes, at = threadIdx.x % lanes * 8;
    Eight q = load_eight(query + at);
    at = at < history.pitch ? at : 0; /* A spare lane's part of the query is zero. */
    Weighted<Eight> state = {Max::identity, 0, {}};
#pragma unroll 1
    for (int first = begin; first < end; first += DEPTH * groups) {
        uint4 key[DEPTH], value[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            int index = min(first + i * groups + group, end - 1);
            key[i] = history.key(index, at);
            value[i] = history.value(index, at);
        }
        float score[DEPTH], top = state.top;
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            int index = first + i * groups + group;
            float product = reduce_lanes<Sum>(dot(q, from_halves(key[i])), lanes);
            score[i] = index < end ? scale * product - slope * (history.position - index) : -INFINITY;
            top = fmaxf(top, score[i]);
        }
        float keep = __expf(state.top - top);
        state.top = top;
#pragma unroll
        for (int i = 0; i < DEPTH; i++, keep = 1) {
            float weight = __expf(score[i] - top);
            Eight v = from_halves(value[i]);
            state.total = state.total * keep + weight;
#pragma unroll
            for (int j = 0; j < 8; j++)
                state.sum.v[j] = state.sum.v[j] * keep + weight * v.v[j];
        }
    }
    return state;
}

/* Thread i gets value i of the head. */
DEVICE_FN Weighted<float> merge_groups(Weighted<Eight> state, int lanes) {
    __shared__ __align__(16) float sums[8 * THREADS];
    float top = reduce_block<Max>(state.top), keep = __expf(state.top - top);
#pragma unroll
    for (int j = 0; j < 8; j++)
        state.sum.v[j] *= keep;
    store_eight(sums + 8 * threadIdx.x, state.sum);
    /* The reduction's barriers also publish the sums. */
    Weighted<float> merged = {top, reduce_block<Sum>(threadIdx.x % lanes ? 0 : keep * state.total), 0};
    for (int at = threadIdx.x; at < 8 * THREADS; at += 8 * lanes)
        merged.sum += sums[at];
    return merged;
}

COMMON_FN int partial_size(const gk_attend_step &step) {
    return step.head_size + 2;
}

/* Leaves this span's result in memory. True for the last block of the head to do so. */
DEVICE_FN bool hand_in(const gk_attend_step &step, float *partial, unsigned *spans_done, int spans,
                       Weighted<float> own) {
    if ((int)threadIdx.x < step.head_size)
        partial[2 + threadIdx.x] = own.sum;
    if (threadIdx.x == 0)
        partial[0] = own.top, partial[1] = own.total;
    __threadfence();
    __syncthreads();
    unsigned last = spans - 1;
    bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicInc(spans_done, last) == last); /* It wraps to zero. */
    __threadfence();
    return is_last;
}

DEVICE_FN Weighted<float> merge_spans(const gk_attend_step &step, const float *partials, int spans) {
    Weighted<float> merged = {Max::identity, 0, 0};
#pragma unroll 4
    for (int span = 0; span < spans; span++) {
        const float *partial = partials + span * partial_size(step);
        Weighted<float> next = {__ldcg(partial), __ldcg(partial + 1), __ldcg(partial + 2 + threadIdx.x)};
        float top = fmaxf(merged.top, next.top), keep = __expf(merged.top - top), weight = __expf(next.top - top);
        merged = {top, keep * merged.total + weight * next.total, keep * merged.sum + weight * next.sum};
    }
    return merged;
}

/* Three warps prepare the query, the key and the value. One block per cache head also appends the key and the value. */
DEVICE_FN void prepare_token(const gk_attend_step &step, const Cache &cache, const float *qkv, int position,
                             bool has_newest, float (*heads)[MAX_HEAD], __half (*newest)[MAX_HEAD]) {
    int warp = threadIdx.x / WARP, head = blockIdx.x, sharing = step.heads / step.kv_heads, kv_head = head / sharing;
    if (warp == 0 || (warp < 3 && has_newest))
        prepare_head(step, qkv, warp ? step.heads + (warp - 1) * step.kv_heads + kv_head : head, position, heads[warp]);
    if (warp > 0 && warp < 3 && has_newest) {
        __half *cached = (warp == 1 ? cache.keys : cache.values) + cache_offset(step, cache, kv_head, position);
        store_head(step, heads[warp], newest[warp - 1]);
        if (head % sharing == 0)
            store_head(step, heads[warp], cached);
    }
    __syncthreads();
}

__global__ void __launch_bounds__(THREADS, 2) attend_kernel(gk_attend_step step, Cache cache, SplitScratch scratch,
                                                            Cursor cursor, const float *qkv, float *output) {
    __shared__ __align__(16) float heads[3][MAX_HEAD];
    __shared__ __align__(16) __half newest[2][MAX_HEAD];
    int head = blockIdx.x, position = __ldcg(cursor.position), pitch = padded(step.head_size);
    int span = max(MIN_SPAN, divide_up(position + 1, gridDim.y)), spans = divide_up(position + 1, span);
    int begin = blockIdx.y * span, end = min(begin + span, position + 1);
    size_t start = cache_offset(step, cache, head / (step.heads / step.kv_heads), 0);
    History history = {cache.keys + start, cache.values + start, newest[0], newest[1], position, pitch};

    int lane = threadIdx.x % WARP, early = begin + threadIdx.x / WARP * PREFETCH_KEYS_PER_WARP;
    if (lane < 2 && early < end)
        prefetch((lane ? history.values : history.keys) + (size_t)early * pitch,
                 min(PREFETCH_KEYS_PER_WARP, end - early) * pitch * sizeof(__half));
    if (threadIdx.x == 0 && step.rope_pairs)
        prefetch(step.rope_freq, padded(step.rope_pairs) * sizeof(float));
    await_previous_kernel();
    if (begin >= end)
        return;

    prepare_token(step, cache, qkv, position, end > position, heads, newest);
    int lanes = 1;
    while (8 * lanes < pitch)
        lanes *= 2;
    float slope = step.alibi ? __ldg(step.alibi + head) : 0;
    Weighted<float> result = merge_groups(scan(history, heads[0], step.scale, slope, lanes, begin, end), lanes);

    float *partials = scratch.partials + head * gridDim.y * partial_size(step);
    if (spans > 1 &&
        !hand_in(step, partials + blockIdx.y * partial_size(step), scratch.spans_done + head, spans, result))
        return;
    if ((int)threadIdx.x >= step.head_size)
        return;
    if (spans > 1)
        result = merge_spans(step, partials, spans);
    output[head * step.head_size + threadIdx.x] = __fdividef(result.sum, result.total);
}

} // namespace

void configure_attend_one(Queue &queue, const Card &card) {
    if (card.overlaps)
        queue.check(
            cudaFuncSetAttribute(attend_kernel, cudaFuncAttributePreferredSharedMemoryCarveout, SHARED_PERCENT));
}

size_t partial_floats(const gk_attend_step &step, int context) {
    return (size_t)step.heads * span_limit(step, context) * partial_size(step);
}

void attend_one(Queue &queue, const gk_attend_step &step, Cache cache, SplitScratch scratch, Cursor cursor,
                const float *qkv, float *output) {
    queue.launch(attend_kernel, {dim3(step.heads, span_limit(step, cache.context)), THREADS}, step, cache, scratch,
                 cursor, qkv, output);
}

} // namespace gk_cuda
