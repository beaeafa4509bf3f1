/* Quantizing, as a change to a plan: nothing is encoded until the plan is written. */
#ifndef GK_TOOLS_QUANTIZE_H
#define GK_TOOLS_QUANTIZE_H

#include "quantize/choose.h"
#include "quantize/imatrix.h"

typedef struct gk_quantize_options {
    const gk_recipe *recipe;   /* For the file's label. If NULL, the label follows the commonest type. */
    const gk_imatrix *imatrix; /* May be NULL. It must outlast the plan's writing. */
    bool allow_requantize;
} gk_quantize_options;

/* Fails if the choices would round quantized weights a second time. */
gk_status gk_refuse_requantizing(const gk_plan *plan, const gk_choice *choices, gk_error *err);

/* Records in the metadata how the model is quantized. */
void gk_quantize_describe(gk_plan *plan, const gk_choice *choices, const gk_quantize_options *options);

/* Gives each tensor the type chosen for it, and describes that. */
gk_status gk_quantize_apply(gk_plan *plan, gk_choice *choices, const gk_quantize_options *options, gk_error *err);

/* Applies the named recipe ("q4_k_m", "F16", ...) with the defaults of `ggkit quantize`. An unknown name fails with
 * GK_ERR_ARGUMENT and lists the known ones. */
gk_status gk_quantize_as(gk_plan *plan, const char *recipe, gk_choice **choices, gk_error *err);

#endif
