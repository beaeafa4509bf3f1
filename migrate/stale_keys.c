/* Keys under an old name or of the wrong type. A key that is not listed here is left as it is. */
#include <float.h>
#include <math.h>

#include "format/keys.h"
#include "migrate/passes.h"

/* A leading dot stands for the architecture's prefix. */
static const struct {
    const char *old, *current;
} renamed[] = {
    {".rope.scale_linear", ".rope.scaling.factor"},
    {"tokenizer.ggml.prefix_token_id", "tokenizer.ggml.fim_pre_token_id"},
    {"tokenizer.ggml.suffix_token_id", "tokenizer.ggml.fim_suf_token_id"},
    {"tokenizer.ggml.middle_token_id", "tokenizer.ggml.fim_mid_token_id"},
};

static void rename_keys(gk_migration *m) {
    gk_plan *plan = m->plan;
    for (size_t i = 0; i < GK_COUNT(renamed); i++) {
        gk_key_text old = gk_arch_key(&plan->meta, renamed[i].old),
                    current = gk_arch_key(&plan->meta, renamed[i].current);
        const gk_value *value = gk_meta_get(&plan->meta, old.text);
        if (!value || gk_meta_get(&plan->meta, current.text))
            continue;
        gk_meta_set(&plan->meta, gk_cstr(current.text), *value);
        gk_meta_remove(&plan->meta, gk_cstr(old.text));
        gk_repaired(m, "%s renamed %s", old.text, current.text);
        if (strstr(old.text, "scale_linear") &&
            !gk_meta_get(&plan->meta, gk_arch_key(&plan->meta, ".rope.scaling.type").text))
            gk_meta_set_string(&plan->meta, gk_arch_key(&plan->meta, ".rope.scaling.type").text, gk_cstr("linear"));
    }
}

/* False unless the number fits. */
static bool convert_number(const gk_value *value, gk_value_type type, gk_value *out) {
    double number = value->type == GK_BOOL ? (double)value->u : 0;
    if (value->type != GK_BOOL && !gk_value_float(value, &number))
        return false;
    if (type == GK_F32) {
        *out = (gk_value){type, .f = fabs(number) <= FLT_MAX ? (float)number : 0};
        return fabs(number) <= FLT_MAX;
    }
    double low = type == GK_I32 ? INT32_MIN : 0, high = type == GK_I32 ? INT32_MAX : type == GK_U32 ? UINT32_MAX : 1;
    if (!(number >= low && number <= high) || number != floor(number))
        return false;
    *out = (gk_value){type, .i = (int64_t)number};
    return true;
}

/* `type` is four bytes wide. */
static bool convert_array(gk_arena *arena, const gk_value *array, gk_value_type type, gk_value *out) {
    uint32_t *items = GK_NEW(arena, uint32_t, array->array.count);
    for (size_t i = 0; items && i < array->array.count; i++) {
        gk_value item = gk_value_item(array, i), converted;
        if (!convert_number(&item, type, &converted))
            return false;
        items[i] = (uint32_t)gk_value_bits(&converted);
    }
    *out = (gk_value){GK_ARRAY, .array = {type, array->array.count, items}};
    return items != NULL;
}

static gk_status retype(gk_plan *plan, gk_str key, gk_value_type type, size_t *count, gk_error *err) {
    const gk_value *value = gk_meta_find(&plan->meta, key);
    if (!value || gk_value_has_type(value, type))
        return GK_OK;
    gk_value converted;
    if (value->type == GK_ARRAY ? !convert_array(&plan->arena, value, type, &converted)
                                : !convert_number(value, type, &converted))
        return gk_fail(err, GK_ERR_FORMAT, "%s: the value of %.*s does not fit its type, %s; correct that value",
                       plan->path, GK_STR_ARG(key), gk_value_type_name(type));
    gk_meta_set(&plan->meta, key, converted);
    ++*count;
    return GK_OK;
}

static void warn_of_nested_arrays(gk_plan *plan) {
    for (const gk_entry *entry = plan->meta.entries; entry && entry < plan->meta.entries + plan->meta.count; entry++)
        if (entry->value.type == GK_ARRAY && entry->value.array.type == GK_ARRAY) {
            gk_plan_note(plan, "%.*s is an array of arrays, which llama.cpp refuses; remove that key",
                         GK_STR_ARG(entry->key));
            return;
        }
}

gk_status gk_repair_keys(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    size_t count = 0;
    warn_of_nested_arrays(plan);
    rename_keys(m);
    for (size_t i = plan->meta.count; i-- > 0;) {
        gk_entry entry = plan->meta.entries[i];
        gk_value_type type = gk_standard_type(&plan->meta, entry.key);
        int64_t id;
        /* A negative id was one way of saying that there is no such token. */
        if (type == GK_U32 && gk_str_starts(entry.key, "tokenizer.") && gk_str_ends(entry.key, "_token_id") &&
            gk_value_int(&entry.value, &id) && id < 0)
            count += gk_meta_remove(&plan->meta, entry.key);
        else if (type != GK_VALUE_TYPE_END && type != GK_STRING)
            GK_TRY(retype(plan, entry.key, type, &count, err));
    }
    if (count)
        gk_repaired(m, "%zu keys given the number type that readers expect", count);
    return GK_OK;
}
