/* An old file as a plan: what remains once its layout is known. Parts are joined, planar rows gathered, and StarCoder
 * told from GPT-2. */
#include <stdlib.h>

#include "format/legacy/dialect.h"
#include "format/legacy/retired.h"

enum { MAX_PARTS = 64 };

static gk_status rows_equal(const gk_tensor *a, int64_t row_a, const gk_tensor *b, int64_t row_b, int64_t count,
                            bool *equal, gk_error *err) {
    size_t size = count * gk_tensor_row_bytes(a), stride = gk_align_up(size, sizeof(float));
    uint8_t *rows = malloc(2 * stride);
    if (!rows)
        return gk_fail_memory(err);
    gk_status status = gk_tensor_read(a, row_a, count, rows, err);
    if (status == GK_OK)
        status = gk_tensor_read(b, row_b, count, rows + stride, err);
    *equal = status == GK_OK && memcmp(rows, rows + stride, size) == 0;
    free(rows);
    return status;
}

gk_status gk_heads_repeat(const gk_tensor *tensor, int64_t first, int64_t size, int64_t heads, bool *repeat,
                          gk_error *err) {
    gk_tensor rows = *tensor;
    if (tensor->rank == 1) { /* Stored as it is, so it can be read as a column. */
        rows.dim[1] = rows.dim[0];
        rows.dim[0] = 1;
    }
    *repeat = true;
    for (int64_t head = 1; head < heads && *repeat; head++)
        GK_TRY(rows_equal(&rows, first, &rows, first + head * size, size, repeat, err));
    return GK_OK;
}

/* StarCoder has one K head, which its converter copied for every query head. */
static gk_status spot_starcoder(gk_legacy *legacy, gk_error *err) {
    const gk_tensor *fused = gk_plan_find(legacy->plan, gk_cstr("model/h0/attn/c_attn/w"));
    int64_t width = gk_meta_int(&legacy->plan->meta, "n_embd", 0),
            heads = gk_meta_int(&legacy->plan->meta, "n_head", 0);
    if (!fused || heads < 2 || width % heads || fused->dim[1] != 3 * width)
        return GK_OK;
    bool keys_repeat, queries_repeat; /* Both do in a blank matrix. */
    GK_TRY(gk_heads_repeat(fused, width, width / heads, heads, &keys_repeat, err));
    GK_TRY(gk_heads_repeat(fused, 0, width / heads, heads, &queries_repeat, err));
    if (keys_repeat && !queries_repeat)
        legacy->family = GK_FAMILY_STARCODER;
    return GK_OK;
}

/* ---- Multi-part files */

/* Each part holds a slice of every embedding row. */
static int count_parts(const gk_legacy *legacy) {
    const gk_tensor *embedding = gk_plan_find(legacy->plan, gk_cstr("tok_embeddings.weight"));
    int64_t width = gk_meta_int(&legacy->plan->meta, "n_embd", 0);
    if (legacy->family != GK_FAMILY_LLAMA || !embedding || width % embedding->dim[0])
        return 1;
    int64_t parts = width / embedding->dim[0];
    return parts > 1 && parts <= MAX_PARTS ? (int)parts : 1;
}

static gk_status fail_foreign_part(const gk_plan *plan, const gk_source *part, gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT, "%s: it is cut off or belongs to another model than %s; fetch both again",
                   part->path, plan->path);
}

/* Appends the tensors of each later part. Nothing in a part gives its index, so that goes by name. */
static gk_status read_later_parts(const gk_reading *reading, const gk_source *first, gk_legacy *legacy, gk_error *err) {
    gk_plan *plan = legacy->plan;
    size_t per_part = plan->tensor_count;
    gk_str name = first->packed ? gk_path_unpacked(plan->path) : gk_cstr(plan->path);
    const char *plain = gk_arena_str(&plan->arena, name).ptr, *dot = strrchr(plain, '.'),
               *suffix = plan->path + name.len;
    bool numbered = dot && dot[1] && !dot[1 + strspn(dot + 1, "0123456789")];
    for (int i = 1; i < plan->origin.parts; i++) {
        const char *path = gk_arena_printf(&plan->arena, "%s.%d%s", plain, i, suffix).ptr;
        GK_TRY(gk_arena_check(&plan->arena, err));
        if (!gk_path_exists(path) && numbered)
            return gk_fail(err, GK_ERR_FORMAT, "%s: it is a later part of a model in %d parts; name the first, %.*s%s",
                           plan->path, plan->origin.parts, (int)(dot - plain), plain, suffix);
        if (!gk_path_exists(path))
            return gk_fail(err, GK_ERR_FORMAT, "%s: the model has %d parts, but %s is missing; put it beside the first",
                           plan->path, plan->origin.parts, gk_path_name(path));
        const gk_source *part;
        GK_TRY(gk_plan_open_source(plan, path, &part, err));
        if (part->size < reading->records_offset || memcmp(part->data, first->data, reading->records_offset) != 0)
            return fail_foreign_part(plan, part, err);
        GK_TRY(gk_reading_tensors(reading, part, legacy, err));
        if (plan->tensor_count != per_part * (i + 1))
            return fail_foreign_part(plan, part, err);
        plan->origin.bytes += part->size;
    }
    return GK_OK;
}

