/* A checkpoint's config.json or params.json, and the model that it makes of the checkpoint's tensors. */
#ifndef GK_CONVERT_CONFIG_H
#define GK_CONVERT_CONFIG_H

#include "convert/family.h"
#include "convert/weights.h"

typedef struct gk_config {
    const char *path;
    const gk_checkpoint_family *family;
    gk_hparams hparams;                        /* `vocab` is 0 if the file does not say. */
    const float *rope_freqs;                   /* Llama 3's divisor for each rotated pair; NULL without that scaling. */
    bool tied;                                 /* The embedding may serve as the output matrix. */
    const float *long_factors, *short_factors; /* LongRoPE's; NULL without it. */
    /* The biases that the GGUF model must have; those of them that the checkpoint is without, so that they are zero;
     * and any others that it may have. */
    gk_roles biases, zero_biases, optional_biases;
    gk_roles needed, unwanted; /* Of the weights that GGUF may have or do without. */
    bool conv_bias;
    bool values_are_keys;  /* Global layers have no V matrix. */
    bool multimodal;       /* The language model is one part of the checkpoint. */
    uint32_t draft_layers; /* They may follow the others in the checkpoint. */
    float query_factor;    /* Of scores, beyond what the architecture applies. */
    enum { GK_PACKED_FP8 = 1, GK_PACKED_MXFP4 } packing;
    uint32_t block_rows, block_columns; /* Of FP8 weights that share a scale; 0 for all. */
} gk_config;

/* Refuses by name whatever a GGUF file could not reproduce. The plan gets the architecture's keys and the notes, and
 * owns the result. */
gk_status gk_config_read(gk_plan *plan, const char *path, gk_config *out, gk_error *err);

/* Turns the plan's tensors, named and arranged as in the checkpoint, into those of the config's architecture, and
 * settles the vocabulary size. */
gk_status gk_config_arrange(gk_config *config, gk_plan *plan, const gk_weight_shards *shards, gk_error *err);

/* What a checkpoint's weight, or a part of it, becomes. */
typedef struct gk_weight_part {
    gk_slot slot;
    int expert;       /* -1 unless it is one of a stack. */
    unsigned changes; /* A set of gk_tensor_change. */
} gk_weight_part;

/* Returns how many parts the weight of this name has: 0 if the model has no place for it. */
size_t gk_config_place(const gk_config *config, gk_str name, gk_weight_part parts[2]);

/* What a tensor is part of, if that is something that is left out; otherwise NULL. */
const char *gk_config_other_part(const gk_config *config, gk_str name);

/* Holds `query_factor` where Q was multiplied by it, since an adapter's update to Q must be too. */
#define GK_KEY_QUERY_FACTOR "ggkit.convert.query_factor"

#endif
