/* ggkit: upgrading an old model file. See docs/api.md.
 * Options may be NULL, and a zero field means its default, so set them up with `= {0}`. */
#ifndef GGKIT_TOOLS_H
#define GGKIT_TOOLS_H

#include "ggkit_format.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gk_migrate_options {
    /* What old files do not store. Default: the values of the model that the file is recognised as. */
    const char *name;
    const char *chat_template; /* Jinja text. */
    const char *vocab_path;    /* A tokenizer file or its folder, to replace the stored vocabulary. */
    int context_length;
    float eps, rope_freq_base, rope_freq_scale;

    const char *widen; /* The type for blocks that have no modern twin; "F32" is exact. */
    const char *base;  /* For a LoRA adapter, the model that it belongs to. */
    int threads;
    bool overwrite;
    gk_progress progress;
    bool no_trial; /* Keep the assumed settings, instead of trying the model under each that is possible. */
    uint64_t reserved[7];
} gk_migrate_options;

/* Writes `input`, a pre-GGUF file or any GGUF, as canonical GGUF. The output gets its name only after its weights
 * have been checked against the input's. Its keys ggkit.migrate.measurements and ggkit.migrate.assumptions say how each
 * value that the input lacks was found. */
GK_API gk_status gk_migrate(const char *input, const char *output, const gk_migrate_options *options, gk_error *err);

#ifdef __cplusplus
}
#endif
#endif
