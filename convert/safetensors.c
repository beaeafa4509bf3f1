/* safetensors: a u64 length, a JSON table of that length, and then the data that the table's offsets point into. */
#include <inttypes.h>
#include <stdlib.h>

#include "convert/json.h"
#include "convert/weights.h"

static gk_status add_tensor(gk_plan *plan, const gk_source *source, uint64_t data_start, const char *name,
                            json_object *entry, gk_error *err) {
    gk_str dtype = gk_json_text(entry, "dtype");
    gk_tensor tensor = {
        .name = gk_arena_str(&plan->arena, gk_cstr(name)), .type = gk_weight_type(dtype), .source = source};
    if (!tensor.type)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: tensor %s has type \"%.*s\"; use a checkpoint in F32, F16 or BF16",
                       source->path, name, GK_STR_ARG(dtype));

    json_object *shape = gk_json_get(entry, "shape"), *offsets = gk_json_get(entry, "data_offsets");
    int64_t sizes[GK_MAX_WEIGHT_RANK], begin = gk_json_index(gk_json_at(offsets, 0)),
                                       end = gk_json_index(gk_json_at(offsets, 1));
    for (size_t i = 0; i < GK_COUNT(sizes); i++)
        sizes[i] = gk_json_index(gk_json_at(shape, i));
    if (!gk_weight_shape(&tensor, sizes, gk_json_length(shape)) || begin < 0 || end < begin ||
        (uint64_t)(end - begin) != gk_tensor_bytes(&tensor))
        return gk_fail(err, GK_ERR_FORMAT, "%s: the shape and offsets of tensor %s do not agree; download it again",
                       source->path, name);
    if ((uint64_t)end > source->size - data_start)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it is cut off at %" PRIu64 " bytes, and tensor %s ends at %" PRIu64 "; download it again",
                       source->path, source->size, name, data_start + (uint64_t)end);
    tensor.offset = data_start + (uint64_t)begin;
    return gk_plan_add(plan, &tensor, err);
}

static int compare_places(const void *left, const void *right) {
    const gk_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (gk_tensor_bytes(a) > gk_tensor_bytes(b)) - (gk_tensor_bytes(a) < gk_tensor_bytes(b));
}

/* The format has each byte of the data belong to exactly one tensor. */
static gk_status check_coverage(gk_plan *plan, size_t first, const gk_source *source, uint64_t at, gk_error *err) {
    size_t count = plan->tensor_count - first;
    if (count)
        qsort(plan->tensors + first, count, sizeof *plan->tensors, compare_places);
    for (size_t i = first; i < plan->tensor_count && plan->tensors[i].offset <= at; i++) {
        if (plan->tensors[i].offset < at)
            return gk_fail(err, GK_ERR_FORMAT, "%s: tensors %.*s and %.*s overlap; download it again", source->path,
                           GK_STR_ARG(plan->tensors[i - 1].name), GK_STR_ARG(plan->tensors[i].name));
        at += gk_tensor_bytes(&plan->tensors[i]);
    }
    if (at < source->size)
        return gk_fail(err, GK_ERR_FORMAT, "%s: the bytes from %" PRIu64 " belong to no tensor; download it again",
                       source->path, at);
    return GK_OK;
}

gk_status gk_safetensors_read(gk_plan *plan, const gk_source *source, gk_error *err) {
    gk_cursor cursor = gk_source_cursor(source, 0);
    gk_str header = gk_cursor_str(&cursor, gk_cursor_uint(&cursor, 8));
    if (cursor.overrun)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it is cut off within its header; download it again", source->path);
    gk_arena scratch = {0};
    json_object *table = NULL;
    size_t first = plan->tensor_count;
    gk_status status = gk_json_parse(&scratch, source->path, header, &table, err);
    if (status == GK_OK)
        for (gk_json_member m = gk_json_members(table); status == GK_OK && gk_json_next(&m);)
            if (strcmp(m.key, "__metadata__") != 0)
                status = add_tensor(plan, source, cursor.at, m.key, m.value, err);
    gk_arena_free(&scratch);
    GK_TRY(status);
    return check_coverage(plan, first, source, cursor.at, err);
}
