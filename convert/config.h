/* A checkpoint's config.json or params.json, and the model that it makes of the checkpoint's tensors. */
#ifndef GK_CONVERT_CONFIG_H
#define GK_CONVERT_CONFIG_H

#include "convert/family.h"
#include "convert/weights.h"

typedef struct gk_config {
    const char *path;
    const gk_checkpoint_family *family;
    gk_hparams hparams;      /* `vocab` is 0 if the file does not say. */
    const float *rope_freqs; /* Llama 3's divisor for each rotated pair; NULL without that scaling. */
    bool tied;               /* The embedding may serve as the output matrix. */
    /* Bit sets over gk_role: the biases that the GGUF model must have; those of them that the checkpoint is without,
     * so that they are zero; and any others that it may have. */
    uint32_t biases, zero_biases, optional_biases;
} gk_config;

/* Refuses by name whatever a GGUF file could not reproduce. The plan gets the notes, and owns the result. */
gk_status gk_config_read(gk_plan *plan, const char *path, gk_config *out, gk_error *err);

/* Turns the plan's tensors, named and arranged as in the checkpoint, into those of the config's architecture, and
 * settles the vocabulary size. */
gk_status gk_config_arrange(gk_config *config, gk_plan *plan, const gk_weight_shards *shards, gk_error *err);

#endif
