/* Hugging Face and Meta checkpoints as plans. */
#ifndef GK_CONVERT_CONVERT_H
#define GK_CONVERT_CONVERT_H

#include "model/vocab.h"

typedef struct gk_convert_options {
    const char *name;
    const char *pre_tokenizer;
    const char *metadata; /* A JSON file of general.* keys, which prevail over the model card's. */
    const char *base;     /* For an adapter, what the user calls its model. */
    bool vocab_only;
    bool as_stored; /* Only the tensors, under their own names. It needs no config. */
} gk_convert_options;

/* A checkpoint folder, or a weights file in one, as a canonical model: matrices keep their precision and vectors
 * become F32. `options` may be NULL. */
gk_status gk_convert_open(const char *path, const gk_convert_options *options, gk_plan **out, gk_error *err);

/* Whether `path` stands for a PEFT adapter, and not for a model that has one beside it. */
bool gk_convert_is_adapter(gk_arena *arena, const char *path);
gk_status gk_convert_refuse_adapter(gk_arena *arena, const char *path, gk_error *err);

/* A PEFT adapter as a GGUF one, with its name and model card. It takes over `base`, even on failure. */
gk_status gk_convert_adapter(const char *path, gk_plan *base, const gk_convert_options *options, gk_plan **out,
                             gk_error *err);

/* Gives all of an adapter's factors a floating-point type. */
gk_status gk_convert_cast_adapter(gk_plan *adapter, gk_type_id type, gk_error *err);

/* The tokenizer in a folder or tokenizer file, padded to `rows` tokens unless that is 0. `plan` owns the result. */
gk_status gk_convert_vocab(gk_plan *plan, const char *path, size_t rows, gk_vocab *out, gk_error *err);

#endif
