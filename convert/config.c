/* Reading config.json as transformers 5 does, in the spellings of its older versions too, and Meta's params.json. The
 * tensors' shapes confirm most sizes, so one list of keys serves all families for those. */
#include "convert/config.h"

#include <math.h>

#include "convert/settings.h"
#include "format/limits.h"

enum { MAX_SIZE = 1 << 24, MAX_HEADS = 1 << 12, MAX_CONTEXT = 1 << 30 };
#define MAX_REAL 1e30

typedef struct reader {
    gk_settings s;
    gk_plan *plan;
    gk_config *config;
    const gk_checkpoint_family *family;
    gk_hparams *h;
} reader;

static bool has(const reader *r, const char *keys) {
    return gk_json_get(r->s.root, keys) != NULL;
}

/* A number that no shape confirms, from the family's `own` keys. If the file has it only under `other` keys, then
 * transformers uses the default, and which of the two was meant cannot be told. */
static double own_number(reader *r, const char *own, const char *other, double fallback, double max) {
    gk_str key;
    if (has(r, own) || !gk_json_find(r->s.root, other, &key))
        return gk_setting_number(&r->s, own, fallback, max);
    double stated = gk_setting_number(&r->s, other, fallback, max);
    if ((float)stated != (float)fallback)
        GK_REFUSE(&r->s, GK_ERR_FORMAT, "%.*s is %g, but this %s model reads %.*s, which defaults to %g; set that",
                  GK_STR_ARG(key), stated, r->family->model_type, (int)strcspn(own, "|"), own, fallback);
    return fallback;
}

/* ---- What is refused */

static void check_settings(reader *r) {
    static const char *const settings[][2] = {
        {"scale_attn_by_inverse_layer_idx|add_cross_attention|qk_layernorm|use_qk_norm|rope_interleaved", "false"},
        {"attn_config.rope|attn_config.qk_ln|attn_config.qk_gn|attn_config.prefix_lm", "false"},
        {"attn_config.alibi", "true"},
        {"attn_config.softmax_scale|attn_config.attn_logit_softcapping|final_logit_softcapping", "null"},
        {"attn_config.sliding_window_size", "null|-1"},
        {"attention_chunk_size|ragged_attention|nope_layer_interval|llama_4_scaling|moe|moe_args", "null"},
        {"per_layer_config|block_overrides", "null|{}"},
        {"configuration_files", "null|[]"},
        {"logit_scale", "null|1"},
        {"norm_type", "\"layernorm\"|\"low_precision_layernorm\""},
    };
    for (size_t i = 0; i < GK_COUNT(settings); i++)
        gk_setting_require(&r->s, settings[i][0], settings[i][1]);
    static const char *const always_on[] = {"is_causal", "causal", "scale_attn_weights"};
    for (size_t i = 0; i < GK_COUNT(always_on); i++)
        if (!gk_setting_flag(&r->s, always_on[i], true))
            gk_setting_require(&r->s, always_on[i], "true");
    static const char *const groups[] = {"attn_config", "ffn_config", "ffn_config.ffn_act_fn"};
    for (size_t i = 0; i < GK_COUNT(groups); i++)
        gk_setting_typed(&r->s, groups[i], json_type_object);
}

static void check_activation(reader *r) {
    const char *own = r->family->keys->activation, *keys = has(r, own) ? own : "hidden_act|activation_function";
    bool gated = gk_arch_is_gated(r->h->arch);
    gk_setting_require(&r->s, keys,
                       gated ? "\"silu\"|\"swish\""
                             : "\"gelu_new\"|\"gelu_pytorch_tanh\"|\"gelu_python_tanh\"|\"gelu_fast\"|"
                               "\"gelu_accurate\"|\"gelu\"|\"gelu_python\"");
    gk_str name = gk_json_text(r->s.root, own);
    if (name.len ? gk_str_is(name, "gelu") || gk_str_is(name, "gelu_python") : r->family->erf_gelu)
        gk_plan_note(r->plan, "the model's exact GELU becomes the tanh form, which differs by at most 0.0005");
}

