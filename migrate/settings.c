/* Values that old files do not store: what known models used, and what the user says. */
#include <math.h>

#include "migrate/steps.h"

typedef struct known_model {
    const char *reason;
    float eps, rope_base;
    uint32_t context;
} known_model;

enum { CODE_LLAMA_VOCAB = 32016, CODE_LLAMA_ROPE_BASE = 1000000 };

static const known_model llama_1 = {"as in LLaMA 1, since this format is older than Llama 2", 1e-6f, 10000, 2048};
static const known_model open_llama = {"as in OpenLLaMA, which has this shape and its own vocabulary", 1e-6f, 10000,
                                       2048};
static const known_model code_llama = {"as in Code Llama, which has 32016 tokens", 1e-5f, CODE_LLAMA_ROPE_BASE, 16384};
static const known_model llama_2 = {"as in Llama 2, likely but not certain from the late n_mult", 1e-5f, 10000, 4096};
static const known_model ambiguous = {"ambiguous between LLaMA 1, Llama 2 and Code Llama Python", 5e-6f, 10000, 2048};
static const known_model unknown = {"as in LLaMA 1; this shape is no known model's", 1e-6f, 10000, 2048};

/* 7B and 13B have no values here: several models share those shapes. */
static const struct known_shape {
    uint32_t width, layers, heads, kv_heads, ffn;
    known_model model;
} known_shapes[] = {
    {4096, 32, 32, 32, 11008},
    {5120, 40, 40, 40, 13824},
    {3200, 26, 32, 32, 8640, {"as in OpenLLaMA 3B, which has this shape", 1e-6f, 10000, 2048}},
    {6656, 60, 52, 52, 17920, {"as in LLaMA 30B, which has this shape", 1e-6f, 10000, 2048}},
    {8192, 80, 64, 64, 22016, {"as in LLaMA 65B, which has this shape", 1e-5f, 10000, 2048}},
    {8192, 80, 64, 8, 28672, {"as in Llama 2 70B, which has this shape", 1e-5f, 10000, 4096}},
    {8192, 48, 64, 8, 22016, {"as in Code Llama 34B, which has this shape", 1e-5f, CODE_LLAMA_ROPE_BASE, 16384}},
};

static const struct known_shape *find_shape(const gk_hparams *hp) {
    for (const struct known_shape *s = known_shapes; s < known_shapes + GK_COUNT(known_shapes); s++)
        if (s->width == hp->width && s->layers == hp->layers && s->heads == hp->heads && s->kv_heads == hp->kv_heads &&
            s->ffn == hp->ffn)
            return s;
    return NULL;
}

/* By then the quantizer wrote ggjt v3, while the converter still wrote floats as v1. */
static bool may_postdate_llama_2(const gk_legacy *legacy) {
    const gk_plan *plan = legacy->plan;
    bool floats = gk_meta_int(&plan->meta, "ftype", 0) <= GK_TYPE_F16;
    return !strcmp(plan->origin.container, "ggjt") && (legacy->generation == 3 || (legacy->generation == 1 && floats));
}

static const known_model *recognise_llama(const gk_legacy *legacy, const gk_hparams *hp) {
    const struct known_shape *shape = find_shape(hp);
    if (!shape)
        return &unknown;
    if (shape->model.reason)
        return &shape->model;
    if (may_postdate_llama_2(legacy) && hp->vocab == CODE_LLAMA_VOCAB)
        return &code_llama;
    if (!gk_has_llama_vocab(legacy))
        return &open_llama;
    if (!may_postdate_llama_2(legacy))
        return &llama_1;
    return gk_meta_int(&legacy->plan->meta, "n_mult", 0) == 256 ? &ambiguous : &llama_2;
}

static void assume_number(gk_migration *m, const char *what, double value, const char *reason, const char *flag) {
    gk_assumed(m, (gk_assumption){what, gk_arena_printf(&m->plan->arena, "%.7g", value).ptr, reason, flag});
}

void gk_assume_settings(gk_migration *m, const gk_legacy *legacy, gk_hparams *hp) {
    static const known_model other = {"the only value that this family's old runtime knew", 1e-5f, 10000};
    const known_model *model = legacy->family == GK_FAMILY_LLAMA ? recognise_llama(legacy, hp) : &other;
    const gk_migrate_options *given = &m->request.options;
    hp->eps = model->eps;
    if (given->eps == 0)
        assume_number(m, "eps", hp->eps, model->reason, "--eps");
    if (hp->rope_dims)
        hp->rope_base = model->rope_base;
    if (hp->rope_dims && given->rope_freq_base == 0)
        assume_number(m, "RoPE base", hp->rope_base, model->reason, "--rope-freq-base");
    if (legacy->family != GK_FAMILY_LLAMA)
        return;
    hp->context = model->context;
    if (given->context_length == 0)
        assume_number(m, "context", hp->context, model->reason, "-c");
    if (given->rope_freq_scale == 0)
        assume_number(m, "RoPE scale", 1, "right for all but long-context fine-tunes", "--rope-freq-scale");
}

