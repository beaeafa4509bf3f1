/* Encoders. The same input gives the same bytes on every machine, and each row's bytes depend on that row alone. */
#ifndef GK_QUANTIZE_ENCODE_H
#define GK_QUANTIZE_ENCODE_H

#include "format/types.h"

bool gk_can_encode(const gk_type *type);

/* The largest weight that a type is given. Blocks reach somewhat further than their F16 scales, but GPUs expand them to
 * F16. */
float gk_type_range(const gk_type *type);

/* Whether a tensor of one type can have weights beyond the range of another. */
bool gk_may_exceed(const gk_type *from, const gk_type *to);

/* Sums over the weights encoded. */
typedef struct gk_encode_error {
    double squared_error, squared_weights;
    float peak; /* Set by quantize/stage.h: the size of a weight that was refused as beyond the type's range. */
} gk_encode_error;

static inline void gk_add_error(gk_encode_error *total, gk_encode_error part) {
    total->squared_error += part.squared_error;
    total->squared_weights += part.squared_weights;
}

typedef struct gk_encode_job {
    const gk_type *type;
    const float *src; /* Finite. Weights past the type's range saturate. */
    void *dst;
    int64_t rows, columns;   /* Rows are whole blocks. Eight at a time are the fastest. */
    const float *importance; /* NULL, or a non-negative value per column: what its squared error costs. */
    /* NULL, or for a block type the only columns to encode, and how their errors offset each other (band.h). */
    const struct gk_band *band;
} gk_encode_job;

gk_encode_error gk_encode(const gk_encode_job *job);

/* Encodes `count` weights in a row, with no importance. */
void gk_encode_row(const gk_type *type, const float *src, void *dst, int64_t count);

#endif
