/* One sequence's state in the CPU back end, and the steps that work on it. */
#ifndef GK_RUNTIME_CPU_SESSION_H
#define GK_RUNTIME_CPU_SESSION_H

#include "base/arena.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/team.h"

typedef struct gk_cpu_weights {
    const gk_program *program;
    const gk_cpu_kernels *kernels;
} gk_cpu_weights;

/* What one worker has to itself. */
typedef struct gk_cpu_scratch {
    float *row;      /* Room for a row of any buffer. */
    void *inputs[3]; /* A single token's inputs. */
    float *products[2];
    uint8_t *last_rows; /* The end of a matrix, padded to a whole group of rows. */
    gk_cpu_query *queries;
} gk_cpu_scratch;

typedef struct gk_cpu_session {
    gk_team team;
    gk_arena arena;
    const gk_program *program;
    const gk_cpu_kernels *kernels;
    gk_capacity capacity;
    float *buffers[GK_BUF_COUNT];
    gk_cpu_scratch *scratch; /* By worker. */

    void *inputs[3]; /* A batch's inputs, for each type of matrix in the current step. */

    uint16_t **caches;   /* By step. */
    float *rotations;    /* For each token of the batch, RoPE's cosines and sines. */
    gk_cpu_query *spans; /* A single token's attention to each span of a long cache. */
} gk_cpu_session;

/* Zeroed and aligned to a cache line. A failure is left in the arena. */
void *gk_cpu_alloc(gk_cpu_session *session, size_t count, size_t size);

static inline float *gk_cpu_row(const gk_cpu_session *session, gk_buffer buffer, int row) {
    return session->buffers[buffer] + row * session->program->width[buffer];
}

/* Each kind of step allocates what it needs; then every worker calls it for every such step. */
void gk_cpu_prepare_linear(gk_cpu_session *session);
void gk_cpu_linear(const gk_cpu_session *session, gk_worker *worker, const gk_batch *batch, const gk_linear_step *step);

void gk_cpu_prepare_attend(gk_cpu_session *session);
/* `previous` is the batch's last such step, if any. */
void gk_cpu_attend(const gk_cpu_session *session, gk_worker *worker, const gk_batch *batch, int step_index,
                   const gk_attend_step *previous);

/* The best kernels that this processor runs, or those that the variable GGKIT_CPU names. */
gk_status gk_cpu_choose(const gk_cpu_kernels **kernels, const char **name, gk_error *err);

#endif
