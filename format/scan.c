#include "format/scan.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "format/values.h"

typedef struct {
    gk_scanned *results;
    bool check_values;
} scanner;

/* Passes from the parallel stage to the ordered one. */
static _Thread_local gk_scanned found;

static gk_status check_chunk(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)err;
    const gk_tensor *tensor = chunk->tensor;
    found = (gk_scanned){.bad_row = -1};
    for (int64_t row = 0; ((const scanner *)state)->check_values && row < chunk->count; row++) {
        gk_row_state row_state = gk_row_inspect(
            tensor->type, (const char *)chunk->data + (uint64_t)row * gk_tensor_row_bytes(tensor), tensor->dim[0]);
        found.zero_rows += row_state == GK_ROW_ZERO;
        if (row_state == GK_ROW_NOT_FINITE && found.bad_row < 0)
            found.bad_row = chunk->row + row;
    }
    return GK_OK;
}

static gk_status add_chunk(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)err;
    scanner *s = state;
    gk_scanned *result = &s->results[chunk->index];
    result->hash = chunk->hash;
    if (result->bad_row < 0)
        result->bad_row = found.bad_row;
    result->zero_rows += found.zero_rows;
    return GK_OK;
}

gk_status gk_scan(const gk_plan *plan, int threads, gk_progress progress, gk_scanned *results, gk_error *err) {
    for (size_t i = 0; i < plan->tensor_count; i++)
        results[i] = (gk_scanned){GK_EMPTY_HASH, -1};
    scanner s = {.results = results, .check_values = !plan->origin.big_endian};
    gk_walk walk = {.parallel = check_chunk,
                    .ordered = add_chunk,
                    .state = &s,
                    .threads = threads,
                    .stage = "reading",
                    .progress = progress,
                    .hash = true};
    return gk_tensors_walk(plan->tensors, plan->tensor_count, &walk, err);
}

typedef struct {
    XXH64_state_t tensor, whole;
    uint64_t *hashes;
} hasher;

static gk_status add_to_xxh64(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)err;
    hasher *h = state;
    if (chunk->row == 0)
        XXH64_reset(&h->tensor, 0);
    XXH64_update(&h->tensor, chunk->data, chunk->size);
    XXH64_update(&h->whole, chunk->data, chunk->size);
    h->hashes[chunk->index] = XXH64_digest(&h->tensor);
    return GK_OK;
}

gk_status gk_scan_xxh64(const gk_plan *plan, gk_progress progress, uint64_t *hashes, gk_error *err) {
    hasher h = {.hashes = hashes};
    XXH64_reset(&h.whole, 0);
    for (size_t i = 0; i < plan->tensor_count; i++)
        hashes[i] = XXH64("", 0, 0);
    gk_walk walk = {.ordered = add_to_xxh64, .state = &h, .stage = "reading", .progress = progress};
    GK_TRY(gk_tensors_walk(plan->tensors, plan->tensor_count, &walk, err));
    hashes[plan->tensor_count] = XXH64_digest(&h.whole);
    return GK_OK;
}
