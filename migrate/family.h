/* What sets one family of old models apart, as data. */
#ifndef GK_MIGRATE_FAMILY_H
#define GK_MIGRATE_FAMILY_H

#include "migrate/steps.h"

typedef struct gk_tensor_names {
    const char *layer_prefix; /* Followed by the layer's number and `separator`. */
    char separator;
    const char *roles[GK_ROLE_COUNT];
} gk_tensor_names;

/* How the rows of the attention matrices differ from GGUF's. */
typedef enum gk_row_order {
    GK_ROWS_AS_GGUF,
    GK_ROWS_FUSED_BY_HEAD,  /* Q, K and V of one head, then of the next. */
    GK_ROWS_REPEATED_KV,    /* One K and one V head, each copied for every query head. */
    GK_ROWS_ADJACENT_PAIRS, /* Rotation pairs side by side, where the architecture wants them half a span apart. */
} gk_row_order;

typedef struct gk_family_rules {
    const char *arch;
    const gk_tensor_names *names;
    gk_status (*read_vocab)(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err);
    const char *pre_tokenizer;
    gk_row_order rows;
} gk_family_rules;

/* For a family of models that we upgrade. */
const gk_family_rules *gk_family_rules_of(gk_family family);

/* Which tensor an old name stands for; false if none. */
bool gk_old_name_parse(const gk_tensor_names *names, gk_str name, gk_slot *out);

/* Moves the rows of the attention matrices and their biases, whose shapes have been checked, into GGUF's order. */
gk_status gk_arrange_rows(gk_migration *m, gk_row_order order, const gk_hparams *hparams, gk_error *err);

#endif
