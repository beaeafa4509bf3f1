/* An architecture's keys. */
#include <math.h>
#include <stdio.h>

#include "format/limits.h"
#include "model/arch.h"

enum { MOST_WIDTH = 1 << 24, MOST_HEADS = 1 << 12, MOST_EXPERTS = 1 << 12, MOST_TAPS = 16, MOST_STATE = 1 << 10 };

gk_str gk_arch_name(const gk_meta *meta) {
    return gk_meta_string(meta, "general.architecture");
}

gk_key_text gk_arch_key(const gk_meta *meta, const char *key) {
    gk_key_text full;
    gk_str arch = key[0] == '.' ? gk_arch_name(meta) : gk_cstr("");
    snprintf(full.text, sizeof full.text, "%.*s%s", GK_STR_ARG(arch), key);
    return full;
}

static const char *eps_key(const gk_arch *arch) {
    return arch->layer_norm ? ".attention.layer_norm_epsilon" : ".attention.layer_norm_rms_epsilon";
}

/* The first failure is kept and later reads give their fallbacks, so a run of reads needs one check. */
typedef struct {
    const gk_plan *plan;
    const gk_arch *arch;
    uint32_t blocks; /* Layers, with those for drafts. */
    gk_status status;
    gk_error *err;
} reader;

#define complain(r, code, format, ...)                                                                                 \
    ((r)->status = (r)->status ? (r)->status : gk_fail((r)->err, code, "%s: " format, (r)->plan->path, __VA_ARGS__))

static const gk_value *find(reader *r, const char *suffix, gk_value_type type, bool required) {
    gk_key_text key = gk_arch_key(&r->plan->meta, suffix);
    const gk_value *value = gk_meta_get(&r->plan->meta, key.text);
    if (!value && required)
        complain(r, GK_ERR_FORMAT, "key %s is missing; try an upgrade, or add that key", key.text);
    else if (value && value->type == GK_ARRAY)
        complain(r, GK_ERR_UNSUPPORTED, "key %s differs by layer, which ggkit does not run", key.text);
    else if (value && value->type != type)
        complain(r, GK_ERR_FORMAT, "key %s is %s instead of %s; upgrade it first", key.text,
                 gk_value_type_name(value->type), gk_value_type_name(type));
    return value && value->type == type ? value : NULL;
}

/* A `fallback` of 0 makes the key required. The result is never 0. */
static uint32_t read_count(reader *r, const char *suffix, uint32_t fallback, uint32_t most) {
    const gk_value *value = find(r, suffix, GK_U32, fallback == 0);
    uint64_t count = value ? value->u : GK_MAX(fallback, 1);
    if (count >= 1 && count <= most)
        return (uint32_t)count;
    complain(r, GK_ERR_LIMIT, "%s is %u, outside the limits of 1 to %u; check the file's keys",
             gk_arch_key(&r->plan->meta, suffix).text, (unsigned)count, most);
    return 1;
}

/* A negative `fallback` makes the key required. */
static float read_real(reader *r, const char *suffix, float fallback) {
    const gk_value *value = find(r, suffix, GK_F32, fallback < 0);
    if (value && !(isfinite(value->f) && value->f >= 0))
        complain(r, GK_ERR_FORMAT, "%s is %g; correct that value", gk_arch_key(&r->plan->meta, suffix).text, value->f);
    return value ? (float)value->f : fallback;
}

/* As read_count, for a key that may be 0 or absent. */
static uint32_t read_or_none(reader *r, const char *suffix, uint32_t most) {
    const gk_value *value = find(r, suffix, GK_U32, false);
    return value && value->u ? read_count(r, suffix, 0, most) : 0;
}

static bool read_flag(reader *r, const char *suffix, bool fallback) {
    const gk_value *value = find(r, suffix, GK_BOOL, false);
    return value ? value->u : fallback;
}

