/* How large a context is by default, and whether memory has room for it, worked out before anything is allocated. */
#include "base/system.h"
#include "runtime/model.h"

enum {
    DEFAULT_LENGTH = 4096,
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

uint64_t gk_cache_bytes(const gk_hparams *h, uint32_t layers, uint64_t length) {
    double bytes = 2.0 * sizeof(uint16_t) * layers * h->kv_heads * h->head_size * (double)length;
    return (uint64_t)GK_MIN(bytes, 0x1p62);
}

gk_status gk_model_capacity(const gk_model *model, const gk_context_options *options, gk_capacity *out, gk_error *err) {
    gk_context_options wanted = options ? *options : (gk_context_options){0};
    const gk_hparams *h = &model->hparams;
    if (wanted.length < 0 || wanted.batch < 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "a context's length and batch size cannot be negative");
    int length = (int)gk_context_length_for(h, (uint64_t)wanted.length);

    const gk_backend *last = gk_last_piece(model)->target.backend;
    int batch = GK_MIN(wanted.batch ? wanted.batch : last->batch, length);
    int rows = (int)((last->memory_needed ? GPU_SLICE_BYTES : HOST_SLICE_BYTES) / sizeof(float) / h->vocab);
    rows = GK_MAX(rows - rows % SLICE_ROW_MULTIPLE, LEAST_SLICE_ROWS);
    *out = (gk_capacity){
        .context = length, .batch = batch, .outputs = GK_MIN(rows, batch), .threads = gk_thread_count(wanted.threads)};
    return GK_OK;
}

/* The scalar back end caches F32, and the others F16. */
static double cache_bytes(const gk_model *model, const gk_piece *piece, int length) {
    uint32_t layers = 0;
    for (int i = 0; i < piece->program.step_count; i++)
        layers += piece->program.steps[i].kind == GK_STEP_ATTEND;
    return (double)gk_cache_bytes(&model->hparams, layers, (uint64_t)length) *
           (piece->target.backend == &gk_scalar_backend ? 2 : 1);
}

uint64_t gk_model_cache_bytes(const gk_model *model, int length) {
    double bytes = 0;
    for (int i = 0; i < model->piece_count; i++)
        bytes += cache_bytes(model, &model->pieces[i], length);
    return (uint64_t)GK_MIN(bytes, 0x1p63);
}

bool gk_piece_fits(const gk_model *model, const gk_piece *piece, const gk_capacity *capacity) {
    const gk_target *target = &piece->target;
    if (target->backend->memory_needed && target->device.memory > 0)
        return target->backend->memory_needed(target->index, &piece->program, capacity) <= target->device.free_memory;
    /* Mapped weights are not counted: they can be paged out, so a model larger than memory is only slow. */
    double bytes = (double)model->pinned_bytes + cache_bytes(model, piece, capacity->context);
    for (int i = 0; i < GK_BUF_COUNT; i++)
        bytes += 4.0 * (double)piece->program.width[i] * (i == GK_BUF_LOGITS ? capacity->outputs : capacity->batch);
    return bytes <= (double)gk_usable_memory();
}

/* 0 if none fits. */
static int longest_that_fits(const gk_model *model, const gk_piece *piece, const gk_capacity *wanted) {
    int fits = 0;
    for (int too_long = wanted->context; too_long - fits > 1;) {
        int length = fits + (too_long - fits) / 2;
        gk_capacity trial = {.context = length,
                             .batch = GK_MIN(wanted->batch, length),
                             .outputs = GK_MIN(wanted->outputs, length),
                             .threads = wanted->threads};
        *(gk_piece_fits(model, piece, &trial) ? &fits : &too_long) = length;
    }
    return fits;
}

gk_status gk_model_check_room(const gk_model *model, const gk_capacity *capacity, gk_error *err) {
    for (const gk_piece *piece = model->pieces; piece < model->pieces + model->piece_count; piece++) {
        if (gk_piece_fits(model, piece, capacity))
            continue;
        int longest = longest_that_fits(model, piece, capacity);
        if (longest == 0)
            return gk_fail(err, GK_ERR_MEMORY,
                           "%s: the weights leave no memory for a context on %s; use a smaller model",
                           model->plan->path, piece->target.device.name);
        return gk_fail(
            err, GK_ERR_MEMORY,
            "%s: a context of %d tokens, with %s of cache, does not fit in memory on %s; a context length of %d would",
            model->plan->path, capacity->context, gk_format_bytes(gk_model_cache_bytes(model, capacity->context)).text,
            piece->target.device.name, longest);
    }
    return GK_OK;
}
