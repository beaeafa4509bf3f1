/* Changing a gk_file. Whatever a caller passes is checked here, so that the writer can trust it. */
#include <inttypes.h>
#include <math.h>
#include <pthread.h>

#include "format/edit.h"
#include "format/limits.h"

gk_status gk_file_create(gk_file **out, gk_error *err) {
    return gk_plan_create("the new file", out, err);
}

/* ---- Keys */

static bool fits_its_type(const gk_value *value) {
    if (value->type == GK_F32)
        return !isfinite(value->f) || isfinite((float)value->f);
    return value->type == GK_BOOL ? value->u <= 1 : gk_value_from_bits(value->type, gk_value_bits(value)).u == value->u;
}

static gk_status copy_value(gk_arena *arena, gk_value *value, int depth, gk_error *err);

static gk_status copy_string(gk_arena *arena, gk_str *text, gk_error *err) {
    if (text->len > GK_MAX_STRING_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "a string is past the limit of 64 MiB; shorten it");
    if (text->len && !text->ptr)
        return gk_fail(err, GK_ERR_ARGUMENT, "a string has a length but no bytes; give them");
    *text = gk_arena_str(arena, text->len ? *text : gk_cstr(""));
    return gk_arena_check(arena, err);
}

static gk_status copy_items(gk_arena *arena, gk_array *array, int depth, gk_error *err) {
    if (array->count > GK_MAX_ARRAY_ITEMS || depth >= GK_MAX_ARRAY_DEPTH)
        return gk_fail(err, GK_ERR_LIMIT, "an array is past the limit of %d items or %d levels; make it smaller",
                       GK_MAX_ARRAY_ITEMS, GK_MAX_ARRAY_DEPTH);
    if (array->count && !array->items)
        return gk_fail(err, GK_ERR_ARGUMENT, "an array has a count but no items; give them");
    size_t size = array->type == GK_STRING  ? sizeof(gk_str)
                  : array->type == GK_ARRAY ? sizeof(gk_value)
                                            : gk_value_type_size(array->type);
    void *items = gk_arena_copy(arena, array->count ? array->items : "", array->count * size);
    GK_TRY(gk_arena_check(arena, err));
    array->items = items;
    for (size_t i = 0; i < array->count; i++) {
        if (array->type == GK_STRING)
            GK_TRY(copy_string(arena, (gk_str *)items + i, err));
        if ((array->type == GK_ARRAY && ((gk_value *)items)[i].type != GK_ARRAY) ||
            (array->type == GK_BOOL && ((uint8_t *)items)[i] > 1))
            return gk_fail(err, GK_ERR_ARGUMENT, "item %zu is not of the array's type; correct it", i);
        if (array->type == GK_ARRAY)
            GK_TRY(copy_value(arena, (gk_value *)items + i, depth + 1, err));
    }
    return GK_OK;
}

static gk_status copy_value(gk_arena *arena, gk_value *value, int depth, gk_error *err) {
    unsigned type = value->type == GK_ARRAY ? value->array.type : value->type;
    if (type >= GK_VALUE_TYPE_END)
        return gk_fail(err, GK_ERR_ARGUMENT, "%u is no gk_value_type; correct it", type);
    if (value->type == GK_ARRAY)
        return copy_items(arena, &value->array, depth, err);
    if (value->type == GK_STRING)
        return copy_string(arena, &value->s, err);
    if (!fits_its_type(value))
        return gk_fail(err, GK_ERR_ARGUMENT, "the value does not fit in %s; choose a wider type",
                       gk_value_type_name(value->type));
    *value = gk_value_from_bits(value->type, gk_value_bits(value));
    return GK_OK;
}

gk_status gk_file_set(gk_file *file, const char *key, const gk_value *value, gk_error *err) {
    GK_REQUIRE(key);
    GK_REQUIRE(value);
    gk_value copy = *value;
    GK_TRY(gk_error_within(err, copy_value(&file->arena, &copy, 0, err), key));
    return gk_meta_set_checked(&file->meta, gk_cstr(key), copy, err);
}

gk_status gk_file_remove(gk_file *file, const char *key, gk_error *err) {
    GK_REQUIRE(key);
    return gk_edit_remove(file, gk_cstr(key), err);
}

/* ---- Tensors */

