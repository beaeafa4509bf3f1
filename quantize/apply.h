/* Quantizing, as a change to a plan: nothing is encoded until the plan is written. */
#ifndef GK_QUANTIZE_APPLY_H
#define GK_QUANTIZE_APPLY_H

#include "quantize/choose.h"
#include "quantize/imatrix.h"

typedef struct gk_encoding {
    const gk_recipe *recipe;   /* For the file's label. If NULL, the label follows the commonest type. */
    const gk_imatrix *imatrix; /* May be NULL. It must outlast the plan's writing. */
    bool allow_requantize;
} gk_encoding;

/* Fails if the choices would round quantized weights a second time. */
gk_status gk_refuse_requantizing(const gk_plan *plan, const gk_choice *choices, gk_error *err);

/* Records in the metadata how the model is quantized. */
void gk_quantize_describe(gk_plan *plan, const gk_choice *choices, const gk_encoding *options);

/* Gives each tensor the type chosen for it, and describes that. */
gk_status gk_quantize_apply(gk_plan *plan, gk_choice *choices, const gk_encoding *options, gk_error *err);

/* Reads the tensors that could have weights beyond the range of their chosen types. Those that do keep the types they
 * have. It may precede or follow gk_quantize_apply, and starts the choices' errors afresh. */
gk_status gk_keep_out_of_range(gk_plan *plan, gk_choice *choices, const gk_writing *options, gk_error *err);

/* Names the tensors that kept their types for their weights' range. */
void gk_note_kept_types(gk_plan *plan, const gk_choice *choices);

/* Weights out of range are rare, so it is cheaper to write first. This says whether writing failed at one, and will
 * succeed after gk_keep_out_of_range. */
bool gk_stopped_at_range(gk_status status, const gk_plan *plan, const gk_choice *choices);

#endif
