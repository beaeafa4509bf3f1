/* Adding up importance matrices, as if their texts had been one. */
#ifndef GK_CALIBRATE_COMBINE_H
#define GK_CALIBRATE_COMBINE_H

#include "quantize/imatrix.h"

/* Fails, naming the first difference, unless `imatrix` describes tensors and layers that the model has. */
gk_status gk_imatrix_check_model(const gk_imatrix *imatrix, const gk_plan *model, gk_error *err);

/* Fails, naming the first difference, unless the parts can be added up. *band is that of those that have one;
 * if `band` is NULL, bands may differ. */
gk_status gk_imatrix_check_parts(const gk_imatrix *const *parts, size_t count, int64_t *band, gk_error *err);

/* The parts must outlast *out, which has notes on whatever not all of them had. With `small` it keeps only what
 * llama.cpp reads. Free *out either way. */
gk_status gk_imatrix_combine(const gk_imatrix *const *parts, size_t count, bool small, gk_imatrix **out, gk_error *err);

#endif
