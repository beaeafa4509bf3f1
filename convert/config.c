/* Reading config.json, in the spellings of old and new transformers, and Meta's params.json. No family uses another's
 * key to mean something else, so one list of alternatives serves them all. */
#include "convert/config.h"

#include <math.h>

#include "convert/json.h"
#include "format/limits.h"

enum { MAX_SIZE = 1 << 24 };

/* Only the first failure is kept, so a run of reads needs one check. */
typedef struct reader {
    gk_plan *plan;
    json_object *root;
    gk_config *config;
    gk_status status;
    gk_error *err;
} reader;

#define REFUSE(r, code, ...) ((r)->status = (r)->status != GK_OK ? (r)->status : gk_fail((r)->err, code, __VA_ARGS__))
#define REQUIRED (-1.0)

/* A positive number, at most `max`. A `fallback` of 0 lets the file say 0 too. */
static double number_in(reader *r, json_object *object, const char *keys, double fallback, double max) {
    gk_str key;
    json_object *value = gk_json_find(object, keys, &key);
    if (!value && fallback == REQUIRED)
        REFUSE(r, GK_ERR_FORMAT, "%.*s is missing; add it", (int)strcspn(keys, "|"), keys);
    if (!value)
        return fabs(fallback);
    bool numeric = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    double number = json_object_get_double(value);
    if (numeric && (number > 0 || (number == 0 && fallback == 0)) && number <= max)
        return number;
    REFUSE(r, numeric && number > max ? GK_ERR_LIMIT : GK_ERR_FORMAT,
           "%.*s is %s; it must be a number above 0 and at most %.9g", GK_STR_ARG(key),
           json_object_to_json_string(value), max);
    return 1;
}

static double real(reader *r, const char *keys, double fallback) {
    return number_in(r, r->root, keys, fallback, 1e30);
}

static uint32_t count(reader *r, const char *keys, double fallback, double max) {
    double number = number_in(r, r->root, keys, fallback, max);
    if (number != floor(number))
        REFUSE(r, GK_ERR_FORMAT, "%.*s is %g; it must be a whole number", (int)strcspn(keys, "|"), keys, number);
    return (uint32_t)ceil(GK_MIN(number, max));
}

/* ---- What is refused */

static bool is_one_of(const char *value, const char *choices) {
    for (size_t len; *choices; choices += len + (choices[len] == '|')) {
        len = strcspn(choices, "|");
        if (gk_str_is((gk_str){choices, len}, value))
            return true;
    }
    return false;
}

/* If the setting is present, it must have one of the values in `choices`. */
static void require(reader *r, const char *keys, const char *choices) {
    gk_str key;
    json_object *value = gk_json_find(r->root, keys, &key);
    const char *text = value ? json_object_get_string(value) : NULL;
    if (value && (!text || !is_one_of(text, choices)))
        REFUSE(r, GK_ERR_UNSUPPORTED, "%.*s is %.200s, which a GGUF %s model cannot express; supported: %s",
               GK_STR_ARG(key), text ? text : "set", r->config->family->arch, choices);
}

static void check_settings(reader *r) {
    static const char *const settings[][2] = {
        {"scale_attn_weights", "true"},
        {"scale_attn_by_inverse_layer_idx", "false"},
        {"add_cross_attention", "false"},
        {"qk_layernorm", "false"},
        {"rope_interleaved", "false"},
        {"rope_parameters.full_attention", "null"},
        {"logit_scale", "null|1|1.0"},
        {"norm_type", "layernorm|low_precision_layernorm"},
        {"attn_config.alibi", "true"},
        {"attn_config.rope", "false"},
        {"attn_config.qk_ln", "false"},
        {"attn_config.prefix_lm", "false"},
        {"attn_config.softmax_scale", "null"},
        {"moe|moe_args", "null"},
        {"attn_config.sliding_window_size", "null|-1"},
        {"attn_config.attn_logit_softcapping|final_logit_softcapping", "null"},
        {"llama_4_scaling", "null"},
    };
    for (size_t i = 0; i < GK_COUNT(settings); i++)
        require(r, settings[i][0], settings[i][1]);

    const char *key = "hidden_act|activation_function|ffn_config.ffn_act_fn.name";
    bool gated = r->config->hparams.arch->weights & 1u << GK_ROLE_FFN_GATE;
    require(r, key, gated ? "silu|swish" : "gelu_new|gelu_pytorch_tanh|gelu_fast|gelu");
    gk_str activation = gk_json_text(r->root, key);
    if (activation.len ? gk_str_is(activation, "gelu") : r->config->family->erf_gelu)
        gk_plan_note(r->plan, "the model's exact GELU becomes the tanh form, which differs by at most 0.0005");
}

