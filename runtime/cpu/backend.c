/* The CPU back end. It reads weights where the file's mapping has them, so loading only chooses the kernels. */
#include "runtime/cpu/session.h"

#include "base/system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int list_devices(gk_device *devices, int capacity, gk_error *err) {
    const gk_cpu_kernels *kernels;
    const char *name;
    if (capacity < 1 || gk_cpu_choose(&kernels, &name, err) != GK_OK)
        return 0;
    devices[0] = (gk_device){.name = "cpu"};
    snprintf(devices[0].description, sizeof devices[0].description, "the processor, with %s kernels", name);
    return 1;
}

static gk_status load(int device, const gk_program *program, void **out, gk_error *err) {
    (void)device;
    const gk_cpu_kernels *kernels;
    const char *name;
    GK_TRY(gk_cpu_choose(&kernels, &name, err));
    gk_cpu_weights *weights = malloc(sizeof *weights);
    if (!weights)
        return gk_fail_memory(err);
    *weights = (gk_cpu_weights){program, kernels};
    *out = weights;
    return GK_OK;
}

/* ---- Sessions */

static double state_size(const gk_step *step, const gk_capacity *capacity) {
    if (step->kind == GK_STEP_ATTEND)
        return gk_cpu_cache_size(step, capacity);
    gk_state state = gk_step_state(step, capacity);
    return (double)gk_round_up(state.width, GK_CPU_ROW_GROUP) * (double)state.length * sizeof(float);
}

void gk_cpu_prepare_team(gk_cpu_session *session, int workers) {
    gk_frame *frame = &session->frame;
    session->team.running = workers;
    session->team.shares = gk_frame_alloc(frame, (size_t)workers, sizeof(gk_counter));
    session->scratch = gk_frame_alloc(frame, (size_t)workers, sizeof(gk_cpu_scratch));
    if (!session->scratch)
        return;
    for (int i = 0; i < workers; i++) {
        session->scratch[i].row = gk_frame_alloc(frame, (size_t)gk_program_widest(frame->program), sizeof(float));
        session->scratch[i].rates = gk_frame_alloc(frame, (size_t)frame->capacity.batch, sizeof(gk_scan_rates));
    }
    gk_cpu_prepare_linear(session);
    gk_cpu_prepare_attend(session);
}

static gk_status prepare(void *opaque, const gk_capacity *capacity, void **out, gk_error *err) {
    const gk_cpu_weights *weights = opaque;
    gk_cpu_session *session = gk_frame_create(sizeof *session, weights->program, capacity, state_size);
    if (!session)
        return gk_fail_memory(err);
    int processors = gk_usable_processors();
    session->kernels = weights->kernels;
    gk_cpu_prepare_team(session, GK_MIN(session->frame.capacity.threads, processors));
    return gk_frame_finish(&session->frame, out, err);
}

/* ---- Running */

static void run_steps(gk_worker *worker, void *argument) {
    static gk_cpu_step *const kinds[GK_STEP_KINDS] = {
        [GK_STEP_EMBED] = gk_cpu_rowwise,     [GK_STEP_LINEAR] = gk_cpu_linear,  [GK_STEP_MAP] = gk_cpu_rowwise,
        [GK_STEP_ROUTE] = gk_cpu_rowwise,     [GK_STEP_MIX] = gk_cpu_rowwise,    [GK_STEP_ATTEND] = gk_cpu_attend,
        [GK_STEP_CONVOLVE] = gk_cpu_convolve, [GK_STEP_SCAN] = gk_cpu_scan_heads};
    gk_cpu_run run = *(const gk_cpu_run *)argument;
    run.worker = worker;
    run.scratch = &run.session->scratch[worker->id];
    const gk_step *steps = run.session->frame.program->steps;
    for (const gk_step *step = steps + run.batch->first_step; step < steps + run.batch->end_step; step++)
        kinds[step->kind](&run, step);
}

static gk_status run(void *opaque, const gk_batch *batch, gk_error *err) {
    (void)err;
    gk_cpu_session *session = opaque;
    gk_team_run(&session->team, run_steps, &(gk_cpu_run){.session = session, .batch = batch});
    return GK_OK;
}

typedef struct score_job {
    const gk_cpu_session *session;
    const int32_t *targets;
    int count;
    float *loss;
} score_job;

static void score_rows(gk_worker *worker, void *argument) {
    const score_job *job = argument;
    int64_t width = job->session->frame.program->width[GK_BUF_LOGITS];
    for (int i = gk_first_task(worker, job->count); i >= 0; i = gk_next_task(worker)) {
        const float *logits = gk_frame_row(&job->session->frame, GK_BUF_LOGITS, i);
        job->loss[i] = job->session->kernels->log_sum_exp(logits, width) - logits[job->targets[i]];
    }
}

static gk_status score(void *opaque, const int32_t *targets, int count, float *loss, gk_error *err) {
    (void)err;
    gk_cpu_session *session = opaque;
    gk_team_run(&session->team, score_rows,
                &(score_job){.session = session, .targets = targets, .count = count, .loss = loss});
    return GK_OK;
}

const gk_backend gk_cpu_backend = {
    .abi = GK_BACKEND_ABI,
    .name = "cpu",
    .batch = 256,
    .list_devices = list_devices,
    .load = load,
    .unload = free,
    .prepare = prepare,
    .release = gk_frame_release,
    .run = run,
    .read = gk_frame_read,
    .write = gk_frame_write,
    .features = GK_ALL_FEATURES,
    .save = gk_frame_save,
    .restore = gk_frame_restore,
    .score = score,
    .visit_states = gk_cpu_visit_states,
};
