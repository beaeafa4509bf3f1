/* From a model's tensors to the flat program that back ends run. */
#ifndef GK_RUNTIME_LOWER_H
#define GK_RUNTIME_LOWER_H

#include "model/arch.h"
#include "runtime/backend.h"

/* Fails as gk_arch_check_tensors does. The program points into the plan, whose arena holds the steps. */
gk_status gk_lower(gk_plan *plan, const gk_hparams *hparams, gk_program *out, gk_error *err);

/* A program without weights, which cannot be run but tells what a context takes. */
gk_status gk_lower_states(gk_arena *arena, const gk_hparams *hparams, gk_program *out, gk_error *err);

#endif
