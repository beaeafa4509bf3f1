/* The names that checkpoints and old model files share, and reading a name. */
#include "model/naming.h"

#include "format/limits.h"

/* clang-format off */
const gk_naming gk_meta_naming = {.prefix = "", .layers = "layers.", .roles = {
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

const gk_naming gk_gptj_naming = {.prefix = "transformer.", .layers = "h.", .roles = {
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

const gk_naming gk_neox_naming = {.prefix = "gpt_neox.", .layers = "layers.", .roles = {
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

const gk_naming gk_mpt_naming = {.prefix = "transformer.", .layers = "blocks.", .roles = {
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
/* clang-format on */

static bool skip(gk_str *text, const char *prefix) {
    if (!gk_str_starts(*text, prefix))
        return false;
    *text = (gk_str){text->ptr + strlen(prefix), text->len - strlen(prefix)};
    return true;
}

int gk_naming_layer(const gk_naming *naming, gk_str *name) {
    skip(name, naming->prefix);
    gk_str rest = *name;
    int layer = -1;
    if (!skip(&rest, naming->layers))
        return -1;
    for (; rest.len && *rest.ptr >= '0' && *rest.ptr <= '9' && layer < GK_MAX_LAYERS; rest.ptr++, rest.len--)
        layer = GK_MAX(layer, 0) * 10 + (*rest.ptr - '0');
    if (layer < 0 || !skip(&rest, naming->tensorflow ? "/" : "."))
        return -1;
    *name = rest;
    return layer;
}

static bool ends_a_weight(const gk_naming *naming, gk_str rest) {
    return naming->tensorflow ? rest.len == 0 || gk_str_is(rest, "/w") || gk_str_is(rest, "/g")
                              : gk_str_is(rest, ".weight");
}

bool gk_naming_parse(const gk_naming *naming, gk_str name, gk_slot *out) {
    int layer = gk_naming_layer(naming, &name);
    for (gk_role role = 0; role < GK_ROLE_COUNT; role++) {
        gk_str rest = name;
        if (!naming->roles[role] || (role >= GK_ROLE_ATTN_NORM) != (layer >= 0) || !skip(&rest, naming->roles[role]))
            continue;
        *out = (gk_slot){role, layer, gk_str_is(rest, naming->tensorflow ? "/b" : ".bias")};
        if (out->bias || ends_a_weight(naming, rest))
            return true;
    }
    return false;
}