/* Replaces the first part's tensor `index` by the whole. Vectors are repeated in every part, not split. */
static gk_status join_tensor(gk_plan *plan, size_t index, size_t per_part, bool reverse, gk_error *err) {
    gk_tensor slices[MAX_PARTS], *whole = &plan->tensors[index];
    for (int i = 0; i < plan->origin.parts; i++) {
        const gk_tensor *slice = &plan->tensors[i * per_part + index];
        slices[reverse ? plan->origin.parts - 1 - i : i] = *slice;
        bool agree =
            gk_str_equal(slice->name, whole->name) && slice->type == whole->type && gk_tensor_same_shape(slice, whole);
        if (agree && whole->rank == 1)
            GK_TRY(rows_equal(whole, 0, slice, 0, 1, &agree, err));
        if (!agree)
            return fail_foreign_part(plan, plan->inputs[i], err);
    }
    if (whole->rank == 1)
        return GK_OK;
    bool side_by_side = gk_str_is(whole->name, "tok_embeddings.weight") || gk_str_ends(whole->name, ".wo.weight") ||
                        gk_str_ends(whole->name, ".w2.weight");
    return gk_tensor_join(&plan->arena, slices, plan->origin.parts, side_by_side ? 0 : 1, whole, err);
}

static gk_status row_is_blank(const gk_tensor *tensor, int64_t row, bool *blank, gk_error *err) {
    size_t size = gk_tensor_row_bytes(tensor);
    char *bytes = malloc(size);
    gk_status status = bytes ? gk_tensor_read(tensor, row, 1, bytes, err) : gk_fail_memory(err);
    *blank = status == GK_OK && !bytes[0] && memcmp(bytes, bytes + 1, size - 1) == 0;
    free(bytes);
    return status;
}

/* Two slices of a trained matrix never share a row, so parts that share one in every matrix are the same part. */
static gk_status refuse_repeated_part(const gk_plan *plan, size_t per_part, int a, int b, gk_error *err) {
    bool equal = true, blank = true;
    for (size_t i = 0; i < per_part && equal; i++) {
        const gk_tensor *first = &plan->tensors[a * per_part + i], *second = &plan->tensors[b * per_part + i];
        if (first->rank == 1 || gk_tensor_bytes(first) == 0)
            continue;
        int64_t row = first->dim[1] / 2;
        equal = first->type == second->type && gk_tensor_same_shape(first, second);
        if (equal)
            GK_TRY(rows_equal(first, row, second, row, 1, &equal, err));
        if (equal && blank)
            GK_TRY(row_is_blank(first, row, &blank, err));
    }
    if (equal && !blank)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it holds the same weights as %s, so one part was saved twice; fetch both again",
                       plan->inputs[b]->path, gk_path_name(plan->inputs[a]->path));
    return GK_OK;
}

static gk_status join_parts(gk_plan *plan, bool reverse, gk_error *err) {
    size_t per_part = plan->tensor_count / plan->origin.parts;
    for (int b = 1; b < plan->origin.parts; b++)
        for (int a = 0; a < b; a++)
            GK_TRY(refuse_repeated_part(plan, per_part, a, b, err));
    for (size_t i = 0; i < per_part; i++)
        GK_TRY(join_tensor(plan, i, per_part, reverse, err));
    plan->tensor_count = per_part;
    return GK_OK;
}

/* ---- The whole */

static gk_status read_body(const gk_reading *reading, const gk_source *source, gk_legacy *legacy, gk_error *err) {
    gk_plan *plan = legacy->plan;
    GK_TRY(gk_reading_tokens(reading, source, legacy, err));
    GK_TRY(gk_reading_tensors(reading, source, legacy, err));
    plan->origin.parts = count_parts(legacy);
    GK_TRY(read_later_parts(reading, source, legacy, err));
    if (reading->generation == 1 && !strcmp(reading->container->name, "ggml"))
        GK_TRY(gk_gather_if_planar(plan, &legacy->planar, err));
    if (plan->origin.parts > 1)
        GK_TRY(join_parts(plan, legacy->reverse_parts, err));
    return legacy->family == GK_FAMILY_GPT2 ? spot_starcoder(legacy, err) : GK_OK;
}

static gk_status read_file(gk_legacy *legacy, gk_error *err) {
    gk_plan *plan = legacy->plan;
    const gk_source *source;
    gk_reading reading;
    GK_TRY(gk_plan_open_source(plan, plan->path, &source, err));
    GK_TRY(gk_reading_find(source, &reading, err));
    legacy->family = reading.dialect->family;
    legacy->generation = reading.generation;
    plan->origin = (gk_origin){
        .container = reading.container->name, .version = reading.container->version, .parts = 1, .bytes = source->size};
    gk_reading_header(&reading, source, legacy);
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (reading.dialect->marker)
        GK_TRY(read_body(&reading, source, legacy, err));
    plan->origin.family = gk_family_name(legacy->family);
    for (size_t i = 0; i < plan->input_count; i++)
        gk_source_drop_pages(plan->inputs[i]);
    return gk_arena_check(&plan->arena, err);
}

gk_status gk_legacy_read(const char *path, const gk_opener *opener, bool reverse_parts, gk_legacy *out, gk_error *err) {
    *out = (gk_legacy){.reverse_parts = reverse_parts};
    GK_TRY(gk_plan_create(path, &out->plan, err));
    out->plan->opener = opener;
    gk_status status = read_file(out, err);
    if (status != GK_OK) {
        gk_plan_free(out->plan);
        out->plan = NULL;
    }
    return status;
}
