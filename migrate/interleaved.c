/* The removed ARM types: Q4_0 or IQ4_NL blocks, interleaved across a group of rows. For each column of blocks a group
 * holds every row's scale, then every row's code bytes in pieces of a few. */
#include <stdlib.h>

#include "base/half.h"
#include "format/blocks.h"
#include "migrate/passes.h"

enum { SCALE_BYTES = 2, CODE_BYTES = 16, BLOCK_BYTES = SCALE_BYTES + CODE_BYTES, BLOCK_LEN = 32 };

typedef struct interleaving {
    uint32_t id;
    gk_type_id plain;
    int rows, piece;
} interleaving;

static const interleaving interleavings[] = {
    {31, GK_TYPE_Q4_0, 4, 4},
    {32, GK_TYPE_Q4_0, 4, 8},
    {33, GK_TYPE_Q4_0, 8, 8},
    {36, GK_TYPE_IQ4_NL, 4, 4},
};

static const interleaving *interleaving_of(const gk_type *type) {
    for (size_t i = 0; i < GK_COUNT(interleavings); i++)
        if (interleavings[i].id == type->id)
            return &interleavings[i];
    return NULL;
}

bool gk_is_interleaved(const gk_type *type) {
    return interleaving_of(type) != NULL;
}

static void extract_block(const interleaving *how, const uint8_t *column, int member, uint8_t *block) {
    memcpy(block, column + member * SCALE_BYTES, SCALE_BYTES);
    const uint8_t *piece = column + how->rows * SCALE_BYTES + member * how->piece;
    uint8_t flip = how->plain == GK_TYPE_Q4_0 ? 0x88 : 0;
    for (uint8_t *codes = block + SCALE_BYTES; codes < block + BLOCK_BYTES; piece += how->rows * how->piece)
        for (int i = 0; i < how->piece; i++)
            *codes++ = piece[i] ^ flip;
}

/* The reference's way to the same weights. Flipping a Q4_0 code's top bit made it a signed nibble. */
static void decode_block(const interleaving *how, const uint8_t *column, int member, float *weights) {
    static const int8_t signed_nibbles[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    static const int8_t iq4_levels[16] = {GK_IQ4_LEVELS};
    const int8_t *levels = how->plain == GK_TYPE_Q4_0 ? signed_nibbles : iq4_levels;
    float scale = gk_f16_to_f32(column[2 * member] | column[2 * member + 1] << 8);
    for (int j = 0; j < CODE_BYTES; j++) {
        uint8_t byte = column[2 * how->rows + (j / how->piece * how->rows + member) * how->piece + j % how->piece];
        weights[j] = scale * levels[byte & 15];
        weights[j + CODE_BYTES] = scale * levels[byte >> 4];
    }
}

static void take_row(const gk_tensor *tensor, const interleaving *how, const uint8_t *group, int member, void *dst) {
    for (int64_t i = 0; i < tensor->dim[0] / BLOCK_LEN; i++, group += how->rows * BLOCK_BYTES) {
        if (gk_type_is(tensor->type, GK_TYPE_F32))
            decode_block(how, group, member, (float *)dst + i * BLOCK_LEN);
        else
            extract_block(how, group, member, (uint8_t *)dst + i * BLOCK_BYTES);
    }
}

static void swap_scales(const gk_tensor *tensor, const interleaving *how, uint8_t *group) {
    for (int64_t i = 0; i < tensor->dim[0] / BLOCK_LEN; i++, group += how->rows * BLOCK_BYTES)
        for (uint8_t *scale = group; scale < group + how->rows * SCALE_BYTES; scale += SCALE_BYTES)
            memcpy(scale, (uint8_t[]){scale[1], scale[0]}, SCALE_BYTES);
}

static gk_status read_plain(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    const gk_wrapped *wrapped = tensor->state;
    const gk_tensor *inner = &wrapped->inner;
    bool big_endian = *(const bool *)wrapped->extra;
    const interleaving *how = interleaving_of(inner->type);
    uint8_t *group = malloc(how->rows * gk_tensor_row_bytes(inner));
    gk_status status = group ? GK_OK : gk_fail_memory(err);
    for (int64_t i = 0; i < count && status == GK_OK; i++) {
        int member = (int)((row + i) % how->rows);
        if (i == 0 || member == 0) {
            status = gk_tensor_read(inner, row + i - member, how->rows, group, err);
            if (status == GK_OK && big_endian)
                swap_scales(inner, how, group);
        }
        if (status == GK_OK)
            take_row(tensor, how, group, member, (uint8_t *)dst + i * gk_tensor_row_bytes(tensor));
    }
    free(group);
    return status;
}

gk_status gk_deinterleave(gk_plan *plan, gk_tensor *tensor, gk_tensor *reference, gk_error *err) {
    const interleaving *how = interleaving_of(tensor->type);
    if (tensor->dim[1] % how->rows)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: %.*s is %s, but its rows do not make groups of %d; the file is damaged, so fetch it again",
                       plan->path, GK_STR_ARG(tensor->name), tensor->type->name, how->rows);
    GK_TRY(gk_tensor_wrap(&plan->arena, tensor, read_plain, &plan->origin.big_endian, sizeof(bool), err));
    tensor->type = gk_type_by_id(how->plain);
    *reference = *tensor;
    reference->type = gk_type_by_id(GK_TYPE_F32);
    return GK_OK;
}
