/* Values that old files do not store. Each comes from the first of these that has it: the user, a trial of the model,
 * the file's content, its name, and what most models used. */
#include "migrate/names.h"
#include "migrate/passes.h"
#include "model/chat_templates.h"
#include "model/rows.h"

typedef struct known_model {
    const char *reason;
    float eps, rope_base;
    uint32_t context;
} known_model;

enum { CODE_LLAMA_VOCAB = 32016, USUAL_ROPE_BASE = 10000, CODE_LLAMA_ROPE_BASE = 1000000, RARE_ROPE_BASE = 100000 };

static const known_model llama_1 = {"as in LLaMA 1, since this format is older than Llama 2", 1e-6f, 10000, 2048};
static const known_model open_llama = {"as in OpenLLaMA, which has this shape and its own vocabulary", 1e-6f, 10000,
                                       2048};
static const known_model code_llama = {"as in Code Llama, which has 32016 tokens", 1e-5f, CODE_LLAMA_ROPE_BASE, 16384};
static const known_model code_llama_by_base = {"as in Code Llama, which has this RoPE base", 1e-5f,
                                               CODE_LLAMA_ROPE_BASE, 16384};
static const known_model llama_2 = {"as in Llama 2, likely but not certain from the late n_mult", 1e-5f, 10000, 4096};
static const known_model llama_2_by_context = {"as in Llama 2, whose context this scale stretches to the name's", 1e-5f,
                                               10000, 4096};
static const known_model ambiguous = {"ambiguous between LLaMA 1 and Llama 2", 5e-6f, 10000, 2048};
static const known_model unknown = {"as in LLaMA 1; this shape is no known model's", 1e-6f, 10000, 2048};
static const known_model other_family = {"the only value that this family's old runtime knew", 1e-5f, 10000};
static const known_model without_context = {"as in this family's first models", 1e-5f, 10000, 2048};
static const known_model bert = {"as in BERT", 1e-12f};
static const known_model by_name[] = {
    [GK_LINEAGE_LLAMA_1] = {"as in LLaMA 1, by the file's name", 1e-6f, 10000, 2048},
    [GK_LINEAGE_LLAMA_2] = {"as in Llama 2, by the file's name", 1e-5f, 10000, 4096},
    [GK_LINEAGE_CODE_LLAMA] = {"as in Code Llama, by the file's name", 1e-5f, CODE_LLAMA_ROPE_BASE, 16384},
};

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

/* What is known of one file. */
typedef struct {
    gk_migration *m;
    const gk_legacy *legacy; /* NULL for GGUF. */
    gk_hparams *hp;
    bool is_llama;
    const struct known_shape *shape;
    bool is_late; /* Its format was still written after June 2023, when scaled RoPE, Llama 2 and Code Llama came. */
    bool states_rope, cannot_run;
    gk_name_hints hints;
} clues;

/* By then the quantizer wrote ggjt v3 or its blocks, while the converters still wrote floats in their first form. */
static bool is_late_format(const gk_legacy *legacy) {
    const gk_plan *plan = legacy->plan;
    bool floats = gk_meta_int(&plan->meta, "ftype", 0) % 1000 <= GK_TYPE_F16;
    bool in_use = legacy->family != GK_FAMILY_LLAMA || strcmp(plan->origin.container, "ggjt") == 0;
    return in_use && (legacy->generation == 3 || (legacy->generation == 1 && floats));
}

static bool states_context(const clues *c) {
    return !c->legacy || gk_meta_get(&c->legacy->plan->meta, "n_ctx");
}

/* With a `base` other than 0, only models that have it come into question. */
static const known_model *recognise(const clues *c, float base) {
    bool may_be_code = c->is_late && (base == 0 || base == CODE_LLAMA_ROPE_BASE);
    const known_model *named = c->hints.lineage ? &by_name[c->hints.lineage] : NULL;
    if (!c->is_llama)
        return c->hp->arch->encoder ? &bert : states_context(c) ? &other_family : &without_context;
    if (c->shape && c->shape->model.reason)
        return &c->shape->model;
    if (c->shape && may_be_code && c->hp->vocab == CODE_LLAMA_VOCAB)
        return &code_llama;
    if (base == CODE_LLAMA_ROPE_BASE)
        return may_be_code && named && named->rope_base == base ? named : &code_llama_by_base;
    if (c->shape && c->legacy && !gk_has_llama_vocab(c->legacy))
        return &open_llama;
    if (!c->is_late)
        return c->shape ? &llama_1 : &unknown;
    if (named && (may_be_code || named->rope_base != CODE_LLAMA_ROPE_BASE))
        return named;
    if (!c->shape)
        return &unknown;
    return c->legacy && gk_meta_int(&c->legacy->plan->meta, "n_mult", 0) != 256 ? &llama_2 : &ambiguous;
}

/* ---- What is in doubt */

static void add_value(gk_doubts *doubts, gk_factor factor, float value) {
    for (int i = 0; i < doubts->count[factor]; i++)
        if (doubts->values[factor][i] == value)
            return;
    doubts->values[factor][doubts->count[factor]++] = value;
}

