/* The values of tokenizer.ggml.pre: how text is cut before byte-level BPE. */
#ifndef GK_MODEL_PRETOKENIZER_H
#define GK_MODEL_PRETOKENIZER_H

#include "ggkit_format.h"

enum { GK_MAX_PATTERNS = 6 };

/* For messages, which have no room for all the names. */
#define GK_USUAL_PRETOKENIZERS                                                                                         \
    "gpt-2, llama-bpe, qwen2, qwen35, smollm, tekken, gpt-4o, deepseek-v3, falcon, bloom and most others of "          \
    "llama.cpp's"

typedef struct gk_pretokenizer {
    const char *names;                         /* With spaces between them. ggkit writes the first. */
    const char *patterns[GK_MAX_PATTERNS + 1]; /* PCRE2, applied in turn; ends with NULL. */
    bool add_bos;                              /* The default of add_bos_token. */
    bool whole_pieces;                         /* A piece that is a token skips merging. */
    bool on_characters;                        /* Has no patterns, and stands for the tokenizer model "gemma4". */
} gk_pretokenizer;

/* Takes the first name off a list of them. */
gk_str gk_pretokenizer_next_name(gk_str *names);

/* NULL if unknown. An empty name means "default". */
const gk_pretokenizer *gk_pretokenizer_by_name(gk_str name);

/* NULL past the last. */
const gk_pretokenizer *gk_pretokenizer_at(size_t index);

#endif
