/* A block decodes to finite weights exactly when its F16 scales are finite, and to zeros when they are zero, so nothing
 * needs decoding. */
#include "format/values.h"

#include <string.h>

#include "format/blocks.h"

/* Where a block keeps its floats: `count` 16-bit words from `offset`, each holding the exponent bits `exponent`. */
typedef struct {
    size_t offset, count;
    uint16_t exponent;
} float_fields;

#define SCALES(block, count)                                                                                           \
    { offsetof(block, d), count, 0x7c00 }

static const float_fields fields_of[GK_TYPE_ID_END] = {
    [GK_TYPE_F32] = {2, 1, 0x7f80},
    [GK_TYPE_F16] = {0, 1, 0x7c00},
    [GK_TYPE_BF16] = {0, 1, 0x7f80},
    [GK_TYPE_Q4_0] = SCALES(gk_block_q4_0, 1),
    [GK_TYPE_Q4_1] = SCALES(gk_block_q4_1, 2),
    [GK_TYPE_Q5_0] = SCALES(gk_block_q5_0, 1),
    [GK_TYPE_Q5_1] = SCALES(gk_block_q5_1, 2),
    [GK_TYPE_Q8_0] = SCALES(gk_block_q8_0, 1),
    [GK_TYPE_Q2_K] = SCALES(gk_block_q2_k, 2),
    [GK_TYPE_Q3_K] = SCALES(gk_block_q3_k, 1),
    [GK_TYPE_Q4_K] = SCALES(gk_block_q4_k, 2),
    [GK_TYPE_Q5_K] = SCALES(gk_block_q5_k, 2),
    [GK_TYPE_Q6_K] = SCALES(gk_block_q6_k, 1),
    [GK_TYPE_IQ4_NL] = SCALES(gk_block_iq4_nl, 1),
    [GK_TYPE_IQ4_XS] = SCALES(gk_block_iq4_xs, 1),
};

bool gk_type_shows_values(const gk_type *type) {
    return !type->retired && type->id < GK_TYPE_ID_END && fields_of[type->id].count > 0;
}

typedef struct {
    uint16_t carries, bits;
} summary;

/* Adding one to an all-ones exponent carries into the sign's place. */
static inline void summarize(summary *s, const uint16_t *words, size_t count, size_t stride, uint16_t exponent) {
    uint16_t carries = 0, bits = 0, one = exponent & (uint16_t)-exponent;
    for (size_t i = 0; i < count; i++) {
        carries |= (uint16_t)((words[i * stride] & exponent) + one);
        bits |= words[i * stride];
    }
    s->carries |= carries;
    s->bits |= bits;
}

gk_row_state gk_row_inspect(const gk_type *type, const void *row, int64_t len) {
    if (!gk_type_shows_values(type)) {
        const char *bytes = row;
        return !bytes[0] && memcmp(bytes, bytes + 1, gk_row_bytes(type, len) - 1) == 0 ? GK_ROW_ZERO : GK_ROW_SOUND;
    }
    const float_fields *fields = &fields_of[type->id];
    size_t blocks = (size_t)len / type->block_len, stride = type->block_bytes / 2;
    summary s = {0};
    for (size_t field = 0; field < fields->count; field++) {
        const uint16_t *words = (const uint16_t *)row + fields->offset / 2 + field;
        /* The constant strides vectorize. */
        if (stride == 1)
            summarize(&s, words, blocks, 1, fields->exponent);
        else if (stride == 2)
            summarize(&s, words, blocks, 2, fields->exponent);
        else
            summarize(&s, words, blocks, stride, fields->exponent);
    }
    return s.carries >> 15 ? GK_ROW_NOT_FINITE : s.bits & 0x7fff ? GK_ROW_SOUND : GK_ROW_ZERO;
}
