/* Runs of 32 weights or activations as 8-bit integers with scales, and their dot products. Every lane is a matrix row,
 * so nothing is ever summed across lanes. The file's weights are used exactly; only activations are rounded. */
#ifndef GK_RUNTIME_CPU_KERNELS_RUNS_H
#define GK_RUNTIME_CPU_KERNELS_RUNS_H

#include "runtime/cpu/kernels/tiles.h"

enum {
    RUN = 32,
    RUN_WORDS = RUN / 4,
    PANEL_RUNS = 16, /* Of each row, in a panel. */
};

/* Which of a row's weights a run takes, and in what order. Activations are rearranged to match, once for all rows. */
typedef enum run_order {
    IN_ORDER,
    SPLIT_RUNS, /* See split_run_start. */
    /* A byte holds that many neighbours, so one bit field of four bytes has every fourth or eighth weight. */
    FOUR_IN_A_BYTE = 4,
    EIGHT_IN_A_BYTE = 8,
} run_order;

/* What the kernels must know of a type. A weight is scale * (code - offset), or scale * code + min. */
typedef struct block_format {
    int bytes, runs;
    int bits;   /* Codes are unsigned, and below 2^bits. */
    int groups; /* Scales in a run: 1 or 2. */
    run_order order;
    int offset;
    bool has_min;
    bool int_scales; /* The two groups' scales and minimums stay whole multiples of the block's. See INT_SCALES_PAY. */
    bool exact;      /* So nearly that outliers among the activations would cause most of the error. */
} block_format;

/* Where 16-bit sums must be widened by a multiplication anyway, that can apply a group's multiples for free. A run then
 * needs one conversion and one scale, not two. */
enum { INT_SCALES_PAY = HAS_SHORT_DOT };

/* Byte b of codes[w] belongs to weight 4w + b. */
typedef struct weight_run {
    vu codes[RUN_WORDS];
    vf scale[2], min[2];         /* With int_scales, only [0] is used: the block's own. */
    vu multiples, min_multiples; /* With int_scales: signed, with a 16-bit half for each group. */
} weight_run;

typedef struct input_run {
    int8_t codes[RUN];
    float scale;
    union {               /* By group. */
        int16_t whole[2]; /* With int_scales: the sum of the codes, times minus any offset. */
        float sum[2];     /* For weights with minimums. */
        int32_t start[2]; /* For the rest: ROUNDER_BITS, less what their offset adds to a dot product. */
        struct {          /* With rests, which have one group. */
            int32_t first_start;
            int32_t rest; /* How many runs further on lies what rounding left of this one, or 0. */
        };
    };
} input_run;

/* The exception to unsigned codes: where v_dot is signed, 8-bit codes are too, and have no offset. */
enum { WIDE_OFFSET = SIGNED_DOT ? 0 : 128 };

/* ---- Rounding activations */

/* With whole bytes for weights, v_add_pairs has room for two activations only if their sum would fit in a code too. */
INLINE bool limits_pairs(block_format format) {
    return !HAS_DOT && format.bits == 8;
}

/* Whether a run that rounds too coarsely is followed up by its rest. */
INLINE bool has_rests(block_format format) {
    return format.exact || limits_pairs(format);
}

/* Of the values, and with `paired` also of the sums of pairs. */
INLINE float largest_of(const float *src, int count, bool paired) {
    typedef uint64_t pairs __attribute__((vector_size(4 * LANES)));
    vf top = v_splat(0x1p-100f);
    for (int run = 0; run < count; run += RUN)
        EACH(i, RUN / LANES) {
            vf x = v_load(src + run + i * LANES);
            top = v_max(top, paired ? v_max(v_abs(x), v_abs(x + (vf)((pairs)x >> 32))) : v_abs(x));
        }
    return v_largest(top);
}

/* Rounding errors are as good as random, so the better of two scales has about 7% less squared error than either. A
 * pair of equal values needs an even code to share. */
