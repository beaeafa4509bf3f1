/* The table of checkpoint families. The defaults are those of transformers' config classes. */
#include "convert/family.h"

/* clang-format off */
static const gk_naming llama = {"model.", "layers.", {
    [GK_ROLE_TOKEN_EMBD] = "embed_tokens",
    [GK_ROLE_OUTPUT_NORM] = "norm",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "input_layernorm",
    [GK_ROLE_ATTN_Q] = "self_attn.q_proj",
    [GK_ROLE_ATTN_K] = "self_attn.k_proj",
    [GK_ROLE_ATTN_V] = "self_attn.v_proj",
    [GK_ROLE_ATTN_Q_NORM] = "self_attn.q_norm",
    [GK_ROLE_ATTN_K_NORM] = "self_attn.k_norm",
    [GK_ROLE_ATTN_OUTPUT] = "self_attn.o_proj",
    [GK_ROLE_FFN_NORM] = "post_attention_layernorm",
    [GK_ROLE_FFN_GATE] = "mlp.gate_proj",
    [GK_ROLE_FFN_UP] = "mlp.up_proj",
    [GK_ROLE_FFN_DOWN] = "mlp.down_proj",
}};

static const gk_naming phi = {"model.", "layers.", {
    [GK_ROLE_TOKEN_EMBD] = "embed_tokens",
    [GK_ROLE_OUTPUT_NORM] = "final_layernorm",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "input_layernorm",
    [GK_ROLE_ATTN_Q] = "self_attn.q_proj",
    [GK_ROLE_ATTN_K] = "self_attn.k_proj",
    [GK_ROLE_ATTN_V] = "self_attn.v_proj",
    [GK_ROLE_ATTN_OUTPUT] = "self_attn.dense",
    [GK_ROLE_FFN_UP] = "mlp.fc1",
    [GK_ROLE_FFN_DOWN] = "mlp.fc2",
}};

static const gk_naming early_phi = {"transformer.", "h.", {
    [GK_ROLE_TOKEN_EMBD] = "embd.wte",
    [GK_ROLE_OUTPUT_NORM] = "lm_head.ln",
    [GK_ROLE_OUTPUT] = "lm_head.linear",
    [GK_ROLE_ATTN_NORM] = "ln",
    [GK_ROLE_ATTN_QKV] = "mixer.Wqkv",
    [GK_ROLE_ATTN_OUTPUT] = "mixer.out_proj",
    [GK_ROLE_FFN_UP] = "mlp.fc1",
    [GK_ROLE_FFN_DOWN] = "mlp.fc2",
}};

static const gk_naming gpt2 = {"transformer.", "h.", {
    [GK_ROLE_TOKEN_EMBD] = "wte",
    [GK_ROLE_POSITION_EMBD] = "wpe",
    [GK_ROLE_OUTPUT_NORM] = "ln_f",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "ln_1",
    [GK_ROLE_ATTN_QKV] = "attn.c_attn",
    [GK_ROLE_ATTN_OUTPUT] = "attn.c_proj",
    [GK_ROLE_FFN_NORM] = "ln_2",
    [GK_ROLE_FFN_UP] = "mlp.c_fc",
    [GK_ROLE_FFN_DOWN] = "mlp.c_proj",
}};

enum {
    Q_K_V = 1 << GK_ROLE_ATTN_Q | 1 << GK_ROLE_ATTN_K | 1 << GK_ROLE_ATTN_V,
    QKV = 1 << GK_ROLE_ATTN_QKV,
    OUT = 1 << GK_ROLE_ATTN_OUTPUT,
};

static const gk_checkpoint_family families[] = {
    {"llama", "llama", &llama, GK_LAYOUT_ROPE_HALVES, .eps = 1e-6f},
    {"mistral", "llama", &llama, GK_LAYOUT_ROPE_HALVES, .eps = 1e-6f, .window = 4096},
    {"qwen2", "qwen2", &llama, .biases = Q_K_V, .pre_tokenizer = "qwen2", .eps = 1e-6f},
    {"qwen3", "qwen3", &llama, .pre_tokenizer = "qwen2", .eps = 1e-6f, .head_size = 128},
    {"phi", "phi2", &phi, .biases = Q_K_V, .pre_tokenizer = "phi-2", .eps = 1e-5f, .rope_fraction = 0.5f,
     .parallel_residual = true},
    {"phi-msft", "phi2", &early_phi, .biases = QKV, .pre_tokenizer = "phi-2", .eps = 1e-5f, .rope_dims = 32,
     .parallel_residual = true},
    {"gpt2", "gpt2", &gpt2, .transposed = true, .eps = 1e-5f, .tied = true},
    {"gptj", "phi2", &gk_gptj_naming, GK_LAYOUT_ROPE_ADJACENT, .biases = Q_K_V | OUT, .eps = 1e-5f, .rope_dims = 64,
     .unbiased = true, .parallel_residual = true},
    {"gpt_neox", "gptneox", &gk_neox_naming, GK_LAYOUT_QKV_BY_HEAD, .biases = QKV | OUT, .pre_tokenizer = "olmo",
     .eps = 1e-5f, .rope_fraction = 0.25f, .parallel_residual = true, .erf_gelu = true},
    {"gpt_bigcode", "starcoder", &gpt2, GK_LAYOUT_QKV_BY_HEAD, .pre_tokenizer = "starcoder", .eps = 1e-5f,
     .tied = true, .multi_query = true},
    {"mpt", "mpt", &gk_mpt_naming, .pre_tokenizer = "mpt", .eps = 1e-5f, .tied = true, .erf_gelu = true},
};
/* clang-format on */

const gk_checkpoint_family gk_meta_family = {"llama", "llama", &gk_meta_naming, .eps = 1e-5f};

const gk_checkpoint_family *gk_checkpoint_family_by_type(gk_str model_type) {
    for (size_t i = 0; i < GK_COUNT(families); i++)
        if (gk_str_is(model_type, families[i].model_type))
            return &families[i];
    return NULL;
}

const char *gk_checkpoint_family_names(gk_arena *arena) {
    const char *names = families[0].model_type;
    for (size_t i = 1; i < GK_COUNT(families); i++)
        names = gk_arena_printf(arena, "%s, %s", names, families[i].model_type).ptr;
    return names;
}

bool gk_naming_is_buffer(gk_str name) {
    static const char *const endings[] = {".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq", "rope.freqs"};
    for (size_t i = 0; i < GK_COUNT(endings); i++)
        if (gk_str_ends(name, endings[i]))
            return true;
    return false;
}
