/* Multiplying F32 matrices on the host, for the statistics that no back end computes. */
#ifndef GK_CALIBRATE_GEMM_H
#define GK_CALIBRATE_GEMM_H

#include <stdint.h>

/* Element (i, j) is data[i * down + j * across], so swapping the two transposes it. */
typedef struct gk_view {
    const float *data;
    int64_t down, across;
} gk_view;

/* c (m by n, its rows `stride` apart) += a (m by k) · b (k by n), in the calling thread. */
void gk_gemm(int64_t m, int64_t n, int64_t k, gk_view a, gk_view b, float *c, int64_t stride);

#endif
