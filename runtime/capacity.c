/* How large a context is by default, and whether memory has room for it, worked out before anything is allocated. */
#include <strings.h>

#include "base/system.h"
#include "runtime/model.h"

enum {
    DEFAULT_LENGTH = 4096,
    EXPERT_BATCH = 512,
    /* Logits come a slice at a time: enough rows to multiply at full speed, in a bounded size. */
    HOST_SLICE_BYTES = 16 << 20,
    GPU_SLICE_BYTES = 64 << 20,
    SLICE_ROW_MULTIPLE = 16,
    LEAST_SLICE_ROWS = 24, /* Whole tiles of every CPU kernel. */
};

uint64_t gk_context_length_for(const gk_hparams *h, uint64_t wanted) {
    uint64_t length = wanted ? wanted : GK_MIN(h->context, DEFAULT_LENGTH);
    return h->arch->positions == GK_POSITIONS_LEARNED ? GK_MIN(length, h->context) : length;
}

/* An expert gets few of a batch's tokens, and products with few tokens are slow. */
static int default_batch(const gk_hparams *h, const gk_backend *backend) {
    return h->experts.count ? GK_MAX(backend->batch, EXPERT_BATCH) : backend->batch;
}

/* For each number in a row of a state. The scalar back end holds all in F32. */
static double number_bytes(const gk_step *step, const gk_capacity *capacity, const gk_backend *backend) {
    if (step->kind != GK_STEP_ATTEND || backend == &gk_scalar_backend)
        return sizeof(float);
    double keys = step->attend.head_size, values = gk_head_value_size(&step->attend);
    double rounded =
        backend->features & GK_FEATURE_Q8_CACHE ? keys * capacity->q8_keys + values * capacity->q8_values : 0;
    return sizeof(uint16_t) - (1 - (double)sizeof(uint16_t) / GK_CACHE_BLOCK) * rounded / (keys + values);
}

/* Those that cannot be rewound count once more for each snapshot. */
static double state_bytes(const gk_program *program, const gk_capacity *capacity, const gk_backend *backend,
                          int snapshots) {
    double bytes = 0;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++) {
        gk_state state = gk_step_state(step, capacity);
        bytes += (double)state.width * (double)state.length * number_bytes(step, capacity, backend) *
                 (state.kind == GK_STATE_CACHE ? 1 : 1 + snapshots);
    }
    return bytes;
}

uint64_t gk_cache_bytes(const gk_hparams *h, uint64_t length) {
    gk_arena arena = {0};
    gk_program program = {0};
    gk_error err;
    gk_capacity capacity = {.context = (int)GK_MIN(length, INT32_MAX), .batch = default_batch(h, &gk_cpu_backend)};
    double bytes =
        gk_lower_states(&arena, h, &program, &err) == GK_OK ? state_bytes(&program, &capacity, &gk_cpu_backend, 0) : 0;
    gk_arena_free(&arena);
    return (uint64_t)GK_MIN(bytes, 0x1p62);
}

static gk_status read_cache_type(const char *name, bool *q8, gk_error *err) {
    *q8 = name && strcasecmp(name, "q8_0") == 0;
    if (name && !*q8 && strcasecmp(name, "f16") != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "a cache cannot be of the type '%s'; use f16 or q8_0", name);
    return GK_OK;
}

gk_status gk_model_capacity(const gk_model *model, const gk_context_options *options, gk_capacity *out, gk_error *err) {
    gk_context_options wanted = options ? *options : (gk_context_options){0};
    const gk_hparams *h = &model->hparams;
    if (wanted.length == GK_TRAINED_LENGTH)
        wanted.length = (int)h->context;
    if (wanted.length < 0 || wanted.batch < 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "a context's length and batch size cannot be negative");
    int length = (int)gk_context_length_for(h, (uint64_t)wanted.length);

    const gk_backend *last = gk_last_piece(model)->target.backend;
    int batch = GK_MIN(wanted.batch ? wanted.batch : default_batch(h, gk_model_target(model)->backend), length);
    batch = h->arch->encoder ? length : batch; /* Its tokens see later ones, so a text cannot be cut. */
    int rows = (int)((last->memory_needed ? GPU_SLICE_BYTES : HOST_SLICE_BYTES) / sizeof(float) / h->vocab);
    rows = GK_MAX(rows - rows % SLICE_ROW_MULTIPLE, LEAST_SLICE_ROWS);
    *out = (gk_capacity){
        .context = length, .batch = batch, .outputs = GK_MIN(rows, batch), .threads = gk_thread_count(wanted.threads)};
    GK_TRY(read_cache_type(wanted.key_type, &out->q8_keys, err));
    return read_cache_type(wanted.value_type, &out->q8_values, err);
}

