/* What is done to one row of floats at a time: norms, activation functions and the parts of a softmax. */
#ifndef GK_RUNTIME_CPU_KERNELS_ROWWISE_H
#define GK_RUNTIME_CPU_KERNELS_ROWWISE_H

#include "runtime/cpu/kernels/vector.h"

static void scale_row(const float *src, float factor, float *dst, int count) {
    for (int i = 0; i < count; i += LANES)
        v_store_some(dst + i, count - i, v_load_some(src + i, count - i, 0) * factor);
}

static void norm_row(const gk_norm *norm, const float *src, float *dst, int64_t count) {
    vf sums = {0}, squares = {0};
    if (norm->kind == GK_NORM_LAYER)
        for (int64_t i = 0; i < count; i += LANES)
            sums += v_load_some(src + i, count - i, 0);
    float mean = v_sum(sums) / (float)count;
    for (int64_t i = 0; i < count; i += LANES) {
        vf x = v_load_some(src + i, count - i, mean) - mean;
        squares = v_fma(x, x, squares);
    }
    float scale = 1 / sqrtf(v_sum(squares) / (float)count + norm->eps);
    for (int64_t i = 0; i < count; i += LANES) {
        vf x = (v_load_some(src + i, count - i, 0) - mean) * scale * v_load_some(norm->gain + i, count - i, 0);
        v_store_some(dst + i, count - i, norm->bias ? x + v_load_some(norm->bias + i, count - i, 0) : x);
    }
}

INLINE vf times_sigmoid(vf x, vf argument) {
    return x / (1 + v_exp(v_min(v_splat(60), -argument)));
}

INLINE vf gelu(vf x) {
    return times_sigmoid(x, x * 1.59576912f * v_fma(x * x, v_splat(0.044715f), v_splat(1))); /* 2 * sqrt(2 / pi) */
}

INLINE vf biased(const float *product, const float *bias, int i, int count) {
    return bias ? v_load(product + i) + v_load_some(bias + i, count - i, 0) : v_load(product + i);
}

static void finish_row(const gk_linear_step *step, const float *const product[2], const float *const bias[2],
                       float *dst, int count) {
    for (int i = 0; i < count; i += LANES) {
        vf x = biased(product[0], bias[0], i, count);
        switch (step->finish) {
        case GK_FINISH_ADD: x += v_load_some(dst + i, count - i, 0); break;
        case GK_FINISH_GELU: x = gelu(x); break;
        case GK_FINISH_GATE: x = times_sigmoid(x, x) * biased(product[1], bias[1], i, count); break;
        case GK_FINISH_STORE:
            if (step->clamp > 0)
                x = v_max(v_splat(-step->clamp), v_min(v_splat(step->clamp), x));
            break;
        }
        v_store_some(dst + i, count - i, x);
    }
}

static float log_sum_exp(const float *row, int64_t count) {
    vf top = v_splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        top = v_max(top, v_load_some(row + i, count - i, -INFINITY));
    float max = v_largest(top);
    double total = 0;
    for (int64_t first = 0; first < count; first += 32 * LANES) { /* Floats would lose the many small terms. */
        vf sums = {0};
        for (int64_t i = first; i < GK_MIN(count, first + 32 * LANES); i += LANES)
            sums += v_exp(v_load_some(row + i, count - i, -INFINITY) - max);
        total += v_sum(sums);
    }
    return max + (float)log(total);
}

#endif
