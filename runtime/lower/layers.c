/* A model from end to end: the embedding, each layer's branches and norms, and the logits. */
#include "runtime/lower/lowering.h"

#include <float.h>
#include <math.h>

enum { MOST_STEPS_IN_LAYER = 40, MOST_STEPS_FOR_UPDATE = 10 };

static void scale_residual(gk_lowering *l, gk_norm norm, float scale) {
    if (norm.kind != GK_NORM_NONE || scale != 0)
        gk_lower_map(l, (gk_map_step){.count = 1,
                                      .width = l->h->width,
                                      .input = {GK_BUF_RESIDUAL},
                                      .output = {GK_BUF_RESIDUAL},
                                      .norm = norm,
                                      .scale = scale});
}

static void norm_into(gk_lowering *l, gk_buffer from, gk_role role, gk_destination to) {
    gk_norm norm = gk_lower_norm(l, role);
    norm.eps = l->h->arch->result_eps != 0 ? l->h->arch->result_eps : norm.eps;
    gk_lower_map(l, (gk_map_step){.count = 1,
                                  .width = l->h->width,
                                  .input = {from},
                                  .output = {to.buffer},
                                  .norm = norm,
                                  .scale = to.scale,
                                  .add = to.add});
}

/* ---- Feed-forward branches */

static gk_linear_step expansion(const gk_lowering *l, gk_norm norm, gk_buffer output) {
    static const gk_activation activations[] = {[GK_FFN_SWIGLU] = GK_SILU,
                                                [GK_FFN_GEGLU] = GK_GELU,
                                                [GK_FFN_CLAMPED_SWIGLU] = GK_CLAMPED_SILU,
                                                [GK_FFN_GELU] = GK_GELU,
                                                [GK_FFN_RELU_SQUARED] = GK_RELU_SQUARED};
    return (gk_linear_step){.input = GK_BUF_RESIDUAL,
                            .output = output,
                            .norm = norm,
                            .finish = gk_arch_is_gated(l->h->arch) ? GK_FINISH_GATE : GK_FINISH_ACTIVATE,
                            .activation = activations[l->h->arch->feed_forward]};
}

static void expand(gk_lowering *l, gk_norm norm) {
    gk_lower_linear(l, expansion(l, norm, GK_BUF_HIDDEN), GK_ROLES(GK_ROLE_FFN_GATE, GK_ROLE_FFN_UP));
}

static void route(gk_lowering *l, gk_norm norm, float scale) {
    const gk_hparams *h = l->h;
    gk_lower_linear(l,
                    (gk_linear_step){.input = GK_BUF_RESIDUAL, .output = GK_BUF_SCORES, .norm = norm, .scale = scale},
                    GK_ROLES(GK_ROLE_FFN_GATE_INP));
    gk_route_step step = {.experts = (int)h->experts.count,
                          .used = (int)h->experts.used,
                          .groups = (int)h->experts.groups,
                          .groups_used = (int)h->experts.groups_used,
                          .sigmoid = h->experts.gating == GK_GATING_SIGMOID,
                          .bias = gk_lower_vector(l, GK_ROLE_EXP_PROBS_B_BIAS),
                          .normed = h->experts.normed,
                          .scale = h->experts.scale};
    gk_lower_add(l, (gk_step){.kind = GK_STEP_ROUTE, .route = step});
}

/* All that reads the residual comes before anything is added to it. The routed steps stay together, since they may
 * run on another device. */
