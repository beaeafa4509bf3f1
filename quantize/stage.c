/* Views that encode rows as they are read. */
#include "quantize/stage.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/half.h"
#include "quantize/feedback.h"

/* Rows pass through as floats in slabs that stay in cache. */
enum { SLAB_WEIGHTS = 1 << 16, SLAB_ROW_MULTIPLE = 8 };

typedef struct {
    const char *path;
    const float *importances; /* By expert and column. May be NULL. */
    gk_feedback *feedback;    /* May be NULL. */
    gk_encode_error *error;
    float range, *peak; /* The peak may be NULL. */
} stage;

static pthread_mutex_t error_lock = PTHREAD_MUTEX_INITIALIZER;

/* Sizes are in the order of their bits, with infinity and NaN last. The bias carries any past `range` into the sign. */
static bool all_within(const float *values, int64_t count, float range) {
    enum { RUN = 32 }; /* A loop of fixed length is vectorized at any optimization level. */
    uint32_t bias = INT32_MAX - gk_f32_bits(range), carries[RUN] = {0}, any = 0;
    int64_t i = 0;
    for (; i + RUN <= count; i += RUN)
        for (int k = 0; k < RUN; k++)
            carries[k] |= (gk_f32_bits(values[i + k]) & INT32_MAX) + bias;
    for (; i < count; i++)
        any |= (gk_f32_bits(values[i]) & INT32_MAX) + bias;
    for (int k = 0; k < RUN; k++)
        any |= carries[k];
    return any >> 31 == 0;
}

/* Fails at a weight that is not finite. Sets *peak to the size of the largest if that is out of range, or to 0. */
static gk_status check_weights(const gk_wrapped *view, int64_t row, int64_t count, const float *values, float *peak,
                               gk_error *err) {
    const stage *self = view->extra;
    int64_t columns = view->inner.dim[0];
    *peak = 0;
    if (all_within(values, count * columns, self->range))
        return GK_OK;
    for (int64_t at = 0; at < count * columns; at++) {
        if (!isfinite(values[at]))
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: tensor %.*s has %s weight in row %" PRId64 ", column %" PRId64
                           "; get a sound copy of the file",
                           self->path, GK_STR_ARG(view->inner.name), isnan(values[at]) ? "a NaN" : "an infinite",
                           row + at / columns, at % columns);
        *peak = GK_MAX(*peak, fabsf(values[at]));
    }
    pthread_mutex_lock(&error_lock);
    if (self->peak)
        *self->peak = GK_MAX(*self->peak, *peak);
    pthread_mutex_unlock(&error_lock);
    return GK_OK;
}

/* Handles some rows of one expert; `dst` has room for them in the view's type, and `floats` as floats. */
typedef gk_status slab_fn(const gk_tensor *tensor, int64_t row, int64_t count, float *floats, void *dst, gk_error *err);

static gk_status for_slabs(const gk_tensor *tensor, int64_t row, int64_t count, uint8_t *dst, slab_fn *handle,
                           gk_error *err) {
    int64_t most = GK_MIN(count, (SLAB_WEIGHTS / tensor->dim[0] / SLAB_ROW_MULTIPLE + 1) * SLAB_ROW_MULTIPLE);
    float *floats = malloc((size_t)(GK_MAX(most, 1) * tensor->dim[0]) * sizeof *floats);
    gk_status status = floats ? GK_OK : gk_fail_memory(err);
    for (int64_t end = row + count; status == GK_OK && row < end;) {
        int64_t rows = GK_MIN(GK_MIN(most, end - row), tensor->dim[1] - row % tensor->dim[1]);
        status = handle(tensor, row, rows, floats, dst, err);
        row += rows;
        dst += rows * gk_tensor_row_bytes(tensor);
    }
    free(floats);
    return status;
}

static gk_status check_slab(const gk_tensor *tensor, int64_t row, int64_t count, float *floats, void *dst,
                            gk_error *err) {
    tensor->type->decode(dst, floats, count * tensor->dim[0]);
    return check_weights(tensor->state, row, count, floats, &(float){0}, err);
}

static gk_status read_checked(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    GK_TRY(gk_tensor_read(&((const gk_wrapped *)tensor->state)->inner, row, count, dst, err));
    return for_slabs(tensor, row, count, dst, check_slab, err);
}

