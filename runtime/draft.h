/* Guessing the next tokens, so that one pass over the weights can check several. Guesses come from earlier text or from
 * a small model. They change only how long a reply takes, so their number may follow the clock. */
#ifndef GK_RUNTIME_DRAFT_H
#define GK_RUNTIME_DRAFT_H

#include "runtime/context.h"

enum { GK_DEFAULT_DRAFT = 23, GK_LONGEST_DRAFT = 63 };

typedef struct gk_drafter gk_drafter;

/* Guesses at most `longest` tokens at once for contexts like `target`. `small` may be NULL, and must outlast it.
 * Drafts would change the text of a model that lacks GK_FEATURE_SAME_BITS. */
gk_status gk_drafter_create(const gk_context *target, const gk_model *small, int longest, gk_drafter **out,
                            gk_error *err);
void gk_drafter_free(gk_drafter *drafter);

/* Appends `token` to the context, and up to `room` guesses as far as they are likely to pay. *ahead is their number.
 * gk_context_slice_row then has logits for the token and for each of them. */
gk_status gk_drafter_eval(gk_drafter *drafter, gk_context *context, gk_token token, size_t room, size_t *ahead,
                          gk_error *err);

/* To be told each token that is chosen. */
void gk_drafter_learn(gk_drafter *drafter, gk_token token);

#endif
