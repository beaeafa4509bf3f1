#include "model/roles.h"

#include <stdio.h>

#include "format/limits.h"

/* In the order of gk_role. */
static const char *const role_names[] = {"token_embd",
                                         "position_embd",
                                         "output_norm",
                                         "output",
                                         "rope_freqs",
                                         "token_embd_norm",
                                         "token_types",
                                         "rope_factors_long",
                                         "rope_factors_short",
                                         "per_layer_token_embd",
                                         "per_layer_model_proj",
                                         "per_layer_proj_norm",
                                         "attn_norm",
                                         "attn_q",
                                         "attn_k",
                                         "attn_v",
                                         "attn_qkv",
                                         "attn_q_norm",
                                         "attn_k_norm",
                                         "attn_output",
                                         "ffn_norm",
                                         "ffn_gate",
                                         "ffn_up",
                                         "ffn_down",
                                         "attn_norm_2",
                                         "attn_output_norm",
                                         "layer_output_norm",
                                         "post_attention_norm",
                                         "post_ffw_norm",
                                         "attn_gate",
                                         "attn_sinks",
                                         "ffn_gate_inp",
                                         "ffn_gate_exps",
                                         "ffn_up_exps",
                                         "ffn_gate_up_exps",
                                         "ffn_down_exps",
                                         "exp_probs_b.bias",
                                         "ffn_gate_shexp",
                                         "ffn_up_shexp",
                                         "ffn_down_shexp",
                                         "ffn_gate_inp_shexp",
                                         "ffn_gate_inp.scale",
                                         "pre_ffw_norm_2",
                                         "post_ffw_norm_1",
                                         "post_ffw_norm_2",
                                         "inp_gate",
                                         "proj",
                                         "post_norm",
                                         "layer_output_scale",
                                         "attn_q_a",
                                         "attn_q_a_norm",
                                         "attn_q_b",
                                         "attn_kv_a_mqa",
                                         "attn_kv_a_norm",
                                         "attn_k_b",
                                         "attn_v_b",
                                         "attn_qkv_gate",
                                         "ssm_beta",
                                         "ssm_alpha",
                                         "ssm_beta_alpha",
                                         "ssm_ba",
                                         "ssm_in",
                                         "ssm_conv1d",
                                         "ssm_dt.bias",
                                         "ssm_a",
                                         "ssm_d",
                                         "ssm_norm",
                                         "ssm_out",
                                         "shortconv.in_proj",
                                         "shortconv.conv",
                                         "shortconv.out_proj"};
_Static_assert(GK_COUNT(role_names) == GK_ROLE_COUNT, "a name for each role");

/* Whether the name is whole without ".weight". */
static bool has_no_suffix(gk_role role) {
    gk_str name = gk_cstr(role_names[role]);
    return role == GK_ROLE_SSM_A || role == GK_ROLE_SSM_D || gk_str_ends(name, ".bias") || gk_str_ends(name, ".scale");
}

const char *gk_role_name(gk_role role) {
    return role_names[role];
}

static bool is_per_layer(gk_role role) {
    return role >= GK_ROLE_ATTN_NORM;
}

typedef struct {
    char text[GK_MAX_TENSOR_NAME + 1];
} slot_text;

static slot_text spell_slot(gk_slot slot) {
    slot_text name;
    int len = is_per_layer(slot.role) ? snprintf(name.text, sizeof name.text, "blk.%d.", slot.layer) : 0;
    snprintf(name.text + len, sizeof name.text - (size_t)len, "%s%s", role_names[slot.role],
             has_no_suffix(slot.role) ? ""
             : slot.bias              ? ".bias"
             : slot.scale             ? ".scale"
                                      : ".weight");
    return name;
}

gk_str gk_slot_name(gk_arena *arena, gk_slot slot) {
    slot_text name = spell_slot(slot);
    return gk_arena_str(arena, gk_cstr(name.text));
}

gk_str gk_tensor_kind(gk_str name, int *layer) {
    int number = -1;
    if (gk_str_starts(name, "blk.")) {
        size_t at = strlen("blk.");
        int value = 0;
        for (; at < name.len && name.ptr[at] >= '0' && name.ptr[at] <= '9' && value < GK_MAX_LAYERS; at++)
            value = value * 10 + (name.ptr[at] - '0');
        if (at > strlen("blk.") && at < name.len && name.ptr[at] == '.' && value < GK_MAX_LAYERS) {
            name = (gk_str){name.ptr + at + 1, name.len - at - 1};
            number = value;
        }
    }
    if (layer)
        *layer = number;
    return gk_str_ends(name, ".weight") ? (gk_str){name.ptr, name.len - strlen(".weight")} : name;
}

bool gk_is_weight_matrix(const gk_tensor *tensor) {
    return tensor->dim[0] > 0 && gk_tensor_rows(tensor) > 1 && gk_str_ends(tensor->name, "weight") &&
           !gk_str_ends(tensor->name, "_norm.weight");
}

gk_tensor *gk_output_tensor(const gk_plan *plan) {
    gk_tensor *output = gk_plan_find(plan, gk_cstr(GK_OUTPUT_NAME));
    return output ? output : gk_plan_find(plan, gk_cstr(GK_EMBEDDING_NAME));
}

bool gk_slot_parse(gk_str name, gk_slot *out) {
    gk_slot slot;
    gk_str kind = gk_tensor_kind(name, &slot.layer);
    /* From the last, so that ffn_gate_inp.scale is found as the role that it is. Spelling the guess again leaves only
     * one accepted form of each name. */
    for (int role = GK_ROLE_COUNT; role-- > 0;) {
        if (!gk_str_starts(kind, role_names[role]) || is_per_layer(role) != (slot.layer >= 0))
            continue;
        slot.role = (gk_role)role;
        slot.bias = !has_no_suffix(role) && gk_str_ends(name, ".bias");
        slot.scale = !has_no_suffix(role) && gk_str_ends(name, ".scale");
        if (gk_str_is(name, spell_slot(slot).text)) {
            *out = slot;
            return true;
        }
    }
    return false;
}
