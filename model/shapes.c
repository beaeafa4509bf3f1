/* The tensors that a model's settings call for, and checking a file's against them. */
#include "model/arch.h"

typedef enum presence { NEVER, OPTIONAL, REQUIRED } presence;

/* Dimensions past the rank are 0. */
typedef struct {
    presence presence;
    int64_t dim[3];
    int64_t other_rows; /* Another form's dim[1], or 0. */
} shape;

#define ROLE(name) s[GK_ROLE_##name]
#define NEED(name, ...) (ROLE(name) = (shape){REQUIRED, {__VA_ARGS__}})
#define ALLOW(name, ...) (ROLE(name) = (shape){OPTIONAL, {__VA_ARGS__}})

static void describe_outside(const gk_hparams *h, shape *s) {
    const gk_arch *arch = h->arch;
    int64_t width = h->width, all_layers = (int64_t)h->per_layer_width * h->layers;
    NEED(TOKEN_EMBD, width, h->vocab);
    if (arch->positions == GK_POSITIONS_LEARNED)
        NEED(POSITION_EMBD, width, h->context);
    if (arch->embedding.normed || arch->final_norm_misnamed)
        NEED(TOKEN_EMBD_NORM, width);
    if (arch->embedding.token_types)
        ALLOW(TOKEN_TYPES, width, h->token_types);
    if (!arch->encoder && !arch->final_norm_misnamed)
        NEED(OUTPUT_NORM, width);
    if (!arch->encoder)
        ROLE(OUTPUT) = (shape){arch->untied ? REQUIRED : OPTIONAL, {width, h->vocab}};
    if (arch->rope_freqs && h->rope_dims)
        ROLE(ROPE_FREQS) = (shape){arch->needs_rope_freqs ? REQUIRED : OPTIONAL, {h->rope_dims / 2}};
    if (h->rope_dims && h->scaling.original_context && !h->scaling.yarn)
        ROLE(ROPE_FACTORS_LONG) = ALLOW(ROPE_FACTORS_SHORT, h->rope_dims / 2);
    if (all_layers) {
        NEED(PER_LAYER_TOKEN_EMBD, all_layers, h->vocab);
        NEED(PER_LAYER_MODEL_PROJ, width, all_layers);
        NEED(PER_LAYER_PROJ_NORM, h->per_layer_width);
    }
}

static void describe_norms(const gk_hparams *h, shape *s) {
    const gk_arch *arch = h->arch;
    int64_t width = h->width;
    if (arch->norms == GK_NORMS_AFTER)
        ROLE(ATTN_OUTPUT_NORM) = NEED(LAYER_OUTPUT_NORM, width);
    else if (arch->norms != GK_NORMS_RESULTS)
        NEED(ATTN_NORM, width);
    if (arch->norms == GK_NORMS_SANDWICH || arch->norms == GK_NORMS_RESULTS)
        ROLE(POST_ATTENTION_NORM) = NEED(POST_FFW_NORM, width);
    if ((arch->norms == GK_NORMS_BEFORE || arch->norms == GK_NORMS_SANDWICH) && !arch->one_branch)
        s[arch->late_name ? GK_ROLE_POST_ATTENTION_NORM : GK_ROLE_FFN_NORM] = (shape){REQUIRED, {width}};
    if (arch->norms == GK_NORMS_SHARED)
        ALLOW(ATTN_NORM_2, width);
    if (arch->layer_scales)
        ALLOW(LAYER_OUTPUT_SCALE, 1);
    if (h->per_layer_width) {
        NEED(INP_GATE, width, h->per_layer_width);
        NEED(PROJ, h->per_layer_width, width);
        NEED(POST_NORM, width);
    }
}

static void describe_attention(const gk_hparams *h, const gk_layer *l, bool has_cache, shape *s) {
    const gk_arch *arch = h->arch;
    int64_t width = h->width, size = l->head_size, results = l->heads * size, kv = l->kv_heads * size;
    int64_t queries = arch->output_gate == GK_GATE_IN_QUERY ? 2 * results : results;
    presence for_keys = has_cache ? REQUIRED : OPTIONAL;
    NEED(ATTN_Q, width, queries);
    ROLE(ATTN_K) = (shape){for_keys, {width, kv}};
    ROLE(ATTN_V) = (shape){arch->value_norm ? OPTIONAL : for_keys, {width, kv}};
    if (has_cache)
        ALLOW(ATTN_QKV, width, queries + 2 * kv);
    NEED(ATTN_OUTPUT, results, width);
    if (arch->qk_norm) {
        bool full = arch->qk_norm == GK_QK_NORM_FULL_WIDTH, optional = arch->qk_norm == GK_QK_NORM_BY_HEAD_IF_STORED;
        ROLE(ATTN_Q_NORM) = (shape){optional ? OPTIONAL : REQUIRED, {full ? results : size}};
        ROLE(ATTN_K_NORM) = (shape){optional ? OPTIONAL : for_keys, {full ? kv : size}};
    }
    if (arch->output_gate == GK_GATE_SIGMOID || arch->output_gate == GK_GATE_SOFTPLUS)
        ROLE(ATTN_GATE) = (shape){REQUIRED, {width, results}, .other_rows = l->heads};
    if (arch->sinks)
        NEED(ATTN_SINKS, l->heads);
}

