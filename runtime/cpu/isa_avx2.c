/* The kernels for x86 with AVX2, FMA and F16C. */
#include "runtime/cpu/kernels.h"

#ifdef __x86_64__
#define KERNELS gk_cpu_avx2
#define LANES 8
#define INT_TILE 4
#define FLOAT_TILE 6
#define HAS_FMA 1
#define HAS_DOT 0
#define SIGNED_DOT 0
#define HAS_SHORT_DOT 1
#include "runtime/cpu/isa_avx2.h"

INLINE vi v_add_pairs(vi sums, vu codes, const int8_t *x, int word) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(load_word(x, word)));
    return (vi)_mm256_add_epi16((__m256i)sums, pairs);
}

INLINE vi v_widen(vi sums) {
    return (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

INLINE vi v_dot_shorts(vi sums, vu a, vu b) {
    return sums + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#include "runtime/cpu/kernels/table.h"
#endif
