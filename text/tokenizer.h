/* Inside the tokenizer. Encoding cuts out special tokens (encode.c), normalizes the rest (normalize.c), cuts it into
 * words (split.c), and turns each word into tokens (merge.c, unigram.c or wordpiece.c). */
#ifndef GK_TEXT_TOKENIZER_H
#define GK_TEXT_TOKENIZER_H

#include "base/escape.h"
#include "base/string_index.h"
#include "model/pretokenizer.h"
#include "model/vocab.h"
#include "text/prefixes.h"

#define GK_QUOTE '\xff' /* See encode.c. */

enum {
    GK_SPACE_MARK_BYTES = 3,
    GK_MAX_TEXT_BYTES = 512 << 20, /* Offsets into the text, at three bytes a space, fit in 31 bits. */
    GK_MAX_PREFIX_BYTES = 1024,    /* Of a special or unigram token: bounds the work at each byte of text. */
};

/* Flags of gk_tokenize that are not public. */
enum {
    GK_TOKENIZE_QUOTED = 1 << 16,   /* Parts of the text come from gk_quote. */
    GK_TOKENIZE_CONTINUE = 1 << 17, /* The text follows other text, so SentencePiece puts no space first. */
};

/* What a token is, beyond its type in the file. */
enum {
    GK_TRAIT_ORDINARY = 1, /* Words may be built of it. */
    GK_TRAIT_CONTROL = 2,  /* Its name is read only with GK_TOKENIZE_SPECIAL. Unless added, it prints as nothing. */
    GK_TRAIT_ADDED = 4,    /* Its name is cut out of the text, and it prints. */
    GK_TRAIT_END = 8,
    GK_TRAIT_LSTRIP = 16, /* Takes the white space before it. */
    GK_TRAIT_RSTRIP = 32,
    GK_TRAIT_SINGLE_WORD = 64, /* Counts only where no letter or digit touches it. */
    GK_TRAIT_NORMALIZED = 128, /* Is looked for after normalization, in what the other special tokens leave. */
};

struct gk_tokenizer {
    gk_arena arena;
    const char *path;
    const gk_meta *meta;
    gk_vocab vocab;
    gk_string_index ids;
    uint8_t *traits;
    char *texts; /* What the tokens print as, end to end: token i is offsets[i] to offsets[i + 1]. */
    uint32_t *offsets;
    gk_token byte_tokens[256];       /* -1 where there is none. */
    gk_prefixes specials;            /* Control and added tokens. */
    gk_prefixes normalized_specials; /* Those with GK_TRAIT_NORMALIZED, by their normalized names. */
    bool whole_pieces;               /* A word that is a token skips merging. */
    struct gk_token_trie *trie;      /* For grammars; reach it through gk_token_trie_of. */

    /* SentencePiece, unigram and WordPiece: */
    bool spans_words; /* Some token has a space after another character, so the text cannot be cut at spaces. */
    gk_prefixes pieces;
    float unknown_score;

    /* Byte-level BPE: */
    const gk_pretokenizer *pre;
    struct pcre2_real_code_8 *patterns[GK_MAX_PATTERNS + 1];
    gk_string_index merge_ranks;
    char spellings[256][3]; /* Each byte as the vocabulary writes it, NUL-terminated. */
};

/* The state of one call. Running out of memory marks a buffer, which is checked once at the end. */
typedef struct gk_encoder {
    const gk_tokenizer *tokenizer;
    gk_buf tokens;
    gk_strmap seen; /* For each word met so far, its index in `spans`: where in `tokens` its encoding is. */
    gk_buf spans;
    gk_arena texts;                           /* Changed copies of the text, which `seen` points into. */
    size_t word_start;                        /* Where in `tokens` the current word begins. */
    gk_buf plain, spelled, pair, nodes, heap; /* Scratch. */
    struct pcre2_real_match_data_8 *match;
    struct pcre2_real_match_context_8 *match_limits;
    bool failed;
} gk_encoder;

