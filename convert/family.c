/* The table of checkpoint families. The defaults are those of transformers' config classes. */
#include "convert/family.h"

#include "format/limits.h"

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

static const gk_naming meta = {"", "layers.", {
    [GK_ROLE_TOKEN_EMBD] = "tok_embeddings",
    [GK_ROLE_OUTPUT_NORM] = "norm",
    [GK_ROLE_OUTPUT] = "output",
    [GK_ROLE_ATTN_NORM] = "attention_norm",
    [GK_ROLE_ATTN_Q] = "attention.wq",
    [GK_ROLE_ATTN_K] = "attention.wk",
    [GK_ROLE_ATTN_V] = "attention.wv",
    [GK_ROLE_ATTN_OUTPUT] = "attention.wo",
    [GK_ROLE_FFN_NORM] = "ffn_norm",
    [GK_ROLE_FFN_GATE] = "feed_forward.w1",
    [GK_ROLE_FFN_UP] = "feed_forward.w3",
    [GK_ROLE_FFN_DOWN] = "feed_forward.w2",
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

static const gk_naming gptj = {"transformer.", "h.", {
    [GK_ROLE_TOKEN_EMBD] = "wte",
    [GK_ROLE_OUTPUT_NORM] = "ln_f",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "ln_1",
    [GK_ROLE_ATTN_Q] = "attn.q_proj",
    [GK_ROLE_ATTN_K] = "attn.k_proj",
    [GK_ROLE_ATTN_V] = "attn.v_proj",
    [GK_ROLE_ATTN_OUTPUT] = "attn.out_proj",
    [GK_ROLE_FFN_UP] = "mlp.fc_in",
    [GK_ROLE_FFN_DOWN] = "mlp.fc_out",
}};

static const gk_naming neox = {"gpt_neox.", "layers.", {
    [GK_ROLE_TOKEN_EMBD] = "embed_in",
    [GK_ROLE_OUTPUT_NORM] = "final_layer_norm",
    [GK_ROLE_OUTPUT] = "embed_out",
    [GK_ROLE_ATTN_NORM] = "input_layernorm",
    [GK_ROLE_ATTN_QKV] = "attention.query_key_value",
    [GK_ROLE_ATTN_OUTPUT] = "attention.dense",
    [GK_ROLE_FFN_NORM] = "post_attention_layernorm",
    [GK_ROLE_FFN_UP] = "mlp.dense_h_to_4h",
    [GK_ROLE_FFN_DOWN] = "mlp.dense_4h_to_h",
}};

static const gk_naming mpt = {"transformer.", "blocks.", {
    [GK_ROLE_TOKEN_EMBD] = "wte",
    [GK_ROLE_OUTPUT_NORM] = "norm_f",
    [GK_ROLE_OUTPUT] = "lm_head",
    [GK_ROLE_ATTN_NORM] = "norm_1",
    [GK_ROLE_ATTN_QKV] = "attn.Wqkv",
    [GK_ROLE_ATTN_OUTPUT] = "attn.out_proj",
    [GK_ROLE_FFN_NORM] = "norm_2",
    [GK_ROLE_FFN_UP] = "ffn.up_proj",
    [GK_ROLE_FFN_DOWN] = "ffn.down_proj",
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
    {"gptj", "phi2", &gptj, GK_LAYOUT_ROPE_ADJACENT, .biases = Q_K_V | OUT, .eps = 1e-5f, .rope_dims = 64,
     .unbiased = true, .parallel_residual = true},
    {"gpt_neox", "gptneox", &neox, GK_LAYOUT_QKV_BY_HEAD, .biases = QKV | OUT, .pre_tokenizer = "olmo", .eps = 1e-5f,
     .rope_fraction = 0.25f, .parallel_residual = true, .erf_gelu = true},
    {"gpt_bigcode", "starcoder", &gpt2, GK_LAYOUT_QKV_BY_HEAD, .pre_tokenizer = "starcoder", .eps = 1e-5f,
     .tied = true, .multi_query = true},
    {"mpt", "mpt", &mpt, .pre_tokenizer = "mpt", .eps = 1e-5f, .tied = true, .erf_gelu = true},
};
/* clang-format on */

const gk_checkpoint_family gk_meta_family = {"llama", "llama", &meta, .eps = 1e-5f};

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

static bool skip(gk_str *text, const char *prefix) {
    if (!gk_str_starts(*text, prefix))
        return false;
    *text = (gk_str){text->ptr + strlen(prefix), text->len - strlen(prefix)};
    return true;
}

/* Takes "12." off the name. -1 if it starts otherwise. */
static int take_layer(gk_str *name) {
    int layer = -1;
    for (; name->len && *name->ptr >= '0' && *name->ptr <= '9' && layer < GK_MAX_LAYERS; name->ptr++, name->len--)
        layer = GK_MAX(layer, 0) * 10 + (*name->ptr - '0');
    return skip(name, ".") ? layer : -1;
}

bool gk_naming_parse(const gk_naming *naming, gk_str name, gk_slot *out) {
    skip(&name, naming->prefix);
    int layer = skip(&name, naming->layers) ? take_layer(&name) : -1;
    for (gk_role role = 0; role < GK_ROLE_COUNT; role++) {
        gk_str rest = name;
        if (!naming->roles[role] || (role >= GK_ROLE_ATTN_NORM) != (layer >= 0) || !skip(&rest, naming->roles[role]))
            continue;
        *out = (gk_slot){role, layer, gk_str_is(rest, ".bias")};
        if (out->bias || gk_str_is(rest, ".weight"))
            return true;
    }
    return false;
}

bool gk_naming_is_buffer(gk_str name) {
    static const char *const endings[] = {".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq", "rope.freqs"};
    for (size_t i = 0; i < GK_COUNT(endings); i++)
        if (gk_str_ends(name, endings[i]))
            return true;
    return false;
}
