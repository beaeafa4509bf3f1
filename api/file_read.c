/* Reading a gk_file. The files whose names start with file_ need no runtime and no checkpoint code. */
#include <inttypes.h>

#include "base/escape.h"
#include "format/gguf.h"
#include "model/naming.h"

const char *gk_version(void) {
    return GK_VERSION;
}

void gk_file_close(gk_file *file) {
    gk_plan_free(file);
}

const char *gk_file_note(const gk_file *file, size_t index) {
    return index < file->note_count ? file->notes[index] : NULL;
}

size_t gk_file_key_count(const gk_file *file) {
    return file->meta.count;
}

gk_str gk_file_key(const gk_file *file, size_t index) {
    return index < file->meta.count ? file->meta.entries[index].key : gk_cstr("");
}

bool gk_file_get(const gk_file *file, const char *key, gk_value *out) {
    const gk_value *value = gk_meta_get(&file->meta, key);
    if (value)
        *out = *value;
    return value != NULL;
}

bool gk_file_get_string(const gk_file *file, const char *key, gk_str *out) {
    const gk_value *value = gk_meta_get(&file->meta, key);
    if (!value || value->type != GK_STRING)
        return false;
    *out = value->s;
    return true;
}

bool gk_file_get_int(const gk_file *file, const char *key, int64_t *out) {
    return gk_value_int(gk_meta_get(&file->meta, key), out);
}

bool gk_file_get_float(const gk_file *file, const char *key, double *out) {
    return gk_value_float(gk_meta_get(&file->meta, key), out);
}

void gk_file_describe_value(const gk_file *file, size_t index, char *text, size_t size) {
    gk_buf line = {0};
    if (index < file->meta.count && size >= sizeof "...") {
        gk_value_describe(&line, &file->meta.entries[index].value, size);
        gk_escape_terminal_into(text, size, gk_buf_str(&line));
    } else if (size > 0) {
        text[0] = '\0';
    }
    gk_buf_free(&line);
}

size_t gk_file_tensor_count(const gk_file *file) {
    return file->tensor_count;
}

gk_tensor_info gk_file_tensor(const gk_file *file, size_t index) {
    if (index >= file->tensor_count)
        return (gk_tensor_info){.name = gk_cstr(""), .type = ""};
    const gk_tensor *tensor = &file->tensors[index];
    gk_tensor_info info = {
        .name = tensor->name, .type = tensor->type->name, .rank = tensor->rank, .bytes = gk_tensor_bytes(tensor)};
    memcpy(info.dim, tensor->dim, sizeof info.dim);
    return info;
}

/* An old LLaMA file has the same tensors as its GGUF, so they answer to either name. */
static const gk_tensor *find_by_gguf_name(const gk_file *file, gk_str name) {
    gk_slot wanted, slot;
    for (size_t i = 0; file->origin.family && gk_slot_parse(name, &wanted) && i < file->tensor_count; i++)
        if (gk_naming_parse(&gk_meta_naming, file->tensors[i].name, &slot) && slot.role == wanted.role &&
            slot.layer == wanted.layer && slot.bias == wanted.bias)
            return &file->tensors[i];
    return NULL;
}

bool gk_file_find_tensor(const gk_file *file, const char *name, size_t *index) {
    const gk_tensor *tensor = gk_plan_find(file, gk_cstr(name));
    if (tensor || (tensor = find_by_gguf_name(file, gk_cstr(name))))
        *index = (size_t)(tensor - file->tensors);
    return tensor != NULL;
}

const void *gk_file_tensor_data(const gk_file *file, size_t index) {
    return index < file->tensor_count ? gk_tensor_data(&file->tensors[index]) : NULL;
}

static gk_status check_rows(const gk_file *file, size_t index, int64_t first, int64_t count, gk_error *err) {
    if (index >= file->tensor_count)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: it has %zu tensors, so none has the index %zu", file->path,
                       file->tensor_count, index);
    int64_t rows = gk_tensor_rows(&file->tensors[index]);
    if (first < 0 || count < 0 || count > rows - first)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: tensor %.*s has %" PRId64 " rows, so not %" PRId64 " from row %" PRId64, file->path,
                       GK_STR_ARG(file->tensors[index].name), rows, count, first);
    return GK_OK;
}

gk_status gk_file_read_rows(const gk_file *file, size_t index, int64_t first, int64_t count, void *dst, gk_error *err) {
    GK_TRY(check_rows(file, index, first, count, err));
    GK_REQUIRE(dst);
    return count ? gk_tensor_read(&file->tensors[index], first, count, dst, err) : GK_OK;
}

gk_status gk_file_read_floats(const gk_file *file, size_t index, int64_t first, int64_t count, float *dst,
                              gk_error *err) {
    GK_TRY(check_rows(file, index, first, count, err));
    GK_TRY(gk_gguf_require_little_endian(file, err));
    GK_REQUIRE(dst);
    return count ? gk_tensor_read_f32(&file->tensors[index], first, count, dst, err) : GK_OK;
}
