/* Reading config.json as transformers 5 does, in the spellings of its older versions too, and Meta's params.json. The
 * tensors' shapes confirm most sizes, so one list of keys serves all families for those. */
#include "convert/config.h"

#include <math.h>

#include "convert/reader.h"

typedef gk_config_reader reader;

/* A number that no shape confirms, from the family's `own` keys. If the file has it only under `other` keys, then
 * transformers uses the default, and which of the two was meant cannot be told. */
static double own_number(reader *r, const char *own, const char *other, double fallback, double max) {
    gk_str key;
    if (gk_config_has(r, own) || !gk_json_find(r->s.root, other, &key))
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
        for (const char *keys = settings[i][0]; *keys;) {
            gk_str key = gk_arena_str(&r->plan->arena, gk_take_word(&keys, "|"));
            if (!gk_family_lists(r->family->own, key))
                gk_setting_require(&r->s, key.ptr, settings[i][1]);
        }
    static const char *const always_on[] = {"is_causal", "causal", "scale_attn_weights"};
    for (size_t i = 0; i < GK_COUNT(always_on); i++)
        if (!r->h->arch->encoder && !gk_setting_flag(&r->s, always_on[i], true))
            gk_setting_require(&r->s, always_on[i], "true");
    static const char *const groups[] = {"attn_config", "ffn_config", "ffn_config.ffn_act_fn"};
    for (size_t i = 0; i < GK_COUNT(groups); i++)
        gk_setting_typed(&r->s, groups[i], json_type_object);
}

static void check_activation(reader *r) {
    const char *own = r->family->keys->activation,
               *keys = gk_config_has(r, own) ? own : "hidden_act|activation_function";
    gk_feed_forward kind = r->h->arch->feed_forward;
    gk_setting_require(&r->s, keys,
                       kind == GK_FFN_RELU_SQUARED ? "\"relu2\""
                       : kind == GK_FFN_SWIGLU || kind == GK_FFN_CLAMPED_SWIGLU
                           ? "\"silu\"|\"swish\""
                           : "\"gelu_new\"|\"gelu_pytorch_tanh\"|\"gelu_python_tanh\"|\"gelu_fast\"|"
                             "\"gelu_accurate\"|\"gelu\"|\"gelu_python\"");
    gk_str name = gk_json_text(r->s.root, own);
    if (name.len ? gk_str_is(name, "gelu") || gk_str_is(name, "gelu_python") : r->family->erf_gelu)
        gk_plan_note(r->plan, "the model's exact GELU becomes the tanh form, which differs by at most 0.0005");
}

static void read_packing(reader *r) {
    gk_settings *s = &r->s;
    json_object *quantization = gk_json_get(s->root, "quantization_config|quantization|quantization_args");
    json_object *block = gk_json_get(quantization, "weight_block_size");
    gk_str method = gk_json_text(quantization, "quant_method");
    if (!quantization)
        return;
    r->config->packing = gk_str_is(method, "fp8") ? GK_PACKED_FP8 : gk_str_is(method, "mxfp4") ? GK_PACKED_MXFP4 : 0;
    if (!r->config->packing)
        GK_REFUSE(s, GK_ERR_UNSUPPORTED,
                  "the checkpoint is already quantized (%.200s); convert the original, in F32, F16, BF16, FP8 or MXFP4",
                  method.len ? method.ptr : "by an unnamed method");
    int64_t rows = gk_json_index(gk_json_at(block, 0)), columns = gk_json_index(gk_json_at(block, 1));
    if (block && (GK_MIN(rows, columns) < 1 || GK_MAX(rows, columns) > GK_MAX_SIZE))
        GK_REFUSE(s, GK_ERR_FORMAT, "weight_block_size must be two numbers above 0; correct it");
    r->config->block_rows = block ? (uint32_t)rows : 0;
    r->config->block_columns = block ? (uint32_t)columns : 0;
}

/* Turns to the settings of a multimodal checkpoint's language model, and returns its type. */
static gk_str enter_text_config(reader *r, gk_str type) {
    if (!gk_family_lists("gemma3 gemma4 mistral3 muse_glimmer qwen3_5 qwen3_5_moe qwen3_vl", type))
        return type;
    json_object *text = gk_setting_typed(&r->s, "text_config", json_type_object);
    json_object *tied = gk_json_get(r->s.root, "tie_word_embeddings");
    r->config->multimodal = true;
    if (text) {
        r->s.root = text;
        if (tied)
            gk_config_set(r, "tie_word_embeddings", json_object_get(tied));
    }
    gk_str inner = gk_json_text(text, "model_type");
    return inner.len && !gk_str_is(inner, type.ptr) ? inner : gk_arena_printf(&r->plan->arena, "%s_text", type.ptr);
}

