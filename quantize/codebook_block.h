/* Encoding a block of a codebook type, with or without the error feedback of quantize/band.h. Each group is rounded in
 * full at several of the scales that the block can store, and keeps the one that really costs least. */
#ifndef GK_QUANTIZE_CODEBOOK_BLOCK_H
#define GK_QUANTIZE_CODEBOOK_BLOCK_H

#include "quantize/compensate.h"
#include "quantize/octet.h"

/* The group that is rounded next. Without feedback its `lower` is NULL, and its targets are its weights. */
typedef struct {
    const gk_scheme *scheme;
    const gk_halves *book;
    fed_group fed;
    lanes alone[GK_MAX_GROUP]; /* What an error costs if the rest of its octet has none. */
} coded_group;

/* One way to round a group. */
typedef struct {
    octet octets[GK_MAX_GROUP / 8];
    lanes step, loss;
} coding;

/* A group's scale is an odd multiple of the unit, and its step says which. */
static inline lanes multiples_at(const gk_scheme *scheme, lanes step) {
    return (2 * step + 1) * scheme->codebook.fraction;
}

/* The best scale follows a size between the weights' mean and their peak. A weight that stands out alone belongs on a
 * higher level, if there is one. Few rows suit weights that are all of one size, so those get the scale for one that
 * does. */
static lanes guess_scale(const gk_scheme *scheme, const gk_halves *book, group g) {
    lanes peak = {0}, sizes = {0}, squares = {0}, cubes = {0};
    for (int i = 0; i < scheme->group_len; i++)
        peak = greater(peak, magnitude(g.x[i]));
    lanes per_peak = ratio(splat(1), peak);
    for (int i = 0; i < scheme->group_len; i++) {
        lanes size = magnitude(g.x[i]) * per_peak, square = g.cost[i] * size * size;
        sizes += size;
        squares += square;
        cubes += square * size;
    }
    lanes large = ratio(cubes, squares), mean = sizes / (float)scheme->group_len; /* As shares of the peak. */
    lanes spike = {0};
    if (scheme->codebook.typical < book->level[book->levels - 1])
        spike = greater(large - 0.7f, splat(0)) * greater(2 - 4 * mean, splat(0));
    return peak * large / pick(mean > 0.9f, splat(book->flat), scheme->codebook.typical * (1 + spike));
}

/* The values at which the octet that starts at `at` would cost nothing, given the errors before it. */
static void aim_octet(const fed_group *g, const lanes *errors, int at, lanes *aim) {
    const float *lower = g->lower + at * g->stride;
    lanes unrounded[8];
    add_feedback(lower, g->stride, errors, at, g->target + at, aim);
    for (int i = 0; i < 8; i++) {
        for (int k = 0; k < i; k++)
            aim[i] += lower[i * g->stride + at + k] * unrounded[k];
        aim[i] = clamp(aim[i], -LARGEST_WEIGHT, LARGEST_WEIGHT);
        unrounded[i] = g->plain.x[at + i] - aim[i];
    }
}

static lanes octet_loss(const fed_group *g, int at, const lanes *aim, lanes scale, const octet *o) {
    lanes misses[8], loss = {0};
    for (int i = 0; i < 8; i++) {
        lanes miss = misses[i] = aim[i] - o->levels[i] * scale;
        for (int k = 0; g->lower && k < i; k++)
            miss += g->lower[(at + i) * g->stride + at + k] * misses[k];
        loss += g->plain.cost[at + i] * miss * miss;
    }
    return loss;
}

/* Returns the loss. `shift` is for a type whose groups have one. */
static lanes round_octet(const coded_group *g, int at, const lanes *aim, lanes scale, float shift, octet *out) {
    const gk_signs signs = g->scheme->codebook.signs;
    lanes inverse = ratio(splat(1), scale), target[8];
    for (int i = 0; i < 8; i++)
        target[i] = clamp(aim[i] * inverse, -0x1p10f, 0x1p10f);
    if (signs == GK_SIGNS_ALL || signs == GK_SIGNS_EVEN)
        round_signed(g->book, signs == GK_SIGNS_EVEN, target, g->alone + at, out);
    else
        round_shifted(g->book, shift, target, g->alone + at, out);
    lanes loss = octet_loss(&g->fed, at, aim, scale, out);
    if (signs != GK_SHIFT_OCTETS)
        return loss;
    octet other;
    round_shifted(g->book, -shift, target, g->alone + at, &other);
    lanes other_loss = octet_loss(&g->fed, at, aim, scale, &other);
    pick_octet(other_loss < loss, &other, out);
    return lesser(other_loss, loss);
}

static void try_coding(const coded_group *g, lanes unit, lanes step, float shift, coding *best) {
    const int len = g->scheme->group_len;
    lanes scale = unit * multiples_at(g->scheme, step), errors[GK_MAX_GROUP], aim[8], loss = {0};
    octet octets[GK_MAX_GROUP / 8];
    for (int at = 0; at < len; at += 8) {
        if (g->fed.lower)
            aim_octet(&g->fed, errors, at, aim);
        loss += round_octet(g, at, g->fed.lower ? aim : g->fed.target + at, scale, shift, &octets[at / 8]);
        for (int i = 0; i < 8; i++)
            errors[at + i] = g->fed.plain.x[at + i] - octets[at / 8].levels[i] * scale;
    }
    loss = lesser(loss, splat(0x1p127f)); /* So that the first try always counts. */
    lane_ints better = loss < best->loss;
    for (int i = 0; i < len / 8; i++)
        pick_octet(better, &octets[i], &best->octets[i]);
    best->step = pick(better, step, best->step);
    best->loss = lesser(loss, best->loss);
}

