/* Architectures and their tensors. */
#include "model/arch.h"

#include <stdio.h>
#include <stdlib.h>

#include "format/limits.h"

#define HAS(role) (1u << GK_ROLE_##role)

enum {
    NORMS = HAS(OUTPUT_NORM) | HAS(ATTN_NORM),
    COMMON = HAS(TOKEN_EMBD) | NORMS | HAS(ATTN_OUTPUT) | HAS(FFN_UP) | HAS(FFN_DOWN),
    APART = HAS(ATTN_Q) | HAS(ATTN_K) | HAS(ATTN_V),
    GATED = COMMON | APART | HAS(FFN_NORM) | HAS(FFN_GATE),
    FUSED = COMMON | HAS(ATTN_QKV) | HAS(FFN_NORM),
    FUSED_BIASES = FUSED & ~HAS(TOKEN_EMBD),
};

static const gk_arch architectures[] = {
    {"llama", true, GK_POSITIONS_ROPE_ADJACENT, GATED, HAS(OUTPUT) | HAS(ROPE_FREQS), 0,
     APART | HAS(ATTN_OUTPUT) | HAS(FFN_GATE) | HAS(FFN_UP) | HAS(FFN_DOWN)},
    {"qwen2", true, GK_POSITIONS_ROPE_HALVES, GATED, HAS(OUTPUT), 0, APART | HAS(OUTPUT)},
    {"qwen3", true, GK_POSITIONS_ROPE_HALVES, GATED | HAS(ATTN_Q_NORM) | HAS(ATTN_K_NORM), HAS(OUTPUT), 0, 0},
    {"phi2", false, GK_POSITIONS_ROPE_HALVES, COMMON | APART | HAS(OUTPUT), HAS(ATTN_QKV),
     (COMMON & ~HAS(TOKEN_EMBD)) | HAS(OUTPUT), APART | HAS(ATTN_QKV)},
    {"gpt2", false, GK_POSITIONS_LEARNED, FUSED | HAS(POSITION_EMBD), HAS(OUTPUT), FUSED_BIASES, 0},
    {"starcoder", false, GK_POSITIONS_LEARNED, FUSED | HAS(POSITION_EMBD), HAS(OUTPUT), FUSED_BIASES, 0},
    {"gptneox", false, GK_POSITIONS_ROPE_HALVES, FUSED | HAS(OUTPUT), 0, FUSED_BIASES, 0},
    {"mpt", false, GK_POSITIONS_ALIBI, FUSED, HAS(OUTPUT), 0, FUSED_BIASES},
};

static const char *const role_names[GK_ROLE_COUNT] = {
    "token_embd",  "position_embd", "output_norm", "output",   "rope_freqs",  "attn_norm",
    "attn_q",      "attn_k",        "attn_v",      "attn_qkv", "attn_q_norm", "attn_k_norm",
    "attn_output", "ffn_norm",      "ffn_gate",    "ffn_up",   "ffn_down",
};

const gk_arch *gk_arch_by_name(gk_str name) {
    for (size_t i = 0; i < GK_COUNT(architectures); i++)
        if (gk_str_is(name, architectures[i].name))
            return &architectures[i];
    return NULL;
}

const char *gk_arch_names(void) {
    return "llama, qwen2, qwen3, phi2, gpt2, starcoder, gptneox and mpt";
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
    snprintf(name.text + len, sizeof name.text - (size_t)len, "%s.%s", role_names[slot.role],
             slot.bias ? "bias" : "weight");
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
    gk_slot slot = {.bias = gk_str_ends(name, ".bias")};
    gk_str kind = gk_tensor_kind(name, &slot.layer);
    /* Spelling the guess again leaves only one accepted form of each name. */
    for (slot.role = 0; slot.role < GK_ROLE_COUNT; slot.role++)
        if (gk_str_starts(kind, role_names[slot.role]) && is_per_layer(slot.role) == (slot.layer >= 0) &&
            gk_str_is(name, spell_slot(slot).text)) {
            *out = slot;
            return true;
        }
    return false;
}

