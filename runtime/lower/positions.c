/* How attention tells positions. Every kind of RoPE scaling comes down to a table of frequencies and a gain. */
#include "runtime/lower/lowering.h"

#include <math.h>

/* The pair that goes round this many times in the original context. */
static double pair_with_rotations(const gk_lowering *l, double rotations) {
    return l->layer.rope_dims * log(l->h->scaling.original_context / (2 * M_PI * rotations)) /
           (2 * log((double)l->layer.rope_base));
}

/* From 0 for the fast pairs, which YaRN leaves alone, to 1 for the slow ones. */
static double yarn_ramp(const gk_lowering *l, uint32_t pair) {
    double low = pair_with_rotations(l, l->h->scaling.beta_fast),
           high = pair_with_rotations(l, l->h->scaling.beta_slow);
    low = GK_MAX(0, l->h->scaling.unrounded ? low : floor(low));
    high = GK_MIN(l->layer.rope_dims - 1, l->h->scaling.unrounded ? high : ceil(high));
    return GK_MIN(1, GK_MAX(0, (pair - low) / GK_MAX(high - low, 0.001)));
}

static const float *frequencies(const gk_lowering *l, gk_role divisor_role) {
    uint32_t dims = l->layer.rope_dims;
    const float *divisors = l->layer.window ? NULL : gk_lower_vector(l, divisor_role);
    double factor = l->layer.scales_rope ? gk_or_one(l->h->rope_factor) : 1;
    float *table = GK_NEW(l->arena, float, dims / 2);
    for (uint32_t i = 0; table && i < dims / 2; i++) {
        double ramp = l->h->scaling.yarn ? yarn_ramp(l, i) : 1;
        double divisor = (ramp == 1 ? factor : 1 / (1 - ramp + ramp / factor)) * (divisors ? divisors[i] : 1.0);
        table[i] = (float)(pow(l->layer.rope_base, -2.0 * i / dims) / divisor);
    }
    return table;
}

/* A geometric series over the largest power of two of heads; further heads take the geometric means between. */
static const float *alibi_slopes(const gk_lowering *l) {
    uint32_t heads = l->layer.heads, series = 1;
    while (series <= heads / 2)
        series *= 2;
    float *slopes = GK_NEW(l->arena, float, heads);
    for (uint32_t head = 0; slopes && head < heads; head++) {
        double term = head < series ? head + 1 : head - series + 0.5;
        slopes[head] = (float)exp2(-l->h->alibi_max * term / series);
    }
    return slopes;
}

/* Its `scale` is what the scores are multiplied by beyond the usual. */
gk_attend_step gk_lower_positions(const gk_lowering *l) {
    const gk_hparams *h = l->h;
    gk_attend_step step = {.scale = 1};
    if (h->arch->positions == GK_POSITIONS_ALIBI && h->alibi_max > 0)
        step.alibi = alibi_slopes(l);
    if (l->layer.rope_dims == 0)
        return step;
    bool longrope = gk_lower_tensor(l, GK_ROLE_ROPE_FACTORS_LONG);
    step.rope = h->arch->positions == GK_POSITIONS_ROPE_ADJACENT && !h->sectioned ? GK_ROPE_ADJACENT : GK_ROPE_HALVES;
    step.rope_pairs = (int)l->layer.rope_dims / 2;
    step.rope_freq = frequencies(l, longrope ? GK_ROLE_ROPE_FACTORS_SHORT : GK_ROLE_ROPE_FREQS);
    step.long_rope_freq = longrope ? frequencies(l, GK_ROLE_ROPE_FACTORS_LONG) : NULL;
    step.trained_length =
        (int)(h->temperature_length && !longrope ? h->temperature_length : h->scaling.original_context);
    step.temperature = h->temperature;

    float gain = l->layer.scales_rope ? gk_or_one(h->scaling.gain) : 1;
    if (h->scaling.yarn && l->layer.scales_rope && h->rope_factor > 1) {
        float growth = logf(h->rope_factor), multiplier = h->scaling.log_multiplier;
        if (l->layer.mixer == GK_MIXER_LATENT)
            step.scale = powf(1 + multiplier * growth, 2);
        if (l->layer.mixer != GK_MIXER_LATENT || multiplier == 0)
            gain *= (1 + 0.1f * growth) / (1 + 0.1f * multiplier * growth);
    }
    /* If whole heads rotate, the gain is only a scale, which every back end has. */
    if (l->layer.rope_dims == l->layer.head_size)
        step.scale *= gain * gain;
    else if (gain != 1)
        step.rope_gain = gain;
    return step;
}
