/* The settings that the user gives, for any source. */
#include <math.h>

#include "migrate/steps.h"

const char *gk_arch_key(gk_plan *plan, const char *suffix) {
    gk_str arch = gk_meta_string(&plan->meta, "general.architecture");
    return gk_arena_printf(&plan->arena, "%.*s.%s", GK_STR_ARG(arch), suffix).ptr;
}

static gk_status check_gqa(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    int64_t heads = gk_meta_int(&plan->meta, gk_arch_key(plan, "attention.head_count"), 0);
    int64_t kv_heads = gk_meta_int(&plan->meta, gk_arch_key(plan, "attention.head_count_kv"), heads);
    if (m->request.gqa == 0 || kv_heads <= 0 || (heads % kv_heads == 0 && heads / kv_heads == m->request.gqa))
        return GK_OK;
    return gk_fail(
        err, GK_ERR_ARGUMENT,
        "%s: the group size %d contradicts its shapes, which give %lld heads and %lld KV heads; give no group size",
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
        gk_plan_note(plan, "the context length given is ignored: the context of %s is the length of its position table",
                     arch->name);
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
