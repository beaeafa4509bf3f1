/* Products with F32, F16 and BF16 weights, in single precision throughout. Rows may have any length.
 *
 * A few tokens read the rows in place, so each lane sums a strand: every LANES-th product of a stretch. Many tokens
 * pass over a transposed panel, a strand at a time. Both add the strands to the result in order, and so give the same
 * bits. */
#ifndef GK_RUNTIME_CPU_KERNELS_FLOATING_H
#define GK_RUNTIME_CPU_KERNELS_FLOATING_H

#include "runtime/cpu/kernels/tiles.h"

enum {
    STRAND = 64,
    STRETCH = STRAND * LANES,
    FLOAT_TOKENS = FLOAT_TILE / 2, /* With STREAMS rows in place, they fill the registers. */
    CACHE_LEAD = 4096,             /* How far ahead to fetch keys and values. */
    IN_PLACE_FLOATS = 96 << 10,    /* Inputs that stay in the second-level cache. */
};

typedef float quad_floats __attribute__((vector_size(16)));

/* For a cache, Q8_0 stands for its codes alone. */
INLINE size_t float_size(gk_type_id type) {
    return type == GK_TYPE_F32 ? 4 : type == GK_TYPE_Q8_0 ? 1 : 2;
}

INLINE vf load_floats(gk_type_id type, const void *src) {
    return type == GK_TYPE_F32    ? v_load(src)
           : type == GK_TYPE_F16  ? v_load_halves(src)
           : type == GK_TYPE_Q8_0 ? __builtin_convertvector(v_load_bytes(src), vf)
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
        if (type != GK_TYPE_F32) /* Those panels are a cache's, and come from memory. */
            __builtin_prefetch(line + CACHE_LEAD);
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
    return (size_t)gk_round_up(cols, LANES) * sizeof(float);
}

/* ---- A few tokens */

INLINE bool reads_in_place(const gk_cpu_input *input) {
    return input->tokens <= GK_MAX(4 * FLOAT_TOKENS, IN_PLACE_FLOATS / input->cols);
}

static void encode_rows(const gk_cpu_input *input, int token, const float *row) {
    float *dst = (float *)input->data + token * gk_round_up(input->cols, LANES);
    for (int64_t k = 0; k < input->cols; k += LANES)
        v_store(dst + k, v_load_some(row + k, input->cols - k, 0));
}

/* `depth` columns from `first` on, of STREAMS rows that are `gap` bytes apart. Their results are `out_gap` apart. */
typedef struct float_stretch {
    const uint8_t *weights;
    size_t gap;
    int64_t first;
    int depth, out_gap;
    float *out;
} float_stretch;

INLINE void add_strands(const vf strands[STREAMS], float_stretch at) {
    vu words[4] = {(vu)strands[0], (vu)strands[1], (vu)strands[2], (vu)strands[3]};
    quad_floats total = {0};
    v_transpose_quads(words);
    if (at.first)
        total = (quad_floats){at.out[0], at.out[at.out_gap], at.out[2 * at.out_gap], at.out[3 * at.out_gap]};
    EACH(strand, LANES) {
        vf sums = (vf)words[strand % 4];
        int lane = strand / 4 * 4;
        total += (quad_floats){sums[lane], sums[lane + 1], sums[lane + 2], sums[lane + 3]};
    }
    EACH(r, STREAMS) {
        at.out[r * at.out_gap] = total[r];
    }
}

INLINE void add_to_strands(gk_type_id type, float_stretch at, int k, int left, float_rows x, vf *strands) {
    EACH(r, STREAMS) {
        vf weights = load_some_floats(type, at.weights + r * at.gap + k * float_size(type), left);
        EACH(t, x.count) {
            strands[t * STREAMS + r] = v_fma(weights, v_load(x.first + t * x.row_stride + k), strands[t * STREAMS + r]);
        }
    }
}

INLINE void multiply_stretch(gk_type_id type, int tokens, const gk_cpu_input *input, int token, float_stretch at) {
    const int line = (int)(CACHE_LINE / float_size(type)), stride = (int)gk_round_up(input->cols, LANES);
    float_rows x = {(const float *)input->data + (int64_t)token * stride + at.first, tokens, stride};
    vf strands[FLOAT_TOKENS * STREAMS] = {0};
    int k = 0;
    for (; k + line <= at.depth; k += line) {
        EACH(r, STREAMS) {
            __builtin_prefetch(at.weights + r * at.gap + k * float_size(type) + 2 * STREAM_LEAD);
        }
        EACH(i, line / LANES) {
            add_to_strands(type, at, k + i * LANES, LANES, x, strands);
        }
    }
    for (; k < at.depth; k += LANES)
        add_to_strands(type, at, k, at.depth - k, x, strands);
    at.out += token * GK_CPU_STRIP;
    EACH(t, tokens) {
        add_strands(strands + t * STREAMS, at);
        at.out += GK_CPU_STRIP;
    }
}

INLINE void multiply_in_place(gk_type_id type, const gk_cpu_input *input, float_stretch at) {
    for (int token = 0, tokens; token < input->tokens; token += tokens) {
        int left = input->tokens - token;
        tokens = left == 4 ? 2 : left >= FLOAT_TOKENS ? FLOAT_TOKENS : GK_MIN(left, 2);
        if (tokens == FLOAT_TOKENS)
            multiply_stretch(type, FLOAT_TOKENS, input, token, at);
        else if (tokens == 2)
            multiply_stretch(type, 2, input, token, at);
        else
            multiply_stretch(type, 1, input, token, at);
    }
}

