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

typedef struct gk_message {
    const char *role; /* "system", "user" or "assistant" */
    gk_str content;
} gk_message;

/* The tokens of a conversation, up to where the assistant replies. `chat_template` is NULL for the model's own, the
 * name of another that the model has or of a built-in one, or Jinja. No content is ever read as a control token.
 * Release *tokens with free(). */
GK_API gk_status gk_chat_tokenize(const gk_tokenizer *tokenizer, const char *chat_template, const gk_message *messages,
                                  size_t message_count, gk_token **tokens, size_t *count, gk_error *err);

/* Chooses tokens at random. One thread at a time may use it. */
typedef struct gk_sampler gk_sampler;

typedef struct gk_logit_bias {
    gk_token token;
    float bias; /* -INFINITY forbids the token. */
} gk_logit_bias;

/* Start from gk_sampler_defaults(). The stages apply in this order; docs/run.md defines each. */
typedef struct gk_sampler_options {
    const gk_logit_bias *biases;
    size_t bias_count;
    int repeat_last_n; /* How much history the three penalties look at; -1 for all. */
    float repeat_penalty, frequency_penalty, presence_penalty;
    int top_k; /* 0 keeps every token. */
    float tail_free, typical_p, top_p, min_p;
    float temperature; /* 0 takes the best token. */
    int mirostat;      /* 1 or 2 replaces everything but the biases and the temperature. */
    float mirostat_tau, mirostat_eta;
    uint64_t seed;
    float xtc_probability, xtc_threshold; /* This stage comes after min_p. */
    uint64_t reserved[7];
} gk_sampler_options;

GK_API gk_sampler_options gk_sampler_defaults(void);

/* Changes the options that the file's general.sampling keys set. A failure changes none. */
GK_API gk_status gk_sampler_options_read(const gk_file *file, gk_sampler_options *options, gk_error *err);

/* The options are copied, biases included. NULL means the defaults. */
GK_API gk_status gk_sampler_create(int vocab_size, const gk_sampler_options *options, gk_sampler **out, gk_error *err);
GK_API void gk_sampler_free(gk_sampler *sampler);

/* Chooses from one logit per vocabulary entry. `history` is the text so far, for the penalties, and may be NULL.
 * Gives -1 if every logit is NaN or forbidden. */
GK_API gk_token gk_sample(gk_sampler *sampler, const float *logits, const gk_token *history, size_t history_count);

#ifdef __cplusplus
}
#endif
#endif
