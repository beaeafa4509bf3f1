#include "format/stream.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/parallel.h"
#include "base/system.h"
#include "format/values.h"

/* Small enough to stay in a core's cache between being made, written and hashed. */
enum { CHUNK_BYTES = 1 << 20, CHUNK_ELEMENTS = 1 << 20 };
enum { QUEUES = 64 }; /* Threads wait by chunk number, so that passing the turn wakes few of them. */

typedef struct {
    XXH3_state_t hash;
    const gk_tensor *tensors;
    size_t count;
    const gk_walk *walk;
    int64_t *first_chunk; /* Of each tensor; then the total. */
    uint64_t done, total;
    _Atomic gk_status status;
    gk_error *err;
    _Atomic int64_t next; /* The first chunk that no thread has taken. */
    int64_t turn;         /* The chunk whose ordered stage is due. */
    pthread_mutex_t lock; /* Guards the turn. */
    pthread_cond_t queues[QUEUES];
} walker;

static int64_t rows_per_chunk(const gk_tensor *tensor) {
    int64_t rows = GK_MIN(CHUNK_BYTES / (int64_t)gk_tensor_row_bytes(tensor), CHUNK_ELEMENTS / tensor->dim[0]);
    return GK_MAX(rows, 1);
}

static gk_chunk locate_chunk(const walker *w, int64_t number) {
    size_t low = 0, high = w->count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(w->first_chunk[middle] <= number ? &low : &high) = middle;
    }
    const gk_tensor *tensor = &w->tensors[low];
    int64_t rows = rows_per_chunk(tensor), row = (number - w->first_chunk[low]) * rows;
    int64_t count = GK_MIN(rows, gk_tensor_rows(tensor) - row);
    return (gk_chunk){.tensor = tensor,
                      .index = low,
                      .row = row,
                      .count = count,
                      .size = (size_t)count * gk_tensor_row_bytes(tensor)};
}

static gk_status parallel_stage(const walker *w, gk_chunk *chunk, gk_buf *memory, gk_error *err) {
    if (chunk->size > memory->len && !gk_buf_extend(memory, chunk->size - memory->len))
        return gk_fail_memory(err);
    chunk->data = memory->data;
    GK_TRY(gk_tensor_read(chunk->tensor, chunk->row, chunk->count, chunk->data, err));
    return w->walk->parallel ? w->walk->parallel(w->walk->state, chunk, err) : GK_OK;
}

static gk_status ordered_stage(walker *w, gk_chunk *chunk, gk_error *err) {
    if (w->walk->hash) {
        if (chunk->row == 0)
            XXH3_64bits_reset(&w->hash);
        XXH3_64bits_update(&w->hash, chunk->data, chunk->size);
        chunk->hash = XXH3_64bits_digest(&w->hash);
    }
    if (w->walk->ordered)
        GK_TRY(w->walk->ordered(w->walk->state, chunk, err));
    w->done += chunk->size;
    return gk_progress_report(&w->walk->progress, w->walk->stage, w->done, w->total, err);
}

static void await_turn(walker *w, int64_t number) {
    pthread_mutex_lock(&w->lock);
    while (w->turn != number)
        pthread_cond_wait(&w->queues[number % QUEUES], &w->lock);
    pthread_mutex_unlock(&w->lock);
}

static void give_turn(walker *w, int64_t number) {
    pthread_mutex_lock(&w->lock);
    w->turn = number;
    pthread_mutex_unlock(&w->lock);
    pthread_cond_broadcast(&w->queues[number % QUEUES]);
}

static void walk_chunks(void *state, int worker) {
    (void)worker;
    walker *w = state;
    gk_buf memory = {0};
    gk_error err;
    for (int64_t number; w->status == GK_OK && (number = w->next++) < w->first_chunk[w->count];) {
        gk_chunk chunk = locate_chunk(w, number);
        gk_status status = parallel_stage(w, &chunk, &memory, &err);
        await_turn(w, number);
        if (w->status == GK_OK) {
            w->status = status == GK_OK ? ordered_stage(w, &chunk, &err) : status;
            if (w->status != GK_OK && w->err)
                *w->err = err;
        }
        give_turn(w, number + 1);
    }
    gk_buf_free(&memory);
}

