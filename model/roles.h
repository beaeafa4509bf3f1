/* What a tensor's name means. */
#ifndef GK_MODEL_ROLES_H
#define GK_MODEL_ROLES_H

#include "format/plan.h"

/* Each is spelled as its name in GGUF. */
typedef enum gk_role {
    GK_ROLE_TOKEN_EMBD,
    GK_ROLE_POSITION_EMBD,
    GK_ROLE_OUTPUT_NORM,
    GK_ROLE_OUTPUT,
    GK_ROLE_ROPE_FREQS,
    GK_ROLE_TOKEN_EMBD_NORM,
    GK_ROLE_TOKEN_TYPES,
    GK_ROLE_ROPE_FACTORS_LONG,
    GK_ROLE_ROPE_FACTORS_SHORT,
    GK_ROLE_PER_LAYER_TOKEN_EMBD,
    GK_ROLE_PER_LAYER_MODEL_PROJ,
    GK_ROLE_PER_LAYER_PROJ_NORM,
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
    GK_ROLE_ATTN_NORM_2,
    GK_ROLE_ATTN_OUTPUT_NORM,
    GK_ROLE_LAYER_OUTPUT_NORM,
    GK_ROLE_POST_ATTENTION_NORM,
    GK_ROLE_POST_FFW_NORM,
    GK_ROLE_ATTN_GATE,
    GK_ROLE_ATTN_SINKS,
    GK_ROLE_FFN_GATE_INP,
    GK_ROLE_FFN_GATE_EXPS,
    GK_ROLE_FFN_UP_EXPS,
    GK_ROLE_FFN_GATE_UP_EXPS,
    GK_ROLE_FFN_DOWN_EXPS,
    GK_ROLE_EXP_PROBS_B_BIAS,
    GK_ROLE_FFN_GATE_SHEXP,
    GK_ROLE_FFN_UP_SHEXP,
    GK_ROLE_FFN_DOWN_SHEXP,
    GK_ROLE_FFN_GATE_INP_SHEXP,
    GK_ROLE_FFN_GATE_INP_SCALE,
    GK_ROLE_PRE_FFW_NORM_2,
    GK_ROLE_POST_FFW_NORM_1,
    GK_ROLE_POST_FFW_NORM_2,
    GK_ROLE_INP_GATE,
    GK_ROLE_PROJ,
    GK_ROLE_POST_NORM,
    GK_ROLE_LAYER_OUTPUT_SCALE,
    GK_ROLE_ATTN_Q_A,
    GK_ROLE_ATTN_Q_A_NORM,
    GK_ROLE_ATTN_Q_B,
    GK_ROLE_ATTN_KV_A_MQA,
    GK_ROLE_ATTN_KV_A_NORM,
    GK_ROLE_ATTN_K_B,
    GK_ROLE_ATTN_V_B,
    GK_ROLE_ATTN_QKV_GATE,
    GK_ROLE_SSM_BETA,
    GK_ROLE_SSM_ALPHA,
    GK_ROLE_SSM_BETA_ALPHA,
    GK_ROLE_SSM_BA,
    GK_ROLE_SSM_IN,
    GK_ROLE_SSM_CONV1D,
    GK_ROLE_SSM_DT_BIAS,
    GK_ROLE_SSM_A,
    GK_ROLE_SSM_D,
    GK_ROLE_SSM_NORM,
    GK_ROLE_SSM_OUT,
    GK_ROLE_SHORTCONV_IN_PROJ,
    GK_ROLE_SHORTCONV_CONV,
    GK_ROLE_SHORTCONV_OUT_PROJ,
    GK_ROLE_COUNT,
} gk_role;

/* A set of roles. It can hold those that may have a bias, which come first. */
typedef uint64_t gk_roles;
#define GK_ROLE_BIT(role) ((role) < 64 ? (gk_roles)1 << (role) % 64 : 0)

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
    bool scale; /* NAME.scale, which multiplies the product with NAME.weight. */
} gk_slot;

/* "blk.3.attn_q.weight", and back. */
gk_str gk_slot_name(gk_arena *arena, gk_slot slot);
bool gk_slot_parse(gk_str name, gk_slot *out);

/* "attn_q". */
const char *gk_role_name(gk_role role);

#endif
