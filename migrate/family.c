/* The families: their tensor names, and what each becomes. */
#include "migrate/family.h"

#include "format/limits.h"

// clang-format off
static const gk_tensor_names llama = {"layers.", '.', {
    [GK_ROLE_TOKEN_EMBD]  = "tok_embeddings",
    [GK_ROLE_OUTPUT_NORM] = "norm",
    [GK_ROLE_OUTPUT]      = "output",
    [GK_ROLE_ATTN_NORM]   = "attention_norm",
    [GK_ROLE_ATTN_Q]      = "attention.wq",
    [GK_ROLE_ATTN_K]      = "attention.wk",
    [GK_ROLE_ATTN_V]      = "attention.wv",
    [GK_ROLE_ATTN_OUTPUT] = "attention.wo",
    [GK_ROLE_FFN_NORM]    = "ffn_norm",
    [GK_ROLE_FFN_GATE]    = "feed_forward.w1",
    [GK_ROLE_FFN_DOWN]    = "feed_forward.w2",
    [GK_ROLE_FFN_UP]      = "feed_forward.w3",
}};

static const gk_tensor_names gpt2 = {"model/h", '/', {
    [GK_ROLE_TOKEN_EMBD]    = "model/wte",
    [GK_ROLE_POSITION_EMBD] = "model/wpe",
    [GK_ROLE_OUTPUT_NORM]   = "model/ln_f",
    [GK_ROLE_OUTPUT]        = "model/lm_head",
    [GK_ROLE_ATTN_NORM]     = "ln_1",
    [GK_ROLE_ATTN_QKV]      = "attn/c_attn",
    [GK_ROLE_ATTN_OUTPUT]   = "attn/c_proj",
    [GK_ROLE_FFN_NORM]      = "ln_2",
    [GK_ROLE_FFN_UP]        = "mlp/c_fc",
    [GK_ROLE_FFN_DOWN]      = "mlp/c_proj",
}};

static const gk_tensor_names gptj = {"transformer.h.", '.', {
    [GK_ROLE_TOKEN_EMBD]  = "transformer.wte",
    [GK_ROLE_OUTPUT_NORM] = "transformer.ln_f",
    [GK_ROLE_OUTPUT]      = "lm_head",
    [GK_ROLE_ATTN_NORM]   = "ln_1",
    [GK_ROLE_ATTN_Q]      = "attn.q_proj",
    [GK_ROLE_ATTN_K]      = "attn.k_proj",
    [GK_ROLE_ATTN_V]      = "attn.v_proj",
    [GK_ROLE_ATTN_OUTPUT] = "attn.out_proj",
    [GK_ROLE_FFN_UP]      = "mlp.fc_in",
    [GK_ROLE_FFN_DOWN]    = "mlp.fc_out",
}};

static const gk_tensor_names neox = {"gpt_neox.layers.", '.', {
    [GK_ROLE_TOKEN_EMBD]  = "gpt_neox.embed_in",
    [GK_ROLE_OUTPUT_NORM] = "gpt_neox.final_layer_norm",
    [GK_ROLE_OUTPUT]      = "embed_out",
    [GK_ROLE_ATTN_NORM]   = "input_layernorm",
    [GK_ROLE_ATTN_QKV]    = "attention.query_key_value",
    [GK_ROLE_ATTN_OUTPUT] = "attention.dense",
    [GK_ROLE_FFN_NORM]    = "post_attention_layernorm",
    [GK_ROLE_FFN_UP]      = "mlp.dense_h_to_4h",
    [GK_ROLE_FFN_DOWN]    = "mlp.dense_4h_to_h",
}};

static const gk_tensor_names mpt = {"transformer.blocks.", '.', {
    [GK_ROLE_TOKEN_EMBD]  = "transformer.wte",
    [GK_ROLE_OUTPUT_NORM] = "transformer.norm_f",
    [GK_ROLE_ATTN_NORM]   = "norm_1",
    [GK_ROLE_ATTN_QKV]    = "attn.Wqkv",
    [GK_ROLE_ATTN_OUTPUT] = "attn.out_proj",
    [GK_ROLE_FFN_NORM]    = "norm_2",
    [GK_ROLE_FFN_UP]      = "ffn.up_proj",
    [GK_ROLE_FFN_DOWN]    = "ffn.down_proj",
}};

static const gk_family_rules families[] = {
    [GK_FAMILY_LLAMA]     = {"llama",     &llama, gk_vocab_from_spm,     ""},
    [GK_FAMILY_GPT2]      = {"gpt2",      &gpt2,  gk_vocab_from_bpe,     "gpt-2"},
    [GK_FAMILY_STARCODER] = {"starcoder", &gpt2,  gk_vocab_from_bpe,     "starcoder", .repeats_kv = true},
    [GK_FAMILY_GPTJ]      = {"phi2",      &gptj,  gk_vocab_from_bpe,     "gpt-2",     GK_LAYOUT_ROPE_ADJACENT},
    [GK_FAMILY_NEOX]      = {"gptneox",   &neox,  gk_vocab_from_bpe,     "olmo",      GK_LAYOUT_QKV_BY_HEAD},
    [GK_FAMILY_MPT]       = {"mpt",       &mpt,   gk_vocab_from_bpe,     "mpt"},
    [GK_FAMILY_REPLIT]    = {"mpt",       &mpt,   gk_vocab_from_unigram, ""},
};
// clang-format on

const gk_family_rules *gk_family_rules_of(gk_family family) {
    return &families[family];
}

static bool drop_suffix(gk_str *name, const char *suffix) {
    bool present = gk_str_ends(*name, suffix);
    name->len -= present ? strlen(suffix) : 0;
    return present;
}

/* Takes the layer's prefix off the name and returns its number, or -1. */
static int take_layer(const gk_tensor_names *names, gk_str *name) {
    if (!gk_str_starts(*name, names->layer_prefix))
        return -1;
    size_t first = strlen(names->layer_prefix), at = first;
    int layer = 0;
    for (; at < name->len && name->ptr[at] >= '0' && name->ptr[at] <= '9' && layer < GK_MAX_LAYERS; at++)
        layer = 10 * layer + (name->ptr[at] - '0');
    if (at == first || at == name->len || name->ptr[at] != names->separator)
        return -1;
    *name = (gk_str){name->ptr + at + 1, name->len - at - 1};
    return layer;
}

bool gk_old_name_parse(const gk_tensor_names *names, gk_str name, gk_slot *out) {
    out->bias = drop_suffix(&name, ".bias") || drop_suffix(&name, "/b");
    if (!out->bias && !drop_suffix(&name, ".weight") && !drop_suffix(&name, "/w"))
        drop_suffix(&name, "/g");
    out->layer = take_layer(names, &name);
    for (out->role = 0; out->role < GK_ROLE_COUNT; out->role++)
        if (names->roles[out->role] && gk_str_is(name, names->roles[out->role]))
            return (out->role >= GK_ROLE_ATTN_NORM) == (out->layer >= 0);
    return false;
}