static void try_step(const coded_group *g, lanes unit, lanes step, coding *best) {
    try_coding(g, unit, step, 0.125f, best);
    if (g->scheme->codebook.signs == GK_SHIFT_GROUPS)
        try_coding(g, unit, step, -0.125f, best);
}

/* The steps tried are a range, which grows from the guess at the end that is nearer to the best so far. */
static void code_group(const coded_group *g, lanes unit, int tries, coding *best) {
    const gk_scheme *scheme = g->scheme;
    const float last = scheme->high_multiples;
    lanes wanted = guess_scale(scheme, g->book, (group){g->fed.target, g->alone});
    lanes exact = clamp(ratio(wanted, unit * scheme->codebook.fraction) * 0.5f - 0.5f, 0, last);
    lanes low = nearest(exact), high = low;
    *best = (coding){.loss = splat(__builtin_inff())};
    try_step(g, unit, low, best);
    for (int n = 1; n < tries; n++) {
        lanes middle = (best->step + exact) / 2;
        lane_ints up = ((high - middle < middle - low) | (low == 0)) & (high < last);
        high += keep(up, splat(1));
        low -= keep(~up, splat(1));
        try_step(g, unit, pick(up, high, low), best);
    }
}

/* Where one weight costs more than all the others, hitting it is worth any scale. */
static int tries_for(const coded_group *g, int usual) {
    float most = 0, total = 0;
    for (int i = 0; i < g->scheme->group_len; i++) {
        most = GK_MAX(most, g->alone[i][0]);
        total += g->alone[i][0];
    }
    int all = (int)g->scheme->high_multiples + 1;
    return most > 2 * (total - most) ? all : usual;
}

/* It leaves the largest group room to take more than its guess. */
static lanes guess_unit(const gk_scheme *scheme, const gk_halves *book, group whole) {
    lanes largest = {0};
    for (int g = 0; g < scheme->groups; g++)
        largest = greater(largest, guess_scale(scheme, book, group_at(scheme, whole, g)));
    return unit_for(largest * 1.15f, (2 * scheme->high_multiples + 1) * scheme->codebook.fraction);
}

/* `order` has the column of each of the group's weights, or is NULL if they start at `first`. */
static void store_coding(const gk_scheme *scheme, const coding *from, const int *order, int first, block *out) {
    for (int at = 0; at < scheme->group_len; at += 8) {
        int column = order ? order[at] % GK_MAX_BLOCK : first + at;
        memcpy(out->levels + column, from->octets[at / 8].levels, sizeof from->octets->levels);
        memcpy(out->rows[column / 8], from->octets[at / 8].rows, sizeof from->octets->rows);
        out->multiples[column / scheme->group_len] = (grid){multiples_at(scheme, from->step)};
    }
}

static void code_block(const gk_scheme *scheme, group whole, int tries, block *out) {
    coded_group g = {.scheme = scheme, .book = gk_halves_of(scheme->codebook.book)};
    const size_t size = (size_t)scheme->group_len * sizeof(lanes);
    out->unit = (grid){guess_unit(scheme, g.book, whole)};
    for (int i = 0; i < scheme->groups; i++) {
        g.fed.plain = group_at(scheme, whole, i);
        memcpy(g.fed.target, g.fed.plain.x, size);
        memcpy(g.alone, g.fed.plain.cost, size);
        coding best;
        code_group(&g, out->unit.scale, tries_for(&g, tries), &best);
        store_coding(scheme, &best, NULL, i * scheme->group_len, out);
    }
    out->unit = refit_unit(scheme, whole, out);
}

static void find_costs_alone(const gk_band *band, int place, int count, lanes *out) {
    for (int k = place; k < place + count; k++) {
        float cost = band->cost[k];
        for (int i = k + 1; i % 8; i++)
            cost += band->cost[i] * band->lower[i * band->stride + k] * band->lower[i * band->stride + k];
        out[k - place] = splat(cost);
    }
}

/* Like compensate_block. What earlier blocks feed back is added first, so that the unit can allow for it. */
static void code_block_with_feedback(const gk_scheme *scheme, const gk_band *band, int place, const lanes *columns,
                                     lanes *errors, block *out) {
    const int len = scheme->group_len, stride = band->stride, *order = band->order + place;
    const float *lower = band->lower + place * stride;
    lanes x[GK_MAX_BLOCK], cost[GK_MAX_BLOCK], target[GK_MAX_BLOCK];
    for (int i = 0; i < GK_MAX_BLOCK; i++) {
        x[i] = columns[order[i] % GK_MAX_BLOCK];
        cost[i] = splat(band->cost[place + i]);
    }
    for (int i = 0; i < GK_MAX_BLOCK; i += 8)
        add_feedback(lower + i * stride, stride, errors, place, x + i, target + i);
    coded_group g = {.scheme = scheme, .book = gk_halves_of(scheme->codebook.book), .fed.stride = stride};
    out->unit = (grid){guess_unit(scheme, g.book, (group){target, cost})};
    errors += place;
    lower += place;

    for (int at = 0; at < GK_MAX_BLOCK; at += len) {
        g.fed.plain = (group){x + at, cost + at};
        g.fed.lower = lower + at * stride + at;
        for (int i = 0; i < len; i += 8)
            add_feedback(lower + (at + i) * stride, stride, errors, at, target + at + i, g.fed.target + i);
        find_costs_alone(band, place + at, len, g.alone);
        coding best;
        code_group(&g, out->unit.scale, tries_for(&g, scheme->codebook.fed_tries), &best);
        store_coding(scheme, &best, order + at, 0, out);
        lanes scale = out->unit.scale * multiples_at(scheme, best.step);
        for (int i = 0; i < len; i++)
            errors[at + i] = x[at + i] - best.octets[i / 8].levels[i % 8] * scale;
    }
}

#endif
