/* The whole job of changing the metadata of a GGUF file. */
#ifndef GK_API_EDIT_H
#define GK_API_EDIT_H

#include "format/stream.h"

typedef struct gk_edit_job {
    /* In the order in which they are applied. Each may be NULL or empty. */
    const char *tokenizer_from; /* A GGUF, an old file, a checkpoint or a tokenizer file. */
    const char *template_name, *template_path, *pre_tokenizer;
    gk_texts removals, assignments;

    const char *output; /* NULL changes the file itself. */
    bool dry_run;
    gk_writing write;
} gk_edit_job;

/* `plan` is the file as stored, and may only be freed afterwards. `changes` gets lines that are safe to print. */
gk_status gk_edit(gk_plan *plan, const gk_edit_job *job, gk_buf *changes, gk_error *err);

/* gk_meta_assign, and also arrays in JSON: "KEY=[...]", or "KEY=TYPE[]:[...]" to add a key or change its type. */
gk_status gk_edit_set(gk_meta *meta, const char *assignment, gk_error *err);

/* Sets keys, and refuses values with which the model no longer loads, if it did as `before`. */
gk_status gk_edit_assign(gk_plan *plan, const gk_plan *before, gk_texts assignments, gk_error *err);

/* The chat template stays unless the source has one. */
gk_status gk_edit_take_tokenizer(gk_plan *plan, const char *source, gk_error *err);

#endif
