/* The steps that take one token's row at a time and have no matrix: MAP, ROUTE and MIX. */
#include "runtime/cuda/steps.cuh"

namespace gk_cuda {
namespace {

constexpr int MOST_THREADS = 1024, MIX_THREADS = 256;

/* One block per token and piece. */
__global__ void __launch_bounds__(MOST_THREADS) map_kernel(gk_map_step step, Rows inputs, Rows gates, Rows outputs) {
    const int width = (int)step.width, piece = blockIdx.y;
    const gk_norm &norm = step.norm;
    const float *input = inputs[blockIdx.x] + piece * step.input.stride;
    float *output = outputs[blockIdx.x] + piece * step.output.stride;
    float mean = 0, factor = 1;
    take_turn();
    if (norm.kind == GK_NORM_LAYER) {
        for (int i = threadIdx.x; i < width; i += blockDim.x)
            mean += input[i];
        mean = reduce_block<0, Sum>(mean) / width;
    }
    if (norm.kind != GK_NORM_NONE) {
        float squares = 0;
#pragma unroll 4
        for (int i = threadIdx.x; i < width; i += blockDim.x)
            squares += (input[i] - mean) * (input[i] - mean);
        factor = rsqrtf(reduce_block<1, Sum>(squares) / width + norm.eps);
    }
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float x = input[i], earlier = step.add ? output[i] : 0;
        if (norm.kind != GK_NORM_NONE)
            x = (x - mean) * factor * __ldg(norm.gain + piece * step.gain_stride + i) +
                (norm.bias ? __ldg(norm.bias + i) : 0);
        if (step.gate_width)
            x *= activate(step.activation, gates[blockIdx.x][piece * step.gate.stride + (step.gate_width > 1 ? i : 0)]);
        output[i] = earlier + x * step.scale;
    }
}

/* ---- Routing, with a warp for each token */

/* The first of the largest. Even if none is a number, it is one that exists. */
DEVICE_FN int find_best(const float *values, int count) {
    float top = -INFINITY;
    int at = 0;
    for (int i = lane_index(); i < count; i += WARP)
        if (values[i] > top)
            top = values[i], at = i;
    bool has_best = top == reduce_lanes<Max>(top);
    return (int)-reduce_lanes<Max>(has_best ? (float)-at : -INFINITY);
}

/* Each lane adds up the best two of some groups, and then strikes out those that too many others beat. */
DEVICE_FN void keep_best_groups(const gk_route_step &step, float *ranks, float *worths) {
    int size = step.experts / step.groups;
    for (int group = lane_index(); group < step.groups; group += WARP) {
        float first = -INFINITY, second = -INFINITY;
        for (int i = group * size; i < (group + 1) * size; i++)
            second = fmaxf(second, fminf(first, ranks[i])), first = fmaxf(first, ranks[i]);
        worths[group] = first + second;
    }
    __syncwarp();
    for (int group = lane_index(); group < step.groups; group += WARP) {
        int better = 0;
        for (int other = 0; other < step.groups; other++)
            better += worths[other] > worths[group] || (worths[other] == worths[group] && other < group);
        for (int i = 0; better >= step.groups_used && i < size; i++)
            ranks[group * size + i] = -INFINITY;
    }
    __syncwarp();
}

__global__ void __launch_bounds__(WARP) route_kernel(gk_route_step step, Rows logits, Rows routes) {
    float *scores = (float *)dynamic_shared(), *ranks = scores + step.experts;
    const int lane = lane_index();
    for (int i = lane; i < step.experts; i += WARP)
        ranks[i] = step.bias ? __ldg(step.bias + i) : 0;
    take_turn();
    float top = Max::identity, total = 0;
#pragma unroll 4
    for (int i = lane; i < step.experts; i += WARP)
        top = fmaxf(top, scores[i] = logits[blockIdx.x][i]);
    top = reduce_lanes<Max>(top);
    for (int i = lane; i < step.experts; i += WARP)
        total += scores[i] = step.sigmoid ? activate(GK_SIGMOID, scores[i]) : expf(scores[i] - top);
    float inverse = step.sigmoid ? 1 : __fdividef(1, reduce_lanes<Sum>(total));
    for (int i = lane; i < step.experts; i += WARP)
        ranks[i] += scores[i] *= inverse;
    __syncwarp();
    if (step.groups > 1)
        keep_best_groups(step, ranks, ranks + step.experts);

    float *chosen = ranks + step.experts, weights = 0;
    for (int use = 0; use < step.used; use++) {
        int expert = find_best(ranks, step.experts);
        weights += scores[expert];
        if (lane == expert % WARP)
            ranks[expert] = -INFINITY, chosen[use] = (float)expert;
    }
    __syncwarp();
    float factor = step.normed ? __fdividef(step.scale, fmaxf(weights, 0x1p-14f)) : step.scale;
    for (int use = lane; use < step.used; use += WARP)
        ((float2 *)routes[blockIdx.x])[use] = {chosen[use], scores[(int)chosen[use]] * factor};
}

__global__ void __launch_bounds__(MIX_THREADS) mix_kernel(gk_mix_step step, Rows routes, Rows parts, Rows output) {
    take_turn();
    int at = blockIdx.y * MIX_THREADS + threadIdx.x;
    if (at >= step.width)
        return;
    float sum = 0, earlier = step.add ? output[blockIdx.x][at] : 0;
#pragma unroll 8
    for (int use = 0; use < step.used; use++)
        sum += routes[blockIdx.x][2 * use + 1] * parts[blockIdx.x][use * step.width + at];
    output[blockIdx.x][at] = earlier + sum * step.scale;
}

} // namespace

void map_rows(Queue &queue, const gk_map_step &step, Rows input, Rows gate, Rows output, int count) {
    int each = count * step.count > queue.card.processors ? 4 : 1;
    int threads = GK_MIN(round_up(divide_up((int)step.width, each), WARP), MOST_THREADS);
    queue.launch(map_kernel, {dim3(count, step.count), threads}, step, input, gate, output);
}

void route(Queue &queue, const gk_route_step &step, Rows scores, Rows routes, int count) {
    queue.launch(route_kernel, {(unsigned)count, WARP, 3 * step.experts * sizeof(float)}, step, scores, routes);
}

void mix(Queue &queue, const gk_mix_step &step, Rows routes, Rows parts, Rows output, int count) {
    queue.launch(mix_kernel, {dim3(count, divide_up((int)step.width, MIX_THREADS)), MIX_THREADS}, step, routes, parts,
                 output);
}

} // namespace gk_cuda
