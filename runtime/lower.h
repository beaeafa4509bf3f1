/* From a model's tensors to the flat program that back ends run. */
#ifndef GK_RUNTIME_LOWER_H
#define GK_RUNTIME_LOWER_H

#include "model/arch.h"
#include "runtime/backend.h"

/* What one adapter adds to a matrix: scale * B A. For the embedding, A has a row for each token. */
typedef struct gk_update {
    struct gk_update *next;
    gk_matrix a, b;
    int64_t stacked; /* Of each factor: one for every expert, or else 1. */
    float scale;
} gk_update;

typedef gk_update *gk_layer_updates[GK_ROLE_COUNT];

typedef struct gk_updates {
    gk_layer_updates *by_layer; /* By layer + 1. */
    size_t count;
} gk_updates;

/* Fails as gk_arch_check_tensors does. The program points into the plan, whose arena holds the steps.
 * `updates` may be NULL. */
gk_status gk_lower(gk_plan *plan, const gk_hparams *hparams, const gk_updates *updates, gk_program *out, gk_error *err);

/* A program without weights, which cannot be run but tells what a context takes. */
gk_status gk_lower_states(gk_arena *arena, const gk_hparams *hparams, gk_program *out, gk_error *err);

#endif
