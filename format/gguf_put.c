/* Serializing a GGUF header. */
#include "format/gguf_header.h"

static void put_uint(gk_buf *out, uint64_t value, unsigned size) {
    gk_buf_append(out, &value, size);
}

static void put_string(gk_buf *out, gk_str text) {
    put_uint(out, text.len, 8);
    gk_buf_append(out, text.ptr, text.len);
}

static void put_value(gk_buf *out, const gk_value *value) {
    if (value->type == GK_STRING) {
        put_string(out, value->s);
    } else if (value->type != GK_ARRAY) {
        put_uint(out, gk_value_bits(value), gk_value_type_size(value->type));
    } else {
        unsigned size = gk_value_type_size(value->array.type);
        put_uint(out, value->array.type, 4);
        put_uint(out, value->array.count, 8);
        gk_buf_append(out, value->array.items, value->array.count * size);
        for (size_t i = 0; size == 0 && i < value->array.count; i++) {
            gk_value item = gk_value_item(value, i);
            put_value(out, &item);
        }
    }
}

void gk_gguf_put_entry(gk_buf *out, const gk_entry *entry) {
    put_string(out, entry->key);
    put_uint(out, entry->value.type, 4);
    put_value(out, &entry->value);
}

static void put_tensor(gk_buf *out, const gk_tensor *tensor) {
    put_string(out, tensor->name);
    put_uint(out, (uint64_t)tensor->rank, 4);
    gk_buf_append(out, tensor->dim, (size_t)tensor->rank * sizeof *tensor->dim);
    put_uint(out, tensor->type->id, 4);
}

void gk_gguf_put_header(gk_buf *out, const gk_entry *entries, size_t entry_count, const gk_tensor *tensors,
                        size_t tensor_count) {
    gk_buf_append(out, "GGUF", 4);
    put_uint(out, 3, 4);
    put_uint(out, tensor_count, 8);
    put_uint(out, entry_count, 8);
    for (size_t i = 0; i < entry_count; i++)
        gk_gguf_put_entry(out, &entries[i]);
    uint64_t offset = 0;
    for (size_t i = 0; i < tensor_count; i++) {
        put_tensor(out, &tensors[i]);
        put_uint(out, offset, 8);
        offset += gk_align_up(gk_tensor_bytes(&tensors[i]), GK_GGUF_ALIGNMENT);
    }
}
