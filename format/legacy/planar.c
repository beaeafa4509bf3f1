/* The first quantized files kept each row's minima, scales and codes in three runs. They have the header and the size
 * of their successors, so only the scales can tell: read the wrong way, many are really codes or minima. */
#include <math.h>
#include <stdlib.h>

#include "format/legacy/retired.h"

enum { CODE_BYTES = 16, SAMPLED_TENSORS = 16, SAMPLED_BLOCKS = 256 };

static bool may_be_planar(const gk_tensor *tensor) {
    return tensor->type->retired && (tensor->type->id == GK_TYPE_Q4_0 || tensor->type->id == GK_TYPE_Q4_1);
}

static void gather_row(const gk_type *type, const uint8_t *row, size_t blocks, uint8_t *dst) {
    bool has_minimum = type->id == GK_TYPE_Q4_1;
    const uint8_t *scales = row + (has_minimum ? blocks * sizeof(float) : 0), *codes = scales + blocks * sizeof(float);
    for (size_t i = 0; i < blocks; i++, dst += type->block_bytes) {
        memcpy(dst, scales + i * sizeof(float), sizeof(float));
        if (has_minimum)
            memcpy(dst + sizeof(float), row + i * sizeof(float), sizeof(float));
        memcpy(dst + type->block_bytes - CODE_BYTES, codes + i * CODE_BYTES, CODE_BYTES);
    }
}

static gk_status read_gathered(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    GK_TRY(gk_tensor_read(&wrapped->inner, row, count, dst, err));
    size_t row_bytes = gk_tensor_row_bytes(tensor);
    uint8_t *copy = malloc(row_bytes);
    if (!copy)
        return gk_fail_memory(err);
    for (uint8_t *at = dst; count > 0; count--, at += row_bytes)
        gather_row(tensor->type, memcpy(copy, at, row_bytes), row_bytes / tensor->type->block_bytes, at);
    free(copy);
    return GK_OK;
}

/* Only Q4_0 was ever written with negative scales. */
static bool is_plausible_scale(const gk_type *type, const uint8_t *bytes) {
    float scale;
    memcpy(&scale, bytes, sizeof scale);
    if (type->id == GK_TYPE_Q4_0)
        scale = fabsf(scale);
    return scale == 0 || (scale > 0x1p-30f && scale < 16);
}

/* How many more scales are plausible in the planar reading than in the other, from the tensor's middle row on. */
static int planar_lead(const gk_tensor *tensor) {
    const gk_type *type = tensor->type;
    size_t blocks = tensor->dim[0] / type->block_len, first_scale = type->id == GK_TYPE_Q4_1 ? blocks : 0;
    size_t end = gk_tensor_rows(tensor) * blocks, start = gk_tensor_rows(tensor) / 2 * blocks;
    int lead = 0;
    for (size_t i = start; i < GK_MIN(end, start + SAMPLED_BLOCKS); i++) {
        const uint8_t *row = (const uint8_t *)gk_tensor_data(tensor) + i / blocks * gk_tensor_row_bytes(tensor);
        lead += is_plausible_scale(type, row + (first_scale + i % blocks) * sizeof(float));
        lead -= is_plausible_scale(type, row + i % blocks * type->block_bytes);
    }
    return lead;
}

gk_status gk_gather_if_planar(gk_plan *plan, bool *planar, gk_error *err) {
    int lead = 0;
    for (size_t i = 0, sampled = 0; i < plan->tensor_count && sampled < SAMPLED_TENSORS; i++)
        if (may_be_planar(&plan->tensors[i])) {
            lead += planar_lead(&plan->tensors[i]);
            sampled++;
        }
    *planar = lead > 0;
    for (size_t i = 0; *planar && i < plan->tensor_count; i++)
        if (may_be_planar(&plan->tensors[i]))
            GK_TRY(gk_tensor_wrap(&plan->arena, &plan->tensors[i], read_gathered, NULL, 0, err));
    return GK_OK;
}
