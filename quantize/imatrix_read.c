/* Reading importance matrices: the GGUF form, and llama.cpp's older one. */
#include <math.h>

#include "format/gguf.h"
#include "format/limits.h"
#include "quantize/imatrix.h"

static gk_status fail_entry(gk_str name, const char *fault, gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT, "the entry for %.*s %s; collect the importance matrix again", GK_STR_ARG(name),
                   fault);
}

/* An aligned, checked copy. */
static gk_status copy_values(gk_imatrix *imatrix, gk_str name, const void *data, int64_t count, const float **out,
                             gk_error *err) {
    const float *values = gk_arena_copy(&imatrix->file->arena, data, (size_t)count * sizeof(float));
    if (!values)
        return gk_fail_memory(err);
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(values[i]) || values[i] < 0)
            return fail_entry(name, "holds a negative, infinite or NaN value", err);
    *out = values;
    return GK_OK;
}

static gk_status read_legacy(gk_imatrix *imatrix, const gk_source *source, gk_error *err) {
    gk_cursor in = gk_source_cursor(source, 0);
    uint32_t count = gk_cursor_u32(&in);
    bool plausible = count > 0 && count <= GK_MAX_TENSORS;
    for (uint32_t i = 0; plausible && i < count; i++) {
        gk_imatrix_entry entry = {.name = gk_cursor_str(&in, gk_cursor_u32(&in)), .experts = 1};
        int32_t calls = (int32_t)gk_cursor_u32(&in);
        entry.columns = gk_cursor_u32(&in);
        const void *values = gk_cursor_take(&in, (uint64_t)entry.columns * sizeof(float));
        plausible = values && entry.columns > 0;
        if (plausible) {
            GK_TRY(copy_values(imatrix, entry.name, values, entry.columns, &entry.sums, err));
            GK_TRY(copy_values(imatrix, entry.name, &(float){(float)GK_MAX(calls, 1)}, 1, &entry.counts, err));
            GK_TRY(gk_imatrix_add(imatrix, &entry, err));
        }
    }
    if (!plausible)
        return gk_fail(err, GK_ERR_FORMAT, "not an importance matrix, or cut short; make one by calibrating");
    imatrix->counts_chunks = true;
    uint32_t chunks = gk_cursor_u32(&in); /* The oldest files end before this. */
    gk_str dataset = gk_cursor_str(&in, gk_cursor_u32(&in));
    if (!in.overrun)
        gk_imatrix_describe(imatrix, gk_arena_str(&imatrix->file->arena, dataset).ptr, chunks, 0);
    return GK_OK;
}

/* The tensor WEIGHT + SUFFIX if it has that type, or NULL. */
static const gk_tensor *find_part(gk_plan *file, const gk_strmap *tensors, gk_str weight, const char *suffix,
                                  gk_type_id type) {
    int32_t at = gk_strmap_get(tensors, gk_arena_printf(&file->arena, "%.*s%s", GK_STR_ARG(weight), suffix));
    return at >= 0 && gk_type_is(file->tensors[at].type, type) ? &file->tensors[at] : NULL;
}

/* Correlations stay in the mapped file. Their values are checked when they are factored. */
static gk_status check_part(const gk_imatrix_entry *entry, const gk_tensor *part, int64_t count, gk_error *err) {
    if (part &&
        (entry->experts != 1 || gk_tensor_elements(part) != count || (uintptr_t)gk_tensor_data(part) % sizeof(float)))
        return fail_entry(entry->name, "has correlations of the wrong size", err);
    return GK_OK;
}

static gk_status read_products(gk_imatrix *imatrix, const gk_strmap *tensors, gk_imatrix_entry *entry, gk_error *err) {
    gk_plan *file = imatrix->file;
    gk_str key = gk_arena_printf(&file->arena, GK_IMATRIX_SAME_INPUT "%.*s", GK_STR_ARG(entry->name));
    gk_str other = gk_meta_string(&file->meta, key.ptr), owner = other.len ? other : entry->name;
    const gk_tensor *correlations = find_part(file, tensors, owner, ".in_corr", GK_TYPE_Q8_0);
    const gk_tensor *products = find_part(file, tensors, owner, ".in_prod", GK_TYPE_F32);
    const gk_tensor *first = find_part(file, tensors, entry->name, ".in_first", GK_TYPE_F32);
    if (other.len && !correlations && !products)
        return fail_entry(entry->name, "shares correlations that are not there", err);
    if (correlations && products)
        return fail_entry(entry->name, "has correlations in two forms", err);
    GK_TRY(check_part(entry, correlations, gk_correlation_count(imatrix->band, entry->columns), err));
    GK_TRY(check_part(entry, products, gk_products_row(imatrix->band, entry->columns), err));
    GK_TRY(check_part(entry, first, entry->columns, err));
    entry->correlations = correlations ? gk_tensor_data(correlations) : NULL;
    entry->products = products ? gk_tensor_data(products) : NULL;
    entry->first = first ? gk_tensor_data(first) : NULL;
    return GK_OK;
}

