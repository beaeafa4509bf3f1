#include "base/half.h"

#include "base/processor.h"

/* Each vector version converts a multiple of eight values and returns how many. */
#if defined(__x86_64__)
#include <immintrin.h>

#define HAS_VECTORS gk_processor_has(GK_ISA_AVX2)

__attribute__((target("avx,f16c"))) static size_t widen_vectors(const uint16_t *src, float *dst, size_t count) {
    for (size_t i = 0; i + 8 <= count; i += 8)
        _mm256_storeu_ps(dst + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(src + i))));
    return count / 8 * 8;
}

__attribute__((target("avx,f16c"))) static size_t narrow_vectors(const float *src, uint16_t *dst, size_t count) {
    for (size_t i = 0; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(dst + i), _mm256_cvtps_ph(_mm256_loadu_ps(src + i), _MM_FROUND_TO_NEAREST_INT));
    return count / 8 * 8;
}
#elif defined(__aarch64__)
#include <arm_neon.h>

#define HAS_VECTORS 1

static size_t widen_vectors(const uint16_t *src, float *dst, size_t count) {
    for (size_t i = 0; i < count / 8 * 8; i += 4)
        vst1q_f32(dst + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(src + i))));
    return count / 8 * 8;
}

static size_t narrow_vectors(const float *src, uint16_t *dst, size_t count) {
    for (size_t i = 0; i < count / 8 * 8; i += 4)
        vst1_u16(dst + i, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(src + i))));
    return count / 8 * 8;
}
#else
#define HAS_VECTORS 0
#define widen_vectors(src, dst, count) 0
#define narrow_vectors(src, dst, count) 0
#endif

void gk_f16_to_f32_row(const uint16_t *src, float *dst, size_t count) {
    for (size_t i = HAS_VECTORS ? widen_vectors(src, dst, count) : 0; i < count; i++)
        dst[i] = gk_f16_to_f32(src[i]);
}

void gk_f32_to_f16_row(const float *src, uint16_t *dst, size_t count) {
    for (size_t i = HAS_VECTORS ? narrow_vectors(src, dst, count) : 0; i < count; i++)
        dst[i] = gk_f32_to_f16(src[i]);
}
