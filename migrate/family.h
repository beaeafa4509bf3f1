/* What sets one family of old models apart, as data. */
#ifndef GK_MIGRATE_FAMILY_H
#define GK_MIGRATE_FAMILY_H

#include "format/rows.h"
#include "migrate/steps.h"

typedef struct gk_tensor_names {
    const char *layer_prefix; /* Followed by the layer's number and `separator`. */
    char separator;
    const char *roles[GK_ROLE_COUNT];
} gk_tensor_names;

typedef struct gk_family_rules {
    const char *arch;
    const gk_tensor_names *names;
    gk_status (*read_vocab)(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err);
    const char *pre_tokenizer;
    gk_row_layout rows;
    bool repeats_kv; /* It has one K and one V head, each stored once for every query head. */
} gk_family_rules;

/* For a family of models that we upgrade. */
const gk_family_rules *gk_family_rules_of(gk_family family);

/* Which tensor an old name stands for; false if none. */
bool gk_old_name_parse(const gk_tensor_names *names, gk_str name, gk_slot *out);

/* Puts the attention matrices and their biases, whose shapes have been checked, in GGUF's form. This may change
 * hparams->kv_heads. */
gk_status gk_arrange_attention(gk_migration *m, const gk_family_rules *rules, gk_hparams *hparams, gk_error *err);

#endif
