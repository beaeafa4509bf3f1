/* ggkit: opening any model, and upgrading, quantizing and verifying it. See docs/api.md.
 * Options may be NULL, and a zero field means its default, so set them up with `= {0}`. */
#ifndef GGKIT_TOOLS_H
#define GGKIT_TOOLS_H

#include "ggkit_format.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gk_form {
    GK_FORM_CANONICAL, /* As today's GGUF would hold it. Types that GGUF no longer has become F32, exactly. */
    GK_FORM_STORED,    /* With the keys, names and types that it has. */
    GK_FORM_GGUF,      /* As stored, and any other container is refused. */
} gk_form;

typedef struct gk_open_options {
    gk_form form;
    bool no_trial; /* As for gk_migrate. */
    int threads;
    gk_progress progress;
    uint64_t reserved[8];
} gk_open_options;

/* Opens GGUF, a file from before GGUF, or a checkpoint's folder or weights file. */
GK_API gk_status gk_file_open_with(const char *path, const gk_open_options *options, gk_file **out, gk_error *err);

typedef struct gk_quantize_options {
    const char *recipe; /* "Q4_K_M", "F16", ... Default: only the rules change types. */
    /* "REGEX=TYPE", for the matrices whose names match. They prevail over the recipe, and an earlier over a later. */
    const char *const *rules;
    size_t rule_count;
    const char *imatrix;   /* The path of an importance matrix. */
    bool pure;             /* The recipe's base type, without its exceptions. */
    bool allow_requantize; /* Round tensors that are quantized already. */
    int threads;
    gk_progress progress;
    bool self_calibrate; /* In place of `imatrix`, calibrate on a text that the model writes. */
    uint64_t reserved[7];
} gk_quantize_options;

/* Gives the tensors new types. Their rows are rounded when they are read or written. After a failure, close the file.
 */
GK_API gk_status gk_file_quantize(gk_file *file, const gk_quantize_options *options, gk_error *err);

typedef enum gk_verdict { GK_VERDICT_OK, GK_VERDICT_SKIPPED, GK_VERDICT_WARNING, GK_VERDICT_FAILED } gk_verdict;

typedef struct gk_finding {
    struct gk_finding *next;
    const char *check; /* "structure", "model", "tokenizer", "values", "hashes" or "llama.cpp". */
    gk_verdict verdict;
    gk_str tensor; /* Empty unless the finding is about one. */
    gk_str text;
} gk_finding;

/* Checks a GGUF file, and gives at least one finding for each check; they last as long as the file. It fails only if
 * it cannot finish. `threads` may be 0 and `progress` NULL. */
GK_API gk_status gk_file_verify(gk_file *file, int threads, const gk_progress *progress, const gk_finding **findings,
                                gk_error *err);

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
