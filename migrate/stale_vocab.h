/* A GGUF vocabulary while it is being mended. Each pass changes it in place and reports what it changed. Ids never
 * move. Every pass is linear in a sound vocabulary and hashes few of its tokens, since `ggkit inspect` runs them too.
 */
#ifndef GK_MIGRATE_STALE_VOCAB_H
#define GK_MIGRATE_STALE_VOCAB_H

#include "migrate/passes.h"

#define GK_VOCAB_KEY(name) "tokenizer.ggml." name

typedef struct gk_stale_vocab {
    gk_migration *migration;
    gk_plan *plan;
    gk_str *tokens;
    int32_t *types;
    size_t count;
    bool spm, bpe; /* Neither, for a kind of tokenizer that these passes leave alone. */
} gk_stale_vocab;

/* NULL unless the key holds an array of that type. */
const gk_value *gk_stale_array(const gk_stale_vocab *v, const char *key, gk_value_type type);

/* The first id with that text, or -1. A linear search. */
int32_t gk_stale_find(const gk_stale_vocab *v, const char *text);

/* stale_bpe.c */
void gk_relabel_bpe(gk_stale_vocab *v);
gk_status gk_supply_merges(gk_stale_vocab *v, gk_error *err);

/* Sets made[id] for each of these bracketed tokens that a merge makes. */
void gk_find_merged_markup(const gk_stale_vocab *v, const gk_strmap *markup, bool *made);

/* Leaves out each merge that joins or makes one of the `dropped` tokens. */
void gk_drop_merges(gk_stale_vocab *v, const gk_strmap *dropped);

/* stale_special.c */
void gk_supply_ends(gk_stale_vocab *v); /* Missing BOS and EOS ids, by their usual names. */
gk_status gk_mend_special_tokens(gk_stale_vocab *v, gk_error *err);

#endif
