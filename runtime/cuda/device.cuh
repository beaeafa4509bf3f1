/* Small tools for all kernels: eight values at a time, reductions, and norms. Every row on the device is padded with
 * zeros to a multiple of eight values, so that it can be read with aligned 16-byte loads. */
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

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

COMMON_FN int divide_up(int value, int unit) {
    return (value + unit - 1) / unit;
}

COMMON_FN int round_up(int value, int unit) {
    return divide_up(value, unit) * unit;
}

COMMON_FN int padded(int count) {
    return round_up(count, 8);
}

/* Rows of floats, one per token. */
struct Rows {
    float *data;
    int pitch;

    COMMON_FN float *operator[](int row) const {
        return data + (size_t)row * pitch;
    }
    Rows from(int row) const {
        return {(*this)[row], pitch};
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

DEVICE_FN float2 from_half_pair(uint32_t bits) {
    __half2 pair;
    memcpy((void *)&pair, &bits, sizeof bits);
    return __half22float2(pair);
}

DEVICE_FN uint32_t to_half_pair(float low, float high) {
    __half2 pair = __floats2half2_rn(low, high);
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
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

DEVICE_FN float dot(const Eight &a, const Eight &b, float sum = 0) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum += a.v[i] * b.v[i];
    return sum;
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

/* Compares bits, because fmaxf would drop a NaN, and a value scaled by the result would then look sound. */
struct MaxMagnitude {
    static constexpr float identity = 1e-30f; /* Safe to divide by. */
    static DEVICE_FN float of(float a, float b) {
        return __int_as_float(max(__float_as_int(a) & INT32_MAX, __float_as_int(b) & INT32_MAX));
    }
};

template <class Op> DEVICE_FN float reduce_eight(const Eight &x, float value = Op::identity) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        value = Op::of(value, x.v[i]);
    return value;
}

/* Within each aligned group of `lanes`, a power of two. */
template <class Op> DEVICE_FN float reduce_lanes(float value, int lanes = WARP) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        if (distance < lanes)
            value = Op::of(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <class Op> static DEVICE_FN float reduce_block(float value) {
    __shared__ float partial[WARP];
    unsigned lane = threadIdx.x % WARP;
    value = reduce_lanes<Op>(value);
    __syncthreads(); /* The last reduction may still be reading. */
    if (lane == 0)
        partial[threadIdx.x / WARP] = value;
    __syncthreads();
    return reduce_lanes<Op>(lane < blockDim.x / WARP ? partial[lane] : Op::identity);
}

/* ---- Norms. Here the pointers of a gk_norm are the device's. */

/* One row seen through a norm. The whole block constructs it together. */
class NormedRow {
  public:
    DEVICE_FN NormedRow(const gk_norm &norm_, const float *row_, int cols_) : norm(norm_), row(row_), cols(cols_) {
        if (norm.kind == GK_NORM_NONE)
            return;
        if (norm.kind == GK_NORM_LAYER) {
            float sum = 0;
            for (int at = 8 * threadIdx.x; at < cols; at += 8 * blockDim.x)
                sum = reduce_eight<Sum>(centered(at), sum);
            mean = reduce_block<Sum>(sum) / cols;
        }
        float squares = 0;
        for (int at = 8 * threadIdx.x; at < cols; at += 8 * blockDim.x) {
            Eight x = centered(at);
            squares = dot(x, x, squares);
        }
        factor = rsqrtf(reduce_block<Sum>(squares) / cols + norm.eps);
    }

    /* Zeros past the end. */
    DEVICE_FN Eight eight(int at) const {
        if (at >= cols)
            return {};
        Eight x = centered(at);
        if (norm.kind == GK_NORM_NONE)
            return x;
        Eight gain = load_constant_eight(norm.gain + at);
        Eight bias = norm.bias ? load_constant_eight(norm.bias + at) : Eight{};
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] = x.v[i] * factor * gain.v[i] + bias.v[i];
        return x;
    }

  private:
    DEVICE_FN Eight centered(int at) const {
        Eight x = load_eight(row + at);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.v[i] = at + i < cols ? x.v[i] - mean : 0;
        return x;
    }

    const gk_norm norm;
    const float *row;
    int cols;
    float mean = 0, factor = 1;
};

} // namespace gk_cuda
#endif
