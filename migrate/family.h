/* What sets one family of old models apart, as data. */
#ifndef GK_MIGRATE_FAMILY_H
#define GK_MIGRATE_FAMILY_H

#include "migrate/passes.h"
#include "model/naming.h"

typedef struct gk_family_rules {
    const char *arch;
    const gk_naming *names;
    gk_status (*read_vocab)(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err);
    const char *pre_tokenizer;
    gk_row_layout rows;
    bool repeats_kv;              /* It has one K and one V head, each stored once for every query head. */
    const gk_naming *other_names; /* For a tensor that `names` does not know, or NULL. */
} gk_family_rules;

/* For a family of models that we upgrade. */
const gk_family_rules *gk_family_rules_of(gk_family family);

/* Puts the attention matrices and their biases, whose shapes have been checked, in GGUF's form. This may change
 * hparams->kv_heads. */
gk_status gk_arrange_attention(gk_migration *m, const gk_family_rules *rules, gk_hparams *hparams, gk_error *err);

#endif
