/* Importance matrices in memory, and writing them. */
#include "quantize/imatrix.h"

#include <stdlib.h>

#include "format/gguf.h"

gk_status gk_imatrix_adopt(gk_plan *file, gk_imatrix **out, gk_error *err) {
    *out = GK_NEW(&file->arena, gk_imatrix, 1);
    if (!*out) {
        gk_plan_free(file);
        return gk_fail_memory(err);
    }
    (*out)->file = file;
    return GK_OK;
}

gk_status gk_imatrix_create(const char *name, int64_t band, gk_imatrix **out, gk_error *err) {
    gk_plan *file;
    GK_TRY(gk_plan_create(name, &file, err));
    gk_meta_set_string(&file->meta, "general.type", gk_cstr("imatrix"));
    GK_TRY(gk_imatrix_adopt(file, out, err));
    (*out)->band = band;
    return GK_OK;
}

void gk_imatrix_free(gk_imatrix *imatrix) {
    if (!imatrix)
        return;
    gk_strmap_free(&imatrix->index);
    free(imatrix->entries);
    gk_plan_free(imatrix->file);
}

gk_status gk_imatrix_add(gk_imatrix *imatrix, const gk_imatrix_entry *entry, gk_error *err) {
    if (gk_imatrix_find(imatrix, entry->name))
        return gk_fail(err, GK_ERR_FORMAT, "%.*s has two entries; collect the importance matrix again",
                       GK_STR_ARG(entry->name));
    if (imatrix->count == imatrix->capacity) {
        size_t capacity = imatrix->capacity * 2 + 64;
        gk_imatrix_entry *entries = realloc(imatrix->entries, capacity * sizeof *entries);
        if (!entries)
            return gk_fail_memory(err);
        imatrix->entries = entries;
        imatrix->capacity = capacity;
    }
    if (!gk_strmap_put(&imatrix->index, entry->name, (int32_t)imatrix->count))
        return gk_fail_memory(err);
    imatrix->entries[imatrix->count++] = *entry;
    return GK_OK;
}

void gk_imatrix_describe(gk_imatrix *imatrix, const char *dataset, uint32_t chunk_count, uint32_t chunk_size) {
    gk_plan *file = imatrix->file;
    gk_str name = gk_arena_str(&file->arena, gk_cstr(dataset));
    const gk_str *names = gk_arena_copy(&file->arena, &name, sizeof name);
    gk_meta_set_array(&file->meta, "imatrix.datasets", GK_STRING, names, names ? 1 : 0);
    gk_meta_set_u32(&file->meta, "imatrix.chunk_count", chunk_count);
    gk_meta_set_u32(&file->meta, "imatrix.chunk_size", chunk_size);
}

void gk_imatrix_set_own_share(gk_imatrix *imatrix, float share) {
    if (share == 0 || !imatrix->band)
        return;
    gk_meta_set_f32(&imatrix->file->meta, GK_IMATRIX_OWN_SHARE, share);
    for (size_t i = 0; i < imatrix->count; i++)
        imatrix->entries[i].own_share = share;
}

double gk_imatrix_tokens(const gk_imatrix *imatrix) {
    double most = 0;
    for (const gk_imatrix_entry *entry = imatrix->entries; entry < imatrix->entries + imatrix->count; entry++)
        for (int64_t i = 0; i < entry->experts; i++)
            most = GK_MAX(most, entry->counts[i]);
    return most;
}

const gk_imatrix_entry *gk_imatrix_find(const gk_imatrix *imatrix, gk_str name) {
    int32_t at = gk_strmap_get(&imatrix->index, name);
    return at < 0 ? NULL : &imatrix->entries[at];
}

