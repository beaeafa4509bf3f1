/* The table of checkpoint families. The defaults are those of transformers' config classes. */
#include "convert/family.h"

/* clang-format off */
static const gk_naming llama = {.prefix = "model.", .layers = "layers.", .roles = {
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

static const gk_naming phi = {.prefix = "model.", .layers = "layers.", .roles = {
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

static const gk_naming early_phi = {.prefix = "transformer.", .layers = "h.", .roles = {
    [GK_ROLE_TOKEN_EMBD] = "embd.wte",
    [GK_ROLE_OUTPUT_NORM] = "lm_head.ln",
    [GK_ROLE_OUTPUT] = "lm_head.linear",
    [GK_ROLE_ATTN_NORM] = "ln",
    [GK_ROLE_ATTN_QKV] = "mixer.Wqkv",
    [GK_ROLE_ATTN_OUTPUT] = "mixer.out_proj",
    [GK_ROLE_FFN_UP] = "mlp.fc1",
    [GK_ROLE_FFN_DOWN] = "mlp.fc2",
}};

static const gk_naming gpt2 = {.prefix = "transformer.", .layers = "h.", .roles = {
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
    FFN = 1 << GK_ROLE_FFN_GATE | 1 << GK_ROLE_FFN_UP | 1 << GK_ROLE_FFN_DOWN,
};

/* Where a key has two spellings, the one that prevails in transformers comes first. */
static const gk_config_keys
    llama_keys = {"num_attention_heads", "rms_norm_eps", "hidden_act", "rope_theta", "partial_rotary_factor"},
    phi_keys = {"num_attention_heads", "layer_norm_eps", "hidden_act", "rope_theta", "partial_rotary_factor"},
    neox_keys = {"num_attention_heads", "layer_norm_eps", "hidden_act", "rotary_emb_base", "rotary_pct"},
    meta_keys = {"n_heads", "norm_eps", "hidden_act", "rope_theta", "partial_rotary_factor"},
    gpt_keys = {"num_attention_heads|n_head", "layer_norm_epsilon", "activation_function"},
    mpt_keys = {"num_attention_heads|n_heads", "layer_norm_epsilon|norm_eps", "ffn_config.ffn_act_fn.name"};

static const gk_checkpoint_family families[] = {
    {"llama", "llama", &llama, &llama_keys, GK_LAYOUT_ROPE_HALVES, .switched_biases = Q_K_V | OUT | FFN, .eps = 1e-6f,
     .context = 2048},
    {"mistral", "llama", &llama, &llama_keys, GK_LAYOUT_ROPE_HALVES, .eps = 1e-6f, .context = 131072, .window = 4096},
    {"qwen2", "qwen2", &llama, &llama_keys, .biases = Q_K_V, .optional_window = true, .pre_tokenizer = "qwen2",
     .eps = 1e-6f, .context = 32768, .window = 4096},
    {"qwen3", "qwen3", &llama, &llama_keys, .switched_biases = Q_K_V | OUT, .optional_window = true,
     .pre_tokenizer = "qwen2", .eps = 1e-6f, .head_size = 128, .context = 32768, .window = 4096},
    {"phi", "phi2", &phi, &phi_keys, .biases = Q_K_V, .pre_tokenizer = "phi-2", .eps = 1e-5f, .rope_fraction = 0.5f,
     .context = 2048, .parallel_residual = true},
    {"phi-msft", "phi2", &early_phi, &gpt_keys, .biases = QKV, .pre_tokenizer = "phi-2", .eps = 1e-5f, .rope_dims = 32,
     .context = 2048, .parallel_residual = true},
    {"gpt2", "gpt2", &gpt2, &gpt_keys, .transposed = true, .eps = 1e-5f, .context = 1024, .tied = true},
    {"gptj", "phi2", &gk_gptj_naming, &gpt_keys, GK_LAYOUT_ROPE_ADJACENT, .biases = Q_K_V | OUT, .eps = 1e-5f,
     .rope_dims = 64, .context = 2048, .unbiased = true, .parallel_residual = true},
    {"gpt_neox", "gptneox", &gk_neox_naming, &neox_keys, GK_LAYOUT_QKV_BY_HEAD, .switched_biases = QKV | OUT,
     .pre_tokenizer = "olmo", .eps = 1e-5f, .rope_fraction = 0.25f, .context = 2048, .parallel_residual = true,
     .erf_gelu = true},
    {"gpt_bigcode", "starcoder", &gpt2, &gpt_keys, GK_LAYOUT_QKV_BY_HEAD, .pre_tokenizer = "starcoder", .eps = 1e-5f,
     .context = 1024, .tied = true, .multi_query = true},
    {"mpt", "mpt", &gk_mpt_naming, &mpt_keys, .pre_tokenizer = "mpt", .eps = 1e-5f, .context = 2048, .tied = true,
     .erf_gelu = true},
};
/* clang-format on */

const gk_checkpoint_family gk_meta_family = {
    .model_type = "llama", .arch = "llama", .naming = &gk_meta_naming, .keys = &meta_keys, .eps = 1e-5f};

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
    static const char *const endings[] = {
        ".attn.bias",   ".attention.bias", "transformer.bias", ".masked_bias", "causal_mask", ".norm_factor",
        "inv_freq",     "rope.freqs",      "freqs_cis",        "cos_cached",   "sin_cached",  ".attn.embed_positions",
        "position_ids", "._extra_state",
    };
    for (size_t i = 0; i < GK_COUNT(endings); i++)
        if (gk_str_ends(name, endings[i]))
            return true;
    return gk_str_is(name, "bias"); /* GPT-BigCode's mask, in a checkpoint without the prefix. */
}
