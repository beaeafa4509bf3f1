/* Architectures as data: the one table of GGUF keys, tensor names and shapes, for producers and the runtime alike. */
#ifndef GK_MODEL_ARCH_H
#define GK_MODEL_ARCH_H

#include "format/plan.h"

typedef enum gk_role {
    GK_ROLE_TOKEN_EMBD,
    GK_ROLE_POSITION_EMBD,
    GK_ROLE_OUTPUT_NORM,
    GK_ROLE_OUTPUT,
    GK_ROLE_ROPE_FREQS,
    /* Roles from GK_ROLE_ATTN_NORM on are per layer. */
    GK_ROLE_ATTN_NORM,
    GK_ROLE_ATTN_Q,
    GK_ROLE_ATTN_K,
    GK_ROLE_ATTN_V,
    GK_ROLE_ATTN_QKV,
    GK_ROLE_ATTN_Q_NORM,
    GK_ROLE_ATTN_K_NORM,
    GK_ROLE_ATTN_OUTPUT,
    GK_ROLE_FFN_NORM,
    GK_ROLE_FFN_GATE,
    GK_ROLE_FFN_UP,
    GK_ROLE_FFN_DOWN,
    GK_ROLE_COUNT,
} gk_role;

typedef enum gk_positions {
    GK_POSITIONS_ROPE_ADJACENT, /* Pairs (2i, 2i+1). */
    GK_POSITIONS_ROPE_HALVES,   /* Pairs (i, i + rope_dims/2). */
    GK_POSITIONS_LEARNED,
    GK_POSITIONS_ALIBI,
} gk_positions;

/* The rest follows from which tensors a model has: with ffn_gate it is SiLU-gated and otherwise GELU; without
 * ffn_norm both branches read attn_norm; without output the embedding serves for it. */
typedef struct gk_arch {
    const char *name;
    bool rms_norm; /* Otherwise LayerNorm. */
    gk_positions positions;
    /* Bit sets over gk_role. Where attn_qkv is optional it stands in for attn_q, attn_k and attn_v. */
    uint32_t weights, optional_weights, biases, optional_biases;
} gk_arch;

typedef struct gk_hparams {
    const gk_arch *arch;
    uint32_t vocab, context, width, layers, ffn, heads, kv_heads, head_size;
    uint32_t rope_dims; /* 0 without RoPE. */
    float eps, rope_base;
    float rope_factor; /* Linear scaling: positions are divided by it. 0 or 1 for none. */
    float alibi_max, clamp;
    bool parallel_residual;
} gk_hparams;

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

/* "llama, qwen2, ...", for messages. */
const char *gk_arch_names(void);

/* Reads and checks the keys, filling in defaults. Refuses by name an architecture or feature that we do not run. */
gk_status gk_hparams_read(const gk_plan *plan, gk_hparams *out, gk_error *err);

/* Sets general.architecture and its keys. The vocabulary size is not a key: it is the token list's length. */
void gk_hparams_write(gk_meta *meta, const gk_hparams *hparams);

/* Fails, naming the tensor, if one is missing, misshapen or extra. */
gk_status gk_arch_check_tensors(const gk_plan *plan, const gk_hparams *hparams, gk_error *err);

#define GK_EMBEDDING_NAME "token_embd.weight"
#define GK_OUTPUT_NAME "output.weight"

/* A name without "blk.N." and ".weight", such as "attn_q", in any architecture. Unless `layer` is NULL it gets N, or
 * -1. */
gk_str gk_tensor_kind(gk_str name, int *layer);

static inline bool gk_is_in_layer(const gk_tensor *tensor) {
    return gk_str_starts(tensor->name, "blk.");
}

bool gk_is_weight_matrix(const gk_tensor *tensor);

/* The output tensor, or else the embedding that serves for it. NULL if there is neither. */
gk_tensor *gk_output_tensor(const gk_plan *plan);

/* Which tensor of a model this is. `layer` is ignored, and parsed as -1, for roles that are not per layer. */
typedef struct gk_slot {
    gk_role role;
    int layer;
    bool bias;
} gk_slot;

/* "blk.3.attn_q.weight", and back. */
gk_str gk_slot_name(gk_arena *arena, gk_slot slot);
bool gk_slot_parse(gk_str name, gk_slot *out);

/* Fills the row length and row count, and returns the rank. */
int gk_slot_shape(const gk_hparams *hparams, gk_slot slot, int64_t dim[2]);

#endif
