/* The 256-bit x86 operations that AVX2 and AVX-VNNI share: all but the dot product. */
#include "runtime/cpu/isa_x86.h"

INLINE vf v_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vf v_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

INLINE float v_sum(vf a) {
    a += _mm256_permute2f128_ps(a, a, 1);
    a += _mm256_shuffle_ps(a, a, 0x4e);
    return a[0] + a[1];
}

INLINE float v_largest(vf a) {
    a = v_max(a, _mm256_permute2f128_ps(a, a, 1));
    a = v_max(a, _mm256_shuffle_ps(a, a, 0x4e));
    return v_max(a, _mm256_shuffle_ps(a, a, 0xb1))[0];
}

INLINE vu v_load_shorts(const void *src) {
    return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(src));
}

INLINE vi v_load_bytes(const void *src) {
    return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(src));
}

INLINE vf v_load_halves(const void *src) {
    return _mm256_cvtph_ps(_mm_loadu_si128(src));
}

INLINE vf v_low_halves(vu words) {
    __m256i packed = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi64x(0x0d0c090805040100));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 8)));
}

INLINE void v_store_bytes(int8_t *dst, vi values) {
    __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    __m128i bytes = _mm_packs_epi16(shorts, shorts);
    memcpy(dst, &bytes, LANES);
}

INLINE vf v_gather_halves(const row_cursor *at) {
    return _mm256_cvtph_ps(eight_halves(at, 0));
}

INLINE vu v_load_quads(const row_cursor *at, int row) {
    return (vu)_mm256_loadu2_m128i(row_of(at, row + 4), row_of(at, row));
}

INLINE void v_transpose_quads(vu words[4]) {
    __m256i a = (__m256i)words[0], b = (__m256i)words[1], c = (__m256i)words[2], d = (__m256i)words[3];
    __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
    __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
    words[0] = (vu)_mm256_unpacklo_epi64(ab_low, cd_low);
    words[1] = (vu)_mm256_unpackhi_epi64(ab_low, cd_low);
    words[2] = (vu)_mm256_unpacklo_epi64(ab_high, cd_high);
    words[3] = (vu)_mm256_unpackhi_epi64(ab_high, cd_high);
}

INLINE vu v_shuffle_bytes(vu table, vu indices) {
    return (vu)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

INLINE vu v_min_bytes(vu a, vu b) {
    return (vu)_mm256_min_epu8((__m256i)a, (__m256i)b);
}

INLINE vu v_average_bytes(vu a, vu b) {
    return (vu)_mm256_avg_epu8((__m256i)a, (__m256i)b);
}

/* Half are inserted, and half broadcast and blended, which keeps more units busy. Places must be literals. */
INLINE vu v_add_lane(vu words, int lane, uint32_t word) {
    __m128i low = _mm256_castsi256_si128((__m256i)words);
    __m256i all = _mm256_set1_epi32((int)word);
    switch (lane) {
    case 0: return (vu)_mm256_castsi128_si256(_mm_cvtsi32_si128((int)word));
    case 1: return (vu)_mm256_castsi128_si256(_mm_insert_epi32(low, (int)word, 1));
    case 2: return (vu)_mm256_castsi128_si256(_mm_insert_epi32(low, (int)word, 2));
    case 3: return (vu)_mm256_castsi128_si256(_mm_insert_epi32(low, (int)word, 3));
    case 4: return (vu)_mm256_blend_epi32((__m256i)words, all, 16);
    case 5: return (vu)_mm256_blend_epi32((__m256i)words, all, 32);
    case 6: return (vu)_mm256_blend_epi32((__m256i)words, all, 64);
    default: return (vu)_mm256_blend_epi32((__m256i)words, all, 128);
    }
}