/* Empty unless the key is an array, which must have a whole number up to `most` for each layer. */
static gk_by_layer read_array(reader *r, const char *suffix, uint32_t most) {
    gk_key_text key = gk_arch_key(&r->plan->meta, suffix);
    const gk_value *array = gk_meta_get(&r->plan->meta, key.text);
    if (!array || array->type != GK_ARRAY)
        return (gk_by_layer){0};
    bool valid = array->array.count >= r->blocks;
    for (size_t i = 0; valid && i < r->blocks; i++) {
        gk_value item = gk_value_item(array, i);
        int64_t number = (int64_t)item.u;
        valid = (item.type == GK_BOOL || gk_value_int(&item, &number)) && number >= 0 && number <= most;
    }
    if (!valid)
        complain(r, GK_ERR_FORMAT, "%s lacks a number from 0 to %u for each layer; check the file's keys", key.text,
                 most);
    return (gk_by_layer){array->array.type, valid ? array->array.items : NULL};
}

/* As read_count. If the key differs by layer, that fills *array, and the result is the largest. */
static uint32_t read_by_layer(reader *r, const char *suffix, uint32_t fallback, uint32_t most, gk_by_layer *array) {
    uint32_t largest = 1;
    if (!(*array = read_array(r, suffix, most)).items)
        return read_count(r, suffix, fallback, most);
    for (size_t i = 0; i < r->blocks; i++)
        largest =
            GK_MAX(largest,
                   (uint32_t)gk_value_item(gk_meta_get(&r->plan->meta, gk_arch_key(&r->plan->meta, suffix).text), i).u);
    return largest;
}

static uint32_t read_head_size(reader *r, const char *keys, const char *values, uint32_t fallback) {
    uint32_t size = read_count(r, keys, fallback, GK_MAX_HEAD_SIZE);
    if (size % 2 || (read_count(r, values, size, GK_MAX_HEAD_SIZE) != size && r->arch->mixer != GK_MIXER_LATENT))
        complain(r, GK_ERR_UNSUPPORTED,
                 "its key heads have %u values; ggkit needs an even number, and the same for values", size);
    return size;
}

static uint32_t read_rope_dims(reader *r, const char *suffix, uint32_t fallback, uint32_t head_size) {
    uint32_t dims = read_count(r, suffix, fallback, head_size);
    if (dims % 2 || (!r->arch->partial_rope && dims != head_size))
        complain(r, GK_ERR_FORMAT, "a %s model cannot rotate %u of a head's %u values; check its rope keys",
                 r->arch->name, dims, head_size);
    return dims;
}

static float read_positive(reader *r, const char *suffix, float fallback) {
    float value = read_real(r, suffix, fallback);
    if (value == 0)
        complain(r, GK_ERR_FORMAT, "%s is 0; correct that value", gk_arch_key(&r->plan->meta, suffix).text);
    return value;
}

/* Whether the pairs are shared out among an image's axes. For text, all axes have the same position. */
static bool has_rope_sections(const reader *r) {
    const gk_value *sections =
        gk_meta_get(&r->plan->meta, gk_arch_key(&r->plan->meta, ".rope.dimension_sections").text);
    bool found = sections && sections->type == GK_ARRAY && sections->array.count >= 2;
    for (size_t i = 0; found && i < 2; i++) {
        gk_value item = gk_value_item(sections, i);
        int64_t pairs;
        found = gk_value_int(&item, &pairs) && pairs > 0;
    }
    return found;
}

static void read_rope(reader *r, gk_hparams *h) {
    h->rope_dims = read_rope_dims(r, ".rope.dimension_count", h->head_size, h->head_size);
    h->rope_base = read_positive(r, ".rope.freq_base", 10000);
    h->rope_factor = read_real(r, ".rope.scaling.factor", read_real(r, ".rope.scale_linear", 1));
    h->scaling.gain = read_positive(r, ".rope.scaling.attn_factor", 1);
    h->scaling.original_context = read_or_none(r, ".rope.scaling.original_context_length", INT32_MAX);
    h->sectioned = r->arch->sections_make_halves && has_rope_sections(r);
    h->temperature = read_real(r, ".attention.temperature_scale", 0);
    h->temperature_length = read_or_none(r, ".attention.temperature_length", INT32_MAX);
    const gk_value *type = find(r, ".rope.scaling.type", GK_STRING, false);
    gk_str scaling = type ? type->s : gk_cstr("linear");
    if (gk_str_is(scaling, "none") || gk_str_is(scaling, "longrope"))
        h->rope_factor = 1;
    else if (!(h->scaling.yarn = gk_str_is(scaling, "yarn")) && !gk_str_is(scaling, "linear"))
        complain(r, GK_ERR_UNSUPPORTED,
                 "it uses %.*s RoPE scaling, and ggkit runs linear, Llama 3, YaRN and LongRoPE scaling only",
                 GK_STR_ARG(scaling));
    if ((h->scaling.yarn || h->temperature) && !h->scaling.original_context)
        h->scaling.original_context = h->context;
    if (h->scaling.yarn) {
        h->scaling.beta_fast = read_positive(r, ".rope.scaling.yarn_beta_fast", 32);
        h->scaling.beta_slow = read_positive(r, ".rope.scaling.yarn_beta_slow", 1);
        h->scaling.log_multiplier = read_real(r, ".rope.scaling.yarn_log_multiplier", 0);
        h->scaling.unrounded = !read_flag(r, ".rope.scaling.yarn_truncate", true);
    }
    if (r->arch->nope == GK_NOPE_EVERY_FOURTH)
        h->by_layer.rotates = read_array(r, ".attention.rope_pattern", 1);
}

