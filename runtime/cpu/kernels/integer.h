/* Products with quantized weights. Every lane is a matrix row, so nothing is ever summed across lanes, and a type's
 * unpacking (unpack.h) reads like scalar code. It emits runs of 32 weights. For one token they are multiplied at once,
 * from registers; for a batch they fill a panel in the first-level cache, which all tokens then pass over. The file's
 * weights are used exactly, and a token's result has the same bits either way. */
#ifndef GK_RUNTIME_CPU_KERNELS_INTEGER_H
#define GK_RUNTIME_CPU_KERNELS_INTEGER_H

#include "runtime/cpu/kernels/vector.h"

enum { RUN_WORDS = GK_CPU_RUN / 4, PANEL_RUNS = 16 };

/* Sums of byte products would overflow 16 bits at once, so without v_dot 8-bit codes are two planes of nibbles. */
enum { WIDE_PLANES = HAS_DOT ? 1 : 2 };

#define EACH_BYTE(value) (0x01010101u * (value))

/* What the kernels must know of a type. A weight is scale * (code - offset), or scale * code + min. */
typedef struct block_format {
    int bytes, runs;
    int bits;   /* Of a code. */
    int groups; /* Scales in a run: 1 or 2. */
    int offset;
    bool has_min;
} block_format;

/* Byte b of codes[w] belongs to weight 4w + b. */
typedef struct weight_run {
    vu codes[WIDE_PLANES * RUN_WORDS];
    vf scale[2], min[2];
} weight_run;

INLINE int planes(block_format format) {
    return format.bits == 8 ? WIDE_PLANES : 1;
}

/* Unsigned 8-bit codes as the dot product takes them. */
INLINE vu wide_plane(vu codes, int plane) {
    return HAS_DOT ? codes ^ EACH_BYTE(SIGNED_DOT ? 128 : 0) : codes >> 4 * plane & EACH_BYTE(15);
}

INLINE bool signed_codes(block_format format) {
    return SIGNED_DOT && format.bits == 8;
}

/* ---- Activations */

INLINE void encode_run(block_format format, const float *src, gk_cpu_run *run) {
    enum { VECTORS = GK_CPU_RUN / LANES };
    vf top = v_splat(0x1p-100f), sums[2] = {0};
    UNROLL for (int i = 0; i < VECTORS; i++) {
        top = v_max(top, (vf)((vu)v_load(src + i * LANES) & 0x7fffffff));
    }
    float largest = v_largest(top), scale = largest * (1.0f / 127);
    UNROLL for (int i = 0; i < VECTORS; i++) {
        vf rounded = v_fma(v_load(src + i * LANES), v_splat(127 / largest), v_splat(ROUNDER));
        v_store_bytes(run->codes + i * LANES, (vi)((vu)rounded - ROUNDER_BITS));
        sums[i * format.groups / VECTORS] += rounded - ROUNDER;
    }
    run->scale = scale;
    UNROLL for (int g = 0; g < format.groups; g++) {
        float sum = v_sum(sums[g]), offset = signed_codes(format) ? 0 : (float)format.offset;
        if (format.has_min)
            run->sum[g] = sum * scale;
        else
            run->start[g] = (int32_t)gk_f32_bits(ROUNDER - offset * sum);
        run->scale += sum * 0; /* A NaN must not be rounded away. */
    }
}

INLINE void encode_runs(block_format format, const gk_cpu_input *input, int token, const float *row) {
    int tile = input->tokens == 1 ? 1 : INT_TILE;
    int64_t runs = input->cols / GK_CPU_RUN;
    for (int copy = token; copy < end_of_copies(input, tile, token); copy++)
        for (int64_t first = 0; first < runs; first += PANEL_RUNS) {
            int64_t depth = GK_MIN(PANEL_RUNS, runs - first);
            gk_cpu_run *dst = (gk_cpu_run *)input->data + tiled_index(input, tile, copy, first, depth);
            for (int64_t i = 0; i < depth; i++)
                encode_run(format, row + (first + i) * GK_CPU_RUN, dst + i * tile);
        }
}

/* ---- One run of weights times one run of each token */

/* A run as products read it, for one or two vectors of rows: the codes of each plane, then the scales and minimums. */
typedef struct packed_layout {
    int scale, min, size;
} packed_layout;

enum { MAX_PACKED = WIDE_PLANES * RUN_WORDS + 4 };

INLINE packed_layout layout_of(block_format format) {
    int scale = planes(format) * RUN_WORDS, min = scale + format.groups;
    return (packed_layout){scale, min, format.has_min ? min + format.groups : min};
}

INLINE void pack_run(block_format format, const weight_run *run, vu *dst, int width) {
    packed_layout layout = layout_of(format);
    UNROLL for (int w = 0; w < layout.scale; w++) {
        dst[w * width] = run->codes[w];
    }
    UNROLL for (int g = 0; g < format.groups; g++) {
        dst[(layout.scale + g) * width] = (vu)run->scale[g];
        if (format.has_min)
            dst[(layout.min + g) * width] = (vu)run->min[g];
    }
}

