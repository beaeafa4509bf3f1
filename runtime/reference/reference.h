/* The definition of each kind of step: weights decoded to floats, plain arithmetic and F32 caches. It is written to
 * be read, and every back end is tested against it. */
#ifndef GK_RUNTIME_REFERENCE_REFERENCE_H
#define GK_RUNTIME_REFERENCE_REFERENCE_H

#include "runtime/frame.h"

typedef struct gk_reference {
    gk_frame frame;
    float *normed;  /* A linear step's input, a row for each token. */
    float *scratch; /* For each thread, room for a row of any buffer or a score for each position. */
    int64_t scratch_len;
} gk_reference;

typedef void gk_reference_step(const gk_reference *r, const gk_step *step, const gk_batch *batch);

gk_reference_step gk_reference_embed, gk_reference_linear, gk_reference_map, gk_reference_route, gk_reference_mix,
    gk_reference_attend, gk_reference_convolve, gk_reference_scan;

/* ---- The pieces that other code on the host also needs */

float gk_scalar_dot(const float *a, const float *b, int64_t count);
float gk_scalar_activate(gk_activation activation, float x);

/* `dst` may be `src`. */
void gk_scalar_norm(const gk_norm *norm, const float *src, float *dst, int64_t count);

/* -log softmax(logits)[target]. */
float gk_scalar_loss(const float *logits, int64_t count, int32_t target);

/* One token of an EMBED or a ROUTE, which have too little work to need kernels. `scratch` has room for a row. */
void gk_scalar_embed(const gk_frame *frame, const gk_embed_step *step, const gk_batch *batch, int row, float *scratch);
void gk_scalar_route(const gk_frame *frame, const gk_route_step *step, int row, float *scratch);

/* The matrix of a stack that a token's use takes. */
static inline int gk_stack_choice(const gk_frame *frame, const gk_stack *stack, int row, int use) {
    return stack->routed ? (int)gk_frame_row(frame, GK_BUF_ROUTES, row)[2 * use] : use;
}

/* The step with the RoPE table that suits the segment's context. */
gk_attend_step gk_attend_for(const gk_attend_step *step, gk_segment segment);

/* A head for a q8_0 cache: codes, and an F16 scale for every GK_CACHE_BLOCK of them and for the rest. */
void gk_round_for_cache(const float *head, int size, int8_t *codes, uint16_t *scales);

/* What multiplies the scores of a query at this position. */
float gk_query_scale(const gk_attend_step *step, int position);

/* Rotates the query and key heads in a row of QKV by the angles of `position`; a negative one rotates them back. */
void gk_scalar_rotate(const gk_attend_step *step, float *qkv, int position);

/* Norms the query and key heads in a row of QKV, then rotates them. */
void gk_scalar_place(const gk_attend_step *step, float *qkv, int position);

/* For one head and token of a SCAN: M = decay * M + key ⊗ strength * (value, less Mᵀ key in the delta rule). */
typedef struct gk_scan_rates {
    float decay, strength;
} gk_scan_rates;
gk_scan_rates gk_scalar_scan_rates(const gk_scan_step *step, const float *qkv, int head);

static inline int gk_scan_key_head(const gk_scan_step *step, int head) {
    return step->grouped ? head / (step->heads / step->key_heads) : head % step->key_heads;
}

#endif
