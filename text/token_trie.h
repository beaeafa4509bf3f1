/* A vocabulary by the bytes that its tokens print as, so that one wrong byte rules out all that begin with it. */
#ifndef GK_TEXT_TOKEN_TRIE_H
#define GK_TEXT_TOKEN_TRIE_H

#include "text/tokenizer.h"

/* A plain token is up to this many whole characters, none of them a control, a quote or a backslash. Most tokens are,
 * and a JSON string takes them all alike. */
enum { GK_MAX_PLAIN_CHARS = 32 };

/* Nodes are in depth-first order. Tokens with the same text are siblings. */
typedef struct gk_trie_node {
    gk_token token; /* That ends here, or -1. */
    uint32_t skip;  /* The first node that is not below this one. */
    uint16_t depth; /* The bytes before this one. */
    uint8_t byte;
} gk_trie_node;

/* One allocation. */
typedef struct gk_token_trie {
    size_t count, tail_count, end_count, words;
    gk_token *ends; /* The end tokens. */
    gk_trie_node *nodes;
    gk_trie_node *tails; /* The tokens that are not plain. A first byte counts the plain characters that begin them. */
    uint64_t plain[];    /* For each length from 0, a mask of `words` for the plain tokens that are no longer. */
} gk_token_trie;

/* What a token writes under a grammar: nothing if it is a control or an end token, or is too long. */
gk_str gk_token_trie_text(const gk_tokenizer *tokenizer, gk_token token);

/* Built on first use, and kept by the tokenizer. Any thread may call it. NULL if memory runs out. */
const gk_token_trie *gk_token_trie_of(const gk_tokenizer *tokenizer);

#endif
