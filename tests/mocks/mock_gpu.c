/* A plug-in that passes the scalar back end off as a GPU, for testing offload and the self-test itself.
 * MOCK_MEMORY is its memory in bytes, and MOCK_FAULT names a mistake for it to make. */
#include <stdlib.h>

#include "base/arena.h"
#include "base/str.h"
#include "runtime/lower.h"

typedef struct weights {
    gk_arena arena;
    gk_program program; /* A copy, with the mistake in it. */
} weights;

static gk_backend backend;

static bool fault_is(const char *name) {
    const char *fault = getenv("MOCK_FAULT");
    return fault && strcmp(fault, name) == 0;
}

static int list_devices(gk_device *devices, int capacity, gk_error *err) {
    (void)capacity, (void)err;
    const char *memory = getenv("MOCK_MEMORY");
    uint64_t bytes = memory ? strtoull(memory, NULL, 10) : 1 << 30;
    devices[0] = (gk_device){.name = "cuda0",
                             .description = "a stand-in",
                             .memory = bytes,
                             .free_memory = bytes,
                             .is_gpu = true,
                             .is_software = fault_is("software")};
    return 1;
}

/* 1000 bytes for each step, and one for each position of each cache. */
static uint64_t memory_needed(int device, const gk_program *program, const gk_capacity *capacity) {
    (void)device;
    uint64_t bytes = 0;
    for (int i = 0; i < program->step_count; i++)
        bytes += 1000 + (program->steps[i].kind == GK_STEP_ATTEND ? (uint64_t)capacity->context : 0);
    return bytes;
}

static void spoil_linear(gk_arena *arena, gk_linear_step *step) {
    gk_matrix *last = &step->matrix[step->matrix_count - 1];
    if (fault_is("one weight") && last->type->id == GK_TYPE_Q4_0) {
        size_t size = (size_t)last->rows * gk_row_bytes(last->type, last->cols);
        uint8_t *copy = gk_arena_copy(arena, last->data, size);
        copy[size - 1] ^= 0x80;
        last->data = copy;
    }
    if (fault_is("no bias"))
        last->bias = NULL;
    if (fault_is("no epsilon"))
        step->norm.eps = 0;
    if (fault_is("no mean") && step->norm.kind == GK_NORM_LAYER)
        step->norm.kind = GK_NORM_RMS;
    if (fault_is("no clamp"))
        step->clamp = 0;
}

static void spoil_attention(gk_attend_step *step) {
    if (fault_is("other pairs") && step->rope == GK_ROPE_ADJACENT)
        step->rope = GK_ROPE_HALVES;
    if (fault_is("no alibi"))
        step->alibi = NULL;
    if (fault_is("scale"))
        step->scale *= 1.02f;
}

static void unload(void *state) {
    gk_arena_free(&((weights *)state)->arena);
    free(state);
}

static gk_status load(int device, const gk_program *program, void **out, gk_error *err) {
    (void)device;
    weights *w = calloc(1, sizeof *w);
    if (!w)
        return gk_fail_memory(err);
    gk_step *steps = gk_arena_copy(&w->arena, program->steps, (size_t)program->step_count * sizeof *steps);
    for (gk_step *step = steps; step < steps + program->step_count; step++)
        if (step->kind == GK_STEP_LINEAR)
            spoil_linear(&w->arena, &step->linear);
        else if (step->kind == GK_STEP_ATTEND)
            spoil_attention(&step->attend);
    w->program = gk_program_of(steps, program->step_count);
    *out = w;
    return GK_OK;
}

static gk_status prepare(void *state, const gk_capacity *capacity, void **session, gk_error *err) {
    return gk_scalar_backend.prepare(&((weights *)state)->program, capacity, session, err);
}

static gk_status run(void *session, const gk_batch *batch, gk_error *err) {
    if (fault_is("lost") && batch->position > 0)
        return gk_fail(err, GK_ERR_DEVICE, "the device was lost");
    gk_batch own = *batch;
    if (fault_is("skipped step") && own.end_step - own.first_step > 2)
        own.first_step++;
    return gk_scalar_backend.run(session, &own, err);
}

static gk_status score_wrongly(void *session, const int32_t *targets, int count, float *loss, gk_error *err) {
    (void)session, (void)targets, (void)err;
    memset(loss, 0, (size_t)count * sizeof *loss);
    return GK_OK;
}

const gk_backend *gk_plugin_backend(void) {
    backend = gk_scalar_backend;
    backend.abi += fault_is("abi");
    backend.name = "cuda";
    backend.features = fault_is("able") ? GK_ALL_FEATURES & ~GK_FEATURE_SAME_BITS : 0;
    backend.list_devices = list_devices;
    backend.memory_needed = memory_needed;
    backend.load = load;
    backend.unload = unload;
    backend.prepare = prepare;
    backend.run = run;
    backend.score = fault_is("score") ? score_wrongly : NULL;
    return &backend;
}
