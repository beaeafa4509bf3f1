/* The branches in which tokens see one another: attention, latent attention and the recurrent kinds. */
#include "runtime/lower/lowering.h"

#include <math.h>

static gk_span in_qkv(int64_t first, int64_t stride) {
    return (gk_span){GK_BUF_QKV, first, stride};
}

static void norm_in_place(gk_lowering *l, gk_span span, int64_t width, gk_norm norm) {
    gk_lower_map(l, (gk_map_step){.count = 1, .width = width, .input = span, .output = span, .norm = norm});
}

static void copy(gk_lowering *l, gk_span from, gk_span to, int count, int64_t width) {
    gk_lower_map(l, (gk_map_step){.count = count, .width = width, .input = from, .output = to});
}

/* ---- Attention */

static gk_attend_step start_attention(gk_lowering *l, uint32_t scaled_size) {
    gk_attend_step *shared = &l->places[l->layer.window > 0];
    if (l->layer.rope_dims && !shared->rope)
        *shared = gk_lower_positions(l);
    gk_attend_step step = l->layer.rope_dims ? *shared : gk_lower_positions(l);
    step.heads = (int)l->layer.heads;
    step.kv_heads = (int)l->layer.kv_heads;
    step.head_size = (int)l->layer.head_size;
    step.scale *= l->h->score_scale != 0 ? l->h->score_scale : 1 / sqrtf((float)scaled_size);
    step.window = (int)l->layer.window;
    step.softcap = l->h->score_cap;
    step.sinks = gk_lower_vector(l, GK_ROLE_ATTN_SINKS);
    step.bidirectional = l->h->arch->encoder;
    return step;
}

static void gate_heads(gk_lowering *l, const gk_attend_step *step, gk_norm norm) {
    gk_span results = {GK_BUF_ATTN, 0, step->head_size};
    gk_map_step map = {.count = step->heads,
                       .width = step->head_size,
                       .input = results,
                       .output = results,
                       .gate = in_qkv(step->head_size, 2 * step->head_size),
                       .gate_width = step->head_size,
                       .activation = GK_SIGMOID};
    const gk_tensor *gate = gk_lower_tensor(l, GK_ROLE_ATTN_GATE);
    if (gate) {
        gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_SIDE, GK_ROLES(GK_ROLE_ATTN_GATE));
        map.gate_width = gate->dim[1] / step->heads;
        map.gate = (gk_span){GK_BUF_SIDE, 0, map.gate_width};
        map.activation = l->h->arch->output_gate == GK_GATE_SOFTPLUS ? GK_SOFTPLUS : GK_SIGMOID;
    }
    gk_lower_map(l, map);
}

/* Where keys are not rotated, their bias adds the same to all of a query's scores, which a softmax ignores. Training
 * leaves it free to grow, and it would then take up most of the precision of a cache. */
static void drop_key_bias(gk_lowering *l, const gk_attend_step *attend, gk_linear_step *linear) {
    int64_t first = gk_key_column(attend, 0) - linear->output_first,
            count = (int64_t)attend->kv_heads * attend->head_size;
    int rotated = attend->rope == GK_ROPE_NONE ? 0 : 2 * attend->rope_pairs;
    for (gk_matrix *matrix = linear->matrix; matrix < linear->matrix + linear->matrix_count; first -= matrix++->rows) {
        if (!matrix->bias || rotated == attend->head_size)
            continue;
        float *bias = gk_arena_copy(l->arena, matrix->bias, (size_t)matrix->rows * sizeof *bias);
        for (int64_t row = GK_MAX(first, 0); bias && row < GK_MIN(first + count, matrix->rows); row++)
            bias[row] = (row - first) % attend->head_size < rotated ? bias[row] : 0;
        matrix->bias = bias;
    }
}