static void read_window(reader *r, gk_hparams *h) {
    const char *pattern = ".attention.sliding_window_pattern";
    const gk_value *size = find(r, ".attention.sliding_window", GK_U32, false);
    h->window.size = size ? read_or_none(r, ".attention.sliding_window", INT32_MAX) : r->arch->window.size;
    if (!(h->by_layer.is_local = read_array(r, pattern, 1)).items)
        h->window.period =
            find(r, pattern, GK_U32, false) ? read_or_none(r, pattern, GK_MAX_LAYERS) : r->arch->window.period;
    h->window.head_size = read_head_size(r, ".attention.key_length_swa", ".attention.value_length_swa", h->head_size);
    h->window.rope_dims =
        read_rope_dims(r, ".rope.dimension_count_swa",
                       h->window.head_size == h->head_size ? h->rope_dims : h->window.head_size, h->window.head_size);
    h->window.rope_base =
        read_positive(r, ".rope.freq_base_swa", r->arch->window.rope_base ? r->arch->window.rope_base : h->rope_base);
}

static void read_experts(reader *r, gk_hparams *h) {
    const gk_arch *arch = r->arch;
    if (!arch->experts.gating)
        complain(r, GK_ERR_UNSUPPORTED, "it has experts, which ggkit does not run in a %s model", arch->name);
    h->experts.used = read_count(r, ".expert_used_count", 0, h->experts.count);
    h->experts.width = read_or_none(r, ".expert_feed_forward_length", MOST_WIDTH / h->experts.used);
    if (!h->experts.width)
        h->experts.width = GK_MAX(arch->experts.split_width ? h->ffn / h->experts.used : h->ffn, 1);
    h->experts.dense_layers = read_or_none(r, ".leading_dense_block_count", GK_MAX_LAYERS);
    if (arch->experts.shared &&
        !(h->experts.shared_width = read_or_none(r, ".expert_shared_feed_forward_length", MOST_WIDTH)))
        h->experts.shared_width =
            arch->experts.shared_gate ? h->ffn : h->experts.width * read_or_none(r, ".expert_shared_count", 64);
    uint32_t gating = arch->experts.fixed_gating ? 0 : read_or_none(r, ".expert_gating_func", GK_GATING_SIGMOID);
    /* The first files of GLM-4.7-Flash lack the key, and can be told from DeepSeek V2's only by their sizes. */
    if (!gating && arch->mixer == GK_MIXER_LATENT && h->vocab == 154880 && (h->layers == 47 || h->layers == 48))
        gating = GK_GATING_SIGMOID;
    h->experts.gating = gating ? (gk_gating)gating : arch->experts.gating;
    h->experts.normed = arch->experts.always_normed || read_flag(r, ".expert_weights_norm", false);
    h->experts.scale = read_real(r, ".expert_weights_scale", 0);
    uint32_t groups = read_or_none(r, ".expert_group_count", h->experts.count);
    h->experts.groups = groups ? groups : 1;
    h->experts.groups_used =
        h->experts.groups > 1 ? read_count(r, ".expert_group_used_count", 0, h->experts.groups) : 1;
    uint32_t in_group = h->experts.count / h->experts.groups;
    if (h->experts.count % h->experts.groups || h->experts.used > in_group * h->experts.groups_used ||
        (h->experts.groups > 1 && in_group < 2))
        complain(r, GK_ERR_FORMAT, "its %u experts do not fall into %u groups; check the file's keys", h->experts.count,
                 h->experts.groups);
    if (read_or_none(r, ".moe_latent_size", MOST_WIDTH))
        complain(r, GK_ERR_UNSUPPORTED, "it sets %s, which ggkit does not run", "moe_latent_size");
}

