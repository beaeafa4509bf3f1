/* Changing which tensors a model has. */
#ifndef GK_QUANTIZE_SURGERY_H
#define GK_QUANTIZE_SURGERY_H

#include "quantize/choose.h"

/* Replaces the tensors that match `pattern` with their namesakes in `donor`, which `plan` owns afterwards, even on
 * failure. Sets taken[i] for each, and leaves the rest of `taken` alone. */
gk_status gk_take_tensors(gk_plan *plan, const char *pattern, gk_plan *donor, bool *taken, gk_error *err);

/* Gives a model whose embedding serves as its output tensor a copy for that purpose. */
gk_status gk_untie_output(gk_plan *plan, gk_error *err);

/* Drops the layers in a list such as "3,17", and renumbers the rest. `choices` is kept in line with the tensors. */
gk_status gk_prune_layers(gk_plan *plan, const char *list, gk_choice *choices, gk_error *err);

#endif
