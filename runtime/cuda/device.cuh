/* Small tools for all kernels: eight values at a time, pairs of halves, reductions and activations. */
#ifndef GK_CUDA_DEVICE_CUH
#define GK_CUDA_DEVICE_CUH

#include <cuda_fp16.h>
#include <float.h>
#include <math.h>

#include "runtime/cuda/ptx.cuh"

extern "C" {
#include "runtime/backend.h"
}

#define DEVICE_FN __device__ __forceinline__
#define COMMON_FN __host__ __device__ constexpr

namespace gk_cuda {

constexpr int WARP = 32, CACHE_LINE = 128;
constexpr unsigned ALL_LANES = 0xffffffff;

COMMON_FN int divide_up(int value, int unit) {
    return (value + unit - 1) / unit;
}

COMMON_FN int round_up(int value, int unit) {
    return divide_up(value, unit) * unit;
}

/* Rows and vectors are padded to eight values, so that they can be read with aligned 16-byte loads. */
COMMON_FN int padded(int count) {
    return round_up(count, 8);
}

DEVICE_FN int lane_index() {
    return threadIdx.x % WARP;
}

/* The shuffle tells the compiler that all lanes agree, which saves registers. */
DEVICE_FN int warp_index() {
    return __shfl_sync(ALL_LANES, (int)threadIdx.x / WARP, 0);
}

/* For kernels with nothing to gain from holding the next one back. */
DEVICE_FN void take_turn() {
    await_previous_kernel();
    admit_next_kernel();
}

/* By a whole warp. */
DEVICE_FN void prefetch(const void *start, int bytes) {
#pragma unroll 1
    for (int at = CACHE_LINE * lane_index(); at < bytes + (int)((uintptr_t)start % CACHE_LINE); at += CACHE_LINE * WARP)
        prefetch_line((const uint8_t *)start + min(at, bytes - 1));
}

/* Rows of floats, one per token. */
struct Rows {
    float *data;
    int pitch;

    COMMON_FN float *operator[](int row) const {
        return data + (size_t)row * pitch;
    }
    Rows from(int row, int64_t column = 0) const {
        return {data ? (*this)[row] + column : nullptr, pitch};
    }
};

struct Eight {
    float v[8];
};

DEVICE_FN Eight join(float4 low, float4 high) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

DEVICE_FN Eight load_eight(const float *src) {
    return join(((const float4 *)src)[0], ((const float4 *)src)[1]);
}

/* For what never changes after loading. */
DEVICE_FN Eight load_constant_eight(const float *src) {
    return join(__ldg((const float4 *)src), __ldg((const float4 *)src + 1));
}

DEVICE_FN void store_eight(float *dst, const Eight &x) {
    ((float4 *)dst)[0] = {x.v[0], x.v[1], x.v[2], x.v[3]};
    ((float4 *)dst)[1] = {x.v[4], x.v[5], x.v[6], x.v[7]};
}

DEVICE_FN uint32_t word_of(uint4 words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

/* ---- Pairs of halves, as the 32-bit words that tensor cores take */

DEVICE_FN __half2 as_halves(uint32_t bits) {
    __half2 pair;
    memcpy((void *)&pair, &bits, sizeof bits);
    return pair;
}

DEVICE_FN uint32_t as_word(__half2 pair) {
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
}

DEVICE_FN float2 from_half_pair(uint32_t bits) {
    return __half22float2(as_halves(bits));
}

DEVICE_FN uint32_t to_half_pair(float low, float high) {
    return as_word(__floats2half2_rn(low, high));
}

DEVICE_FN uint32_t subtract_pairs(uint32_t a, uint32_t b) {
    return as_word(__hsub2(as_halves(a), as_halves(b)));
}

DEVICE_FN uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return as_word(__hmul2(as_halves(a), as_halves(b)));
}

DEVICE_FN uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    return as_word(__hfma2(as_halves(a), as_halves(b), as_halves(c)));
}