/* A family's first models had neither another base nor a scale, and their files can be told by shape and date. */
static bool may_have_other_rope(const clues *c) {
    bool original = c->is_llama ? c->shape != NULL : c->hp->context == 2048 || c->hp->context == 4096;
    return c->hp->rope_dims > 0 && !c->states_rope && (c->is_late || !original);
}

static uint32_t unscaled_context(const clues *c, const known_model *model) {
    return states_context(c) ? c->hp->context : model->context;
}

static void doubt_rope(const clues *c, gk_doubts *doubts) {
    const gk_migrate_options *given = &c->m->request.options;
    const known_model *guess = recognise(c, given->rope_freq_base);
    bool open = may_have_other_rope(c), settled_by_shape = c->shape && c->shape->model.reason;
    float base = c->states_rope ? c->hp->rope_base : guess->rope_base, scale = 1 / GK_MAX(c->hp->rope_factor, 1);
    bool is_scaled = scale != 1, is_code = guess->rope_base == CODE_LLAMA_ROPE_BASE;
    for (uint32_t times = 2; open && !is_scaled && !is_code && times <= 8; times *= 2)
        if (c->hints.context == times * (uint64_t)unscaled_context(c, guess) ||
            (times == 8 && scale == 1 && c->hints.context == 32768))
            scale = 1 / (float)times;
    add_value(doubts, GK_FACTOR_ROPE_BASE, given->rope_freq_base != 0 ? given->rope_freq_base : base);
    add_value(doubts, GK_FACTOR_ROPE_SCALE, given->rope_freq_scale != 0 ? given->rope_freq_scale : scale);
    if (open && given->rope_freq_base == 0 && !settled_by_shape) {
        add_value(doubts, GK_FACTOR_ROPE_BASE, USUAL_ROPE_BASE);
        add_value(doubts, GK_FACTOR_ROPE_BASE, CODE_LLAMA_ROPE_BASE);
        if (!c->shape)
            add_value(doubts, GK_FACTOR_ROPE_BASE, RARE_ROPE_BASE);
    }
    for (int times = 1;
         open && given->rope_freq_scale == 0 && !is_scaled && !(is_code && settled_by_shape) && times <= 8; times *= 2)
        add_value(doubts, GK_FACTOR_ROPE_SCALE, 1 / (float)times);
}

static void list_doubts(const clues *c) {
    gk_doubts *doubts = &c->m->doubts;
    int parts = c->legacy ? c->legacy->plan->origin.parts : 1;
    doubt_rope(c, doubts);
    for (gk_factor f = GK_FACTOR_KEY_ROWS; f < GK_FACTOR_COUNT; f++)
        add_value(doubts, f, 0);
    if (c->is_llama && gk_keys_may_be_scrambled(c->hp))
        add_value(doubts, GK_FACTOR_KEY_ROWS, 1);
    /* The first NeoX header has no word for it. */
    if (c->legacy && c->legacy->family == GK_FAMILY_NEOX && !gk_meta_get(&c->legacy->plan->meta, "par_res"))
        add_value(doubts, GK_FACTOR_RESIDUAL, 1);
    if (parts == 2)
        add_value(doubts, GK_FACTOR_PARTS, 1);
    c->m->doubts_parts = parts > 1;
    for (gk_factor f = 0; c->cannot_run && f < GK_FACTOR_COUNT; f++)
        doubts->count[f] = 1;
}

/* ---- What is chosen */

static float chosen(const gk_migration *m, gk_factor factor) {
    return m->request.tried && m->doubts.count[factor] > 1 ? m->request.trial.choice.value[factor]
                                                           : m->doubts.values[factor][0];
}

static void assume_number(gk_migration *m, const char *what, double value, const char *reason, const char *flag) {
    gk_assumed(m, (gk_assumption){.what = what,
                                  .value = gk_arena_printf(&m->plan->arena, "%.7g", value).ptr,
                                  .reason = reason,
                                  .flag = flag});
}

/* Returns the model that the settings are those of. */
static const known_model *choose_rope(const clues *c) {
    gk_migration *m = c->m;
    const gk_migrate_options *given = &m->request.options;
    float base = chosen(m, GK_FACTOR_ROPE_BASE), scale = chosen(m, GK_FACTOR_ROPE_SCALE);
    const known_model *model = recognise(c, base);
    if (model == &ambiguous && (float)c->hints.context * scale == (float)llama_2_by_context.context)
        model = &llama_2_by_context;
    if (c->hp->rope_dims == 0 || c->states_rope)
        return model;
    bool stated_scale = c->hp->rope_factor > 1;
    c->hp->rope_base = base;
    c->hp->rope_factor = 1 / scale;
    if (given->rope_freq_base == 0 && !gk_was_measured(m, GK_FACTOR_ROPE_BASE))
        assume_number(m, "RoPE base", base, model->reason, "--rope-freq-base");
    if (given->rope_freq_scale == 0 && !stated_scale && !gk_was_measured(m, GK_FACTOR_ROPE_SCALE) &&
        (c->is_llama || scale != 1))
        assume_number(m, "RoPE scale", scale,
                      scale == 1 ? "right for all but long-context fine-tunes" : "by the file's name",
                      "--rope-freq-scale");
    return model;
}

