/* Following a grammar token by token. One thread at a time may use a constraint. */
#ifndef GK_TEXT_CONSTRAINT_H
#define GK_TEXT_CONSTRAINT_H

#include "ggkit_grammar.h"

typedef struct gk_constraint gk_constraint;

/* Its masks have a bit for each of `vocab_size` tokens, which may be more than the tokenizer has. */
gk_status gk_constraint_create(const gk_grammar *grammar, size_t vocab_size, gk_constraint **out, gk_error *err);
void gk_constraint_free(gk_constraint *m);

/* Running out of memory or past a limit lasts, and makes the answers of the other functions void. */
gk_status gk_constraint_check(const gk_constraint *m, gk_error *err);

bool gk_constraint_allows(gk_constraint *m, gk_token token);

/* A bit for each token that is allowed, valid until the match advances. NULL after a failure. */
const uint64_t *gk_constraint_mask(gk_constraint *m);

/* An end token that is allowed, or -1. */
gk_token gk_constraint_end(const gk_constraint *m);

void gk_constraint_advance(gk_constraint *m, gk_token allowed);

/* Whether the text is a whole reply. Steps that name tokens take none of it. */
gk_status gk_grammar_takes(const gk_grammar *grammar, gk_str text, bool *takes, gk_error *err);

#endif
