/* Matching an importance matrix to a model, and making up for what it lacks. */
#ifndef GK_QUANTIZE_COVERAGE_H
#define GK_QUANTIZE_COVERAGE_H

#include "quantize/choose.h"
#include "quantize/imatrix.h"

/* What was recorded of the output tensor takes the name that it has in this plan, which may have been tied or untied
 * since. */
gk_status gk_imatrix_follow_output(gk_imatrix *imatrix, const gk_plan *plan, gk_error *err);

/* Whether the matrix has data for the tensor; of a stack of experts, for nearly all. */
bool gk_imatrix_covers(const gk_imatrix *imatrix, const gk_tensor *tensor);

/* Refuses a matrix for another model, gives each tensor that it does not cover its `uncovered` type, and notes the
 * gaps on both sides. */
gk_status gk_imatrix_fit(const gk_imatrix *imatrix, gk_plan *plan, gk_choice *choices, gk_error *err);

/* Gives a matrix with one entry: importances for the output tensor, guessed from the norm before it. NULL if the model
 * has no such norm. The plan owns it. */
gk_status gk_imatrix_guess_output(gk_plan *plan, const gk_imatrix **out, gk_error *err);

#endif
