/* Stands in for the compiler's header: x86 intrinsics in plain C, from SIMDe. Those that SIMDe 0.7.4 lacks follow. */
#pragma GCC system_header
#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

/* SIMDe rounds twice, where the instruction rounds once. */
static vf fused_multiply_add(vf a, vf b, vf c) {
    for (int i = 0; i < LANES; i++)
        c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps fused_multiply_add
#define _mm512_fmadd_ps fused_multiply_add

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#ifndef _mm512_cvtph_ps
static inline __m512 _mm512_cvtph_ps(__m256i halves) {
    __m512 low = _mm512_castps256_ps512(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
    return _mm512_insertf32x8(low, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), 1);
}
#endif

#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a) ((__m512i) __builtin_convertvector((uint16_t __attribute__((vector_size(32))))(a), vu))
#endif

#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(a) ((__m512i) __builtin_convertvector((int8_t __attribute__((vector_size(16))))(a), vi))
#endif

#ifndef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16(a) ((__m256i) __builtin_convertvector((vi)(a), int16_t __attribute__((vector_size(32)))))
#endif

#ifndef _mm512_cvtepi32_epi8
#define _mm512_cvtepi32_epi8(a) ((__m128i) __builtin_convertvector((vi)(a), int8_t __attribute__((vector_size(16)))))
#endif

#ifndef _mm512_reduce_add_ps
static inline float _mm512_reduce_add_ps(__m512 a) {
    for (int i = 1; i < 16; i++)
        a[0] += a[i];
    return a[0];
}

static inline float _mm512_reduce_max_ps(__m512 a) {
    for (int i = 1; i < 16; i++)
        a[0] = a[0] > a[i] ? a[0] : a[i];
    return a[0];
}
#endif
