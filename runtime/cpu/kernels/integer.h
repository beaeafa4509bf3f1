/* Products with quantized weights. A type's unpacking (unpack.h) emits runs. For one token they are multiplied at once,
 * from registers; for a batch they fill a panel in the first-level cache, which all tokens then pass over. A token's
 * result has the same bits either way.
 *
 *   run    32 weights of a row, or 32 activations of a token, as 8-bit codes with their scales
 *   panel  up to PANEL_RUNS runs of 2 * LANES rows, unpacked
 *   tile   INT_TILE tokens, whose totals for a panel's rows stay in registers
 *
 * An example: Q4_0 with AVX2, where LANES is 8 and INT_TILE is 4. A block is one run. It holds an F16 scale d and 16
 * bytes, whose low nibbles are the codes q0 to q15 and whose high ones are q16 to q31. Weight i is d * (qi - 8). The
 * token's 32 activations have been rounded, once for all rows, to s * x0 ... s * x31.
 *
 * Unpacking takes the same block of 8 rows and transposes them, so that each row has a 32-bit lane to itself:
 *
 *                 lane 0           lane 1          lane 7         the token, the same in every lane
 *               +----------------+----------+- -+----------+
 *     codes[0]  | q0  q1  q2  q3 | the same |   |          |  .   x0  x1  x2  x3
 *     codes[1]  | q4  q5  q6  q7 | of the   |   |          |  .   x4  x5  x6  x7
 *       ...     |      ...       | second   |   |          |          ...
 *     codes[7]  | q28 ...    q31 | row      |   |          |  .   x28 ...    x31
 *               +----------------+----------+- -+----------+
 *     scale     | d              |          |   |          |      s
 *
 * Eight dot products of four bytes leave sum = q0 * x0 + ... + q31 * x31 in the row's lane, and the run adds
 *
 *     d * s * (sum - 8 * (x0 + ... + x31))
 *
 * to the row's total. The term with the 8 is the same for every row, so it is worked out with the token's run, as
 * input_run.start. If d is 0.5, s is 0.25, every q is 11 and every x is 2, the sum is 704 and the run adds
 * 0.125 * (704 - 512) = 24: 32 weights of 1.5 times activations of 0.5. After the row's last run, its lane holds its
 * result.
 *
 * A batch does the same arithmetic, but unpacks each weight once for all tokens:
 *
 *              512 columns (16 runs)
 *             +--------+--------+- -          tokens 0-3   tokens 4-7
 *     16 rows | panel  | later  |            +-----------+-----------+- -
 *             +--------+--------+- -   -->   |   tile    | next tile |       16 rows by 4 tokens: 8 vectors of totals
 *     16 rows | next   |        |            +-----------+-----------+- -
 *             +--------+--------+- -
 *
 * Each tile in turn passes over the panel's runs, and stores its totals until the panel of the next 512 columns.
 * With few tokens, the time goes into waiting for weights, so the next rows are fetched meanwhile. */
#ifndef GK_RUNTIME_CPU_KERNELS_INTEGER_H
#define GK_RUNTIME_CPU_KERNELS_INTEGER_H

#include "runtime/cpu/kernels/runs.h"

/* A run's sums are scaled only when the next run's are due. That breaks up a chain of dependent instructions too long
 * for the processor to see past. */
typedef struct token_product {
    const input_run *next, *last;
    vi sums[2];
    vf scale[2], min[2], total;
} token_product;

/* Where runs go: one of the two. */
typedef struct run_target {
    block_format format;
    token_product *token;
    vu **panel;
    read_ahead *ahead; /* With `panel`. */
} run_target;

/* Emits the runs of one block. */
typedef void unpack_fn(const row_cursor *at, run_target to);

INLINE size_t row_size(block_format format, const gk_cpu_input *input) {
    return (size_t)input->cols / RUN / format.runs * format.bytes;
}

/* ---- One token */

