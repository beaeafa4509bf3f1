#include "format/stats.h"

#include <math.h>
#include <stdlib.h>

#include "format/gguf.h"

static const gk_tensor_stats no_weights = {.min = INFINITY, .max = -INFINITY};

/* Passes from the parallel stage to the ordered one, so that sums do not depend on timing. */
static _Thread_local gk_tensor_stats chunk_stats;

static gk_tensor_stats with_row(gk_tensor_stats stats, const float *row, int64_t len) {
    for (int64_t i = 0; i < len; i++) {
        if (isfinite(row[i])) {
            stats.min = GK_MIN(stats.min, row[i]);
            stats.max = GK_MAX(stats.max, row[i]);
            stats.sum += row[i];
            stats.finite++;
        } else if (isnan(row[i])) {
            stats.nans++;
        } else {
            stats.infinities++;
        }
    }
    return stats;
}

static gk_status measure_chunk(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)state;
    const gk_tensor *tensor = chunk->tensor;
    chunk_stats = no_weights;
    float *row = malloc((size_t)tensor->dim[0] * sizeof *row);
    if (!row)
        return gk_fail_memory(err);
    for (size_t at = 0; at < chunk->size; at += gk_tensor_row_bytes(tensor)) {
        tensor->type->decode((const char *)chunk->data + at, row, tensor->dim[0]);
        chunk_stats = with_row(chunk_stats, row, tensor->dim[0]);
    }
    free(row);
    return GK_OK;
}

static gk_status add_chunk(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)err;
    gk_tensor_stats *total = (gk_tensor_stats *)state + chunk->index;
    total->finite += chunk_stats.finite;
    total->nans += chunk_stats.nans;
    total->infinities += chunk_stats.infinities;
    total->min = GK_MIN(total->min, chunk_stats.min);
    total->max = GK_MAX(total->max, chunk_stats.max);
    total->sum += chunk_stats.sum;
    return GK_OK;
}

gk_status gk_plan_stats(const gk_plan *plan, const bool *wanted, gk_progress progress, gk_tensor_stats *stats,
                        gk_error *err) {
    GK_TRY(gk_gguf_require_little_endian(plan, err));
    gk_tensor *tensors = calloc(plan->tensor_count + 1, sizeof *tensors);
    if (!tensors)
        return gk_fail_memory(err);
    for (size_t i = 0; i < plan->tensor_count; i++) {
        stats[i] = no_weights;
        stats[i].known = wanted[i] && plan->tensors[i].type->decode;
        tensors[i] = plan->tensors[i];
        if (!stats[i].known)
            tensors[i].dim[1] = 0;
    }
    gk_walk walk = {
        .parallel = measure_chunk, .ordered = add_chunk, .state = stats, .stage = "reading", .progress = progress};
    gk_status status = gk_tensors_walk(tensors, plan->tensor_count, &walk, err);
    free(tensors);
    return status;
}