static double piece_state_bytes(const gk_piece *piece, const gk_capacity *capacity, int snapshots) {
    return state_bytes(&piece->program, capacity, piece->target.backend, snapshots);
}

uint64_t gk_model_cache_bytes(const gk_model *model, const gk_capacity *capacity) {
    double bytes = 0;
    for (int i = 0; i < model->piece_count; i++)
        bytes += piece_state_bytes(&model->pieces[i], capacity, 0);
    return (uint64_t)GK_MIN(bytes, 0x1p63);
}

double gk_model_bytes_per_token(const gk_model *model) {
    const gk_program *program = &model->program;
    double bytes = 0;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        for (int i = 0; step->kind == GK_STEP_LINEAR && i < step->linear.matrix_count; i++) {
            const gk_matrix *matrix = &step->linear.matrix[i];
            bytes += (double)gk_row_bytes(matrix->type, matrix->cols) * (double)matrix->rows *
                     GK_MAX(step->linear.stack.uses, 1);
        }
    return bytes;
}

static bool has_own_memory(const gk_target *target) {
    return target->backend->memory_needed && target->device.memory > 0;
}

uint64_t gk_model_needs(const gk_model *model, const gk_target *target, const gk_capacity *capacity) {
    /* Mapped weights are not counted: they can be paged out, so a model larger than memory is only slow. */
    double bytes = has_own_memory(target) ? 0 : (double)model->pinned_bytes;
    for (const gk_piece *piece = model->pieces; piece < model->pieces + model->piece_count; piece++) {
        if (has_own_memory(&piece->target) != has_own_memory(target))
            continue;
        if (has_own_memory(target)) {
            bytes += (double)target->backend->memory_needed(target->index, &piece->program, capacity);
            continue;
        }
        bytes += piece_state_bytes(piece, capacity, GK_SNAPSHOTS);
        for (int i = 0; i < GK_BUF_COUNT; i++)
            bytes += 4.0 * (double)piece->program.width[i] * (i == GK_BUF_LOGITS ? capacity->outputs : capacity->batch);
    }
    return (uint64_t)GK_MIN(bytes, 0x1p63);
}

bool gk_model_fits(const gk_model *model, const gk_target *target, const gk_capacity *capacity) {
    return gk_model_needs(model, target, capacity) <=
           (has_own_memory(target) ? target->device.free_memory : gk_usable_memory());
}

/* 0 if none fits. */
static int longest_that_fits(const gk_model *model, const gk_piece *piece, const gk_capacity *wanted) {
    int fits = 0;
    for (int too_long = wanted->context; too_long - fits > 1;) {
        int length = fits + (too_long - fits) / 2;
        gk_capacity trial = *wanted;
        trial.context = length;
        trial.batch = GK_MIN(wanted->batch, length);
        trial.outputs = GK_MIN(wanted->outputs, length);
        *(gk_model_fits(model, &piece->target, &trial) ? &fits : &too_long) = length;
    }
    return fits;
}

gk_status gk_model_check_room(const gk_model *model, const gk_capacity *capacity, gk_error *err) {
    for (const gk_piece *piece = model->pieces; piece < model->pieces + model->piece_count; piece++) {
        if (gk_model_fits(model, &piece->target, capacity))
            continue;
        int longest = longest_that_fits(model, piece, capacity);
        if (longest == 0)
            return gk_fail(err, GK_ERR_MEMORY,
                           "%s: the weights leave no memory for a context on %s; use a smaller model",
                           model->plan->path, piece->target.device.name);
        return gk_fail(
            err, GK_ERR_MEMORY,
            "%s: a context of %d tokens, with %s of cache, does not fit in memory on %s; a context length of %d would",
            model->plan->path, capacity->context, gk_format_bytes(gk_model_cache_bytes(model, capacity)).text,
            piece->target.device.name, longest);
    }
    return GK_OK;
}
