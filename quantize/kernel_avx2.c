/* The block encoder for x86-64 processors with AVX2. */
#include "quantize/band.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC target("avx2")
#endif

#define LANES 8
#define KERNEL gk_encode_avx2
#include "quantize/kernel.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
