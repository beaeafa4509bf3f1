/* Quantizing, as a change to a plan: nothing is encoded until the plan is written. */
#ifndef GK_TOOLS_QUANTIZE_H
#define GK_TOOLS_QUANTIZE_H

#include "format/plan.h"

/* Applies the named recipe ("q4_k_m", "F16", ...) with the defaults of `ggkit quantize`. An unknown name fails with
 * GK_ERR_ARGUMENT and lists the known ones. */
gk_status gk_quantize_as(gk_plan *plan, const char *recipe, gk_error *err);

#endif
