/* A program run backwards: from a gradient at the logits to the gradient at the output of every matrix. */
#ifndef GK_CALIBRATE_BACKWARD_H
#define GK_CALIBRATE_BACKWARD_H

#include <math.h>

#include "base/arena.h"
#include "calibrate/gemm.h"
#include "runtime/backend.h"

/* exp(x), kept from getting so small that products of it turn subnormal, which many processors are slow at. */
static inline float gk_normal_exp(float x) {
    return expf(GK_MAX(x, -30.0f));
}

/* For one sequence that starts at position 0. Every array has a row for each token. */
typedef struct gk_backward {
    const gk_program *program;
    int tokens, threads;
    float **inputs;                 /* By step: its input buffer before it ran. The caller fills it. */
    float *gradients[GK_BUF_COUNT]; /* The caller fills that of LOGITS. A run leaves the embedding's in that of
                                       RESIDUAL. */
    float *normed, *normed_gradient, *products, *scratch;
} gk_backward;

/* What a run finds at one matrix, whose own gradient is `output_gradient` transposed, times `input`. */
typedef struct gk_matrix_gradient {
    int step, which;
    const float *input, *input_gradient; /* After the norm; and by way of this matrix alone. */
    gk_view output_gradient;
} gk_matrix_gradient;

typedef void gk_gradient_fn(void *state, const gk_matrix_gradient *found);

gk_status gk_backward_init(gk_arena *arena, const gk_program *program, int tokens, int threads, gk_backward *out,
                           gk_error *err);

void gk_backward_run(const gk_backward *pass, gk_gradient_fn *visit, void *state);

#endif
