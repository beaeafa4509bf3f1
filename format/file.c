/* The public face of a plan: include/ggkit_format.h. */

#include "base/escape.h"
#include "format/gguf.h"

const char *gk_version(void) {
    return GK_VERSION;
}

gk_status gk_file_open(const char *path, gk_file **out, gk_error *err) {
    return gk_gguf_open(path, NULL, out, err);
}

void gk_file_close(gk_file *file) {
    gk_plan_free(file);
}

size_t gk_file_key_count(const gk_file *file) {
    return file->meta.count;
}

gk_str gk_file_key(const gk_file *file, size_t index) {
    return index < file->meta.count ? file->meta.entries[index].key : gk_cstr("");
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
    gk_tensor_info info = {tensor->name, tensor->type->name, tensor->rank, .bytes = gk_tensor_bytes(tensor)};
    memcpy(info.dim, tensor->dim, sizeof info.dim);
    return info;
}
