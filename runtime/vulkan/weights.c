/* Laying a program out on a device. */
#include "runtime/vulkan/weights.h"

#include "base/str.h"

_Static_assert(GK_VK_MAX_HEAD == GK_MAX_HEAD_SIZE && GK_VK_MAX_EXPERTS == GK_COMMON_EXPERTS &&
                   GK_VK_MAX_TAPS == GK_COMMON_TAPS && GK_VK_MAX_SCAN_KEY == GK_COMMON_SCAN_KEY,
               "the shaders have room for every common shape");
_Static_assert(GK_VK_NORM_NONE == GK_NORM_NONE && GK_VK_NORM_RMS == GK_NORM_RMS && GK_VK_NORM_LAYER == GK_NORM_LAYER,
               "the shaders take a gk_norm_kind");
_Static_assert(GK_VK_IDENTITY == GK_IDENTITY && GK_VK_GELU == GK_GELU && GK_VK_SIGMOID == GK_SIGMOID &&
                   GK_VK_SOFTPLUS == GK_SOFTPLUS && GK_VK_RELU_SQUARED == GK_RELU_SQUARED &&
                   GK_VK_CLAMPED_SILU == GK_CLAMPED_SILU,
               "the shaders take a gk_activation");

/* ---- Constants */

static void put(float *dst, uint64_t at, uint64_t stride, const float *src, uint64_t count) {
    for (uint64_t i = 0; dst && src && i < count; i++)
        dst[at + i * stride] = src[i];
}

static uint64_t put_norm(float *dst, uint64_t at, const gk_norm *norm, uint64_t gains, uint64_t bias_at,
                         uint64_t biases) {
    if (norm->kind == GK_NORM_NONE)
        return 0;
    put(dst, at, 1, norm->gain, gains);
    put(dst, at + bias_at, 1, norm->bias, biases);
    return bias_at + GK_MIN(bias_at, gk_vk_round_up(biases, GK_VK_UNIT));
}

static uint64_t attend_constants(const gk_attend_step *step, float *dst) {
    uint64_t size = (uint64_t)step->head_size, heads = (uint64_t)step->heads, pairs = (uint64_t)step->rope_pairs;
    put_norm(dst, 0, &step->q_norm, size, size, size);
    put_norm(dst, 2 * size, &step->k_norm, size, size, size);
    put(dst, 4 * size, 2, step->alibi, heads);
    for (uint64_t head = 0; dst && head < heads; head++)
        dst[4 * size + 2 * head + 1] = step->sinks ? step->sinks[head] : GK_VK_NO_SCORE;
    put(dst, gk_vk_rope_at(step, false), 1, step->rope_freq, pairs);
    put(dst, gk_vk_rope_at(step, true), 1, step->long_rope_freq, pairs);
    return gk_vk_rope_at(step, true) + pairs + 1;
}

static uint64_t convolve_constants(const gk_convolve_step *step, float *dst) {
    uint64_t channels = (uint64_t)step->channels, taps = (uint64_t)step->taps;
    put(dst, 0, 1, step->bias, channels);
    for (uint64_t tap = 0; dst && tap < taps; tap++)
        put(dst, (taps - tap) * channels, 1, step->kernel + tap * channels, channels);
    return (taps + 1) * channels;
}

uint64_t gk_vk_constants(const gk_step *step, float *dst) {
    uint64_t count;
    switch (step->kind) {
    case GK_STEP_EMBED: put(dst, 0, 1, step->embed.bias, count = (uint64_t)step->embed.tokens.cols); return count;
    case GK_STEP_LINEAR:
        count = (uint64_t)step->linear.matrix[0].cols;
        return put_norm(dst, 0, &step->linear.norm, count, gk_vk_round_up(count, GK_VK_UNIT), count);
    case GK_STEP_MAP:
        count = gk_vk_map_bias_at(&step->map);
        return put_norm(dst, 0, &step->map.norm, count, count, (uint64_t)step->map.width);
    case GK_STEP_ROUTE: put(dst, 0, 1, step->route.bias, count = (uint64_t)step->route.experts); return count;
    case GK_STEP_ATTEND: return attend_constants(&step->attend, dst);
    case GK_STEP_CONVOLVE: return convolve_constants(&step->convolve, dst);
    case GK_STEP_SCAN:
        put(dst, 0, 3, step->scan.decay, count = (uint64_t)step->scan.heads);
        put(dst, 1, 3, step->scan.time_bias, count);
        put(dst, 2, 3, step->scan.skip, count);
        return 3 * count;
    default: return 0;
    }
}

/* ---- Matrices */

/* The panels of an earlier embedding that has the same matrix, or NULL. */
static const gk_vk_table *tied_panels(const gk_vk_weights *weights, const gk_vk_step *end, const gk_matrix *a) {
    for (int i = 0; weights->steps + i < end && weights->program->steps[i].layer < 0; i++) {
        const gk_matrix *b = &weights->program->steps[i].embed.tokens;
        if (weights->program->steps[i].kind == GK_STEP_EMBED && a->data == b->data && a->type->id == b->type->id &&
            a->rows == b->rows && a->cols == b->cols && a->bias == b->bias && a->scale == b->scale)
            return &weights->steps[i].products[0].panels;
    }
    return NULL;
}

