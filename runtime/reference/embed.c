/* The EMBED step. */
#include "runtime/reference/reference.h"

void gk_scalar_embed(const gk_frame *frame, const gk_embed_step *step, const gk_batch *batch, int row, float *scratch) {
    const gk_matrix *tokens = &step->tokens, *positions = &step->positions;
    float *x = gk_frame_row(frame, step->output, row);
    gk_decode_row(tokens, batch->tokens[row], x);
    if (positions->data)
        gk_decode_row(positions, gk_row_position(batch, row), scratch);
    for (int64_t i = 0; positions->data && i < tokens->cols; i++)
        x[i] += scratch[i];
    for (int64_t i = 0; step->bias && i < tokens->cols; i++)
        x[i] += step->bias[i];
}

void gk_reference_embed(const gk_reference *r, const gk_step *step, const gk_batch *batch) {
    for (int row = 0; row < batch->count; row++)
        gk_scalar_embed(&r->frame, &step->embed, batch, row, r->scratch);
}
