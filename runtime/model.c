/* Loading a model: check the file, lower it, share the layers out between host and GPU, and hand them over. Every
 * refusal comes before the first weight is read. */
#include "runtime/model.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/system.h"
#include "format/gguf.h"
#include "model/adapter.h"

enum { HUGE_PAGE = 2 << 20, TENSOR_ALIGNMENT = 64 };

static gk_status override_rope(gk_hparams *hparams, const gk_model_options *options, gk_error *err) {
    float base = options->rope_freq_base, scale = options->rope_freq_scale;
    if (!isfinite(base) || !isfinite(scale) || base < 0 || scale < 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "the RoPE base and scale must be positive numbers");
    if (base > 0)
        hparams->rope_base = base;
    if (scale > 0)
        hparams->rope_factor = 1 / scale;
    return GK_OK;
}

/* Leaves `gpu` without a back end if none is to be used. */
static gk_status choose_devices(gk_plan *plan, const gk_model_options *options, gk_target *host, gk_target *gpu,
                                gk_error *err) {
    GK_TRY(gk_find_device("cpu", host, err));
    if (options->device) {
        gk_target named;
        GK_TRY(gk_find_device(options->device, &named, err));
        *(named.backend->memory_needed ? gpu : host) = named;
    } else if (options->gpu_layers != 0 || options->fit_contexts > 0) {
        gk_error why;
        if (gk_find_gpu(gpu, &why) != GK_OK)
            gk_plan_note(plan, "%s; running on the CPU", why.message);
    }
    return GK_OK;
}

typedef bool tensor_filter(const gk_model *model, const gk_tensor *tensor);

static bool looks_up(const gk_program *program, const void *data) {
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->kind == GK_STEP_EMBED && (step->embed.tokens.data == data || step->embed.positions.data == data))
            return true;
    return false;
}

static bool multiplies(const gk_program *program, const void *data) {
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        for (int i = 0; step->kind == GK_STEP_LINEAR && i < step->linear.matrix_count; i++)
            if (step->linear.matrix[i].data == data)
                return true;
    return false;
}

/* Vectors are too small to be worth telling apart. */
static bool host_reads(const gk_model *model, const gk_tensor *tensor) {
    bool only_gpu = false;
    for (const gk_piece *piece = model->pieces; model->gpu_layers && piece < model->pieces + model->piece_count;
         piece++) {
        const void *data = gk_tensor_data(tensor);
        if (!looks_up(&piece->program, data) && !multiplies(&piece->program, data))
            continue;
        if (!piece->target.backend->memory_needed)
            return true;
        only_gpu = true;
    }
    gk_slot slot;
    return !only_gpu && gk_slot_parse(tensor->name, &slot) && slot.layer < (int)model->hparams.layers;
}

static bool needs_reading(const gk_model *model, const gk_tensor *tensor) {
    (void)model;
    const void *data = gk_tensor_data(tensor);
    return !data || (uintptr_t)data % GK_GGUF_ALIGNMENT != 0;
}

static uint64_t bytes_of(const gk_model *model, tensor_filter *wanted) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < model->plan->tensor_count; i++)
        if (wanted(model, &model->plan->tensors[i]))
            bytes += gk_align_up(gk_tensor_bytes(&model->plan->tensors[i]), TENSOR_ALIGNMENT);
    return bytes;
}

static gk_status pin(gk_model *model, uint64_t bytes, const char *advice, gk_error *err) {
    model->pinned_bytes += bytes;
    if (model->pinned_bytes > gk_usable_memory())
        return gk_fail(err, GK_ERR_MEMORY, "%s: %s of weights do not fit in memory; %s", model->plan->path,
                       gk_format_bytes(model->pinned_bytes).text, advice);
    return GK_OK;
}

static void advise_huge_pages(const void *start, size_t size) {
#ifdef MADV_HUGEPAGE
    madvise((void *)start, size, MADV_HUGEPAGE);
#else
    (void)start, (void)size;
#endif
}

/* Reads tensors into private memory, makes the plan point there, and lowers it afresh. */
static gk_status read_weights(gk_model *model, tensor_filter *wanted, gk_error *err) {
    gk_plan *plan = model->plan;
    size_t size = gk_align_up(bytes_of(model, wanted), HUGE_PAGE);
    char *next = size ? aligned_alloc(HUGE_PAGE, size) : NULL;
    if (size && (!next || !gk_arena_defer(&plan->arena, free, next)))
        return gk_fail_memory(err);
    advise_huge_pages(next, size);
    for (gk_tensor *tensor = plan->tensors; next && tensor < plan->tensors + plan->tensor_count; tensor++) {
        if (!wanted(model, tensor))
            continue;
        GK_TRY(gk_tensor_read(tensor, 0, gk_tensor_rows(tensor), next, err));
        tensor->read = NULL;
        tensor->source = NULL;
        tensor->state = next;
        next += gk_align_up(gk_tensor_bytes(tensor), TENSOR_ALIGNMENT);
    }
    return gk_lower(plan, &model->hparams, &model->updates, &model->program, err);
}

/* A table's rows are read a few at a time, unless it is the output matrix too. */
static bool host_streams(const gk_model *model, const gk_tensor *tensor) {
    const void *data = gk_tensor_data(tensor);
    return tensor->source && host_reads(model, tensor) &&
           (!looks_up(&model->program, data) || multiplies(&model->program, data));
}

/* Decoding is quicker from huge pages. Linux uses them as it reads a file in, if the file system can. Where weights
 * would be evicted, each would cost that much more to read again. */
