/* The pieces of the scalar back end's arithmetic that code on the host also needs. */
#ifndef GK_RUNTIME_SCALAR_H
#define GK_RUNTIME_SCALAR_H

#include "runtime/backend.h"

float gk_scalar_dot(const float *a, const float *b, int64_t count);

/* `dst` may be `src`. */
void gk_scalar_norm(const gk_norm *norm, const float *src, float *dst, int64_t count);

/* Rotates the query and key heads in a row of QKV by the angles of `position`; a negative one rotates them back. */
void gk_scalar_rotate(const gk_attend_step *step, float *qkv, int position);

/* Norms the query and key heads in a row of QKV, then rotates them. */
void gk_scalar_place(const gk_attend_step *step, float *qkv, int position);

/* -log softmax(logits)[target]. */
float gk_scalar_loss(const float *logits, int64_t count, int32_t target);

#endif