INLINE void scale_last_run(block_format format, token_product *product) {
    const input_run *x = product->last;
    EACH(g, format.groups) {
        vi sum = product->sums[g];
        vf exact = format.has_min ? __builtin_convertvector(sum, vf) : (vf)((vu)sum + (uint32_t)x->start[g]) - ROUNDER;
        product->total = v_fma(exact * product->scale[g], v_splat(x->scale), product->total);
        if (format.has_min)
            product->total = v_fma(product->min[g], v_splat(x->sum[g]), product->total);
    }
    COMPUTE_NOW(product->total);
}

INLINE void multiply_int_scaled_run(block_format format, const weight_run *run, token_product *product) {
    vi sum = {0};
    EACH(g, 2) {
        dot_group(format, (int_tile){1, 1}, run->codes, &run->multiples, product->next, g, &sum);
    }
    product->total = add_int_scaled_run(format, sum, format.has_min ? run->min_multiples : run->multiples,
                                        run->scale[0], run->min[0], product->next++, product->total);
    COMPUTE_NOW(product->total);
}

INLINE void multiply_run(block_format format, const weight_run *run, const input_run *x, token_product *product) {
    scale_last_run(format, product);
    EACH(g, format.groups) {
        product->sums[g] = (vi){0};
        dot_group(format, (int_tile){1, 1}, run->codes, NULL, x, g, &product->sums[g]);
        product->scale[g] = run->scale[g];
        product->min[g] = run->min[g];
    }
    product->last = x;
}

INLINE void multiply_next_run(block_format format, const weight_run *run, token_product *product) {
    const input_run *x = product->next++;
    multiply_run(format, run, x, product);
    if (has_rests(format) && __builtin_expect(x->rest != 0, 0))
        multiply_run(format, run, x + x->rest, product);
}

/* Each lane takes `depth` consecutive rows, because memory is fastest read as several long streams. */
INLINE void multiply_streams(block_format format, unpack_fn *unpack, const gk_cpu_input *input, const uint8_t *weights,
                             int depth, float *out) {
    row_cursor at = rows_at(weights, depth * row_size(format, input));
    const input_run *x = input->data, *end = x + input->cols / RUN;
    for (int row = 0, fetched = 0; row < depth; row++) {
        token_product product = {.next = x, .last = x};
        while (product.next < end) {
            if (format.bytes > CACHE_LINE / 2 || --fetched <= 0) {
                prefetch_rows(&at, STREAM_LEAD, format.bytes);
                fetched = CACHE_LINE / format.bytes;
            }
            unpack(&at, (run_target){format, .token = &product});
            advance(&at, format.bytes);
        }
        if (!format.int_scales)
            scale_last_run(format, &product);
        EACH(lane, LANES) {
            out[lane * depth + row] = product.total[lane];
        }
    }
}

INLINE void multiply_token(block_format format, unpack_fn *unpack, const gk_cpu_input *input, const uint8_t *weights,
                           int rows, float *out) {
    size_t stride = row_size(format, input);
    for (int row = 0, depth; row < rows; row += depth * LANES) {
        depth = (rows - row) / LANES;
        if (depth % 2 == 0 && depth * stride % 1024 == 0) /* Such streams share cache sets; two odd parts do not. */
            depth = depth / 2 | 1;
        multiply_streams(format, unpack, input, weights + row * stride, depth, out + row);
    }
}

/* ---- A batch */

/* In a panel a run is its codes, its scales and any minimums, each a pair of vectors. Multiples take the second group's
 * places. */
INLINE int packed_size(block_format format) {
    return 2 * (RUN_WORDS + format.groups * (format.has_min ? 2 : 1));
}

INLINE void pack_run(block_format format, const weight_run *run, vu **panel) {
    EACH(w, RUN_WORDS) {
        (*panel)[2 * w] = run->codes[w];
    }
    EACH(g, format.groups) {
        (*panel)[2 * (RUN_WORDS + g)] = format.int_scales && g ? run->multiples : (vu)run->scale[g];
        if (format.has_min)
            (*panel)[2 * (RUN_WORDS + format.groups + g)] =
                format.int_scales && g ? run->min_multiples : (vu)run->min[g];
    }
    *panel += packed_size(format);
}

