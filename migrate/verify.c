/* Checking the written weights. What is read back from the output is decoded as any runtime would decode it, the
 * source by its own plain decoder, and the two must agree as closely as the treatment promises. */
#include <math.h>
#include <stdatomic.h>

#include "base/half.h"
#include "format/gguf.h"
#include "migrate/steps.h"

enum { PIECE = 1024 }; /* Weights compared at a time: whole blocks of any type, and small enough for the L1 cache. */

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
    int32_t largest = 0, apart = 0;
#pragma omp simd reduction(max : largest) reduction(| : apart)
    for (size_t i = 0; i < count; i++) {
        float error = fabsf(actual[i] - expected[i]);
        apart |= !(error <= relative * fabsf(expected[i]) + slack);
        largest = GK_MAX(largest, (int32_t)gk_f32_bits(error)); /* Non-negative floats sort as their bits do. */
    }
    c->largest_error = GK_MAX(c->largest_error, gk_f32_from_bits(largest));
    return !apart;
}

/* Rounding to F16 moves a scale by at most 2^-11 of itself, or 2^-25 if it is tiny. A wrong code moves a weight by
 * 2^-7 of itself or more. */
static bool agree_but_for_rounding(comparison *c, const float *expected, const float *actual, size_t count) {
    const float relative = 0x1p-10f, tiny = 0x1p-25f * 128;
    if (c->type->id != GK_TYPE_Q4_1)
        return agree(c, expected, actual, count, relative, tiny);
    bool same = true;
    for (size_t i = 0; i < count; i += 32) {
        uint16_t minimum;
        memcpy(&minimum, c->written + gk_row_bytes(c->type, i) + sizeof(uint16_t), sizeof minimum);
        same &= agree(c, expected + i, actual + i, 32, relative, 2 * relative * fabsf(gk_f16_to_f32(minimum)) + tiny);
    }
    return same;
}

/* A weight may be off by two steps of the new type, whose codes span the largest weight of its block. */
static bool agree_but_for_encoding(comparison *c, const float *expected, const float *actual, size_t count) {
    size_t len = c->type->block_len;
    if (len == 1)
        return c->type->id != GK_TYPE_F32 && agree(c, expected, actual, count, 0x1p-8f, 0x1p-25f);
    float steps = ldexpf(4, -(int)(8 * c->type->block_bytes / len));
    bool same = true;
    for (size_t i = 0; i < count; i += len) {
        float peak = 0;
        for (size_t j = i; j < i + len; j++)
            peak = GK_MAX(peak, fabsf(expected[j]));
        same &= agree(c, expected + i, actual + i, len, 0, steps * peak + 0x1p-12f);
    }
    return same;
}

static bool piece_agrees(comparison *c, const gk_type *source_type, const uint8_t *source, size_t count) {
    float expected[PIECE], actual[PIECE];
    source_type->decode(source, expected, count);
    c->type->decode(c->written, actual, count);
    if (memcmp(expected, actual, count * sizeof(float)) == 0)
        return true;
    if (c->treatment == GK_ROUNDED)
        return agree_but_for_rounding(c, expected, actual, count);
    return c->treatment == GK_WIDENED && agree_but_for_encoding(c, expected, actual, count);
}

static gk_status compare_rows(const gk_tensor *from, const uint8_t *src, int64_t row, int64_t count, void *state,
                              gk_error *err) {
    comparison *c = state;
    int64_t total = count * from->dim[0];
    for (int64_t at = 0; at < total; at += PIECE) {
        size_t len = GK_MIN(total - at, (int64_t)PIECE), size = gk_row_bytes(c->type, len);
        const uint8_t *source = src + gk_row_bytes(from->type, at);
        if (from->type == c->type ? memcmp(source, c->written, size) != 0 : !piece_agrees(c, from->type, source, len))
            return gk_fail(err, GK_ERR_IO,
                           "%s: verification failed, as %.*s was not written as it was read, near row %lld; check the "
                           "disk and memory, and that nothing else is changing the file",
                           c->path, GK_STR_ARG(from->name), (long long)(row + at / from->dim[0]));
        c->written += size;
    }
    return GK_OK;
}

gk_status gk_migration_check(void *migration, const gk_chunk *chunk, gk_error *err) {
    const gk_migration *m = migration;
    const gk_witness *witness = &m->witnesses[chunk->index];
    comparison c = {m->plan->path, witness->change->treatment, chunk->tensor->type, chunk->data};
    GK_TRY(gk_for_strips(&witness->tensor, chunk->row, chunk->count, compare_rows, &c, err));
    float seen = atomic_load(&witness->change->largest_error);
    while (c.largest_error > seen &&
           !atomic_compare_exchange_weak(&witness->change->largest_error, &seen, c.largest_error))
        ;
    return GK_OK;
}

gk_status gk_migration_write(gk_migration *m, const char *path, gk_write_options options, gk_error *err) {
    options.check = gk_migration_check;
    options.check_state = m;
    GK_TRY(gk_gguf_write(m->plan, path, &options, err));
    for (gk_change *change = m->changes; change < m->changes + m->change_count; change++)
        if (change->treatment == GK_ROUNDED && change->largest_error == 0)
            change->treatment = GK_REPACKED; /* The scales came from F16 weights, and lost nothing. */
    return GK_OK;
}
