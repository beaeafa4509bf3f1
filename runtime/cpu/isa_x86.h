/* What the x86 kernels of every width share. */
#include "runtime/cpu/kernels/vector.h"

#include <immintrin.h>

/* Single loads, because the gather instructions are slower. */
INLINE __m128i eight_halves(const row_cursor *at, int first) {
    __m128i halves = _mm_cvtsi32_si128(load_word(row_of(at, first), 0));
    halves = _mm_insert_epi16(halves, half_of(at, first + 1), 1);
    halves = _mm_insert_epi16(halves, half_of(at, first + 2), 2);
    halves = _mm_insert_epi16(halves, half_of(at, first + 3), 3);
    halves = _mm_insert_epi16(halves, half_of(at, first + 4), 4);
    halves = _mm_insert_epi16(halves, half_of(at, first + 5), 5);
    halves = _mm_insert_epi16(halves, half_of(at, first + 6), 6);
    return _mm_insert_epi16(halves, half_of(at, first + 7), 7);
}
