/* Encoding a block: from the grids that its groups would like to those that it can store. */
#ifndef GK_QUANTIZE_BLOCK_H
#define GK_QUANTIZE_BLOCK_H

#include "quantize/fit.h"

/* A block before its bits are packed. Every number is one that the type can store. */
typedef struct {
    grid unit;
    grid multiples[GK_MAX_GROUPS];
    lanes levels[GK_MAX_BLOCK];
    lane_ints rows[GK_MAX_BLOCK / 8][2]; /* Each octet's one or two, in a type with a codebook. */
} block;

static inline grid times(grid unit, grid multiples) {
    return (grid){unit.scale * multiples.scale, unit.offset * multiples.offset};
}

static inline grid nearest_half_grid(grid g) {
    return (grid){nearest_half(g.scale), nearest_half(g.offset)};
}

static inline group group_at(const gk_scheme *scheme, group whole, int index) {
    return (group){whole.x + index * scheme->group_len, whole.cost + index * scheme->group_len};
}

/* The unit of which `extreme` is the given multiple, or the least there is: tiny weights are not lost while it serves.
 */
static inline lanes unit_for(lanes extreme, float multiple) {
    lanes unit = extreme / multiple;
    return nearest_half(pick(unit < 0, lesser(unit, splat(-0x1p-24f)), keep(unit > 0, greater(unit, splat(0x1p-24f)))));
}

/* Units that just reach the largest of the grids wanted. */
static grid choose_unit(const gk_scheme *scheme, const grid *wanted) {
    grid extreme = {0};
    for (int g = 0; g < scheme->groups; g++) {
        extreme.scale = pick(magnitude(wanted[g].scale) > magnitude(extreme.scale), wanted[g].scale, extreme.scale);
        extreme.offset = lesser(wanted[g].offset, extreme.offset);
    }
    return (grid){unit_for(extreme.scale, has_offset(scheme) ? scheme->high_multiples : scheme->low_multiples),
                  unit_for(extreme.offset, scheme->high_multiples)};
}

/* The n-th closest whole multiple to `exact`. */
static inline lanes nearby_multiples(const gk_scheme *scheme, lanes exact, int n) {
    exact = clamp(exact, scheme->low_multiples, scheme->high_multiples);
    lanes closest = nearest(exact), toward = pick(exact > closest, splat(1), splat(-1));
    int distance = n % 2 ? (n + 1) / 2 : -n / 2;
    return clamp(closest + toward * (float)distance, scheme->low_multiples, scheme->high_multiples);
}

/* How many scales to try for a group, and how many offsets for each of those. */
typedef struct {
    int scales, offsets;
} breadth;

/* Where one weight costs more than all the others, hitting it exactly is worth a grid far from the one wanted. */
static breadth breadth_for(const gk_scheme *scheme, group g) {
    float most = 0, total = 0;
    for (int i = 0; i < scheme->group_len; i++) {
        most = GK_MAX(most, g.cost[i][0]);
        total += g.cost[i][0];
    }
    if (most > 4 * (total - most))
        return has_offset(scheme) ? (breadth){15, 9} : (breadth){31, 1};
    return (breadth){3, has_offset(scheme) ? 2 : 1};
}

/* The n-th candidate for a group's multiples. The offset makes up for the scale's change at the middle of the grid. */
static inline grid candidate_multiples(const gk_scheme *scheme, grid unit, grid wanted, breadth tries, int n) {
    grid multiples = {nearby_multiples(scheme, ratio(wanted.scale, unit.scale), n / tries.offsets)};
    if (has_offset(scheme)) {
        lanes offset = wanted.offset + (wanted.scale - multiples.scale * unit.scale) * (scheme->high / 2);
        multiples.offset = nearby_multiples(scheme, ratio(offset, unit.offset), n % tries.offsets);
    }
    return multiples;
}

