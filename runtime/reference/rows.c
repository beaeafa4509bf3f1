/* Arithmetic on one row, and the MAP step. */
#include "runtime/reference/reference.h"

#include <math.h>
#include <string.h>

float gk_scalar_dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

void gk_scalar_norm(const gk_norm *norm, const float *src, float *dst, int64_t count) {
    if (norm->kind == GK_NORM_NONE) {
        memmove(dst, src, (size_t)count * sizeof *dst);
        return;
    }
    double sum = 0, squares = 0;
    for (int64_t i = 0; norm->kind == GK_NORM_LAYER && i < count; i++)
        sum += src[i];
    float mean = (float)(sum / (double)count);
    for (int64_t i = 0; i < count; i++)
        squares += (double)(src[i] - mean) * (src[i] - mean);
    float scale = 1 / sqrtf((float)(squares / (double)count) + norm->eps);
    for (int64_t i = 0; i < count; i++)
        dst[i] = (src[i] - mean) * scale * norm->gain[i] + (norm->bias ? norm->bias[i] : 0);
}

float gk_scalar_loss(const float *logits, int64_t count, int32_t target) {
    float top = logits[0];
    for (int64_t i = 1; i < count; i++)
        top = GK_MAX(top, logits[i]);
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += expf(logits[i] - top);
    return (float)log(total) + (top - logits[target]);
}

float gk_scalar_activate(gk_activation activation, float x) {
    switch (activation) {
    case GK_SILU: return x / (1 + expf(-x));
    case GK_GELU: return x / 2 * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    case GK_SIGMOID: return 1 / (1 + expf(-x));
    case GK_SOFTPLUS: return x > 20 ? x : log1pf(expf(x));
    case GK_RELU_SQUARED: return x < 0 ? 0 : x * x;
    case GK_CLAMPED_SILU: return (x > 7 ? 7 : x) / (1 + expf(-1.702f * (x > 7 ? 7 : x)));
    case GK_IDENTITY: break;
    }
    return x;
}

static void map_piece(const gk_reference *r, const gk_map_step *step, int row, int piece) {
    gk_norm norm = step->norm;
    if (norm.kind != GK_NORM_NONE)
        norm.gain += piece * step->gain_stride;
    gk_scalar_norm(&norm, gk_frame_piece(&r->frame, step->input, row, piece), r->scratch, step->width);
    const float *gate = gk_frame_piece(&r->frame, step->gate, row, piece);
    float *output = gk_frame_piece(&r->frame, step->output, row, piece);
    for (int64_t i = 0; i < step->width; i++) {
        float x = r->scratch[i] * gk_or_one(step->scale);
        if (step->gate_width)
            x *= gk_scalar_activate(step->activation, gate[i % step->gate_width]);
        output[i] = step->add ? output[i] + x : x;
    }
}

void gk_reference_map(const gk_reference *r, const gk_step *step, const gk_batch *batch) {
    gk_batch_rows rows = gk_step_rows(step, batch);
    for (int row = rows.first; row < rows.first + rows.count; row++)
        for (int piece = 0; piece < step->map.count; piece++)
            map_piece(r, &step->map, row, piece);
}