static gk_status encode_slab(const gk_tensor *tensor, int64_t row, int64_t count, float *floats, void *dst,
                             gk_error *err) {
    const gk_wrapped *view = tensor->state;
    const stage *self = view->extra;
    GK_TRY(gk_tensor_read_f32(&view->inner, row, count, floats, err));
    float peak;
    GK_TRY(check_weights(view, row, count, floats, &peak, err));
    if (peak > 0)
        return gk_fail(err, GK_ERR_LIMIT, "%s: tensor %.*s has a weight of %g, beyond the range of %s; keep its type",
                       self->path, GK_STR_ARG(view->inner.name), peak, tensor->type->name);
    gk_encode_job job = {.type = tensor->type, .src = floats, .dst = dst, .rows = count, .columns = tensor->dim[0]};
    if (self->importances)
        job.importance = self->importances + row / tensor->dim[1] % tensor->dim[2] * tensor->dim[0];
    gk_encode_error error = {0};
    if (self->feedback)
        GK_TRY(gk_feedback_encode(self->feedback, &job, &error, err));
    else
        error = gk_encode(&job);
    if (self->error) {
        pthread_mutex_lock(&error_lock);
        gk_add_error(self->error, error);
        pthread_mutex_unlock(&error_lock);
    }
    return GK_OK;
}

static gk_status read_encoded(const gk_tensor *tensor, int64_t row, int64_t count, void *dst, gk_error *err) {
    return for_slabs(tensor, row, count, dst, encode_slab, err);
}

static gk_status watch(gk_arena *arena, gk_tensor *tensor, stage self, gk_error *err) {
    bool checkable = tensor->type->decode && gk_tensor_elements(tensor) > 0;
    return checkable ? gk_tensor_wrap(arena, tensor, read_checked, &self, sizeof self, err) : GK_OK;
}

gk_status gk_tensor_watch(gk_arena *arena, gk_tensor *tensor, const gk_type *type, const char *path, float *peak,
                          gk_error *err) {
    return watch(arena, tensor, (stage){.path = path, .range = gk_type_range(type), .peak = peak}, err);
}

gk_tensor gk_tensor_unencoded(const gk_tensor *tensor) {
    gk_tensor source = tensor->read == read_encoded ? ((const gk_wrapped *)tensor->state)->inner : *tensor;
    source.name = tensor->name;
    return source;
}

/* What a few tokens show of an expert's inputs is mostly chance, so its importances are drawn towards their mean. Those
 * of an expert that saw none are all 0, and so count alike. NULL if memory runs out. */
static const float *importances_of(gk_arena *arena, const gk_imatrix_entry *inputs) {
    enum { ENOUGH_TOKENS = 64, EVEN_TOKENS = 8 };
    if (inputs->experts == 1)
        return inputs->sums;
    float *all = gk_arena_copy(arena, inputs->sums, (size_t)(inputs->experts * inputs->columns) * sizeof *all);
    for (int64_t expert = 0; all && expert < inputs->experts; expert++) {
        float *sums = all + expert * inputs->columns, count = inputs->counts[expert], mean = 0;
        if (count < 1 || count >= ENOUGH_TOKENS)
            continue;
        for (int64_t i = 0; i < inputs->columns; i++)
            mean += sums[i] / (float)inputs->columns;
        float trust = count / (count + EVEN_TOKENS);
        for (int64_t i = 0; i < inputs->columns; i++)
            sums[i] = trust * sums[i] + (1 - trust) * mean;
    }
    return all;
}

gk_status gk_tensor_encode(gk_arena *arena, gk_tensor *tensor, const gk_type *type, const gk_imatrix *imatrix,
                           const char *path, gk_encode_error *error, gk_error *err) {
    if (type == tensor->type)
        return watch(arena, tensor, (stage){.path = path, .range = FLT_MAX}, err);
    const gk_imatrix_entry *inputs = imatrix ? gk_imatrix_find(imatrix, tensor->name) : NULL;
    stage self = {.path = path, .error = error, .range = gk_type_range(type), .peak = error ? &error->peak : NULL};
    if (!tensor->type->decode)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: tensor %.*s is %s, which ggkit can copy but not decode; start from the F16 model", path,
                       GK_STR_ARG(tensor->name), tensor->type->name);
    if (inputs && inputs->columns * inputs->experts != tensor->dim[0] * tensor->dim[2])
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: has %" PRId64 " values for %.*s, which is %s in %s; collect one for this model",
                       imatrix->file->path, inputs->columns * inputs->experts, GK_STR_ARG(tensor->name),
                       gk_tensor_shape(tensor).text, path);
    if (inputs && !(self.importances = importances_of(arena, inputs)))
        return gk_fail_memory(err);
    if (inputs)
        GK_TRY(gk_feedback_create(arena, tensor, type, inputs, imatrix->band, &self.feedback, err));
    GK_TRY(gk_tensor_wrap(arena, tensor, read_encoded, &self, sizeof self, err));
    tensor->type = type;
    return GK_OK;
}