static void choose_family(reader *r) {
    json_object *quantization = gk_json_get(r->s.root, "quantization_config|quantization|quantization_args");
    gk_str method = gk_json_text(quantization, "quant_method");
    gk_str type = gk_json_str(gk_setting_typed(&r->s, "model_type", json_type_string));
    if (quantization)
        GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED,
                  "the checkpoint is already quantized (%.200s); convert the original, in F32, F16 or BF16",
                  method.len ? method.ptr : "by an unnamed method");
    if (gk_str_is(type, "phi") && !has(r, "hidden_size") && has(r, "n_embd"))
        type = gk_cstr("phi-msft"); /* Microsoft's own layout had this name too, before transformers took it. */
    if (!type.len && has(r, "dim"))
        r->family = &gk_meta_family;
    else if (!(r->family = gk_checkpoint_family_by_type(type)))
        GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED, "the architecture (model_type) \"%.*s\" is not supported; supported: %s",
                  GK_STR_ARG(type), gk_checkpoint_family_names(&r->plan->arena));
}

/* ---- Sizes */

static void read_heads(reader *r, gk_hparams *h) {
    gk_settings *s = &r->s;
    h->heads = gk_setting_count(s, r->family->keys->heads, GK_REQUIRED, MAX_HEADS);
    if ((r->family->multi_query && gk_setting_flag(s, "multi_query", true)) ||
        gk_str_is(gk_json_text(s->root, "attn_config.attn_type"), "multiquery_attention"))
        h->kv_heads = 1;
    else
        h->kv_heads =
            gk_setting_count(s, "num_key_value_heads|n_kv_heads|n_head_kv|attn_config.kv_n_heads", h->heads, h->heads);
    if (h->heads % h->kv_heads)
        GK_REFUSE(s, GK_ERR_FORMAT, "%u heads cannot share %u key and value heads; correct those numbers", h->heads,
                  h->kv_heads);
    uint32_t usual = r->family->head_size ? r->family->head_size : h->width / h->heads;
    h->head_size = gk_setting_count(s, "head_dim", usual, GK_MAX_HEAD_SIZE);
    if (h->head_size == 0 || h->head_size % 2)
        GK_REFUSE(s, GK_ERR_FORMAT,
                  "each of %u heads in a width of %u has %u values, and needs an even number above 0; correct the "
                  "number of heads or head_dim",
                  h->heads, h->width, h->head_size);
}

/* Meta's rule: two thirds of four times the width, scaled, and rounded up. */
static double meta_ffn(gk_settings *s, uint32_t width) {
    double multiple = gk_setting_count(s, "multiple_of", 256, MAX_SIZE);
    return ceil(floor(floor(8.0 * width / 3) * gk_setting_number(s, "ffn_dim_multiplier", 1, MAX_SIZE)) / multiple) *
           multiple;
}

static void read_sizes(reader *r, gk_hparams *h) {
    gk_settings *s = &r->s;
    h->width = gk_setting_count(s, "hidden_size|n_embd|d_model|dim", GK_REQUIRED, MAX_SIZE);
    h->layers = gk_setting_count(s, "num_hidden_layers|n_layer|n_layers", GK_REQUIRED, GK_MAX_LAYERS);
    read_heads(r, h);
    double ffn = r->family == &gk_meta_family ? meta_ffn(s, h->width)
                                              : floor(gk_setting_number(s, "expansion_ratio", 4, MAX_SIZE) * h->width);
    h->ffn = gk_setting_count(s, "intermediate_size|n_inner|hidden_dim|ffn_config.ffn_hidden_size",
                              ffn >= 1 ? ffn : GK_REQUIRED, MAX_SIZE);
    if (json_object_get_int64(gk_json_get(s->root, "vocab_size")) != -1) /* Meta's "ask the tokenizer". */
        h->vocab = gk_setting_count(s, "vocab_size", 0, GK_MAX_TOKENS);
}

/* ---- Context */

