/* Lowering. The architecture's row in model/arch.c and the set of tensors present decide the steps; no model is
 * known by name here. */
#include "runtime/lower.h"

#include <math.h>

enum { STEPS_PER_LAYER = 5, NO_LAYER = -1 };

typedef struct role_tensors {
    const gk_tensor *weight, *bias;
} role_tensors;

typedef struct lowering {
    gk_arena *arena;
    const gk_hparams *hparams;
    role_tensors (*tensors)[GK_ROLE_COUNT]; /* By layer + 1, then role. */
    gk_attend_step attention;               /* What the attention of all layers shares. */
    gk_step *steps;
    int step_count;
} lowering;

static role_tensors find(const lowering *l, int layer, gk_role role) {
    return l->tensors[layer + 1][role];
}

static bool has(const lowering *l, int layer, gk_role role) {
    return find(l, layer, role).weight != NULL;
}

/* NULL for an absent tensor, and if memory runs out. */
static const float *floats(const lowering *l, const gk_tensor *vector) {
    if (!vector)
        return NULL;
    if (gk_type_is(vector->type, GK_TYPE_F32))
        return gk_tensor_data(vector);
    float *values = GK_NEW(l->arena, float, (size_t)vector->dim[0]);
    if (values)
        vector->type->decode(gk_tensor_data(vector), values, vector->dim[0]);
    return values;
}

static gk_matrix matrix(const lowering *l, int layer, gk_role role) {
    role_tensors found = find(l, layer, role);
    const gk_tensor *weight = found.weight;
    if (!weight)
        return (gk_matrix){0};
    return (gk_matrix){.name = weight->name,
                       .type = weight->type,
                       .rows = weight->dim[1],
                       .cols = weight->dim[0],
                       .data = gk_tensor_data(weight),
                       .bias = floats(l, found.bias)};
}

static gk_norm norm(const lowering *l, int layer, gk_role role) {
    role_tensors found = find(l, layer, role);
    if (!found.weight)
        return (gk_norm){.kind = GK_NORM_NONE};
    return (gk_norm){.kind = l->hparams->arch->rms_norm ? GK_NORM_RMS : GK_NORM_LAYER,
                     .eps = l->hparams->eps,
                     .gain = floats(l, found.weight),
                     .bias = floats(l, found.bias)};
}

/* Every kind of RoPE scaling that we run comes down to another table of frequencies. */
static const float *rope_frequencies(const lowering *l) {
    const gk_hparams *h = l->hparams;
    const float *divisors = floats(l, find(l, NO_LAYER, GK_ROLE_ROPE_FREQS).weight);
    float *frequencies = GK_NEW(l->arena, float, h->rope_dims / 2);
    for (uint32_t i = 0; frequencies && i < h->rope_dims / 2; i++) {
        double divisor = (h->rope_factor > 0 ? h->rope_factor : 1.0) * (divisors ? divisors[i] : 1.0);
        frequencies[i] = (float)(pow(h->rope_base, -2.0 * i / h->rope_dims) / divisor);
    }
    return frequencies;
}

/* A geometric series over the largest power of two of heads; further heads take the geometric means between. */
static const float *alibi_slopes(const lowering *l) {
    uint32_t heads = l->hparams->heads, series = 1;
    while (series <= heads / 2)
        series *= 2;
    float *slopes = GK_NEW(l->arena, float, heads);
    for (uint32_t head = 0; slopes && head < heads; head++) {
        double term = head < series ? head + 1 : head - series + 0.5;
        slopes[head] = (float)exp2(-l->hparams->alibi_max * term / series);
    }
    return slopes;
}

static gk_attend_step shared_attention(const lowering *l) {
    const gk_hparams *h = l->hparams;
    gk_attend_step step = {.heads = (int)h->heads,
                           .kv_heads = (int)h->kv_heads,
                           .head_size = (int)h->head_size,
                           .scale = 1 / sqrtf((float)h->head_size)};
    if (h->rope_dims > 0) {
        step.rope = h->arch->positions == GK_POSITIONS_ROPE_ADJACENT ? GK_ROPE_ADJACENT : GK_ROPE_HALVES;
        step.rope_pairs = (int)h->rope_dims / 2;
        step.rope_freq = rope_frequencies(l);
    }
    if (h->arch->positions == GK_POSITIONS_ALIBI && h->alibi_max > 0)
        step.alibi = alibi_slopes(l);
    return step;
}

/* Takes those of the roles from `first` to `last` that the layer has. */
static void add_linear(lowering *l, int layer, gk_role first, gk_role last, gk_linear_step linear) {
    for (gk_role role = first; role <= last; role++)
        if (has(l, layer, role))
            linear.matrix[linear.matrix_count++] = matrix(l, layer, role);
    l->steps[l->step_count++] = (gk_step){GK_STEP_LINEAR, layer, .linear = linear};
}

static void add_attention(lowering *l, int layer) {
    bool fused = has(l, layer, GK_ROLE_ATTN_QKV);
    add_linear(l, layer, fused ? GK_ROLE_ATTN_QKV : GK_ROLE_ATTN_Q, fused ? GK_ROLE_ATTN_QKV : GK_ROLE_ATTN_V,
               (gk_linear_step){.input = GK_BUF_RESIDUAL,
                                .output = GK_BUF_QKV,
                                .norm = norm(l, layer, GK_ROLE_ATTN_NORM),
                                .finish = GK_FINISH_STORE,
                                .clamp = l->hparams->clamp});
    gk_attend_step attend = l->attention;
    attend.q_norm = norm(l, layer, GK_ROLE_ATTN_Q_NORM);
    attend.k_norm = norm(l, layer, GK_ROLE_ATTN_K_NORM);
    l->steps[l->step_count++] = (gk_step){GK_STEP_ATTEND, layer, .attend = attend};
}

