/* What a back end does: it runs programs. The scalar back end defines the answer. */
#ifndef GK_RUNTIME_BACKEND_H
#define GK_RUNTIME_BACKEND_H

#include "base/error.h"
#include "ggkit_run.h"
#include "runtime/program.h"

/* A plug-in built for other structs is refused, even if nobody thought to raise the version. */
#define GK_BACKEND_ABI                                                                                                 \
    ((uint32_t)(2 + 16 * (sizeof(gk_step) +                                                                            \
                          1024 * (sizeof(gk_program) + sizeof(gk_batch) + sizeof(gk_capacity) + sizeof(gk_backend)))))

/* Consecutive tokens of one sequence within a batch. */
typedef struct gk_segment {
    void *session; /* It holds the sequence's state, and comes from the same weights. */
    int first, count, position;
} gk_segment;

/* Consecutive tokens of one sequence, already checked against the capacity and the vocabulary. A cache holds the
 * positions below `position`; what it held from there on is overwritten. A recurrent state stands at `position`. */
typedef struct gk_batch {
    const int32_t *tokens;
    int count, position;
    /* The tokens for outputs_only steps; output_count may be 0. It exceeds capacity.outputs only if the steps stop
     * short of LOGITS, which the caller then fills a slice at a time by running that step alone. */
    int first_output, output_count;
    int first_step, end_step;
    /* With GK_FEATURE_SEGMENTS, several sequences, in place of `position`. Each step takes them in order. */
    const gk_segment *segments;
    int segment_count;
} gk_batch;

/* The rows that a step works on. */
typedef struct gk_batch_rows {
    int first, count;
} gk_batch_rows;

static inline gk_batch_rows gk_step_rows(const gk_step *step, const gk_batch *batch) {
    gk_batch_rows outputs = {batch->first_output, batch->output_count}, all = {0, batch->count};
    return step->outputs_only ? outputs : all;
}

static inline int gk_segment_count(const gk_batch *batch) {
    return batch->segments ? batch->segment_count : 1;
}

/* `session` is the one that runs the batch. */
static inline gk_segment gk_segment_at(const void *session, const gk_batch *batch, int index) {
    gk_segment only = {(void *)session, 0, batch->count, batch->position};
    return batch->segments ? batch->segments[index] : only;
}

/* How many segments from `index` on need not wait for one another: single tokens of different sessions. */
static inline int gk_segments_together(const gk_batch *batch, int index) {
    const gk_segment *all = batch->segments;
    int end = index + 1;
    for (; all && end < batch->segment_count && all[index].count == 1 && all[end].count == 1; end++)
        for (int other = index; other < end; other++)
            if (all[other].session == all[end].session)
                return end - index;
    return end - index;
}

typedef struct gk_state_visitor {
    void (*visit)(void *state, void *data, size_t size);
    void *state;
} gk_state_visitor;

/* Shows, in a fixed order, the memory that holds a sequence of this many positions, to be read or overwritten. Returns
 * a number that tells this layout from the back end's others. */
typedef uint32_t gk_visit_states_fn(void *session, int positions, gk_state_visitor to);

typedef struct gk_backend {
    uint32_t abi;
    const char *name;
    int batch; /* The batch size that it does best with. */

    /* Fills at most `capacity` entries and returns how many. With none, it says why in `err`, as gk_list_devices does.
     */
    int (*list_devices)(gk_device *devices, int capacity, gk_error *err);

    /* Device memory for the weights and one session, without allocating any. NULL if it uses the host's. */
    uint64_t (*memory_needed)(int device, const gk_program *program, const gk_capacity *capacity);

    /* Refuses by name what it cannot do. Weights are immutable, and sessions in any threads may share them. */
    gk_status (*load)(int device, const gk_program *program, void **weights, gk_error *err);
    void (*unload)(void *weights);

    /* Allocates the caches, buffers and scratch space. */
    gk_status (*prepare)(void *weights, const gk_capacity *capacity, void **session, gk_error *err);
    void (*release)(void *session);

    /* Allocates nothing but what a driver does. It may return before the device finishes; a failure then comes from a
     * later call. */
    gk_status (*run)(void *session, const gk_batch *batch, gk_error *err);

    /* Copy whole rows, packed. Buffers keep their contents between calls. Reading 0 rows just waits for the device. */
    gk_status (*read)(void *session, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err);
    gk_status (*write)(void *session, gk_buffer buffer, int first_row, int count, const float *src, gk_error *err);

    /* loss[i] = -log softmax(LOGITS row i)[targets[i]]. If NULL, the caller reads the rows and works it out. */
    gk_status (*score)(void *session, const int32_t *targets, int count, float *loss, gk_error *err);

    /* A set of gk_feature. It is never given a program that needs another. */
    unsigned features;

    /* With windows or recurrence: copy the rings and recurrent states. `save` returns their size, and takes NULL. */
    size_t (*save)(void *session, void *dst);
    void (*restore)(void *session, const void *src);

    gk_visit_states_fn *visit_states; /* NULL if a sequence cannot be saved to a file. */

    /* If set, list_devices leaves free memory to this, since asking opens the device. It is closed again unless it is
     * `wanted`. */
    uint64_t (*free_memory)(int device, bool wanted);

    /* If set, the self-test adds cases that are large enough to go round this many processors several times. */
    int (*processors)(int device);
} gk_backend;

extern const gk_backend gk_scalar_backend, gk_cpu_backend;

/* The one symbol that a plug-in (ggkit-cuda.so, ggkit-vulkan.so) exports. */
GK_API const gk_backend *gk_plugin_backend(void);

#endif
