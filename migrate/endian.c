/* Big-endian tensor data: every number of more than one byte is swapped, and codes are not. */
#include "migrate/passes.h"

static void reverse(uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < size / 2; i++) {
        uint8_t first = bytes[i];
        bytes[i] = bytes[size - 1 - i];
        bytes[size - 1 - i] = first;
    }
}

static gk_status read_swapped(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const gk_type *type = tensor->type;
    /* The whole of a plain type is one number. Of the blocks, three have an integer of high bits after their scales. */
    size_t number_at = type->scale_offset + 2 * type->scale_count;
    size_t number_size = type->block_len == 1                                   ? type->block_bytes
                         : type->id == GK_TYPE_Q5_0 || type->id == GK_TYPE_Q5_1 ? 4
                         : type->id == GK_TYPE_IQ4_XS                           ? 2
                                                                                : 0;
    GK_TRY(gk_tensor_read(&wrapped->inner, row, count, dst, err));
    uint8_t *end = (uint8_t *)dst + count * gk_tensor_row_bytes(tensor);
    for (uint8_t *block = dst; block < end; block += type->block_bytes) {
        for (size_t at = type->scale_offset; at < number_at; at += 2)
            reverse(block + at, 2);
        reverse(block + number_at, number_size);
    }
    return GK_OK;
}

gk_status gk_swap_bytes(gk_plan *plan, gk_tensor *tensor, gk_error *err) {
    /* No tool has defined a big-endian form of the other blocks. */
    uint32_t id = tensor->type->id;
    bool has_form = id <= GK_TYPE_Q6_K || id == GK_TYPE_IQ4_NL || id == GK_TYPE_IQ4_XS;
    if (tensor->type->block_len > 1 && (tensor->type->scale_count == 0 || !has_form))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: %.*s is big-endian %s, which ggkit cannot swap; use a little-endian copy of the model",
                       plan->path, GK_STR_ARG(tensor->name), tensor->type->name);
    return gk_tensor_wrap(&plan->arena, tensor, read_swapped, NULL, 0, err);
}
