/* A tokenizer as GGUF stores it, under tokenizer.*. */
#ifndef GK_MODEL_VOCAB_H
#define GK_MODEL_VOCAB_H

#include "format/plan.h"

/* What SentencePiece prints for the unknown token, and how its pieces spell a space. */
#define GK_UNKNOWN_TEXT " \xe2\x81\x87 "
#define GK_SPACE_MARK "\xe2\x96\x81"

/* A file that has this key, even as an empty list, says for itself which tokens take the white space after them. */
#define GK_RSTRIP_KEY "ggkit.tokenizer.rstrip_ids"

/* What llama.cpp's converters gave a token that has no score of its own. */
enum { GK_ADDED_TOKEN_SCORE = -1000 };

/* In the vocabulary of LLaMA and Llama 2. */
enum { GK_LLAMA_FIRST_PIECE = 259, GK_LLAMA_TOKENS = 32000 };

typedef enum gk_vocab_kind {
    GK_VOCAB_SPM,       /* "llama" */
    GK_VOCAB_BPE,       /* "gpt2" */
    GK_VOCAB_UNIGRAM,   /* "t5" */
    GK_VOCAB_CHAR_BPE,  /* "gemma4": merges as in "gpt2", on text that is spelled as in "llama". */
    GK_VOCAB_WORDPIECE, /* "bert" */
} gk_vocab_kind;

enum { GK_TOKEN_NORMAL = 1, GK_TOKEN_UNKNOWN, GK_TOKEN_CONTROL, GK_TOKEN_USER, GK_TOKEN_UNUSED, GK_TOKEN_BYTE };

/* What is done to text beyond what every GGUF tokenizer does. spec/tokenizer.md defines the key of each. */
enum {
    GK_VOCAB_NFC = 1 << 0,
    GK_VOCAB_NFD = 1 << 1,
    GK_VOCAB_NFKC = 1 << 2,
    GK_VOCAB_NFKD = 1 << 3,
    GK_VOCAB_STRIP_LEFT = 1 << 4,
    GK_VOCAB_STRIP_RIGHT = 1 << 5,
    GK_VOCAB_COLLAPSE_SPACES = 1 << 6,
    GK_VOCAB_SPLIT_SPACES = 1 << 7,
    GK_VOCAB_PREFIX_SPACE = 1 << 8,
    GK_VOCAB_IGNORE_MERGES = 1 << 9, /* IGNORE_MERGES and APPLY_MERGES overrule the pre-tokenizer's name. */
    GK_VOCAB_APPLY_MERGES = 1 << 10,
    GK_VOCAB_EMIT_UNKNOWN = 1 << 11,
    GK_VOCAB_FUSE_UNKNOWN = 1 << 12,
    GK_VOCAB_WORDS_ONLY = 1 << 13,
    GK_VOCAB_LOWERCASE = 1 << 14, /* The rest are WordPiece's. It lowers the case unless told to keep it, */
    GK_VOCAB_KEEP_CASE = 1 << 15,
    GK_VOCAB_STRIP_ACCENTS = 1 << 16, /* and does to accents what it does to case. */
    GK_VOCAB_KEEP_ACCENTS = 1 << 17,
    GK_VOCAB_JOIN_IDEOGRAPHS = 1 << 18,
    GK_VOCAB_UNICODE_FORMS = GK_VOCAB_NFC | GK_VOCAB_NFD | GK_VOCAB_NFKC | GK_VOCAB_NFKD,
};

/* Metaspace's prepend_scheme. Without one, add_space_prefix puts a space before each stretch of text. */
typedef enum gk_prepend { GK_PREPEND_UNSTATED, GK_PREPEND_NEVER, GK_PREPEND_FIRST, GK_PREPEND_ALWAYS } gk_prepend;

/* GK_PREPEND_UNSTATED if no scheme has the name. */
gk_prepend gk_prepend_named(gk_str name);

/* Sets of tokens: added tokens with each of four properties, and further tokens that end a reply. */
enum { GK_SET_LSTRIP, GK_SET_RSTRIP, GK_SET_SINGLE_WORD, GK_SET_NORMALIZED, GK_SET_END, GK_SET_COUNT };

typedef struct gk_token_set {
    const int32_t *ids;
    size_t count;
} gk_token_set;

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
    unsigned flags;
    gk_prepend prepend;
    uint32_t max_word_chars; /* WordPiece takes a longer word for unknown. */
    gk_str charsmap;         /* SentencePiece's compiled normalization rules. */
    gk_token_set sets[GK_SET_COUNT];
    gk_str chat_template;
    const gk_entry *other_keys; /* Written as they are, and not filled by gk_vocab_read. */
    size_t other_key_count;
} gk_vocab;

static inline bool gk_vocab_has_merges(const gk_vocab *vocab) {
    return vocab->kind == GK_VOCAB_BPE || vocab->kind == GK_VOCAB_CHAR_BPE;
}

/* No tokens, and the ids and flags that a reader assumes where keys are absent. */
gk_vocab gk_vocab_defaults(gk_vocab_kind kind);

/* Checks types, lengths and ids, but not for duplicates. The result points into the plan. */
gk_status gk_vocab_read(const gk_plan *plan, gk_vocab *out, gk_error *err);

/* Fails, naming it, on a token that occurs twice. */
gk_status gk_vocab_check_unique(const gk_vocab *vocab, const char *path, gk_error *err);

/* Whether the key belongs to the tokenizer; and whether it is one of those that hold chat templates. */
bool gk_is_tokenizer_key(gk_str key);
bool gk_is_template_key(gk_str key);

/* Makes way for another tokenizer. The chat templates stay unless that one brings its own. */
void gk_vocab_remove(gk_meta *meta, bool with_templates);

/* Replaces any tokenizer that is there. The arrays must last as long as the metadata. */
void gk_vocab_write(gk_meta *meta, const gk_vocab *vocab);

/* Byte-level BPE spells each byte as a printable character. */
uint32_t gk_byte_to_char(uint8_t byte);
int gk_char_to_byte(uint32_t code_point); /* -1 if it spells no byte. */
gk_str gk_spell_bytes(gk_arena *arena, gk_str bytes);

#endif