static void ask_for_huge_pages(const gk_model *model) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    bool fits = bytes_of(model, host_streams) < gk_usable_memory() / 4 * 3;
    for (size_t i = 0; fits && i < model->plan->tensor_count; i++) {
        const gk_tensor *tensor = &model->plan->tensors[i];
        const char *data = gk_tensor_data(tensor);
        size_t before = (uintptr_t)data % page;
        if (host_streams(model, tensor))
            advise_huge_pages(data - before, before + gk_tensor_bytes(tensor));
    }
}

static void lock_weights(const gk_model *model) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < model->plan->tensor_count; i++) {
        const gk_tensor *tensor = &model->plan->tensors[i];
        const char *data = gk_tensor_data(tensor);
        size_t before = (uintptr_t)data % page;
        if (host_reads(model, tensor) && mlock(data - before, before + gk_tensor_bytes(tensor)) != 0) {
            gk_plan_note(model->plan, "cannot lock all %s of weights in memory (%s); raise `ulimit -l`",
                         gk_format_bytes(model->pinned_bytes).text, strerror(errno));
            return;
        }
    }
}

static gk_status place_weights(gk_model *model, const gk_model_options *options, gk_error *err) {
    gk_target host, gpu = {0};
    GK_TRY(choose_devices(model->plan, options, &host, &gpu, err));
    GK_TRY(gk_model_place(model, &host, &gpu, options, err));
    if (options->no_mmap || options->mlock)
        GK_TRY(pin(model, bytes_of(model, host_reads), "let them be mapped and unlocked", err));
    if (options->no_mmap) {
        GK_TRY(read_weights(model, host_reads, err));
        gk_model_refresh_pieces(model);
    }
    ask_for_huge_pages(model);
    if (options->mlock)
        lock_weights(model);
    return GK_OK;
}

gk_status gk_check_weights_run(const gk_plan *plan, gk_hparams *hparams, gk_error *err) {
    gk_hparams read;
    GK_TRY(gk_hparams_read(plan, &read, err));
    GK_TRY(gk_arch_check_tensors(plan, &read, err));
    *hparams = read;
    for (const gk_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->tensor_count; tensor++)
        if (!tensor->type->decode && !tensor->type->retired)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: tensor %.*s has type %s, which ggkit can list and copy but not run; use a model in "
                           "F16 or in one of the quantized types",
                           plan->path, GK_STR_ARG(tensor->name), tensor->type->name);
    return GK_OK;
}

gk_status gk_check_tokenizer_runs(const gk_plan *plan, gk_error *err) {
    gk_tokenizer *tokenizer;
    GK_TRY(gk_tokenizer_create(plan, &tokenizer, err));
    gk_tokenizer_free(tokenizer);
    return GK_OK;
}

static gk_status load(gk_model *model, const gk_model_options *options, gk_adapter_opener *open, gk_error *err) {
    if (gk_holds_adapter(model->plan))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it is a LoRA adapter, not a model; load its base with this adapter", model->plan->path);
    GK_TRY(gk_check_weights_run(model->plan, &model->hparams, err));
    GK_TRY(override_rope(&model->hparams, options, err));
    GK_TRY(gk_tokenizer_create(model->plan, &model->tokenizer, err));
    GK_TRY(gk_model_read_adapters(model, options, open, err));
    GK_TRY(pin(model, bytes_of(model, needs_reading), "write the model as a GGUF file first", err));
    GK_TRY(read_weights(model, needs_reading, err));
    GK_TRY(place_weights(model, options, err));
    for (gk_piece *piece = model->pieces; piece < model->pieces + model->piece_count; piece++) {
        void *weights = NULL;
        gk_status status = piece->target.backend->load(piece->target.index, &piece->program, &weights, err);
        GK_TRY(gk_error_within(err, status, model->plan->path));
        piece->weights = weights;
    }
    return gk_arena_check(&model->plan->arena, err);
}

static gk_status open_model(const char *path, gk_plan **plan, gk_error *err) {
    GK_TRY(gk_gguf_open(path, NULL, plan, err));
    const char *why_stale = gk_gguf_why_stale(*plan);
    return why_stale ? gk_fail(err, GK_ERR_UNSUPPORTED, "%s: %s; upgrade it first", path, why_stale) : GK_OK;
}

gk_status gk_model_load_with(const char *path, const gk_plan *source, const gk_model_options *options,
                             gk_adapter_opener *open, gk_model **out, gk_error *err) {
    static const gk_model_options defaults;
    *out = NULL;
    gk_model *model = calloc(1, sizeof *model);
    if (!model)
        return gk_fail_memory(err);
    gk_status status = source ? gk_plan_view(source, &model->plan, err) : open_model(path, &model->plan, err);
    if (status == GK_OK)
        status = load(model, options ? options : &defaults, open, err);
    if (status == GK_OK)
        *out = model;
    else
        gk_model_free(model);
    return status;
}

gk_status gk_model_load(const char *path, const gk_model_options *options, gk_model **out, gk_error *err) {
    *out = NULL;
    GK_REQUIRE(path);
    return gk_model_load_with(path, NULL, options, NULL, out, err);
}

gk_status gk_model_load_plan(const gk_plan *source, const gk_model_options *options, gk_model **out, gk_error *err) {
    return gk_model_load_with(NULL, source, options, NULL, out, err);
}

void gk_model_free(gk_model *model) {
    if (!model)
        return;
    for (int i = 0; i < model->piece_count; i++)
        if (model->pieces[i].weights)
            model->pieces[i].target.backend->unload(model->pieces[i].weights);
    gk_tokenizer_free(model->tokenizer);
    gk_plan_free(model->plan);
    free(model);
}

const gk_file *gk_model_file(const gk_model *model) {
    return model->plan;
}

const gk_tokenizer *gk_model_tokenizer(const gk_model *model) {
    return model->tokenizer;
}

int gk_model_vocab_size(const gk_model *model) {
    return (int)model->hparams.vocab;
}
