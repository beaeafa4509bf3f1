/* The stand-in's halves. */
#ifndef CUDA_HOST_FP16_H
#define CUDA_HOST_FP16_H

#include "kernel.h"

extern "C" {
#include "base/half.h"
}

struct __half {
    uint16_t bits;
};

struct alignas(4) __half2 {
    __half x, y;
};

inline float2 __half22float2(__half2 pair) {
    return {gk_f16_to_f32(pair.x.bits), gk_f16_to_f32(pair.y.bits)};
}

inline __half2 __floats2half2_rn(float low, float high) {
    return {{gk_f32_to_f16(low)}, {gk_f32_to_f16(high)}};
}

#endif