static void read_mixer(reader *r, gk_hparams *h) {
    gk_mixer mixer = r->arch->mixer;
    if (mixer == GK_MIXER_SHORT_CONV)
        h->ssm.taps = read_count(r, ".shortconv.l_cache", 0, MOST_TAPS);
    if (mixer == GK_MIXER_DELTA_NET || mixer == GK_MIXER_MAMBA2) {
        h->ssm.taps = read_count(r, ".ssm.conv_kernel", 0, MOST_TAPS);
        h->ssm.heads = read_count(r, ".ssm.time_step_rank", 0, MOST_HEADS);
        h->ssm.groups = read_count(r, ".ssm.group_count", 0, h->ssm.heads);
        h->ssm.state = read_count(r, ".ssm.state_size", 0, MOST_STATE);
        h->ssm.inner = read_count(r, ".ssm.inner_size", 0, MOST_WIDTH);
        if (h->ssm.heads % h->ssm.groups || h->ssm.inner % h->ssm.heads ||
            (mixer == GK_MIXER_DELTA_NET && h->ssm.inner != h->ssm.heads * h->ssm.state))
            complain(r, GK_ERR_FORMAT, "its %s keys do not agree; check the file's keys", "ssm");
    }
    if (mixer == GK_MIXER_DELTA_NET) {
        h->attention_interval = read_count(r, ".full_attention_interval", 4, GK_MAX_LAYERS);
        h->by_layer.is_recurrent = read_array(r, ".attention.recurrent_layers", 1);
    }
    if (mixer == GK_MIXER_LATENT) {
        if (!find(r, ".attention.key_length_mla", GK_U32, false))
            complain(r, GK_ERR_UNSUPPORTED, "it keeps %s whole, as early files did; convert the model again",
                     "attn_kv_b");
        h->latent.query_rank = read_or_none(r, ".attention.q_lora_rank", MOST_WIDTH);
        h->latent.rank = read_count(r, ".attention.kv_lora_rank", 0, GK_MAX_HEAD_SIZE);
        h->latent.key_size = read_count(r, ".attention.key_length_mla", 0, GK_MAX_HEAD_SIZE);
        h->latent.value_size = read_count(r, ".attention.value_length_mla", 0, GK_MAX_HEAD_SIZE);
        if (h->head_size != h->latent.rank + h->rope_dims || h->latent.key_size <= h->rope_dims)
            complain(r, GK_ERR_FORMAT, "its %s keys do not agree; check the file's keys", "attention");
    }
}

static void read_scales(reader *r, gk_hparams *h) {
    const gk_arch *arch = r->arch;
    if (arch->keyed_scales) {
        h->embedding_scale = read_real(r, ".embedding_scale", 0);
        h->residual_scale = read_real(r, ".residual_scale", 0);
        h->score_scale = read_real(r, ".attention.scale", 0);
        h->logit_scale = 1 / read_positive(r, ".logit_scale", 1);
    }
    if (arch->logit_factor)
        h->logit_scale = read_positive(r, ".logit_scale", 1);
    if (arch->embedding.scaled)
        h->embedding_scale = sqrtf((float)h->width);
    if (arch->unscaled_scores || h->layers == arch->wide_scale_at)
        h->score_scale = arch->unscaled_scores ? 1 : sqrtf((float)h->heads / (float)h->width);
    if (arch->caps) {
        h->score_cap = arch->score_cap != 0 ? read_real(r, ".attn_logit_softcapping", arch->score_cap) : 0;
        h->logit_cap = read_real(r, ".final_logit_softcapping", arch->logit_cap);
    }
}

