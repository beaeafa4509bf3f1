/* Encoding a block with the error feedback of quantize/band.h. Arrays here are in rounding order. */
#ifndef GK_QUANTIZE_COMPENSATE_H
#define GK_QUANTIZE_COMPENSATE_H

#include "quantize/band.h"
#include "quantize/block.h"

/* The group that is rounded next. */
typedef struct {
    group plain;
    lanes target[GK_MAX_GROUP]; /* The weights, plus what earlier groups' errors feed back to them. */
    const float *lower;         /* The part of L among its own weights, in rows `stride` apart. */
    int stride;
} fed_group;

/* One way to round a group. */
typedef struct {
    lanes levels[GK_MAX_GROUP], errors[GK_MAX_GROUP], loss;
} rounding;

/* Most of the time goes here. Eight sums at once keep the adders busy, and load each error once for them all. */
static void add_feedback(const float *lower, int stride, const lanes *errors, int count, const lanes *x, lanes *out) {
    lanes sums[8];
    memcpy(sums, x, sizeof sums);
    for (int k = 0; k < count; k++)
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            sums[i] += lower[i * stride + k] * errors[k];
    memcpy(out, sums, sizeof sums);
}

static inline lanes target_of(const fed_group *g, const lanes *errors, int i) {
    lanes target = g->target[i];
    for (int k = 0; k < i; k++)
        target += g->lower[i * g->stride + k] * errors[k];
    return clamp(target, -LARGEST_WEIGHT, LARGEST_WEIGHT);
}

static void round_with_feedback(const gk_scheme *scheme, const fed_group *g, grid on, rounding *out) {
    lanes inverse = ratio(splat(1), on.scale), loss = {0};
    for (int i = 0; i < scheme->group_len; i++) {
        lanes target = target_of(g, out->errors, i);
        out->levels[i] = nearest_level(scheme, (target - on.offset) * inverse);
        lanes value = out->levels[i] * on.scale + on.offset;
        out->errors[i] = g->plain.x[i] - value;
        loss += g->plain.cost[i] * (target - value) * (target - value);
    }
    out->loss = loss;
}

/* The grid for the values that the group would take if it were not rounded at all. */
static grid fit_with_feedback(const gk_scheme *scheme, const fed_group *g) {
    lanes ideal[GK_MAX_GROUP], errors[GK_MAX_GROUP];
    for (int i = 0; i < scheme->group_len; i++) {
        ideal[i] = target_of(g, errors, i);
        errors[i] = g->plain.x[i] - ideal[i];
    }
    return fit_group(scheme, (group){ideal, g->plain.cost}, scheme->weighted_tries);
}

/* The n-th grid near `wanted`, for a block of one group: stretched by up to 0.7 of a level at its ends, and shifted by
 * up to 0.3 of one. */
static inline grid candidate_unit(const gk_scheme *scheme, grid wanted, int n) {
    float span = scheme->levels == GK_LEVELS_IQ4 ? 15 : scheme->high - scheme->low;
    float stretch = scatter(n, PLASTIC_X, 0.7f, 0.7f) * 2 / span, shift = scatter(n, PLASTIC_Y, 0.3f, 0.3f);
    grid unit = {wanted.scale * (1 + stretch)};
    if (has_offset(scheme))
        unit.offset = wanted.offset + wanted.scale * (shift - stretch * span / 2);
    return nearest_half_grid(unit);
}

/* Rounds the group on several grids, and keeps the one that really costs least: feedback moves the weights, so no
 * fit made beforehand can tell. Returns its unit, or its multiples of `unit` in a block of several groups. */
static grid choose_with_feedback(const gk_scheme *scheme, const fed_group *g, grid unit, rounding *out) {
    const bool grouped = scheme->groups > 1, powers = scheme->levels == GK_LEVELS_FP4;
    grid wanted = powers ? (grid){0} : fit_with_feedback(scheme, g), best = {0};
    lanes least_loss = splat(__builtin_inff());
    breadth tries = grouped ? breadth_for(scheme, g->plain) : (breadth){powers ? scheme->weighted_tries : 6, 1};
    for (int n = 0; n < tries.scales * tries.offsets; n++) {
        grid choice = grouped  ? candidate_multiples(scheme, unit, wanted, tries, n)
                      : powers ? candidate_power(scheme, g->target, n)
                               : candidate_unit(scheme, wanted, n);
        round_with_feedback(scheme, g, times(unit, choice), out);
        best = pick_grid(out->loss < least_loss, choice, best);
        least_loss = lesser(out->loss, least_loss);
    }
    round_with_feedback(scheme, g, times(unit, best), out);
    return best;
}

/* Encodes the block that starts at `place` in the order of rounding, given its weights in column order, and appends to
 * `errors`. */
static void compensate_block(const gk_scheme *scheme, const gk_band *band, int place, const lanes *columns,
                             lanes *errors, block *out) {
    const int len = scheme->groups * scheme->group_len, *order = band->order + place;
    lanes x[GK_MAX_BLOCK], cost[GK_MAX_BLOCK];
    for (int i = 0; i < len; i++) {
        x[i] = columns[order[i] % len];
        cost[i] = splat(band->cost[place + i]);
    }
    grid unit = {splat(1), splat(1)};
    if (scheme->groups > 1) {
        encode_block(scheme, (group){x, cost}, scheme->weighted_tries, out);
        unit = out->unit;
    }
    for (int at = 0; at < len; at += scheme->group_len, place += scheme->group_len) {
        const float *lower = band->lower + place * band->stride;
        fed_group g = {.plain = {x + at, cost + at}, .lower = lower + place, .stride = band->stride};
        for (int i = 0; i < scheme->group_len; i += 8)
            add_feedback(lower + i * band->stride, band->stride, errors, place, x + at + i, g.target + i);
        rounding best;
        grid choice = choose_with_feedback(scheme, &g, unit, &best);
        out->unit = scheme->groups > 1 ? unit : choice;
        out->multiples[order[at] % len / scheme->group_len] = scheme->groups > 1 ? choice : unit;
        for (int i = 0; i < scheme->group_len; i++) {
            out->levels[order[at + i] % len] = best.levels[i];
            errors[place + i] = best.errors[i];
        }
    }
}

#endif