static void add_experts(gk_lowering *l, gk_norm norm, gk_destination to) {
    const gk_hparams *h = l->h;
    int count = (int)h->experts.count, used = (int)h->experts.used;
    gk_linear_step up = expansion(l, norm, GK_BUF_EXPERTS);
    up.stack = (gk_stack){.matrices = count, .uses = used, .routed = true, .output_stride = h->experts.width};
    gk_lower_linear(l, expansion(l, norm, GK_BUF_HIDDEN), GK_ROLES(GK_ROLE_FFN_GATE_SHEXP, GK_ROLE_FFN_UP_SHEXP));
    gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_SCORES, GK_ROLES(GK_ROLE_FFN_GATE_INP_SHEXP));
    gk_lower_linear(l, up, GK_ROLES(GK_ROLE_FFN_GATE_UP_EXPS, GK_ROLE_FFN_GATE_EXPS, GK_ROLE_FFN_UP_EXPS));

    gk_linear_step down = {.input = GK_BUF_EXPERTS,
                           .output = GK_BUF_PARTS,
                           .stack = (gk_stack){.matrices = count,
                                               .uses = used,
                                               .routed = true,
                                               .input_stride = h->experts.width,
                                               .output_stride = h->width}};
    gk_lower_linear(l, down, GK_ROLES(GK_ROLE_FFN_DOWN_EXPS));
    gk_lower_add(
        l, (gk_step){.kind = GK_STEP_MIX,
                     .mix = (gk_mix_step){
                         .used = used, .width = h->width, .output = to.buffer, .scale = to.scale, .add = to.add}});
    if (gk_lower_tensor(l, GK_ROLE_FFN_GATE_INP_SHEXP)) {
        gk_lower_result(l, GK_ROLE_FFN_DOWN_SHEXP, GK_BUF_HIDDEN, (gk_destination){GK_BUF_PARTS});
        gk_lower_map(l, (gk_map_step){.count = 1,
                                      .width = h->width,
                                      .input = {GK_BUF_PARTS},
                                      .output = {to.buffer},
                                      .gate = {GK_BUF_SCORES},
                                      .scale = to.scale,
                                      .gate_width = 1,
                                      .activation = GK_SIGMOID,
                                      .add = true});
    } else {
        gk_lower_result(l, GK_ROLE_FFN_DOWN_SHEXP, GK_BUF_HIDDEN, (gk_destination){to.buffer, true, to.scale});
    }
}

static void add_experts_beside_dense(gk_lowering *l, gk_norm norm, gk_destination to) {
    const gk_destination side = {GK_BUF_SIDE};
    expand(l, norm);
    gk_lower_result(l, GK_ROLE_FFN_DOWN, GK_BUF_HIDDEN, side);
    norm_into(l, side.buffer, GK_ROLE_POST_FFW_NORM_1, to);
    route(l, gk_lower_norm(l, GK_ROLE_FFN_GATE_INP_SCALE), 1 / sqrtf((float)l->h->width));
    add_experts(l, gk_lower_norm(l, GK_ROLE_PRE_FFW_NORM_2), side);
    norm_into(l, side.buffer, GK_ROLE_POST_FFW_NORM_2, (gk_destination){to.buffer, true, to.scale});
}

static void add_feed_forward(gk_lowering *l, gk_norm norm, gk_destination to) {
    if (l->layer.experts && l->layer.ffn) {
        add_experts_beside_dense(l, norm, to);
    } else if (l->layer.experts) {
        route(l, norm, 0);
        add_experts(l, norm, to);
    } else {
        if (!l->h->parallel_residual)
            expand(l, norm);
        gk_lower_result(l, GK_ROLE_FFN_DOWN, GK_BUF_HIDDEN, to);
    }
}

/* ---- Layers */

static void add_layer_input(gk_lowering *l) {
    int64_t width = l->h->per_layer_width;
    gk_linear_step gate = {
        .input = GK_BUF_RESIDUAL, .output = GK_BUF_HIDDEN, .finish = GK_FINISH_ACTIVATE, .activation = GK_GELU};
    gk_lower_linear(l, gate, GK_ROLES(GK_ROLE_INP_GATE));
    gk_lower_map(l, (gk_map_step){.count = 1,
                                  .width = width,
                                  .input = {GK_BUF_HIDDEN},
                                  .output = {GK_BUF_HIDDEN},
                                  .gate = {GK_BUF_LAYER_INPUTS, l->index * width},
                                  .gate_width = width});
    gk_lower_result(l, GK_ROLE_PROJ, GK_BUF_HIDDEN, (gk_destination){GK_BUF_BRANCH});
    norm_into(l, GK_BUF_BRANCH, GK_ROLE_POST_NORM, (gk_destination){GK_BUF_RESIDUAL, true});
}