static void choose_family(reader *r) {
    json_object *quantization = gk_json_get(r->root, "quantization_config|quantization|quantization_args");
    gk_str method = gk_json_text(quantization, "quant_method"), type = gk_json_text(r->root, "model_type");
    if (quantization)
        REFUSE(r, GK_ERR_UNSUPPORTED,
               "the checkpoint is already quantized (%.200s); convert the original, in F32, F16 or BF16",
               method.len ? method.ptr : "by an unnamed method");
    if (gk_str_is(type, "phi") && !gk_json_get(r->root, "hidden_size") && gk_json_get(r->root, "n_embd"))
        type = gk_cstr("phi-msft"); /* Microsoft's own layout had this name too, before transformers took it. */
    if (!type.len && gk_json_get(r->root, "dim"))
        r->config->family = &gk_meta_family;
    else if (!(r->config->family = gk_checkpoint_family_by_type(type)))
        REFUSE(r, GK_ERR_UNSUPPORTED, "the architecture (model_type) \"%.*s\" is not supported; supported: %s",
               GK_STR_ARG(type), gk_checkpoint_family_names(&r->plan->arena));
}

/* ---- Sizes */

/* Meta's rule: two thirds of four times the width, scaled, and rounded up. */
static double meta_ffn(reader *r, uint32_t width) {
    double multiple = count(r, "multiple_of", 256, MAX_SIZE);
    return ceil(floor(floor(8.0 * width / 3) * real(r, "ffn_dim_multiplier", 1)) / multiple) * multiple;
}

static void read_sizes(reader *r, const gk_checkpoint_family *family, gk_hparams *h) {
    h->width = count(r, "hidden_size|n_embd|d_model|dim", REQUIRED, MAX_SIZE);
    h->layers = count(r, "num_hidden_layers|n_layer|n_layers", REQUIRED, GK_MAX_LAYERS);
    h->heads = count(r, "num_attention_heads|n_head|n_heads", REQUIRED, 1 << 12);
    if (gk_json_flag(r->root, "multi_query", family->multi_query) ||
        gk_str_is(gk_json_text(r->root, "attn_config.attn_type"), "multiquery_attention"))
        h->kv_heads = 1;
    else
        h->kv_heads = count(r, "num_key_value_heads|n_kv_heads|n_head_kv|attn_config.kv_n_heads", h->heads, h->heads);
    h->head_size = count(r, "head_dim", family->head_size ? family->head_size : h->width / h->heads, 1 << 12);
    double ffn = family == &gk_meta_family ? meta_ffn(r, h->width) : floor(real(r, "expansion_ratio", 4) * h->width);
    h->ffn = count(r, "intermediate_size|n_inner|hidden_dim|ffn_config.ffn_hidden_size", ffn, MAX_SIZE);
    if (json_object_get_int64(gk_json_get(r->root, "vocab_size")) != -1) /* Meta's "ask the tokenizer". */
        h->vocab = count(r, "vocab_size", 0, GK_MAX_TOKENS);
}

/* params.json gives no length, but each generation of Llama has its own RoPE base or epsilon. */
static uint32_t assumed_context(const gk_config *config) {
    const gk_hparams *h = &config->hparams;
    if (config->family != &gk_meta_family)
        return 2048;
    return config->rope_freqs     ? 131072
           : h->rope_base == 5e5f ? 8192
           : h->rope_base == 1e6f ? 16384
           : h->eps == 1e-5f      ? 4096
                                  : 2048;
}

static void read_context(reader *r, const gk_checkpoint_family *family, gk_hparams *h) {
    h->context = count(r, "max_position_embeddings|n_positions|max_seq_len|max_sequence_length|n_ctx", 0, 1 << 30);
    if (gk_json_get(r->root, "rope_scaling.factor")) /* Vicuna 16k keeps the unscaled length in the usual key. */
        h->context = count(r, "max_sequence_length", h->context, 1 << 30);
    if (!h->context) {
        h->context = assumed_context(r->config);
        gk_plan_note(r->plan, "%s gives no context length: assumed %u; add max_seq_len to it to say otherwise",
                     gk_path_name(r->config->path), h->context);
    }
    if (!gk_json_flag(r->root, "use_sliding_window", family->window || family == &gk_meta_family))
        return;
    bool stated = json_object_object_get_ex(r->root, "sliding_window", NULL); /* null turns the default off. */
    uint32_t window = count(r, "sliding_window", stated ? 0 : family->window, 1 << 30);
    if (window && window < h->context) {
        gk_plan_note(r->plan,
                     "context length cut from %u to %u: a GGUF %s model has no sliding window, and is exact "
                     "only within it",
                     h->context, window, family->arch);
        h->context = window;
    }
}

/* ---- Positions */

/* Pairs that turn fewer than `low` times within the original context are slowed by `factor`, those that turn more than
 * `high` times are left alone, and those between are blended. */
static void scale_as_llama3(reader *r, double factor, double low, double high, double context) {
    const gk_hparams *h = &r->config->hparams;
    if (high < low)
        REFUSE(r, GK_ERR_FORMAT, "high_freq_factor is below low_freq_factor; correct them");
    float *freqs = GK_NEW(&r->plan->arena, float, h->rope_dims / 2);
    for (uint32_t i = 0; freqs && i < h->rope_dims / 2; i++) {
        double turns = context / (2 * M_PI * pow(h->rope_base, 2.0 * i / h->rope_dims));
        double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
        freqs[i] = (float)(1 / ((1 - kept) / factor + kept));
    }
    r->config->rope_freqs = freqs;
}

