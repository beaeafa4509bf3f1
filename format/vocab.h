/* A tokenizer as GGUF stores it, under tokenizer.*. */
#ifndef GK_FORMAT_VOCAB_H
#define GK_FORMAT_VOCAB_H

#include "format/plan.h"

typedef enum gk_vocab_kind {
    GK_VOCAB_SPM,     /* "llama" */
    GK_VOCAB_BPE,     /* "gpt2" */
    GK_VOCAB_UNIGRAM, /* "t5" */
} gk_vocab_kind;

enum { GK_TOKEN_NORMAL = 1, GK_TOKEN_UNKNOWN, GK_TOKEN_CONTROL, GK_TOKEN_USER, GK_TOKEN_UNUSED, GK_TOKEN_BYTE };

typedef struct gk_vocab {
    gk_vocab_kind kind;
    gk_str pre; /* Empty if the key is absent. */
    size_t count;
    const gk_str *tokens;
    const float *scores;  /* May be NULL. */
    const int32_t *types; /* May be NULL: all normal. */
    size_t merge_count;
    const gk_str *merges;                    /* "left right", best first. */
    int32_t bos, eos, eot, unknown, padding; /* -1 for none. */
    bool add_bos, add_eos, add_space_prefix, remove_extra_whitespaces;
    gk_str chat_template;
} gk_vocab;

/* No tokens, and the ids and flags that a reader assumes where keys are absent. */
gk_vocab gk_vocab_defaults(gk_vocab_kind kind);

/* Checks types, lengths and ids, but not for duplicates. The result points into the plan. */
gk_status gk_vocab_read(const gk_plan *plan, gk_vocab *out, gk_error *err);

/* Fails, naming it, on a token that occurs twice. */
gk_status gk_vocab_check_unique(const gk_vocab *vocab, const char *path, gk_error *err);

/* The arrays must last as long as the metadata. */
void gk_vocab_write(gk_meta *meta, const gk_vocab *vocab);

/* Byte-level BPE spells each byte as a printable character. The second gives -1 for one that spells no byte. */
uint32_t gk_byte_to_char(uint8_t byte);
int gk_char_to_byte(uint32_t code_point);
gk_str gk_spell_bytes(gk_arena *arena, gk_str bytes);

#endif
