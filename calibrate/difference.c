/* Tensors are paired by name and streamed side by side, so memory stays flat. */
#include "calibrate/difference.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "format/gguf.h"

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

static int64_t first_different_item(const gk_value *a, const gk_value *b) {
    if (!a || !b || a->type != GK_ARRAY || b->type != GK_ARRAY)
        return -1;
    for (size_t i = 0; i < GK_MIN(a->array.count, b->array.count); i++) {
        gk_value x = gk_value_item(a, i), y = gk_value_item(b, i);
        if (!gk_value_equal(&x, &y))
            return (int64_t)i;
    }
    return -1;
}

/* Hashes, padding and the like describe a file and not the model, so they are left out. */
static void compare_keys(const gk_meta *base, const gk_meta *other, gk_differences *out) {
    for (size_t i = 0; i < base->count + other->count; i++) {
        gk_str key = i < base->count ? base->entries[i].key : other->entries[i - base->count].key;
        const gk_value *a = gk_meta_find(base, key), *b = gk_meta_find(other, key);
        if (!gk_gguf_is_writer_key(key) && !(a && b && (i >= base->count || gk_value_equal(a, b))))
            out->keys[out->key_count++] =
                (gk_key_difference){.key = key, .base = a, .other = b, .item = first_different_item(a, b)};
    }
}

gk_status gk_compare_files(const gk_plan *base, gk_plan *other, int threads, const gk_progress *progress,
                           gk_differences *out, gk_error *err) {
    gk_difference *pairs = GK_NEW(&other->arena, gk_difference, base->tensor_count + other->tensor_count);
    *out = (gk_differences){GK_NEW(&other->arena, gk_key_difference, base->meta.count + other->meta.count), pairs};
    gk_tensor *walked = GK_NEW(&other->arena, gk_tensor, base->tensor_count);
    walk_state state = {PTHREAD_MUTEX_INITIALIZER, GK_NEW(&other->arena, gk_difference *, base->tensor_count)};
    GK_TRY(gk_arena_check(&other->arena, err));
    compare_keys(&base->meta, &other->meta, out);
    GK_TRY(pair_up(base, other, pairs, &out->tensor_count, err));

    size_t walked_count = 0;
    for (gk_difference *pair = pairs; pair < pairs + out->tensor_count; pair++)
        if (pair->likeness == GK_IDENTICAL) {
            state.pairs[walked_count] = pair;
            walked[walked_count++] = *pair->base;
        }
    gk_walk walk = {
        .parallel = compare_chunk, .state = &state, .threads = threads, .stage = "comparing", .progress = *progress};
    GK_TRY(gk_tensors_walk(walked, walked_count, &walk, err));
    for (gk_difference *pair = pairs; pair < pairs + out->tensor_count; pair++) {
        pair->relative_error = pair->squared_error == 0 ? 0 : sqrt(pair->squared_error / pair->squared_weights);
        out->different_tensors += pair->likeness != GK_IDENTICAL;
    }
    return GK_OK;
}
