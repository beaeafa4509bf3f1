/* The passes of a migration. Each changes migration->plan in place. */
#ifndef GK_MIGRATE_PASSES_H
#define GK_MIGRATE_PASSES_H

#include "format/legacy/legacy.h"
#include "migrate/migration.h"
#include "model/arch.h"

/* ---- The account (account.c) */

void gk_repaired(gk_migration *m, const char *format, ...) GK_PRINTF(2, 3);
void gk_assumed(gk_migration *m, gk_assumption assumption);
bool gk_was_measured(const gk_migration *m, gk_factor factor);
const char *gk_describe_source(gk_plan *plan, const char *family, bool planar);

/* Records the source and the assumptions in the plan's metadata. */
gk_status gk_migration_record(gk_migration *m, gk_error *err);

/* ---- Metadata and tensor tables, by kind of source */

gk_status gk_plan_old_model(gk_migration *m, const gk_legacy *legacy, gk_error *err);
gk_status gk_plan_old_adapter(gk_migration *m, const gk_legacy *legacy, const gk_plan *base, gk_error *err);
gk_status gk_plan_stale(gk_migration *m, gk_error *err);
gk_status gk_repair_keys(gk_migration *m, gk_error *err);
gk_status gk_repair_tokenizer(gk_migration *m, gk_error *err);

/* The part of gk_repair_tokenizer that mends the plan's own tokens. Looking for repeats is slow, so a caller may rule
 * them out. */
gk_status gk_repair_vocab(gk_migration *m, bool may_repeat, gk_error *err);

/* ---- Values that a file does not store (settings.c, overrides.c) */

/* Fills in what `hparams` lacks and a chat template, says how each was chosen, and lists what stays in doubt. */
void gk_choose_settings(gk_migration *m, const gk_legacy *legacy, gk_hparams *hparams);

/* Call it after gk_choose_settings, once the tensors' shapes have been checked. */
gk_status gk_choose_key_rows(gk_migration *m, const gk_hparams *hparams, gk_error *err);

/* Chooses settings and key rows for GGUF version 1 or 2: the first converters stored no RoPE keys. */
gk_status gk_choose_early_gguf_settings(gk_migration *m, gk_error *err);

/* Applies the user's values, to any source. */
gk_status gk_apply_settings(gk_migration *m, gk_error *err);

/* ---- Vocabularies */

gk_status gk_vocab_from_spm(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err);
gk_status gk_vocab_from_unigram(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err);
gk_status gk_vocab_from_wordpiece(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err);
gk_status gk_vocab_from_bpe(gk_migration *m, const gk_legacy *legacy, gk_vocab *out, gk_error *err);

/* Reads the tokenizer that the user named, refusing one that contradicts the `count` tokens that the file has. */
gk_status gk_read_given_vocab(gk_migration *m, const gk_str *stored, size_t count, gk_vocab *out, gk_error *err);

/* Whether it starts with the 32,000 tokens of LLaMA and Llama 2. */
bool gk_has_llama_vocab(const gk_legacy *legacy);

/* If these are the GPT-NeoX tokens as a lossy converter stored them, restores them and returns true. */
bool gk_restore_neox_tokens(gk_str *tokens, size_t count);

/* Gives each later copy of a token a name of its own and the type "unused". */
gk_status gk_rename_duplicates(gk_migration *m, gk_str *tokens, int32_t *types, size_t count, size_t *renamed,
                               gk_error *err);

/* The pre-tokenizer of the known vocabulary that has these merges, or NULL. */
const char *gk_pre_tokenizer_of(const gk_str *merges, size_t count);

/* Whether it is bracketed as special tokens are: <s>, [MASK] or >>TITLE<<. */
bool gk_is_markup(gk_str text);

/* "[PAD7]", the text of an id that has no token. */
gk_str gk_padding_token(gk_arena *arena, size_t id);

/* Continues a hash over `count` strings. Known vocabularies are recognised by it. */
uint64_t gk_fingerprint(uint64_t hash, const gk_str *strings, size_t count);

/* ---- Weights */

/* Gives every tensor a current type, and a reference to check it against. No tensor may change after this. */
gk_status gk_reblock(gk_migration *m, gk_error *err);

/* Sets types[i] for each tensor i whose blocks have no twin (widen.c). */
gk_status gk_choose_wide_types(gk_plan *plan, const gk_type **types, gk_error *err);

/* Each makes a tensor of a retired type a view in a current one: its twin, or `type` (repack.c). */
gk_status gk_repack(gk_plan *plan, gk_tensor *tensor, gk_error *err);
gk_status gk_widen(gk_plan *plan, gk_tensor *tensor, const gk_type *type, gk_error *err);

/* Makes a big-endian tensor a little-endian view. */
gk_status gk_swap_bytes(gk_plan *plan, gk_tensor *tensor, gk_error *err);

/* For the types that interleave rows for ARM: makes *tensor a little-endian view with plain rows, and *reference one in
 * F32. */
bool gk_is_interleaved(const gk_type *type);
gk_status gk_deinterleave(gk_plan *plan, gk_tensor *tensor, gk_tensor *reference, gk_error *err);

/* Calls `convert` on rows of `from`, a few at a time so that they stay in the cache. */
typedef gk_status gk_convert_rows(const gk_tensor *from, const uint8_t *src, int64_t row, int64_t count, void *state,
                                  gk_error *err);
gk_status gk_for_strips(const gk_tensor *from, int64_t row, int64_t count, gk_convert_rows *convert, void *state,
                        gk_error *err);

#endif