/* A file that states its context keeps it, unless that is still the one of the model before its RoPE was changed. */
static void choose_context(const clues *c, const known_model *model, bool scale_is_new) {
    enum { LONGEST_ORIGINAL = 4096 };
    bool is_stated = states_context(c),
         is_code = c->is_llama && !c->states_rope && model->rope_base == CODE_LLAMA_ROPE_BASE;
    uint32_t context = !is_stated || (is_code && c->hp->context <= LONGEST_ORIGINAL) ? model->context : c->hp->context;
    const char *reason = model->reason;
    if (scale_is_new && c->hp->rope_factor > 1 && (!is_stated || context <= LONGEST_ORIGINAL)) {
        reason = gk_arena_printf(&c->m->plan->arena, "%u tokens, stretched by the RoPE scale", context).ptr;
        context = (uint32_t)GK_MIN((double)context * c->hp->rope_factor + 0.5, INT32_MAX);
    }
    if (c->m->request.options.context_length == 0 && (!is_stated || context != c->hp->context))
        assume_number(c->m, "context", context, reason, "-c");
    c->hp->context = context;
}

static void choose_template(const clues *c, const known_model *model) {
    gk_migration *m = c->m;
    const char *name = c->hints.chat_template;
    if (!name && c->hints.is_chat && model->context == llama_2.context) /* The content says whose chat model it is. */
        name = "llama2";
    bool too_early = name && strcmp(name, "llama2") == 0 && !(c->is_llama && c->is_late);
    if (c->hints.uses_yarn && c->is_late && !c->states_rope)
        gk_plan_note(m->plan,
                     "its name says YaRN, which this file does not describe; it will be right on short texts at best");
    if (!name || too_early || m->request.options.chat_template ||
        gk_meta_get(&m->plan->meta, "tokenizer.chat_template"))
        return;
    gk_meta_set_string(&m->plan->meta, "tokenizer.chat_template", gk_cstr(gk_chat_template_named(name)));
    gk_assumed(m,
               (gk_assumption){
                   .what = "chat template", .value = name, .reason = "by the file's name", .flag = "--chat-template"});
}

static void choose_all(clues *c) {
    gk_migration *m = c->m;
    c->shape = c->is_llama ? find_shape(c->hp) : NULL;
    c->hints = gk_read_name(m->plan->path);
    list_doubts(c);
    bool scale_is_new = c->hp->rope_factor <= 1;
    const known_model *model = choose_rope(c);
    if (c->legacy)
        c->hp->eps = model->eps;
    if (c->legacy && m->request.options.eps == 0)
        assume_number(m, "eps", model->eps, model->reason, "--eps");
    choose_context(c, model, scale_is_new);
    c->hp->parallel_residual &= chosen(m, GK_FACTOR_RESIDUAL) == 0;
    choose_template(c, model);
}

void gk_choose_settings(gk_migration *m, const gk_legacy *legacy, gk_hparams *hp) {
    choose_all(&(clues){.m = m,
                        .legacy = legacy,
                        .hp = hp,
                        .is_llama = legacy->family == GK_FAMILY_LLAMA,
                        .is_late = is_late_format(legacy)});
}

gk_status gk_choose_key_rows(gk_migration *m, const gk_hparams *hp, gk_error *err) {
    gk_plan *plan = m->plan;
    if (chosen(m, GK_FACTOR_KEY_ROWS) == 0)
        return GK_OK;
    for (gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++)
        GK_TRY(gk_unscramble_keys(&plan->arena, tensor, hp, err));
    gk_repaired(m, "K rows, which a faulty converter scrambled, put in order");
    return GK_OK;
}

gk_status gk_choose_early_gguf_settings(gk_migration *m, gk_error *err) {
    gk_meta *meta = &m->plan->meta;
    gk_hparams stored, hp;
    if (!gk_str_is(gk_arch_name(meta), "llama") || gk_hparams_read(m->plan, &stored, NULL) != GK_OK)
        return GK_OK;
    hp = stored;
    choose_all(&(clues){.m = m,
                        .hp = &hp,
                        .is_llama = true,
                        .is_late = true,
                        .cannot_run = gk_arch_check_tensors(m->plan, &stored, NULL) != GK_OK,
                        .states_rope = gk_meta_get(meta, "llama.rope.freq_base") != NULL});
    if (hp.rope_base != stored.rope_base)
        gk_meta_set_f32(meta, "llama.rope.freq_base", hp.rope_base);
    if (hp.rope_factor != GK_MAX(stored.rope_factor, 1) && hp.rope_factor != stored.rope_factor) {
        gk_meta_set_string(meta, "llama.rope.scaling.type", gk_cstr("linear"));
        gk_meta_set_f32(meta, "llama.rope.scaling.factor", hp.rope_factor);
    }
    gk_meta_set_u32(meta, "llama.context_length", hp.context);
    return gk_choose_key_rows(m, &hp, err);
}
