/* Finding the grid that suits one group of weights. The error is a jagged function of the grid, so the search samples
 * it evenly. Each sample only decides the levels: the grid that fits those best, and its error, follow by least
 * squares. */
#ifndef GK_QUANTIZE_FIT_H
#define GK_QUANTIZE_FIT_H

#include "base/error.h"
#include "format/blocks.h"
#include "quantize/lanes.h"
#include "quantize/scheme.h"

/* No type reaches this far, and its square is still far from overflowing. */
#define LARGEST_WEIGHT 0x1p30f

typedef struct {
    lanes scale, offset;
} grid;

typedef struct {
    const lanes *x;    /* The weights. */
    const lanes *cost; /* Of each one's squared error. */
} group;

static const float uneven_levels[16] = {GK_IQ4_LEVELS};

static inline bool has_offset(const gk_scheme *scheme) {
    return scheme->low == 0;
}

static inline lanes nearest_uneven_level(lanes position) {
    lanes below = splat(uneven_levels[0]), above = {0}; /* Two sums, for two chains of additions. */
#pragma GCC unroll 15
    for (int i = 1; i < 16; i++) {
        float from = uneven_levels[i - 1], to = uneven_levels[i];
        *(i < 8 ? &below : &above) += keep(position > (from + to) / 2, splat(to - from));
    }
    return below + above;
}

/* These levels are one apart up to 4, and from there on have two significant bits. */
static inline lanes nearest_fp4_level(lanes position) {
    position = clamp(position, -12, 12);
    lanes rounder = greater(power_of_two_below(position), splat(2)) * 0x1.8p22f;
    return position + rounder - rounder;
}

static inline lanes nearest_level(const gk_scheme *scheme, lanes position) {
    if (scheme->levels == GK_LEVELS_WHOLE)
        return nearest(clamp(position, scheme->low, scheme->high));
    return scheme->levels == GK_LEVELS_IQ4 ? nearest_uneven_level(position) : nearest_fp4_level(position);
}

static inline grid pick_grid(lane_ints mask, grid a, grid b) {
    return (grid){pick(mask, a.scale, b.scale), pick(mask, a.offset, b.offset)};
}

/* Irrational fractions of 2^16, whose multiples cover a line, or together a square, evenly however soon they stop. */
enum { GOLDEN = 40503, PLASTIC_X = 49472, PLASTIC_Y = 37345 };

/* The n-th sample of [-below, above]. The first is 0. */
static inline float scatter(int n, int stride, float below, float above) {
    return n == 0 ? 0 : (float)(n * stride & 0xffff) * 0x1p-16f * (below + above) - below;
}

static inline float overshoot(const gk_scheme *scheme, int n, int stride) {
    return scatter(n, stride, scheme->inside, scheme->outside);
}

/* The best grid so far, and how much of the weights' energy it accounts for. */
typedef struct {
    grid grid;
    lanes explained;
} fit;

static inline void try_scale(const gk_scheme *scheme, group g, lanes inverse, fit *best) {
    lanes level_x = {0}, level_level = {0};
    for (int i = 0; i < scheme->group_len; i++) {
        lanes level = nearest_level(scheme, g.x[i] * inverse), weighted = g.cost[i] * level;
        level_x += weighted * g.x[i];
        level_level += weighted * level;
    }
    lanes scale = ratio(level_x, level_level), explained = scale * level_x;
    best->grid.scale = pick(explained > best->explained, scale, best->grid.scale);
    best->explained = greater(explained, best->explained);
}

/* The levels reach further below zero than above, so the largest weight usually belongs at the low end, whatever its
 * sign. One try in four puts it at the other. */