static void check_layers(reader *r, const gk_hparams *h) {
    for (int i = 0; r->status == GK_OK && i < (int)h->layers; i++) {
        gk_layer l = gk_layer_at(h, i), source = gk_layer_at(h, l.cache_layer);
        bool attends = l.mixer == GK_MIXER_ATTENTION || l.mixer == GK_MIXER_LATENT;
        if (attends && (l.heads == 0 || l.kv_heads == 0 || l.heads % l.kv_heads))
            complain(r, GK_ERR_FORMAT, "%u heads cannot share %u key heads; correct that value", l.heads, l.kv_heads);
        if ((!h->arch->one_branch && (!l.mixer || !(l.ffn || l.experts))) || source.kv_heads != l.kv_heads ||
            source.window != l.window)
            complain(r, GK_ERR_FORMAT, "its keys leave layer %d incomplete; check the file's keys", i);
    }
}

static void refuse_other_features(reader *r) {
    if (read_flag(r, ".attention.causal", !r->arch->encoder) == r->arch->encoder)
        complain(r, GK_ERR_UNSUPPORTED, "its attention is %s, unlike that of the %s models that ggkit runs",
                 r->arch->encoder ? "causal" : "not causal", r->arch->name);
    for (size_t i = 0; i < r->plan->meta.count; i++)
        if (gk_str_starts(r->plan->meta.entries[i].key, "prism.hadamard."))
            complain(r, GK_ERR_UNSUPPORTED, "its weights are %s (prism.hadamard), which ggkit does not run",
                     "rotated, as Bonsai's are");
}

static bool is_companion(const gk_meta *meta) {
    gk_str kind = gk_meta_string(meta, "general.type");
    return gk_str_is(kind, "adapter") || gk_str_is(kind, "imatrix");
}

gk_status gk_hparams_read_keys(const gk_plan *plan, uint32_t vocab, gk_hparams *out, gk_error *err) {
    gk_str name = gk_arch_name(&plan->meta), kind = gk_meta_string(&plan->meta, "general.type");
    if (is_companion(&plan->meta))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: this is an %.*s, not a model; use it in quantizing, as the %s",
                       plan->path, GK_STR_ARG(kind), gk_str_is(kind, "adapter") ? "lora" : "imatrix");
    if (name.len == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no general.architecture; check that it is a model", plan->path);
    const gk_arch *arch = gk_arch_by_name(name);
    if (!arch)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: its architecture is %.*s, which ggkit does not run; use llama.cpp",
                       plan->path, GK_STR_ARG(name));

    reader r = {.plan = plan, .arch = arch, .err = err};
    gk_hparams h = {.arch = arch, .rope_factor = 1, .parallel_residual = arch->norms == GK_NORMS_SHARED};
    refuse_other_features(&r);
    h.vocab = vocab;
    h.context = read_count(&r, ".context_length", 0, INT32_MAX);
    h.width = read_count(&r, ".embedding_length", 0, MOST_WIDTH);
    r.blocks = read_count(&r, ".block_count", 0, GK_MAX_LAYERS);
    h.draft_layers = read_or_none(&r, ".nextn_predict_layers", r.blocks - 1);
    h.layers = r.blocks = r.status == GK_OK ? r.blocks - h.draft_layers : 1;
    h.experts.count = read_or_none(&r, ".expert_count", MOST_EXPERTS);
    /* A model of experts alone need not give a dense width. */
    if (!h.experts.count || gk_meta_int(&plan->meta, gk_arch_key(&plan->meta, ".feed_forward_length").text, 1) != 0)
        h.ffn = read_by_layer(&r, ".feed_forward_length", h.experts.count > 0, MOST_WIDTH, &h.by_layer.ffn);
    h.eps = read_real(&r, eps_key(arch), arch->one_branch ? read_real(&r, ".attention.layer_norm_epsilon", 1e-5f) : -1);
    h.heads = read_by_layer(&r, ".attention.head_count", 0, MOST_HEADS, &h.by_layer.heads);
    h.kv_heads = read_by_layer(&r, ".attention.head_count_kv", h.heads, MOST_HEADS, &h.by_layer.kv_heads);
    h.head_size = read_head_size(&r, ".attention.key_length", ".attention.value_length", GK_MAX(h.width / h.heads, 1));
    if (gk_arch_rotates(arch) &&
        (arch->nope != GK_NOPE_UNLESS_FINETUNED || read_flag(&r, ".rope.scaling.finetuned", true)))
        read_rope(&r, &h);
    if (arch->positions == GK_POSITIONS_ALIBI) {
        h.alibi_max = arch->alibi_max ? arch->alibi_max : read_real(&r, ".attention.max_alibi_bias", 0);
        h.clamp = read_real(&r, ".attention.clamp_kqv", 0);
    }
    if (arch->window.period || arch->window.everywhere)
        read_window(&r, &h);
    if (h.experts.count)
        read_experts(&r, &h);
    read_mixer(&r, &h);
    read_scales(&r, &h);
    h.shared_cache_layers = arch->shared_caches ? read_or_none(&r, ".attention.shared_kv_layers", h.layers - 1) : 0;
    h.per_layer_width =
        arch->embedding.per_layer ? read_or_none(&r, ".embedding_length_per_layer_input", MOST_WIDTH / h.layers) : 0;
    h.pooling = (uint32_t)gk_meta_int(&plan->meta, gk_arch_key(&plan->meta, ".pooling_type").text, 0);
    h.token_types = (uint32_t)gk_meta_int(&plan->meta, "tokenizer.ggml.token_type_count", 2);
    check_layers(&r, &h);
    if (arch->keyed_residual) {
        const gk_value *parallel = find(&r, ".use_parallel_residual", GK_BOOL, true);
        h.parallel_residual = parallel && parallel->u;
    }
    *out = h;
    return r.status;
}