int gk_slot_shape(const gk_hparams *hparams, gk_slot slot, int64_t dim[2]) {
    int64_t width = hparams->width, head = hparams->head_size, q = hparams->heads * head, kv = hparams->kv_heads * head;
    /* Row length and rows; a vector has no rows. */
    const int64_t shapes[GK_ROLE_COUNT][2] = {
        [GK_ROLE_TOKEN_EMBD] = {width, hparams->vocab},
        [GK_ROLE_POSITION_EMBD] = {width, hparams->context},
        [GK_ROLE_OUTPUT_NORM] = {width},
        [GK_ROLE_OUTPUT] = {width, hparams->vocab},
        [GK_ROLE_ROPE_FREQS] = {hparams->rope_dims / 2},
        [GK_ROLE_ATTN_NORM] = {width},
        [GK_ROLE_ATTN_Q] = {width, q},
        [GK_ROLE_ATTN_K] = {width, kv},
        [GK_ROLE_ATTN_V] = {width, kv},
        [GK_ROLE_ATTN_QKV] = {width, q + 2 * kv},
        [GK_ROLE_ATTN_Q_NORM] = {head},
        [GK_ROLE_ATTN_K_NORM] = {head},
        [GK_ROLE_ATTN_OUTPUT] = {q, width},
        [GK_ROLE_FFN_NORM] = {width},
        [GK_ROLE_FFN_GATE] = {width, hparams->ffn},
        [GK_ROLE_FFN_UP] = {width, hparams->ffn},
        [GK_ROLE_FFN_DOWN] = {hparams->ffn, width},
    };
    const int64_t *shape = shapes[slot.role];
    bool matrix = shape[1] && !slot.bias;
    dim[0] = slot.bias && shape[1] ? shape[1] : shape[0];
    dim[1] = matrix ? shape[1] : 1;
    return matrix ? 2 : 1;
}

/* The roles that a layer has, as weights and as biases. */
typedef struct {
    uint32_t weights, biases;
} role_set;

static gk_status check_tensor(const gk_plan *plan, const gk_hparams *hparams, const gk_tensor *tensor, role_set *found,
                              gk_error *err) {
    const gk_arch *arch = hparams->arch;
    gk_slot slot;
    if (!gk_slot_parse(tensor->name, &slot) || slot.layer >= (int)hparams->layers ||
        !((slot.bias ? arch->biases | arch->optional_biases : arch->weights | arch->optional_weights) >> slot.role & 1))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: tensor %.*s has no place in a %s model of %u layers; this variant is not supported",
                       plan->path, GK_STR_ARG(tensor->name), arch->name, hparams->layers);
    gk_tensor expected = {.dim = {1, 1, 1, 1}};
    expected.rank = gk_slot_shape(hparams, slot, expected.dim);
    if (!gk_tensor_same_shape(tensor, &expected))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: tensor %.*s is %s, but the model's settings and vocabulary call for %s; check them, or get "
                       "the model again",
                       plan->path, GK_STR_ARG(tensor->name), gk_tensor_shape(tensor).text,
                       gk_tensor_shape(&expected).text);
    role_set *set = &found[slot.layer + 1];
    *(slot.bias ? &set->biases : &set->weights) |= 1u << slot.role;
    return GK_OK;
}

static gk_status check_layer(const gk_plan *plan, const gk_arch *arch, int layer, role_set found, gk_error *err) {
    uint32_t per_layer = ~(HAS(ATTN_NORM) - 1), scope = layer < 0 ? ~per_layer : per_layer;
    uint32_t weights = arch->weights & scope;
    if (found.weights & HAS(ATTN_QKV)) {
        if (found.weights & APART)
            return gk_fail(err, GK_ERR_FORMAT, "%s: layer %d has both attn_qkv and its parts; get the model again",
                           plan->path, layer);
        weights &= ~APART;
    }
    uint32_t missing_weights = (weights | found.biases) & ~found.weights;
    uint32_t missing = missing_weights ? missing_weights : arch->biases & scope & ~found.biases;
    if (missing)
        return gk_fail(err, GK_ERR_FORMAT, "%s: tensor %s is missing; check that the model is complete", plan->path,
                       spell_slot((gk_slot){(gk_role)__builtin_ctz(missing), layer, !missing_weights}).text);
    return GK_OK;
}

gk_status gk_arch_check_tensors(const gk_plan *plan, const gk_hparams *hparams, gk_error *err) {
    role_set *found = calloc((size_t)hparams->layers + 1, sizeof *found);
    if (!found)
        return gk_fail_memory(err);
    gk_status status = GK_OK;
    for (size_t i = 0; status == GK_OK && i < plan->tensor_count; i++)
        status = check_tensor(plan, hparams, &plan->tensors[i], found, err);
    for (int layer = -1; status == GK_OK && layer < (int)hparams->layers; layer++)
        status = check_layer(plan, hparams->arch, layer, found[layer + 1], err);
    free(found);
    return status;
}
