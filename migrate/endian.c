/* Big-endian tensor data: every number of more than one byte is swapped, and codes are not. */
#include "format/blocks.h"
#include "format/legacy/retired.h"
#include "migrate/steps.h"

typedef struct field {
    uint8_t offset, size;
} field;

typedef struct block_fields {
    gk_type_id id;
    field fields[4]; /* Ends with a size of 0. */
} block_fields;

#define FIELD(block, member)                                                                                           \
    { offsetof(gk_block_##block, member), sizeof(((gk_block_##block *)0)->member) }

static const block_fields blocks[] = {
    {GK_TYPE_Q4_0, {FIELD(q4_0, d)}},
    {GK_TYPE_Q4_1, {FIELD(q4_1, d), FIELD(q4_1, m)}},
    {GK_TYPE_Q5_0, {FIELD(q5_0, d), FIELD(q5_0, qh)}},
    {GK_TYPE_Q5_1, {FIELD(q5_1, d), FIELD(q5_1, m), FIELD(q5_1, qh)}},
    {GK_TYPE_Q8_0, {FIELD(q8_0, d)}},
    {GK_TYPE_Q2_K, {FIELD(q2_k, d), FIELD(q2_k, dmin)}},
    {GK_TYPE_Q3_K, {FIELD(q3_k, d)}},
    {GK_TYPE_Q4_K, {FIELD(q4_k, d), FIELD(q4_k, dmin)}},
    {GK_TYPE_Q5_K, {FIELD(q5_k, d), FIELD(q5_k, dmin)}},
    {GK_TYPE_Q6_K, {FIELD(q6_k, d)}},
    {GK_TYPE_IQ4_NL, {FIELD(iq4_nl, d)}},
    {GK_TYPE_IQ4_XS, {FIELD(iq4_xs, d), FIELD(iq4_xs, scales_high)}},
};

static const block_fields small_k_blocks[] = {
    {GK_TYPE_Q2_K, {{20, 2}, {22, 2}}}, {GK_TYPE_Q3_K, {{26, 2}}}, {GK_TYPE_Q4_K, {{0, 2}, {2, 2}}},
    {GK_TYPE_Q5_K, {{0, 2}}},           {GK_TYPE_Q6_K, {{52, 2}}},
};

static void reverse(uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < size / 2; i++) {
        uint8_t first = bytes[i];
        bytes[i] = bytes[size - 1 - i];
        bytes[size - 1 - i] = first;
    }
}

static gk_status read_swapped(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const block_fields *layout = wrapped->extra;
    GK_TRY(gk_tensor_read(&wrapped->inner, row, count, dst, err));
    uint8_t *end = (uint8_t *)dst + count * gk_tensor_row_bytes(tensor);
    for (uint8_t *block = dst; block < end; block += tensor->type->block_bytes)
        for (const field *f = layout->fields; f->size; f++)
            reverse(block + f->offset, f->size);
    return GK_OK;
}

gk_status gk_swap_bytes(gk_plan *plan, gk_tensor *tensor, gk_error *err) {
    block_fields number = {.fields = {{0, tensor->type->block_bytes}}};
    const block_fields *layout = tensor->type->block_len == 1 ? &number : NULL;
    for (size_t i = 0; i < GK_COUNT(blocks); i++)
        if (gk_type_is(tensor->type, blocks[i].id))
            layout = &blocks[i];
    for (size_t i = 0; i < GK_COUNT(small_k_blocks); i++)
        if (tensor->type == gk_type_of_small_k(small_k_blocks[i].id))
            layout = &small_k_blocks[i];
    if (!layout)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: %.*s is big-endian %s, which ggkit cannot swap; use a little-endian copy of the model",
                       plan->path, GK_STR_ARG(tensor->name), tensor->type->name);
    return gk_tensor_wrap(&plan->arena, tensor, read_swapped, layout, sizeof *layout, err);
}
