/* A checkpoint's config.json or params.json, and the model that it makes of the checkpoint's tensors. */
#ifndef GK_CONVERT_CONFIG_H
#define GK_CONVERT_CONFIG_H

#include "convert/family.h"

typedef struct gk_config {
    const char *path;
    const gk_checkpoint_family *family;
    gk_hparams hparams;      /* `vocab` is 0 if the file does not say. */
    const float *rope_freqs; /* Llama 3's divisor for each rotated pair; NULL without that scaling. */
    bool tied;               /* The embedding may serve as the output matrix. */
    uint32_t biases; /* Bit set over gk_role: matrices that must have a bias, even where GGUF does not insist. */
    bool unbiased;   /* The model has none of those, so they are zero. */
} gk_config;

/* Refuses by name whatever a GGUF file could not reproduce. The plan gets the notes, and owns the result. */
gk_status gk_config_read(gk_plan *plan, const char *path, gk_config *out, gk_error *err);

/* Turns the plan's tensors, named and arranged as in the checkpoint, into those of the config's architecture, and
 * settles the vocabulary size. */
gk_status gk_config_arrange(gk_config *config, gk_plan *plan, gk_error *err);

#endif
