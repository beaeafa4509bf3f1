/* Making tensors into the parts of steps, and adding steps to the program. */
#include "runtime/lower/lowering.h"

static gk_role_tensors find(const gk_lowering *l, gk_role role) {
    return l->tensors[role < GK_ROLE_ATTN_NORM ? 0 : l->index + 1][role];
}

const gk_tensor *gk_lower_tensor(const gk_lowering *l, gk_role role) {
    return find(l, role).weight;
}

/* NULL also if memory runs out. */
static const float *floats(const gk_lowering *l, const gk_tensor *tensor) {
    if (!tensor)
        return NULL;
    if (gk_type_is(tensor->type, GK_TYPE_F32))
        return gk_tensor_data(tensor);
    int64_t count = tensor->dim[0] * gk_tensor_rows(tensor);
    float *values = GK_NEW(l->arena, float, (size_t)count);
    if (values)
        tensor->type->decode(gk_tensor_data(tensor), values, count);
    return values;
}

const float *gk_lower_vector(const gk_lowering *l, gk_role role) {
    return floats(l, gk_lower_tensor(l, role));
}

gk_matrix gk_lower_matrix(const gk_lowering *l, gk_role role) {
    gk_role_tensors found = find(l, role);
    const gk_tensor *weight = found.weight;
    if (!weight)
        return (gk_matrix){0};
    return (gk_matrix){.name = weight->name,
                       .type = weight->type,
                       .rows = weight->dim[1],
                       .cols = weight->dim[0],
                       .data = gk_tensor_data(weight),
                       .bias = floats(l, found.bias),
                       .scale = floats(l, found.scale),
                       .stride = weight->dim[1]};
}

gk_norm gk_lower_norm(const gk_lowering *l, gk_role role) {
    gk_role_tensors found = find(l, role);
    if (!found.weight)
        return (gk_norm){.kind = GK_NORM_NONE};
    return (gk_norm){.kind = l->h->arch->layer_norm ? GK_NORM_LAYER : GK_NORM_RMS,
                     .eps = l->h->eps,
                     .gain = floats(l, found.weight),
                     .bias = floats(l, found.bias)};
}

void gk_lower_add(gk_lowering *l, gk_step step) {
    step.layer = l->index;
    l->steps[l->step_count++] = step;
}

void gk_lower_map(gk_lowering *l, gk_map_step map) {
    gk_lower_add(l, (gk_step){.kind = GK_STEP_MAP, .map = map});
}

/* A gate that is stored as one matrix has its two parts one above the other. */
static void split_gate(gk_linear_step *linear) {
    gk_matrix *gate = &linear->matrix[0], *up = &linear->matrix[linear->matrix_count++];
    gate->rows /= 2;
    *up = *gate;
    up->data = gk_matrix_row(gate, gate->rows);
    up->bias = gate->bias ? gate->bias + gate->rows : NULL;
}

void gk_lower_linear(gk_lowering *l, gk_linear_step linear, const gk_role *roles) {
    if (gk_lower_is_adapted(l, roles)) {
        gk_lower_adapted(l, linear, roles);
        return;
    }
    for (; *roles != GK_ROLE_COUNT; roles++) {
        if (gk_lower_tensor(l, *roles))
            linear.matrix[linear.matrix_count++] = gk_lower_matrix(l, *roles);
        if (linear.matrix_count == 0 || (linear.matrix_count < 3 && roles[1] != GK_ROLE_COUNT))
            continue;
        if (linear.finish == GK_FINISH_GATE && linear.matrix_count == 1)
            split_gate(&linear);
        gk_lower_add(l, (gk_step){.kind = GK_STEP_LINEAR, .linear = linear});
        linear.output_first += gk_linear_width(&linear);
        linear.matrix_count = 0;
    }
}

void gk_lower_project(gk_lowering *l, gk_buffer input, gk_norm norm, gk_buffer output, const gk_role *roles) {
    gk_lower_linear(l, (gk_linear_step){.input = input, .output = output, .norm = norm}, roles);
}

void gk_lower_result(gk_lowering *l, gk_role role, gk_buffer input, gk_destination to) {
    gk_linear_step linear = {
        .input = input, .output = to.buffer, .finish = to.add ? GK_FINISH_ADD : GK_FINISH_STORE, .scale = to.scale};
    gk_lower_linear(l, linear, GK_ROLES(role));
}