/* A tile is `tokens` tokens by `width` vectors of rows; its cell i is for token i / width and vector i % width. */
typedef struct int_tile {
    int tokens, width;
} int_tile;

#define EACH_CELL(tile, i) UNROLL for (int i = 0; i < (tile).tokens * (tile).width; i++)

/* Adds the products of `count` words from `first` on. */
INLINE void dot_words(block_format format, int_tile tile, const vu *codes, const gk_cpu_run *x, int first, int count,
                      vi *sums) {
#if HAS_DOT
    (void)format;
    UNROLL for (int w = first; w < first + count; w++) {
        EACH_CELL(tile, i) {
            sums[i] = v_dot(sums[i], codes[w * tile.width + i % tile.width], x[i / tile.width].codes, w);
        }
    }
#else
    int chain = GK_MIN(count, 128 >> format.bits / planes(format)); /* Words whose sums fit in 16 bits. */
    UNROLL for (int part = 0; part < planes(format) * count / chain; part++) {
        int plane = part * chain / count, start = first + part * chain % count;
        vi pairs[2 * INT_TILE] = {0};
        if (part > 0)
            OPAQUE(x); /* Loading it again is cheaper than keeping it. */
        UNROLL for (int w = start; w < start + chain; w++) {
            EACH_CELL(tile, i) {
                vu word = codes[(plane * RUN_WORDS + w) * tile.width + i % tile.width];
                pairs[i] = v_add_pairs(pairs[i], word, x[i / tile.width].codes, w);
                COMPUTE_NOW(pairs[i]);
            }
        }
        EACH_CELL(tile, i) {
            sums[i] = (vi)((vu)sums[i] + (vu)v_widen(pairs[i], plane ? 16 : 1));
            COMPUTE_NOW(sums[i]);
        }
    }
#endif
}

/* scale * (sum - ROUNDER). Scales have at most 19 significant bits, so scale * ROUNDER is exact. */
INLINE vf scale_sum(vi sum, vf scale) {
    return HAS_FMA ? v_fma((vf)sum, scale, scale * -ROUNDER) : ((vf)sum - ROUNDER) * scale;
}

INLINE void multiply_run(block_format format, int_tile tile, const vu *packed, const gk_cpu_run *x, vf *totals) {
    packed_layout layout = layout_of(format);
    int words = RUN_WORDS / format.groups;
    UNROLL for (int g = 0; g < format.groups; g++) {
        vi sums[2 * INT_TILE];
        EACH_CELL(tile, i) {
            sums[i] = (vi){0} + (format.has_min ? ROUNDER_BITS : x[i / tile.width].start[g]);
        }
        dot_words(format, tile, packed, x, g * words, words, sums);
        EACH_CELL(tile, i) {
            const gk_cpu_run *token = &x[i / tile.width];
            const vu *group = packed + g * tile.width + i % tile.width;
            vf scaled = scale_sum(sums[i], (vf)group[layout.scale * tile.width]);
            totals[i] = v_fma(scaled, v_splat(token->scale), totals[i]);
            if (format.has_min)
                totals[i] = v_fma((vf)group[layout.min * tile.width], v_splat(token->sum[g]), totals[i]);
            COMPUTE_NOW(totals[i]);
        }
    }
}

/* ---- Where unpacked runs go */

/* Each of these is a link in a long chain of dependent instructions. A run's sums are therefore scaled only when the
 * next run's have begun, which gives the processor independent work to do meanwhile. */
typedef struct run_sink {
    vu *panel; /* For a batch; the rest is for one token. */
    const gk_cpu_run *x, *last;
    vf total;
    vi sums[2];
    vf scale[2], min[2];
} run_sink;

INLINE void settle(block_format format, run_sink *sink, const gk_cpu_run *x) {
    UNROLL for (int g = 0; g < format.groups; g++) {
        vi sum = sink->sums[g];
        vf exact = format.has_min ? __builtin_convertvector(sum, vf) : (vf)((vu)sum + (uint32_t)x->start[g]) - ROUNDER;
        sink->total = v_fma(exact * sink->scale[g], v_splat(x->scale), sink->total);
        if (format.has_min)
            sink->total = v_fma(sink->min[g], v_splat(x->sum[g]), sink->total);
    }
    COMPUTE_NOW(sink->total);
}

typedef struct run_target {
    block_format format;
    bool to_panel;
    run_sink *sink;
} run_target;

INLINE void emit(run_target to, const weight_run *run) {
    block_format format = to.format;
    run_sink *sink = to.sink;
    if (to.to_panel) {
        pack_run(format, run, sink->panel, 2);
        sink->panel += 2 * layout_of(format).size;
        return;
    }
    settle(format, sink, sink->last);
    UNROLL for (int g = 0; g < format.groups; g++) {
        int words = RUN_WORDS / format.groups;
        sink->sums[g] = (vi){0};
        dot_words(format, (int_tile){1, 1}, run->codes, sink->x, g * words, words, &sink->sums[g]);
        sink->scale[g] = run->scale[g];
        sink->min[g] = format.has_min ? run->min[g] : (vf){0};
    }
    sink->last = sink->x++;
}

/* Emits the runs of one block. */
typedef void unpack_fn(const row_cursor *at, run_target to);

