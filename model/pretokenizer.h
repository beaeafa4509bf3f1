/* The values of tokenizer.ggml.pre: how text is cut before byte-level BPE. */
#ifndef GK_MODEL_PRETOKENIZER_H
#define GK_MODEL_PRETOKENIZER_H

#include "ggkit_format.h"

typedef struct gk_pretokenizer {
    const char *name;
    const char *patterns[5]; /* PCRE2, applied in turn; ends with NULL. */
    bool add_bos;            /* The default of add_bos_token. */
    bool whole_pieces;       /* A piece that is a token skips merging. */
} gk_pretokenizer;

/* NULL if unknown. An empty name means "default". */
const gk_pretokenizer *gk_pretokenizer_by_name(gk_str name);

/* NULL past the last. */
const gk_pretokenizer *gk_pretokenizer_at(size_t index);

#endif