/* Steps of reading ahead while a run of LANES rows is unpacked. A pass over both halves takes twice as many. */
INLINE int steps_in_a_run(block_format format) {
    return (int)gk_ceil_div(LANES * format.bytes, 2 * STREAMS * CACHE_LINE * format.runs);
}

INLINE void fill_panel(block_format format, unpack_fn *unpack, const uint8_t *first, size_t stride, int runs, vu *panel,
                       read_ahead *ahead) {
    for (int half = 0; half < 2; half++) {
        row_cursor at = rows_at(first + half * LANES * stride, stride);
        vu *next = panel + half;
        for (int block = 0; block < runs / format.runs; block++) {
            unpack(&at, (run_target){format, .panel = &next, .ahead = ahead});
            advance(&at, format.bytes);
        }
    }
}

/* Sums start at ROUNDER_BITS, so converting and scaling one is a single instruction. It is exact but for the one
 * rounding, as scales have few enough bits (19) that scale * ROUNDER is. */
INLINE vf scale_sum(vi sum, vf scale) {
    return HAS_FMA ? v_fma((vf)sum, scale, scale * -ROUNDER) : ((vf)sum - ROUNDER) * scale;
}

INLINE void multiply_packed_run(block_format format, int tokens, const vu *packed, const input_run *x, vf *totals) {
    EACH(g, format.groups) {
        const vu *scales = packed + 2 * (RUN_WORDS + g), *mins = scales + 2 * format.groups;
        vi sums[2 * INT_TILE];
        EACH(i, 2 * tokens) {
            sums[i] = (vi){0} + (format.has_min ? ROUNDER_BITS : x[i / 2].start[g]);
        }
        dot_group(format, (int_tile){tokens, 2}, packed, NULL, x, g, sums);
        EACH(i, 2 * tokens) {
            const input_run *token = &x[i / 2];
            totals[i] = v_fma(scale_sum(sums[i], (vf)scales[i % 2]), v_splat(token->scale), totals[i]);
            if (format.has_min)
                totals[i] = v_fma((vf)mins[i % 2], v_splat(token->sum[g]), totals[i]);
            COMPUTE_NOW(totals[i]);
        }
    }
}

INLINE void multiply_packed_int_scaled_run(block_format format, int tokens, const vu *packed, const input_run *x,
                                           vf *totals) {
    const vu *scales = packed + 2 * RUN_WORDS, *mins = format.has_min ? scales + 4 : scales;
    vi sums[2 * INT_TILE] = {0};
    EACH(g, 2) {
        dot_group(format, (int_tile){tokens, 2}, packed, scales + 2, x, g, sums);
    }
    EACH(i, 2 * tokens) {
        totals[i] = add_int_scaled_run(format, sums[i], mins[2 + i % 2], (vf)scales[i % 2], (vf)mins[i % 2], &x[i / 2],
                                       totals[i]);
        COMPUTE_NOW(totals[i]);
    }
}

/* Some tokens' pass over a panel. */
typedef struct panel_pass {
    const vu *panel;
    const input_run *x;
    int runs;
    bool resume;
    float *corner;
} panel_pass;

INLINE void pass_over_panel(block_format format, int tokens, panel_pass pass, read_ahead *ahead) {
    vf totals[2 * INT_TILE];
    load_totals(totals, tokens, pass.resume, pass.corner, GK_CPU_STRIP);
    for (int run = 0; run < pass.runs; run++, pass.x += INT_TILE) {
        if (ahead->step)
            fetch_steps(ahead, 2 * steps_in_a_run(format));
        if (format.int_scales)
            multiply_packed_int_scaled_run(format, tokens, pass.panel + run * packed_size(format), pass.x, totals);
        else
            multiply_packed_run(format, tokens, pass.panel + run * packed_size(format), pass.x, totals);
        EACH(t, has_rests(format) * tokens) {
            if (__builtin_expect(pass.x[t].rest != 0, 0)) {
                const vu *again = pass.panel + run * packed_size(format);
                OPAQUE(again); /* Loading the codes again is cheaper than keeping them. */
                multiply_packed_run(format, 1, again, pass.x + t + pass.x[t].rest, totals + 2 * t);
            }
        }
    }
    store_totals(totals, tokens, pass.corner, GK_CPU_STRIP);
}

