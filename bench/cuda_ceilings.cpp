/* Measures what a card can do at best, as the yardsticks of `make gpu-check`: the bytes per second that a copy reads
 * and writes, and cuBLAS's rate on a large product of the kind that prefill uses. Prints one JSON object.
 *
 * Usage: cuda-ceilings DEVICE_INDEX SIDE, where SIDE is that of the square matrices. */
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <chrono>
#include <random>
#include <vector>

static void check(const char *failure) {
    if (!failure)
        return;
    fprintf(stderr, "cuda-ceilings: %s\n", failure);
    exit(1);
}

static void check(cudaError_t result) {
    check(result == cudaSuccess ? nullptr : cudaGetErrorString(result));
}

static void check(cublasStatus_t result) {
    check(result == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusString(result));
}

static void *allocate(size_t bytes) {
    void *block;
    check(cudaMalloc(&block, bytes));
    return block;
}

/* The best of several rounds, each long enough to hide the wait at its end. */
template <class Work> static double seconds_for(cudaStream_t stream, Work work) {
    const int rounds = 5, repeats = 20;
    double best = 1e9;
    for (int round = 0; round < rounds; round++) {
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < repeats; i++)
            work();
        check(cudaStreamSynchronize(stream));
        best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best / repeats;
}

/* Zeros would draw less power, and so run at a higher clock than real weights do. */
static void *random_halves(size_t count, cudaStream_t stream) {
    std::minstd_rand random;
    std::vector<uint16_t> halves(count);
    for (uint16_t &half : halves)
        half = (random() & 0x8fff) | 0x2000;
    void *block = allocate(2 * count);
    check(cudaMemcpyAsync(block, halves.data(), 2 * count, cudaMemcpyHostToDevice, stream));
    check(cudaStreamSynchronize(stream));
    return block;
}

static double copy_rate(size_t bytes, cudaStream_t stream) {
    void *src = allocate(bytes), *dst = allocate(bytes);
    check(cudaMemsetAsync(src, 0x5a, bytes, stream));
    double seconds =
        seconds_for(stream, [&] { check(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToDevice, stream)); });
    check(cudaFree(src));
    check(cudaFree(dst));
    return 2 * bytes / seconds;
}

static double product_rate(int side, cudaStream_t stream) {
    const size_t count = (size_t)side * side, workspace_bytes = 32 << 20;
    void *a = random_halves(count, stream), *b = random_halves(count, stream), *c = allocate(count * sizeof(float));
    void *workspace = allocate(workspace_bytes);
    cublasHandle_t blas;
    check(cublasCreate(&blas));
    check(cublasSetStream(blas, stream));
    check(cublasSetWorkspace(blas, workspace, workspace_bytes));
    const float one = 1, zero = 0;
    double seconds = seconds_for(stream, [&] {
        check(cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, side, side, side, &one, a, CUDA_R_16F, side, b, CUDA_R_16F,
                           side, &zero, c, CUDA_R_32F, side, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    });
    check(cublasDestroy(blas));
    for (void *block : {a, b, c, workspace})
        check(cudaFree(block));
    return 2.0 * count * side / seconds;
}

int main(int argc, char **argv) {
    int side = argc == 3 ? atoi(argv[2]) : 0;
    if (side <= 0 || side % 8) {
        fprintf(stderr, "usage: cuda-ceilings DEVICE_INDEX SIDE (a multiple of 8)\n");
        return 2;
    }
    cudaStream_t stream;
    check(cudaSetDevice(atoi(argv[1])));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    double bytes = copy_rate((size_t)16 * side * side, stream), flops = product_rate(side, stream);
    check(cudaStreamDestroy(stream));
    printf("{\"bytes_per_second\": %.0f, \"flops\": %.0f}\n", bytes, flops);
    return 0;
}
