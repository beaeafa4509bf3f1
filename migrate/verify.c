/* Checking the written weights. What is read back from the output and what the source holds are decoded apart, with no
 * code of the repacking, and must agree as closely as the treatment promises. */
#include <math.h>
#include <stdatomic.h>

#include "base/half.h"
#include "format/gguf.h"
#include "format/legacy/retired.h"
#include "migrate/passes.h"

/* A piece is compared at a time: whole blocks of any type, and small enough for the L1 cache. */
enum { PIECE = 1024, TWIN_BLOCK = 32 };

typedef struct comparison {
    const char *path;
    gk_treatment treatment;
    const gk_type *type;
    const uint8_t *written;
    float largest_error;
} comparison;

/* Whether each weight is within relative * |expected| + slack. */
static bool agree(comparison *c, const float *expected, const float *actual, size_t count, float relative,
                  float slack) {
    bool close = true;
    for (size_t i = 0; i < count; i++) {
        float error = fabsf(actual[i] - expected[i]);
        close &= error <= relative * fabsf(expected[i]) + slack;
        c->largest_error = GK_MAX(error, c->largest_error);
    }
    return close;
}

/* ---- Twins: the same codes, and scales that are at most rounded */

static inline float f16_at(const uint8_t *bytes) {
    uint16_t half;
    memcpy(&half, bytes, sizeof half);
    return gk_f16_to_f32(half);
}

/* A block of today's Q4_0, Q4_1, Q5_0, Q5_1 or Q8_0. */
static inline void unpack_current(const gk_type *type, const uint8_t *restrict block, gk_block_fields *restrict f) {
    const uint8_t *codes = block + type->block_bytes - 16;
    f->d = f16_at(block);
    f->m = type->id == GK_TYPE_Q4_1 || type->id == GK_TYPE_Q5_1 ? f16_at(block + 2) : 0;
    f->qh = 0;
    if (type->id == GK_TYPE_Q5_0 || type->id == GK_TYPE_Q5_1)
        memcpy(&f->qh, codes - sizeof f->qh, sizeof f->qh);
    if (type->id == GK_TYPE_Q8_0)
        memcpy(f->q, block + 2, sizeof f->q);
    else
        for (int i = 0; i < 16; i++) {
            f->q[i] = codes[i] & 15;
            f->q[i + 16] = codes[i] >> 4;
        }
}

/* Rounding to F16 moves a number by at most 2^-11 of itself, or by 2^-25 if it is tiny. */
static inline bool is_kept(float before, float after, bool rounded) {
    if (!rounded)
        return gk_f32_bits(before) == gk_f32_bits(after);
    return fabsf(after - before) <= 0x1p-11f * fabsf(before) || fabsf(after - before) <= 0x1p-25f;
}

/* Comparing fields is stricter than comparing weights, and several times as fast. Weights are expanded only for a
 * block whose error could be the largest so far. */
static bool twins_agree(comparison *c, const gk_retired_type *old, const uint8_t *source, size_t blocks) {
    gk_block_fields befores[PIECE / TWIN_BLOCK], afters[PIECE / TWIN_BLOCK];
    const gk_type type = *c->type;
    old->unpack(source, befores, blocks);
    for (size_t i = 0; i < blocks; i++)
        unpack_current(&type, c->written + i * type.block_bytes, &afters[i]);
    float largest_code = type.id == GK_TYPE_Q8_0 ? 128 : type.id == GK_TYPE_Q4_0 ? 8 : 15;
    for (size_t i = 0; i < blocks; i++) {
        const gk_block_fields *before = &befores[i], *after = &afters[i];
        if (memcmp(before->q, after->q, sizeof after->q) != 0 || before->qh != after->qh ||
            !is_kept(before->d, after->d, old->float_scales) || !is_kept(before->m, after->m, old->float_scales))
            return false;
        if (fabsf(after->d - before->d) * largest_code + fabsf(after->m - before->m) > c->largest_error) {
            float expected[TWIN_BLOCK], actual[TWIN_BLOCK];
            old->type.decode(source + i * old->type.block_bytes, expected, TWIN_BLOCK);
            type.decode(c->written + i * type.block_bytes, actual, TWIN_BLOCK);
            agree(c, expected, actual, TWIN_BLOCK, 0, 0);
        }
    }
    return true;
}