static gk_status add_product(gk_vk_weights *weights, gk_vk_step *step, gk_vk_product added, int choices,
                             gk_error *err) {
    const gk_matrix *matrix = added.bundle.matrices;
    if (!gk_vk_layout_of(matrix->type))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%.*s is %s, which has no Vulkan kernel; keep every layer on the CPU",
                       GK_STR_ARG(matrix->name), matrix->type->name);
    gk_vk_view *codebook = &weights->codebooks[matrix->type->id];
    if (codebook->size == 0)
        GK_TRY(gk_vk_view_create(&weights->pool, gk_vk_codebook(matrix->type, NULL), "a codebook", codebook, err));

    gk_vk_product *product = &step->products[step->product_count++];
    const gk_vk_table *tied = added.bundle.count == 1 && choices == 1 ? tied_panels(weights, step, matrix) : NULL;
    *product = added;
    product->borrowed = tied != NULL;
    if (tied) {
        product->panels = *tied;
        return GK_OK;
    }
    return gk_vk_table_create(&weights->pool, gk_vk_bundle_panels(&added.bundle) * (uint64_t)choices,
                              gk_vk_panel_bytes(&added.bundle), "a panel of weights", &product->panels, err);
}

static gk_status lay_out_embed(gk_vk_weights *weights, const gk_embed_step *embed, gk_vk_step *step, gk_error *err) {
    GK_TRY(add_product(weights, step, (gk_vk_product){{&embed->tokens, 1}, .finish = GK_VK_STORE}, 1, err));
    if (!embed->positions.data)
        return GK_OK;
    return add_product(weights, step, (gk_vk_product){{&embed->positions, 1}, .finish = GK_VK_ADD}, 1, err);
}

static gk_status lay_out_linear(gk_vk_weights *weights, const gk_linear_step *linear, gk_vk_step *step, gk_error *err) {
    static const uint32_t finishes[] = {[GK_FINISH_STORE] = GK_VK_STORE,
                                        [GK_FINISH_ADD] = GK_VK_ADD,
                                        [GK_FINISH_ACTIVATE] = GK_VK_ACTIVATE,
                                        [GK_FINISH_GATE] = GK_VK_ACTIVATE};
    const gk_matrix *matrix = linear->matrix, *end = matrix + linear->matrix_count;
    gk_vk_product product = {.finish = finishes[linear->finish], .out_at = (uint32_t)linear->output_first};
    while (matrix < end) {
        product.bundle = (gk_vk_bundle){matrix};
        for (; matrix < end && matrix->type->id == product.bundle.matrices->type->id; matrix++)
            product.bundle.count++;
        product.bundle.alternates = linear->finish == GK_FINISH_GATE && product.bundle.count == 2;
        product.finish = product.bundle.alternates ? GK_VK_GATE_PAIRS : product.finish;
        GK_TRY(add_product(weights, step, product, GK_MAX(linear->stack.matrices, 1), err));
        if (linear->finish == GK_FINISH_GATE)
            product.finish = GK_VK_GATE_STORED;
        else
            product.out_at += (uint32_t)gk_vk_bundle_rows(&product.bundle);
    }
    return GK_OK;
}

static gk_status lay_out(gk_vk_weights *weights, gk_vk_device *device, bool counts_only, const gk_program *program,
                         gk_error *err) {
    weights->pool =
        (gk_vk_pool){.device = device, .arena = &weights->arena, .place = GK_VK_ON_DEVICE, .counts_only = counts_only};
    weights->program = program;
    weights->steps = GK_NEW(&weights->arena, gk_vk_step, (size_t)program->step_count);
    if (!weights->steps)
        return gk_fail_memory(err);
    for (int i = 0; i < program->step_count; i++) {
        const gk_step *source = &program->steps[i];
        gk_vk_step *step = &weights->steps[i];
        GK_TRY(gk_vk_view_create(&weights->pool, gk_vk_constants(source, NULL) * sizeof(float), "a step's constants",
                                 &step->constants, err));
        if (source->kind == GK_STEP_EMBED)
            GK_TRY(lay_out_embed(weights, &source->embed, step, err));
        if (source->kind == GK_STEP_LINEAR)
            GK_TRY(lay_out_linear(weights, &source->linear, step, err));
    }
    return GK_OK;
}

gk_status gk_vk_weights_load(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err) {
    GK_TRY(gk_vk_open(device, &weights->arena, err));
    GK_TRY(lay_out(weights, device, false, program, err));
    return gk_vk_upload(weights, err);
}

gk_status gk_vk_weights_count(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err) {
    return lay_out(weights, device, true, program, err);
}