const char *gk_arch_key(gk_plan *plan, const char *suffix) {
    gk_str arch = gk_meta_string(&plan->meta, "general.architecture");
    return gk_arena_printf(&plan->arena, "%.*s.%s", GK_STR_ARG(arch), suffix).ptr;
}

void gk_assume_early_gguf_settings(gk_migration *m) {
    gk_plan *plan = m->plan;
    gk_hparams hp;
    if (m->request.options.rope_freq_base != 0 || gk_meta_get(&plan->meta, "llama.rope.freq_base") ||
        gk_hparams_read(plan, &hp, NULL) != GK_OK)
        return;
    const struct known_shape *shape = find_shape(&hp);
    if (!shape)
        return;
    const known_model *model = !shape->model.reason && hp.vocab == CODE_LLAMA_VOCAB ? &code_llama : &shape->model;
    if (model->rope_base == CODE_LLAMA_ROPE_BASE) {
        gk_meta_set_f32(&plan->meta, "llama.rope.freq_base", model->rope_base);
        assume_number(m, "RoPE base", model->rope_base, model->reason, "--rope-freq-base");
    }
}

/* ---- The user's values */

static gk_status check_gqa(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    int64_t heads = gk_meta_int(&plan->meta, gk_arch_key(plan, "attention.head_count"), 0);
    int64_t kv_heads = gk_meta_int(&plan->meta, gk_arch_key(plan, "attention.head_count_kv"), heads);
    if (m->request.gqa == 0 || kv_heads <= 0 || (heads % kv_heads == 0 && heads / kv_heads == m->request.gqa))
        return GK_OK;
    return gk_fail(err, GK_ERR_ARGUMENT,
                   "%s: --gqa %d contradicts its shapes, which give %lld heads and %lld KV heads; leave --gqa out",
                   plan->path, m->request.gqa, (long long)heads, (long long)kv_heads);
}

static void set_real(gk_migration *m, const char *suffix, float value) {
    const char *key = gk_arch_key(m->plan, suffix);
    gk_meta_set_f32(&m->plan->meta, key, value);
    gk_repaired(m, "%s set to %.7g, as asked", key, value);
}

static void set_text(gk_migration *m, const char *key, const char *value) {
    gk_meta_set_string(&m->plan->meta, key, gk_cstr(value));
    gk_repaired(m, "%s set as asked", key);
}

static void apply_positions(gk_migration *m, const gk_migrate_options *given) {
    gk_plan *plan = m->plan;
    const gk_arch *arch = gk_arch_by_name(gk_meta_string(&plan->meta, "general.architecture"));
    bool learned = arch && arch->positions == GK_POSITIONS_LEARNED;
    if (given->context_length && learned) {
        gk_plan_note(plan, "-c is ignored: the context of %s is the length of its position table", arch->name);
    } else if (given->context_length) {
        gk_meta_set_u32(&plan->meta, gk_arch_key(plan, "context_length"), given->context_length);
        gk_repaired(m, "context set to %d, as asked", given->context_length);
    }
    if (learned || (arch && arch->positions == GK_POSITIONS_ALIBI)) {
        if (given->rope_freq_base != 0 || given->rope_freq_scale != 0)
            gk_plan_note(plan, "the RoPE options are ignored: %s has no RoPE", arch->name);
        return;
    }
    if (given->rope_freq_base != 0)
        set_real(m, "rope.freq_base", given->rope_freq_base);
    if (given->rope_freq_scale != 0) {
        gk_meta_set_string(&plan->meta, gk_arch_key(plan, "rope.scaling.type"), gk_cstr("linear"));
        set_real(m, "rope.scaling.factor", 1 / given->rope_freq_scale);
    }
}

static bool is_unset_or_positive(float value) {
    return value == 0 || (isnormal(value) && value > 0);
}

gk_status gk_apply_settings(gk_migration *m, gk_error *err) {
    const gk_migrate_options *given = &m->request.options;
    if (!is_unset_or_positive(given->eps) || !is_unset_or_positive(given->rope_freq_base) ||
        !is_unset_or_positive(given->rope_freq_scale) || given->context_length < 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "eps, the context length and the RoPE base and scale must be positive");
    GK_TRY(check_gqa(m, err));
    apply_positions(m, given);
    if (given->eps != 0) {
        const char *layer_norm = "attention.layer_norm_epsilon";
        bool rms = !gk_meta_get(&m->plan->meta, gk_arch_key(m->plan, layer_norm));
        set_real(m, rms ? "attention.layer_norm_rms_epsilon" : layer_norm, given->eps);
    }
    if (given->name)
        set_text(m, "general.name", given->name);
    if (given->chat_template)
        set_text(m, "tokenizer.chat_template", given->chat_template);
    return GK_OK;
}
