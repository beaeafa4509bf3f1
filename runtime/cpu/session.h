/* One sequence's state in the CPU back end, and the steps that work on it. */
#ifndef GK_RUNTIME_CPU_SESSION_H
#define GK_RUNTIME_CPU_SESSION_H

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/team.h"

typedef struct gk_cpu_weights {
    const gk_program *program;
    const gk_cpu_kernels *kernels;
} gk_cpu_weights;

/* What one worker has to itself. */
typedef struct gk_cpu_scratch {
    float *row, *part; /* Each has room for a row of any buffer. */
    void *inputs[3];   /* The inputs of a few tokens, or of those that use one matrix of a stack. */
    float *products[2];
    uint8_t *last_rows;              /* The end of a matrix, padded to a whole group of rows. */
    gk_cpu_query *queries, *earlier; /* Their attention to one span, and to those before it. */
    gk_scan_rates *rates;
} gk_cpu_scratch;

typedef struct gk_cpu_session {
    gk_frame frame;
    gk_team team;
    const gk_cpu_kernels *kernels;
    gk_cpu_scratch *scratch; /* By worker. */

    void *inputs[3]; /* A batch's inputs, for each type of matrix in the current step. */

    float *rotations;    /* For each token of the batch, RoPE's cosines and sines. */
    gk_cpu_query *spans; /* A single token's attention to each span of a long cache. */
} gk_cpu_session;

/* Where a worker is in a batch. Every worker calls a step's function for every step of that kind. */
typedef struct gk_cpu_run {
    const gk_cpu_session *session;
    const gk_batch *batch;
    gk_worker *worker;
    const gk_cpu_scratch *scratch;
    const gk_attend_step *rotated; /* The step that the session's rotations were last computed for. */
} gk_cpu_run;

typedef void gk_cpu_step(gk_cpu_run *run, const gk_step *step);

gk_cpu_step gk_cpu_linear, gk_cpu_rowwise, gk_cpu_attend, gk_cpu_convolve, gk_cpu_scan_heads;

/* They allocate what the workers need, and what they need for those steps. A failure is left in the frame. */
void gk_cpu_prepare_team(gk_cpu_session *session, int workers);
void gk_cpu_prepare_linear(gk_cpu_session *session);
void gk_cpu_prepare_attend(gk_cpu_session *session);

/* cache.c. `step` is the one that writes the cache. Appending takes keys that have been normed and rotated. */
double gk_cpu_cache_size(const gk_step *step, const gk_capacity *capacity);
gk_cpu_cache gk_cpu_cache_of(const gk_cpu_session *session, const gk_step *step, int kv_head);
void gk_cpu_cache_append(const gk_cpu_cache *cache, int panel, int position, const float *key, const float *value);
gk_visit_states_fn gk_cpu_visit_states;

/* The best kernels that this processor runs, or those that the variable GGKIT_CPU names. */
gk_status gk_cpu_choose(const gk_cpu_kernels **kernels, const char **name, gk_error *err);

#endif
