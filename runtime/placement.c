/* Sharing a program's steps out between the host and a GPU. Layers move whole, except that their experts may stay. */
#include "runtime/model.h"

typedef struct cutter {
    gk_model *model;
    const gk_target *host, *gpu;
    gk_step *steps; /* Room for the pieces' own copies. */
    bool *on_gpu;   /* By step. */
    unsigned lacking;
} cutter;

static int end_of_layer(const gk_program *program, int step) {
    int layer = program->steps[step].layer;
    while (step < program->step_count && program->steps[step].layer == layer)
        step++;
    return step;
}

static int start_of_layer(const gk_program *program, int step) {
    while (step > 0 && program->steps[step - 1].layer == program->steps[step].layer)
        step--;
    return step;
}

/* Where the layers start that end with `end` and cannot be parted, since they read one another's caches. */
static int start_of_group(const gk_program *program, int end) {
    int first = start_of_layer(program, end - 1);
    for (int i = end - 1; i >= first; i--)
        if (program->steps[i].kind == GK_STEP_ATTEND)
            first = GK_MIN(first, start_of_layer(program, i - program->steps[i].attend.cache_from));
    return first;
}

/* True if the GPU has the kernels. */
static bool offload(cutter *c, int first, int end) {
    unsigned lacking = gk_program_of(c->model->program.steps + first, end - first).needs & ~c->gpu->backend->features;
    c->lacking |= lacking;
    for (int i = first; i < end; i++)
        c->on_gpu[i] = !lacking;
    return !lacking;
}

/* The embedding goes with the first layer, and the output with the last. */
static void choose_layers(cutter *c, int wanted) {
    const gk_program *program = &c->model->program;
    int first_layer = end_of_layer(program, 0), output = gk_logits_step(program);
    for (int end = output, first; end > first_layer && wanted > 0; end = first) {
        first = start_of_group(program, end);
        int layers = program->steps[end - 1].layer - program->steps[first].layer + 1;
        if (layers > wanted)
            continue;
        wanted -= layers;
        c->model->gpu_layers += offload(c, first, end) ? layers : 0;
    }
    if (c->on_gpu[first_layer])
        offload(c, 0, first_layer);
    if (c->on_gpu[output - 1])
        offload(c, output, program->step_count);
}

static void keep_experts(cutter *c, int layers) {
    const gk_step *steps = c->model->program.steps;
    bool in_experts = false;
    for (int i = 0; i < c->model->program.step_count && steps[i].layer < layers; i++) {
        in_experts |= steps[i].kind == GK_STEP_LINEAR && steps[i].linear.stack.routed;
        c->model->cpu_expert_layers += steps[i].kind == GK_STEP_MIX && c->on_gpu[i];
        c->on_gpu[i] &= !in_experts;
        in_experts &= steps[i].kind != GK_STEP_MIX;
    }
}

/* Copies one device's steps to the next piece, unless it has none, and tells their legs. */
static void make_piece(cutter *c, bool on_gpu, gk_step **next) {
    gk_model *model = c->model;
    gk_step *first = *next;
    for (gk_leg *leg = model->legs; leg < model->legs + model->leg_count; leg++) {
        if (c->on_gpu[leg->first_step] != on_gpu)
            continue;
        leg->piece = model->piece_count;
        leg->first_own = (int)(*next - first);
        for (int i = leg->first_step; i < leg->end_step; i++) {
            gk_step *step = (*next)++;
            *step = model->program.steps[i];
            for (int passed = 1; step->kind == GK_STEP_ATTEND && passed <= model->program.steps[i].attend.cache_from;
                 passed++)
                step->attend.cache_from -= c->on_gpu[i - passed] != on_gpu;
        }
    }
    if (*next > first)
        model->pieces[model->piece_count++] =
            (gk_piece){.target = on_gpu ? *c->gpu : *c->host, .program = gk_program_of(first, (int)(*next - first))};
}

/* Going backwards, a buffer is live from a step that reads it up to one that writes it. */
static void find_carried(gk_model *model) {
    const gk_program *program = &model->program;
    unsigned live = 0;
    for (gk_leg *leg = model->legs + model->leg_count - 1; leg > model->legs; leg--) {
        for (const gk_step *step = program->steps + leg->end_step - 1; step >= program->steps + leg->first_step; step--)
            live = (live & ~(1u << gk_step_output(step))) | gk_step_inputs(step);
        leg->carried = live;
        for (int buffer = 0; buffer < GK_BUF_COUNT; buffer++)
            for (int i = 0; i < model->piece_count && live >> buffer & 1; i++)
                model->pieces[i].program.width[buffer] = program->width[buffer];
    }
}

