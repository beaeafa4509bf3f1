/* The settings that the user gives, for any source. */
#include <math.h>

#include "migrate/passes.h"

static gk_status check_gqa(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    int64_t heads = gk_meta_int(&plan->meta, gk_arch_key(&plan->meta, ".attention.head_count").text, 0);
    int64_t kv_heads = gk_meta_int(&plan->meta, gk_arch_key(&plan->meta, ".attention.head_count_kv").text, heads);
    if (m->request.gqa == 0 || kv_heads <= 0 || (heads % kv_heads == 0 && heads / kv_heads == m->request.gqa))
        return GK_OK;
    return gk_fail(
        err, GK_ERR_ARGUMENT,
        "%s: the group size %d contradicts its shapes, which give %lld heads and %lld KV heads; give no group size",
        plan->path, m->request.gqa, (long long)heads, (long long)kv_heads);
}

static void set_real(gk_migration *m, const char *suffix, float value) {
    gk_key_text key = gk_arch_key(&m->plan->meta, suffix);
    gk_meta_set_f32(&m->plan->meta, key.text, value);
    gk_repaired(m, "%s set to %.7g, as asked", key.text, value);
}

static void set_text(gk_migration *m, const char *key, const char *value) {
    gk_meta_set_string(&m->plan->meta, key, gk_cstr(value));
    gk_repaired(m, "%s set as asked", key);
}

static void apply_positions(gk_migration *m, const gk_migrate_options *given) {
    gk_plan *plan = m->plan;
    const gk_arch *arch = gk_arch_by_name(gk_arch_name(&plan->meta));
    bool learned = arch && arch->positions == GK_POSITIONS_LEARNED;
    if (given->context_length && learned) {
        gk_plan_note(plan, "the context length given is ignored: the context of %s is the length of its position table",
                     arch->name);
    } else if (given->context_length) {
        gk_meta_set_u32(&plan->meta, gk_arch_key(&plan->meta, ".context_length").text, given->context_length);
        gk_repaired(m, "context set to %d, as asked", given->context_length);
    }
    if (learned || (arch && arch->positions == GK_POSITIONS_ALIBI)) {
        if (given->rope_freq_base != 0 || given->rope_freq_scale != 0)
            gk_plan_note(plan, "the RoPE options are ignored: %s has no RoPE", arch->name);
        return;
    }
    if (given->rope_freq_base != 0)
        set_real(m, ".rope.freq_base", given->rope_freq_base);
    if (given->rope_freq_scale != 0) {
        gk_meta_set_string(&plan->meta, gk_arch_key(&plan->meta, ".rope.scaling.type").text, gk_cstr("linear"));
        set_real(m, ".rope.scaling.factor", 1 / given->rope_freq_scale);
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
        const char *layer_norm = ".attention.layer_norm_epsilon";
        bool rms = !gk_meta_get(&m->plan->meta, gk_arch_key(&m->plan->meta, layer_norm).text);
        set_real(m, rms ? ".attention.layer_norm_rms_epsilon" : layer_norm, given->eps);
    }
    if (given->name)
        set_text(m, "general.name", given->name);
    if (given->chat_template)
        set_text(m, "tokenizer.chat_template", given->chat_template);
    return GK_OK;
}
