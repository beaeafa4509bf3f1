/* The kernels for any little-endian processor, in the compiler's generic vectors. */
#define KERNELS gk_cpu_portable
#define LANES 4
#define INT_TILE 4
#define FLOAT_TILE 6
#define HAS_FMA 0
#define HAS_DOT 0
#define SIGNED_DOT 0
#define HAS_SHORT_DOT 0
#define SMALL_CODE
#include "runtime/cpu/kernels/vector.h"

typedef int16_t vshorts __attribute__((vector_size(16)));

INLINE vu choose(vi condition, vu yes, vu no) {
    return ((vu)condition & yes) | (~(vu)condition & no);
}

INLINE vf v_fma(vf a, vf b, vf c) {
    return a * b + c;
}

INLINE vf v_max(vf a, vf b) {
    return (vf)choose(a > b, (vu)a, (vu)b);
}

INLINE float v_sum(vf a) {
    return (a[0] + a[1]) + (a[2] + a[3]);
}

INLINE float v_largest(vf a) {
    return GK_MAX(GK_MAX(a[0], a[1]), GK_MAX(a[2], a[3]));
}

INLINE vf v_low_halves(vu words) {
    vi magnitude = (vi)(words & 0x7fff);
    vu rebias = (((vu)(magnitude >= 0x7c00) & 112) + 112) << 23;
    vf subnormal = __builtin_convertvector(magnitude, vf) * 0x1p-24f;
    return (vf)((words & 0x8000) << 16 | choose(magnitude < 0x400, (vu)subnormal, ((vu)magnitude << 13) + rebias));
}

INLINE vu v_load_shorts(const void *src) {
    uint16_t __attribute__((vector_size(2 * LANES))) shorts;
    memcpy(&shorts, src, sizeof shorts);
    return __builtin_convertvector(shorts, vu);
}

INLINE vi v_load_bytes(const void *src) {
    const int8_t *bytes = src;
    return (vi){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE vf v_load_halves(const void *src) {
    return v_low_halves(v_load_shorts(src));
}

INLINE void v_store_bytes(int8_t *dst, vi values) {
    for (int i = 0; i < LANES; i++)
        dst[i] = (int8_t)values[i];
}

INLINE vf v_gather_halves(const row_cursor *at) {
    return v_low_halves((vu){half_of(at, 0), half_of(at, 1), half_of(at, 2), half_of(at, 3)});
}

INLINE vu v_load_quads(const row_cursor *at, int row) {
    return (vu)v_load(row_of(at, row));
}

INLINE void v_transpose_quads(vu words[4]) {
    vu a = words[0], b = words[1], c = words[2], d = words[3];
    EACH(i, 4) {
        words[i] = (vu){a[i], b[i], c[i], d[i]};
    }
}

static vu shuffle_bytes(vu8 table, vu8 indices) {
    for (int i = 0; i < 16; i++)
        indices[i] = indices[i] < 128 ? table[indices[i] % 16] : 0;
    return (vu)indices;
}

INLINE vu v_shuffle_bytes(vu table, vu indices) {
    return shuffle_bytes((vu8)table, (vu8)indices);
}

INLINE vu v_min_bytes(vu a, vu b) {
    return choose((vi)((vu8)a < (vu8)b), a, b);
}

INLINE vu v_average_bytes(vu a, vu b) {
    return (a | b) - ((a ^ b) >> 1 & EACH_BYTE(127));
}

INLINE vu v_add_lane(vu words, int lane, uint32_t word) {
    words[lane] = word;
    return words;
}

INLINE vi v_add_pairs(vi sums, vu codes, const int8_t *x, int word) {
    vu four = (vu){0} + (uint32_t)load_word(x, word);
    vshorts even = (vshorts)(four << 8) >> 8, odd = (vshorts)four >> 8;
    return (vi)((vshorts)sums + ((vshorts)codes & 255) * even + ((vshorts)codes >> 8 & 255) * odd);
}

INLINE vi v_widen(vi sums) {
    return (((vi)((vu)sums << 16) >> 16) + (sums >> 16));
}

#include "runtime/cpu/kernels/table.h"
