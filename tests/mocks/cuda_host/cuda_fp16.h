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

namespace cuda_host {
extern float widened[1 << 16];
}

inline float2 __half22float2(__half2 pair) {
    return {cuda_host::widened[pair.x.bits], cuda_host::widened[pair.y.bits]};
}

inline __half2 __floats2half2_rn(float low, float high) {
    return {{gk_f32_to_f16(low)}, {gk_f32_to_f16(high)}};
}

/* Out of line, since the decoders use them thousands of times. */
__half2 __hfma2(__half2 a, __half2 b, __half2 c);

inline __half2 __hsub2(__half2 a, __half2 b) {
    return __hfma2(b, {{0xbc00}, {0xbc00}}, a);
}

inline __half2 __hmul2(__half2 a, __half2 b) {
    return __hfma2(a, b, {{0x8000}, {0x8000}});
}

#endif
