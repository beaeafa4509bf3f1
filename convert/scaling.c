/* The keys of YaRN and LongRoPE, and of the RoPE of local layers. */
#include <math.h>

#include "convert/reader.h"

const char *gk_rope_setting(gk_config_reader *r, const char *key, const char *others) {
    return gk_arena_printf(&r->plan->arena, "%s.%s%s%s", r->rope_group, key, *others ? "|" : "", others).ptr;
}

static double number(gk_config_reader *r, const char *key, double fallback) {
    return gk_setting_number(&r->s, gk_rope_setting(r, key, ""), fallback, GK_MAX_CONTEXT);
}

uint32_t gk_rope_original_context(gk_config_reader *r) {
    const char *key = "original_max_position_embeddings";
    const char *keys = gk_config_has(r, key) ? key : gk_rope_setting(r, key, "max_position_embeddings");
    return gk_setting_count(&r->s, keys, GK_REQUIRED, GK_MAX_CONTEXT);
}

static double yarn_gain(double factor, double multiplier) {
    return 1 + 0.1 * multiplier * log(factor);
}

/* A runtime derives a gain from the factor. attn_factor makes up any difference from the one that the config wants. */
static void put_yarn_gain(gk_config_reader *r, double factor) {
    double mscale = number(r, "mscale", 0), all = number(r, "mscale_all_dim", 0), derived = yarn_gain(factor, 1);
    double wanted =
        number(r, "attention_factor", mscale && all ? yarn_gain(factor, mscale) / yarn_gain(factor, all) : derived);
    bool latent = r->h->arch->mixer == GK_MIXER_LATENT;
    if (all && (latent || strcmp(r->h->arch->name, "mistral3") == 0)) {
        gk_put_real(r, ".rope.scaling.yarn_log_multiplier", latent ? 0.1 * all : all);
        derived = latent ? 1 : derived / yarn_gain(factor, all);
    }
    if (fabs(wanted / derived - 1) < 1e-6)
        return;
    if (latent)
        GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED,
                  "mscale, mscale_all_dim and attention_factor give RoPE a gain of %g, and GGUF can express only %g "
                  "for this model",
                  wanted, derived);
    gk_put_real(r, ".rope.scaling.attn_factor", wanted / derived);
}

static void put_yarn(gk_config_reader *r) {
    uint32_t original = gk_rope_original_context(r);
    double factor = number(r, "factor", (double)r->context / original);
    double fast = number(r, "beta_fast", 32), slow = number(r, "beta_slow", 1);
    bool rounds = gk_setting_flag(&r->s, gk_rope_setting(r, "truncate", ""), true);
    if (factor < 1)
        GK_REFUSE(&r->s, GK_ERR_FORMAT, "YaRN's factor is %g; it must be at least 1", factor);
    gk_put_text(r, ".rope.scaling.type", "yarn");
    gk_put_real(r, ".rope.scaling.factor", factor);
    gk_put_count(r, ".rope.scaling.original_context_length", original);
    gk_put_real(r, ".rope.scaling.yarn_beta_fast", fast);
    gk_put_real(r, ".rope.scaling.yarn_beta_slow", slow);
    if (!rounds)
        gk_put_flag(r, ".rope.scaling.yarn_truncate", false);
    if (!rounds || fast != 32 || slow != 1)
        gk_plan_note(r->plan,
                     "YaRN's truncate, beta_fast and beta_slow are stored, but llama.cpp may use its defaults");
    put_yarn_gain(r, factor);
}

static const float *read_factors(gk_config_reader *r, const char *key) {
    json_object *list = gk_setting_typed(&r->s, gk_rope_setting(r, key, ""), json_type_array);
    uint32_t pairs = r->h->rope_dims / 2;
    float *factors = GK_NEW(&r->plan->arena, float, pairs);
    bool valid = gk_json_length(list) == pairs;
    for (uint32_t i = 0; valid && factors && i < pairs; i++) {
        factors[i] = (float)json_object_get_double(gk_json_at(list, i));
        valid = isnormal(factors[i]) && factors[i] > 0;
    }
    if (!valid)
        GK_REFUSE(&r->s, GK_ERR_FORMAT, "%s must list %u numbers above 0, one for each rotated pair", key, pairs);
    return factors;
}

static void put_longrope(gk_config_reader *r) {
    uint32_t original = gk_rope_original_context(r);
    double factor = number(r, "factor", (double)r->context / original);
    gk_setting_require(&r->s, gk_rope_setting(r, "long_mscale", gk_rope_setting(r, "short_mscale", "")), "null");
    if (r->h->arch->rope_freqs) /* In these, llama.cpp looks for the factors only if the type says so. */
        gk_put_text(r, ".rope.scaling.type", "longrope");
    gk_put_count(r, ".rope.scaling.original_context_length", original);
    gk_put_real(r, ".rope.scaling.attn_factor",
                number(r, "attention_factor", factor > 1 ? sqrt(1 + log(factor) / log(GK_MAX(original, 2))) : 1));
    r->config->long_factors = read_factors(r, "long_factor");
    r->config->short_factors = read_factors(r, "short_factor");
}

#define LOCAL "rope_parameters.sliding_attention."

static void put_local_rope(gk_config_reader *r) {
    gk_settings *s = &r->s;
    gk_setting_require(s, LOCAL "rope_type|" LOCAL "type", "\"default\"");
    gk_put_real(r, ".rope.freq_base_swa",
                gk_setting_number(s, LOCAL "rope_theta|rope_local_base_freq", r->family->local_rope_base, GK_MAX_REAL));
    if (r->h->arch->partial_rope)
        gk_put_count(r, ".rope.dimension_count_swa",
                     (uint32_t)(r->h->head_size *
                                gk_setting_number(s, LOCAL "partial_rotary_factor|partial_rotary_factor", 1, 1)));
    else
        gk_setting_require(s, LOCAL "partial_rotary_factor", "1");
}

void gk_config_put_rope(gk_config_reader *r) {
    if (strcmp(r->rope_type, "yarn") == 0)
        put_yarn(r);
    if (strcmp(r->rope_type, "longrope") == 0)
        put_longrope(r);
    if (r->family->local_rope_base)
        put_local_rope(r);
}