/* ---- Everything else */

/* A weight may be off by two levels of the new type, whose codes span the largest weight of its block. */
static bool agree_but_for_encoding(comparison *c, const float *expected, const float *actual, size_t count) {
    size_t len = c->type->block_len;
    if (len == 1)
        return c->type->id != GK_TYPE_F32 && agree(c, expected, actual, count, 0x1p-8f, 0x1p-25f);
    int code_bits = c->type->id == GK_TYPE_Q8_0 ? 8 : c->type->id == GK_TYPE_Q6_K ? 6 : 5;
    float tolerance = ldexpf(4, -code_bits);
    bool close = true;
    for (size_t i = 0; i < count; i += len) {
        float peak = 0;
        for (size_t j = i; j < i + len; j++)
            peak = GK_MAX(peak, fabsf(expected[j]));
        close &= agree(c, expected + i, actual + i, len, 0, tolerance * peak + 0x1p-12f);
    }
    return close;
}

static bool piece_agrees(comparison *c, const gk_type *source_type, const uint8_t *source, size_t count) {
    if (source_type == c->type)
        return memcmp(source, c->written, gk_row_bytes(c->type, count)) == 0;
    if (gk_retired(source_type) && c->treatment != GK_WIDENED)
        return twins_agree(c, gk_retired(source_type), source, count / TWIN_BLOCK);
    float expected[PIECE], actual[PIECE];
    source_type->decode(source, expected, count);
    c->type->decode(c->written, actual, count);
    return memcmp(expected, actual, count * sizeof(float)) == 0 ||
           (c->treatment == GK_WIDENED && agree_but_for_encoding(c, expected, actual, count));
}

static gk_status compare_rows(const gk_tensor *from, const uint8_t *src, int64_t row, int64_t count, void *state,
                              gk_error *err) {
    comparison *c = state;
    int64_t total = count * from->dim[0];
    for (int64_t at = 0; at < total; at += PIECE) {
        size_t len = GK_MIN(total - at, (int64_t)PIECE);
        if (!piece_agrees(c, from->type, src + gk_row_bytes(from->type, at), len))
            return gk_fail(err, GK_ERR_IO,
                           "%s: verification failed, as %.*s was not written as it was read, near row %lld; check the "
                           "disk and memory, and that nothing else is changing the file",
                           c->path, GK_STR_ARG(from->name), (long long)(row + at / from->dim[0]));
        c->written += gk_row_bytes(c->type, len);
    }
    return GK_OK;
}

gk_status gk_migration_check(void *migration, const gk_chunk *chunk, gk_error *err) {
    const gk_migration *m = migration;
    const gk_reference *reference = &m->references[chunk->index];
    comparison c = {.path = m->plan->path,
                    .treatment = reference->change->treatment,
                    .type = chunk->tensor->type,
                    .written = chunk->data};
    GK_TRY(gk_for_strips(&reference->tensor, chunk->row, chunk->count, compare_rows, &c, err));
    float seen = atomic_load(&reference->change->largest_error);
    while (c.largest_error > seen &&
           !atomic_compare_exchange_weak(&reference->change->largest_error, &seen, c.largest_error))
        ;
    return GK_OK;
}

gk_status gk_migration_write(gk_migration *m, const char *path, gk_writing options, gk_error *err) {
    options.check = gk_migration_check;
    options.check_state = m;
    GK_TRY(gk_gguf_write(m->plan, path, &options, err));
    for (gk_change *change = m->changes; change < m->changes + m->change_count; change++)
        if (change->treatment == GK_ROUNDED && change->largest_error == 0)
            change->treatment = GK_REPACKED; /* The scales came from F16 weights, and lost nothing. */
    return GK_OK;
}
