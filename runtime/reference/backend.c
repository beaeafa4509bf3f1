/* The scalar back end, which runs the reference. */
#include "runtime/reference/reference.h"

static gk_status run(void *session, const gk_batch *batch, gk_error *err) {
    static gk_reference_step *const kinds[GK_STEP_KINDS] = {
        [GK_STEP_EMBED] = gk_reference_embed,       [GK_STEP_LINEAR] = gk_reference_linear,
        [GK_STEP_MAP] = gk_reference_map,           [GK_STEP_ROUTE] = gk_reference_route,
        [GK_STEP_MIX] = gk_reference_mix,           [GK_STEP_ATTEND] = gk_reference_attend,
        [GK_STEP_CONVOLVE] = gk_reference_convolve, [GK_STEP_SCAN] = gk_reference_scan};
    (void)err;
    const gk_reference *r = session;
    const gk_step *steps = r->frame.program->steps;
    for (const gk_step *step = steps + batch->first_step; step < steps + batch->end_step; step++)
        kinds[step->kind](r, step, batch);
    return GK_OK;
}

static double state_size(const gk_step *step, const gk_capacity *capacity) {
    gk_state state = gk_step_state(step, capacity);
    return (double)state.width * (double)state.length * sizeof(float);
}

static gk_status prepare(void *weights, const gk_capacity *capacity, void **session, gk_error *err) {
    gk_reference *r = gk_frame_create(sizeof *r, weights, capacity, state_size);
    if (!r)
        return gk_fail_memory(err);
    int64_t widest = gk_program_widest(weights);
    r->scratch_len = GK_MAX(widest, capacity->context);
    r->scratch = gk_frame_alloc(&r->frame, (size_t)r->frame.capacity.threads, (size_t)r->scratch_len * sizeof(float));
    r->normed = gk_frame_alloc(&r->frame, (size_t)capacity->batch, (size_t)widest * sizeof(float));
    return gk_frame_finish(&r->frame, session, err);
}

/* The program itself serves as the weights. */
static gk_status load(int device, const gk_program *program, void **weights, gk_error *err) {
    (void)device, (void)err;
    *weights = (void *)program;
    return GK_OK;
}

static void unload(void *weights) {
    (void)weights;
}

static int list_devices(gk_device *devices, int capacity, gk_error *err) {
    (void)err;
    if (capacity < 1)
        return 0;
    devices[0] =
        (gk_device){.name = "scalar", .description = "the slow reference that defines the answer", .is_software = true};
    return 1;
}

const gk_backend gk_scalar_backend = {
    .abi = GK_BACKEND_ABI,
    .name = "scalar",
    .batch = 64,
    .list_devices = list_devices,
    .load = load,
    .unload = unload,
    .prepare = prepare,
    .release = gk_frame_release,
    .run = run,
    .read = gk_frame_read,
    .write = gk_frame_write,
    .features = GK_ALL_FEATURES,
    .save = gk_frame_save,
    .restore = gk_frame_restore,
};
