/* Laying a program out on a device, and choosing the kernels that will run it. */
#include "runtime/vulkan/weights.h"

#include "base/str.h"

_Static_assert(GK_VK_MAX_HEAD == GK_BASIC_HEAD_SIZE && GK_VK_MAX_HEAD <= 8 * GK_VK_TEAM, "a team spans a head");
_Static_assert(GK_VK_NORM_NONE == GK_NORM_NONE && GK_VK_NORM_RMS == GK_NORM_RMS && GK_VK_NORM_LAYER == GK_NORM_LAYER,
               "the shaders take a gk_norm_kind");

static gk_status add_product(gk_vk_weights *weights, gk_vk_step *step, gk_vk_stack stack, uint32_t finish,
                             uint32_t out_at, gk_error *err) {
    const gk_matrix *matrix = stack.matrices, *embedding = weights->steps[0].products[0].stack.matrices;
    if (!gk_vk_has_decoder(matrix->type))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%.*s is %s, which has no Vulkan kernel; keep every layer on the CPU",
                       GK_STR_ARG(matrix->name), matrix->type->name);
    gk_vk_product *product = &step->products[step->product_count++];
    *product = (gk_vk_product){.stack = stack, .finish = finish, .out_at = out_at};
    uint64_t rows = gk_vk_stack_rows(&stack);
    GK_TRY(gk_vk_table_create(&weights->pool, 1, rows * sizeof(float), "a bias", &product->biases, err));

    product->borrowed = weights->program->steps[0].kind == GK_STEP_EMBED && embedding && stack.count == 1 &&
                        matrix->data == embedding->data && matrix->type->id == embedding->type->id &&
                        matrix->rows == embedding->rows && matrix->cols == embedding->cols;
    if (product->borrowed) {
        product->panels = weights->steps[0].products[0].panels;
        return GK_OK;
    }
    return gk_vk_table_create(&weights->pool, gk_vk_ceil_div(rows, GK_VK_PANEL), gk_vk_panel_bytes(matrix),
                              "a panel of weights", &product->panels, err);
}

static gk_status lay_out_embed(gk_vk_weights *weights, const gk_embed_step *embed, gk_vk_step *step, gk_error *err) {
    GK_TRY(add_product(weights, step, (gk_vk_stack){&embed->tokens, 1}, GK_VK_STORE, 0, err));
    if (!embed->positions.data)
        return GK_OK;
    return add_product(weights, step, (gk_vk_stack){&embed->positions, 1}, GK_VK_ADD, 0, err);
}

static gk_status lay_out_gate(gk_vk_weights *weights, const gk_matrix *pair, gk_vk_step *step, gk_error *err) {
    if (pair[0].type->id == pair[1].type->id)
        return add_product(weights, step, (gk_vk_stack){pair, 2, .alternates = true}, GK_VK_GATE_PAIRS, 0, err);
    GK_TRY(add_product(weights, step, (gk_vk_stack){&pair[0], 1}, GK_VK_STORE, 0, err));
    return add_product(weights, step, (gk_vk_stack){&pair[1], 1}, GK_VK_GATE_STORED, 0, err);
}

static gk_status lay_out_linear(gk_vk_weights *weights, const gk_linear_step *linear, gk_vk_step *step, gk_error *err) {
    const gk_matrix *matrix = linear->matrix, *end = matrix + linear->matrix_count;
    if (linear->norm.kind != GK_NORM_NONE) {
        uint64_t floats = 2 * gk_vk_round_up((uint64_t)matrix->cols, GK_VK_RUN);
        GK_TRY(gk_vk_table_create(&weights->pool, 1, floats * sizeof(float), "a norm", &step->constants, err));
    }
    if (linear->finish == GK_FINISH_GATE)
        return lay_out_gate(weights, matrix, step, err);
    static const uint32_t finishes[] = {
        [GK_FINISH_STORE] = GK_VK_STORE, [GK_FINISH_ADD] = GK_VK_ADD, [GK_FINISH_ACTIVATE] = GK_VK_GELU};
    for (uint32_t out_at = 0; matrix < end;) {
        gk_vk_stack stack = {matrix};
        for (; matrix < end && matrix->type->id == stack.matrices->type->id; matrix++)
            stack.count++;
        GK_TRY(add_product(weights, step, stack, finishes[linear->finish], out_at, err));
        out_at += (uint32_t)gk_vk_stack_rows(&stack);
    }
    return GK_OK;
}

static gk_status lay_out(gk_vk_weights *weights, gk_vk_pool pool, const gk_program *program, gk_error *err) {
    weights->pool = pool;
    weights->program = program;
    weights->steps = GK_NEW(&weights->arena, gk_vk_step, (size_t)program->step_count);
    if (!weights->steps)
        return gk_fail_memory(err);
    for (int i = 0; i < program->step_count; i++) {
        const gk_step *source = &program->steps[i];
        gk_vk_step *step = &weights->steps[i];
        switch (source->kind) {
        case GK_STEP_EMBED: GK_TRY(lay_out_embed(weights, &source->embed, step, err)); break;
        case GK_STEP_LINEAR: GK_TRY(lay_out_linear(weights, &source->linear, step, err)); break;
        case GK_STEP_ATTEND:
            GK_TRY(gk_vk_table_create(&weights->pool, 1, (GK_VK_SLOPES_AT + source->attend.heads) * sizeof(float),
                                      "a step's constants", &step->constants, err));
            break;
        default: return gk_fail(err, GK_ERR_UNSUPPORTED, "Vulkan has no kernel for a step of layer %d", source->layer);
        }
    }
    return GK_OK;
}

