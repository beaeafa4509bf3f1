/* Measures what a card can do at best, as the yardsticks of `make gpu-check`: the bytes per second that a copy reads
 * and writes, and cuBLAS's rate on a large product of the kind that prefill uses. Prints the two. The plug-in
 * itself needs no cuBLAS, so the rate is 0 where that does not start.
 *
 * Usage: cuda-ceilings DEVICE_INDEX SIDE, where SIDE is that of the square matrices. */
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <chrono>
#include <random>
#include <string>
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

template <class... Args> static void call_blas(void *library, const char *name, Args... args) {
    int (*function)(Args...) = (int (*)(Args...))dlsym(library, name);
    check(function && function(args...) == 0 ? nullptr : name);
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
    enum { PLAIN = 0, TRANSPOSED = 1, F32 = 0, F16 = 2, F32_SUMS = 68, ANY_ALGORITHM = -1 }; /* As in cublas_api.h. */
    void *library = dlopen(("libcublas.so." + std::to_string(CUDART_VERSION / 1000)).c_str(), RTLD_NOW), *blas;
    int (*create)(void **) = library ? (int (*)(void **))dlsym(library, "cublasCreate_v2") : nullptr;
    if (!create || create(&blas) != 0)
        return 0;
    const size_t count = (size_t)side * side;
    void *a = random_halves(count, stream), *b = random_halves(count, stream), *c = allocate(count * sizeof(float));
    call_blas(library, "cublasSetStream_v2", blas, stream);
    const float one = 1, zero = 0;
    double seconds = seconds_for(stream, [&] {
        call_blas(library, "cublasGemmEx", blas, TRANSPOSED, PLAIN, side, side, side, &one, a, F16, side, b, F16, side,
                  &zero, c, F32, side, F32_SUMS, ANY_ALGORITHM);
    });
    call_blas(library, "cublasDestroy_v2", blas);
    for (void *block : {a, b, c})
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
    printf("%.0f %.0f\n", bytes, flops);
    return 0;
}
