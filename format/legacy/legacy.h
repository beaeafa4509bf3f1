/* The containers that came before GGUF, as spec/legacy.md defines them. */
#ifndef GK_FORMAT_LEGACY_LEGACY_H
#define GK_FORMAT_LEGACY_LEGACY_H

#include "format/stream.h"

enum { GK_MAGIC_GGJT = 0x67676a74, GK_LEGACY_ALIGNMENT = 32 };

typedef enum gk_family {
    GK_FAMILY_LLAMA,
    GK_FAMILY_GPT2,
    GK_FAMILY_STARCODER,
    GK_FAMILY_GPTJ,
    GK_FAMILY_NEOX,
    GK_FAMILY_MPT,
    GK_FAMILY_REPLIT,
    GK_FAMILY_FALCON,
    GK_FAMILY_BLOOM,
    GK_FAMILY_BERT,
    GK_FAMILY_LORA,
    /* Families from GK_FAMILY_WHISPER on can only be named. */
    GK_FAMILY_WHISPER,
    GK_FAMILY_RWKV,
} gk_family;

typedef struct gk_legacy {
    gk_plan *plan; /* The header's fields as keys, and the tensors under their stored names. It owns the rest. */
    gk_family family;
    int generation; /* Of the block layouts: 1 to 3. */
    bool planar, reverse_parts;
    size_t token_count;
    const gk_str *tokens;
    const float *scores;   /* NULL if the file has none. */
    bool lacks_last_token; /* As in GPT4All's first files; an empty entry stands in for it. */
} gk_legacy;

/* Recognises the family from the content and joins the parts of a multi-part model. Every count and size is checked
 * against the file, but not against the header's other fields. On success, free out->plan. */
gk_status gk_legacy_read(const char *path, const gk_opener *opener, bool reverse_parts, gk_legacy *out, gk_error *err);

/* Whether the `heads` runs of `size` rows from `first` are equal byte for byte; for a vector, runs of elements. */
gk_status gk_heads_repeat(const gk_tensor *tensor, int64_t first, int64_t size, int64_t heads, bool *repeat,
                          gk_error *err);

typedef struct gk_ggjt_header {
    uint32_t n_vocab, n_embd, n_mult, n_head, n_layer, n_rot, ftype;
} gk_ggjt_header;

/* Writes the plan's tensors, of rank 1 or 2 and under the names they have, as GGJT version 3, atomically. */
gk_status gk_ggjt_write(const gk_plan *plan, const gk_ggjt_header *header, const gk_str *tokens, const float *scores,
                        const char *path, const gk_writing *options, gk_error *err);

#endif
