/* The steps that take each token by itself and have no matrix to multiply: EMBED, MAP, ROUTE and MIX. */
#include "runtime/cpu/session.h"

enum { TASK_TOKENS = 8 };

static void map_token(const gk_cpu_run *run, const gk_map_step *step, int row) {
    const gk_frame *frame = &run->session->frame;
    gk_norm norm = step->norm;
    for (int piece = 0; piece < step->count; piece++) {
        const float *src = gk_frame_piece(frame, step->input, row, piece);
        if (norm.kind != GK_NORM_NONE) {
            run->session->kernels->norm(&norm, src, run->scratch->row, step->width);
            src = run->scratch->row;
            norm.gain += step->gain_stride;
        }
        run->session->kernels->map(step, src, gk_frame_piece(frame, step->gate, row, piece),
                                   gk_frame_piece(frame, step->output, row, piece));
    }
}

static void run_token(const gk_cpu_run *run, const gk_step *step, int row) {
    const gk_frame *frame = &run->session->frame;
    if (step->kind == GK_STEP_MAP)
        map_token(run, &step->map, row);
    else if (step->kind == GK_STEP_EMBED)
        gk_scalar_embed(frame, &step->embed, run->batch, row, run->scratch->row);
    else if (step->kind == GK_STEP_ROUTE)
        gk_scalar_route(frame, &step->route, row, run->scratch->row);
    else
        run->session->kernels->mix(&step->mix, gk_frame_row(frame, GK_BUF_ROUTES, row),
                                   gk_frame_row(frame, GK_BUF_PARTS, row), gk_frame_row(frame, step->mix.output, row));
}

void gk_cpu_rowwise(gk_cpu_run *run, const gk_step *step) {
    gk_batch_rows rows = gk_step_rows(step, run->batch);
    int tasks = (int)gk_ceil_div(rows.count, TASK_TOKENS);
    for (int task = tasks ? gk_first_task(run->worker, tasks) : -1; task >= 0; task = gk_next_task(run->worker))
        for (int token = task * TASK_TOKENS; token < GK_MIN(rows.count, (task + 1) * TASK_TOKENS); token++)
            run_token(run, step, rows.first + token);
}