/* Each stream is a quarter of the rows. */
INLINE void multiply_float_streams(gk_type_id type, const gk_cpu_input *input, const uint8_t *weights, int rows,
                                   float *out) {
    size_t stride = (size_t)input->cols * float_size(type);
    for (int row = 0, apart = rows / STREAMS; row < apart; row++, weights += stride)
        for (int64_t first = 0; first < input->cols; first += STRETCH)
            multiply_in_place(type, input,
                              (float_stretch){weights + first * float_size(type), apart * stride, first,
                                              (int)GK_MIN(STRETCH, input->cols - first), apart, out + row});
}

/* For the types with no unpacking. */
static void multiply_decoded(const gk_cpu_input *input, const uint8_t *weights, int rows, float *out) {
    _Static_assert(STRETCH % GK_LONGEST_BLOCK == 0, "a stretch is whole blocks");
    float decoded[STREAMS][STRETCH];
    size_t stride = gk_row_bytes(input->type, input->cols);
    for (int row = 0; row < rows; row += STREAMS)
        for (int64_t first = 0; first < input->cols; first += STRETCH) {
            int depth = (int)GK_MIN(STRETCH, input->cols - first);
            for (int r = 0; r < STREAMS; r++)
                input->type->decode(weights + (row + r) * stride + gk_row_bytes(input->type, first), decoded[r], depth);
            multiply_in_place(GK_TYPE_F32, input,
                              (float_stretch){(uint8_t *)decoded, sizeof decoded[0], first, depth, 1, out + row});
        }
}

static const gk_cpu_product product_decoded = {float_input_size, encode_rows, multiply_decoded};

/* ---- A batch */

INLINE int strand_length(const gk_cpu_input *input, int64_t first) {
    return (int)GK_MIN(STRAND, gk_ceil_div(input->cols - first, LANES));
}

INLINE float *strands_of(const gk_cpu_input *input, int token, int64_t first) {
    return (float *)input->data + tiled_index(input, FLOAT_TILE, token, first, strand_length(input, first) * LANES);
}

static void encode_floats(const gk_cpu_input *input, int token, const float *row) {
    if (reads_in_place(input)) {
        encode_rows(input, token, row);
        return;
    }
    for (int copy = token; copy < end_of_copies(input, FLOAT_TILE, token); copy++)
        for (int64_t first = 0; first < input->cols; first += STRETCH) {
            float *dst = strands_of(input, copy, first);
            for (int strand = 0, length = strand_length(input, first); strand < LANES; strand++)
                for (int64_t i = 0, k = first + strand; i < length; i++, k += LANES, dst += FLOAT_TILE)
                    *dst = k < input->cols ? row[k] : 0;
        }
}

/* The strands are a cache line further apart than they are long, so that they do not share sets. */
typedef vu float_panel[LANES][STRAND + 1][2];

INLINE void fill_float_panel(gk_type_id type, const uint8_t *first, size_t stride, int depth, float_panel panel) {
    vf expanded[LANES][STRAND];
    row_cursor at = rows_at((uint8_t *)expanded, sizeof expanded[0]);
    for (int half = 0; half < 2; half++) {
        for (int r = 0; r < LANES; r++, first += stride)
            for (int k = 0; k < depth; k += LANES)
                expanded[r][k / LANES] = load_some_floats(type, first + k * float_size(type), depth - k);
        for (int k = 0; k < depth; k += LANES)
            EACH(quad, LANES / 4) {
                vu words[4];
                load_words(&at, (k + 4 * quad) * sizeof(float), words);
                EACH(i, 4) {
                    panel[4 * quad + i][k / LANES][half] = words[i];
                }
            }
    }
}

static void multiply_float_tile(float_panel panel, int length, const float *x, bool resume, float *corner) {
    for (int strand = 0; strand < LANES; strand++, x += length * FLOAT_TILE, resume = true) {
        vf sums[2 * FLOAT_TILE] = {0};
        multiply_panel((float_rows){.first = x, .count = FLOAT_TILE, .row_stride = 1, .stride = FLOAT_TILE},
                       GK_TYPE_F32, panel[strand], length, sums);
        EACH(i, 2 * FLOAT_TILE) {
            float *dst = corner + i / 2 * GK_CPU_STRIP + i % 2 * LANES;
            v_store(dst, (resume ? v_load(dst) : (vf){0}) + sums[i]);
        }
    }
}

INLINE void multiply_floats(gk_type_id type, const gk_cpu_input *input, const uint8_t *weights, int rows, float *out) {
    if (reads_in_place(input)) {
        multiply_float_streams(type, input, weights, rows, out);
        return;
    }
    float_panel panel;
    size_t stride = (size_t)input->cols * float_size(type), span = STRETCH * float_size(type);
    for (int64_t first = 0; first < input->cols; first += STRETCH, weights += span)
        for (int row = 0; row < rows; row += PANEL) {
            fill_float_panel(type, weights + row * stride, stride, (int)GK_MIN(STRETCH, input->cols - first), panel);
            for (int token = 0; token < input->tokens; token += FLOAT_TILE) {
                prefetch_later_panel(weights + row * stride, stride, span, token / FLOAT_TILE);
                multiply_float_tile(panel, strand_length(input, first), strands_of(input, token, first), first > 0,
                                    out + token * GK_CPU_STRIP + row);
            }
        }
}

#define DEFINE_FLOAT_PRODUCT(name, type)                                                                               \
    static void multiply_##name(const gk_cpu_input *input, const uint8_t *weights, int rows, float *out) {             \
        multiply_floats(type, input, weights, rows, out);                                                              \
    }                                                                                                                  \
    static const gk_cpu_product product_##name = {float_input_size, encode_floats, multiply_##name}

DEFINE_FLOAT_PRODUCT(f32, GK_TYPE_F32);
DEFINE_FLOAT_PRODUCT(f16, GK_TYPE_F16);
DEFINE_FLOAT_PRODUCT(bf16, GK_TYPE_BF16);

#endif
