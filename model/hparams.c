/* An architecture's keys. */
#include <math.h>
#include <stdio.h>

#include "format/limits.h"
#include "model/arch.h"

enum { MOST_WIDTH = 1 << 24, MOST_HEADS = 1 << 12 };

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
    return arch->rms_norm ? ".attention.layer_norm_rms_epsilon" : ".attention.layer_norm_epsilon";
}

static bool uses_rope(const gk_arch *arch) {
    return arch->positions == GK_POSITIONS_ROPE_ADJACENT || arch->positions == GK_POSITIONS_ROPE_HALVES;
}

static bool states_residual(const gk_arch *arch) {
    return strcmp(arch->name, "gptneox") == 0;
}

/* The first failure is kept and later reads give their fallbacks, so a run of reads needs one check. */
typedef struct {
    const gk_plan *plan;
    const gk_arch *arch;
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

static void read_heads(reader *r, gk_hparams *h) {
    h->heads = read_count(r, ".attention.head_count", 0, MOST_HEADS);
    h->kv_heads = read_count(r, ".attention.head_count_kv", h->heads, MOST_HEADS);
    h->head_size = read_count(r, ".attention.key_length", GK_MAX(h->width / h->heads, 1), GK_MAX_HEAD_SIZE);
    if (h->heads % h->kv_heads)
        complain(r, GK_ERR_FORMAT, "%u heads cannot share %u key heads; correct that value", h->heads, h->kv_heads);
    if (h->head_size % 2 || read_count(r, ".attention.value_length", h->head_size, GK_MAX_HEAD_SIZE) != h->head_size)
        complain(r, GK_ERR_UNSUPPORTED,
                 "its key heads have %u values; ggkit needs an even number, and the same for values", h->head_size);
}

static void read_rope(reader *r, gk_hparams *h) {
    h->rope_dims = read_count(r, ".rope.dimension_count", h->head_size, h->head_size);
    h->rope_base = read_real(r, ".rope.freq_base", 10000);
    h->rope_factor = read_real(r, ".rope.scaling.factor", read_real(r, ".rope.scale_linear", 1));
    if (h->rope_dims % 2 || h->rope_base == 0 || (h->arch->rms_norm && h->rope_dims != h->head_size))
        complain(r, GK_ERR_FORMAT,
                 "a %s model cannot rotate %u of a head's %u values with base %g; check its rope keys", h->arch->name,
                 h->rope_dims, h->head_size, h->rope_base);
    const gk_value *scaling = find(r, ".rope.scaling.type", GK_STRING, false);
    if (scaling && gk_str_is(scaling->s, "none"))
        h->rope_factor = 1;
    else if (scaling && !gk_str_is(scaling->s, "linear"))
        complain(r, GK_ERR_UNSUPPORTED, "it uses %.*s RoPE scaling, and ggkit runs linear and Llama 3 scaling only",
                 GK_STR_ARG(scaling->s));
    if (read_real(r, ".rope.scaling.attn_factor", 1) != 1)
        complain(r, GK_ERR_UNSUPPORTED, "it sets %s, which ggkit does not run", "rope.scaling.attn_factor");
}

static void refuse_other_features(reader *r) {
    const gk_value *causal = find(r, ".attention.causal", GK_BOOL, false);
    if (causal && !causal->u)
        complain(r, GK_ERR_UNSUPPORTED, "its attention is not %s, so it is no text generator", "causal");
    if (gk_meta_int(&r->plan->meta, gk_arch_key(&r->plan->meta, ".expert_count").text, 0) > 0)
        complain(r, GK_ERR_UNSUPPORTED, "it is a %s, which ggkit can upgrade and quantize but not run",
                 "mixture of experts");
}

gk_status gk_hparams_read(const gk_plan *plan, gk_hparams *out, gk_error *err) {
    gk_str name = gk_arch_name(&plan->meta), kind = gk_meta_string(&plan->meta, "general.type");
    if (gk_str_is(kind, "adapter") || gk_str_is(kind, "imatrix"))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: this is an %.*s, not a model; use it in quantizing, as the %s",
                       plan->path, GK_STR_ARG(kind), gk_str_is(kind, "adapter") ? "lora" : "imatrix");
    if (name.len == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no general.architecture; check that it is a model", plan->path);
    const gk_arch *arch = gk_arch_by_name(name);
    if (!arch)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: its architecture is %.*s, and ggkit runs %s", plan->path,
                       GK_STR_ARG(name), gk_arch_names());

    reader r = {.plan = plan, .arch = arch, .status = GK_OK, .err = err};
    const gk_value *tokens = gk_meta_get(&plan->meta, "tokenizer.ggml.tokens");
    gk_hparams h = {.arch = arch, .rope_factor = 1, .parallel_residual = !(arch->weights >> GK_ROLE_FFN_NORM & 1)};
    refuse_other_features(&r);
    h.vocab = tokens && tokens->type == GK_ARRAY ? (uint32_t)tokens->array.count : 0;
    if (h.vocab == 0)
        complain(&r, GK_ERR_FORMAT, "it has no %s; take another file's tokenizer", "vocabulary");
    h.context = read_count(&r, ".context_length", 0, INT32_MAX);
    h.width = read_count(&r, ".embedding_length", 0, MOST_WIDTH);
    h.layers = read_count(&r, ".block_count", 0, GK_MAX_LAYERS);
    h.ffn = read_count(&r, ".feed_forward_length", 0, MOST_WIDTH);
    h.eps = read_real(&r, eps_key(arch), -1);
    read_heads(&r, &h);
    if (uses_rope(arch))
        read_rope(&r, &h);
    if (arch->positions == GK_POSITIONS_ALIBI) {
        h.alibi_max = read_real(&r, ".attention.max_alibi_bias", 0);
        h.clamp = read_real(&r, ".attention.clamp_kqv", 0);
    }
    if (states_residual(arch)) {
        const gk_value *parallel = find(&r, ".use_parallel_residual", GK_BOOL, true);
        h.parallel_residual = parallel && parallel->u;
    }
    *out = h;
    return r.status;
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
    if (uses_rope(arch)) {
        gk_meta_set_u32(meta, gk_arch_key(meta, ".rope.dimension_count").text, h->rope_dims);
        gk_meta_set_f32(meta, gk_arch_key(meta, ".rope.freq_base").text, h->rope_base);
    }
    if (uses_rope(arch) && h->rope_factor != 0 && h->rope_factor != 1) {
        gk_meta_set_string(meta, gk_arch_key(meta, ".rope.scaling.type").text, gk_cstr("linear"));
        gk_meta_set_f32(meta, gk_arch_key(meta, ".rope.scaling.factor").text, h->rope_factor);
    }
    if (arch->positions == GK_POSITIONS_ALIBI)
        gk_meta_set_f32(meta, gk_arch_key(meta, ".attention.max_alibi_bias").text, h->alibi_max);
    if (h->clamp > 0)
        gk_meta_set_f32(meta, gk_arch_key(meta, ".attention.clamp_kqv").text, h->clamp);
    if (states_residual(arch))
        gk_meta_set_bool(meta, gk_arch_key(meta, ".use_parallel_residual").text, h->parallel_residual);
}
