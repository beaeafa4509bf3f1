/* What a kernel sees of the stand-in: CUDA's keywords, vectors and intrinsics, and the names of runtime/cuda/ptx.cuh.
 * Vectors have their real alignment, and the build traps on a misaligned access as a card would. */
#ifndef CUDA_HOST_KERNEL_H
#define CUDA_HOST_KERNEL_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static /* One block runs at a time. */

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_) {
    }
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace cuda_host {

[[noreturn]] void fail(const char *rule);

inline void require(bool holds, const char *rule) {
    if (!holds)
        fail(rule);
}

void require_device(const void *start, size_t bytes);
int shuffle(unsigned mask, int value, int lane);

template <class To, class From> To bits_as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace cuda_host

void __syncthreads();
int __syncthreads_or(int predicate);
void __syncwarp();
void await_previous_kernel();
void prefetch_line(const void *address);
uint4 *dynamic_shared();
void start_copy(uint4 *dst, const uint4 *src);
void await_copies();
template <bool transpose> void load_fragments(uint32_t (&out)[4], const void *row);
void multiply_fragments(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1);

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
    return cuda_host::bits_as<T>(cuda_host::shuffle(mask, cuda_host::bits_as<int>(value), lane));
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline void admit_next_kernel() {
}

inline int opaque(int value) {
    return value;
}

inline uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t others) {
    return (bits & mask) | others;
}

inline void __threadfence() {
}

inline void atomicAdd(float *sum, float value) {
    cuda_host::require_device(sum, sizeof *sum);
    *sum += value;
}

inline int atomicAdd(int *counter, int value) {
    return (*counter += value) - value;
}

inline unsigned atomicInc(unsigned *counter, unsigned limit) {
    cuda_host::require_device(counter, sizeof *counter);
    unsigned old = *counter;
    *counter = old >= limit ? 0 : old + 1;
    return old;
}

template <class T> T __ldg(const T *src) {
    cuda_host::require_device(src, sizeof *src);
    return *src;
}

template <class T> T __ldcg(const T *src) {
    return __ldg(src);
}

inline uint4 load_once(const uint4 *src) {
    return __ldg(src);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= (uint32_t)(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

template <class T> T min(T a, T b) {
    return a < b ? a : b;
}

template <class T> T max(T a, T b) {
    return a > b ? a : b;
}

inline int __float_as_int(float value) {
    return cuda_host::bits_as<int>(value);
}

inline float __int_as_float(int bits) {
    return cuda_host::bits_as<float>(bits);
}

inline float __uint_as_float(unsigned bits) {
    return cuda_host::bits_as<float>(bits);
}

inline int __float2int_rn(float value) {
    return isnan(value) ? 0 : (int)rint(fmax(fmin(value, (double)INT32_MAX), INT32_MIN));
}

/* The fast division gives up on the largest divisors. */
inline float __fdividef(float a, float b) {
    return fabsf(b) > 0x1p126f ? a * 0 : a / b;
}

/* The C library declares some of these names for itself. */
#define __popc(x) __builtin_popcount(x)
#define __ffs(x) __builtin_ffs(x)
#define __expf(x) expf(x)
#define rsqrtf(...) (1 / sqrtf(__VA_ARGS__))
#define sincospif(x, sine, cosine) (*(sine) = (float)sin((x)*M_PI), *(cosine) = (float)cos((x)*M_PI))

#endif
