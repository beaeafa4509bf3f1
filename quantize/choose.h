/* Deciding each tensor's type. */
#ifndef GK_QUANTIZE_CHOOSE_H
#define GK_QUANTIZE_CHOOSE_H

#include "quantize/encode.h"
#include "quantize/recipe.h"
#include "quantize/rules.h"

typedef struct gk_choice {
    const gk_type *from;   /* In the input. */
    const gk_type *wanted; /* By the recipe or a rule. */
    const gk_type *type;   /* To be written: `wanted`, or a fallback if rows are not whole blocks of that. */
    /* NULL, or what the recipe wants instead if the importance matrix turns out to lack the tensor. */
    const gk_type *uncovered;
    bool fixed; /* By a rule, because recipes spare the tensor, or by its weights' range. */
    float peak; /* 0, or the size of the weight that made the tensor keep its type. */
    /* Set by gk_quantize_apply, unless the bytes are copied. It grows as the plan is written. */
    gk_encode_error *error;
} gk_choice;

static inline bool gk_is_rounded_to_blocks(const gk_tensor *tensor, const gk_choice *choice) {
    return choice->type != tensor->type && choice->type->block_len > 1;
}

typedef struct gk_choose_options {
    const gk_recipe *recipe; /* NULL leaves types as they are. */
    bool pure;               /* The recipe's base type without its exceptions. */
    bool with_imatrix;
    const gk_rules *rules; /* May be NULL. Each must match a tensor. */
    const bool *spared;    /* May be NULL. The tensors, by index, that the recipe is to leave as they are. */
} gk_choose_options;

/* Gives a choice for each of the plan's tensors, in its arena. */
gk_status gk_choose_types(gk_plan *plan, const gk_choose_options *options, gk_choice **out, gk_error *err);

#endif
