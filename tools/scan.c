/* A block decodes to finite weights exactly when its F16 scales are finite, so nothing needs decoding. */
#include "tools/scan.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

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

bool gk_scan_checks_values(const gk_type *type) {
    return !type->retired && fields_of[type->id].count > 0;
}

/* Adding one to an all-ones exponent carries into the sign's place. */
static inline bool any_special(const uint16_t *words, size_t count, size_t stride, uint16_t exponent) {
    uint16_t carries = 0, one = exponent & (uint16_t)-exponent;
    for (size_t i = 0; i < count; i++)
        carries |= (uint16_t)((words[i * stride] & exponent) + one);
    return carries >> 15;
}

static bool row_is_finite(const gk_tensor *tensor, const char *row) {
    const float_fields *fields = &fields_of[tensor->type->id];
    size_t blocks = (size_t)tensor->dim[0] / tensor->type->block_len, stride = tensor->type->block_bytes / 2;
    for (size_t field = 0; field < fields->count; field++) {
        const uint16_t *words = (const uint16_t *)(row + fields->offset) + field;
        /* The constant strides vectorize. */
        if (stride == 1   ? any_special(words, blocks, 1, fields->exponent)
            : stride == 2 ? any_special(words, blocks, 2, fields->exponent)
                          : any_special(words, blocks, stride, fields->exponent))
            return false;
    }
    return true;
}

typedef struct {
    XXH3_state_t hash;
    gk_scanned *results;
    bool check_values;
} scanner;

/* Passes from the parallel stage to the ordered one. */
static _Thread_local int64_t chunk_bad_row;

static gk_status check_chunk(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)err;
    chunk_bad_row = -1;
    if (!((const scanner *)state)->check_values || !gk_scan_checks_values(chunk->tensor->type))
        return GK_OK;
    size_t row_bytes = gk_tensor_row_bytes(chunk->tensor);
    for (int64_t row = 0; row < chunk->count && chunk_bad_row < 0; row++)
        if (!row_is_finite(chunk->tensor, (const char *)chunk->data + (size_t)row * row_bytes))
            chunk_bad_row = chunk->row + row;
    return GK_OK;
}

static gk_status hash_chunk(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)err;
    scanner *s = state;
    gk_scanned *result = &s->results[chunk->index];
    if (chunk->row == 0)
        XXH3_64bits_reset(&s->hash);
    XXH3_64bits_update(&s->hash, chunk->data, chunk->size);
    result->hash = XXH3_64bits_digest(&s->hash);
    if (result->bad_row < 0)
        result->bad_row = chunk_bad_row;
    return GK_OK;
}

gk_status gk_scan(const gk_plan *plan, int threads, gk_progress progress, gk_scanned *results, gk_error *err) {
    for (size_t i = 0; i < plan->tensor_count; i++)
        results[i] = (gk_scanned){XXH3_64bits("", 0), -1};
    scanner s = {.results = results, .check_values = !plan->origin.big_endian};
    gk_walk walk = {check_chunk, hash_chunk, &s, threads, "reading", progress};
    return gk_tensors_walk(plan->tensors, plan->tensor_count, &walk, err);
}
