/* Vector types, and the operations that each instruction set supplies beyond C's operators.
 * Its file first defines:
 *   LANES          32-bit lanes in a vector
 *   INT_TILE       tokens that an integer product keeps in registers
 *   FLOAT_TILE     tokens that a product of floats keeps in registers
 *   HAS_FMA        whether v_fma rounds only once
 *   HAS_DOT        whether it has v_dot; otherwise it has v_add_pairs and v_widen
 *   SIGNED_DOT     whether v_dot takes codes as signed
 *   HAS_SHORT_DOT  whether it has an instruction for v_dot_shorts, and none for v_dot */
#ifndef GK_RUNTIME_CPU_KERNELS_VECTOR_H
#define GK_RUNTIME_CPU_KERNELS_VECTOR_H

#include "base/half.h"
#include "runtime/cpu/kernels.h"

#include <math.h>

/* Kernels are templates: their loops and branches on constant arguments must fold away. */
#define INLINE static inline __attribute__((always_inline))
#if defined(SMALL_CODE) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLL /* Where speed matters less than the time to compile. */
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#define NO_UNROLL _Pragma("GCC unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; (i) < (count); (i)++) // NOLINT(bugprone-macro-parentheses)
#define EACH_BYTE(value) (0x01010101u * (value))

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));
typedef uint8_t vu8 __attribute__((vector_size(4 * LANES)));

/* A place in each of LANES evenly spaced rows of a matrix. Lane i of whatever is loaded from it belongs to row i. */
typedef struct row_cursor {
    const uint8_t *quad[LANES / 4]; /* The first of every four rows. */
    size_t stride, three_strides;
} row_cursor;

/* Makes a vector be computed here. The optimizer would put off a long sum until its end, and spill every term. */
#if defined(SMALL_CODE)
#define COMPUTE_NOW(vector) (void)(vector)
#elif defined(__aarch64__)
#define COMPUTE_NOW(vector) __asm__ volatile("" : : "w"(vector))
#else
#define COMPUTE_NOW(vector) __asm__ volatile("" : : "v"(vector))
#endif

INLINE const void *row_of(const row_cursor *at, int row) {
    return at->quad[row / 4] + (row % 4 == 3 ? at->three_strides : row % 4 * at->stride);
}

/* No operation needs an aligned pointer. A quad is four lanes: 16 bytes. */

INLINE vf v_fma(vf a, vf b, vf c); /* a * b + c */
INLINE vf v_max(vf a, vf b);       /* NaN if `b` is. */
INLINE float v_sum(vf a);
INLINE float v_largest(vf a);
INLINE vu v_load_shorts(const void *src);
INLINE vi v_load_bytes(const void *src); /* Signed. */
INLINE vf v_load_halves(const void *src);
INLINE vf v_low_halves(vu words);                  /* Reads each lane's low 16 bits as F16. */
INLINE void v_store_bytes(int8_t *dst, vi values); /* Each is within ±127. */
INLINE vf v_gather_halves(const row_cursor *at);
INLINE vu v_load_quads(const row_cursor *at, int row); /* Quad i comes from row 4i + row. */
INLINE void v_transpose_quads(vu words[4]);            /* Within each quad, swaps lane i of [j] with lane j of [i]. */
INLINE vu v_shuffle_bytes(vu table, vu indices);       /* Within each quad, modulo 16; zero for 128 and up. */
INLINE vu v_min_bytes(vu a, vu b);
INLINE vu v_average_bytes(vu a, vu b);                   /* Rounded up. */
INLINE vu v_add_lane(vu words, int lane, uint32_t word); /* Keeps only the lanes before it. */

/* v_dot and v_add_pairs multiply the four codes in each lane by x[4 * word] to x[4 * word + 3]. */
#if HAS_DOT
INLINE vi v_dot(vi sums, vu codes, const int8_t *x, int word);
#else
INLINE vi v_add_pairs(vi sums, vu codes, const int8_t *x, int word); /* Into two 16-bit sums, which must fit. */
INLINE vi v_widen(vi sums);                                          /* Adds each lane's two 16-bit sums. */
#endif

/* Adds both products of signed 16-bit halves. */
#if HAS_SHORT_DOT
INLINE vi v_dot_shorts(vi sums, vu a, vu b);
#else
INLINE vi v_dot_shorts(vi sums, vu a, vu b) {
    return sums + ((vi)a >> 16) * ((vi)b >> 16) + ((vi)(a << 16) >> 16) * ((vi)(b << 16) >> 16);
}
#endif

/* Floats from 2^23 to 2^24 are the integers, and count up with their bits. So adding this rounds a small float, and
 * adding its bits to a small integer converts that. */
#define ROUNDER 0x1.8p23f
#define ROUNDER_BITS 0x4b400000

INLINE vf v_splat(float value) {
    return value - (vf){0};
}

/* For v_shuffle_bytes: each lane's own byte `index` in every place. */
INLINE vu own_byte(int index) {
    vu indices = {0};
    EACH(lane, LANES) {
        indices[lane] = EACH_BYTE(lane % 4 * 4 + index);
    }
    return indices;
}

INLINE vf v_abs(vf a) {
    return (vf)((vu)a & 0x7fffffff);
}

INLINE vf v_min(vf a, vf b) {
    return -v_max(-a, -b);
}

INLINE vf v_load(const void *src) {
    vf value;
    memcpy(&value, src, sizeof value);
    return value;
}

INLINE void v_store(float *dst, vf value) {
    memcpy(dst, &value, sizeof value);
}

/* For the end of a row, where `left` may be under LANES. */
INLINE vf v_load_some(const float *src, int64_t left, float padding) {
    if (left >= LANES)
        return v_load(src);
    vf value = v_splat(padding);
    memcpy(&value, src, (size_t)left * sizeof(float));
    return value;
}

INLINE void v_store_some(float *dst, int64_t left, vf value) {
    if (left >= LANES) {
        v_store(dst, value);
    } else {
        vf copy = value; /* So that only this branch needs it in memory. */
        memcpy(dst, &copy, (size_t)left * sizeof(float));
    }
}

INLINE uint16_t half_of(const row_cursor *at, int row) {
    uint16_t value;
    memcpy(&value, row_of(at, row), sizeof value);
    return value;
}

INLINE int32_t load_word(const int8_t *x, int word) {
    int32_t value;
    memcpy(&value, x + 4 * word, sizeof value);
    return value;
}

/* For x up to 88, to a few parts in a million. It stops falling at e^-60, far from slow subnormal numbers. */
INLINE vf v_exp(vf x) {
    const vf log2_e = v_splat(1.44269504f), biased_rounder = v_splat(ROUNDER + 127);
    x = v_max(v_splat(-60), x);
    vf exponent = v_fma(x, log2_e, biased_rounder);
    vf r = v_fma(x, log2_e, biased_rounder - exponent);
    vf power = v_fma(v_splat(0.0013264729f), r, v_splat(0.00967151431f)); /* A minimax fit of 2^r for |r| <= 1/2. */
    power = v_fma(power, r, v_splat(0.0555073375f));
    power = v_fma(power, r, v_splat(0.240222421f));
    power = v_fma(power, r, v_splat(0.693146978f));
    return v_fma(power, r, v_splat(1)) * (vf)((vu)exponent << 23);
}

#endif
