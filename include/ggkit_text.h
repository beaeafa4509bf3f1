/* ggkit: text to tokens and back, and choosing the next token. See docs/api.md. */
#ifndef GGKIT_TEXT_H
#define GGKIT_TEXT_H

#include "ggkit_format.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t gk_token;

/* Immutable once made: any number of threads may use it. */
typedef struct gk_tokenizer gk_tokenizer;

enum {
    GK_TOKENIZE_BOS = 1,     /* Add the start and end tokens that the model asks for. */
    GK_TOKENIZE_SPECIAL = 2, /* Read the names of control tokens in the text as those tokens. */
};

/* The file must outlive the tokenizer. It needs no tensors. */
GK_API gk_status gk_tokenizer_create(const gk_file *file, gk_tokenizer **out, gk_error *err);
GK_API void gk_tokenizer_free(gk_tokenizer *tokenizer);

/* Release *tokens with free(). */
GK_API gk_status gk_tokenize(const gk_tokenizer *tokenizer, const char *text, size_t len, unsigned flags,
                             gk_token **tokens, size_t *count, gk_error *err);

/* The text that gave these tokens, without the space that SentencePiece puts first. Control tokens are left out unless
 * `flags` has GK_TOKENIZE_SPECIAL. *text ends in a NUL that *len does not count; release it with free(). */
GK_API gk_status gk_detokenize(const gk_tokenizer *tokenizer, const gk_token *tokens, size_t count, unsigned flags,
                               char **text, size_t *len, gk_error *err);

/* The bytes that a token prints as: none for a control token, and perhaps only part of a UTF-8 character. */
GK_API gk_str gk_token_text(const gk_tokenizer *tokenizer, gk_token token);

/* Whether the token ends a reply or a text. */
GK_API bool gk_token_is_end(const gk_tokenizer *tokenizer, gk_token token);

/* The token that GK_TOKENIZE_BOS puts first, or -1 if it puts none. */
GK_API gk_token gk_tokenizer_added_bos(const gk_tokenizer *tokenizer);

#ifdef __cplusplus
}
#endif
#endif
