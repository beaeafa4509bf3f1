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

static const gk_family_rules families[] = {
    [GK_FAMILY_LLAMA]     = {"llama",     &gk_meta_naming, gk_vocab_from_spm,     ""},
    [GK_FAMILY_GPT2]      = {"gpt2",      &gpt2,           gk_vocab_from_bpe,     "gpt-2"},
    [GK_FAMILY_STARCODER] = {"starcoder", &gpt2,           gk_vocab_from_bpe,     "starcoder", .repeats_kv = true},
    [GK_FAMILY_GPTJ]      = {"phi2",      &gk_gptj_naming, gk_vocab_from_bpe,     "gpt-2",     GK_LAYOUT_ROPE_ADJACENT},
    [GK_FAMILY_NEOX]      = {"gptneox",   &gk_neox_naming, gk_vocab_from_bpe,     "olmo",      GK_LAYOUT_QKV_BY_HEAD},
    [GK_FAMILY_MPT]       = {"mpt",       &gk_mpt_naming,  gk_vocab_from_bpe,     "mpt"},
    [GK_FAMILY_REPLIT]    = {"mpt",       &gk_mpt_naming,  gk_vocab_from_unigram, ""},
};
// clang-format on

const gk_family_rules *gk_family_rules_of(gk_family family) {
    return &families[family];
}
