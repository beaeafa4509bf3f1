/* New options for a migration that is done. The source is planned again, and only what they decide is carried over. */
#include "api/migrate.h"
#include "migrate/passes.h"

typedef struct {
    gk_plan *output;
    const gk_plan *fresh;
    bool changed;
} revision;

/* Makes the keys that start with `prefix` those of the fresh plan. */
static void take_keys(revision *r, const char *prefix) {
    gk_meta *meta = &r->output->meta;
    const gk_meta *fresh = &r->fresh->meta;
    for (size_t i = meta->count; i-- > 0;)
        if (gk_str_starts(meta->entries[i].key, prefix) && !gk_meta_find(fresh, meta->entries[i].key))
            r->changed |= gk_meta_remove(meta, meta->entries[i].key);
    for (size_t i = 0; i < fresh->count; i++) {
        const gk_value *old = gk_meta_find(meta, fresh->entries[i].key), *value = &fresh->entries[i].value;
        if (gk_str_starts(fresh->entries[i].key, prefix) && !(old && gk_value_equal(old, value))) {
            gk_meta_set(meta, fresh->entries[i].key, *value);
            r->changed = true;
        }
    }
}

/* Appends the lines under `key` that start with `what`, or those that do not. */
static size_t pick_lines(const gk_plan *plan, const char *key, const char *what, bool wanted, gk_str *out) {
    const gk_value *lines = gk_meta_get(&plan->meta, key);
    size_t count = 0;
    for (size_t i = 0; lines && lines->type == GK_ARRAY && i < lines->array.count; i++) {
        gk_value line = gk_value_item(lines, i);
        if (line.type == GK_STRING && gk_str_starts(line.s, what) == wanted) {
            if (out)
                out[count] = line.s;
            count++;
        }
    }
    return count;
}

static void take_account(revision *r, const char *what) {
    static const char *const keys[] = {GK_KEY_ASSUMPTIONS, GK_KEY_MEASUREMENTS};
    for (size_t i = 0; i < GK_COUNT(keys); i++) {
        size_t kept = pick_lines(r->output, keys[i], what, false, NULL);
        size_t count = kept + pick_lines(r->fresh, keys[i], what, true, NULL);
        gk_str *lines = count ? GK_NEW(&r->output->arena, gk_str, count) : NULL;
        if (!lines) {
            gk_meta_remove(&r->output->meta, gk_cstr(keys[i]));
            continue;
        }
        pick_lines(r->output, keys[i], what, false, lines);
        pick_lines(r->fresh, keys[i], what, true, lines + kept);
        gk_meta_set_array(&r->output->meta, keys[i], GK_STRING, lines, count);
    }
}

static void take_settings(revision *r, const gk_migrate_options *given, bool all) {
    gk_plan *output = r->output;
    bool rope = given->rope_freq_base != 0 || given->rope_freq_scale != 0;
    const struct {
        const char *what, *keys;
        bool is_given, follows_rope;
    } settings[] = {
        {"RoPE base ", ".rope.freq_base", given->rope_freq_base != 0},
        {"RoPE scale ", ".rope.scaling.", given->rope_freq_scale != 0},
        {"context ", ".context_length", given->context_length != 0, true},
        {"eps ", ".attention.layer_norm_", given->eps != 0, true},
        {"name ", "general.name", given->name != NULL},
        {"chat template ", "tokenizer.chat_template", given->chat_template != NULL},
        {"token scores ", "tokenizer.ggml.", given->vocab_path != NULL},
        {"pre-tokenizer ", "ggkit.tokenizer.", given->vocab_path != NULL},
    };
    for (size_t i = 0; i < GK_COUNT(settings); i++) {
        bool is_assumed = pick_lines(output, GK_KEY_ASSUMPTIONS, settings[i].what, true, NULL) > 0;
        if (all || settings[i].is_given || (rope && r->changed && settings[i].follows_rope && is_assumed)) {
            take_keys(r, gk_arch_key(&output->meta, settings[i].keys).text);
            take_account(r, settings[i].what);
        }
    }
}

static bool has_same_types(const gk_plan *a, const gk_plan *b) {
    for (size_t i = 0; a->tensor_count == b->tensor_count && i < a->tensor_count; i++)
        if (a->tensors[i].type != b->tensors[i].type)
            return false;
    return a->tensor_count == b->tensor_count;
}

static float stored_number(gk_plan *plan, const char *suffix, double fallback) {
    gk_value_float(gk_meta_get(&plan->meta, gk_arch_key(&plan->meta, suffix).text), &fallback);
    return (float)fallback;
}

gk_migrate_options gk_with_stored_rope(gk_plan *output, gk_migrate_options options) {
    float base = stored_number(output, ".rope.freq_base", 0), factor = stored_number(output, ".rope.scaling.factor", 1);
    if (options.rope_freq_base == 0)
        options.rope_freq_base = base;
    if (options.rope_freq_scale == 0 && (base != 0 || factor != 1))
        options.rope_freq_scale = 1 / GK_MAX(factor, 1e-6f);
    return options;
}

gk_status gk_migration_revise(gk_plan *output, const char *source, const gk_migrate_options *given, int gqa,
                              gk_revision *result, gk_error *err) {
    *result = GK_REVISION_NONE;
    if (!given->name && !given->chat_template && !given->vocab_path && !given->widen && given->context_length == 0 &&
        given->eps == 0 && given->rope_freq_base == 0 && given->rope_freq_scale == 0 && gqa == 0)
        return GK_OK;
    gk_migrate_options options = gk_with_stored_rope(output, *given); /* What a trial found stays. */
    gk_migration fresh;
    GK_TRY(gk_migration_prepare(source, &options, gqa, NULL, &fresh, err));
    GK_TRY(gk_plan_adopt(output, fresh.plan, err));
    revision r = {output, fresh.plan};
    take_settings(&r, given, false);
    *result = given->widen && !has_same_types(output, fresh.plan) ? GK_REVISION_REMAKE
              : r.changed                                         ? GK_REVISION_EDIT
                                                                  : GK_REVISION_NONE;
    return gk_arena_check(&output->arena, err);
}

gk_status gk_migration_inherit(gk_migration *m, const gk_plan *earlier, gk_error *err) {
    gk_plan *plan = m->plan;
    m->assumption_count = m->measurement_count = 0;
    gk_repaired(m, "settings kept as in the earlier output");
    take_settings(&(revision){plan, earlier}, &(gk_migrate_options){0}, true);
    for (size_t i = 0; i < earlier->meta.count; i++) {
        gk_str key = earlier->meta.entries[i].key;
        if (!gk_str_starts(key, "ggkit.") && !gk_meta_find(&plan->meta, key))
            gk_meta_set(&plan->meta, key, earlier->meta.entries[i].value);
    }
    return gk_arena_check(&plan->arena, err);
}
