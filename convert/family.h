/* Checkpoint families as data: how each names and arranges its tensors, and what its config leaves unsaid. */
#ifndef GK_CONVERT_FAMILY_H
#define GK_CONVERT_FAMILY_H

#include "model/naming.h"

/* The keys, as for gk_json_find, of settings that no tensor's shape confirms. */
typedef struct gk_config_keys {
    const char *heads, *eps, *activation, *rope_base, *rope_fraction;
} gk_config_keys;

typedef struct gk_checkpoint_family {
    const char *model_type; /* As in config.json. */
    const char *arch;
    const gk_naming *naming;
    const gk_config_keys *keys;
    gk_row_layout layout;
    bool transposed;           /* The layers' matrices are stored [in, out]. */
    uint32_t biases;           /* Bit set over gk_role: the attention matrices that have a bias in GGUF. */
    uint32_t switched_biases;  /* Those that attention_bias and mlp_bias turn on and off. */
    bool optional_window;      /* The window holds only with use_sliding_window, and from max_window_layers on. */
    const char *pre_tokenizer; /* Used for a tokenizer without a definition, or with one that means the same. */

    /* Defaults for the config. */
    float eps;
    float rope_fraction; /* Of a head. 0 if that is always all of it, or if there is no RoPE. */
    uint32_t rope_dims, head_size, context, window;
    bool tied, unbiased, parallel_residual, multi_query, erf_gelu;
} gk_checkpoint_family;

/* The family of Meta's original checkpoints, which have no model_type. */
extern const gk_checkpoint_family gk_meta_family;

/* NULL if unknown. */
const gk_checkpoint_family *gk_checkpoint_family_by_type(gk_str model_type);

/* "llama, mistral, ...", for messages. */
const char *gk_checkpoint_family_names(gk_arena *arena);

/* Whether `name` is a mask or a table that every runtime computes for itself, or the state of a training library. */
bool gk_naming_is_buffer(gk_str name);

#endif