static void cut(cutter *c, int layers, int cpu_expert_layers) {
    gk_model *model = c->model;
    int count = model->program.step_count;
    memset(c->on_gpu, 0, (size_t)count * sizeof *c->on_gpu);
    c->lacking = 0;
    model->gpu_layers = model->cpu_expert_layers = model->piece_count = model->leg_count = 0;
    choose_layers(c, layers);
    keep_experts(c, cpu_expert_layers);
    for (int i = 0; i < count; i++) {
        if (i == 0 || c->on_gpu[i] != c->on_gpu[i - 1])
            model->legs[model->leg_count++] = (gk_leg){.first_step = i};
        model->legs[model->leg_count - 1].end_step = i + 1;
    }
    gk_step *next = c->steps;
    make_piece(c, !c->on_gpu[count - 1], &next);
    make_piece(c, c->on_gpu[count - 1], &next);
    find_carried(model);
}

/* Each further context takes what the first does beyond the weights. Whoever asks for what fits has named no figure,
 * so a little is left for other programs. */
static bool fits(const cutter *c, const gk_capacity *capacity, int contexts) {
    if (c->model->gpu_layers == 0 || c->gpu->device.memory == 0)
        return true;
    uint64_t needed = gk_model_needs(c->model, c->gpu, capacity), room = c->gpu->device.free_memory;
    if (contexts > 1 && needed <= room) {
        const gk_capacity least = {.context = 1, .batch = 1, .outputs = 1};
        uint64_t weights = gk_model_needs(c->model, c->gpu, &least);
        weights -= GK_MIN(gk_model_cache_bytes(c->model, &least), weights);
        needed += (uint64_t)(contexts - 1) * (needed - GK_MIN(weights, needed));
    }
    return needed <= room - (contexts ? room / 32 : 0);
}

/* Experts leave the GPU before whole layers do, since a token reads few of them. */
static gk_status fit(cutter *c, const gk_model_options *options, int wanted, int experts, gk_error *err) {
    gk_model *model = c->model;
    gk_capacity capacity;
    GK_TRY(gk_model_capacity(model, options->context, &capacity, err));
    if (fits(c, &capacity, options->fit_contexts))
        return GK_OK;
    int layers = wanted;
    uint64_t needed = gk_model_needs(model, c->gpu, &capacity);
    do {
        if (options->fit_contexts && model->hparams.experts.count && experts < (int)model->hparams.layers)
            experts++;
        else
            layers--;
        cut(c, layers, experts);
    } while (!fits(c, &capacity, options->fit_contexts));
    if (layers == 0 && options->fit_contexts)
        gk_plan_note(model->plan, "%s has %s free, too little for a layer; running on the CPU", c->gpu->device.name,
                     gk_format_bytes(c->gpu->device.free_memory).text);
    if (options->fit_contexts)
        return GK_OK;
    return gk_fail(err, GK_ERR_MEMORY,
                   "%s: %d layers and a context of %d tokens need %s on %s, which has %s free; use a GPU layer count "
                   "of %d, or a shorter context length",
                   model->plan->path, wanted, capacity.context, gk_format_bytes(needed).text, c->gpu->device.name,
                   gk_format_bytes(c->gpu->device.free_memory).text, layers);
}

gk_status gk_model_place(gk_model *model, const gk_target *host, const gk_target *gpu, const gk_model_options *options,
                         gk_error *err) {
    gk_arena *arena = &model->plan->arena;
    size_t count = (size_t)model->program.step_count;
    cutter c = {.model = model,
                .host = host,
                .gpu = gpu,
                .steps = GK_NEW(arena, gk_step, count),
                .on_gpu = GK_NEW(arena, bool, count)};
    model->legs = GK_NEW(arena, gk_leg, count);
    GK_TRY(gk_arena_check(arena, err));
    int layers = (int)model->hparams.layers;
    int wanted = !gpu->backend ? 0 : options->gpu_layers > 0 ? GK_MIN(options->gpu_layers, layers) : layers;
    int experts = options->cpu_expert_layers < 0 ? layers : options->cpu_expert_layers;
    cut(&c, wanted, experts);
    if (c.lacking && model->gpu_layers < wanted)
        gk_plan_note(model->plan, "%s has no kernels for %s, so %d of the %d layers meant for it run on the CPU",
                     gpu->device.name, gk_feature_name(c.lacking), wanted - model->gpu_layers, wanted);
    return model->gpu_layers > 0 ? fit(&c, options, wanted, experts, err) : GK_OK;
}

void gk_model_refresh_pieces(gk_model *model) {
    for (const gk_leg *leg = model->legs; leg < model->legs + model->leg_count; leg++) {
        gk_step *own = (gk_step *)model->pieces[leg->piece].program.steps + leg->first_own;
        for (int i = leg->first_step; i < leg->end_step; i++, own++) {
            gk_step fresh = model->program.steps[i];
            if (fresh.kind == GK_STEP_ATTEND)
                fresh.attend.cache_from = own->attend.cache_from;
            *own = fresh;
        }
    }
}

const gk_target *gk_model_target(const gk_model *model) {
    return &(model->pieces[0].target.backend->memory_needed ? model->pieces : gk_last_piece(model))->target;
}