static void add_attention(gk_lowering *l, gk_norm norm) {
    const gk_arch *arch = l->h->arch;
    gk_attend_step step = start_attention(l, l->layer.head_size);
    step.query_gap = arch->output_gate == GK_GATE_IN_QUERY ? step.head_size : 0;
    bool has_cache = l->layer.cache_layer == l->index;
    gk_linear_step project = {.input = GK_BUF_RESIDUAL, .output = GK_BUF_QKV, .norm = norm, .clamp = l->h->clamp};
    int first_step = l->step_count;
    gk_lower_linear(l, project,
                    has_cache ? GK_ROLES(GK_ROLE_ATTN_QKV, GK_ROLE_ATTN_Q, GK_ROLE_ATTN_K, GK_ROLE_ATTN_V)
                              : GK_ROLES(GK_ROLE_ATTN_Q));
    bool plain_keys = project.clamp == 0 && step.softcap == 0 && !step.sinks && !arch->value_norm &&
                      !gk_lower_tensor(l, GK_ROLE_ATTN_K_NORM);
    for (int i = first_step; plain_keys && i < l->step_count; i++)
        drop_key_bias(l, &step, &l->steps[i].linear);

    gk_span keys = in_qkv(gk_key_column(&step, 0), step.head_size),
            values = in_qkv(gk_value_column(&step, 0), step.head_size);
    if (arch->value_norm && has_cache) {
        bool own = gk_lower_tensor(l, GK_ROLE_ATTN_V) || gk_lower_tensor(l, GK_ROLE_ATTN_QKV);
        gk_lower_map(l, (gk_map_step){.count = step.kv_heads,
                                      .width = step.head_size,
                                      .input = own ? values : keys,
                                      .output = values,
                                      .norm = gk_lower_plain_norm(l)});
    }
    if (arch->qk_norm == GK_QK_NORM_FULL_WIDTH) {
        norm_in_place(l, in_qkv(0, 0), keys.first, gk_lower_norm(l, GK_ROLE_ATTN_Q_NORM));
        norm_in_place(l, keys, values.first - keys.first, gk_lower_norm(l, GK_ROLE_ATTN_K_NORM));
    } else {
        step.q_norm = gk_lower_norm(l, GK_ROLE_ATTN_Q_NORM);
        step.k_norm = gk_lower_norm(l, GK_ROLE_ATTN_K_NORM);
    }
    for (int i = 0; !has_cache && i < l->step_count; i++)
        if (l->steps[i].kind == GK_STEP_ATTEND && l->steps[i].layer == l->layer.cache_layer)
            step.cache_from = l->step_count - i;
    gk_lower_add(l, (gk_step){.kind = GK_STEP_ATTEND, .attend = step});
    if (arch->output_gate)
        gate_heads(l, &step, norm);
}

/* Each head's own matrices move to its query and its result, so that all heads share one key and one value. A query
 * and the key start with their rotated part, since that is where ATTEND rotates. */
static void add_latent_attention(gk_lowering *l, gk_norm norm) {
    const gk_hparams *h = l->h;
    gk_attend_step step = start_attention(l, h->latent.key_size);
    int64_t rank = h->latent.rank, rotated = l->layer.rope_dims, size = h->latent.key_size;
    step.kv_heads = 1;
    step.value_size = (int)rank;

    gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_HIDDEN, GK_ROLES(GK_ROLE_ATTN_Q_A));
    gk_lower_project(l, GK_BUF_HIDDEN, gk_lower_norm(l, GK_ROLE_ATTN_Q_A_NORM), GK_BUF_SIDE,
                     GK_ROLES(GK_ROLE_ATTN_Q_B));
    gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_SIDE, GK_ROLES(GK_ROLE_ATTN_Q));
    copy(l, (gk_span){GK_BUF_SIDE, size - rotated, size}, in_qkv(0, step.head_size), step.heads, rotated);
    gk_stack heads = {
        .matrices = step.heads, .uses = step.heads, .input_stride = size, .output_stride = step.head_size};
    gk_lower_linear(
        l, (gk_linear_step){.input = GK_BUF_SIDE, .output = GK_BUF_QKV, .output_first = rotated, .stack = heads},
        GK_ROLES(GK_ROLE_ATTN_K_B));

    gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_SIDE, GK_ROLES(GK_ROLE_ATTN_KV_A_MQA));
    copy(l, (gk_span){GK_BUF_SIDE, rank}, in_qkv(gk_key_column(&step, 0), 0), 1, rotated);
    /* Twice: as the rest of the key, and as the value that follows it. */
    gk_lower_map(l, (gk_map_step){.count = 2,
                                  .width = rank,
                                  .input = {GK_BUF_SIDE},
                                  .output = in_qkv(gk_key_column(&step, 0) + rotated, rank),
                                  .norm = gk_lower_norm(l, GK_ROLE_ATTN_KV_A_NORM)});
    gk_lower_add(l, (gk_step){.kind = GK_STEP_ATTEND, .attend = step});

    heads.input_stride = rank, heads.output_stride = h->latent.value_size;
    gk_lower_linear(l, (gk_linear_step){.input = GK_BUF_ATTN, .output = GK_BUF_SIDE, .stack = heads},
                    GK_ROLES(GK_ROLE_ATTN_V_B));
}

