/* From a model's tensors to the flat program that back ends run. */
#ifndef GK_RUNTIME_LOWER_H
#define GK_RUNTIME_LOWER_H

#include "model/arch.h"
#include "runtime/backend.h"

/* The tensors have passed gk_arch_check_tensors. The program points into the plan, whose arena holds the steps. */
gk_status gk_lower(gk_plan *plan, const gk_hparams *hparams, gk_program *out, gk_error *err);

/* The program made of these steps, with the buffer widths that they need. */
gk_program gk_program_of(const gk_step *steps, int count);

/* Floats in the widest row of any buffer but LOGITS. */
int64_t gk_program_widest(const gk_program *program);

/* For any step but an embedding. */
static inline gk_buffer gk_step_input(const gk_step *step) {
    return step->kind == GK_STEP_LINEAR ? step->linear.input : GK_BUF_QKV;
}

/* Floats in a row of the step's output. */
int64_t gk_linear_width(const gk_linear_step *step);

static inline const void *gk_matrix_row(const gk_matrix *matrix, int64_t row) {
    return (const char *)matrix->data + (uint64_t)row * gk_row_bytes(matrix->type, matrix->cols);
}

static inline void gk_decode_row(const gk_matrix *matrix, int64_t row, float *dst) {
    matrix->type->decode(gk_matrix_row(matrix, row), dst, matrix->cols);
}

#endif
