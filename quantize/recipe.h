/* The named recipes. They choose the same types as llama.cpp's, so that a name means the size that people expect. */
#ifndef GK_QUANTIZE_RECIPE_H
#define GK_QUANTIZE_RECIPE_H

#include "model/arch.h"

typedef struct gk_recipe {
    const char *name;
    gk_type_id base;
    bool needs_imatrix;
    const char *widens; /* NULL, or the recipe that this one is, but for its embedding and output in Q8_0. */
} gk_recipe;

/* The name that general.file_type has a number for. */
static inline const char *gk_recipe_label(const gk_recipe *recipe) {
    return recipe->widens ? recipe->widens : recipe->name;
}

/* By name in any letter case, by an alias such as Q4_K, or by file type number. COPY gives NULL. */
gk_status gk_recipe_find(const char *name, const gk_recipe **out, gk_error *err);

/* The usual recipe for a base type that we encode. */
const gk_recipe *gk_recipe_for(const gk_type *base);

/* Sets types[i] to what the recipe wants for the plan's i-th tensor, if that is a matrix to quantize. */
void gk_recipe_apply(const gk_recipe *recipe, const gk_plan *plan, bool with_imatrix, const gk_type **types);

/* `type`, or what stands in for it when rows of `columns` weights are not whole blocks. */
const gk_type *gk_type_that_fits(const gk_type *type, int64_t columns);

/* Whether the type has too few levels to spend them without importances. */
bool gk_type_needs_importances(const gk_type *type);

/* Recipes spare vectors, and matrices that are small or delicate. */
bool gk_is_quantized_by_recipes(const gk_plan *plan, const gk_tensor *tensor);

#endif
