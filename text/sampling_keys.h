/* Making a sampler: what the caller sets overrides the file's general.sampling keys, and those the defaults. */
#ifndef GK_TEXT_SAMPLING_KEYS_H
#define GK_TEXT_SAMPLING_KEYS_H

#include "base/buf.h"
#include "ggkit_text.h"

/* The bit that stands for the field of gk_sampler_options at this offset. */
#define GK_SAMPLER_FIELD(offset) (UINT64_C(1) << (offset) / sizeof(int))

typedef struct gk_sampling {
    gk_sampler_options options; /* A seed of UINT32_MAX is replaced by a new one. */
    uint64_t given, taken;      /* The fields that the caller has set, and those that the file did. */
    gk_buf biases;              /* Of gk_logit_bias. */
    bool ignore_end;            /* Never choose an end token. */
    gk_buf unknown_keys;        /* The file's keys that have no effect, each after a space. */
} gk_sampling;

gk_status gk_sampling_create(gk_sampling *sampling, const gk_file *file, const gk_tokenizer *tokenizer, int vocab_size,
                             gk_sampler **out, gk_error *err);

#endif