/* Twice the half whose last mantissa bit, if bit `shift` is taken as that, counts one: 1024 for a shift of 0. An
 * integer placed in its mantissa there is added to it, which is far quicker than a conversion. */
COMMON_FN uint32_t integer_base(int shift = 0) {
    return 0x00010001u * ((25u - shift) << 10);
}

DEVICE_FN Eight from_halves(uint4 bits) {
    float2 a = from_half_pair(bits.x), b = from_half_pair(bits.y);
    float2 c = from_half_pair(bits.z), d = from_half_pair(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE_FN uint4 to_halves(const Eight &x) {
    return {to_half_pair(x.v[0], x.v[1]), to_half_pair(x.v[2], x.v[3]), to_half_pair(x.v[4], x.v[5]),
            to_half_pair(x.v[6], x.v[7])};
}

/* ---- Reductions. Every thread of the warp or block takes part, and every one gets the result. */

struct Sum {
    static constexpr float identity = 0;
    static DEVICE_FN float of(float a, float b) {
        return a + b;
    }
};

struct Max {
    static constexpr float identity = -FLT_MAX;
    static DEVICE_FN float of(float a, float b) {
        return fmaxf(a, b);
    }
};

/* Within each aligned group of `lanes`, a power of two. */
template <class Op> DEVICE_FN float reduce_lanes(float value, int lanes = WARP) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        if (distance < lanes)
            value = Op::of(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Two at once, since the time goes in waiting. Each `use` has its own shared memory, which spares a second barrier,
 * so a kernel may make each use only once. */
template <int use, class OpX, class OpY> static DEVICE_FN float2 reduce_block(float x, float y) {
    __shared__ float2 partial[WARP];
    float2 own = {reduce_lanes<OpX>(x), reduce_lanes<OpY>(y)};
    if (lane_index() == 0)
        partial[threadIdx.x / WARP] = own;
    __syncthreads();
    own = lane_index() < (int)blockDim.x / WARP ? partial[lane_index()] : float2{OpX::identity, OpY::identity};
    return {reduce_lanes<OpX>(own.x), reduce_lanes<OpY>(own.y)};
}

template <int use, class Op> static DEVICE_FN float reduce_block(float value) {
    return reduce_block<use, Op, Op>(value, value).x;
}

/* ---- Activations and limits. They keep a NaN, which fminf and fmaxf would drop. */

DEVICE_FN float limit(float x, float bound) {
    return fabsf(x) > bound ? copysignf(bound, x) : x;
}

DEVICE_FN float soft_limit(float x, float cap) {
    return cap - __fdividef(2 * cap, 1 + __expf(__fdividef(2 * x, cap)));
}

/* Most activations are x, or 1, times the sigmoid of a cubic. GELU's (1 + tanh u) / 2 is the sigmoid of 2u. */
struct Sigmoidal {
    float top, linear, cubic;
    bool is_bare;

    DEVICE_FN explicit Sigmoidal(gk_activation kind)
        : top(kind == GK_CLAMPED_SILU ? 7 : INFINITY), linear(kind == GK_GELU           ? 1.5957691216f
                                                              : kind == GK_CLAMPED_SILU ? 1.702f
                                                                                        : 1),
          cubic(kind == GK_GELU ? 1.5957691216f * 0.044715f : 0), is_bare(kind == GK_SIGMOID) {
    }
    DEVICE_FN float operator()(float x) const {
        x = x > top ? top : x;
        return __fdividef(is_bare ? 1 : x, 1 + __expf(-x * (linear + cubic * x * x)));
    }
};

DEVICE_FN float relu_squared(float x) {
    return x < 0 ? 0 : x * x;
}

DEVICE_FN float activate(gk_activation kind, float x) {
    switch (kind) {
    case GK_IDENTITY: return x;
    case GK_SOFTPLUS: return x > 20 ? x : log1pf(expf(x));
    case GK_RELU_SQUARED: return relu_squared(x);
    default: return Sigmoidal(kind)(x);
    }
}

} // namespace gk_cuda
#endif
