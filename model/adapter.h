/* GGUF LoRA adapters: whether one fits a model, and what it adds to each of the model's matrices. */
#ifndef GK_MODEL_ADAPTER_H
#define GK_MODEL_ADAPTER_H

#include "model/arch.h"

/* The weight becomes weight + scale * B A. The embedding's rows are its inputs, so there A has a row for each token. */
typedef struct gk_lora_pair {
    gk_str name;       /* Of the weight that it adapts. */
    gk_tensor *weight; /* For the output matrix of a model that has none, this is the embedding. */
    gk_tensor *a, *b;
    float scale;
} gk_lora_pair;

typedef struct gk_lora_pairs {
    gk_lora_pair *items;
    size_t count;
} gk_lora_pairs;

static inline bool gk_holds_adapter(const gk_plan *plan) {
    return gk_str_is(gk_meta_string(&plan->meta, "general.type"), "adapter");
}

/* Sets the keys that every adapter has. */
void gk_adapter_describe(gk_meta *meta, gk_str arch, float alpha);

/* "WEIGHT.lora_a" or "WEIGHT.lora_b". */
gk_str gk_factor_name(gk_arena *arena, gk_str weight, bool is_a);

/* Fails, naming the tensor, unless the adapter fits the model. */
gk_status gk_check_adapter(gk_plan *adapter, const gk_plan *base, gk_error *err);

/* The same, and it refuses what is no plain LoRA. The pairs are in the adapter's arena, and point into both plans. */
gk_status gk_adapter_pairs(gk_plan *adapter, gk_plan *base, float scale, gk_lora_pairs *out, gk_error *err);

/* Whether the role is the token embedding or a matrix that multiplies a vector, to which a runtime can add B A. */
bool gk_role_takes_adapter(gk_role role);

#endif