static grid fit_scale(const gk_scheme *scheme, group g, lanes least, lanes most, int tries) {
    lanes per_peak = ratio(splat(1), pick(most > -least, most, least));
    fit best = {0};
    for (int n = 0; n < tries; n++) {
        float past = overshoot(scheme, n, GOLDEN);
        try_scale(scheme, g, per_peak * (n % 4 == 3 ? scheme->high + past : scheme->low - past), &best);
    }
    if (tries > 4)
        try_scale(scheme, g, ratio(splat(1), best.grid.scale), &best);
    return best.grid;
}

/* A group less its mean. Sums about the mean do not cancel, which single precision could not afford. */
typedef struct {
    lanes x[GK_MAX_GROUP], mean, per_cost;
    const lanes *cost;
} centered_group;

static inline void try_grid(const gk_scheme *scheme, const centered_group *g, grid trial, fit *best) {
    lanes inverse = ratio(splat(1), trial.scale), center = (g->mean - trial.offset) * inverse;
    lanes middle = nearest(clamp(center, 0, scheme->high)), unround = middle + ROUNDER;
    lanes level_sum = {0}, level_x = {0}, level_level = {0};
    for (int i = 0; i < scheme->group_len; i++) {
        lanes level = clamp(g->x[i] * inverse + center, 0, scheme->high) + ROUNDER - unround;
        lanes weighted = g->cost[i] * level;
        level_sum += weighted;
        level_x += weighted * g->x[i];
        level_level += weighted * level;
    }
    lanes mean_level = level_sum * g->per_cost, spread = level_level - level_sum * mean_level;
    lanes scale = keep(spread > level_level * 0x1p-12f, ratio(level_x, spread)), explained = scale * level_x;
    grid found = {scale, g->mean - scale * (mean_level + middle)};
    lane_ints better = explained > best->explained;
    if (scheme->groups > 1) /* A group's offset is never positive. */
        better &= found.offset <= 0;
    best->grid = pick_grid(better, found, best->grid);
    best->explained = pick(better, explained, best->explained);
}

static grid fit_scale_and_offset(const gk_scheme *scheme, group g, lanes least, lanes most, int tries) {
    centered_group centered;
    lanes cost = {0}, sum = {0};
    for (int i = 0; i < scheme->group_len; i++) {
        cost += g.cost[i];
        sum += g.cost[i] * g.x[i];
    }
    centered.cost = g.cost;
    centered.per_cost = ratio(splat(1), cost);
    centered.mean = sum * centered.per_cost;
    for (int i = 0; i < scheme->group_len; i++)
        centered.x[i] = g.x[i] - centered.mean;

    if (scheme->groups > 1)
        least = lesser(least, splat(0));
    fit best = {.grid = {(most - least) / scheme->high, least}};
    for (int n = 0; n < tries; n++) {
        float below = overshoot(scheme, n, PLASTIC_X), above = overshoot(scheme, n, PLASTIC_Y);
        lanes scale = (most - least) * (1 / (scheme->high + below + above));
        try_grid(scheme, &centered, (grid){scale, least + scale * below}, &best);
    }
    if (tries > 4)
        try_grid(scheme, &centered, best.grid, &best);
    return best.grid;
}

static grid fit_group(const gk_scheme *scheme, group g, int tries) {
    lanes least = g.x[0], most = g.x[0];
    for (int i = 1; i < scheme->group_len; i++) {
        least = lesser(least, g.x[i]);
        most = greater(most, g.x[i]);
    }
    return (has_offset(scheme) ? fit_scale_and_offset : fit_scale)(scheme, g, least, most, tries);
}

/* Puts each weight on its nearest level, and returns what the errors cost. */
static inline lanes round_group(const gk_scheme *scheme, group g, grid on, lanes *restrict levels) {
    lanes inverse = ratio(splat(1), on.scale), loss = {0};
    for (int i = 0; i < scheme->group_len; i++) {
        lanes x = g.x[i] - on.offset;
        levels[i] = nearest_level(scheme, x * inverse);
        lanes error = x - levels[i] * on.scale;
        loss += g.cost[i] * error * error;
    }
    return loss;
}

#endif