gk_status gk_hparams_read(const gk_plan *plan, gk_hparams *out, gk_error *err) {
    const gk_value *tokens = gk_meta_get(&plan->meta, "tokenizer.ggml.tokens");
    uint32_t vocab = tokens && tokens->type == GK_ARRAY ? (uint32_t)tokens->array.count : 0;
    if (vocab == 0 && gk_arch_by_name(gk_arch_name(&plan->meta)) && !is_companion(&plan->meta))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no vocabulary; take another file's tokenizer", plan->path);
    return gk_hparams_read_keys(plan, vocab, out, err);
}

void gk_hparams_write(gk_meta *meta, const gk_hparams *h) {
    const gk_arch *arch = h->arch;
    gk_meta_set_string(meta, "general.architecture", gk_cstr(arch->name));
    gk_meta_set_u32(meta, gk_arch_key(meta, ".context_length").text, h->context);
    gk_meta_set_u32(meta, gk_arch_key(meta, ".embedding_length").text, h->width);
    gk_meta_set_u32(meta, gk_arch_key(meta, ".block_count").text, h->layers);
    gk_meta_set_u32(meta, gk_arch_key(meta, ".feed_forward_length").text, h->ffn);
    gk_meta_set_u32(meta, gk_arch_key(meta, ".attention.head_count").text, h->heads);
    gk_meta_set_u32(meta, gk_arch_key(meta, ".attention.head_count_kv").text, h->kv_heads);
    if ((uint64_t)h->heads * h->head_size != h->width) {
        gk_meta_set_u32(meta, gk_arch_key(meta, ".attention.key_length").text, h->head_size);
        gk_meta_set_u32(meta, gk_arch_key(meta, ".attention.value_length").text, h->head_size);
    }
    gk_meta_set_f32(meta, gk_arch_key(meta, eps_key(arch)).text, h->eps);
    if (gk_arch_rotates(arch)) {
        gk_meta_set_u32(meta, gk_arch_key(meta, ".rope.dimension_count").text, h->rope_dims);
        gk_meta_set_f32(meta, gk_arch_key(meta, ".rope.freq_base").text, h->rope_base);
    }
    if (gk_arch_rotates(arch) && h->rope_factor != 0 && h->rope_factor != 1) {
        gk_meta_set_string(meta, gk_arch_key(meta, ".rope.scaling.type").text, gk_cstr("linear"));
        gk_meta_set_f32(meta, gk_arch_key(meta, ".rope.scaling.factor").text, h->rope_factor);
    }
    if (arch->positions == GK_POSITIONS_ALIBI)
        gk_meta_set_f32(meta, gk_arch_key(meta, ".attention.max_alibi_bias").text, h->alibi_max);
    if (h->clamp > 0)
        gk_meta_set_f32(meta, gk_arch_key(meta, ".attention.clamp_kqv").text, h->clamp);
    if (arch->keyed_residual)
        gk_meta_set_bool(meta, gk_arch_key(meta, ".use_parallel_residual").text, h->parallel_residual);
}
