/* The whole job of quantizing a model. gk_file_quantize is the public part of it. */
#ifndef GK_API_QUANTIZE_H
#define GK_API_QUANTIZE_H

#include "calibrate/calibrate.h"
#include "quantize/apply.h"

typedef struct gk_donor {
    const char *pattern, *path;
} gk_donor;

typedef struct gk_quantize_job {
    const gk_recipe *recipe; /* NULL leaves types to the rules. */
    const gk_rules *rules;   /* May be NULL. */
    bool pure, allow_requantize;
    bool keep_mxfp4; /* Even from a recipe of floats, which would decode it. */
    /* In place of a recipe, the best mix of types for the size of the file or else the bits per weight. */
    bool mix;
    uint64_t target_bytes;
    double target_bits;

    const char *imatrix;               /* A path, or NULL. */
    const gk_calibration *calibration; /* Or collect one; NULL if not. */
    gk_imatrix *collected;             /* What that calibration gave an earlier job, if it is not to run again. */
    gk_texts weights;                  /* Parts of the names that the matrix is not to be used for. */
    bool include_weights;              /* Or, with this, of the only names that it is. */

    bool untie;
    const gk_donor *donors;
    const gk_adapter *adapters; /* Here a scale of 0 is 0. */
    size_t donor_count, adapter_count;
    const char *pruned_layers;
    gk_texts assignments; /* For gk_edit_set. */

    const char *output;        /* Without one, the plan is left ready to be written. */
    const char *recipe_output; /* Where to save the types chosen, or NULL. */
    bool keep_split;
    bool only_check; /* Stops before the long work. */
    gk_writing write;
} gk_quantize_job;

/* The tensors of one kind that have one type, and are all copied or all rounded. */
typedef struct gk_tensor_group {
    gk_str kind;
    const gk_type *type;
    bool copied;
    size_t first, first_of_kind; /* Tensor indexes. */
    size_t count;
    uint64_t bytes;
    gk_encode_error error;
} gk_tensor_group;

/* The plan owns it all. */
typedef struct gk_quantized {
    gk_choice *choices;
    gk_imatrix *imatrix; /* NULL if none was used. */
    double divergence;   /* Estimated, for a mix. */
    uint64_t bytes;
    gk_tensor_group *groups; /* Those of a kind are together. */
    size_t group_count;
} gk_quantized;

/* Changes the plan, and writes it if the job has an output. Whatever can be refused is, before the long work. */
gk_status gk_quantize(gk_plan *plan, const gk_quantize_job *job, gk_quantized *out, gk_error *err);

/* ---- quantize_set.c */

typedef struct gk_set_member {
    const gk_recipe *recipe;
    const char *output;
} gk_set_member;

typedef struct gk_quantize_set {
    const gk_set_member *members;
    size_t count;
    bool dry_run;
    /* Called as each member is complete, with what lasts until it returns. */
    void (*report)(void *state, const gk_set_member *member, const gk_plan *plan, const gk_quantize_job *job,
                   const gk_quantized *result);
    void *state;
} gk_quantize_set;

/* Does the job for each member's recipe and output, and calibrates once. All are checked before the first is made. */
gk_status gk_quantize_each(const gk_plan *source, const gk_quantize_job *job, const gk_quantize_set *set,
                           gk_error *err);

#endif