/* Tokens that do not fill a tile go in pairs, and the last alone. */
INLINE int count_passes(int tokens) {
    return tokens / INT_TILE + (tokens % INT_TILE + 1) / 2;
}

INLINE void pass_over_rest(block_format format, int tokens, panel_pass pass, read_ahead *ahead) {
    NO_UNROLL for (; tokens >= 2; tokens -= 2, pass.x += 2, pass.corner += 2 * GK_CPU_STRIP) {
        pass_over_panel(format, 2, pass, ahead);
    }
    if (tokens)
        pass_over_panel(format, 1, pass, ahead);
}

/* A few tokens finish a panel's rows before the next. The inputs of many are too large to be read that often. */
INLINE void multiply_batch(block_format format, unpack_fn *unpack, const gk_cpu_input *input, const uint8_t *weights,
                           int rows, float *out) {
    vu panel[PANEL_RUNS * 2 * (RUN_WORDS + 4)];
    int64_t runs = input->cols / RUN, steps = STREAMS * steps_in_a_run(format) * (1 + count_passes(input->tokens));
    bool few = input->tokens <= FEW_TOKENS;
    size_t stride = row_size(format, input), span = (size_t)PANEL_RUNS / format.runs * format.bytes;
    size_t step = few ? (size_t)gk_ceil_div(LANES * format.bytes, format.runs * steps) : 0;
    for (int top = 0, together = few ? PANEL : rows; top < rows; top += together) {
        read_ahead ahead = {weights + (few ? top + PANEL : 0) * stride, step, PANEL / STREAMS * stride};
        for (int64_t first = 0; first < runs; first += PANEL_RUNS)
            for (int row = top; row < top + together; row += PANEL) {
                const uint8_t *start = weights + row * stride + first / PANEL_RUNS * span;
                int depth = (int)GK_MIN(PANEL_RUNS, runs - first);
                panel_pass pass = {panel, input_runs(input, INT_TILE, 0, first, depth), depth, first > 0, out + row};
                fill_panel(format, unpack, start, stride, depth, panel, &ahead);
                for (int tile = 0; tile < input->tokens / INT_TILE; tile++) {
                    if (!few)
                        prefetch_later_panel(start, stride, span, tile);
                    pass_over_panel(format, INT_TILE, pass, &ahead);
                    pass.x += depth * INT_TILE;
                    pass.corner += INT_TILE * GK_CPU_STRIP;
                }
                pass_over_rest(format, input->tokens % INT_TILE, pass, &ahead);
            }
    }
}

/* ---- For unpack.h */

INLINE void emit(run_target to, const weight_run *run) {
    if (to.token && to.format.int_scales)
        multiply_int_scaled_run(to.format, run, to.token);
    else if (to.token)
        multiply_next_run(to.format, run, to.token);
    else
        pack_run(to.format, run, to.panel);
    if (!to.token)
        fetch_steps(to.ahead, steps_in_a_run(to.format));
}

/* Defines the product NAME, from unpack_NAME and the fields of a block_format. */
#define DEFINE_PRODUCT(name, ...)                                                                                      \
    static const block_format format_##name = {sizeof(gk_block_##name), __VA_ARGS__};                                  \
    static size_t input_size_##name(int64_t cols) {                                                                    \
        return (size_t)cols / RUN * (1 + has_rests(format_##name)) * sizeof(input_run);                                \
    }                                                                                                                  \
    static void encode_##name(const gk_cpu_input *input, int token, const float *row) {                                \
        encode_runs(format_##name, input, token, row);                                                                 \
    }                                                                                                                  \
    static void multiply_##name(const gk_cpu_input *input, const uint8_t *weights, int rows, float *out) {             \
        if (input->tokens == 1)                                                                                        \
            multiply_token(format_##name, unpack_##name, input, weights, rows, out);                                   \
        else                                                                                                           \
            multiply_batch(format_##name, unpack_##name, input, weights, rows, out);                                   \
    }                                                                                                                  \
    static const gk_cpu_product product_##name = {input_size_##name, encode_##name, multiply_##name}

#endif