/* ---- Recurrence */

static void add_convolution(gk_lowering *l, gk_role role, int64_t first, int64_t channels, gk_activation activation) {
    int taps = (int)l->h->ssm.taps;
    const float *stored = gk_lower_vector(l, role);
    float *kernel = stored ? GK_NEW(l->arena, float, (size_t)(taps * channels)) : NULL;
    for (int64_t i = 0; kernel && i < taps * channels; i++)
        kernel[i % taps * channels + i / taps] = stored[i];
    gk_convolve_step step = {.first = first,
                             .channels = channels,
                             .taps = taps,
                             .kernel = kernel,
                             .bias = gk_lower_matrix(l, role).bias,
                             .activation = activation};
    gk_lower_add(l, (gk_step){.kind = GK_STEP_CONVOLVE, .convolve = step});
}

static void add_short_convolution(gk_lowering *l, gk_norm norm) {
    int64_t width = l->h->width;
    gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_QKV, GK_ROLES(GK_ROLE_SHORTCONV_IN_PROJ));
    gk_lower_map(l, (gk_map_step){.count = 1,
                                  .width = width,
                                  .input = in_qkv(0, 0),
                                  .output = in_qkv(0, 0),
                                  .gate = in_qkv(2 * width, 0),
                                  .gate_width = width});
    add_convolution(l, GK_ROLE_SHORTCONV_CONV, 0, width, GK_IDENTITY);
    gk_lower_map(l, (gk_map_step){.count = 1,
                                  .width = width,
                                  .input = in_qkv(0, 0),
                                  .output = {GK_BUF_ATTN},
                                  .gate = in_qkv(width, 0),
                                  .gate_width = width});
}

static gk_scan_step start_scan(const gk_lowering *l) {
    const gk_hparams *h = l->h;
    return (gk_scan_step){.heads = (int)h->ssm.heads,
                          .key_heads = (int)h->ssm.groups,
                          .key_size = (int)h->ssm.state,
                          .value_size = (int)(h->ssm.inner / h->ssm.heads),
                          .decay = gk_lower_vector(l, GK_ROLE_SSM_A),
                          .time_bias = gk_lower_vector(l, GK_ROLE_SSM_DT_BIAS)};
}