static void read_rope_scaling(reader *r, gk_hparams *h) {
    if (gk_json_flag(r->root, "use_scaled_rope", false)) {
        bool llama_3_2 = h->width == 2048 || h->width == 3072;
        double factor = real(r, "rope_scaling_factor", llama_3_2 ? 32 : 8);
        gk_plan_note(r->plan, "use_scaled_rope: Llama 3 scaling by %g; set rope_scaling_factor for another", factor);
        scale_as_llama3(r, factor, 1, real(r, "rope_high_freq_factor", 4), 8192);
        return;
    }
    json_object *scaling = gk_json_get(r->root, "rope_scaling|rope_parameters");
    gk_str type = gk_json_get(r->root, "yarn") ? gk_cstr("yarn") : gk_json_text(scaling, "rope_type|type");
    if (gk_str_is(type, "linear")) {
        h->rope_factor = (float)number_in(r, scaling, "factor", REQUIRED, MAX_SIZE);
    } else if (gk_str_is(type, "llama3") && h->arch->optional_weights & 1u << GK_ROLE_ROPE_FREQS) {
        static const char *const keys[] = {"factor", "low_freq_factor", "high_freq_factor",
                                           "original_max_position_embeddings"};
        double values[GK_COUNT(keys)];
        for (size_t i = 0; i < GK_COUNT(keys); i++)
            values[i] = number_in(r, scaling, keys[i], REQUIRED, MAX_SIZE);
        scale_as_llama3(r, values[0], values[1], values[2], values[3]);
    } else if (type.len ? !gk_str_is(type, "default") : gk_json_get(scaling, "factor") != NULL) {
        REFUSE(r, GK_ERR_UNSUPPORTED,
               "RoPE scaling of type \"%.*s\" is not supported; supported: linear, and llama3 for llama models",
               GK_STR_ARG(type));
    }
}

static void read_rope(reader *r, const gk_checkpoint_family *family, gk_hparams *h) {
    const char *fraction = "rope_parameters.partial_rotary_factor|partial_rotary_factor|rotary_pct";
    if (family->rope_dims) {
        h->rope_dims = count(r, "rotary_dim", family->rope_dims, h->head_size);
    } else if (family->rope_fraction > 0) {
        h->rope_dims = (uint32_t)(h->head_size * number_in(r, r->root, fraction, family->rope_fraction, 1));
    } else {
        require(r, fraction, "1|1.0");
        h->rope_dims = h->head_size;
    }
    h->rope_base = (float)real(r, "rope_scaling.rope_theta|rope_parameters.rope_theta|rope_theta|rotary_emb_base", 1e4);
    read_rope_scaling(r, h);
}

static void read_biases(reader *r, gk_config *config) {
    const uint32_t feed_forward = 1u << GK_ROLE_FFN_GATE | 1u << GK_ROLE_FFN_UP | 1u << GK_ROLE_FFN_DOWN;
    const gk_arch *arch = config->hparams.arch;
    config->biases = config->family->biases;
    if (gk_json_flag(r->root, "attention_bias", false) && !config->biases)
        config->biases = arch->optional_biases & ~feed_forward;
    if (gk_json_flag(r->root, "mlp_bias", false))
        config->biases |= arch->optional_biases & feed_forward;
    /* GPT-NeoX lets a model do without the biases that its GGUF form requires. */
    config->unbiased =
        config->family->unbiased || (arch->biases & config->biases && !gk_json_flag(r->root, "attention_bias", true));
}

static gk_status read_config(reader *r) {
    choose_family(r);
    GK_TRY(r->status);
    const gk_checkpoint_family *family = r->config->family;
    gk_hparams *h = &r->config->hparams;
    h->arch = gk_arch_by_name(gk_cstr(family->arch));
    check_settings(r);
    read_sizes(r, family, h);
    h->eps = (float)number_in(r, r->root, "rms_norm_eps|layer_norm_eps|layer_norm_epsilon|norm_eps", family->eps, 1);
    if (h->arch->positions == GK_POSITIONS_ALIBI) {
        h->alibi_max = (float)real(r, "attn_config.alibi_bias_max", 8);
        h->clamp = (float)real(r, "attn_config.clip_qkv", 0);
    } else if (h->arch->positions != GK_POSITIONS_LEARNED) {
        read_rope(r, family, h);
    }
    read_context(r, family, h);
    h->parallel_residual = gk_json_flag(r->root, "use_parallel_residual", family->parallel_residual);
    r->config->tied = gk_json_flag(r->root, "tie_word_embeddings|tied_embeddings", family->tied);
    read_biases(r, r->config);
    return r->status;
}

gk_status gk_config_read(gk_plan *plan, const char *path, gk_config *out, gk_error *err) {
    *out = (gk_config){.path = path};
    reader r = {.plan = plan, .config = out, .err = err};
    gk_arena scratch = {0};
    gk_status status = gk_json_load(plan, &scratch, path, &r.root, err);
    if (status == GK_OK)
        status = gk_error_within(err, read_config(&r), path);
    gk_arena_free(&scratch);
    return status;
}
