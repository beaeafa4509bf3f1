/* A batch times BF16 weights, in 16-bit fixed point, which x86 multiplies at twice the rate of floats. Both sides keep
 * about 12 bits, where BF16 has 8. F16 has 11, so it would lose by this and stays in floats. */
#ifndef GK_RUNTIME_CPU_KERNELS_FIXED_H
#define GK_RUNTIME_CPU_KERNELS_FIXED_H

#include "runtime/cpu/kernels/floating.h"

#if HAS_SHORT_DOT

/* A stretch of a row becomes words of two codes each, and then its scale. */
enum { FIXED_DEPTH = 2 * FLOAT_DEPTH, FIXED_WORDS = FLOAT_DEPTH + 1 };

INLINE int code_words(int64_t depth) {
    return (int)gk_round_up(depth, PANEL) / 2;
}

/* Returns the scale. Codes have a length of at most 46,000, so no dot product of two stretches passes 2^31. */
INLINE float to_fixed(gk_type_id type, const uint8_t *src, int depth, vu *words) {
    vf values[FIXED_DEPTH / LANES], top = v_splat(0x1p-100f), squares = {0};
    int count = 2 * code_words(depth) / LANES;
    for (int i = 0; i < count; i++) {
        values[i] =
            i * LANES < depth ? load_some_floats(type, src + i * LANES * float_size(type), depth - i * LANES) : (vf){0};
        top = v_max(top, v_abs(values[i]));
    }
    float largest = v_largest(top);
    for (int i = 0; i < count; i++) {
        values[i] *= 1 / largest;
        squares = v_fma(values[i], values[i], squares);
    }
    float length = sqrtf(v_sum(squares)), top_code = length < 1.5f ? 30000 : 46000 / length; /* Or NaN. */
    for (int i = 0; i < count; i += 2) {
        vu low = (vu)v_fma(values[i], v_splat(top_code), v_splat(ROUNDER));
        words[i / 2] = (low & 0xffff) | (vu)v_fma(values[i + 1], v_splat(top_code), v_splat(ROUNDER)) << 16;
    }
    return largest / top_code;
}

static size_t fixed_input_size(int64_t cols) {
    return (size_t)(cols + PANEL) * sizeof(float);
}

INLINE uint32_t *fixed_input(const gk_cpu_input *input, int token, int64_t first, int depth) {
    int64_t words_before = first / FIXED_DEPTH * FIXED_WORDS;
    return (uint32_t *)input->data + tiled_index(input, FLOAT_TILE, token, words_before, code_words(depth) + 1);
}

static void encode_fixed(const gk_cpu_input *input, int token, const float *row) {
    if (input->tokens == 1) {
        encode_floats(input, token, row);
        return;
    }
    for (int copy = token; copy < end_of_copies(input, FLOAT_TILE, token); copy++)
        for (int64_t first = 0; first < input->cols; first += FIXED_DEPTH) {
            int depth = (int)GK_MIN(FIXED_DEPTH, input->cols - first);
            vu words[FLOAT_DEPTH / LANES];
            float scale = to_fixed(GK_TYPE_F32, (const uint8_t *)(row + first), depth, words);
            uint32_t *dst = fixed_input(input, copy, first, depth);
            for (int k = 0; k < code_words(depth); k++)
                dst[k * FLOAT_TILE] = words[k / LANES][k % LANES];
            dst[code_words(depth) * FLOAT_TILE] = gk_f32_bits(scale);
        }
}

static void fill_fixed_panel(const uint8_t *first, size_t stride, int depth, vu *panel) {
    vu rows[LANES][FLOAT_DEPTH / LANES];
    for (int half = 0; half < 2; half++) {
        for (int r = 0; r < LANES; r++, first += stride)
            panel[2 * code_words(depth) + half][r] = gk_f32_bits(to_fixed(GK_TYPE_BF16, first, depth, rows[r]));
        transpose_rows(rows, code_words(depth), panel + half);
    }
}

static void multiply_fixed_tile(const vu *panel, int words, const uint32_t *x, bool resume, float *corner) {
    vi sums[2 * FLOAT_TILE] = {0};
    _Pragma("GCC unroll 2") for (int k = 0; k < words; k++, panel += 2, x += FLOAT_TILE) {
        EACH(i, 2 * FLOAT_TILE) {
            sums[i] = v_dot_shorts(sums[i], panel[i % 2], (vu){0} + x[i / 2]);
            COMPUTE_NOW(sums[i]);
        }
    }
    EACH(i, 2 * FLOAT_TILE) {
        float *dst = corner + i / 2 * GK_CPU_STRIP + i % 2 * LANES;
        vf scaled = __builtin_convertvector(sums[i], vf) * (vf)panel[i % 2];
        v_store(dst, v_fma(scaled, v_splat(gk_f32_from_bits(x[i / 2])), resume ? v_load(dst) : (vf){0}));
    }
}

static void multiply_bf16(const gk_cpu_input *input, const uint8_t *weights, int rows, float *out) {
    if (input->tokens == 1) {
        multiply_floats_by_token(GK_TYPE_BF16, input, weights, rows, out);
        return;
    }
    vu panel[2 * FIXED_WORDS];
    size_t stride = (size_t)input->cols * 2, span = FIXED_DEPTH * 2;
    for (int64_t first = 0; first < input->cols; first += FIXED_DEPTH, weights += span) {
        int depth = (int)GK_MIN(FIXED_DEPTH, input->cols - first);
        for (int row = 0; row < rows; row += PANEL) {
            fill_fixed_panel(weights + row * stride, stride, depth, panel);
            for (int tile = 0; tile * FLOAT_TILE < input->tokens; tile++) {
                prefetch_later_panel(weights + row * stride, stride, span, tile);
                multiply_fixed_tile(panel, code_words(depth), fixed_input(input, tile * FLOAT_TILE, first, depth),
                                    first > 0, out + tile * FLOAT_TILE * GK_CPU_STRIP + row);
            }
        }
    }
}

static const gk_cpu_product product_bf16 = {fixed_input_size, encode_fixed, multiply_bf16};

#else
DEFINE_FLOAT_PRODUCT(bf16, GK_TYPE_BF16);
#endif

#endif
