/* The inputs of a linear step, as its matrices see them: normed, packed, and sorted by the matrix of a stack. */
#ifndef GK_CALIBRATE_INPUTS_H
#define GK_CALIBRATE_INPUTS_H

#include "runtime/context.h"

typedef struct gk_inputs {
    float *rows;
    int *ends; /* Matrix m of a stack takes the rows from ends[m - 1] up to ends[m]; ends[-1] is 0. */
    float *buffer, *routes;
    const float **sources;
} gk_inputs;

/* With room for any step of the program, in batches of `tokens`. */
gk_status gk_inputs_init(gk_arena *arena, const gk_program *program, int tokens, gk_inputs *out, gk_error *err);

/* For an observer, in a batch of `tokens`. */
gk_status gk_inputs_read(const gk_inputs *inputs, gk_context *context, int step, int tokens, gk_error *err);

static inline int gk_stack_size(const gk_linear_step *step) {
    return GK_MAX(step->stack.matrices, 1);
}

/* Whether the step's two matrices are the halves of one tensor. */
static inline bool gk_is_fused(const gk_linear_step *step) {
    return step->matrix_count == 2 && gk_str_equal(step->matrix[0].name, step->matrix[1].name);
}

static inline int gk_tensors_in_step(const gk_linear_step *step) {
    return step->matrix_count - gk_is_fused(step);
}

#endif
