/* Operands are copied into small padded panels, so that one register tile serves any strides and sizes. */
#include "calibrate/gemm.h"

#include <string.h>

#include "base/error.h"
#include "base/processor.h"

enum { LANES = 8, TILE_ROWS = 6, TILE_COLS = 2 * LANES, DEPTH = 256, PANELS = 8 };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));
typedef lanes loose_lanes __attribute__((aligned(sizeof(float)), may_alias));

#define INLINE static inline __attribute__((always_inline))

/* panel[d][i] = element (first + i, level + d) for i < count, and 0 up to `width`. */
INLINE void pack(gk_view view, int64_t first, int64_t count, int64_t level, int64_t depth, int width, float *panel) {
    const float *src = view.data + first * view.down + level * view.across;
    if (count >= width && view.down == 1) {
        for (int64_t d = 0; d < depth; d++)
            memcpy(panel + d * width, src + d * view.across, (size_t)width * sizeof *panel);
        return;
    }
    for (int64_t d = 0; d < depth; d++)
#pragma GCC unroll 16
        for (int i = 0; i < width; i++)
            panel[d * width + i] = i < count ? src[i * view.down + d * view.across] : 0;
}

INLINE void multiply_tile(gk_view a, const lanes *b, int64_t depth, int64_t rows, int64_t cols, float *c,
                          int64_t stride) {
    lanes sums[TILE_ROWS][2] = {0};
    for (int64_t d = 0; d < depth; d++)
#pragma GCC unroll 6
        for (int i = 0; i < TILE_ROWS; i++) {
            sums[i][0] += a.data[i * a.down + d * a.across] * b[2 * d];
            sums[i][1] += a.data[i * a.down + d * a.across] * b[2 * d + 1];
        }
#pragma GCC unroll 6
    for (int i = 0; i < TILE_ROWS; i++) {
        if (i < rows && cols == TILE_COLS) {
            *(loose_lanes *)(c + i * stride) += sums[i][0];
            *(loose_lanes *)(c + i * stride + LANES) += sums[i][1];
        } else if (i < rows) {
            lanes row[2] = {sums[i][0], sums[i][1]};
            for (int64_t j = 0; j < cols; j++)
                c[i * stride + j] += row[j / LANES][j % LANES];
        }
    }
}

INLINE void multiply(int64_t m, int64_t n, int64_t k, gk_view a, gk_view b, float *c, int64_t stride) {
    lanes b_panels[PANELS][2 * DEPTH];
    float a_panel[TILE_ROWS * DEPTH];
    gk_view b_columns = {b.data, b.across, b.down};
    for (int64_t level = 0; level < k; level += DEPTH) {
        int64_t depth = GK_MIN(DEPTH, k - level);
        for (int64_t left = 0; left < n; left += PANELS * TILE_COLS) {
            int64_t right = GK_MIN(left + PANELS * TILE_COLS, n);
            for (int64_t j = left; j < right; j += TILE_COLS)
                pack(b_columns, j, n - j, level, depth, TILE_COLS, (float *)b_panels[(j - left) / TILE_COLS]);
            for (int64_t i = 0; i < m; i += TILE_ROWS) {
                gk_view rows = {a.data + i * a.down + level * a.across, a.down, a.across};
                if (a.across != 1 || m - i < TILE_ROWS) {
                    pack(a, i, m - i, level, depth, TILE_ROWS, a_panel);
                    rows = (gk_view){a_panel, 1, TILE_ROWS};
                }
                for (int64_t j = left; j < right; j += TILE_COLS)
                    multiply_tile(rows, b_panels[(j - left) / TILE_COLS], depth, GK_MIN(TILE_ROWS, m - i),
                                  GK_MIN(TILE_COLS, n - j), c + i * stride + j, stride);
            }
        }
    }
}

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) static void multiply_avx2(int64_t m, int64_t n, int64_t k, gk_view a, gk_view b,
                                                              float *c, int64_t stride) {
    multiply(m, n, k, a, b, c, stride);
}
#endif

void gk_gemm(int64_t m, int64_t n, int64_t k, gk_view a, gk_view b, float *c, int64_t stride) {
#ifdef __x86_64__
    if (gk_processor_has(GK_ISA_AVX2)) {
        multiply_avx2(m, n, k, a, b, c, stride);
        return;
    }
#endif
    multiply(m, n, k, a, b, c, stride);
}