static void choose_family(reader *r) {
    read_packing(r);
    gk_str type = enter_text_config(r, gk_json_str(gk_setting_typed(&r->s, "model_type", json_type_string)));
    if (gk_str_is(type, "phi") && !gk_config_has(r, "hidden_size") && gk_config_has(r, "n_embd"))
        type = gk_cstr("phi-msft"); /* Microsoft's own layout had this name too, before transformers took it. */
    if (!type.len && gk_config_has(r, "dim"))
        r->family = &gk_meta_family;
    else if (!(r->family = gk_checkpoint_family_by_type(type)))
        GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED, "the architecture (model_type) \"%.*s\" is not supported; supported: %s",
                  GK_STR_ARG(type), gk_checkpoint_family_names(&r->plan->arena));
}

/* ---- Sizes */

static void read_heads(reader *r, gk_hparams *h) {
    gk_settings *s = &r->s;
    h->heads = gk_setting_count(s, r->family->keys->heads, GK_REQUIRED, GK_MAX_HEADS);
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
    double multiple = gk_setting_count(s, "multiple_of", 256, GK_MAX_SIZE);
    return ceil(floor(floor(8.0 * width / 3) * gk_setting_number(s, "ffn_dim_multiplier", 1, GK_MAX_SIZE)) / multiple) *
           multiple;
}

static void read_sizes(reader *r, gk_hparams *h) {
    gk_settings *s = &r->s;
    h->width = gk_setting_count(s, "hidden_size|n_embd|d_model|dim", GK_REQUIRED, GK_MAX_SIZE);
    h->layers = gk_setting_count(s, "num_hidden_layers|n_layer|n_layers", GK_REQUIRED, GK_MAX_LAYERS);
    read_heads(r, h);
    double ffn = r->family == &gk_meta_family
                     ? meta_ffn(s, h->width)
                     : floor(gk_setting_number(s, "expansion_ratio", 4, GK_MAX_SIZE) * h->width);
    h->ffn = gk_setting_count(s, "intermediate_size|n_inner|hidden_dim|ffn_config.ffn_hidden_size",
                              ffn >= 1 ? ffn : GK_REQUIRED, GK_MAX_SIZE);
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
               gk_setting_count(s, "max_window_layers", gk_config_has(r, "max_window_layers") ? 0 : 28, GK_MAX_SIZE) <
                   r->h->layers;
    /* Mistral has no such switch. Other models have no window, but transformers' cache applies one that is stated. */
    return r->family->window || gk_setting_flag(s, "use_sliding_window", true);
}

static void read_context(reader *r, gk_hparams *h) {
    gk_settings *s = &r->s;
    h->context = gk_setting_count(s, "max_position_embeddings|n_positions|max_seq_len|max_sequence_length|n_ctx", 0,
                                  GK_MAX_CONTEXT);
    if (gk_config_has(r, "rope_scaling.factor")) /* Vicuna 16k keeps the unscaled length in the usual key. */
        h->context = gk_setting_count(s, "max_sequence_length", h->context, GK_MAX_CONTEXT);
    if (!h->context) {
        h->context = assumed_context(r);
        gk_plan_note(r->plan, "%s gives no context length: assumed %u; add max_seq_len to it to say otherwise",
                     gk_path_name(r->config->path), h->context);
    }
    r->context = h->context;
    if (gk_family_has_layer_kinds(r->family, h->arch) || !has_sliding_layer(r) ||
        gk_setting_is_null(s, "sliding_window"))
        return;
    uint32_t window = gk_setting_count(s, "sliding_window", r->family->window, GK_MAX_CONTEXT);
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
    double factor = gk_setting_number(&r->s, "rope_scaling_factor", llama_3_2 ? 32 : 8, GK_MAX_SIZE);
    gk_plan_note(r->plan, "use_scaled_rope: Llama 3 scaling by %g; set rope_scaling_factor for another", factor);
    scale_as_llama3(r, factor, 1, gk_setting_number(&r->s, "rope_high_freq_factor", 4, GK_MAX_SIZE), 8192);
}

static double scaling_number(reader *r, const char *key) {
    return gk_setting_number(&r->s, gk_rope_setting(r, key, ""), GK_REQUIRED, GK_MAX_CONTEXT);
}

static gk_str rope_type(reader *r) {
    const char *keys = gk_rope_setting(r, "rope_type", gk_rope_setting(r, "type", ""));
    gk_str type = gk_json_str(gk_setting_typed(&r->s, keys, json_type_string));
    if (gk_config_has(r, "yarn"))
        GK_REFUSE(&r->s, GK_ERR_UNSUPPORTED, "\"yarn\" is not supported in this layout; convert the Hugging Face one");
    /* Phi-3's had two other names at first. */
    return gk_family_lists(r->family->other_ropes, gk_cstr("su")) && gk_family_lists("su yarn", type)
               ? gk_cstr("longrope")
               : type;
}

