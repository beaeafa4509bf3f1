/* Architectures as data: what each is made of, its settings, and its tensors; for producers and the runtime alike. */
#ifndef GK_MODEL_ARCH_H
#define GK_MODEL_ARCH_H

#include "model/roles.h"

typedef enum gk_positions {
    GK_POSITIONS_ROPE_HALVES,   /* Pairs (i, i + rope_dims/2). */
    GK_POSITIONS_ROPE_ADJACENT, /* Pairs (2i, 2i+1). */
    GK_POSITIONS_LEARNED,
    GK_POSITIONS_ALIBI,
    GK_POSITIONS_NONE,
} gk_positions;

/* Where a layer has norms. Its branches are the mixer, such as attention, and the feed-forward. */
typedef enum gk_norm_places {
    GK_NORMS_BEFORE,   /* Each branch norms its input. */
    GK_NORMS_SANDWICH, /* And its result. */
    GK_NORMS_RESULTS,  /* Only its result. */
    GK_NORMS_AFTER,    /* The residual is normed once a branch has been added. */
    GK_NORMS_SHARED,   /* Both branches read attn_norm, side by side. */
} gk_norm_places;

typedef enum gk_qk_norm {
    GK_QK_NORM_NONE,
    GK_QK_NORM_BY_HEAD,
    GK_QK_NORM_BY_HEAD_IF_STORED,
    GK_QK_NORM_FULL_WIDTH
} gk_qk_norm;

/* What multiplies the results of attention. */
typedef enum gk_output_gate {
    GK_GATE_NONE,
    GK_GATE_IN_QUERY, /* The sigmoid of the second half of each head's rows in attn_q. */
    GK_GATE_SIGMOID,  /* Of attn_gate. */
    GK_GATE_SOFTPLUS, /* Of attn_gate, which may have one row for each head. */
} gk_output_gate;

/* What lets a layer's tokens see one another. */
typedef enum gk_mixer {
    GK_MIXER_NONE,
    GK_MIXER_ATTENTION,
    GK_MIXER_LATENT,
    GK_MIXER_DELTA_NET,
    GK_MIXER_SHORT_CONV,
    GK_MIXER_MAMBA2
} gk_mixer;

typedef enum gk_feed_forward {
    GK_FFN_SWIGLU,
    GK_FFN_GEGLU,
    GK_FFN_CLAMPED_SWIGLU,
    GK_FFN_GELU, /* From here on there is no gate. */
    GK_FFN_RELU_SQUARED,
} gk_feed_forward;

/* The layers that do not rotate. */
typedef enum gk_nope { GK_NOPE_NEVER, GK_NOPE_GLOBAL_LAYERS, GK_NOPE_EVERY_FOURTH, GK_NOPE_UNLESS_FINETUNED } gk_nope;

/* Numbered as in the key expert_gating_func. */
typedef enum gk_gating { GK_GATING_SOFTMAX = 1, GK_GATING_SIGMOID } gk_gating;

/* With every field 0, it is a LLaMA with RoPE on halves. docs/extending.md shows how to add one. */
typedef struct gk_arch {
    const char *name;
    bool layer_norm; /* Otherwise RMS. */
    gk_norm_places norms;
    bool late_name;      /* The feed-forward's input norm is stored as post_attention_norm. */
    float result_eps;    /* For the norms of results, if it is not the model's. */
    bool keyed_residual; /* use_parallel_residual says whether the branches run side by side. */
    bool one_branch;     /* A layer is a feed-forward if it has a width for that, and otherwise a mixer. */
    gk_roles biases, optional_biases;

    struct {
        bool scaled; /* By the root of the width. */
        bool normed, normed_without_gain, token_types;
        bool per_layer; /* Each layer may have an embedding of its own. */
    } embedding;
    bool untied;                /* It needs an output tensor; otherwise the embedding may serve. */
    bool encoder;               /* Every token sees all the others, and there are no logits. */
    bool final_norm_misnamed;   /* As token_embd_norm. */
    bool keyed_scales;          /* embedding_scale, residual_scale and attention.scale; logit_scale divides. */
    bool logit_factor;          /* logit_scale multiplies. */
    bool caps;                  /* Logits may have a soft cap. */
    float score_cap, logit_cap; /* If no key gives them. Scores have a cap only if there is one here. */
    bool layer_scales;          /* layer_output_scale multiplies the residual. */

    gk_positions positions;
    bool partial_rope;         /* It may rotate less than a whole head. */
    bool sections_make_halves; /* With rope.dimension_sections, for images, its pairs are a half apart. */
    bool rope_freqs;           /* A tensor may divide the frequencies of its global layers. */
    bool needs_rope_freqs;     /* Only that tensor says how much of a head they rotate. */
    gk_nope nope;
    float alibi_max;          /* If no key gives it. */
    bool fused_qkv, fused_up; /* The form that converters write. Either form is read. */
    gk_qk_norm qk_norm;
    bool value_norm, unscaled_scores, sinks;
    bool shared_caches;     /* Its last layers may read the caches of earlier ones. */
    uint32_t wide_scale_at; /* With this many layers, scores are scaled as if a head were width / heads wide. */
    gk_output_gate output_gate;
    struct {
        uint32_t period;   /* One layer in this many is global, unless a key says otherwise. 0 for no windows. */
        uint32_t size;     /* If no key gives it. */
        bool everywhere;   /* If a key gives a size, every layer is local. */
        bool global_first; /* Of a period; otherwise the last is. */
        bool unscaled;     /* RoPE scaling is for global layers only. */
        float rope_base;   /* If no key gives it and it is not that of global layers. */
    } window;
    gk_mixer mixer;           /* Latent attention in every layer; or what the layers without attention have. */
    bool grouped_value_heads; /* A delta net's value heads follow their key heads in runs, not in turns. */

    gk_feed_forward feed_forward;
    struct {
        gk_gating gating; /* Unless a key says otherwise. 0 for no experts. */
        bool fixed_gating, always_normed, biased;
        bool shared, shared_gate;
        bool split_width;  /* If no key gives their width, those in use add up to the dense one. */
        bool beside_dense; /* Each layer has a dense feed-forward too, and norms of its own for both. */
    } experts;
} gk_arch;

