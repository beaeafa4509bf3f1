/* The CONVOLVE and SCAN steps. */
#include "runtime/reference/reference.h"

#include <math.h>
#include <string.h>

static float *start_state(gk_segment segment, const gk_step *step) {
    gk_state shape;
    float *state = gk_segment_state(segment, step, &shape);
    return segment.position ? state : memset(state, 0, (size_t)(shape.width * shape.length) * sizeof *state);
}

/* `history` has the last inputs, oldest first. */
static void convolve_token(const gk_convolve_step *step, float *history, float *x) {
    for (int64_t c = 0, n = step->channels; c < n; c++) {
        float sum = step->bias ? step->bias[c] : 0;
        for (int tap = 0; tap < step->taps; tap++) {
            float input = tap < step->taps - 1 ? history[tap * n + c] : x[c];
            sum += step->kernel[tap * n + c] * input;
            if (tap > 0)
                history[(tap - 1) * n + c] = input;
        }
        x[c] = gk_scalar_activate(step->activation, sum);
    }
}

void gk_reference_convolve(const gk_reference *r, const gk_step *step, const gk_batch *batch) {
    for (int i = 0; i < gk_segment_count(batch); i++) {
        gk_segment segment = gk_segment_at(&r->frame, batch, i);
        float *history = start_state(segment, step);
        for (int row = segment.first; row < segment.first + segment.count; row++)
            convolve_token(&step->convolve, history, gk_frame_row(&r->frame, GK_BUF_QKV, row) + step->convolve.first);
    }
}

gk_scan_rates gk_scalar_scan_rates(const gk_scan_step *step, const float *qkv, int head) {
    float time = gk_scalar_activate(GK_SOFTPLUS, qkv[step->times + head] + step->time_bias[head]);
    /* The floor keeps the state from subnormal numbers, which are slow. */
    return (gk_scan_rates){expf(GK_MAX(step->decay[head] * time, -30.0f)),
                           step->skip ? time : gk_scalar_activate(GK_SIGMOID, qkv[step->betas + head])};
}

/* The columns of M are independent, so each is stored and updated as a row of key_size. */
static void scan_head(const gk_scan_step *step, int head, float *state, const float *qkv, float *results) {
    int size = step->key_size, key_head = gk_scan_key_head(step, head);
    const float *query = qkv + step->queries + key_head * size, *key = qkv + step->keys + key_head * size;
    gk_scan_rates rates = gk_scalar_scan_rates(step, qkv, head);
    for (int at = head * step->value_size; at < (head + 1) * step->value_size; at++) {
        float *column = state + (int64_t)at * size, value = qkv[step->values + at];
        float change = rates.strength * (step->skip ? value : value - rates.decay * gk_scalar_dot(column, key, size));
        for (int i = 0; i < size; i++)
            column[i] = rates.decay * column[i] + key[i] * change;
        results[at] =
            gk_scalar_dot(column, query, size) * gk_or_one(step->scale) + (step->skip ? step->skip[head] * value : 0);
    }
}

void gk_reference_scan(const gk_reference *r, const gk_step *step, const gk_batch *batch) {
    for (int i = 0; i < gk_segment_count(batch); i++) {
        gk_segment segment = gk_segment_at(&r->frame, batch, i);
        float *state = start_state(segment, step);
        for (int row = segment.first; row < segment.first + segment.count; row++)
            for (int head = 0; head < step->scan.heads; head++)
                scan_head(&step->scan, head, state, gk_frame_row(&r->frame, GK_BUF_QKV, row),
                          gk_frame_row(&r->frame, GK_BUF_ATTN, row));
    }
}