static gk_status describe_tensor(gk_file *file, const gk_tensor_info *info, gk_tensor *out, gk_error *err) {
    if (!info->name.ptr || info->name.len == 0 || info->name.len > GK_MAX_TENSOR_NAME ||
        memchr(info->name.ptr, 0, info->name.len))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: a tensor's name has 1 to %d bytes and no NUL; choose another",
                       file->path, GK_MAX_TENSOR_NAME);
    *out = (gk_tensor){.name = gk_arena_str(&file->arena, info->name),
                       .type = info->type ? gk_type_by_name(info->type) : NULL,
                       .rank = info->rank};
    bool fits_rank = info->rank >= 1 && info->rank <= 4;
    for (int axis = 0; axis < 4; axis++) {
        out->dim[axis] = axis < info->rank ? info->dim[axis] : 1;
        fits_rank &= axis < info->rank ? info->dim[axis] > 0 : info->dim[axis] == 0 || info->dim[axis] == 1;
    }
    if (!out->type)
        return gk_fail(err, GK_ERR_ARGUMENT, "tensor %.*s: '%s' is no type of today's GGUF; choose another",
                       GK_STR_ARG(info->name), info->type ? info->type : "");
    if (fits_rank && out->dim[0] % out->type->block_len != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "tensor %.*s: %s needs rows of a multiple of %u; choose another type",
                       GK_STR_ARG(info->name), out->type->name, out->type->block_len);
    if (!fits_rank || !gk_tensor_shape_is_valid(out))
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "tensor %.*s: its shape is not valid; give 1 to 4 positive dimensions, as many as its rank",
                       GK_STR_ARG(info->name));
    return gk_arena_check(&file->arena, err);
}

static gk_status put(gk_file *file, const gk_tensor *tensor, gk_error *err) {
    gk_tensor *old = gk_plan_find(file, tensor->name);
    file->tensors_changed = true;
    if (!old)
        return gk_plan_add(file, tensor, err);
    *old = *tensor;
    return GK_OK;
}

gk_status gk_file_put_tensor(gk_file *file, const gk_tensor_info *info, const void *data, gk_error *err) {
    GK_REQUIRE(info);
    gk_tensor tensor;
    GK_TRY(describe_tensor(file, info, &tensor, err));
    if (!data || info->bytes != gk_tensor_bytes(&tensor))
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "tensor %.*s: %s %s takes %" PRIu64 " bytes, not %" PRIu64 "; check its shape and type",
                       GK_STR_ARG(tensor.name), tensor.type->name, gk_tensor_shape(&tensor).text,
                       gk_tensor_bytes(&tensor), data ? info->bytes : 0);
    tensor.state = data;
    return put(file, &tensor, err);
}

struct gk_row_lock {
    pthread_mutex_t mutex;
};

typedef struct {
    gk_row_source rows;
    struct gk_row_lock *lock;
} caller_rows;

static gk_status read_from_caller(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const caller_rows *source = tensor->state;
    pthread_mutex_lock(&source->lock->mutex);
    bool done = source->rows.read(source->rows.user, row, count, dst);
    pthread_mutex_unlock(&source->lock->mutex);
    return done ? GK_OK
                : gk_fail(err, GK_ERR_CANCELLED, "tensor %.*s: its source stopped at row %" PRId64,
                          GK_STR_ARG(tensor->name), row);
}

static void destroy_lock(void *lock) {
    pthread_mutex_destroy(&((struct gk_row_lock *)lock)->mutex);
}

/* Recursive, since one source may read the rows of another. */
static gk_status make_lock(gk_file *file, gk_error *err) {
    struct gk_row_lock *lock = GK_NEW(&file->arena, struct gk_row_lock, 1);
    pthread_mutexattr_t kind;
    if (!lock || pthread_mutexattr_init(&kind) != 0)
        return gk_fail_memory(err);
    bool made =
        pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_RECURSIVE) == 0 && pthread_mutex_init(&lock->mutex, &kind) == 0;
    pthread_mutexattr_destroy(&kind);
    if (!made || !gk_arena_defer(&file->arena, destroy_lock, lock))
        return gk_fail_memory(err);
    file->row_lock = lock;
    return GK_OK;
}

gk_status gk_file_put_rows(gk_file *file, const gk_tensor_info *info, const gk_row_source *rows, gk_error *err) {
    GK_REQUIRE(info);
    gk_tensor tensor;
    GK_TRY(describe_tensor(file, info, &tensor, err));
    if (!rows || !rows->read)
        return gk_fail(err, GK_ERR_ARGUMENT, "tensor %.*s: it has no source of rows; give one",
                       GK_STR_ARG(tensor.name));
    GK_TRY(file->row_lock ? GK_OK : make_lock(file, err));
    tensor.read = read_from_caller;
    tensor.state = gk_arena_copy(&file->arena, &(caller_rows){*rows, file->row_lock}, sizeof(caller_rows));
    return tensor.state ? put(file, &tensor, err) : gk_fail_memory(err);
}

gk_status gk_file_drop_tensor(gk_file *file, const char *name, gk_error *err) {
    GK_REQUIRE(name);
    gk_tensor *tensor = gk_plan_find(file, gk_cstr(name));
    if (!tensor)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: it has no tensor %s; check the name", file->path, name);
    file->tensors_changed = true;
    file->tensor_count--;
    memmove(tensor, tensor + 1, (size_t)(file->tensors + file->tensor_count - tensor) * sizeof *tensor);
    return GK_OK;
}