/* A parallel residual only means that the feed-forward branch reads its input before the mixer has added to it. */
static void add_layer(gk_lowering *l) {
    const gk_arch *arch = l->h->arch;
    bool norms_results = arch->norms == GK_NORMS_SANDWICH || arch->norms == GK_NORMS_RESULTS;
    gk_destination sum = {GK_BUF_RESIDUAL, true, l->h->residual_scale};
    gk_destination to = norms_results ? (gk_destination){GK_BUF_BRANCH} : sum;
    gk_norm ffn_norm = gk_lower_norm(l, arch->norms == GK_NORMS_SHARED || arch->one_branch ? GK_ROLE_ATTN_NORM
                                        : arch->late_name                                  ? GK_ROLE_POST_ATTENTION_NORM
                                                                                           : GK_ROLE_FFN_NORM);
    if (l->layer.mixer != GK_MIXER_NONE) {
        gk_buffer from;
        gk_role norm = gk_lower_tensor(l, GK_ROLE_ATTN_NORM_2) ? GK_ROLE_ATTN_NORM_2 : GK_ROLE_ATTN_NORM;
        gk_role output = gk_lower_mixer(l, gk_lower_norm(l, norm), &from);
        if (l->h->parallel_residual)
            expand(l, ffn_norm);
        gk_lower_result(l, output, from, to);
        if (norms_results)
            norm_into(l, to.buffer, GK_ROLE_POST_ATTENTION_NORM, sum);
        scale_residual(l, gk_lower_norm(l, GK_ROLE_ATTN_OUTPUT_NORM), 0);
    }
    if (l->layer.ffn || l->layer.experts) {
        add_feed_forward(l, ffn_norm, to);
        if (norms_results)
            norm_into(l, to.buffer, GK_ROLE_POST_FFW_NORM, sum);
    }
    if (l->h->per_layer_width)
        add_layer_input(l);
    const float *scale = gk_lower_vector(l, GK_ROLE_LAYER_OUTPUT_SCALE); /* In a step, a scale of 0 is none. */
    scale_residual(l, gk_lower_norm(l, GK_ROLE_LAYER_OUTPUT_NORM), !scale ? 0 : *scale != 0 ? *scale : FLT_MIN);
}

/* ---- The ends */

static void embed_for_layers(gk_lowering *l) {
    int64_t width = l->h->per_layer_width;
    gk_span inputs = {GK_BUF_LAYER_INPUTS, 0, width}, projected = {GK_BUF_SIDE, 0, width};
    gk_lower_add(
        l, (gk_step){.kind = GK_STEP_EMBED,
                     .embed = {.tokens = gk_lower_matrix(l, GK_ROLE_PER_LAYER_TOKEN_EMBD), .output = inputs.buffer}});
    gk_lower_map(l, (gk_map_step){.count = (int)l->h->layers,
                                  .width = width,
                                  .input = inputs,
                                  .output = inputs,
                                  .scale = sqrtf((float)width / 2)});
    gk_lower_result(l, GK_ROLE_PER_LAYER_MODEL_PROJ, GK_BUF_RESIDUAL,
                    (gk_destination){projected.buffer, .scale = 1 / sqrtf((float)l->h->width)});
    gk_lower_map(l, (gk_map_step){.count = (int)l->h->layers,
                                  .width = width,
                                  .input = projected,
                                  .output = inputs,
                                  .norm = gk_lower_norm(l, GK_ROLE_PER_LAYER_PROJ_NORM),
                                  .scale = sqrtf(0.5f),
                                  .add = true});
}