static void describe_latent_attention(const gk_hparams *h, const gk_layer *l, shape *s) {
    int64_t width = h->width, heads = l->heads, rank = h->latent.rank, query_rank = h->latent.query_rank;
    if (query_rank) {
        NEED(ATTN_Q_A, width, query_rank);
        NEED(ATTN_Q_A_NORM, query_rank);
        NEED(ATTN_Q_B, query_rank, heads * h->latent.key_size);
    } else {
        NEED(ATTN_Q, width, heads * h->latent.key_size);
    }
    NEED(ATTN_KV_A_MQA, width, rank + l->rope_dims);
    NEED(ATTN_KV_A_NORM, rank);
    NEED(ATTN_K_B, h->latent.key_size - l->rope_dims, rank, heads);
    NEED(ATTN_V_B, rank, h->latent.value_size, heads);
    NEED(ATTN_OUTPUT, heads * h->latent.value_size, width);
}

static void describe_recurrence(const gk_hparams *h, gk_mixer mixer, shape *s) {
    int64_t width = h->width, heads = h->ssm.heads, inner = h->ssm.inner;
    int64_t channels = inner + 2 * (int64_t)h->ssm.groups * h->ssm.state;
    if (mixer == GK_MIXER_SHORT_CONV) {
        NEED(SHORTCONV_IN_PROJ, width, 3 * width);
        NEED(SHORTCONV_CONV, h->ssm.taps, width);
        NEED(SHORTCONV_OUT_PROJ, width, width);
        return;
    }
    NEED(SSM_CONV1D, h->ssm.taps, channels);
    NEED(SSM_DT_BIAS, heads);
    NEED(SSM_OUT, inner, width);
    if (mixer == GK_MIXER_MAMBA2) {
        NEED(SSM_IN, width, inner + channels + heads);
        ROLE(SSM_A) = NEED(SSM_D, 1, heads);
        NEED(SSM_NORM, inner / h->ssm.groups, h->ssm.groups);
        return;
    }
    NEED(ATTN_QKV, width, channels);
    NEED(ATTN_GATE, width, inner);
    ALLOW(ATTN_QKV_GATE, width, channels + inner);
    NEED(SSM_A, heads);
    NEED(SSM_NORM, h->ssm.state);
    if (h->arch->grouped_value_heads) {
        NEED(SSM_BA, width, 2 * heads);
    } else {
        ROLE(SSM_BETA) = NEED(SSM_ALPHA, width, heads);
        ALLOW(SSM_BETA_ALPHA, width, 2 * heads);
    }
}

static void describe_experts(const gk_hparams *h, shape *s) {
    const gk_arch *arch = h->arch;
    int64_t width = h->width, count = h->experts.count, hidden = h->experts.width, shared = h->experts.shared_width;
    NEED(FFN_GATE_INP, width, count);
    NEED(FFN_UP_EXPS, width, hidden, count);
    NEED(FFN_DOWN_EXPS, hidden, width, count);
    if (shared) {
        NEED(FFN_UP_SHEXP, width, shared);
        NEED(FFN_DOWN_SHEXP, shared, width);
    }
    if (gk_arch_is_gated(arch)) {
        ROLE(FFN_GATE_EXPS) = ROLE(FFN_UP_EXPS);
        ROLE(FFN_GATE_SHEXP) = ROLE(FFN_UP_SHEXP);
        ALLOW(FFN_GATE_UP_EXPS, width, 2 * hidden, count);
    }
    if (arch->experts.biased) /* A family that began with softmax has models without it. */
        ROLE(EXP_PROBS_B_BIAS) = (shape){arch->experts.gating == GK_GATING_SIGMOID ? REQUIRED : OPTIONAL, {count}};
    if (shared && arch->experts.shared_gate)
        NEED(FFN_GATE_INP_SHEXP, width, 1);
    if (arch->experts.beside_dense)
        ROLE(FFN_GATE_INP_SCALE) = ROLE(PRE_FFW_NORM_2) = ROLE(POST_FFW_NORM_1) = NEED(POST_FFW_NORM_2, width);
}

