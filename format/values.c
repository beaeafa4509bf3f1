/* A block decodes to finite weights exactly when its F16 scales are finite, and to zeros when they are zero, so only
 * types without such scales need decoding. */
#include "format/values.h"

#include <math.h>
#include <string.h>

#include "base/error.h"

bool gk_type_shows_values(const gk_type *type) {
    return !type->retired && type->decode;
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

static gk_row_state inspect_decoded(const gk_type *type, const char *row, int64_t len) {
    int nonzero = 0, not_finite = 0;
    for (int64_t at = 0; at < len; at += GK_LONGEST_BLOCK) {
        float weights[GK_LONGEST_BLOCK];
        int count = (int)GK_MIN(len - at, GK_LONGEST_BLOCK);
        type->decode(row + gk_row_bytes(type, at), weights, count);
        for (int i = 0; i < count; i++) {
            nonzero |= weights[i] != 0;
            not_finite |= !(fabsf(weights[i]) < INFINITY);
        }
    }
    return not_finite ? GK_ROW_NOT_FINITE : nonzero ? GK_ROW_SOUND : GK_ROW_ZERO;
}

gk_row_state gk_row_inspect(const gk_type *type, const void *row, int64_t len) {
    if (!gk_type_shows_values(type)) {
        const char *bytes = row;
        return !bytes[0] && memcmp(bytes, bytes + 1, gk_row_bytes(type, len) - 1) == 0 ? GK_ROW_ZERO : GK_ROW_SOUND;
    }
    if (type->scale_count == 0 && (type->block_len > 1 || type->block_bytes == 1))
        return inspect_decoded(type, row, len);
    /* A plain float counts as its own scale. The upper half of an F32 is a BF16. */
    size_t first = type->id == GK_TYPE_F32 ? 1 : type->scale_offset / 2;
    uint16_t exponent = type->id == GK_TYPE_F32 || type->id == GK_TYPE_BF16 ? 0x7f80 : 0x7c00;
    size_t blocks = (size_t)len / type->block_len, stride = type->block_bytes / 2;
    summary s = {0};
    for (size_t field = 0; field < GK_MAX(type->scale_count, 1); field++) {
        const uint16_t *words = (const uint16_t *)row + first + field;
        /* The constant strides vectorize. */
        if (stride == 1)
            summarize(&s, words, blocks, 1, exponent);
        else if (stride == 2)
            summarize(&s, words, blocks, 2, exponent);
        else
            summarize(&s, words, blocks, stride, exponent);
    }
    return s.carries >> 15 ? GK_ROW_NOT_FINITE : s.bits & 0x7fff ? GK_ROW_SOUND : GK_ROW_ZERO;
}
