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

static gk_program part_of(const gk_model *model, int first_step, int end_step) {
    return gk_program_of(model->program.steps + first_step, end_step - first_step);
}

/* Gives the steps to the last piece if it can take them too. */
static void place(gk_model *model, const gk_target *target, int first_step, int end_step) {
    gk_piece *last = model->piece_count ? &model->pieces[model->piece_count - 1] : NULL;
    if (last && last->target.backend == target->backend) {
        gk_program longer = part_of(model, last->first_step, end_step);
        if (!(longer.needs & ~target->backend->features)) {
            last->program = longer;
            return;
        }
    }
    model->pieces[model->piece_count++] =
        (gk_piece){.target = *target, .program = part_of(model, first_step, end_step), .first_step = first_step};
}

static int end_of_layer(const gk_program *program, int step) {
    int layer = program->steps[step].layer;
    while (step < program->step_count && program->steps[step].layer == layer)
        step++;
    return step;
}

static bool can_run(const gk_model *model, const gk_target *gpu, int first_step, unsigned *lacking) {
    if (!gpu->backend)
        return false;
    unsigned more =
        part_of(model, first_step, end_of_layer(&model->program, first_step)).needs & ~gpu->backend->features;
    *lacking |= more;
    return !more;
}

/* Gives the GPU those of the last `wanted` layers that it can run, and returns the features that kept any from it.
 * The embedding joins the GPU only when the first layer does. */
static unsigned cut(gk_model *model, const gk_target *host, const gk_target *gpu, int wanted) {
    const gk_program *program = &model->program;
    int layers = (int)model->hparams.layers;
    unsigned lacking = 0;
    bool on_gpu = wanted == layers && can_run(model, gpu, end_of_layer(program, 0), &lacking);
    model->gpu_layers = model->piece_count = 0;
    for (int first = 0, end; first < program->step_count; first = end) {
        int layer = program->steps[first].layer;
        bool is_layer = layer >= 0 && layer < layers;
        end = wanted ? end_of_layer(program, first) : program->step_count;
        on_gpu = (is_layer ? layer >= layers - wanted : on_gpu) && can_run(model, gpu, first, &lacking);
        model->gpu_layers += is_layer && on_gpu;
        place(model, on_gpu ? gpu : host, first, end);
    }
    return lacking;
}

const gk_target *gk_model_target(const gk_model *model) {
    const gk_piece *piece = gk_last_piece(model);
    while (piece > model->pieces && !piece->target.backend->memory_needed)
        piece--;
    return &piece->target;
}

/* Leaves `gpu` without a back end if none is to be used. */
static gk_status choose_devices(gk_plan *plan, const gk_model_options *options, gk_target *host, gk_target *gpu,
                                gk_error *err) {
    GK_TRY(gk_find_device("cpu", host, err));
    if (options->device) {
        gk_target named;
        GK_TRY(gk_find_device(options->device, &named, err));
        *(named.backend->memory_needed ? gpu : host) = named;
    } else if (options->gpu_layers != 0) {
        gk_error why;
        if (gk_find_gpu(gpu, &why) != GK_OK)
            gk_plan_note(plan, "%s; running on the CPU", why.message);
    }
    return GK_OK;
}

static gk_status refuse_offload(gk_model *model, const gk_target *host, const gk_target *gpu, int wanted,
                                const gk_capacity *capacity, gk_error *err) {
    int fits = wanted;
    uint64_t needed = gk_model_needs(model, gpu, capacity);
    do
        cut(model, host, gpu, --fits);
    while (fits > 0 && !gk_model_fits(model, gpu, capacity));
    return gk_fail(err, GK_ERR_MEMORY,
                   "%s: %d layers and a context of %d tokens need %s on %s, which has %s free; use a GPU layer count "
                   "of %d, or a shorter context length",
                   model->plan->path, wanted, capacity->context, gk_format_bytes(needed).text, gpu->device.name,
                   gk_format_bytes(gpu->device.free_memory).text, fits);
}

typedef bool tensor_filter(const gk_model *model, const gk_tensor *tensor);

static bool host_reads(const gk_model *model, const gk_tensor *tensor) {
    gk_slot slot;
    if (!gk_slot_parse(tensor->name, &slot) || slot.layer >= (int)model->hparams.layers)
        return false;
    const gk_piece *piece = gk_last_piece(model);
    while (slot.role != GK_ROLE_OUTPUT && piece->program.steps[0].layer > slot.layer)
        piece--;
    return !piece->target.backend->memory_needed;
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

/* Reads tensors into private memory, makes the plan point there, and lowers it afresh. */
static gk_status read_weights(gk_model *model, tensor_filter *wanted, gk_error *err) {
    gk_plan *plan = model->plan;
    size_t size = gk_align_up(bytes_of(model, wanted), HUGE_PAGE);
    char *next = size ? aligned_alloc(HUGE_PAGE, size) : NULL;
    if (size && (!next || !gk_arena_defer(&plan->arena, free, next)))
        return gk_fail_memory(err);
#ifdef MADV_HUGEPAGE
    madvise(next, size, MADV_HUGEPAGE);
#endif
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
    int layers = (int)model->hparams.layers;
    int gpu_layers = !gpu.backend ? 0 : options->gpu_layers > 0 ? GK_MIN(options->gpu_layers, layers) : layers;
    model->pieces = GK_NEW(&model->plan->arena, gk_piece, (size_t)layers + 2);
    GK_TRY(gk_arena_check(&model->plan->arena, err));
    unsigned lacking = cut(model, &host, &gpu, gpu_layers);
    if (lacking && model->gpu_layers < gpu_layers)
        gk_plan_note(model->plan, "%s has no kernels for %s, so %d of the %d layers meant for it run on the CPU",
                     gpu.device.name, model->updates.count ? "adapters" : gk_feature_name(lacking),
                     gpu_layers - model->gpu_layers, gpu_layers);

    gk_capacity capacity;
    if (model->gpu_layers > 0) {
        GK_TRY(gk_model_capacity(model, options->context, &capacity, err));
        if (gpu.device.memory > 0 && !gk_model_fits(model, &gpu, &capacity))
            return refuse_offload(model, &host, &gpu, gpu_layers, &capacity, err);
    }
    if (options->no_mmap || options->mlock)
        GK_TRY(pin(model, bytes_of(model, host_reads), "let them be mapped and unlocked", err));
    if (options->no_mmap) {
        GK_TRY(read_weights(model, host_reads, err));
        cut(model, &host, &gpu, gpu_layers);
    }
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