/* A tensor that holds the rows of others, and stands in for them. */
static const struct {
    gk_role whole, first, last;
} fusions[] = {
    {GK_ROLE_ATTN_QKV, GK_ROLE_ATTN_Q, GK_ROLE_ATTN_V},
    {GK_ROLE_FFN_GATE_UP_EXPS, GK_ROLE_FFN_GATE_EXPS, GK_ROLE_FFN_UP_EXPS},
    {GK_ROLE_ATTN_QKV_GATE, GK_ROLE_ATTN_QKV, GK_ROLE_ATTN_QKV},
    {GK_ROLE_ATTN_QKV_GATE, GK_ROLE_ATTN_GATE, GK_ROLE_ATTN_GATE},
    {GK_ROLE_SSM_BETA_ALPHA, GK_ROLE_SSM_BETA, GK_ROLE_SSM_ALPHA},
};

/* Fills a shape for every role. `stored` chooses between fused and separate forms; without it, converters' habit does.
 */
static void describe(const gk_hparams *h, int layer, const gk_role_tensors *stored, shape s[GK_ROLE_COUNT]) {
    memset(s, 0, GK_ROLE_COUNT * sizeof *s);
    if (layer < 0) {
        describe_outside(h, s);
        return;
    }
    gk_layer l = gk_layer_at(h, layer);
    describe_norms(h, s);
    if (l.mixer == GK_MIXER_ATTENTION)
        describe_attention(h, &l, l.cache_layer == layer, s);
    else if (l.mixer == GK_MIXER_LATENT)
        describe_latent_attention(h, &l, s);
    else if (l.mixer != GK_MIXER_NONE)
        describe_recurrence(h, l.mixer, s);
    if (l.experts)
        describe_experts(h, s);
    if (l.ffn) {
        const gk_tensor *up = stored ? stored[GK_ROLE_FFN_UP].weight : NULL;
        bool gated = gk_arch_is_gated(h->arch),
             fused = gated &&
                     (up ? up->dim[1] == 2 * (int64_t)l.ffn && !stored[GK_ROLE_FFN_GATE].weight : h->arch->fused_up);
        NEED(FFN_UP, h->width, (1 + fused) * (int64_t)l.ffn);
        NEED(FFN_DOWN, l.ffn, h->width);
        if (gated && !fused)
            ROLE(FFN_GATE) = ROLE(FFN_UP);
    }
    for (size_t i = 0; i < GK_COUNT(fusions); i++) {
        gk_role whole = fusions[i].whole;
        bool habit = whole == GK_ROLE_ATTN_QKV && h->arch->fused_qkv && !(stored && stored[GK_ROLE_ATTN_Q].weight);
        if (s[whole].presence == NEVER || !(habit || (stored && stored[whole].weight)))
            continue;
        s[whole].presence = REQUIRED;
        for (gk_role part = fusions[i].first; part <= fusions[i].last; part++)
            s[part].presence = NEVER;
    }
}

/* Whether a tensor with rows is a matrix to multiply by, and not a table, a kernel or values by head. */
static bool multiplies(gk_slot slot) {
    if (slot.layer < 0)
        return slot.role == GK_ROLE_OUTPUT;
    return (slot.role < GK_ROLE_SSM_CONV1D || slot.role > GK_ROLE_SSM_NORM) && slot.role != GK_ROLE_SHORTCONV_CONV;
}

static presence presence_of(const gk_arch *arch, const shape *s, gk_slot slot, bool has_weight) {
    gk_roles bit = GK_ROLE_BIT(slot.role);
    if (s->presence == NEVER || !(slot.bias || slot.scale))
        return s->presence;
    if (!has_weight)
        return NEVER;
    if (slot.scale)
        return s->dim[1] && multiplies(slot) ? OPTIONAL : NEVER;
    bool of_mamba = slot.role == GK_ROLE_SSM_CONV1D && arch->mixer == GK_MIXER_MAMBA2;
    return arch->biases & bit ? REQUIRED : arch->optional_biases & bit || of_mamba ? OPTIONAL : NEVER;
}

/* A bias has a value for each row, and a scale one for each matrix of a stack. */
static int fill_dimensions(const shape *s, gk_slot slot, int64_t dim[3]) {
    int skipped = slot.scale ? 2 : slot.bias && s->dim[1] ? 1 : 0, rank = 1;
    for (int axis = 0; axis < 3; axis++) {
        int64_t size = axis + skipped < 3 ? s->dim[axis + skipped] : 0;
        dim[axis] = GK_MAX(size, 1);
        rank = size ? axis + 1 : rank;
    }
    return rank;
}

int gk_slot_shape(const gk_hparams *h, gk_slot slot, int64_t dim[3]) {
    shape shapes[GK_ROLE_COUNT];
    describe(h, slot.role < GK_ROLE_ATTN_NORM ? -1 : slot.layer, NULL, shapes);
    int rank = fill_dimensions(&shapes[slot.role], slot, dim);
    return shapes[slot.role].dim[0] ? rank : 0;
}