static inline void gk_encoder_emit(gk_encoder *encoder, gk_token token) {
    gk_buf_append(&encoder->tokens, &token, sizeof token);
}

/* The bytes of the character at `at`, counting an invalid byte as a character. */
static inline size_t gk_char_bytes(gk_str text, size_t at) {
    uint32_t code_point;
    if ((uint8_t)text.ptr[at] < 0x80)
        return 1;
    size_t len = gk_utf8_decode((gk_str){text.ptr + at, text.len - at}, &code_point);
    return len ? len : 1;
}

/* The ordinary token with this name, or -1. */
static inline gk_token gk_ordinary_token(const gk_tokenizer *tokenizer, gk_str name) {
    gk_token token = gk_string_index_find(&tokenizer->ids, name);
    return token >= 0 && (tokenizer->traits[token] & GK_TRAIT_ORDINARY) ? token : -1;
}

/* As gk_token_text, but a control token gives its name. */
gk_str gk_token_text_or_name(const gk_tokenizer *tokenizer, gk_token token);

/* Appends text in a form that GK_TOKENIZE_QUOTED reads as ordinary characters, whatever is put around it or cut out of
 * it. With `keep_tags`, added tokens such as <think> still count, as they must in a model's own reply. */
void gk_quote(const gk_tokenizer *tokenizer, gk_buf *out, gk_str text, bool keep_tags);

/* normalize.c. The result is `text` itself or lies in `arena`, which is marked if memory runs out. Invalid bytes stay.
 * `gk_normalize` does it all; with `may_prefix` that includes the space that SentencePiece puts first. */
gk_status gk_normalize_prepare(const gk_tokenizer *tokenizer, gk_error *err);
gk_str gk_normalize(const gk_vocab *vocab, gk_arena *arena, gk_str text, bool may_prefix);
gk_str gk_normalize_unicode(const gk_vocab *vocab, gk_arena *arena, gk_str text);
gk_str gk_with_space_first(gk_arena *arena, gk_str text);

/* With one space between words, and no other white space. */
gk_str gk_words_only(gk_arena *arena, gk_str text);

/* Whether spaces count as GK_SPACE_MARK once text is normalized. Metaspace marks them later, and the others never. */
static inline bool gk_normalizer_marks_spaces(const gk_vocab *vocab) {
    return vocab->kind != GK_VOCAB_BPE && vocab->kind != GK_VOCAB_WORDPIECE && !vocab->prepend;
}

/* The bytes of Unicode white space, and of GK_QUOTE after it, at either end of the text. With `marked`,
 * U+0020 stands for GK_SPACE_MARK, which is none. */
size_t gk_leading_space(gk_str text, bool marked);
size_t gk_trailing_space(gk_str text, bool marked);

/* The character at either end of the text, looking past GK_QUOTE; 0 if there is no valid one. */
uint32_t gk_first_char(gk_str text);
uint32_t gk_last_char(gk_str text);

/* wordpiece.c. Takes the first word off normalized text. The word may be empty. */
gk_str gk_wordpiece_next_word(const gk_vocab *vocab, gk_str *text);

/* Where a reply is several messages, this ends the header of each. */
#define GK_MESSAGE_TAG "<|message|>"

/* ends.c. Gives GK_TRAIT_END to each token that ends a reply. */
void gk_mark_end_tokens(gk_tokenizer *tokenizer);

/* split.c. `gk_split` encodes a stretch of text that holds no special token. */
gk_status gk_split_prepare(gk_tokenizer *tokenizer, gk_error *err);
void gk_split(gk_encoder *encoder, gk_str text);
void gk_split_finish(gk_encoder *encoder);

/* Each encodes one word, written as the vocabulary writes it. */
void gk_merge_word(gk_encoder *encoder, gk_str word);
void gk_unigram_word(gk_encoder *encoder, gk_str word);
void gk_wordpiece_word(gk_encoder *encoder, gk_str word);

/* Emits what stands for characters that the vocabulary lacks. */
void gk_encode_leftover(gk_encoder *encoder, gk_str text);

#endif
