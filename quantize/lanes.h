/* Vectors of LANES floats, for encoders that give each lane a row of its own. Lanes never meet, and every operation
 * here is exact or rounds as IEEE 754 says, so neither the width nor the instruction set can change a result. */
#ifndef GK_QUANTIZE_LANES_H
#define GK_QUANTIZE_LANES_H

#include <stdint.h>

#include "base/half.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef float lanes __attribute__((vector_size(4 * LANES)));
typedef int32_t lane_ints __attribute__((vector_size(4 * LANES))); /* A comparison gives these: -1 or 0. */
typedef uint32_t lane_words __attribute__((vector_size(4 * LANES)));

static inline lanes splat(float value) {
    return value - (lanes){0};
}

static inline lanes keep(lane_ints mask, lanes a) {
    return (lanes)(mask & (lane_ints)a);
}

static inline lanes pick(lane_ints mask, lanes a, lanes b) {
    return (lanes)((mask & (lane_ints)a) | (~mask & (lane_ints)b));
}

static inline lanes lesser(lanes a, lanes b) {
#if LANES == 8
    return _mm256_min_ps(a, b);
#elif defined(__x86_64__)
    return _mm_min_ps(a, b);
#else
    return pick(a < b, a, b);
#endif
}

static inline lanes greater(lanes a, lanes b) {
#if LANES == 8
    return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
    return _mm_max_ps(a, b);
#else
    return pick(a > b, a, b);
#endif
}

static inline lanes clamp(lanes a, float low, float high) {
    return lesser(greater(a, splat(low)), splat(high));
}

static inline lanes magnitude(lanes a) {
    return (lanes)((lane_ints)a & INT32_MAX);
}

/* Zero where the divisor is next to nothing. */
static inline lanes ratio(lanes a, lanes b) {
    lane_ints usable = magnitude(b) > 1e-20f;
    return keep(usable, a / pick(usable, b, splat(1)));
}

/* Floats this large are one apart, so adding it rounds to a whole number. */
#define ROUNDER 0x1.8p23f

static inline lanes nearest(lanes a) {
    return a + ROUNDER - ROUNDER;
}

static inline lane_ints to_ints(lanes a) {
    return __builtin_convertvector(a, lane_ints);
}

/* Of the magnitude, and 0 for a subnormal one. */
static inline lanes power_of_two_below(lanes a) {
    return (lanes)((lane_ints)a & 0x7f800000);
}

/* The nearest finite F16 value. */
static inline lanes nearest_half(lanes a) {
    a = clamp(a, -GK_F16_MAX, GK_F16_MAX);
    lanes rounder = greater(power_of_two_below(a), splat(0x1p-14f)) * 0x1.8p13f;
    return a + rounder - rounder;
}

/* The bits of a value that F16 holds exactly. */
static inline lane_ints half_bits(lanes a) {
    lanes size = magnitude(a);
    lane_ints normal = ((lane_ints)size >> 13) - ((127 - 15) << 10), is_normal = size >= 0x1p-14f;
    lane_ints subnormal = to_ints(keep(~is_normal, size) * 0x1p24f);
    return ((a < 0) & 0x8000) | (is_normal & normal) | subnormal;
}

/* Sets out[i] to the i-th weight of every row, for i < count, a multiple of 4. */
static inline void load_columns(const float *const rows[LANES], int64_t first, int count, lanes *out) {
    for (int i = 0; i < count; i += 4) {
#if LANES == 8
        __m256 in[4];
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++)
            in[r] = _mm256_loadu2_m128(rows[r + 4] + first + i, rows[r] + first + i);
        __m256 front01 = _mm256_unpacklo_ps(in[0], in[1]), back01 = _mm256_unpackhi_ps(in[0], in[1]);
        __m256 front23 = _mm256_unpacklo_ps(in[2], in[3]), back23 = _mm256_unpackhi_ps(in[2], in[3]);
        out[i] = _mm256_shuffle_ps(front01, front23, 0x44);
        out[i + 1] = _mm256_shuffle_ps(front01, front23, 0xee);
        out[i + 2] = _mm256_shuffle_ps(back01, back23, 0x44);
        out[i + 3] = _mm256_shuffle_ps(back01, back23, 0xee);
#else
        for (int64_t k = i, at = first + i; k < i + 4; k++, at++)
            out[k] = (lanes){rows[0][at], rows[1][at], rows[2][at], rows[3][at]};
#endif
    }
}

#endif
