/* Tensors are paired by name and streamed side by side, so memory stays flat. */
#include "calibrate/difference.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "format/stream.h"

enum { SPAN = 1024 }; /* Weights decoded at once: whole blocks of every type. */

typedef struct walk_state {
    pthread_mutex_t lock;
    gk_difference **pairs; /* By index in the walk. */
} walk_state;

static void measure(gk_difference *sums, const char *base, const char *other, int64_t count) {
    const gk_type *base_type = sums->base->type, *other_type = sums->other->type;
    for (int64_t at = 0; at < count; at += SPAN) {
        float a[SPAN], b[SPAN];
        int64_t len = GK_MIN(SPAN, count - at);
        base_type->decode(base + gk_row_bytes(base_type, at), a, len);
        other_type->decode(other + gk_row_bytes(other_type, at), b, len);
        for (int64_t i = 0; i < len; i++) {
            double error = (double)b[i] - a[i]; /* Not finite if either is not, and then nor is the sum. */
            sums->squared_error += error * error;
            sums->squared_weights += (double)a[i] * a[i];
            sums->largest_error = GK_MAX(sums->largest_error, fabs(error));
        }
    }
}

static gk_status compare_chunk(void *user, const gk_chunk *chunk, gk_error *err) {
    walk_state *state = user;
    gk_difference *pair = state->pairs[chunk->index], part = {.base = pair->base, .other = pair->other};
    void *rows = malloc((size_t)chunk->count * gk_tensor_row_bytes(part.other));
    if (!rows)
        return gk_fail_memory(err);
    gk_status status = gk_tensor_read(part.other, chunk->row, chunk->count, rows, err);
    if (status == GK_OK) {
        bool same = part.base->type == part.other->type && memcmp(rows, chunk->data, chunk->size) == 0;
        bool decodable = part.base->type->decode && part.other->type->decode;
        if (decodable)
            measure(&part, chunk->data, rows, chunk->count * part.base->dim[0]);
        pthread_mutex_lock(&state->lock);
        if (!same)
            pair->likeness = decodable ? GK_MEASURED : GK_UNDECODABLE;
        pair->squared_error += part.squared_error;
        pair->squared_weights += part.squared_weights;
        pair->largest_error = GK_MAX(pair->largest_error, part.largest_error);
        pthread_mutex_unlock(&state->lock);
    }
    free(rows);
    return status;
}

static gk_status pair_up(const gk_plan *base, gk_plan *other, gk_difference *pairs, size_t *count, gk_error *err) {
    const gk_strmap *in_base, *in_other;
    GK_TRY(gk_plan_names(base, &other->arena, &in_base, err));
    GK_TRY(gk_plan_names(other, &other->arena, &in_other, err));
    for (const gk_tensor *tensor = base->tensors; tensor < base->tensors + base->tensor_count; tensor++) {
        int32_t at = gk_strmap_get(in_other, tensor->name);
        const gk_tensor *twin = at < 0 ? NULL : &other->tensors[at];
        gk_likeness likeness = at < 0                               ? GK_ONLY_IN_BASE
                               : gk_tensor_same_shape(tensor, twin) ? GK_IDENTICAL
                                                                    : GK_OTHER_SHAPE;
        pairs[(*count)++] = (gk_difference){.base = tensor, .other = twin, .likeness = likeness};
    }
    for (size_t i = 0; i < other->tensor_count; i++)
        if (gk_strmap_get(in_base, other->tensors[i].name) < 0)
            pairs[(*count)++] = (gk_difference){.other = &other->tensors[i], .likeness = GK_ONLY_IN_OTHER};
    return GK_OK;
}

gk_status gk_compare_tensors(const gk_plan *base, gk_plan *other, int threads, const gk_progress *progress,
                             gk_difference **out, size_t *count, gk_error *err) {
    gk_difference *pairs = *out = GK_NEW(&other->arena, gk_difference, base->tensor_count + other->tensor_count);
    gk_tensor *walked = GK_NEW(&other->arena, gk_tensor, base->tensor_count);
    walk_state state = {PTHREAD_MUTEX_INITIALIZER, GK_NEW(&other->arena, gk_difference *, base->tensor_count)};
    GK_TRY(gk_arena_check(&other->arena, err));
    *count = 0;
    GK_TRY(pair_up(base, other, pairs, count, err));

    size_t walked_count = 0;
    for (gk_difference *pair = pairs; pair < pairs + *count; pair++)
        if (pair->likeness == GK_IDENTICAL) {
            state.pairs[walked_count] = pair;
            walked[walked_count++] = *pair->base;
        }
    gk_walk walk = {
        .parallel = compare_chunk, .state = &state, .threads = threads, .stage = "comparing", .progress = *progress};
    return gk_tensors_walk(walked, walked_count, &walk, err);
}