gk_status gk_imatrix_select(gk_imatrix *imatrix, const char *const *parts, size_t count, bool include, gk_error *err) {
    size_t entries = imatrix->count;
    gk_strmap_free(&imatrix->index);
    imatrix->index = (gk_strmap){0};
    imatrix->count = 0;
    for (size_t i = 0; i < entries; i++) {
        gk_imatrix_entry entry = imatrix->entries[i];
        bool named = false;
        for (size_t p = 0; p < count; p++)
            named = named || gk_str_contains(entry.name, parts[p]);
        if (named == include)
            GK_TRY(gk_imatrix_add(imatrix, &entry, err));
    }
    return GK_OK;
}

gk_status gk_imatrix_add_tensor(gk_plan *file, gk_str weight, const char *suffix, const float *values, int64_t columns,
                                int64_t rows, gk_error *err) {
    gk_tensor tensor = {.name = gk_arena_printf(&file->arena, "%.*s%s", GK_STR_ARG(weight), suffix),
                        .type = gk_type_by_id(GK_TYPE_F32),
                        .rank = rows > 1 ? 2 : 1,
                        .dim = {columns, rows, 1, 1},
                        .state = values};
    return gk_plan_add(file, &tensor, err);
}

/* Stores correlations with the first entry that has them; `owners` finds that entry by the pointer's bytes. */
static gk_status add_correlations(gk_imatrix *imatrix, size_t index, gk_strmap *owners, gk_error *err) {
    gk_plan *file = imatrix->file;
    const gk_imatrix_entry *entry = &imatrix->entries[index];
    gk_str address = {(const char *)&entry->correlations, sizeof entry->correlations};
    int32_t owner = gk_strmap_get(owners, address);
    gk_meta_set_u32(&file->meta, GK_IMATRIX_BAND, (uint32_t)imatrix->band);
    if (owner >= 0) {
        gk_str key = gk_arena_printf(&file->arena, GK_IMATRIX_SAME_INPUT "%.*s", GK_STR_ARG(entry->name));
        gk_meta_set_string(&file->meta, key.ptr, imatrix->entries[owner].name);
        return GK_OK;
    }
    if (!gk_strmap_put(owners, address, (int32_t)index))
        return gk_fail_memory(err);
    /* Short rows keep the writer's chunks small. */
    int64_t blocks = gk_correlation_count(imatrix->band, entry->columns) / GK_CORRELATION_BLOCK;
    gk_tensor tensor = {.name = gk_arena_printf(&file->arena, "%.*s.in_corr", GK_STR_ARG(entry->name)),
                        .type = gk_type_by_id(GK_TYPE_Q8_0),
                        .rank = 2,
                        .dim = {GK_CORRELATION_BLOCK, blocks, 1, 1},
                        .state = entry->correlations};
    return gk_plan_add(file, &tensor, err);
}

static gk_status add_entries(gk_imatrix *imatrix, gk_strmap *owners, gk_error *err) {
    for (size_t i = 0; i < imatrix->count; i++) {
        const gk_imatrix_entry *entry = &imatrix->entries[i];
        GK_TRY(gk_imatrix_add_tensor(imatrix->file, entry->name, ".in_sum2", entry->sums, entry->columns,
                                     entry->experts, err));
        GK_TRY(gk_imatrix_add_tensor(imatrix->file, entry->name, ".counts", entry->counts, 1, entry->experts, err));
        if (entry->correlations)
            GK_TRY(add_correlations(imatrix, i, owners, err));
        if (entry->first)
            GK_TRY(
                gk_imatrix_add_tensor(imatrix->file, entry->name, ".in_first", entry->first, entry->columns, 1, err));
    }
    return gk_arena_check(&imatrix->file->arena, err);
}

gk_status gk_imatrix_write(gk_imatrix *imatrix, const char *path, const gk_writing *options, gk_error *err) {
    size_t other_tensors = imatrix->file->tensor_count;
    gk_strmap owners = {0};
    gk_status status = add_entries(imatrix, &owners, err);
    gk_strmap_free(&owners);
    if (status == GK_OK)
        status = gk_gguf_write(imatrix->file, path, options, err);
    imatrix->file->tensor_count = other_tensors;
    return status;
}