/* params.json gives no length, but each generation of Llama has its own RoPE base or epsilon. */
static uint32_t assumed_context(const reader *r) {
    if (r->family != &gk_meta_family)
        return r->family->context;
    return r->config->rope_freqs     ? 131072
           : r->h->rope_base == 5e5f ? 8192
           : r->h->rope_base == 1e6f ? 16384
           : r->h->eps == 1e-5f      ? 4096
                                     : 2048;
}

/* Whether any layer attends within a window, if the config gives one. */
static bool has_sliding_layer(reader *r) {
    gk_settings *s = &r->s;
    json_object *types = gk_setting_typed(s, "layer_types", json_type_array);
    bool listed = false;
    for (size_t i = 0; i < gk_json_length(types); i++) {
        gk_str type = gk_json_str(gk_json_at(types, i));
        if (gk_str_is(type, "sliding_attention"))
            listed = true;
        else if (!gk_str_is(type, "full_attention"))
            GK_REFUSE(s, GK_ERR_UNSUPPORTED, "layer_types has \"%.*s\"; supported: full_attention, sliding_attention",
                      GK_STR_ARG(type));
    }
    if (types)
        return listed;
    if (r->family->optional_window)
        return gk_setting_flag(s, "use_sliding_window", false) &&
               gk_setting_count(s, "max_window_layers", has(r, "max_window_layers") ? 0 : 28, MAX_SIZE) < r->h->layers;
    /* Mistral has no such switch. Other models have no window, but transformers' cache applies one that is stated. */
    return r->family->window || gk_setting_flag(s, "use_sliding_window", true);
}

static void read_context(reader *r, gk_hparams *h) {
    gk_settings *s = &r->s;
    h->context = gk_setting_count(s, "max_position_embeddings|n_positions|max_seq_len|max_sequence_length|n_ctx", 0,
                                  MAX_CONTEXT);
    if (has(r, "rope_scaling.factor")) /* Vicuna 16k keeps the unscaled length in the usual key. */
        h->context = gk_setting_count(s, "max_sequence_length", h->context, MAX_CONTEXT);
    if (!h->context) {
        h->context = assumed_context(r);
        gk_plan_note(r->plan, "%s gives no context length: assumed %u; add max_seq_len to it to say otherwise",
                     gk_path_name(r->config->path), h->context);
    }
    if (!has_sliding_layer(r) || gk_setting_is_null(s, "sliding_window"))
        return;
    uint32_t window = gk_setting_count(s, "sliding_window", r->family->window, MAX_CONTEXT);
    if (!window || window >= h->context)
        return;
    if (h->arch->positions == GK_POSITIONS_LEARNED)
        gk_setting_require(s, "sliding_window", "null");
    gk_plan_note(r->plan,
                 "context length cut from %u to %u: a GGUF %s model has no sliding window, and is exact only within it",
                 h->context, window, h->arch->name);
    h->context = window;
}

/* ---- Positions */

/* Pairs that rotate fewer than `low` times within the original context are slowed by `factor`, those that rotate more
 * than `high` times are left alone, and those between are blended. */
static void scale_as_llama3(reader *r, double factor, double low, double high, double context) {
    const gk_hparams *h = r->h;
    if (high < low)
        GK_REFUSE(&r->s, GK_ERR_FORMAT, "high_freq_factor is below low_freq_factor; correct them");
    float *freqs = GK_NEW(&r->plan->arena, float, h->rope_dims / 2);
    for (uint32_t i = 0; freqs && i < h->rope_dims / 2; i++) {
        double rotations = context / (2 * M_PI * pow(h->rope_base, 2.0 * i / h->rope_dims));
        double kept = rotations <= low ? 0 : rotations >= high ? 1 : (rotations - low) / (high - low);
        freqs[i] = (float)(1 / ((1 - kept) / factor + kept));
    }
    r->config->rope_freqs = freqs;
}

static void read_metas_scaling(reader *r) {
    bool llama_3_2 = r->h->width == 2048 || r->h->width == 3072;
    double factor = gk_setting_number(&r->s, "rope_scaling_factor", llama_3_2 ? 32 : 8, MAX_SIZE);
    gk_plan_note(r->plan, "use_scaled_rope: Llama 3 scaling by %g; set rope_scaling_factor for another", factor);
    scale_as_llama3(r, factor, 1, gk_setting_number(&r->s, "rope_high_freq_factor", 4, MAX_SIZE), 8192);
}

