/* The two ends of a model: from tokens to rows, and from logits to the loss of a token. One block per token. */
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/steps.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = 512;

/* Warps take tiles in turn, and the four lanes that have the row's runs add them to what `earlier` holds, if any. */
template <int type>
DEVICE_FN void add_row(const Matrix &matrix, int row, int cols, const float *earlier, float *output) {
    for (int tile = threadIdx.x / WARP; tile < matrix.tiles && lane_index() / 4 == row % 8; tile += THREADS / WARP) {
        Packed packed;
        load_tile<type>(packed, matrix.data, (uint32_t)(row / PANEL) * matrix.tiles + tile);
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            int at = tile * TILE + lane_index() % 4 * RUN + 8 * quarter;
            if (at >= cols)
                break;
            Eight x = row % PANEL < 8 ? Run<type>(packed, 0, matrix.codebook).floats(quarter)
                                      : Run<type>(packed, 1, matrix.codebook).floats(quarter);
            Eight added = earlier ? load_eight(earlier + at) : Eight{};
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.v[i] += added.v[i];
            store_eight(output + at, x);
        }
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    embed_kernel(const __grid_constant__ Embed step, const Token *tokens, Rows output) {
    take_turn();
    const Token token = tokens[blockIdx.x];
    float *row = output[blockIdx.x];
#pragma unroll 1
    for (int pass = 0; pass < (step.positions.data ? 2 : 1); pass++) {
        const Matrix &matrix = pass ? step.positions : step.tokens;
        with_type(matrix.type, [&](auto type) {
            add_row<type.id>(matrix, pass ? token.position : token.id, step.cols, pass ? row : step.bias, row);
        });
        __syncthreads();
    }
}

__global__ void __launch_bounds__(THREADS) score_kernel(Rows logits, int vocab, const int32_t *targets, float *loss) {
    take_turn();
    const float *row = logits[blockIdx.x];
    float top = Max::identity, sum = 0;
    for (int i = threadIdx.x; i < vocab; i += THREADS)
        top = fmaxf(top, row[i]);
    top = reduce_block<0, Max>(top);
    for (int i = threadIdx.x; i < vocab; i += THREADS)
        sum += expf(row[i] - top);
    sum = reduce_block<1, Sum>(sum);
    if (threadIdx.x == 0)
        loss[blockIdx.x] = logf(sum) + (top - row[targets[blockIdx.x]]);
}

} // namespace

void embed(Queue &queue, const Embed &step, const Token *tokens, Rows output, int count) {
    queue.launch(embed_kernel, {(unsigned)count, THREADS}, step, tokens, output);
}

void score_rows(Queue &queue, Rows logits, int vocab, const int32_t *targets, float *loss, int count) {
    queue.launch(score_kernel, {(unsigned)count, THREADS}, logits, vocab, targets, loss);
}

} // namespace gk_cuda