static void embed(gk_lowering *l) {
    const gk_arch *arch = l->h->arch;
    gk_embed_step step = {.tokens = gk_lower_matrix(l, GK_ROLE_TOKEN_EMBD),
                          .positions = gk_lower_matrix(l, GK_ROLE_POSITION_EMBD),
                          .bias = gk_lower_vector(l, GK_ROLE_TOKEN_TYPES)};
    gk_lower_add(l, (gk_step){.kind = GK_STEP_EMBED, .embed = step});
    gk_lower_adapted_embedding(l);
    gk_norm norm = arch->embedding.normed ? gk_lower_norm(l, GK_ROLE_TOKEN_EMBD_NORM) : (gk_norm){.kind = GK_NORM_NONE};
    scale_residual(l, arch->embedding.normed_without_gain ? gk_lower_plain_norm(l) : norm, l->h->embedding_scale);
    if (l->h->per_layer_width)
        embed_for_layers(l);
}

static void add_logits(gk_lowering *l) {
    const gk_hparams *h = l->h;
    gk_norm norm = gk_lower_norm(l, h->arch->final_norm_misnamed ? GK_ROLE_TOKEN_EMBD_NORM : GK_ROLE_OUTPUT_NORM);
    gk_linear_step logits = {.input = GK_BUF_RESIDUAL,
                             .output = GK_BUF_LOGITS,
                             .norm = norm,
                             .softcap = h->logit_cap,
                             .scale = h->logit_scale == 1 ? 0 : h->logit_scale};
    /* A tied embedding lends its weights, but not its adapters. */
    if (!gk_lower_tensor(l, GK_ROLE_OUTPUT))
        l->tensors[0][GK_ROLE_OUTPUT] = l->tensors[0][GK_ROLE_TOKEN_EMBD];
    gk_lower_linear(l, logits, GK_ROLES(GK_ROLE_OUTPUT));

    /* Past the last mixer no token looks at another, so only those whose logits are wanted need go on. */
    for (gk_step *step = l->steps + l->step_count - 1; step->kind != GK_STEP_EMBED && step->kind < GK_STEP_ATTEND;
         step--)
        step->outputs_only = true;
}

static gk_status lower(gk_lowering *l, gk_program *out, gk_error *err) {
    const gk_hparams *h = l->h;
    size_t widest = GK_MAX(GK_MAX(h->width, h->ssm.state), GK_MAX_HEAD_SIZE);
    float *ones = GK_NEW(l->arena, float, widest);
    size_t updates = l->updates ? l->updates->count : 0;
    l->steps =
        GK_NEW(l->arena, gk_step, MOST_STEPS_IN_LAYER * ((size_t)h->layers + 1) + MOST_STEPS_FOR_UPDATE * updates);
    GK_TRY(gk_arena_check(l->arena, err));
    for (size_t i = 0; i < widest; i++)
        ones[i] = 1;
    l->ones = ones;
    l->index = -1;
    embed(l);
    for (l->index = 0; l->index < (int)h->layers; l->index++) {
        l->layer = gk_layer_at(h, l->index);
        add_layer(l);
    }
    if (!h->arch->encoder)
        add_logits(l);
    *out = gk_program_of(l->steps, l->step_count);
    return gk_arena_check(l->arena, err);
}

gk_status gk_lower(gk_plan *plan, const gk_hparams *hparams, const gk_updates *updates, gk_program *out,
                   gk_error *err) {
    gk_lowering l = {.arena = &plan->arena, .h = hparams, .updates = updates && updates->count ? updates : NULL};
    GK_TRY(gk_arch_sort_tensors(l.arena, plan, hparams, &l.tensors, err));
    return lower(&l, out, err);
}

gk_status gk_lower_states(gk_arena *arena, const gk_hparams *hparams, gk_program *out, gk_error *err) {
    gk_lowering l = {.arena = arena, .h = hparams};
    l.tensors = gk_arena_alloc(arena, (size_t)hparams->layers + 1, sizeof *l.tensors);
    return lower(&l, out, err);
}
