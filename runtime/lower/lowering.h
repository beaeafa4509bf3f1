/* What the parts of lowering share. An architecture's record decides the steps; no model is known by name here. */
#ifndef GK_RUNTIME_LOWER_LOWERING_H
#define GK_RUNTIME_LOWER_LOWERING_H

#include "runtime/lower.h"

typedef struct gk_lowering {
    gk_arena *arena;
    const gk_hparams *h;
    gk_layer_tensors *tensors; /* By layer + 1. */
    const gk_updates *updates; /* NULL without adapters. */
    gk_step *steps;
    int step_count;
    int index; /* Of the current layer, as in gk_step. */
    gk_layer layer;
    const float *ones;        /* The gain of a norm that has none. */
    gk_attend_step places[2]; /* How global and local layers tell positions. */
} gk_lowering;

/* Where a branch puts its result. */
typedef struct gk_destination {
    gk_buffer buffer;
    bool add;
    float scale;
} gk_destination;

/* ---- steps.c. Roles are those of the current layer, or of none. What is absent gives NULL or zeros. */

const gk_tensor *gk_lower_tensor(const gk_lowering *l, gk_role role);
const float *gk_lower_vector(const gk_lowering *l, gk_role role);
gk_matrix gk_lower_matrix(const gk_lowering *l, gk_role role);
gk_norm gk_lower_norm(const gk_lowering *l, gk_role role);

static inline gk_norm gk_lower_plain_norm(const gk_lowering *l) {
    return (gk_norm){.kind = GK_NORM_RMS, .eps = l->h->eps, .gain = l->ones};
}

void gk_lower_add(gk_lowering *l, gk_step step);
void gk_lower_map(gk_lowering *l, gk_map_step map);

/* Takes those of the roles that the layer has, up to GK_ROLE_COUNT; if they are too many for one step, in several. */
void gk_lower_linear(gk_lowering *l, gk_linear_step linear, const gk_role *roles);
#define GK_ROLES(...) ((const gk_role[]){__VA_ARGS__, GK_ROLE_COUNT})

/* Plain products, side by side. */
void gk_lower_project(gk_lowering *l, gk_buffer input, gk_norm norm, gk_buffer output, const gk_role *roles);

/* The last product of a branch. */
void gk_lower_result(gk_lowering *l, gk_role role, gk_buffer input, gk_destination to);

/* ---- adapters.c */

bool gk_lower_is_adapted(const gk_lowering *l, const gk_role *roles);

/* gk_lower_linear for roles of which some are adapted. */
void gk_lower_adapted(gk_lowering *l, gk_linear_step linear, const gk_role *roles);

/* Adds the embedding's updates to RESIDUAL. */
void gk_lower_adapted_embedding(gk_lowering *l);

/* ---- positions.c */

gk_attend_step gk_lower_positions(const gk_lowering *l);

/* ---- mixers.c */

/* Leaves its result in the buffer *from, and returns the role of the product that takes it. */
gk_role gk_lower_mixer(gk_lowering *l, gk_norm norm, gk_buffer *from);

#endif
