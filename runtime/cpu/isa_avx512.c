/* The kernels for x86 with AVX-512 F, BW, VL and VNNI: Cascade Lake, Zen 4 and later. */
#include "runtime/cpu/kernels.h"

#ifdef __x86_64__
#define KERNELS gk_cpu_avx512
#define LANES 16
#define INT_TILE 6
#define FLOAT_TILE 12
#define HAS_FMA 1
#define HAS_DOT 1
#define SIGNED_DOT 0
#define HAS_SHORT_DOT 0
#include "runtime/cpu/isa_x86.h"

INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vf v_max(vf a, vf b) {
    return _mm512_max_ps(a, b);
}

INLINE float v_sum(vf a) {
    return _mm512_reduce_add_ps(a);
}

INLINE float v_largest(vf a) {
    return _mm512_reduce_max_ps(a);
}

INLINE vu v_load_shorts(const void *src) {
    return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(src));
}

INLINE vi v_load_bytes(const void *src) {
    return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(src));
}

INLINE vf v_load_halves(const void *src) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(src));
}

INLINE vf v_low_halves(vu words) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
}

INLINE void v_store_bytes(int8_t *dst, vi values) {
    _mm_storeu_si128((void *)dst, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE vf v_gather_halves(const row_cursor *at) {
    return _mm512_cvtph_ps(_mm256_set_m128i(eight_halves(at, 8), eight_halves(at, 0)));
}

INLINE vu v_load_quads(const row_cursor *at, int row) {
    __m256i low = _mm256_loadu2_m128i(row_of(at, row + 4), row_of(at, row));
    __m256i high = _mm256_loadu2_m128i(row_of(at, row + 12), row_of(at, row + 8));
    return (vu)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE void v_transpose_quads(vu words[4]) {
    __m512i a = (__m512i)words[0], b = (__m512i)words[1], c = (__m512i)words[2], d = (__m512i)words[3];
    __m512i ab_low = _mm512_unpacklo_epi32(a, b), ab_high = _mm512_unpackhi_epi32(a, b);
    __m512i cd_low = _mm512_unpacklo_epi32(c, d), cd_high = _mm512_unpackhi_epi32(c, d);
    words[0] = (vu)_mm512_unpacklo_epi64(ab_low, cd_low);
    words[1] = (vu)_mm512_unpackhi_epi64(ab_low, cd_low);
    words[2] = (vu)_mm512_unpacklo_epi64(ab_high, cd_high);
    words[3] = (vu)_mm512_unpackhi_epi64(ab_high, cd_high);
}

INLINE vu v_shuffle_bytes(vu table, vu indices) {
    return (vu)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE vu v_min_bytes(vu a, vu b) {
    return (vu)_mm512_min_epu8((__m512i)a, (__m512i)b);
}

INLINE vu v_average_bytes(vu a, vu b) {
    return (vu)_mm512_avg_epu8((__m512i)a, (__m512i)b);
}

INLINE vu v_add_lane(vu words, int lane, uint32_t word) {
    return (vu)_mm512_mask_set1_epi32((__m512i)words, (uint16_t)(1u << lane), (int)word);
}

INLINE vi v_dot(vi sums, vu codes, const int8_t *x, int word) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(load_word(x, word)));
}

#include "runtime/cpu/kernels/table.h"
#endif
