/* What measuring a model needs of a context beyond ggkit_run.h: the logits of many tokens, a slice at a time, and a
 * look at the buffers between steps. */
#ifndef GK_RUNTIME_CONTEXT_H
#define GK_RUNTIME_CONTEXT_H

#include "runtime/model.h"

/* A chat template rewrites the last few tokens of a prompt once the reply has followed them. */
enum { GK_PROMPT_TAIL = 8 };

/* As gk_context_truncate, but keeps only tokens that need not be evaluated again, and returns how many. */
size_t gk_context_reuse(gk_context *context, size_t count);

const gk_model *gk_context_model(const gk_context *context);
const gk_capacity *gk_context_capacity(const gk_context *context);

/* Whether sequences that are evaluated together share each pass over the weights. */
bool gk_model_shares_batches(const gk_model *model);

/* Fails for an encoder. */
gk_status gk_check_predicts(const gk_model *model, gk_error *err);

/* All the tokens that have gone through the model, counting those that were evaluated again. */
uint64_t gk_context_evaluated(const gk_context *context);

/* Empties the context, evaluates each text by itself, and shows what the last layer makes of each token. It may
 * change the row. No text is empty. */
typedef void gk_residual_fn(void *state, size_t text, size_t position, float *row);
gk_status gk_context_residuals(gk_context *context, const gk_token *const *texts, const size_t *lengths, size_t count,
                               gk_residual_fn *visit, void *state, gk_error *err);

/* Called before each step of the model's program, the last included. */
typedef struct gk_observer {
    gk_status (*before)(void *state, gk_context *context, int step, gk_error *err);
    void *state;
} gk_observer;

/* Appends one batch, stopping short of the logits, which may then be taken for its tokens from `first_output` on.
 * `observer` may be NULL. */
gk_status gk_context_advance(gk_context *context, const gk_token *tokens, int count, int first_output,
                             const gk_observer *observer, gk_error *err);

/* Empties the context and evaluates a text of one batch, also with an encoder. It starts at `first_step` with the
 * buffers and caches that the last run left, and stops short of the logits. */
gk_status gk_context_trace(gk_context *context, const gk_token *tokens, int count, int first_step,
                           const gk_observer *observer, gk_error *err);

/* For an observer: the rows of the whole batch in a buffer, as that step will find them. They have the width of the
 * step's piece. */
gk_status gk_context_read(gk_context *context, int step, gk_buffer buffer, float *dst, gk_error *err);
gk_status gk_context_write(gk_context *context, int step, gk_buffer buffer, const float *src, gk_error *err);

/* For `count` tokens of the latest batch from `first`: rows of logits, or the loss of predicting each target. */
gk_status gk_context_logits(gk_context *context, int first, int count, float *dst, gk_error *err);
gk_status gk_context_losses(gk_context *context, int first, int count, const gk_token *targets, float *losses,
                            gk_error *err);

/* A row of the slice of logits that was computed last. It lasts until the next call on this context. */
gk_status gk_context_slice_row(gk_context *context, int row, const float **logits, gk_error *err);

#endif
