/* Finding the tensors whose names match regular expressions, without trying every expression on every name. */
#ifndef GK_QUANTIZE_MATCH_H
#define GK_QUANTIZE_MATCH_H

#include "format/plan.h"

typedef struct gk_matcher gk_matcher;

/* Indexes the plan's names for these patterns, which must last as long as `arena`. */
gk_status gk_matcher_create(gk_arena *arena, const gk_plan *plan, const char *const *patterns, size_t count,
                            gk_matcher **out, gk_error *err);

/* Gives the indexes of the tensors in whose names one of those patterns is found, in any letter case. They are in no
 * order, and last until the next call. An embedding that serves as the output tensor answers to both names. */
gk_status gk_matcher_find(gk_matcher *matcher, const char *pattern, const size_t **found, size_t *count, gk_error *err);

/* For one pattern and any names, such as keys: marks[i] gets whether the pattern is found in name i, in any letter
 * case. */
typedef gk_str gk_name_fn(const gk_plan *plan, size_t index);
gk_status gk_mark_matches(const char *pattern, const gk_plan *plan, gk_name_fn *name_at, size_t count, bool *marks,
                          gk_error *err);

#endif