/* ---- One token */

/* Each lane takes `depth` consecutive rows. Memory is fastest read as several long streams. */
INLINE void multiply_streams(block_format format, unpack_fn *unpack, const gk_cpu_input *input, const uint8_t *weights,
                             int depth, float *out) {
    int64_t blocks = input->cols / GK_CPU_RUN / format.runs;
    row_cursor at = rows_at(weights, (size_t)(depth * blocks) * format.bytes);
    for (int row = 0, fetched = 0; row < depth; row++) {
        run_sink sink = {.x = input->data, .last = input->data};
        for (int64_t block = 0; block < blocks; block++) {
            if (--fetched <= 0) {
                prefetch_rows(&at, PREFETCH_DISTANCE, format.bytes);
                fetched = 64 / format.bytes;
            }
            unpack(&at, (run_target){format, false, &sink});
            advance(&at, format.bytes);
        }
        settle(format, &sink, sink.last);
        for (int lane = 0; lane < LANES; lane++)
            out[lane * depth + row] = sink.total[lane];
    }
}

INLINE void multiply_token(block_format format, unpack_fn *unpack, const gk_cpu_input *input, const uint8_t *weights,
                           int rows, float *out) {
    size_t stride = (size_t)input->cols / GK_CPU_RUN / format.runs * format.bytes;
    for (int row = 0, depth; row < rows; row += depth * LANES) {
        depth = (rows - row) / LANES;
        if (depth * stride % 1024 == 0) /* The streams would fight over a few cache sets; two odd parts do not. */
            depth = depth % 2 ? depth : depth / 2 | 1;
        multiply_streams(format, unpack, input, weights + row * stride, depth, out + row);
    }
}

/* ---- A batch */

INLINE void multiply_tile(block_format format, const vu *panel, int runs, const gk_cpu_run *x, bool resume,
                          float (*out)[GK_CPU_STRIP], int row) {
    const int_tile tile = {INT_TILE, 2};
    vf totals[2 * INT_TILE];
    EACH_CELL(tile, i) {
        totals[i] = resume ? v_load(out[i / 2] + row + i % 2 * LANES) : (vf){0};
    }
    for (int run = 0; run < runs; run++)
        multiply_run(format, tile, panel + run * 2 * layout_of(format).size, x + run * INT_TILE, totals);
    EACH_CELL(tile, i) {
        v_store(out[i / 2] + row + i % 2 * LANES, totals[i]);
    }
}

INLINE void fill_panel(block_format format, unpack_fn *unpack, const uint8_t *first, size_t stride, int runs,
                       vu *panel) {
    for (int half = 0; half < 2; half++) {
        row_cursor at = rows_at(first + half * LANES * stride, stride);
        run_sink sink = {.panel = panel + half};
        for (int block = 0; block < runs / format.runs; block++) {
            unpack(&at, (run_target){format, true, &sink});
            advance(&at, format.bytes);
        }
    }
}

INLINE void multiply_batch(block_format format, unpack_fn *unpack, const gk_cpu_input *input, const uint8_t *weights,
                           int rows, float (*out)[GK_CPU_STRIP]) {
    vu panel[PANEL_RUNS * MAX_PACKED * 2];
    int64_t runs = input->cols / GK_CPU_RUN;
    size_t stride = (size_t)runs / format.runs * format.bytes, span = (size_t)PANEL_RUNS / format.runs * format.bytes;
    for (int64_t first = 0; first < runs; first += PANEL_RUNS, weights += span) {
        int depth = (int)GK_MIN(PANEL_RUNS, runs - first);
        for (int row = 0; row < rows; row += PANEL) {
            fill_panel(format, unpack, weights + row * stride, stride, depth, panel);
            const gk_cpu_run *x = (const gk_cpu_run *)input->data + tiled_index(input, INT_TILE, 0, first, depth);
            for (int tile = 0; tile * INT_TILE < input->tokens; tile++, x += depth * INT_TILE) {
                if (tile < PANEL) /* One row of a later panel. */
                    prefetch(weights + (row + tile) * stride + span, span + 63);
                multiply_tile(format, panel, depth, x, first > 0, out + tile * INT_TILE, row);
            }
        }
    }
}

/* Defines encode_NAME and multiply_NAME from unpack_NAME and the fields of a block_format. */
#define DEFINE_PRODUCT(name, ...)                                                                                      \
    static void encode_##name(const gk_cpu_input *input, int token, const float *row) {                                \
        encode_runs((block_format){sizeof(gk_block_##name), __VA_ARGS__}, input, token, row);                          \
    }                                                                                                                  \
    static void multiply_##name(const gk_cpu_input *input, const uint8_t *weights, int rows,                           \
                                float(*out)[GK_CPU_STRIP]) {                                                           \
        const block_format format = {sizeof(gk_block_##name), __VA_ARGS__};                                            \
        if (input->tokens == 1)                                                                                        \
            multiply_token(format, unpack_##name, input, weights, rows, (float *)out);                                 \
        else                                                                                                           \
            multiply_batch(format, unpack_##name, input, weights, rows, out);                                          \
    }

#endif
