/* Rounding eight weights to a codebook. Every row is considered, at less than one comparison for each. */
#ifndef GK_QUANTIZE_OCTET_H
#define GK_QUANTIZE_OCTET_H

#include "quantize/fit.h"
#include "quantize/halves.h"

/* A distance carries the number of its half in its lowest bits, so that the least of many says whose it is. */
enum { TAG_MASK = 127 };

static inline lanes tagged(lanes distance, lane_ints tag) {
    return (lanes)(((lane_ints)distance & ~TAG_MASK) | tag);
}

/* How much worse each level is than the best one. What no row can avoid would only take up precision. */
static inline void measure_levels(const gk_halves *book, int levels, lanes target, lanes cost, lanes *out) {
    lanes least = splat(__builtin_inff());
#pragma GCC unroll 8
    for (int i = 0; i < levels; i++) {
        lanes error = target - book->level[i];
        out[i] = error * error;
        least = lesser(least, out[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < levels; i++)
        out[i] = (out[i] - least + 0x1p-20f) * cost; /* Never zero, which a tag would make subnormal. */
}

static inline void add_all_pairs(const lanes *low, const lanes *high, int count, lanes *restrict out) {
    for (int h = 0; h < count; h++)
#pragma GCC unroll 9
        for (int l = 0; l < count; l++)
            out[h * count + l] = low[l] + high[h];
}

static inline void measure_halves(const gk_halves *book, const lanes *target, const lanes *cost, lanes *out) {
    lanes single[4][8], pairs[2][9];
    if (book->width == 4) {
        for (int i = 0; i < 2; i++)
            measure_levels(book, 8, target[i], cost[i], single[i]);
        add_all_pairs(single[0], single[1], 8, out);
        return;
    }
    for (int i = 0; i < 4; i++)
        measure_levels(book, 3, target[i], cost[i], single[i]);
    add_all_pairs(single[0], single[1], 3, pairs[0]);
    add_all_pairs(single[2], single[3], 3, pairs[1]);
    add_all_pairs(pairs[0], pairs[1], 9, out);
}

/* The row whose squared differences from `target` cost least, and its values. */
static lane_ints nearest_row(const gk_halves *book, const lanes *target, const lanes *cost, lanes *values) {
    lanes fronts[GK_MAX_HALVES], backs[GK_MAX_HALVES], best_front[GK_MAX_HALVES + 1];
    measure_halves(book, target, cost, fronts);
    measure_halves(book, target + book->width / 2, cost + book->width / 2, backs);
    lane_ints tag = {0};
#pragma GCC unroll 4
    for (int i = 0, count = book->width == 4 ? 64 : 81; i < count; i++, tag += 1)
        fronts[i] = tagged(fronts[i], tag);

    lanes best = best_front[0] = splat(__builtin_inff());
    const uint8_t *list = book->fronts;
    tag = (lane_ints){0};
    for (int i = 0; i < book->family_count; i++, tag += 1) {
        gk_family family = book->families[i];
        lanes least = best_front[family.includes];
        for (const uint8_t *end = list + 2 * family.pairs; list < end; list += 2)
            least = lesser(least, lesser(fronts[list[0]], fronts[list[1]]));
        best_front[i + 1] = least;
        best = lesser(best, tagged(least + backs[family.back], tag));
    }

    lane_ints rows;
    const float *found[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        int i = ((lane_ints)best)[lane] & TAG_MASK, front = (int)gk_f32_bits(best_front[i + 1][lane]) & TAG_MASK;
        rows[lane] = book->row[book->families[i].back][front];
        found[lane] = book->values[rows[lane]];
    }
    load_columns(found, 0, book->width, values);
    return rows;
}

typedef struct {
    lanes levels[8];   /* With their signs or their shift. */
    lane_ints rows[2]; /* The second only where rows have four values. */
} octet;

static inline lanes flip(lane_ints mask, lanes a) {
    return (lanes)((lane_ints)a ^ (mask & INT32_MIN));
}

/* Where an odd number of weights is negative, the one that loses least by it takes the wrong sign, and so the lowest
 * level. */
static inline void make_signs_even(float lowest, const lanes *target, const lanes *cost, lane_ints *negative) {
    lanes least = splat(__builtin_inff());
    lane_ints odd = {0}, tag = {0};
    for (int i = 0; i < 8; i++, tag += 1) {
        lanes size = magnitude(target[i]), loss = size * greater(splat(4 * lowest), size + 2 * lowest);
        least = lesser(least, tagged((loss + 0x1p-20f) * cost[i], tag));
        odd ^= negative[i];
    }
    for (int i = 0; i < 8; i++)
        negative[i] ^= odd & (((lane_ints)least & TAG_MASK) == i);
}

/* `target` is in units of the scale. */
static void round_signed(const gk_halves *book, bool even, const lanes *target, const lanes *cost, octet *out) {
    lane_ints negative[8];
    lanes sizes[8];
    for (int i = 0; i < 8; i++)
        negative[i] = target[i] < 0;
    if (even)
        make_signs_even(book->level[0], target, cost, negative);
    for (int i = 0; i < 8; i++)
        sizes[i] = flip(negative[i], target[i]);
    out->rows[1] = (lane_ints){0};
    for (int i = 0; i < 8; i += book->width)
        out->rows[i / 4] = nearest_row(book, sizes + i, cost + i, out->levels + i);
    for (int i = 0; i < 8; i++)
        out->levels[i] = flip(negative[i], out->levels[i]);
}

static void round_shifted(const gk_halves *book, float shift, const lanes *target, const lanes *cost, octet *out) {
    lanes moved[8];
    for (int i = 0; i < 8; i++)
        moved[i] = target[i] - shift;
    out->rows[0] = nearest_row(book, moved, cost, out->levels);
    out->rows[1] = (lane_ints){0};
    for (int i = 0; i < 8; i++)
        out->levels[i] += shift;
}

static inline void pick_octet(lane_ints mask, const octet *from, octet *to) {
    for (int i = 0; i < 8; i++)
        to->levels[i] = pick(mask, from->levels[i], to->levels[i]);
    for (int i = 0; i < 2; i++)
        to->rows[i] = (mask & from->rows[i]) | (~mask & to->rows[i]);
}

#endif
