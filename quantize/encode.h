/* Encoders. The same input gives the same bytes on every machine. */
#ifndef GK_QUANTIZE_ENCODE_H
#define GK_QUANTIZE_ENCODE_H

#include "format/types.h"

bool gk_can_encode(const gk_type *type);

/* Encodes `count` finite weights, whole blocks. `importance` is NULL or has one non-negative value per weight. */
void gk_encode_row(const gk_type *type, const float *src, const float *importance, void *dst, int64_t count);

#endif
