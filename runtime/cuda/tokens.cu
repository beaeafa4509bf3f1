/* The two ends of a model: from tokens to rows, and from logits to the loss of a token. One block per token. */
#include "runtime/cuda/steps.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = 512;

__global__ void __launch_bounds__(THREADS) embed_kernel(Embed step, Cursor cursor, Rows output) {
    await_previous_kernel();
    const Matrix &tokens = step.tokens, &positions = step.positions;
    int token = cursor.tokens[blockIdx.x], position = *cursor.position + blockIdx.x;
    for (int at = 8 * threadIdx.x; at < tokens.cols; at += 8 * THREADS) {
        Eight x = decode_eight(tokens.type, tokens[token], tokens.cols, at);
        Eight added = positions.rows ? decode_eight(positions.type, positions[position], positions.cols, at) : Eight{};
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] += added.v[i];
        store_eight(output[blockIdx.x] + at, x);
    }
}

__global__ void __launch_bounds__(THREADS) score_kernel(Rows logits, int vocab, const int32_t *targets, float *loss) {
    await_previous_kernel();
    const float *row = logits[blockIdx.x];
    float top = Max::identity, sum = 0;
    for (int i = threadIdx.x; i < vocab; i += THREADS)
        top = fmaxf(top, row[i]);
    top = reduce_block<Max>(top);
    for (int i = threadIdx.x; i < vocab; i += THREADS)
        sum += expf(row[i] - top);
    sum = reduce_block<Sum>(sum);
    if (threadIdx.x == 0)
        loss[blockIdx.x] = logf(sum) + (top - row[targets[blockIdx.x]]);
}

} // namespace

void embed(Queue &queue, const Embed &step, Cursor cursor, Rows output, int count) {
    queue.launch(embed_kernel, {(unsigned)count, THREADS}, step, cursor, output);
}

void score_rows(Queue &queue, Rows logits, int vocab, const int32_t *targets, float *loss, int count) {
    queue.launch(score_kernel, {(unsigned)count, THREADS}, logits, vocab, targets, loss);
}

} // namespace gk_cuda
