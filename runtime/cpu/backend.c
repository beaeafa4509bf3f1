/* The CPU back end. It reads weights where the file's mapping has them, so loading only checks the program. */
#include "runtime/cpu/session.h"

#include "base/system.h"
#include "runtime/lower.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = _Alignof(gk_counter) };

static int list_devices(gk_device *devices, int capacity, gk_error *err) {
    const gk_cpu_kernels *kernels;
    const char *name;
    if (capacity < 1 || gk_cpu_choose(&kernels, &name, err) != GK_OK)
        return 0;
    devices[0] = (gk_device){.name = "cpu"};
    snprintf(devices[0].description, sizeof devices[0].description, "the processor, with %s kernels", name);
    return 1;
}

static gk_status check_types(const gk_cpu_kernels *kernels, const gk_linear_step *step, gk_error *err) {
    for (int m = 0; m < step->matrix_count; m++) {
        const gk_matrix *matrix = &step->matrix[m];
        if (matrix->type->id >= GK_TYPE_ID_END || !kernels->products[matrix->type->id])
            return gk_fail(err, GK_ERR_UNSUPPORTED, "%.*s: the CPU back end cannot multiply %s; try the device scalar",
                           (int)matrix->name.len, matrix->name.ptr, matrix->type->name);
    }
    return GK_OK;
}

static gk_status load(int device, const gk_program *program, void **out, gk_error *err) {
    (void)device;
    const gk_cpu_kernels *kernels;
    const char *name;
    GK_TRY(gk_cpu_choose(&kernels, &name, err));
    for (int i = 0; i < program->step_count; i++)
        if (program->steps[i].kind == GK_STEP_LINEAR)
            GK_TRY(check_types(kernels, &program->steps[i].linear, err));
    gk_cpu_weights *weights = malloc(sizeof *weights);
    if (!weights)
        return gk_fail_memory(err);
    *weights = (gk_cpu_weights){program, kernels};
    *out = weights;
    return GK_OK;
}

/* ---- Sessions */

static void *alloc_aligned(gk_arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || __builtin_add_overflow(bytes, ALIGNMENT, &bytes))
        bytes = SIZE_MAX;
    uint8_t *block = gk_arena_alloc(arena, bytes, 1);
    return block ? block + -(uintptr_t)block % ALIGNMENT : NULL;
}

void *gk_cpu_alloc(gk_cpu_session *session, size_t count, size_t size) {
    return alloc_aligned(&session->arena, count, size);
}

static void release(void *opaque) {
    if (!opaque)
        return;
    gk_arena arena = ((gk_cpu_session *)opaque)->arena; /* The session lives in it. */
    gk_arena_free(&arena);
}

static void prepare_buffers(gk_cpu_session *session) {
    size_t widest = 0;
    for (int b = 0; b < GK_BUF_COUNT; b++) {
        size_t width = (size_t)session->program->width[b];
        int rows = b == GK_BUF_LOGITS ? session->capacity.outputs : session->capacity.batch;
        session->buffers[b] = gk_cpu_alloc(session, (size_t)rows, width * sizeof(float));
        widest = GK_MAX(widest, width);
    }
    for (int i = 0; i < session->team.size; i++)
        session->scratch[i].row = gk_cpu_alloc(session, widest, sizeof(float));
}

static gk_status prepare(void *opaque, const gk_capacity *capacity, void **out, gk_error *err) {
    const gk_cpu_weights *weights = opaque;
    gk_arena arena = {0};
    gk_cpu_session *session = alloc_aligned(&arena, 1, sizeof *session);
    if (!session)
        return gk_fail_memory(err);
    session->arena = arena;
    session->program = weights->program;
    session->kernels = weights->kernels;
    session->capacity = *capacity;
    session->team.size = GK_MAX(1, capacity->threads);
    int processors = gk_usable_processors();
    session->team.running = GK_MIN(session->team.size, processors);
    session->team.shares = gk_cpu_alloc(session, (size_t)session->team.size, sizeof(gk_counter));
    session->scratch = gk_cpu_alloc(session, (size_t)session->team.size, sizeof(gk_cpu_scratch));
    if (session->scratch) {
        prepare_buffers(session);
        gk_cpu_prepare_linear(session);
        gk_cpu_prepare_attend(session);
    }
    if (session->arena.failed) {
        release(session);
        return gk_fail_memory(err);
    }
    *out = session;
    return GK_OK;
}

/* ---- Running */

typedef struct run_job {
    const gk_cpu_session *session;
    const gk_batch *batch;
} run_job;

static void embed(const run_job *job, gk_worker *worker, const gk_embed_step *step) {
    for (int token = gk_first_task(worker, job->batch->count); token >= 0; token = gk_next_task(worker)) {
        float *row = gk_cpu_row(job->session, GK_BUF_RESIDUAL, token),
              *position = job->session->scratch[worker->id].row;
        gk_decode_row(&step->tokens, job->batch->tokens[token], row);
        if (!step->positions.data)
            continue;
        gk_decode_row(&step->positions, job->batch->position + token, position);
        for (int64_t i = 0; i < step->positions.cols; i++)
            row[i] += position[i];
    }
}

static void run_steps(gk_worker *worker, void *argument) {
    const run_job *job = argument;
    const gk_attend_step *previous = NULL;
    for (int i = job->batch->first_step; i < job->batch->end_step; i++) {
        const gk_step *step = &job->session->program->steps[i];
        switch (step->kind) {
        case GK_STEP_EMBED: embed(job, worker, &step->embed); break;
        case GK_STEP_LINEAR: gk_cpu_linear(job->session, worker, job->batch, &step->linear); break;
        case GK_STEP_ATTEND:
            gk_cpu_attend(job->session, worker, job->batch, i, previous);
            previous = &step->attend;
            break;
        }
    }
}

static gk_status run(void *opaque, const gk_batch *batch, gk_error *err) {
    (void)err;
    gk_cpu_session *session = opaque;
    gk_team_run(&session->team, run_steps, &(run_job){session, batch});
    return GK_OK;
}

static size_t rows_bytes(const gk_cpu_session *session, gk_buffer buffer, int count) {
    return (size_t)count * (size_t)session->program->width[buffer] * sizeof(float);
}

static gk_status read_rows(void *session, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err) {
    (void)err;
    if (count > 0)
        memcpy(dst, gk_cpu_row(session, buffer, first_row), rows_bytes(session, buffer, count));
    return GK_OK;
}

static gk_status write_rows(void *session, gk_buffer buffer, int first_row, int count, const float *src,
                            gk_error *err) {
    (void)err;
    if (count > 0)
        memcpy(gk_cpu_row(session, buffer, first_row), src, rows_bytes(session, buffer, count));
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
    int64_t width = job->session->program->width[GK_BUF_LOGITS];
    for (int i = gk_first_task(worker, job->count); i >= 0; i = gk_next_task(worker)) {
        const float *logits = gk_cpu_row(job->session, GK_BUF_LOGITS, i);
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
    .release = release,
    .run = run,
    .read = read_rows,
    .write = write_rows,
    .score = score,
};