static void read_rope_scaling(reader *r) {
    gk_settings *s = &r->s;
    gk_str type = rope_type(r);
    const char *others = r->family->other_ropes;
    r->rope_type = type.ptr;
    if (gk_str_is(type, "linear")) {
        r->h->rope_factor = (float)scaling_number(r, "factor");
    } else if (gk_str_is(type, "llama3") && r->h->arch->rope_freqs && gk_family_lists(others, type)) {
        double factor = scaling_number(r, "factor"), low = scaling_number(r, "low_freq_factor");
        double high = scaling_number(r, "high_freq_factor");
        scale_as_llama3(r, factor, low, high, gk_rope_original_context(r));
    } else if (gk_str_is(type, "proportional") && gk_family_lists(others, type)) {
        gk_setting_require(s, gk_rope_setting(r, "factor", ""), "1");
    } else if (gk_str_is(type, "yarn") || gk_family_lists(others, type)) {
        return; /* Their keys follow the others. */
    } else if (type.len ? !gk_str_is(type, "default") : gk_config_has(r, gk_rope_setting(r, "factor", ""))) {
        GK_REFUSE(s, GK_ERR_UNSUPPORTED, "RoPE scaling of type \"%.*s\" is not supported; supported: linear yarn %s",
                  GK_STR_ARG(type), others ? others : "");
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
    if (r->family->local_rope_base) {
        gk_setting_require(&r->s, "rope_parameters.rope_type|rope_parameters.type|rope_parameters.rope_theta", "null");
        group = old ? group : "rope_parameters.full_attention";
    }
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
    r->rope_group = rope_group(r);
    const char *fraction = gk_rope_setting(r, "partial_rotary_factor", family->keys->rope_fraction);
    const char *base =
        family->local_rope_base ? "rope_parameters.full_attention.rope_theta|rope_theta" : family->keys->rope_base;
    if (family->rope_fraction > 0) {
        h->rope_dims = (uint32_t)(h->head_size * own_number(r, fraction, FRACTION_KEYS, family->rope_fraction, 1));
    } else {
        if (!gk_str_is(rope_type(r), "proportional"))
            gk_setting_require(&r->s, fraction, "1");
        h->rope_dims = h->head_size;
    }
    h->rope_base = (float)own_number(r, gk_rope_setting(r, "rope_theta", base), BASE_KEYS,
                                     family->rope_base ? family->rope_base : 1e4, GK_MAX_REAL);
    read_rope_scaling(r);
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
        h->alibi_max = (float)gk_setting_number(&r->s, "attn_config.alibi_bias_max", 8, GK_MAX_REAL);
        h->clamp = (float)gk_setting_number(&r->s, "attn_config.clip_qkv", 0, GK_MAX_REAL);
    } else if (gk_arch_rotates(h->arch)) {
        (r->family->rope_dims ? read_fixed_rope : read_rope)(r, h);
        if (h->rope_dims == 0 || h->rope_dims % 2)
            GK_REFUSE(&r->s, GK_ERR_FORMAT,
                      "RoPE rotates pairs, not %u of a head's %u values; correct rotary_dim or partial_rotary_factor",
                      h->rope_dims, h->head_size);
    }
}

/* ---- Biases */

static void read_biases(reader *r, gk_config *config) {
    const gk_roles feed_forward = 1u << GK_ROLE_FFN_GATE | 1u << GK_ROLE_FFN_UP | 1u << GK_ROLE_FFN_DOWN;
    const gk_checkpoint_family *family = r->family;
    const gk_arch *arch = r->h->arch;
    config->biases = arch->biases | family->biases;
    config->zero_biases = family->unbiased ? family->biases : 0;
    if (family->switched_biases) {
        gk_roles attention = family->switched_biases & ~feed_forward;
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
    gk_config_complete(r);
    if (family->prepare)
        family->prepare(r);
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
    r->config->needed = family->needed;
    r->config->draft_layers = gk_setting_count(&r->s, "num_nextn_predict_layers|num_mtp_layers", 0, GK_MAX_LAYERS);
    r->kinds = GK_NEW(&r->plan->arena, gk_layer_kind, h->layers);
    GK_TRY(gk_arena_check(&r->plan->arena, r->s.err));
    GK_TRY(r->s.status);

    gk_hparams_write(&r->plan->meta, h);
    gk_config_put_rope(r);
    gk_config_put_keys(r);
    if (family->finish)
        family->finish(r);
    GK_TRY(gk_arena_check(&r->plan->arena, r->s.err));
    return r->s.status;
}

gk_status gk_config_read(gk_plan *plan, const char *path, gk_config *out, gk_error *err) {
    *out = (gk_config){.path = path, .query_factor = 1};
    reader r = {.s.err = err, .plan = plan, .config = out, .h = &out->hparams, .rope_type = ""};
    gk_arena scratch = {0};
    gk_status status = gk_json_load(plan, &scratch, path, &r.s.root, err);
    if (status == GK_OK)
        status = gk_error_within(err, read_config(&r, r.h), path);
    gk_arena_free(&scratch);
    GK_TRY(status);
    /* Reading the keys back checks them, and gives the shapes that the runtime will expect. */
    return gk_hparams_read_keys(plan, out->hparams.vocab, &out->hparams, err);
}
