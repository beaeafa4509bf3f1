/* Products with F32, F16 and BF16 weights, in single precision throughout. One token reads the rows in place; for a
 * batch they are transposed into a panel, which all tokens then pass over. Rows may have any length. */
#ifndef GK_RUNTIME_CPU_KERNELS_FLOATING_H
#define GK_RUNTIME_CPU_KERNELS_FLOATING_H

#include "runtime/cpu/kernels/tiles.h"

enum { FLOAT_DEPTH = 2048 / LANES }; /* Columns in a panel of 16 KiB. */

INLINE size_t float_size(gk_type_id type) {
    return type == GK_TYPE_F32 ? 4 : 2;
}

INLINE vf load_floats(gk_type_id type, const void *src) {
    return type == GK_TYPE_F32   ? v_load(src)
           : type == GK_TYPE_F16 ? v_load_halves(src)
                                 : (vf)(v_load_shorts(src) << 16);
}

INLINE vf load_some_floats(gk_type_id type, const uint8_t *src, int64_t left) {
    if (left >= LANES)
        return load_floats(type, src);
    vf padded = {0};
    memcpy(&padded, src, (size_t)left * float_size(type));
    return load_floats(type, &padded);
}

/* `count` rows of floats, whose element k of row r is first[r * row_stride + k * stride]. */
typedef struct float_rows {
    const float *first;
    int count, row_stride, stride;
} float_rows;

/* totals[2r] and totals[2r + 1] += row r · the columns of `panel`. Attention is built on this too. */
INLINE void multiply_panel(float_rows rows, gk_type_id type, const void *panel, int depth, vf *totals) {
    const uint8_t *line = panel;
    _Pragma("GCC unroll 2") for (int k = 0; k < depth; k++) {
        vf low = load_floats(type, line), high = load_floats(type, line + LANES * float_size(type));
        EACH(r, rows.count) {
            vf x = v_splat(rows.first[r * rows.row_stride]);
            totals[2 * r] = v_fma(low, x, totals[2 * r]);
            totals[2 * r + 1] = v_fma(high, x, totals[2 * r + 1]);
        }
        line += PANEL * float_size(type);
        rows.first += rows.stride;
    }
}

static size_t float_input_size(int64_t cols) {
    return (size_t)cols * sizeof(float);
}

static void encode_floats(const gk_cpu_input *input, int token, const float *row) {
    if (input->tokens == 1) {
        memcpy(input->data, row, (size_t)input->cols * sizeof *row);
        return;
    }
    for (int copy = token; copy < end_of_copies(input, FLOAT_TILE, token); copy++)
        for (int64_t first = 0; first < input->cols; first += FLOAT_DEPTH) {
            int64_t depth = GK_MIN(FLOAT_DEPTH, input->cols - first);
            float *dst = (float *)input->data + tiled_index(input, FLOAT_TILE, copy, first, depth);
            for (int64_t k = 0; k < depth; k++)
                dst[k * FLOAT_TILE] = row[first + k];
        }
}

/* ---- One token */

/* Memory is fastest read as several long streams, so this takes a row from each quarter of the strip at once. */
INLINE void multiply_floats_by_token(gk_type_id type, const gk_cpu_input *input, const uint8_t *weights, int rows,
                                     float *out) {
    const float *x = input->data;
    size_t size = float_size(type), stride = (size_t)input->cols * size, gap = rows / 4 * stride;
    for (int row = 0; row < rows / 4; row++, weights += stride) {
        vf sums[8] = {0};
        int64_t k = 0, line = (int64_t)GK_MAX(CACHE_LINE / size, PANEL);
        for (; k + line <= input->cols; k += line) {
            EACH(s, 4) {
                const uint8_t *src = weights + s * gap + k * size;
                prefetch(src + 2 * STREAM_LEAD, line * size);
                UNROLL for (int i = 0; i < line; i += LANES) {
                    vf *sum = &sums[2 * s + i / LANES % 2];
                    *sum = v_fma(load_floats(type, src + i * size), v_load(x + k + i), *sum);
                }
            }
        }
        EACH(s, 4) {
            vf sum = sums[2 * s] + sums[2 * s + 1];
            for (int64_t i = k, left; (left = input->cols - i) > 0; i += LANES)
                sum =
                    v_fma(load_some_floats(type, weights + s * gap + i * size, left), v_load_some(x + i, left, 0), sum);
            out[s * (rows / 4) + row] = v_sum(sum);
        }
    }
}

/* ---- A batch */

/* From LANES rows of FLOAT_DEPTH words into every other vector of a panel. */
static void transpose_rows(const void *rows, int depth, vu *panel) {
    row_cursor at = rows_at(rows, FLOAT_DEPTH * sizeof(float));
    for (int k = 0; k < depth; k += 4) {
        vu words[4];
        load_words(&at, k * sizeof(float), words);
        EACH(i, 4) {
            panel[2 * (k + i)] = words[i];
        }
    }
}