static void add_expansion(lowering *l, int layer) {
    gk_role norm_role = has(l, layer, GK_ROLE_FFN_NORM) ? GK_ROLE_FFN_NORM : GK_ROLE_ATTN_NORM;
    add_linear(l, layer, GK_ROLE_FFN_GATE, GK_ROLE_FFN_UP,
               (gk_linear_step){.input = GK_BUF_RESIDUAL,
                                .output = GK_BUF_HIDDEN,
                                .norm = norm(l, layer, norm_role),
                                .finish = has(l, layer, GK_ROLE_FFN_GATE) ? GK_FINISH_GATE : GK_FINISH_GELU});
}

static void add_to_residual(lowering *l, int layer, gk_role role, gk_buffer input) {
    add_linear(l, layer, role, role,
               (gk_linear_step){.input = input, .output = GK_BUF_RESIDUAL, .finish = GK_FINISH_ADD});
}

/* A parallel residual only means that the feed-forward branch reads its input before attention has added to it. */
static void add_layer(lowering *l, int layer) {
    bool parallel = l->hparams->parallel_residual || !has(l, layer, GK_ROLE_FFN_NORM);
    add_attention(l, layer);
    if (parallel)
        add_expansion(l, layer);
    add_to_residual(l, layer, GK_ROLE_ATTN_OUTPUT, GK_BUF_ATTN);
    if (!parallel)
        add_expansion(l, layer);
    add_to_residual(l, layer, GK_ROLE_FFN_DOWN, GK_BUF_HIDDEN);
}

static void add_steps(lowering *l) {
    int layers = (int)l->hparams->layers;
    gk_embed_step embed = {matrix(l, NO_LAYER, GK_ROLE_TOKEN_EMBD), matrix(l, NO_LAYER, GK_ROLE_POSITION_EMBD)};
    l->steps[l->step_count++] = (gk_step){GK_STEP_EMBED, NO_LAYER, .embed = embed};
    for (int layer = 0; layer < layers; layer++)
        add_layer(l, layer);

    gk_matrix output = has(l, NO_LAYER, GK_ROLE_OUTPUT) ? matrix(l, NO_LAYER, GK_ROLE_OUTPUT) : embed.tokens;
    gk_linear_step logits = {.input = GK_BUF_RESIDUAL,
                             .output = GK_BUF_LOGITS,
                             .norm = norm(l, NO_LAYER, GK_ROLE_OUTPUT_NORM),
                             .matrix_count = 1,
                             .matrix = {output}};
    l->steps[l->step_count++] = (gk_step){GK_STEP_LINEAR, layers, .linear = logits};

    /* Past the last attention no token looks at another, so only those whose logits are wanted need go on. */
    for (int i = l->step_count - 1; l->steps[i].kind == GK_STEP_LINEAR; i--)
        l->steps[i].linear.outputs_only = true;
}

static void sort_tensors(lowering *l, const gk_plan *plan) {
    for (const gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++) {
        gk_slot slot;
        if (gk_slot_parse(tensor->name, &slot)) {
            role_tensors *entry = &l->tensors[slot.layer + 1][slot.role];
            *(slot.bias ? &entry->bias : &entry->weight) = tensor;
        }
    }
}

gk_status gk_lower(gk_plan *plan, const gk_hparams *hparams, gk_program *out, gk_error *err) {
    lowering l = {.arena = &plan->arena, .hparams = hparams};
    l.tensors = gk_arena_alloc(l.arena, hparams->layers + 1, sizeof *l.tensors);
    l.steps = GK_NEW(l.arena, gk_step, STEPS_PER_LAYER * hparams->layers + 2);
    GK_TRY(gk_arena_check(l.arena, err));
    sort_tensors(&l, plan);
    l.attention = shared_attention(&l);
    add_steps(&l);
    *out = gk_program_of(l.steps, l.step_count);
    return gk_arena_check(l.arena, err);
}

int64_t gk_linear_width(const gk_linear_step *step) {
    int64_t width = step->matrix[0].rows;
    for (int i = 1; step->finish == GK_FINISH_STORE && i < step->matrix_count; i++)
        width += step->matrix[i].rows;
    return width;
}

int64_t gk_program_widest(const gk_program *program) {
    int64_t widest = 0;
    for (int i = 0; i < GK_BUF_LOGITS; i++)
        widest = GK_MAX(widest, program->width[i]);
    return widest;
}

gk_program gk_program_of(const gk_step *steps, int count) {
    gk_program program = {steps, count};
    for (const gk_step *step = steps; step < steps + count; step++) {
        switch (step->kind) {
        case GK_STEP_EMBED: program.width[GK_BUF_RESIDUAL] = step->embed.tokens.cols; break;
        case GK_STEP_LINEAR:
            program.width[step->linear.input] = step->linear.matrix[0].cols;
            program.width[step->linear.output] = gk_linear_width(&step->linear);
            break;
        case GK_STEP_ATTEND:
            program.width[GK_BUF_QKV] =
                (step->attend.heads + 2 * (int64_t)step->attend.kv_heads) * step->attend.head_size;
            program.width[GK_BUF_ATTN] = (int64_t)step->attend.heads * step->attend.head_size;
            break;
        }
    }
    return program;
}