INLINE float choose_top_code(block_format format, const float *src, float inverse) {
    const float other = limits_pairs(format) ? 126 : 125;
    vf gain = {0};
    EACH(i, RUN / LANES) {
        vf x = v_load(src + i * LANES) * inverse;
        vf fine = v_fma(v_fma(x, v_splat(127), v_splat(ROUNDER)) - ROUNDER, v_splat(-1.0f / 127), x);
        vf coarse = v_fma(v_fma(x, v_splat(other), v_splat(ROUNDER)) - ROUNDER, v_splat(-1.0f / other), x);
        gain = v_fma(fine - coarse, fine + coarse, gain);
    }
    return 127 - (127 - other) * (float)(v_sum(gain) > 0);
}

INLINE void encode_run(block_format format, const float *src, input_run *run) {
    vf sums[2] = {0};
    float largest = largest_of(src, RUN, limits_pairs(format)), inverse = 1 / largest,
          top_code = choose_top_code(format, src, inverse);
    float scale = largest / top_code;
    EACH(i, RUN / LANES) {
        vf rounded = v_fma(v_load(src + i * LANES), v_splat(top_code * inverse), v_splat(ROUNDER));
        v_store_bytes(run->codes + i * LANES, (vi)((vu)rounded - ROUNDER_BITS));
        sums[i * LANES * format.groups / RUN] += rounded - ROUNDER;
    }
    run->scale = scale;
    EACH(g, format.groups) {
        float sum = v_sum(sums[g]);
        if (format.int_scales)
            run->whole[g] = (int16_t)gk_f32_bits(ROUNDER + (float)(format.has_min ? 1 : -format.offset) * sum);
        else if (format.has_min)
            run->sum[g] = sum * scale;
        else
            run->start[g] = (int32_t)gk_f32_bits(ROUNDER - (float)format.offset * sum);
        run->scale += sum * 0; /* A NaN must not be rounded away. */
    }
}

INLINE input_run *input_runs(const gk_cpu_input *input, int tile, int token, int64_t first, int64_t depth) {
    return (input_run *)input->data + tiled_index(input, tile, token, first, depth);
}

/* A split run takes 16 weights from here, skips 16, and takes 16 more. Those are packed in the same 16 bytes of
 * a block, so unpacking them needs half the registers that 32 neighbours would. */
INLINE int64_t split_run_start(int64_t run) {
    return run / 4 * 4 * RUN + run % 2 * 2 * RUN + run / 2 % 2 * RUN / 2;
}

INLINE const float *values_of_run(block_format format, const float *row, int64_t run, float room[RUN]) {
    if (format.order == IN_ORDER)
        return row + run * RUN;
    if (format.order == SPLIT_RUNS) {
        EACH(i, RUN / LANES) {
            v_store(room + i * LANES, v_load(row + split_run_start(run) + i * LANES + i * LANES / 16 * 16));
        }
    } else {
        int n = (int)format.order;
        EACH(i, RUN) {
            room[i] = row[run * RUN + i / (4 * n) * 4 * n + i % 4 * n + i / 4 % n];
        }
    }
    return room;
}

/* A run's error grows with its largest value, so a few runs with outliers cause most of a row's. This is the
 * scale that about a tenth of a real model's runs exceed. */
INLINE float outlier_scale(block_format format, const float *row, int64_t runs) {
    float sum = 0;
    for (int64_t i = 0; i < runs; i++)
        sum += largest_of(row + i * RUN, RUN, limits_pairs(format));
    return 1.7f * sum / (float)runs / 126;
}

/* Pairs may not make a scale much coarser than that of plain 8-bit codes for the 256 values from `src` on. */
INLINE float coarsest_scale(block_format format, const float *src, int64_t runs_left) {
    return limits_pairs(format) ? 1.4f * largest_of(src, (int)GK_MIN(runs_left, 8) * RUN, false) / 126 : INFINITY;
}

INLINE void encode_rest(block_format format, const float *src, input_run *run, int32_t distance) {
    float rest[RUN];
    EACH(i, RUN / LANES) {
        vf codes = __builtin_convertvector(v_load_bytes(run->codes + i * LANES), vf);
        v_store(rest + i * LANES, v_fma(codes, v_splat(-run->scale), v_load(src + i * LANES)));
    }
    encode_run(format, rest, run + distance);
    run->rest = distance;
}

