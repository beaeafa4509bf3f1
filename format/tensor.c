/* Shapes, and reading rows. */
#include "format/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/checksum.h"

bool gk_tensor_shape_is_valid(const gk_tensor *tensor) {
    int64_t room = INT64_C(1) << 56; /* Leaves space to multiply by any element size. */
    for (int i = 0; i < 4; i++) {
        if (tensor->dim[i] < 0 || tensor->dim[i] > room)
            return false;
        room /= GK_MAX(tensor->dim[i], 1);
    }
    return tensor->dim[0] % tensor->type->block_len == 0;
}

bool gk_tensor_same_shape(const gk_tensor *a, const gk_tensor *b) {
    return memcmp(a->dim, b->dim, sizeof a->dim) == 0;
}

gk_shape_text gk_tensor_shape(const gk_tensor *tensor) {
    gk_shape_text shape = {"["};
    size_t len = 1;
    for (int i = 0; i < tensor->rank; i++)
        len += (size_t)snprintf(shape.text + len, sizeof shape.text - len, "%s%" PRId64, i ? ", " : "", tensor->dim[i]);
    shape.text[len] = ']';
    return shape;
}

const void *gk_tensor_data(const gk_tensor *tensor) {
    if (tensor->read || !tensor->source)
        return tensor->read ? NULL : tensor->state;
    gk_checksums_touch(tensor->source, tensor->offset, gk_tensor_bytes(tensor));
    return tensor->source->data + tensor->offset;
}

gk_status gk_tensor_read(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    uint64_t row_bytes = gk_tensor_row_bytes(tensor), start = (uint64_t)row * row_bytes;
    size_t size = (size_t)count * row_bytes;
    if (size == 0)
        return GK_OK;
    if (tensor->read)
        return tensor->read(tensor, row, count, dst, err);
    if (tensor->source)
        return gk_source_read(tensor->source, tensor->offset + start, size, dst, err);
    memcpy(dst, (const char *)tensor->state + start, size);
    return GK_OK;
}

gk_status gk_tensor_read_f32(const gk_tensor *tensor, int64_t row, int64_t count, float *dst, gk_error *err) {
    if (gk_type_is(tensor->type, GK_TYPE_F32) || count == 0 || tensor->dim[0] == 0)
        return gk_tensor_read(tensor, row, count, dst, err);
    if (!tensor->type->decode)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "tensor %.*s is %s, which ggkit can copy but not decode; %s",
                       GK_STR_ARG(tensor->name), tensor->type->name,
                       tensor->type->retired ? "upgrade it first" : "use a file in another type");
    size_t row_bytes = gk_tensor_row_bytes(tensor);
    char *stored = malloc((size_t)count * row_bytes);
    if (!stored)
        return gk_fail_memory(err);
    gk_status status = gk_tensor_read(tensor, row, count, stored, err);
    /* A row at a time, since some old layouts span the row. */
    for (int64_t i = 0; status == GK_OK && i < count; i++)
        tensor->type->decode(stored + (size_t)i * row_bytes, dst + i * tensor->dim[0], tensor->dim[0]);
    free(stored);
    return status;
}
