/* The kernels for x86 with AVX2 and the 256-bit dot product of AVX-VNNI. */
#include "runtime/cpu/kernels.h"

#ifdef __x86_64__
#define KERNELS gk_cpu_avxvnni
#define LANES 8
#define INT_TILE 4
#define FLOAT_TILE 6
#define HAS_FMA 1
#define HAS_DOT 1
#define SIGNED_DOT 0
#define HAS_SHORT_DOT 0
#include "runtime/cpu/isa_avx2.h"

INLINE vi v_dot(vi sums, vu codes, const int8_t *x, int word) {
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, _mm256_set1_epi32(load_word(x, word)));
}

#include "runtime/cpu/kernels/table.h"
#endif