static gk_status read_entry(gk_imatrix *imatrix, const gk_strmap *tensors, gk_str name, gk_error *err) {
    const gk_tensor *sums = find_part(imatrix->file, tensors, name, ".in_sum2", GK_TYPE_F32);
    const gk_tensor *counts = find_part(imatrix->file, tensors, name, ".counts", GK_TYPE_F32);
    GK_TRY(gk_arena_check(&imatrix->file->arena, err));
    if (!sums || !counts || gk_tensor_elements(sums) == 0 || gk_tensor_elements(counts) == 0 ||
        gk_tensor_elements(sums) % gk_tensor_elements(counts))
        return fail_entry(name, "lacks matching F32 sums and counts", err);
    gk_imatrix_entry entry = {.name = name, .experts = gk_tensor_elements(counts)};
    entry.columns = gk_tensor_elements(sums) / entry.experts;
    GK_TRY(copy_values(imatrix, name, gk_tensor_data(sums), gk_tensor_elements(sums), &entry.sums, err));
    GK_TRY(copy_values(imatrix, name, gk_tensor_data(counts), entry.experts, &entry.counts, err));
    if (imatrix->band)
        GK_TRY(read_products(imatrix, tensors, &entry, err));
    return gk_imatrix_add(imatrix, &entry, err);
}

static gk_status read_entries(gk_imatrix *imatrix, gk_strmap *tensors, gk_error *err) {
    gk_plan *file = imatrix->file;
    imatrix->band = gk_meta_int(&file->meta, GK_IMATRIX_BAND, 0);
    if (imatrix->band < 0 || imatrix->band > GK_BAND_MAX || imatrix->band % GK_BAND_MULTIPLE)
        return gk_fail(err, GK_ERR_FORMAT, GK_IMATRIX_BAND " is not a multiple of %d up to %d; collect it again",
                       GK_BAND_MULTIPLE, GK_BAND_MAX);
    if (file->origin.big_endian)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "it is big-endian; collect the importance matrix on this machine");
    for (size_t i = 0; i < file->tensor_count; i++)
        if (!gk_strmap_put(tensors, file->tensors[i].name, (int32_t)i))
            return gk_fail_memory(err);
    for (size_t i = 0; i < file->tensor_count; i++) {
        gk_str name = file->tensors[i].name;
        if (gk_str_ends(name, ".in_sum2"))
            GK_TRY(read_entry(imatrix, tensors, (gk_str){name.ptr, name.len - strlen(".in_sum2")}, err));
    }
    if (imatrix->count == 0)
        return gk_fail(err, GK_ERR_FORMAT, "a GGUF file, but not an importance matrix; make one by calibrating");
    const gk_value *stated = gk_meta_get(&file->meta, GK_IMATRIX_OWN_SHARE);
    double own_share = 0;
    if (stated && !(gk_value_float(stated, &own_share) && own_share >= 0 && own_share <= 1))
        return gk_fail(err, GK_ERR_FORMAT, GK_IMATRIX_OWN_SHARE " is not between 0 and 1; collect it again");
    gk_imatrix_set_own_share(imatrix, (float)own_share);
    return GK_OK;
}

/* Leaves in the file only the tensors that no entry stands for. */
static gk_status drop_parts(gk_imatrix *imatrix, gk_error *err) {
    static const char *const suffixes[] = {".in_sum2", ".counts", ".in_corr", ".in_prod", ".in_first"};
    gk_plan *file = imatrix->file;
    size_t kept = 0;
    for (size_t i = 0; i < file->tensor_count; i++) {
        gk_str name = file->tensors[i].name;
        size_t part = 0;
        while (part < GK_COUNT(suffixes) && !gk_str_ends(name, suffixes[part]))
            part++;
        if (part == GK_COUNT(suffixes)) {
            file->tensors[kept++] = file->tensors[i];
            continue;
        }
        name.len -= strlen(suffixes[part]);
        const gk_imatrix_entry *entry = gk_imatrix_find(imatrix, name);
        if (!entry)
            return fail_entry(name, "lacks its sums", err);
        if (!(const void *[]){entry->sums, entry->counts, entry->correlations, entry->products, entry->first}[part])
            return fail_entry(name, "has correlations of the wrong type, or without " GK_IMATRIX_BAND, err);
    }
    file->tensor_count = kept;
    return GK_OK;
}

static gk_status read_gguf(gk_imatrix *imatrix, gk_error *err) {
    gk_strmap tensors = {0};
    gk_status status = read_entries(imatrix, &tensors, err);
    gk_strmap_free(&tensors);
    return status == GK_OK ? drop_parts(imatrix, err) : status;
}

static gk_status read_either(const char *path, gk_imatrix **imatrix, gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_imatrix_create(path, 0, imatrix, err));
    GK_TRY(gk_plan_open_source((*imatrix)->file, path, &source, err));
    if (source->size < 4 || memcmp(source->data, "GGUF", 4) != 0)
        return gk_error_within(err, read_legacy(*imatrix, source, err), path);
    gk_imatrix_free(*imatrix);
    *imatrix = NULL;
    gk_plan *file;
    GK_TRY(gk_gguf_open(path, NULL, &file, err));
    GK_TRY(gk_imatrix_adopt(file, imatrix, err));
    for (size_t i = 0; i < file->tensor_count; i++)
        gk_tensor_data(&file->tensors[i]); /* Which counts it as used. */
    GK_TRY(gk_plan_check_inputs(file, NULL, err));
    return gk_error_within(err, read_gguf(*imatrix, err), path);
}

gk_status gk_imatrix_open(const char *path, gk_imatrix **out, gk_error *err) {
    *out = NULL;
    gk_status status = read_either(path, out, err);
    if (status == GK_OK)
        status = gk_arena_check(&(*out)->file->arena, err);
    if (status != GK_OK) {
        gk_imatrix_free(*out);
        *out = NULL;
    }
    return status;
}
