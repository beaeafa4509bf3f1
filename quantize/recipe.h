/* The named recipes. They choose the same types as llama.cpp's, so that a name means the size that people expect. */
#ifndef GK_QUANTIZE_RECIPE_H
#define GK_QUANTIZE_RECIPE_H

#include "format/plan.h"

typedef struct gk_recipe {
    const char *name; /* Also the label in general.file_type. */
    gk_type_id base;
    bool needs_imatrix;
} gk_recipe;

/* By name in any letter case, by an alias such as Q4_K, or by file type number. COPY gives NULL. */
gk_status gk_recipe_find(const char *name, const gk_recipe **out, gk_error *err);

/* The usual recipe for a base type that we encode. */
const gk_recipe *gk_recipe_for(const gk_type *base);

/* Sets types[i] to what the recipe wants for the plan's i-th tensor, if that is a matrix to quantize. */
void gk_recipe_apply(const gk_recipe *recipe, const gk_plan *plan, bool with_imatrix, const gk_type **types);

/* `type`, or what stands in for it when rows of `columns` weights are not whole blocks. */
const gk_type *gk_type_that_fits(const gk_type *type, int64_t columns);

/* A name without "blk.N." and ".weight": "attn_q". Unless `layer` is NULL it gets N, or -1. */
gk_str gk_tensor_kind(gk_str name, int *layer);

/* Whether a tensor is a matrix of weights, and whether recipes quantize it: they spare small or delicate ones. */
bool gk_is_weight_matrix(const gk_tensor *tensor);
bool gk_is_quantized_by_recipes(const gk_plan *plan, const gk_tensor *tensor);

#define GK_EMBEDDING_NAME "token_embd.weight"
#define GK_OUTPUT_NAME "output.weight"

/* The output tensor, or else the embedding that serves for it. NULL if there is neither. */
gk_tensor *gk_output_tensor(const gk_plan *plan);

#endif