bool gk_slot_is_required(const gk_hparams *h, gk_slot slot) {
    shape shapes[GK_ROLE_COUNT];
    describe(h, slot.role < GK_ROLE_ATTN_NORM ? -1 : slot.layer, NULL, shapes);
    return presence_of(h->arch, &shapes[slot.role], slot, shapes[slot.role].presence == REQUIRED) == REQUIRED;
}

/* ---- Checking */

static gk_status fail_extra(const gk_plan *plan, const gk_hparams *h, const gk_tensor *tensor, gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: tensor %.*s has no place in a %s model of %u layers; this variant is not supported", plan->path,
                   GK_STR_ARG(tensor->name), h->arch->name, h->layers);
}

static const gk_tensor **place_of(gk_role_tensors *stored, gk_slot slot) {
    return slot.bias ? &stored[slot.role].bias : slot.scale ? &stored[slot.role].scale : &stored[slot.role].weight;
}

static gk_status check_shape(const gk_plan *plan, const gk_tensor *tensor, const shape *s, gk_slot slot,
                             gk_error *err) {
    gk_tensor expected = {.dim = {1, 1, 1, 1}};
    expected.rank = fill_dimensions(s, slot, expected.dim);
    if (s->other_rows && tensor->dim[1] == s->other_rows && !slot.scale)
        expected.dim[1] = s->other_rows;
    if (gk_tensor_same_shape(tensor, &expected))
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT,
                   "%s: tensor %.*s is %s, but the model's settings and vocabulary call for %s; check them, or get the "
                   "model again",
                   plan->path, GK_STR_ARG(tensor->name), gk_tensor_shape(tensor).text, gk_tensor_shape(&expected).text);
}

/* What is stored is checked before what is missing, since a tensor under the wrong name explains both. */
static gk_status check_layer(gk_arena *arena, const gk_plan *plan, const gk_hparams *h, int layer,
                             gk_role_tensors *stored, bool for_missing, gk_error *err) {
    shape shapes[GK_ROLE_COUNT];
    describe(h, layer, stored, shapes);
    for (int i = 0; i < 3 * GK_ROLE_COUNT; i++) {
        gk_slot slot = {.role = (gk_role)(i / 3), .layer = layer, .bias = i % 3 == 1, .scale = i % 3 == 2};
        const gk_tensor *tensor = *place_of(stored, slot);
        presence wanted = presence_of(h->arch, &shapes[slot.role], slot,
                                      stored[slot.role].weight || (tensor && shapes[slot.role].presence == REQUIRED));
        if (for_missing && !tensor && wanted == REQUIRED)
            return gk_fail(err, GK_ERR_FORMAT, "%s: tensor %s is missing; check that the model is complete", plan->path,
                           gk_slot_name(arena, slot).ptr);
        if (!for_missing && tensor)
            GK_TRY(wanted == NEVER ? fail_extra(plan, h, tensor, err)
                                   : check_shape(plan, tensor, &shapes[slot.role], slot, err));
    }
    return GK_OK;
}

gk_status gk_arch_sort_tensors(gk_arena *arena, const gk_plan *plan, const gk_hparams *h, gk_layer_tensors **out,
                               gk_error *err) {
    gk_layer_tensors *stored = *out = gk_arena_alloc(arena, (size_t)h->layers + 1, sizeof *stored);
    GK_TRY(gk_arena_check(arena, err));
    for (const gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        gk_slot slot;
        gk_tensor_kind(tensor->name, &slot.layer);
        if (slot.layer >= (int)h->layers && slot.layer < (int)(h->layers + h->draft_layers))
            continue;
        if (gk_str_ends(tensor->name, ".input_scale")) /* For back ends that round inputs to FP4 or FP8; ours do not. */
            continue;
        if (slot.layer >= (int)h->layers || !gk_slot_parse(tensor->name, &slot))
            return fail_extra(plan, h, tensor, err);
        *place_of(stored[slot.layer + 1], slot) = tensor;
    }
    for (int pass = 0; pass < 2; pass++)
        for (int layer = -1; layer < (int)h->layers; layer++)
            GK_TRY(check_layer(arena, plan, h, layer, stored[layer + 1], pass == 1, err));
    if (!stored[0][GK_ROLE_ROPE_FACTORS_LONG].weight != !stored[0][GK_ROLE_ROPE_FACTORS_SHORT].weight)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it has only one of rope_factors_long and _short; check that the model is complete",
                       plan->path);
    return GK_OK;
}

gk_status gk_arch_check_tensors(const gk_plan *plan, const gk_hparams *hparams, gk_error *err) {
    gk_arena arena = {0};
    gk_layer_tensors *stored;
    gk_status status = gk_arch_sort_tensors(&arena, plan, hparams, &stored, err);
    gk_arena_free(&arena);
    return status;
}