/* "GROUP.KEY|OTHERS". */
static const char *within(reader *r, const char *group, const char *key, const char *others) {
    return gk_arena_printf(&r->plan->arena, "%s.%s%s%s", group, key, *others ? "|" : "", others).ptr;
}

static double scaling_number(reader *r, const char *group, const char *key, double fallback) {
    return gk_setting_number(&r->s, within(r, group, key, ""), fallback, MAX_CONTEXT);
}

static void read_rope_scaling(reader *r, const char *group) {
    gk_settings *s = &r->s;
    const char *type_keys = within(r, group, "rope_type", within(r, group, "type", ""));
    gk_str type = has(r, "yarn") ? gk_cstr("yarn") : gk_json_str(gk_setting_typed(s, type_keys, json_type_string));
    if (gk_str_is(type, "linear")) {
        r->h->rope_factor = (float)scaling_number(r, group, "factor", GK_REQUIRED);
    } else if (gk_str_is(type, "llama3") && r->h->arch->rope_freqs) {
        double factor = scaling_number(r, group, "factor", GK_REQUIRED);
        double low = scaling_number(r, group, "low_freq_factor", GK_REQUIRED);
        double high = scaling_number(r, group, "high_freq_factor", GK_REQUIRED);
        const char *original = "original_max_position_embeddings";
        const char *keys = has(r, original) ? original : within(r, group, original, "max_position_embeddings");
        scale_as_llama3(r, factor, low, high, gk_setting_number(s, keys, GK_REQUIRED, MAX_CONTEXT));
    } else if (type.len ? !gk_str_is(type, "default") : has(r, within(r, group, "factor", ""))) {
        GK_REFUSE(s, GK_ERR_UNSUPPORTED,
                  "RoPE scaling of type \"%.*s\" is not supported; supported: linear, and llama3 for llama models",
                  GK_STR_ARG(type));
    } else if (r->family != &gk_meta_family) {
        gk_setting_require(s, "use_scaled_rope", "false");
    } else if (gk_setting_flag(s, "use_scaled_rope", false)) {
        read_metas_scaling(r);
    }
}

/* A rope_scaling that holds anything replaces all of rope_parameters. */
static const char *rope_group(reader *r) {
    bool old = gk_json_size(gk_setting_typed(&r->s, "rope_scaling", json_type_object)) > 0;
    const char *group = old ? "rope_scaling" : "rope_parameters";
    for (gk_json_member m = gk_json_members(gk_setting_typed(&r->s, group, json_type_object)); gk_json_next(&m);)
        if (json_object_is_type(m.value, json_type_object))
            GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED, "%s.%.200s gives some layers their own RoPE, which is not supported",
                      group, m.key);
    return group;
}

#define BASE_KEYS "rope_parameters.rope_theta|rope_theta|rotary_emb_base"
#define FRACTION_KEYS "rope_parameters.partial_rotary_factor|partial_rotary_factor|rotary_pct"

static void read_rope(reader *r, gk_hparams *h) {
    const gk_checkpoint_family *family = r->family;
    const char *group = rope_group(r),
               *fraction = within(r, group, "partial_rotary_factor", family->keys->rope_fraction);
    if (family->rope_fraction > 0) {
        h->rope_dims = (uint32_t)(h->head_size * own_number(r, fraction, FRACTION_KEYS, family->rope_fraction, 1));
    } else {
        gk_setting_require(&r->s, fraction, "1");
        h->rope_dims = h->head_size;
    }
    h->rope_base =
        (float)own_number(r, within(r, group, "rope_theta", family->keys->rope_base), BASE_KEYS, 1e4, MAX_REAL);
    read_rope_scaling(r, group);
}

