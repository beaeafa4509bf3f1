/* Rearranging rows into panels. shaders/weights.glsl reads them. */
#include "runtime/vulkan/panels.h"

#include <string.h>

#include "runtime/vulkan/memory.h"
#include "runtime/vulkan/shaders/interface.h"

/* Which end of a block is its rest. Either way, the codes stay aligned in the body. */
enum { NO_DECODER, PLAIN_FLOATS, REST_FIRST, REST_LAST };

static const uint8_t layouts[GK_TYPE_ID_END] = {
    [GK_TYPE_F32] = PLAIN_FLOATS, [GK_TYPE_F16] = PLAIN_FLOATS,  [GK_TYPE_BF16] = PLAIN_FLOATS,
    [GK_TYPE_Q4_0] = REST_FIRST,  [GK_TYPE_Q4_1] = REST_FIRST,   [GK_TYPE_Q5_0] = REST_FIRST,
    [GK_TYPE_Q5_1] = REST_FIRST,  [GK_TYPE_Q8_0] = REST_FIRST,   [GK_TYPE_Q2_K] = REST_LAST,
    [GK_TYPE_Q3_K] = REST_LAST,   [GK_TYPE_Q4_K] = REST_LAST,    [GK_TYPE_Q5_K] = REST_LAST,
    [GK_TYPE_Q6_K] = REST_LAST,   [GK_TYPE_IQ4_NL] = REST_FIRST, [GK_TYPE_IQ4_XS] = REST_FIRST,
};

bool gk_vk_has_decoder(const gk_type *type) {
    return !type->retired && type->id < GK_TYPE_ID_END && layouts[type->id] != NO_DECODER;
}

uint64_t gk_vk_stack_rows(const gk_vk_stack *stack) {
    uint64_t rows = 0;
    for (int i = 0; i < stack->count; i++)
        rows += (uint64_t)stack->matrices[i].rows;
    return rows;
}

const gk_matrix *gk_vk_stack_find(const gk_vk_stack *stack, uint64_t *row) {
    if (*row >= gk_vk_stack_rows(stack))
        return NULL;
    const gk_matrix *matrix = stack->matrices;
    if (stack->alternates) {
        matrix += *row % 2;
        *row /= 2;
    }
    for (; *row >= (uint64_t)matrix->rows; matrix++)
        *row -= (uint64_t)matrix->rows;
    return matrix;
}

uint64_t gk_vk_body_chunks(const gk_matrix *matrix) {
    return (uint64_t)matrix->cols / matrix->type->block_len * (matrix->type->block_bytes / GK_VK_CHUNK);
}

uint64_t gk_vk_panel_bytes(const gk_matrix *matrix) {
    uint64_t row_bytes = gk_row_bytes(matrix->type, (int64_t)gk_vk_round_up((uint64_t)matrix->cols, GK_VK_RUN));
    return gk_vk_round_up(row_bytes, GK_VK_CHUNK) * GK_VK_PANEL;
}

static void part_row(const gk_matrix *matrix, uint64_t row, uint8_t *dst) {
    const gk_type *type = matrix->type;
    size_t row_bytes = gk_row_bytes(type, matrix->cols);
    size_t rest = type->block_bytes % GK_VK_CHUNK, body = type->block_bytes - rest;
    const uint8_t *src = (const uint8_t *)matrix->data + row * row_bytes, *end = src + row_bytes;
    if (layouts[type->id] == PLAIN_FLOATS) {
        memcpy(dst, src, row_bytes);
        return;
    }
    size_t body_at = layouts[type->id] == REST_FIRST ? rest : 0, rest_at = body_at ? 0 : body;
    /* Pieces of a fixed size are copied in place, where a call for each would take most of the loading time. */
    for (uint8_t *rests = dst + gk_vk_body_chunks(matrix) * GK_VK_CHUNK; src < end; src += type->block_bytes) {
        for (size_t i = 0; i < body; i += GK_VK_CHUNK, dst += GK_VK_CHUNK)
            memcpy(dst, src + body_at + i, GK_VK_CHUNK);
        for (size_t i = 0; i < rest; i += 2, rests += 2)
            memcpy(rests, src + rest_at + i, 2);
    }
}

void gk_vk_pack_panel(const gk_vk_stack *stack, uint64_t panel, uint8_t *scratch, uint8_t *dst) {
    size_t row_bytes = gk_vk_panel_bytes(stack->matrices) / GK_VK_PANEL;
    memset(scratch, 0, row_bytes * GK_VK_PANEL);
    for (size_t i = 0; i < GK_VK_PANEL; i++) {
        uint64_t row = panel * GK_VK_PANEL + i;
        const gk_matrix *matrix = gk_vk_stack_find(stack, &row);
        if (matrix)
            part_row(matrix, row, scratch + i * row_bytes);
    }
    for (size_t at = 0; at < row_bytes; at += GK_VK_CHUNK)
        for (size_t i = 0; i < GK_VK_PANEL; i++, dst += GK_VK_CHUNK)
            memcpy(dst, scratch + i * row_bytes + at, GK_VK_CHUNK);
}
