/* LoRA at run time. An adapted product W x becomes W x + B (A x): two more LINEAR steps for each adapter, through
 * LOW_RANK. The weights stay as they are stored. An activation must see the whole sum, so there the products go to
 * PRODUCTS first, and MAP finishes them. */
#include "runtime/lower/lowering.h"

enum { SWIGLU_LIMIT = 7 }; /* Of GK_CLAMPED_SILU's second product. */

static const gk_update *updates_of(const gk_lowering *l, gk_role role) {
    return l->updates ? l->updates->by_layer[role < GK_ROLE_ATTN_NORM ? 0 : l->index + 1][role] : NULL;
}

bool gk_lower_is_adapted(const gk_lowering *l, const gk_role *roles) {
    while (*roles != GK_ROLE_COUNT && !updates_of(l, *roles))
        roles++;
    return *roles != GK_ROLE_COUNT;
}

static void add_linear(gk_lowering *l, gk_linear_step linear, gk_matrix matrix) {
    linear.matrix_count = 1;
    linear.matrix[0] = matrix;
    gk_lower_add(l, (gk_step){.kind = GK_STEP_LINEAR, .linear = linear});
}

/* Adds B times LOW_RANK to where `product` put its result. The last update applies the product's limits. */
static void add_expansion(gk_lowering *l, gk_linear_step product, const gk_update *update) {
    product.input = GK_BUF_LOW_RANK;
    product.norm = (gk_norm){.kind = GK_NORM_NONE};
    product.finish = GK_FINISH_ADD;
    product.scale = gk_or_one(product.scale) * update->scale;
    product.stack.input_stride = product.stack.matrices ? update->b.cols : 0;
    if (update->next)
        product.clamp = product.softcap = 0;
    add_linear(l, product, update->b);
}

static void add_product(gk_lowering *l, gk_linear_step product, gk_matrix matrix, const gk_update *updates) {
    gk_linear_step unlimited = product;
    unlimited.clamp = unlimited.softcap = 0;
    add_linear(l, updates ? unlimited : product, matrix);
    for (const gk_update *update = updates; update; update = update->next) {
        gk_linear_step reduction = {
            .input = product.input, .output = GK_BUF_LOW_RANK, .norm = product.norm, .stack = product.stack};
        reduction.stack.output_stride = product.stack.matrices ? update->a.rows : 0;
        add_linear(l, reduction, update->a);
        add_expansion(l, product, update);
    }
}

/* A norm with no gain and a bias of one, with which MAP gives activation(gate) alone. */
static gk_norm constant_one(gk_lowering *l, int64_t width) {
    float *values = GK_NEW(l->arena, float, 2 * (size_t)width);
    for (int64_t i = 0; values && i < width; i++)
        values[width + i] = 1;
    return (gk_norm){.kind = GK_NORM_RMS, .eps = 1, .gain = values, .bias = values ? values + width : NULL};
}

/* Each use has `stride` columns of PRODUCTS: what is activated, and after that what a gate multiplies it by. */
static void add_activation(gk_lowering *l, const gk_linear_step *linear, int64_t stride) {
    bool gated = linear->finish == GK_FINISH_GATE;
    int64_t width = gated ? stride / 2 : stride;
    gk_map_step map = {.count = GK_MAX(linear->stack.uses, 1),
                       .width = width,
                       .input = {GK_BUF_PRODUCTS, stride - width, stride},
                       .output = {linear->output, linear->output_first, linear->stack.output_stride},
                       .gate = {GK_BUF_PRODUCTS, 0, stride},
                       .gate_width = width,
                       .activation = linear->activation};
    if (gated)
        gk_lower_map(l, map);
    if (gated && linear->activation != GK_CLAMPED_SILU)
        return;
    map.norm = constant_one(l, width);
    map.add = gated;
    gk_lower_map(l, map);
}

static gk_matrix some_rows(gk_matrix matrix, int64_t first, int64_t count) {
    matrix.data = gk_matrix_row(&matrix, first);
    matrix.bias = matrix.bias ? matrix.bias + first : NULL;
    matrix.rows = count;
    return matrix;
}

/* The updates of some of a matrix's rows. */
static const gk_update *updates_of_rows(gk_lowering *l, const gk_update *updates, int64_t first, int64_t count) {
    gk_update *copies = NULL;
    for (gk_update **link = &copies; updates && (*link = gk_arena_copy(l->arena, updates, sizeof *updates));
         updates = updates->next) {
        (*link)->b = some_rows(updates->b, first, count);
        link = &(*link)->next;
    }
    return copies;
}

void gk_lower_adapted(gk_lowering *l, gk_linear_step linear, const gk_role *roles) {
    gk_linear_step product = linear;
    int64_t width = 0;
    for (const gk_role *role = roles; *role != GK_ROLE_COUNT; role++)
        width += gk_lower_matrix(l, *role).rows;
    bool activates = linear.finish == GK_FINISH_ACTIVATE || linear.finish == GK_FINISH_GATE;
    if (activates) {
        product.finish = GK_FINISH_STORE;
        product.activation = GK_IDENTITY;
        product.output = GK_BUF_PRODUCTS;
        product.output_first = 0;
        product.stack.output_stride = linear.stack.matrices ? width : 0;
    }
    /* A clamped gate limits only its second half, so a matrix that holds both halves is taken in two parts. */
    int64_t longest = linear.activation == GK_CLAMPED_SILU ? width / 2 : width;
    for (; *roles != GK_ROLE_COUNT; roles++) {
        gk_matrix matrix = gk_lower_matrix(l, *roles);
        for (int64_t first = 0, rows = GK_MIN(matrix.rows, longest); first < matrix.rows; first += rows) {
            if (linear.activation == GK_CLAMPED_SILU && product.output_first >= longest)
                product.clamp = SWIGLU_LIMIT;
            add_product(l, product, some_rows(matrix, first, rows),
                        updates_of_rows(l, updates_of(l, *roles), first, rows));
            product.output_first += rows;
        }
    }
    if (activates && width)
        add_activation(l, &linear, width);
}

void gk_lower_adapted_embedding(gk_lowering *l) {
    for (const gk_update *update = updates_of(l, GK_ROLE_TOKEN_EMBD); update; update = update->next) {
        gk_lower_add(l, (gk_step){.kind = GK_STEP_EMBED, .embed = {.tokens = update->a, .output = GK_BUF_LOW_RANK}});
        add_expansion(l, (gk_linear_step){.output = GK_BUF_RESIDUAL}, update);
    }
}
