/* The families, and what each becomes. */
#include "migrate/family.h"

// clang-format off
static const gk_naming gpt2 = {.prefix = "model/", .layers = "h", .roles = {
    [GK_ROLE_TOKEN_EMBD]    = "wte",
    [GK_ROLE_POSITION_EMBD] = "wpe",
    [GK_ROLE_OUTPUT_NORM]   = "ln_f",
    [GK_ROLE_OUTPUT]        = "lm_head",
    [GK_ROLE_ATTN_NORM]     = "ln_1",
    [GK_ROLE_ATTN_QKV]      = "attn/c_attn",
    [GK_ROLE_ATTN_OUTPUT]   = "attn/c_proj",
    [GK_ROLE_FFN_NORM]      = "ln_2",
    [GK_ROLE_FFN_UP]        = "mlp/c_fc",
    [GK_ROLE_FFN_DOWN]      = "mlp/c_proj",
}, .tensorflow = true};

#define FALCON(...) {.prefix = "transformer.", .layers = "h.", .roles = { \
    [GK_ROLE_TOKEN_EMBD]  = "word_embeddings", \
    [GK_ROLE_OUTPUT_NORM] = "ln_f", \
    [GK_ROLE_OUTPUT]      = "lm_head", \
    [GK_ROLE_ATTN_QKV]    = "self_attention.query_key_value", \
    [GK_ROLE_ATTN_OUTPUT] = "self_attention.dense", \
    [GK_ROLE_FFN_UP]      = "mlp.dense_h_to_4h", \
    [GK_ROLE_FFN_DOWN]    = "mlp.dense_4h_to_h", \
    __VA_ARGS__}}
static const gk_naming falcon_7b = FALCON([GK_ROLE_ATTN_NORM] = "input_layernorm");
static const gk_naming falcon_40b = FALCON([GK_ROLE_ATTN_NORM] = "ln_mlp", [GK_ROLE_ATTN_NORM_2] = "ln_attn");

static const gk_naming bloom = {.prefix = "", .layers = "layers.", .roles = {
    [GK_ROLE_TOKEN_EMBD]      = "tok_embeddings",
    [GK_ROLE_TOKEN_EMBD_NORM] = "norm",
    [GK_ROLE_OUTPUT_NORM]     = "output_norm",
    [GK_ROLE_OUTPUT]          = "output",
    [GK_ROLE_ATTN_NORM]       = "attention_norm",
    [GK_ROLE_ATTN_QKV]        = "attention.query_key_value",
    [GK_ROLE_ATTN_OUTPUT]     = "attention.wo",
    [GK_ROLE_FFN_NORM]        = "ffn_norm",
    [GK_ROLE_FFN_UP]          = "feed_forward.w1",
    [GK_ROLE_FFN_DOWN]        = "feed_forward.w2",
}};

static const gk_naming bert = {.prefix = "embeddings.", .layers = "encoder.layer.", .roles = {
    [GK_ROLE_TOKEN_EMBD]        = "word_embeddings",
    [GK_ROLE_POSITION_EMBD]     = "position_embeddings",
    [GK_ROLE_TOKEN_TYPES]       = "token_type_embeddings",
    [GK_ROLE_TOKEN_EMBD_NORM]   = "LayerNorm",
    [GK_ROLE_ATTN_Q]            = "attention.self.query",
    [GK_ROLE_ATTN_K]            = "attention.self.key",
    [GK_ROLE_ATTN_V]            = "attention.self.value",
    [GK_ROLE_ATTN_OUTPUT]       = "attention.output.dense",
    [GK_ROLE_ATTN_OUTPUT_NORM]  = "attention.output.LayerNorm",
    [GK_ROLE_FFN_UP]            = "intermediate.dense",
    [GK_ROLE_FFN_DOWN]          = "output.dense",
    [GK_ROLE_LAYER_OUTPUT_NORM] = "output.LayerNorm",
}};

static const gk_family_rules families[] = {
    [GK_FAMILY_LLAMA]     = {"llama",     &gk_meta_naming, gk_vocab_from_spm,     ""},
    [GK_FAMILY_GPT2]      = {"gpt2",      &gpt2,           gk_vocab_from_bpe,     "gpt-2"},
    [GK_FAMILY_STARCODER] = {"starcoder", &gpt2,           gk_vocab_from_bpe,     "starcoder", .repeats_kv = true},
    [GK_FAMILY_GPTJ]      = {"phi2",      &gk_gptj_naming, gk_vocab_from_bpe,     "gpt-2",     GK_LAYOUT_ROPE_ADJACENT},
    [GK_FAMILY_NEOX]      = {"gptneox",   &gk_neox_naming, gk_vocab_from_bpe,     "olmo",      GK_LAYOUT_QKV_BY_HEAD},
    [GK_FAMILY_MPT]       = {"mpt",       &gk_mpt_naming,  gk_vocab_from_bpe,     "mpt"},
    [GK_FAMILY_REPLIT]    = {"mpt",       &gk_mpt_naming,  gk_vocab_from_unigram, ""},
    [GK_FAMILY_FALCON]    = {"falcon",    &falcon_7b,      gk_vocab_from_bpe,     "falcon",    .other_names = &falcon_40b},
    [GK_FAMILY_BLOOM]     = {"bloom",     &bloom,          gk_vocab_from_bpe,     "bloom"},
    [GK_FAMILY_BERT]      = {"bert",      &bert,           gk_vocab_from_wordpiece, ""},
};
// clang-format on

const gk_family_rules *gk_family_rules_of(gk_family family) {
    return &families[family];
}