/* The least power of two that reaches `wanted`, within what is useful and allowed. */
static uint32_t threads_for(const gk_vk_device *device, uint64_t wanted) {
    uint32_t threads = GK_VK_PANEL;
    while (threads < wanted && 2 * threads <= GK_MIN(device->limits.threads, GK_VK_MAX_THREADS))
        threads *= 2;
    return threads;
}

/* Squares of 8 need about a hundred registers a thread, which the GPUs of phones lack, and 24 KiB of shared memory. */
static uint32_t choose_square(const gk_vk_device *device) {
    size_t shared = 8 * (GK_VK_ROW_LANES + GK_VK_TOKEN_LANES) * GK_VK_RUN * sizeof(float);
    return device->is_mobile || device->limits.shared < shared ? 4 : 8;
}

static gk_status compile_embed(gk_vk_device *device, gk_vk_step *step, gk_error *err) {
    for (gk_vk_product *product = step->products; product < step->products + step->product_count; product++) {
        gk_vk_kernel embed = {GK_VK_EMBED, {64, product->stack.matrices->type->id}};
        GK_TRY(gk_vk_pipeline(device, embed, &product->for_few, err));
    }
    return GK_OK;
}

static gk_status compile_linear(const gk_vk_weights *weights, const gk_linear_step *linear, gk_vk_step *step,
                                gk_error *err) {
    gk_vk_device *device = weights->pool.device;
    uint64_t cols = (uint64_t)linear->matrix[0].cols;
    gk_vk_shader tiled = weights->square == 4 ? GK_VK_MATMUL4 : GK_VK_MATMUL8;
    for (gk_vk_product *product = step->products; product < step->products + step->product_count; product++) {
        uint32_t type = product->stack.matrices->type->id;
        gk_vk_kernel matvec = {GK_VK_MATVEC, {threads_for(device, GK_VK_MAX_THREADS), type}};
        gk_vk_kernel matmul = {tiled, {GK_VK_ROW_LANES * GK_VK_TOKEN_LANES, type}};
        GK_TRY(gk_vk_pipeline(device, matvec, &product->for_few, err));
        GK_TRY(gk_vk_pipeline(device, matmul, &product->for_many, err));
    }
    if (linear->norm.kind == GK_NORM_NONE)
        return GK_OK;
    return gk_vk_pipeline(device, (gk_vk_kernel){GK_VK_NORM, {threads_for(device, cols / 16)}}, &step->norm, err);
}

static gk_status compile_attend(gk_vk_device *device, const gk_attend_step *attend, gk_vk_step *step, gk_error *err) {
    bool has_norms = attend->q_norm.kind != GK_NORM_NONE || attend->k_norm.kind != GK_NORM_NONE;
    gk_vk_kernel append = {GK_VK_APPEND, {threads_for(device, (uint64_t)attend->head_size / 2), has_norms}};
    GK_TRY(gk_vk_pipeline(device, append, &step->append, err));
    GK_TRY(gk_vk_pipeline(device, (gk_vk_kernel){GK_VK_ATTEND, {GK_VK_TEAM}}, &step->attend_one_team, err));
    GK_TRY(gk_vk_pipeline(device, (gk_vk_kernel){GK_VK_ATTEND, {GK_VK_TEAMS * GK_VK_TEAM}}, &step->attend, err));
    return gk_vk_pipeline(device, (gk_vk_kernel){GK_VK_MERGE, {64}}, &step->merge, err);
}

static gk_status compile(gk_vk_weights *weights, gk_error *err) {
    gk_vk_device *device = weights->pool.device;
    const gk_program *program = weights->program;
    weights->square = choose_square(device);
    for (int i = 0; i < program->step_count; i++) {
        const gk_step *source = &program->steps[i];
        switch (source->kind) {
        case GK_STEP_EMBED: GK_TRY(compile_embed(device, &weights->steps[i], err)); break;
        case GK_STEP_LINEAR: GK_TRY(compile_linear(weights, &source->linear, &weights->steps[i], err)); break;
        case GK_STEP_ATTEND: GK_TRY(compile_attend(device, &source->attend, &weights->steps[i], err)); break;
        default: break; /* Laying out refused it. */
        }
    }
    gk_vk_kernel score = {GK_VK_SCORE, {threads_for(device, (uint64_t)program->width[GK_BUF_LOGITS] / 16)}};
    if (program->width[GK_BUF_LOGITS] > 0)
        GK_TRY(gk_vk_pipeline(device, score, &weights->score, err));
    gk_vk_kernels_save(device);
    return GK_OK;
}

gk_status gk_vk_weights_load(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err) {
    GK_TRY(gk_vk_open(device, err));
    GK_TRY(gk_vk_kernels_open(device, err));
    GK_TRY(lay_out(weights, (gk_vk_pool){.device = device, .arena = &weights->arena, .place = GK_VK_ON_DEVICE}, program,
                   err));
    GK_TRY(compile(weights, err));
    return gk_vk_upload(weights, err);
}

gk_status gk_vk_weights_count(gk_vk_weights *weights, gk_vk_device *device, const gk_program *program, gk_error *err) {
    return lay_out(
        weights,
        (gk_vk_pool){.device = device, .arena = &weights->arena, .place = GK_VK_ON_DEVICE, .counts_only = true},
        program, err);
}