static grid choose_multiples(const gk_scheme *scheme, group g, grid unit, grid wanted) {
    breadth tries = breadth_for(scheme, g);
    grid best = {0};
    lanes least_loss = splat(__builtin_inff()), levels[GK_MAX_GROUP];
    for (int n = 0; n < tries.scales * tries.offsets; n++) {
        grid multiples = candidate_multiples(scheme, unit, wanted, tries, n);
        lanes loss = round_group(scheme, g, times(unit, multiples), levels);
        best = pick_grid(loss < least_loss, multiples, best);
        least_loss = lesser(loss, least_loss);
    }
    return best;
}

/* Rounds the block on `unit`, with the multiples that it has. */
static lanes round_block(const gk_scheme *scheme, group whole, grid unit, block *b) {
    lanes loss = {0};
    for (int g = 0; g < scheme->groups; g++)
        loss += round_group(scheme, group_at(scheme, whole, g), times(unit, b->multiples[g]),
                            b->levels + g * scheme->group_len);
    return loss;
}

/* The unit that fits the block's multiples and levels best, by least squares on what the present one leaves. */
static grid refit_unit(const gk_scheme *scheme, group whole, const block *b) {
    lanes ss = {0}, so = {0}, oo = {0}, s_error = {0}, o_error = {0};
    for (int g = 0, i = 0; g < scheme->groups; g++)
        for (int end = i + scheme->group_len; i < end; i++) {
            lanes s = b->multiples[g].scale * b->levels[i], o = b->multiples[g].offset;
            lanes error = whole.x[i] - (s * b->unit.scale + o * b->unit.offset);
            ss += whole.cost[i] * s * s;
            so += whole.cost[i] * s * o;
            oo += whole.cost[i] * o * o;
            s_error += whole.cost[i] * s * error;
            o_error += whole.cost[i] * o * error;
        }
    lanes slope = ratio(so, oo), independent = greater(ss - slope * so, ss * 0x1p-12f);
    lanes change = ratio(s_error - slope * o_error, independent);
    return nearest_half_grid((grid){b->unit.scale + change, b->unit.offset + ratio(o_error - change * so, oo)});
}

/* MXFP4's scale is a power of two. The first to try lays the largest weight between levels 8 and 16, of which 12 is the
 * last that there is. The second is twice that, and the third half. */
static inline grid candidate_power(const gk_scheme *scheme, const lanes *x, int n) {
    lanes peak = splat(0x1p-60f);
    for (int i = 0; i < scheme->group_len; i++)
        peak = greater(peak, magnitude(x[i]));
    return (grid){power_of_two_below(peak) * (n == 0 ? 0x1p-3f : n == 1 ? 0x1p-2f : 0x1p-4f)};
}

static grid choose_power(const gk_scheme *scheme, group g, int tries) {
    grid best = {0};
    lanes least_loss = splat(__builtin_inff()), levels[GK_MAX_GROUP];
    for (int n = 0; n < tries; n++) {
        grid unit = candidate_power(scheme, g.x, n);
        lanes loss = round_group(scheme, g, unit, levels);
        best = pick_grid(loss < least_loss, unit, best);
        least_loss = lesser(loss, least_loss);
    }
    return best;
}

static void encode_block(const gk_scheme *scheme, group whole, int tries, block *out) {
    if (scheme->groups == 1) {
        out->unit = scheme->levels == GK_LEVELS_FP4 ? choose_power(scheme, whole, tries)
                                                    : nearest_half_grid(fit_group(scheme, whole, tries));
        out->multiples[0] = (grid){splat(1), splat(1)};
        round_group(scheme, whole, out->unit, out->levels);
        return;
    }
    grid wanted[GK_MAX_GROUPS];
    for (int g = 0; g < scheme->groups; g++)
        wanted[g] = fit_group(scheme, group_at(scheme, whole, g), tries);
    out->unit = choose_unit(scheme, wanted);
    for (int g = 0; g < scheme->groups; g++)
        out->multiples[g] = choose_multiples(scheme, group_at(scheme, whole, g), out->unit, wanted[g]);
    lanes loss = round_block(scheme, whole, out->unit, out);
    grid refitted = refit_unit(scheme, whole, out);
    out->unit = pick_grid(round_block(scheme, whole, refitted, out) < loss, refitted, out->unit);
    round_block(scheme, whole, out->unit, out);
}

#endif
