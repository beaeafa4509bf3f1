/* Inside a gk_context, for the files that evaluate with one. */
#ifndef GK_RUNTIME_CONTEXT_PARTS_H
#define GK_RUNTIME_CONTEXT_PARTS_H

#include "runtime/context.h"
#include "runtime/rewind.h"

struct gk_context {
    gk_arena arena;
    const gk_model *model;
    gk_capacity capacity;
    void **sessions; /* By piece. */
    gk_rewind rewind;
    gk_token *tokens;
    size_t count;
    gk_batch latest;
    gk_segment *segments; /* Of a batch of several sequences. */
    gk_context **owners;  /* By segment. */
    gk_token *gathered;
    uint64_t evaluated;
    float *logits; /* One row. */
    float *rows;   /* A batch of the residual, or of any buffer on its way between pieces. */
};

/* Fails unless the tokens exist and fit. */
gk_status gk_context_check_tokens(const gk_context *context, const gk_token *tokens, size_t count, gk_error *err);

/* Fails on a NaN or an infinity: wrong text is worse than none. */
gk_status gk_context_check_finite(const gk_context *context, const float *values, size_t count, gk_error *err);

/* Runs `latest` through the steps before `end_step`. */
gk_status gk_context_run_latest(gk_context *context, int end_step, const gk_observer *observer, gk_error *err);

/* Makes the states stand at the end of the sequence, as a truncation may have kept them from. */
gk_status gk_context_catch_up(gk_context *context, gk_error *err);

/* Several tokens at once are a prompt, and that is where a sequence is gone back to. */
gk_status gk_context_keep_place(gk_context *context, gk_error *err);

/* Fills LOGITS for as many of the tokens as it has rows for, and says how many in *taken. */
gk_status gk_context_run_slice(gk_context *context, int first, int count, int *taken, gk_error *err);

#endif
