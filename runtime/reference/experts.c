/* The ROUTE and MIX steps, which come before and after the products with experts. */
#include "runtime/reference/reference.h"

#include <math.h>

/* The first of the largest. */
static int best(const float *values, int count) {
    int at = 0;
    float top = values[0];
    for (int i = 1; i < count; i++)
        if (values[i] > top)
            at = i, top = values[i];
    return at;
}

static void softmax(float *values, int count) {
    float top = values[best(values, count)], total = 0;
    for (int i = 0; i < count; i++)
        total += values[i] = expf(values[i] - top);
    for (int i = 0; i < count; i++)
        values[i] /= total;
}

static float sum_of_best_two(const float *values, int count) {
    int top = best(values, count);
    float second = -INFINITY;
    for (int i = 0; i < count; i++)
        second = i != top && values[i] > second ? values[i] : second;
    return values[top] + second;
}

/* Strikes out the worst group until enough are left. */
static void keep_best_groups(const gk_route_step *step, float *ranks) {
    int size = step->experts / step->groups;
    for (int left = step->groups; left > step->groups_used; left--) {
        float *worst = ranks, lowest = INFINITY;
        for (float *group = ranks; group < ranks + step->experts; group += size) {
            float worth = sum_of_best_two(group, size);
            if (worth > -INFINITY && worth <= lowest)
                worst = group, lowest = worth;
        }
        for (int i = 0; i < size; i++)
            worst[i] = -INFINITY;
    }
}

/* It overwrites the scores. Even if they are not numbers, the routes name experts that exist. */
void gk_scalar_route(const gk_frame *frame, const gk_route_step *step, int row, float *scratch) {
    float *scores = gk_frame_row(frame, GK_BUF_SCORES, row), *routes = gk_frame_row(frame, GK_BUF_ROUTES, row);
    float *ranks = scratch, total = 0;
    if (!step->sigmoid)
        softmax(scores, step->experts);
    for (int i = 0; i < step->experts; i++) {
        scores[i] = step->sigmoid ? gk_scalar_activate(GK_SIGMOID, scores[i]) : scores[i];
        ranks[i] = scores[i] + (step->bias ? step->bias[i] : 0);
    }
    if (step->groups > 1)
        keep_best_groups(step, ranks);
    for (int use = 0; use < step->used; use++) {
        int expert = best(ranks, step->experts);
        ranks[expert] = -INFINITY;
        routes[2 * use] = (float)expert;
        total += routes[2 * use + 1] = scores[expert];
    }
    for (int use = 0; use < step->used; use++)
        routes[2 * use + 1] *= gk_or_one(step->scale) / (step->normed ? GK_MAX(total, 0x1p-14f) : 1);
}

void gk_reference_route(const gk_reference *r, const gk_step *step, const gk_batch *batch) {
    gk_batch_rows rows = gk_step_rows(step, batch);
    for (int row = rows.first; row < rows.first + rows.count; row++)
        gk_scalar_route(&r->frame, &step->route, row, r->scratch);
}

void gk_reference_mix(const gk_reference *r, const gk_step *whole, const gk_batch *batch) {
    const gk_mix_step *step = &whole->mix;
    gk_batch_rows rows = gk_step_rows(whole, batch);
    for (int row = rows.first; row < rows.first + rows.count; row++) {
        const float *routes = gk_frame_row(&r->frame, GK_BUF_ROUTES, row),
                    *parts = gk_frame_row(&r->frame, GK_BUF_PARTS, row);
        float *output = gk_frame_row(&r->frame, step->output, row);
        for (int64_t i = 0; i < step->width; i++) {
            float sum = 0;
            for (int use = 0; use < step->used; use++)
                sum += routes[2 * use + 1] * parts[use * step->width + i];
            output[i] = (step->add ? output[i] : 0) + sum * gk_or_one(step->scale);
        }
    }
}