/* Progress runs from `done` to `total`, which lets several walks show as one. */
static gk_status walk_part(const gk_tensor *tensors, size_t count, const gk_walk *walk, uint64_t done, uint64_t total,
                           gk_error *err) {
    walker w = {.tensors = tensors,
                .count = count,
                .walk = walk,
                .first_chunk = calloc(count + 1, sizeof *w.first_chunk),
                .done = done,
                .total = total,
                .err = err,
                .lock = PTHREAD_MUTEX_INITIALIZER};
    if (!w.first_chunk)
        return gk_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        int64_t rows = gk_tensor_bytes(&tensors[i]) ? gk_tensor_rows(&tensors[i]) : 0;
        w.first_chunk[i + 1] = w.first_chunk[i] + (rows ? (rows - 1) / rows_per_chunk(&tensors[i]) + 1 : 0);
    }
    for (int i = 0; i < QUEUES; i++)
        pthread_cond_init(&w.queues[i], NULL);
    int threads = gk_thread_count(walk->threads);
    gk_parallel((int)GK_MIN(threads, w.first_chunk[count]), walk_chunks, &w);
    for (int i = 0; i < QUEUES; i++)
        pthread_cond_destroy(&w.queues[i]);
    pthread_mutex_destroy(&w.lock);
    free(w.first_chunk);
    return w.status;
}

static uint64_t bytes_of(const gk_tensor *tensors, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += gk_tensor_bytes(&tensors[i]);
    return total;
}

gk_status gk_tensors_walk(const gk_tensor *tensors, size_t count, const gk_walk *walk, gk_error *err) {
    return walk_part(tensors, count, walk, 0, bytes_of(tensors, count), err);
}

typedef struct {
    gk_outfile *file;
    const char *source;
    size_t first;
    const uint64_t *offsets;
    const gk_writing *options;
    uint64_t *hashes;
} sink;

static gk_status require_finite(const sink *s, const gk_chunk *chunk, gk_error *err) {
    const gk_tensor *tensor = chunk->tensor;
    for (int64_t row = 0; gk_type_shows_values(tensor->type) && row < chunk->count; row++)
        if (gk_row_inspect(tensor->type, (const char *)chunk->data + (uint64_t)row * gk_tensor_row_bytes(tensor),
                           tensor->dim[0]) == GK_ROW_NOT_FINITE)
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: tensor %.*s has a NaN or an infinity in row %lld; get the file again, or take that "
                           "tensor from another copy",
                           s->source, GK_STR_ARG(tensor->name), (long long)(chunk->row + row));
    return GK_OK;
}

static gk_status write_chunk(void *state, const gk_chunk *chunk, gk_error *err) {
    const sink *s = state;
    if (!s->options->keep_non_finite)
        GK_TRY(require_finite(s, chunk, err));
    uint64_t offset = s->offsets[chunk->index] + (uint64_t)chunk->row * gk_tensor_row_bytes(chunk->tensor);
    GK_TRY(gk_outfile_write(s->file, offset, chunk->data, chunk->size, err));
    if (!s->options->check)
        return GK_OK;
    gk_chunk written = *chunk;
    written.index += s->first;
    GK_TRY(gk_outfile_read(s->file, offset, written.data, written.size, err));
    return s->options->check(s->options->check_state, &written, err);
}

static gk_status keep_hash(void *state, const gk_chunk *chunk, gk_error *err) {
    (void)err;
    ((const sink *)state)->hashes[chunk->index] = chunk->hash;
    return GK_OK;
}

gk_status gk_tensors_write(gk_outfile *file, const gk_plan *plan, size_t first, size_t count, const uint64_t *offsets,
                           const gk_writing *options, uint64_t *hashes, gk_error *err) {
    if (count == 0)
        return GK_OK;
    for (size_t i = 0; hashes && i < count; i++)
        hashes[i] = GK_EMPTY_HASH;
    sink s = {
        .file = file, .source = plan->path, .first = first, .offsets = offsets, .options = options, .hashes = hashes};
    gk_walk walk = {.parallel = write_chunk,
                    .ordered = hashes ? keep_hash : NULL,
                    .state = &s,
                    .threads = options->threads,
                    .stage = "writing",
                    .progress = options->progress,
                    .hash = hashes != NULL};
    return walk_part(plan->tensors + first, count, &walk, bytes_of(plan->tensors, first), gk_plan_tensor_bytes(plan),
                     err);
}
