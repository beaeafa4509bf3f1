/* The table of keys. */
#include "format/meta.h"

/* Removal shifts the entries and leaves the index behind, so an index hit is only the highest possible place. */
static gk_entry *find_entry(const gk_meta *meta, gk_str key) {
    int64_t place = gk_strmap_get(&meta->index, key);
    for (place = GK_MIN(place, (int64_t)meta->count - 1); place >= 0; place--)
        if (gk_str_equal(meta->entries[place].key, key))
            return &meta->entries[place];
    return NULL;
}

const gk_value *gk_meta_find(const gk_meta *meta, gk_str key) {
    const gk_entry *entry = find_entry(meta, key);
    return entry ? &entry->value : NULL;
}

const gk_value *gk_meta_get(const gk_meta *meta, const char *key) {
    return gk_meta_find(meta, gk_cstr(key));
}

gk_str gk_meta_string(const gk_meta *meta, const char *key) {
    const gk_value *value = gk_meta_get(meta, key);
    return value && value->type == GK_STRING ? value->s : gk_cstr("");
}

int64_t gk_meta_int(const gk_meta *meta, const char *key, int64_t fallback) {
    gk_value_int(gk_meta_get(meta, key), &fallback);
    return fallback;
}

static gk_entry *add_entry(gk_meta *meta, gk_str key) {
    gk_entry *entries = gk_arena_grow(meta->arena, meta->entries, meta->count, &meta->capacity, 64, sizeof *entries);
    if (!entries)
        return NULL;
    meta->entries = entries;
    key = gk_arena_str(meta->arena, key);
    if (meta->arena->failed || !gk_strmap_put(&meta->index, key, (int32_t)meta->count))
        return NULL;
    meta->entries[meta->count].key = key;
    return &meta->entries[meta->count++];
}

void gk_meta_set(gk_meta *meta, gk_str key, gk_value value) {
    if (value.type == GK_STRING)
        value.s = gk_arena_str(meta->arena, value.s);
    gk_entry *entry = find_entry(meta, key);
    if (entry || (entry = add_entry(meta, key)))
        entry->value = value;
    else
        meta->arena->failed = true;
}

void gk_meta_set_u32(gk_meta *meta, const char *key, uint32_t value) {
    gk_meta_set(meta, gk_cstr(key), (gk_value){.type = GK_U32, .u = value});
}

void gk_meta_set_f32(gk_meta *meta, const char *key, float value) {
    gk_meta_set(meta, gk_cstr(key), (gk_value){.type = GK_F32, .f = value});
}

void gk_meta_set_bool(gk_meta *meta, const char *key, bool value) {
    gk_meta_set(meta, gk_cstr(key), (gk_value){.type = GK_BOOL, .u = value});
}

void gk_meta_set_string(gk_meta *meta, const char *key, gk_str value) {
    gk_meta_set(meta, gk_cstr(key), (gk_value){.type = GK_STRING, .s = value});
}

void gk_meta_set_array(gk_meta *meta, const char *key, gk_value_type type, const void *items, size_t count) {
    gk_meta_set(meta, gk_cstr(key), (gk_value){.type = GK_ARRAY, .array = {type, count, items}});
}

bool gk_meta_remove(gk_meta *meta, gk_str key) {
    gk_entry *entry = find_entry(meta, key);
    if (!entry)
        return false;
    meta->count--;
    memmove(entry, entry + 1, (size_t)(meta->entries + meta->count - entry) * sizeof *entry);
    return true;
}

void gk_meta_remove_all(gk_meta *meta, bool (*test)(gk_str key)) {
    size_t count = meta->count;
    meta->count = 0;
    gk_strmap_free(&meta->index);
    for (size_t i = 0; i < count; i++) {
        if (test(meta->entries[i].key))
            continue;
        meta->arena->failed |= !gk_strmap_put(&meta->index, meta->entries[i].key, (int32_t)meta->count);
        meta->entries[meta->count++] = meta->entries[i];
    }
}
