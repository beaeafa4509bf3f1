/* Checkpoint families as data: how each names and arranges its tensors, and what its config leaves unsaid. */
#ifndef GK_CONVERT_FAMILY_H
#define GK_CONVERT_FAMILY_H

#include "model/naming.h"

/* The keys, as for gk_json_find, of settings that no tensor's shape confirms. */
typedef struct gk_config_keys {
    const char *heads, *eps, *activation, *rope_base, *rope_fraction;
} gk_config_keys;

/* As the fallback of a gk_key_rule: without the setting there is no key. */
#define GK_OPTIONAL (-2.0)

/* A GGUF key that holds a setting, or `fallback` if `settings` is NULL. A table ends with an empty rule. */
typedef struct gk_key_rule {
    const char *key, *settings; /* As for gk_arch_key and gk_json_find. */
    gk_value_type type;         /* GK_U32, GK_F32 or GK_BOOL. */
    double fallback;            /* May be GK_REQUIRED or GK_OPTIONAL. */
} gk_key_rule;

/* The first five apply to each matrix of a stack. */
typedef enum gk_tensor_change {
    GK_TRANSPOSED = 1,
    GK_FIRST_HALF = 2,
    GK_SECOND_HALF = 4,
    GK_EVEN_ROWS = 8,
    GK_ODD_ROWS = 16,
    GK_BY_KEY_HEAD = 32, /* Its part of a delta net's matrix that holds Q, K, V and Z for each key head in turn. */
    GK_RESHAPED = 64,    /* The same values, along other axes. */
    GK_SIDE_SCALE = 128,
} gk_tensor_change;

/* What a tensor becomes. Its name is as in a gk_naming, and # stands for an expert's number. Several rules of one table
 * may each take a part of a tensor. A table ends with an empty rule. */
typedef struct gk_tensor_rule {
    const char *name;
    gk_role role;
    unsigned changes;
} gk_tensor_rule;

typedef struct gk_config_reader gk_config_reader;
typedef void gk_config_step(gk_config_reader *reader);

typedef struct gk_checkpoint_family {
    const char *model_type; /* As in config.json. */
    const char *arch;
    const gk_naming *naming;
    const gk_config_keys *keys;
    gk_row_layout layout;
    bool transposed;           /* The layers' matrices are stored [in, out]. */
    gk_roles biases;           /* The attention matrices that have a bias in GGUF. */
    gk_roles switched_biases;  /* Those that attention_bias and mlp_bias turn on and off. */
    bool optional_window;      /* The window holds only with use_sliding_window, and from max_window_layers on. */
    const char *pre_tokenizer; /* Used for a tokenizer without a definition, or with one that means the same. */

    const gk_tensor_rule *tensors[4]; /* The first table that knows a name prevails, and `naming` comes last. */
    gk_roles plus_one;                /* The norms that multiply by 1 + w. */
    bool gainless_qk_norm;            /* Its QK norms have no tensors. */
    gk_roles needed;                  /* What GGUF may do without, but this family may not. */
    const gk_key_rule *settings[3];
    const char *other_ropes; /* The RoPE types that only some families have, separated by spaces. */

    /* Words of the form SETTING=VALUE, applied in this order. */
    const char *aliases;  /* VALUE is another setting, which prevails. */
    const char *defaults; /* VALUE is JSON. */
    const char *demands;  /* As for gk_setting_require. */
    const char *own;      /* The settings that it reads and that other families refuse, separated by spaces. */
    gk_config_step *prepare, *finish; /* The one edits settings before any are read; the other writes the last keys. */

    /* Defaults for the config. */
    float rope_base;       /* 0 for 10,000. */
    float local_rope_base; /* 0 unless local layers have RoPE settings of their own. */
    uint32_t period;       /* Without layer_types, one layer in this many is global. */
    float eps;
    float rope_fraction; /* Of a head. 0 if that is always all of it, or if there is no RoPE. */
    uint32_t rope_dims, head_size, context, window;
    bool tied, unbiased, parallel_residual, multi_query, erf_gelu;
} gk_checkpoint_family;

/* The family of Meta's original checkpoints, which have no model_type. */
extern const gk_checkpoint_family gk_meta_family;

/* NULL if unknown. */
const gk_checkpoint_family *gk_checkpoint_family_by_type(gk_str model_type);
const gk_checkpoint_family *gk_checkpoint_family_at(size_t index); /* NULL past the last. */

/* Whether GGUF records which of its layers have windows, or something in place of attention. */
static inline bool gk_family_has_layer_kinds(const gk_checkpoint_family *family, const gk_arch *arch) {
    return arch->mixer > GK_MIXER_LATENT || (arch->window.period && family->window);
}

/* Whether `word` is among `words`, which are separated by spaces and may be NULL. */
bool gk_family_lists(const char *words, gk_str word);

/* "llama, mistral, ...", for messages. */
const char *gk_checkpoint_family_names(gk_arena *arena);

/* Whether `name` is a mask or a table that every runtime computes for itself, or the state of a training library. */
bool gk_naming_is_buffer(gk_str name);

#endif