/* A number that may differ from layer to layer. */
typedef struct gk_by_layer {
    gk_value_type type;
    const void *items; /* NULL if it does not. */
} gk_by_layer;

typedef enum gk_pooling { GK_POOLING_MEAN = 1, GK_POOLING_FIRST, GK_POOLING_LAST } gk_pooling;

/* It points into the metadata that it was read from. A field that does not apply is 0. */
typedef struct gk_hparams {
    const gk_arch *arch;
    uint32_t vocab, context, width, layers, ffn, heads, kv_heads, head_size;
    uint32_t rope_dims; /* 0 without RoPE. */
    float eps, rope_base;
    float rope_factor; /* Positions are divided by it, or with YaRN those of slow pairs. 0 or 1 for none. */
    float alibi_max, clamp;
    bool parallel_residual;

    struct {
        gk_by_layer ffn, heads, kv_heads, is_local, is_recurrent, rotates;
    } by_layer;
    uint32_t draft_layers; /* They follow the others, and are not run. */
    uint32_t shared_cache_layers, attention_interval, per_layer_width, token_types;
    bool sectioned;              /* Its rotated pairs are a half apart, whatever the architecture's usual order. */
    uint32_t temperature_length; /* 0 for the original context. */
    uint32_t pooling;            /* A gk_pooling, or any other number. */
    float embedding_scale, residual_scale, score_scale, logit_scale, score_cap, logit_cap, temperature;
    struct {
        bool yarn, unrounded;
        uint32_t original_context;
        float beta_fast, beta_slow, log_multiplier, gain;
    } scaling;
    struct {
        uint32_t size, period, head_size, rope_dims;
        float rope_base;
    } window;
    struct {
        uint32_t count, used, width, shared_width, dense_layers, groups, groups_used;
        gk_gating gating;
        bool normed;
        float scale;
    } experts;
    struct {
        uint32_t taps, groups, heads, state, inner;
    } ssm;
    struct {
        uint32_t query_rank, rank, key_size, value_size;
    } latent;
} gk_hparams;

/* The settings of one layer. */
typedef struct gk_layer {
    gk_mixer mixer;
    uint32_t heads, kv_heads, head_size, rope_dims, window;
    float rope_base;
    bool scales_rope;
    int cache_layer; /* Whose keys and values it reads. */
    uint32_t ffn;    /* The width of its dense feed-forward, or 0. */
    bool experts;
} gk_layer;

gk_layer gk_layer_at(const gk_hparams *hparams, int layer);

static inline bool gk_arch_is_gated(const gk_arch *arch) {
    return arch->feed_forward < GK_FFN_GELU;
}

static inline bool gk_arch_rotates(const gk_arch *arch) {
    return arch->positions <= GK_POSITIONS_ROPE_ADJACENT;
}

/* The value of general.architecture, or empty. */
gk_str gk_arch_name(const gk_meta *meta);

/* Spells ".block_count" as "llama.block_count", for the architecture that `meta` names. A key with no leading dot stays
 * as it is. Use its text within one expression, or keep the struct. */
typedef struct {
    char text[256];
} gk_key_text;
gk_key_text gk_arch_key(const gk_meta *meta, const char *key);

/* NULL if we do not run it. */
const gk_arch *gk_arch_by_name(gk_str name);

/* Reads and checks the keys, filling in defaults. Refuses by name an architecture or feature that we do not run. */
gk_status gk_hparams_read(const gk_plan *plan, gk_hparams *out, gk_error *err);

/* The same for a model that has no tokenizer yet. */
gk_status gk_hparams_read_keys(const gk_plan *plan, uint32_t vocab, gk_hparams *out, gk_error *err);

/* Sets general.architecture and the keys of the fields before `by_layer`. The vocabulary size is not a key: it is the
 * token list's length. */
void gk_hparams_write(gk_meta *meta, const gk_hparams *hparams);

/* A model's tensors of one role in one layer. Each may be NULL. */
typedef struct gk_role_tensors {
    const gk_tensor *weight, *bias, *scale;
} gk_role_tensors;

typedef gk_role_tensors gk_layer_tensors[GK_ROLE_COUNT];

/* Sorts the tensors by layer + 1 and role, in `arena`. Fails, naming the tensor, if one is missing, misshapen or extra.
 */
gk_status gk_arch_sort_tensors(gk_arena *arena, const gk_plan *plan, const gk_hparams *hparams, gk_layer_tensors **out,
                               gk_error *err);
gk_status gk_arch_check_tensors(const gk_plan *plan, const gk_hparams *hparams, gk_error *err);

/* Fills the dimensions, of which unused ones are 1, and returns the rank; or 0 if the model has no place for it. */
int gk_slot_shape(const gk_hparams *hparams, gk_slot slot, int64_t dim[3]);

/* Whether a model has it in the form that converters write. */
bool gk_slot_is_required(const gk_hparams *hparams, gk_slot slot);

#endif