/* QKV holds queries, keys, values, the gate, betas and times. */
static void add_delta_net(gk_lowering *l, gk_norm norm) {
    gk_scan_step scan = start_scan(l);
    int64_t size = scan.key_size, inner = l->h->ssm.inner, group = scan.heads / scan.key_heads;
    scan.keys = scan.key_heads * size;
    scan.values = 2 * scan.keys;
    scan.betas = scan.values + 2 * inner;
    scan.times = scan.betas + scan.heads;
    scan.grouped = l->h->arch->grouped_value_heads;
    scan.scale = 1 / sqrtf((float)size);
    gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_QKV,
                     GK_ROLES(GK_ROLE_ATTN_QKV_GATE, GK_ROLE_ATTN_QKV, GK_ROLE_ATTN_GATE, GK_ROLE_SSM_BETA_ALPHA,
                              GK_ROLE_SSM_BETA, GK_ROLE_SSM_ALPHA));
    if (scan.grouped) { /* Each key head's betas are followed by its times. */
        gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_SIDE, GK_ROLES(GK_ROLE_SSM_BA));
        copy(l, (gk_span){GK_BUF_SIDE, 0, 2 * group}, in_qkv(scan.betas, group), scan.key_heads, group);
        copy(l, (gk_span){GK_BUF_SIDE, group, 2 * group}, in_qkv(scan.times, group), scan.key_heads, group);
    }
    add_convolution(l, GK_ROLE_SSM_CONV1D, 0, scan.values + inner, GK_SILU);
    /* To a length of 1, which is an RMS of 1 / sqrt(size). */
    gk_norm unit = {.kind = GK_NORM_RMS, .eps = l->h->eps / (float)size, .gain = l->ones};
    gk_lower_map(l, (gk_map_step){.count = 2 * scan.key_heads,
                                  .width = size,
                                  .input = in_qkv(0, size),
                                  .output = in_qkv(0, size),
                                  .norm = unit,
                                  .scale = scan.scale});
    gk_lower_add(l, (gk_step){.kind = GK_STEP_SCAN, .scan = scan});
    gk_span results = {GK_BUF_ATTN, 0, size};
    gk_lower_map(l, (gk_map_step){.count = scan.heads,
                                  .width = size,
                                  .input = results,
                                  .output = results,
                                  .gate = in_qkv(scan.values + inner, size),
                                  .norm = gk_lower_norm(l, GK_ROLE_SSM_NORM),
                                  .gate_width = size,
                                  .activation = GK_SILU});
}

/* QKV holds the gate, values, keys, queries and times. */
static void add_mamba2(gk_lowering *l, gk_norm norm) {
    gk_scan_step scan = start_scan(l);
    int64_t inner = l->h->ssm.inner, keys = (int64_t)scan.key_heads * scan.key_size, group = inner / scan.key_heads;
    scan.values = inner;
    scan.keys = 2 * inner;
    scan.queries = scan.keys + keys;
    scan.times = scan.queries + keys;
    scan.grouped = true;
    scan.skip = gk_lower_vector(l, GK_ROLE_SSM_D);
    gk_lower_project(l, GK_BUF_RESIDUAL, norm, GK_BUF_QKV, GK_ROLES(GK_ROLE_SSM_IN));
    add_convolution(l, GK_ROLE_SSM_CONV1D, inner, inner + 2 * keys, GK_SILU);
    gk_lower_add(l, (gk_step){.kind = GK_STEP_SCAN, .scan = scan});
    gk_span results = {GK_BUF_ATTN, 0, group};
    gk_lower_map(l, (gk_map_step){.count = 1,
                                  .width = inner,
                                  .input = results,
                                  .output = results,
                                  .gate = in_qkv(0, 0),
                                  .gate_width = inner,
                                  .activation = GK_SILU});
    gk_lower_map(l, (gk_map_step){.count = scan.key_heads,
                                  .width = group,
                                  .input = results,
                                  .output = results,
                                  .norm = gk_lower_norm(l, GK_ROLE_SSM_NORM),
                                  .gain_stride = group});
}

gk_role gk_lower_mixer(gk_lowering *l, gk_norm norm, gk_buffer *from) {
    *from = l->layer.mixer == GK_MIXER_LATENT ? GK_BUF_SIDE : GK_BUF_ATTN;
    switch (l->layer.mixer) {
    case GK_MIXER_ATTENTION: add_attention(l, norm); break;
    case GK_MIXER_LATENT: add_latent_attention(l, norm); break;
    case GK_MIXER_SHORT_CONV: add_short_convolution(l, norm); return GK_ROLE_SHORTCONV_OUT_PROJ;
    case GK_MIXER_DELTA_NET: add_delta_net(l, norm); return GK_ROLE_SSM_OUT;
    case GK_MIXER_MAMBA2: add_mamba2(l, norm); return GK_ROLE_SSM_OUT;
    case GK_MIXER_NONE: break;
    }
    return GK_ROLE_ATTN_OUTPUT;
}