/* The code of GPT-J and the first Phi has nothing to set but the number of values. */
static void read_fixed_rope(reader *r, gk_hparams *h) {
    gk_setting_require(&r->s, "rope_scaling|rope_parameters", "null|{}");
    gk_setting_require(&r->s, BASE_KEYS, "10000");
    double usual = gk_setting_is_null(&r->s, "rotary_dim") ? GK_REQUIRED : GK_MIN(r->family->rope_dims, h->head_size);
    h->rope_dims = gk_setting_count(&r->s, "rotary_dim", usual, h->head_size);
    h->rope_base = 1e4f;
}

static void read_positions(reader *r, gk_hparams *h) {
    if (h->arch->positions == GK_POSITIONS_ALIBI) {
        h->alibi_max = (float)gk_setting_number(&r->s, "attn_config.alibi_bias_max", 8, MAX_REAL);
        h->clamp = (float)gk_setting_number(&r->s, "attn_config.clip_qkv", 0, MAX_REAL);
    } else if (h->arch->positions != GK_POSITIONS_LEARNED) {
        (r->family->rope_dims ? read_fixed_rope : read_rope)(r, h);
        if (h->rope_dims == 0 || h->rope_dims % 2)
            GK_REFUSE(&r->s, GK_ERR_FORMAT,
                      "RoPE rotates pairs, not %u of a head's %u values; correct rotary_dim or partial_rotary_factor",
                      h->rope_dims, h->head_size);
    }
}

/* ---- Biases */

static void read_biases(reader *r, gk_config *config) {
    const uint32_t feed_forward = 1u << GK_ROLE_FFN_GATE | 1u << GK_ROLE_FFN_UP | 1u << GK_ROLE_FFN_DOWN;
    const gk_checkpoint_family *family = r->family;
    const gk_arch *arch = r->h->arch;
    config->biases = arch->biases | family->biases;
    config->zero_biases = family->unbiased ? family->biases : 0;
    if (family->switched_biases) {
        uint32_t attention = family->switched_biases & ~feed_forward;
        if (gk_setting_flag(&r->s, "attention_bias", config->biases & attention))
            config->biases |= attention;
        else /* GPT-NeoX may do without biases that its GGUF form requires. */
            config->zero_biases = config->biases & attention;
        if (gk_setting_flag(&r->s, "mlp_bias", false))
            config->biases |= family->switched_biases & feed_forward;
    }
    if (config->biases & ~(arch->biases | arch->optional_biases))
        gk_setting_require(&r->s, "attention_bias", "false");
    if (arch->positions == GK_POSITIONS_ALIBI && !gk_setting_flag(&r->s, "no_bias", true))
        config->optional_biases = arch->optional_biases;
}

static gk_status read_config(reader *r, gk_hparams *h) {
    choose_family(r);
    GK_TRY(r->s.status);
    const gk_checkpoint_family *family = r->config->family = r->family;
    h->arch = gk_arch_by_name(gk_cstr(family->arch));
    check_settings(r);
    check_activation(r);
    read_sizes(r, h);
    GK_TRY(r->s.status);
    h->eps = (float)own_number(r, family->keys->eps, "rms_norm_eps|layer_norm_eps|layer_norm_epsilon|norm_eps",
                               family->eps, 1);
    read_positions(r, h);
    read_context(r, h);
    h->parallel_residual = gk_setting_flag(&r->s, "use_parallel_residual", family->parallel_residual);
    r->config->tied =
        gk_setting_flag(&r->s, family == &gk_meta_family ? "tied_embeddings" : "tie_word_embeddings", family->tied);
    read_biases(r, r->config);
    GK_TRY(gk_arena_check(&r->plan->arena, r->s.err));
    return r->s.status;
}

gk_status gk_config_read(gk_plan *plan, const char *path, gk_config *out, gk_error *err) {
    *out = (gk_config){.path = path};
    reader r = {.s.err = err, .plan = plan, .config = out, .h = &out->hparams};
    gk_arena scratch = {0};
    gk_status status = gk_json_load(plan, &scratch, path, &r.s.root, err);
    if (status == GK_OK)
        status = gk_error_within(err, read_config(&r, r.h), path);
    gk_arena_free(&scratch);
    return status;
}
