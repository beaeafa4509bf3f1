/* A router's product, in F32 throughout. Anywhere else a rounding changes a result a little, but here it can give a
 * token another expert. A block takes one panel and up to eight tokens, and its warps take the tiles in turn. */
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/linear.cuh"

namespace gk_cuda {
namespace {

constexpr int WARPS = 16, THREADS = WARPS * WARP;

/* For each token, the products with a lane's two rows and the squares of the inputs. */
using Sums = float[FEW_TOKENS][3];

DEVICE_FN void add_tile(const Linear &step, const Rows &input, int tokens, int panel, int tile, Sums &sums) {
    const Matrix &matrix = step.parts[0].matrix;
    Packed packed;
    load_tile<GK_TYPE_F32>(packed, matrix.data, panel * matrix.tiles + tile);
#pragma unroll 2
    for (int quarter = 0; quarter < 4; quarter++) {
        /* Past the end, the weights are zeros. */
        int wanted = tile * TILE + lane_index() % 4 * RUN + 8 * quarter, at = min(wanted, step.cols - 8);
        Eight a = Run<GK_TYPE_F32>(packed, 0, nullptr).floats(quarter),
              b = Run<GK_TYPE_F32>(packed, 1, nullptr).floats(quarter);
        Eight gain = step.norm.gain ? load_constant_eight(step.norm.gain + at) : Eight{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
        for (int token = 0; token < FEW_TOKENS; token++) {
            Eight x = token < tokens && at == wanted ? load_eight(input[token] + at) : Eight{};
#pragma unroll
            for (int i = 0; i < 8 && token < tokens; i++) {
                sums[token][0] += a.v[i] * gain.v[i] * x.v[i];
                sums[token][1] += b.v[i] * gain.v[i] * x.v[i];
                sums[token][2] += x.v[i] * x.v[i];
            }
        }
    }
}

__global__ void __launch_bounds__(THREADS, 1) router_kernel(const __grid_constant__ Linear step, Operands io) {
    __shared__ Sums shares[WARPS][8];
    const Matrix &matrix = step.parts[0].matrix;
    const int warp = warp_index(), panel = blockIdx.y, first = blockIdx.x * FEW_TOKENS;
    const int tokens = min(FEW_TOKENS, io.tokens - first);
    if (warp < matrix.tiles && first == 0)
        prefetch(matrix.data + matrix.layout.tile_at(panel * matrix.tiles + warp), matrix.layout.own_at(WARP));
    take_turn();
    Sums sums = {};
    for (int tile = warp; tile < matrix.tiles; tile += WARPS)
        add_tile(step, {io.input[first], io.input.pitch}, tokens, panel, tile, sums);
#pragma unroll
    for (int i = 0; i < 3 * FEW_TOKENS; i++) {
        if (i / 3 >= tokens)
            break;
        float sum = reduce_lanes<Sum>(sums[i / 3][i % 3], 4);
        if (lane_index() % 4 == 0)
            shares[warp][lane_index() / 4][i / 3][i % 3] = sum;
    }
    __syncthreads();
    const int token = threadIdx.x / 8, g = threadIdx.x % 8;
    if (token >= tokens)
        return;
    float total[1][4] = {}, squares = 0;
#pragma unroll
    for (int from = 0; from < WARPS; from++) {
        const float *share = shares[from][g][token];
        total[0][0] += share[0], total[0][2] += share[1], squares += share[2];
    }
    float factor = step.norm.kind == GK_NORM_RMS ? rsqrtf(squares / step.cols + step.norm.eps) : 1;
    finish<1>(step, step.parts[0], 0, panel, g, total, [&](int) { return Column{io.output[first + token], factor}; });
}

} // namespace

bool suits_router(const Linear &step) {
    return step.part_count == 1 && step.parts[0].matrix.type == GK_TYPE_F32 && step.stack.matrices == 1 &&
           step.stack.uses == 1 && step.parts[0].rows <= GK_COMMON_EXPERTS && step.cols % 8 == 0 &&
           step.norm.kind != GK_NORM_LAYER && !step.norm.bias;
}

void multiply_router(Queue &queue, const Linear &step, const Operands &io) {
    queue.launch(router_kernel, {dim3(divide_up(io.tokens, FEW_TOKENS), step.parts[0].matrix.panels), THREADS}, step,
                 io);
}

} // namespace gk_cuda
