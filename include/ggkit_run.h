/* ggkit: loading and evaluating a model. See docs/api.md.
 * Options may be NULL, and a zero field means its default, so set them up with `= {0}`. */
#ifndef GGKIT_RUN_H
#define GGKIT_RUN_H

#include "ggkit_format.h"
#include "ggkit_text.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Immutable once loaded: any number of contexts, in any threads, may share it. */
typedef struct gk_model gk_model;

/* One sequence of tokens and its cache. One thread at a time may use it. */
typedef struct gk_context gk_context;

typedef struct gk_context_options {
    /* Tokens that the cache holds. Default: the trained length, but at most 4096. A model with learned positions
     * holds no more than it has; gk_context_length tells. */
    int length;
    int batch; /* Tokens evaluated at once. */
    int threads;
    /* "f16", the default, or "q8_0", which takes about half the memory. */
    const char *key_type, *value_type;
    uint64_t reserved[6];
} gk_context_options;

/* A GGUF LoRA adapter, which is applied as the model runs. */
typedef struct gk_adapter {
    const char *path;
    float scale; /* Multiplies its effect. Default: 1. */
} gk_adapter;

typedef struct gk_model_options {
    const char *device; /* "cpu", "scalar", "cuda0", "vulkan0", ... Default: the best GPU if gpu_layers asks for one. */
    int gpu_layers;     /* The last layers go to the GPU. Negative for all, which is the default on a named GPU. */
    bool no_mmap;
    bool mlock;
    float rope_freq_base;
    float rope_freq_scale;
    const gk_context_options *context; /* The context that a GPU must have room for, checked before loading. */
    const gk_adapter *adapters;        /* Their effects add up. */
    size_t adapter_count;
    int cpu_expert_layers; /* The experts of this many first layers stay on the CPU. Negative for all. */
    int fit_contexts;      /* If positive, the GPU takes only what leaves room for this many contexts. */
    uint64_t reserved[5];
} gk_model_options;

typedef struct gk_device {
    char name[32]; /* For gk_model_options.device. */
    char description[256];
    uint64_t memory, free_memory; /* 0 if it is the host's. */
    bool is_gpu;
    bool is_software; /* Used only when named. */
} gk_device;

/* Returns how many devices there are, and describes up to `capacity` of them. */
GK_API size_t gk_devices(gk_device *devices, size_t capacity);

GK_API gk_status gk_model_load(const char *path, const gk_model_options *options, gk_model **out, gk_error *err);
GK_API void gk_model_free(gk_model *model);
GK_API const gk_file *gk_model_file(const gk_model *model);
GK_API const gk_tokenizer *gk_model_tokenizer(const gk_model *model);
GK_API int gk_model_vocab_size(const gk_model *model);
GK_API int gk_model_embedding_size(const gk_model *model);

/* The model must outlive the context. */
GK_API gk_status gk_context_create(const gk_model *model, const gk_context_options *options, gk_context **out,
                                   gk_error *err);
GK_API void gk_context_free(gk_context *context);
GK_API int gk_context_length(const gk_context *context);

/* Appends any number of tokens that fit. Unless `logits` is NULL, *logits then holds one score per vocabulary entry
 * for the token that comes next, and lasts until the next call on this context. */
GK_API gk_status gk_context_eval(gk_context *context, const gk_token *tokens, size_t count, const float **logits,
                                 gk_error *err);

/* The same, but fills `logits` with a row of scores for every one of the tokens. */
GK_API gk_status gk_context_eval_all(gk_context *context, const gk_token *tokens, size_t count, float *logits,
                                     gk_error *err);

typedef struct gk_sequence {
    gk_context *context;
    const gk_token *tokens;
    size_t count;
    const float *logits; /* Set as by gk_context_eval. */
} gk_sequence;

/* gk_context_eval for several contexts of one model. On the CPU they share each pass over the weights. */
GK_API gk_status gk_context_eval_many(gk_sequence *sequences, size_t count, gk_error *err);

/* Fills `vectors` with a unit vector of gk_model_embedding_size floats for each text, pooled as the model says. Short
 * texts share a batch. It empties the context. */
GK_API gk_status gk_context_embed(gk_context *context, const gk_str *texts, size_t count, float *vectors,
                                  gk_error *err);

/* The tokens now in the cache. */
GK_API const gk_token *gk_context_tokens(const gk_context *context, size_t *count);

/* Forgets all but the first `count` tokens. With windows or recurrent layers, the next call may have to evaluate some
 * of the others again. */
GK_API void gk_context_truncate(gk_context *context, size_t count);

/* Makes room by dropping `discard` tokens after the first `keep`; those that follow move up. */
GK_API gk_status gk_context_shift(gk_context *context, size_t keep, size_t discard, gk_error *err);

#ifdef __cplusplus
}
#endif
#endif
