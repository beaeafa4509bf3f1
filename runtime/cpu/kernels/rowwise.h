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

INLINE vf limit(vf x, float bound) {
    return v_max(v_splat(-bound), v_min(v_splat(bound), x));
}

/* cap * tanh(x / cap) */
INLINE vf soft_cap(vf x, float cap) {
    return times_sigmoid(v_splat(2 * cap), x * (2 / cap)) - cap;
}

INLINE vf activate(gk_activation activation, vf x) {
    switch (activation) {
    case GK_SILU: return times_sigmoid(x, x);
    case GK_GELU: return gelu(x);
    case GK_SIGMOID: return times_sigmoid(v_splat(1), x);
    case GK_RELU_SQUARED: return v_max((vf){0}, x) * x;
    case GK_CLAMPED_SILU: x = v_min(v_splat(7), x); return times_sigmoid(x, x * 1.702f);
    case GK_SOFTPLUS: /* Published models take it once for a whole head. */
        for (int lane = 0; lane < LANES; lane++)
            x[lane] = gk_scalar_activate(GK_SOFTPLUS, x[lane]);
        break;
    case GK_IDENTITY: break;
    }
    return x;
}

INLINE vf biased(const float *product, const float *bias, int i, int count) {
    return bias ? v_load(product + i) + v_load_some(bias + i, count - i, 0) : v_load(product + i);
}

static void finish_row(const gk_linear_step *step, const float *const product[2], const float *const bias[2],
                       float *dst, int count) {
    const float scale = gk_or_one(step->scale), clamp = step->clamp, softcap = step->softcap;
    const gk_finish finish = step->finish;
    const gk_activation activation = step->activation;
    for (int i = 0; i < count; i += LANES) {
        vf x = biased(product[0], bias[0], i, count) * scale;
        if (finish == GK_FINISH_ADD)
            x += v_load_some(dst + i, count - i, 0);
        if (finish == GK_FINISH_ADD || finish == GK_FINISH_STORE)
            x = softcap > 0 ? soft_cap(x, softcap) : clamp > 0 ? limit(x, clamp) : x;
        else
            x = activate(activation, x);
        if (finish == GK_FINISH_GATE) {
            vf up = biased(product[1], bias[1], i, count) * scale;
            x *= activation == GK_CLAMPED_SILU ? limit(up, 7) + 1 : up;
        }
        v_store_some(dst + i, count - i, x);
    }
}

static void map_row(const gk_map_step *step, const float *src, const float *gate, float *dst) {
    const int64_t count = step->width;
    const bool gated = step->gate_width > 1, add = step->add;
    const float scale =
        gk_or_one(step->scale) * (step->gate_width == 1 ? gk_scalar_activate(step->activation, *gate) : 1);
    for (int64_t i = 0; i < count; i += LANES) {
        vf x = v_load_some(src + i, count - i, 0) * scale;
        if (gated)
            x *= activate(step->activation, v_load_some(gate + i, count - i, 0));
        v_store_some(dst + i, count - i, add ? x + v_load_some(dst + i, count - i, 0) : x);
    }
}

static void mix_row(const gk_mix_step *step, const float *routes, const float *parts, float *dst) {
    const int64_t count = step->width;
    for (int64_t i = 0; i < count; i += LANES) {
        vf sum = {0};
        for (int use = 0; use < step->used; use++)
            sum = v_fma(v_load_some(parts + use * count + i, count - i, 0), v_splat(routes[2 * use + 1]), sum);
        sum *= gk_or_one(step->scale);
        v_store_some(dst + i, count - i, step->add ? sum + v_load_some(dst + i, count - i, 0) : sum);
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
