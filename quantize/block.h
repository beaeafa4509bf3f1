/* Encoding a block: from the grids that its groups would like to those that it can store. */
#ifndef GK_QUANTIZE_BLOCK_H
#define GK_QUANTIZE_BLOCK_H

#include "quantize/fit.h"

/* A block before its bits are packed. Every number is one that the type can store. */
typedef struct {
    grid unit;
    grid steps[GK_MAX_GROUPS];
    lanes levels[GK_MAX_BLOCK];
} block;

static inline grid times(grid unit, grid steps) {
    return (grid){unit.scale * steps.scale, unit.offset * steps.offset};
}

static inline grid nearest_half_grid(grid g) {
    return (grid){nearest_half(g.scale), nearest_half(g.offset)};
}

static inline group group_at(const gk_scheme *scheme, group whole, int index) {
    return (group){whole.x + index * scheme->group_len, whole.cost + index * scheme->group_len};
}

/* The unit of which `extreme` is `steps` steps, or the least there is: tiny weights are not lost while it serves. */
static inline lanes unit_for(lanes extreme, float steps) {
    lanes unit = extreme / steps;
    return nearest_half(pick(unit < 0, lesser(unit, splat(-0x1p-24f)), keep(unit > 0, greater(unit, splat(0x1p-24f)))));
}

/* Units that just reach the largest of the grids wanted. */
static grid choose_unit(const gk_scheme *scheme, const grid *wanted) {
    grid extreme = {0};
    for (int g = 0; g < scheme->groups; g++) {
        extreme.scale = pick(magnitude(wanted[g].scale) > magnitude(extreme.scale), wanted[g].scale, extreme.scale);
        extreme.offset = lesser(wanted[g].offset, extreme.offset);
    }
    return (grid){unit_for(extreme.scale, has_offset(scheme) ? scheme->high_steps : scheme->low_steps),
                  unit_for(extreme.offset, scheme->high_steps)};
}

/* The n-th closest whole number of steps to `exact`. */
static inline lanes nearby_steps(const gk_scheme *scheme, lanes exact, int n) {
    exact = clamp(exact, scheme->low_steps, scheme->high_steps);
    lanes closest = nearest(exact), toward = pick(exact > closest, splat(1), splat(-1));
    int distance = n % 2 ? (n + 1) / 2 : -n / 2;
    return clamp(closest + toward * (float)distance, scheme->low_steps, scheme->high_steps);
}

/* The n-th candidate for a group's steps. The offset makes up for the scale's change at the middle of the grid. */
static inline grid candidate_steps(const gk_scheme *scheme, grid unit, grid wanted, int n) {
    int offsets = has_offset(scheme) ? 2 : 1;
    grid steps = {nearby_steps(scheme, ratio(wanted.scale, unit.scale), n / offsets)};
    if (has_offset(scheme)) {
        lanes offset = wanted.offset + (wanted.scale - steps.scale * unit.scale) * (scheme->high / 2);
        steps.offset = nearby_steps(scheme, ratio(offset, unit.offset), n % offsets);
    }
    return steps;
}

static grid choose_steps(const gk_scheme *scheme, group g, grid unit, grid wanted) {
    grid best = {0};
    lanes least_loss = splat(__builtin_inff()), levels[GK_MAX_GROUP];
    for (int n = 0; n < (has_offset(scheme) ? 6 : 3); n++) {
        grid steps = candidate_steps(scheme, unit, wanted, n);
        lanes loss = round_group(scheme, g, times(unit, steps), levels);
        best = pick_grid(loss < least_loss, steps, best);
        least_loss = lesser(loss, least_loss);
    }
    return best;
}

static void encode_block(const gk_scheme *scheme, group whole, int tries, block *out) {
    grid wanted[GK_MAX_GROUPS];
    for (int g = 0; g < scheme->groups; g++)
        wanted[g] = fit_group(scheme, group_at(scheme, whole, g), tries);
    bool stepped = scheme->groups > 1;
    out->unit = stepped ? choose_unit(scheme, wanted) : nearest_half_grid(wanted[0]);
    for (int g = 0; g < scheme->groups; g++) {
        group part = group_at(scheme, whole, g);
        out->steps[g] = stepped ? choose_steps(scheme, part, out->unit, wanted[g]) : (grid){splat(1), splat(1)};
        round_group(scheme, part, times(out->unit, out->steps[g]), out->levels + g * scheme->group_len);
    }
}

#endif
