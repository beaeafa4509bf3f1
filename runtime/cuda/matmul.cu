/* A linear step for many tokens, on tensor cores. cuBLAS multiplies F16 by F16 and sums in F32; weights of other types
 * are expanded for it a slab at a time. Activations can pass F16's range, so each token's are scaled to fit. */
#include "runtime/cuda/steps.cuh"

namespace gk_cuda {
namespace {

constexpr int THREADS = 256;
constexpr size_t MAX_SLAB_BYTES = 256 << 20, SLAB_SHARE_OF_MEMORY = 256;

/* One block per token. The scale is a power of two, so it rounds nothing. `scales` may be null for none. */
__global__ void __launch_bounds__(THREADS)
    narrow_input(gk_norm norm, int cols, Rows input, __half *out, float *scales) {
    await_previous_kernel();
    NormedRow row(norm, input[blockIdx.x], cols);
    float inverse = 1;
    if (scales) {
        float largest = MaxMagnitude::identity;
        for (int at = 8 * threadIdx.x; at < cols; at += 8 * THREADS)
            largest = reduce_eight<MaxMagnitude>(row.eight(at), largest);
        const int exponent_bits = 0x7f800000;
        float scale = __int_as_float(__float_as_int(reduce_block<MaxMagnitude>(largest)) & exponent_bits) * 0x1p-14f;
        inverse = __fdividef(1, scale);
        if (threadIdx.x == 0)
            scales[blockIdx.x] = scale;
    }
    for (int at = 8 * threadIdx.x; at < cols; at += 8 * THREADS) {
        Eight x = row.eight(at);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] *= inverse;
        *(uint4 *)(out + (size_t)blockIdx.x * padded(cols) + at) = to_halves(x);
    }
}

/* One block per row. */
__global__ void __launch_bounds__(THREADS) expand_rows(Linear step, int first_row, __half *slab) {
    await_previous_kernel();
    StackRow row = row_of(step, first_row + blockIdx.x);
    __half *out = slab + (size_t)blockIdx.x * padded(step.cols);
    for (int at = 8 * threadIdx.x; at < step.cols; at += 8 * THREADS)
        *(uint4 *)(out + at) = to_halves(decode_eight(row.type, row.data, step.cols, at));
}

/* Each thread reads all of its share before it writes any, which keeps enough loads in flight. */
constexpr int FINISH_DEPTH = 4;

/* `products` may be the output. */
__global__ void __launch_bounds__(THREADS) finish_rows(Linear step, Rows products, const float *scales, Rows output) {
    await_previous_kernel();
    const float *product = products[blockIdx.x];
    float *out = output[blockIdx.x], scale = scales[blockIdx.x], x[FINISH_DEPTH], other[FINISH_DEPTH];
    int first = blockIdx.y * FINISH_DEPTH * THREADS + threadIdx.x, count = step.outputs();
#pragma unroll
    for (int i = 0; i < FINISH_DEPTH; i++) {
        int at = first + i * THREADS;
        x[i] = at < count ? product[at] : 0;
        other[i] = 0;
        if (at < count && (step.finish == GK_FINISH_GATE || step.finish == GK_FINISH_ADD))
            other[i] = step.finish == GK_FINISH_GATE ? product[count + at] : out[at];
    }
#pragma unroll
    for (int i = 0; i < FINISH_DEPTH; i++) {
        int at = first + i * THREADS;
        if (at >= count)
            break;
        if (step.finish == GK_FINISH_GATE)
            other[i] = scale * other[i] + bias_of(step, count + at);
        out[at] = finish(step, scale * x[i] + bias_of(step, at), other[i]);
    }
}

/* cuBLAS counts in columns: to it, our rows of weights are a transposed matrix and each token is a column. */
void multiply(Queue &queue, const MatmulScratch &scratch, const void *weights, int weight_pitch, int rows, int cols,
              Rows products, int count) {
    const float one = 1, zero = 0;
    if (queue.is_live())
        queue.check(cublasGemmEx(scratch.blas, CUBLAS_OP_T, CUBLAS_OP_N, rows, count, padded(cols), &one, weights,
                                 CUDA_R_16F, weight_pitch, scratch.inputs, CUDA_R_16F, padded(cols), &zero,
                                 products.data, CUDA_R_32F, products.pitch, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

} // namespace

/* Slabs are equal, so that no product is too small to fill the card, and keep the output aligned. */
int slab_rows(const Card &card, const Linear &step) {
    if (step.is_all_f16)
        return 0;
    size_t limit = GK_MIN(MAX_SLAB_BYTES, card.memory / SLAB_SHARE_OF_MEMORY);
    int most = (int)GK_MAX(limit / (padded(step.cols) * sizeof(__half)), 1);
    return round_up(divide_up(step.rows, divide_up(step.rows, most)), 64);
}

int product_pitch(const Linear &step) {
    return step.finish == GK_FINISH_ADD || step.finish == GK_FINISH_GATE ? padded(step.rows) : 0;
}

void matmul(Queue &queue, const Card &card, const MatmulScratch &scratch, const Linear &step, Rows input, Rows output,
            int count) {
    bool is_plain = step.finish == GK_FINISH_STORE && step.input_fits_f16 && !step.bias && step.clamp <= 0;
    Rows products = product_pitch(step) ? Rows{scratch.products, product_pitch(step)} : output;
    queue.launch(narrow_input, {(unsigned)count, THREADS}, step.norm, step.cols, input, scratch.inputs,
                 is_plain ? nullptr : scratch.input_scales);
    if (step.is_all_f16)
        multiply(queue, scratch, step.matrix[0].data, step.matrix[0].pitch / (int)sizeof(__half), step.rows, step.cols,
                 products, count);
    for (int first = 0, slab = slab_rows(card, step); slab && first < step.rows; first += slab) {
        int rows = GK_MIN(slab, step.rows - first);
        queue.launch(expand_rows, {(unsigned)rows, THREADS}, step, first, scratch.slab);
        multiply(queue, scratch, scratch.slab, padded(step.cols), rows, step.cols,
                 {products.data + first, products.pitch}, count);
    }
    if (!is_plain)
        queue.launch(finish_rows, {dim3(count, divide_up(step.outputs(), FINISH_DEPTH * THREADS)), THREADS}, step,
                     products, scratch.input_scales, output);
}

} // namespace gk_cuda
