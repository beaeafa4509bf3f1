#include "calibrate/inputs.h"

#include "base/parallel.h"
#include "runtime/reference/reference.h"

gk_status gk_inputs_init(gk_arena *arena, const gk_program *program, int tokens, gk_inputs *out, gk_error *err) {
    int64_t floats = 0;
    int matrices = 1, uses = 1;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->kind == GK_STEP_LINEAR) {
            floats = GK_MAX(floats, GK_MAX(step->linear.stack.uses, 1) * step->linear.matrix[0].cols);
            matrices = GK_MAX(matrices, step->linear.stack.matrices);
            uses = GK_MAX(uses, step->linear.stack.uses);
        }
    int *ends = GK_NEW(arena, int, (size_t)matrices + 1);
    out->rows = GK_NEW(arena, float, (size_t)(tokens * floats));
    out->buffer = GK_NEW(arena, float, (size_t)(tokens * gk_program_widest(program)));
    out->routes = GK_NEW(arena, float, (size_t)(tokens * program->width[GK_BUF_ROUTES] + 1));
    out->sources = GK_NEW(arena, const float *, (size_t)(tokens * uses));
    GK_TRY(gk_arena_check(arena, err));
    out->ends = ends + 1;
    return GK_OK;
}

typedef struct packing {
    const gk_inputs *inputs;
    const gk_linear_step *step;
} packing;

static void pack_row(void *state, int64_t row, int worker) {
    (void)worker;
    const packing *p = state;
    int64_t cols = p->step->matrix[0].cols;
    gk_scalar_norm(&p->step->norm, p->inputs->sources[row], p->inputs->rows + row * cols, cols);
}

gk_status gk_inputs_read(const gk_inputs *inputs, gk_context *context, int index, int tokens, gk_error *err) {
    const gk_model *model = gk_context_model(context);
    const gk_linear_step *step = &model->program.steps[index].linear;
    const gk_stack *stack = &step->stack;
    const int64_t *width = gk_piece_at(model, index)->program.width;
    GK_TRY(gk_context_read(context, index, step->input, inputs->buffer, err));
    if (stack->routed)
        GK_TRY(gk_context_read(context, index, GK_BUF_ROUTES, inputs->routes, err));
    int count = 0;
    for (int matrix = 0; matrix < gk_stack_size(step); inputs->ends[matrix++] = count)
        for (int token = 0; token < tokens; token++)
            for (int use = 0; use < GK_MAX(stack->uses, 1); use++)
                if (matrix == (stack->routed ? (int)inputs->routes[token * width[GK_BUF_ROUTES] + 2 * use] : use))
                    inputs->sources[count++] = inputs->buffer + token * width[step->input] + use * stack->input_stride;
    gk_parallel_for(gk_context_capacity(context)->threads, count, pack_row, &(packing){inputs, step});
    return GK_OK;
}