INLINE void fill_float_panel(gk_type_id type, const uint8_t *first, size_t stride, int depth, vu *panel) {
    vf expanded[LANES][FLOAT_DEPTH / LANES];
    for (int half = 0; half < 2; half++) {
        for (int r = 0; r < LANES; r++, first += stride)
            for (int k = 0; k < depth; k += LANES)
                expanded[r][k / LANES] = load_some_floats(type, first + k * float_size(type), depth - k);
        transpose_rows(expanded, depth, panel + half);
    }
}

static void multiply_float_tile(const vu *panel, int depth, const float *x, bool resume, float *corner) {
    vf totals[2 * FLOAT_TILE];
    load_totals(totals, FLOAT_TILE, resume, corner, GK_CPU_STRIP);
    multiply_panel((float_rows){.first = x, .count = FLOAT_TILE, .row_stride = 1, .stride = FLOAT_TILE}, GK_TYPE_F32,
                   panel, depth, totals);
    store_totals(totals, FLOAT_TILE, corner, GK_CPU_STRIP);
}

INLINE void multiply_floats_by_batch(gk_type_id type, const gk_cpu_input *input, const uint8_t *weights, int rows,
                                     float *out) {
    vu panel[FLOAT_DEPTH * 2];
    size_t stride = (size_t)input->cols * float_size(type), span = FLOAT_DEPTH * float_size(type);
    for (int64_t first = 0; first < input->cols; first += FLOAT_DEPTH, weights += span) {
        int depth = (int)GK_MIN(FLOAT_DEPTH, input->cols - first);
        for (int row = 0; row < rows; row += PANEL) {
            fill_float_panel(type, weights + row * stride, stride, depth, panel);
            const float *x = (const float *)input->data + tiled_index(input, FLOAT_TILE, 0, first, depth);
            for (int tile = 0; tile * FLOAT_TILE < input->tokens; tile++, x += depth * FLOAT_TILE) {
                prefetch_later_panel(weights + row * stride, stride, span, tile);
                multiply_float_tile(panel, depth, x, first > 0, out + tile * FLOAT_TILE * GK_CPU_STRIP + row);
            }
        }
    }
}

/* ---- Types with no unpacking */

/* Each row is decoded in turn, so tokens need no tiles. */
static void encode_rows(const gk_cpu_input *input, int token, const float *row) {
    memcpy((float *)input->data + token * input->cols, row, (size_t)input->cols * sizeof *row);
}

static void multiply_decoded(const gk_cpu_input *input, const uint8_t *weights, int rows, float *out) {
    enum { ROWS = 4 };
    float decoded[ROWS][GK_LONGEST_BLOCK];
    size_t stride = gk_row_bytes(input->type, input->cols);
    for (int row = 0; row < rows; row += ROWS)
        for (int64_t first = 0; first < input->cols; first += GK_LONGEST_BLOCK) {
            int64_t depth = GK_MIN(GK_LONGEST_BLOCK, input->cols - first);
            for (int r = 0; r < ROWS; r++)
                input->type->decode(weights + (row + r) * stride + gk_row_bytes(input->type, first), decoded[r], depth);
            for (int token = 0; token < input->tokens; token++) {
                const float *x = (const float *)input->data + token * input->cols + first;
                float *dst = out + token * GK_CPU_STRIP + row;
                vf sums[ROWS] = {0};
                for (int64_t k = 0; k < depth; k += LANES)
                    EACH(r, ROWS) {
                        sums[r] =
                            v_fma(v_load_some(decoded[r] + k, depth - k, 0), v_load_some(x + k, depth - k, 0), sums[r]);
                    }
                EACH(r, ROWS) {
                    dst[r] = (first ? dst[r] : 0) + v_sum(sums[r]);
                }
            }
        }
}

static const gk_cpu_product product_decoded = {float_input_size, encode_rows, multiply_decoded};

#define DEFINE_FLOAT_PRODUCT(name, type)                                                                               \
    static void multiply_##name(const gk_cpu_input *input, const uint8_t *weights, int rows, float *out) {             \
        if (input->tokens == 1)                                                                                        \
            multiply_floats_by_token(type, input, weights, rows, out);                                                 \
        else                                                                                                           \
            multiply_floats_by_batch(type, input, weights, rows, out);                                                 \
    }                                                                                                                  \
    static const gk_cpu_product product_##name = {float_input_size, encode_floats, multiply_##name}

DEFINE_FLOAT_PRODUCT(f32, GK_TYPE_F32);
DEFINE_FLOAT_PRODUCT(f16, GK_TYPE_F16);

#endif