INLINE void encode_runs(block_format format, const gk_cpu_input *input, int token, const float *row) {
    int tile = input->tokens == 1 ? 1 : INT_TILE;
    int64_t runs = input->cols / RUN;
    float room[RUN], outlier = format.exact ? outlier_scale(format, row, runs) : INFINITY, coarsest = 0;
    for (int64_t first = 0; first < runs; first += PANEL_RUNS) {
        int64_t depth = GK_MIN(PANEL_RUNS, runs - first);
        input_run *dst = input_runs(input, tile, token, first, depth);
        for (int64_t i = 0; i < depth; i++, dst += tile) {
            const float *src = values_of_run(format, row, first + i, room);
            encode_run(format, src, dst);
            if (!has_rests(format))
                continue;
            dst->rest = 0;
            coarsest = i % 8 ? coarsest : coarsest_scale(format, src, depth - i);
            if (dst->scale > GK_MIN(outlier, coarsest))
                encode_rest(format, src, dst, (int32_t)(runs * gk_round_up(input->tokens, tile)));
        }
    }
}

/* ---- Dot products */

/* One group's multiples, in both halves. */
INLINE vu group_multiples(vu multiples, int group) {
    return v_shuffle_bytes(multiples, own_byte(2 * group) + 0x01000100);
}

/* Adds a run with int_scales to a token's total, given its groups' dot products times their multiples. */
INLINE vf add_int_scaled_run(block_format format, vi sum, vu multiples, vf scale, vf min, const input_run *x,
                             vf total) {
    vi shift = v_dot_shorts(format.has_min ? (vi){0} : sum, (vu){0} + (uint32_t)load_word((const int8_t *)x->whole, 0),
                            multiples);
    vf value = __builtin_convertvector(format.has_min ? sum : shift, vf) * scale;
    if (format.has_min)
        value = v_fma(__builtin_convertvector(shift, vf), min, value);
    return v_fma(value, v_splat(x->scale), total);
}

#if !HAS_DOT
INLINE vi add_pairs(block_format format, vi sum, vi pairs, const vu *multiples, int vector, int group) {
    sum = format.int_scales ? v_dot_shorts(sum, (vu)pairs, group_multiples(multiples[vector], group))
                            : (vi)((vu)sum + (vu)v_widen(pairs));
    COMPUTE_NOW(sum);
    return sum;
}
#endif

/* `tokens` tokens by `width` vectors of rows. Its cell i is for token i / width and vector i % width. */
typedef struct int_tile {
    int tokens, width;
} int_tile;

/* Adds one group's products to each cell's sum. Vector v has word w at codes[w * width + v], and any multiples[v]. */
INLINE void dot_group(block_format format, int_tile tile, const vu *codes, const vu *multiples, const input_run *x,
                      int group, vi *sums) {
    int words = RUN_WORDS / format.groups, cells = tile.tokens * tile.width;
#if HAS_DOT
    (void)multiples;
    if (cells == 1 && words == RUN_WORDS) { /* A lone sum would wait on itself, so it goes in two halves. */
        vi other = {0};
        EACH(w, RUN_WORDS / 2) {
            *sums = v_dot(*sums, codes[w], x->codes, w);
            other = v_dot(other, codes[w + RUN_WORDS / 2], x->codes, w + RUN_WORDS / 2);
        }
        *sums += other;
        return;
    }
    EACH(n, words) {
        int w = group * words + n;
        EACH(i, cells) {
            sums[i] = v_dot(sums[i], codes[w * tile.width + i % tile.width], x[i / tile.width].codes, w);
        }
    }
#else
    int chain = GK_MIN(words, GK_MAX(128 >> format.bits, 1)); /* Words whose sums fit in 16 bits. */
    EACH(part, words / chain) {
        vi pairs[2 * INT_TILE] = {0};
        EACH(n, chain) {
            int w = group * words + part * chain + n;
            EACH(i, cells) {
                pairs[i] = v_add_pairs(pairs[i], codes[w * tile.width + i % tile.width], x[i / tile.width].codes, w);
                if (chain == 1)
                    sums[i] = add_pairs(format, sums[i], pairs[i], multiples, i % tile.width, group);
                else
                    COMPUTE_NOW(pairs[i]);
            }
        }
        EACH(i, cells * (chain > 1)) {
            sums[i] = add_pairs(format, sums[i], pairs[i], multiples, i % tile.width, group);
        }
    }
#endif
}

#endif
