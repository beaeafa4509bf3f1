/* How far a back end may stray from the scalar one. Each bound is worked out from the step's own weights and inputs,
 * from the roundings that a back end is allowed, so that it is as tight for a real model as for a made-up one. */
#ifndef GK_RUNTIME_SELFTEST_TOLERANCE_H
#define GK_RUNTIME_SELFTEST_TOLERANCE_H

#include "runtime/backend.h"

/* What rounding to 8 bits, with one scale for all, adds to each value. */
void gk_byte_rounding_errors(const float *values, int64_t count, float *errors);

/* Fills a tolerance for each of the `expected` outputs of `tokens` rows of input. False if memory runs out. */
bool gk_linear_tolerance(const gk_linear_step *step, const float *input, const float *expected, int tokens, int threads,
                         float *tolerance);

/* The largest magnitudes that a cache has been given. Starts as zeros. */
typedef struct gk_cache_peaks {
    float keys[GK_MAX_HEAD_SIZE], values;
} gk_cache_peaks;

/* `qkv` is as the scalar back end leaves it, normed and rotated. */
void gk_attend_tolerance(const gk_attend_step *step, const float *qkv, int tokens, gk_cache_peaks *peaks,
                         float *tolerance);

#endif
