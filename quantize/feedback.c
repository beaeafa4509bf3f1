/* A tensor's bands, shared among the threads that encode it. */
#include "quantize/feedback.h"

#include <pthread.h>
#include <stdlib.h>

#include "quantize/band.h"

typedef struct {
    pthread_mutex_t lock;
    gk_band *band; /* NULL until it is needed. */
} slot;

struct gk_feedback {
    const gk_imatrix_entry *inputs;
    int64_t band_width, rows;
    slot *slots;
    size_t count;
    pthread_mutex_t lock; /* For the rest. */
    size_t users, visits;
    int64_t rows_done;
};

static void drop_bands(void *feedback) {
    gk_feedback *self = feedback;
    for (size_t i = 0; i < self->count; i++) {
        free(self->slots[i].band);
        self->slots[i].band = NULL;
    }
    self->rows_done = 0;
}

gk_status gk_feedback_create(gk_arena *arena, const gk_tensor *tensor, const gk_type *type,
                             const gk_imatrix_entry *inputs, int64_t band, gk_feedback **out, gk_error *err) {
    *out = NULL;
    if (!gk_scheme_of(type) || inputs->columns != tensor->dim[0] || !gk_bands_help(inputs, band))
        return GK_OK;
    size_t count = (size_t)((inputs->columns + band - 1) / band);
    gk_feedback *self = GK_NEW(arena, gk_feedback, 1);
    slot *slots = GK_NEW(arena, slot, count);
    if (!self || !slots)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        slots[i] = (slot){PTHREAD_MUTEX_INITIALIZER};
    *self = (gk_feedback){.inputs = inputs,
                          .band_width = band,
                          .rows = gk_tensor_rows(tensor),
                          .slots = slots,
                          .count = count,
                          .lock = PTHREAD_MUTEX_INITIALIZER};
    *out = self;
    return gk_arena_defer(arena, drop_bands, self) ? GK_OK : gk_fail_memory(err);
}

static const gk_band *band_at(gk_feedback *self, size_t index, const gk_type *type) {
    slot *at = &self->slots[index];
    pthread_mutex_lock(&at->lock);
    if (!at->band)
        at->band =
            gk_band_create(self->inputs, self->band_width, (int64_t)index * self->band_width, gk_scheme_of(type));
    const gk_band *band = at->band;
    pthread_mutex_unlock(&at->lock);
    return band;
}

/* Visits start at different bands, so that threads share the factoring instead of waiting for it. */
static gk_status encode_bands(gk_feedback *self, size_t visit, gk_encode_job job, gk_encode_error *error,
                              gk_error *err) {
    for (size_t i = 0; i < self->count; i++) {
        job.band = band_at(self, (visit + i) % self->count, job.type);
        if (!job.band)
            return gk_fail_memory(err);
        gk_add_error(error, gk_encode(&job));
    }
    return GK_OK;
}

gk_status gk_feedback_encode(gk_feedback *self, const gk_encode_job *job, gk_encode_error *error, gk_error *err) {
    pthread_mutex_lock(&self->lock);
    size_t visit = self->visits++;
    self->users++;
    pthread_mutex_unlock(&self->lock);

    gk_status status = encode_bands(self, visit, *job, error, err);

    pthread_mutex_lock(&self->lock);
    self->rows_done += job->rows;
    if (--self->users == 0 && self->rows_done >= self->rows)
        drop_bands(self);
    pthread_mutex_unlock(&self->lock);
    return status;
}
