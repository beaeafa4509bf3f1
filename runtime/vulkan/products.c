/* Recording the steps that read matrices, and choosing their kernels. */
#include "runtime/vulkan/record.h"

enum {
    READ_COST = 4,    /* Fetching a weight for one token takes about as long as this many multiplications. */
    SLICES = 16,      /* The most that a matvec workgroup has. */
    WORDS_AHEAD = 40, /* Of weights, in a thread's registers. */
    TEAMS = 2,        /* Subgroups along each side of a cooperative tile. */
    MAX_USES = 8192,  /* Of a stack by the tokens of one dispatch, which keeps its count of tiles in bounds. */
};

static uint32_t units_of(const gk_matrix *matrix) {
    return (uint32_t)gk_vk_ceil_div((uint64_t)matrix->cols, GK_VK_UNIT);
}

static uint32_t uses_of(const gk_linear_step *step) {
    return (uint32_t)GK_MAX(step->stack.uses, 1);
}

/* How many different inputs a token has. */
static uint32_t sources_of(const gk_linear_step *step) {
    return step->stack.input_stride ? uses_of(step) : 1;
}

static bool is_cooperative(const gk_vk_weights *weights, const gk_linear_step *step) {
    return weights->pool.device->limits.matrices && !gk_rounding_sways_routes(weights->program, step);
}

/* Cooperative matrices take each in F16, followed by its factor. */
static uint32_t source_chunks(const gk_vk_weights *weights, const gk_linear_step *step) {
    uint32_t units = units_of(step->matrix);
    return (is_cooperative(weights, step) ? 2 * (units + 1) : 4 * units) * GK_VK_UNIT / GK_VK_CHUNK;
}

uint64_t gk_vk_prepared_bytes(const gk_vk_weights *weights, const gk_linear_step *step) {
    return (uint64_t)sources_of(step) * source_chunks(weights, step) * GK_VK_CHUNK;
}

/* At worst every job is a tile of its own. */
uint64_t gk_vk_schedule_bytes(const gk_linear_step *step) {
    return step->stack.matrices ? 4 * sizeof(uint32_t) * uses_of(step) : 0;
}

static void use_product(const gk_vk_slice *s, const gk_vk_product *product, gk_vk_dispatch *d) {
    const gk_matrix *matrix = product->bundle.matrices;
    const gk_vk_layout *layout = gk_vk_layout_of(matrix->type);
    const uint32_t constants[] = {matrix->type->id, layout->low_bits, layout->high_bits,
                                  layout->words,    layout->supers,   layout->zero};
    memcpy(d->kernel.constants + 1, constants, sizeof constants);
    d->bindings[5] = s->session->weights->codebooks[matrix->type->id];
    d->args.matrix.panel_stride = (uint32_t)(product->panels.stride / GK_VK_CHUNK);
    d->args.matrix.matrix_panels = (uint32_t)gk_vk_bundle_panels(&product->bundle);
    d->args.matrix.rows = (uint32_t)gk_vk_bundle_rows(&product->bundle);
    d->args.matrix.cols = (uint32_t)matrix->cols;
    d->args.matrix.affine_at = (uint32_t)gk_vk_affine_at(&product->bundle);
    d->args.matrix.finish = product->finish;
}

/* Binds up to `most` panels from `first`, and returns how many. */
static uint64_t bind_panels(const gk_vk_product *product, uint64_t first, uint64_t most, gk_vk_dispatch *d) {
    uint64_t count = GK_MIN(gk_vk_together(&product->panels, first, product->panels.rows), most);
    d->bindings[0] = gk_vk_rows(&product->panels, first, count);
    d->args.matrix.first_bound = (uint32_t)first;
    d->args.matrix.bound = (uint32_t)count;
    return count;
}

void gk_vk_record_embed(gk_vk_slice *s) {
    gk_buffer output = s->source->embed.output;
    gk_vk_dispatch d = {.kernel = {GK_VK_EMBED, {128}},
                        .bindings = {[1] = s->session->tokens, gk_vk_take_rows(s, output), s->step->constants},
                        .args.matrix = {.out_stride = gk_vk_row_floats(s, output), .first_token = s->first}};
    for (const gk_vk_product *p = s->step->products; p < s->step->products + s->step->product_count; p++) {
        use_product(s, p, &d);
        for (uint64_t first = 0; first < p->panels.rows;) {
            first += bind_panels(p, first, UINT64_MAX, &d);
            gk_vk_run(s->session->batches, &d, s->count, 1, 1);
        }
    }
}

/* ---- LINEAR */

static bool is_ragged(const gk_linear_step *step) {
    return step->matrix[0].cols % 4 != 0 || step->stack.input_stride % 4 != 0;
}

static gk_vk_kernel choose_matvec(const gk_vk_device *device, const gk_linear_step *step,
                                  const gk_vk_product *product) {
    const gk_matrix *matrix = product->bundle.matrices;
    uint32_t words = gk_vk_layout_of(matrix->type)->words, units = units_of(matrix);
    bool dots = device->limits.dot, is_float = matrix->type->block_len == 1;
    uint32_t window = (dots ? GK_VK_MATVEC_DOT_ROOM : GK_VK_MATVEC_ROOM) / (dots && !is_float ? 8 : 16);
    uint32_t threads = gk_vk_threads_for(device, (uint64_t)GK_VK_PANEL * GK_MIN(units, SLICES));
    uint32_t slices = threads / GK_VK_PANEL, depth = 1;
    /* Loading ahead takes registers, which only large devices have to spare. */
    uint32_t most_words = device->is_mobile || gk_vk_is_software(device) ? 0 : WORDS_AHEAD;
    while (depth < 4 && depth * slices < GK_MIN(units, window) && 2 * depth * words <= most_words)
        depth *= 2;
    bool normed = step->norm.kind != GK_NORM_NONE;
    return (gk_vk_kernel){dots ? GK_VK_MATVEC_DOT : GK_VK_MATVEC,
                          {threads, [7] = is_ragged(step), normed, depth,
                           normed && (step->norm.kind == GK_NORM_LAYER || step->norm.bias)}};
}

typedef struct tiling {
    gk_vk_kernel kernel;
    uint32_t rows, jobs, speed; /* `speed` is relative to plain arithmetic. */
} tiling;

static tiling choose_tiling(const gk_vk_slice *s) {
    const gk_vk_device *device = s->device;
    const gk_linear_step *step = &s->source->linear;
    if (!is_cooperative(s->session->weights, step)) {
        /* Squares of 8 need about a hundred registers a thread, which the GPUs of phones lack. */
        uint32_t square = device->is_mobile || device->limits.shared < 32 << 10 || step->stack.routed ? 4 : 8;
        return (tiling){{square == 4 ? GK_VK_MATMUL4 : GK_VK_MATMUL8, {GK_VK_ROW_LANES * GK_VK_TOKEN_LANES}},
                        square * GK_VK_ROW_LANES,
                        square * GK_VK_TOKEN_LANES,
                        1};
    }
    uint32_t threads = TEAMS * TEAMS * device->subgroup, least = TEAMS * device->matrix_side;
    uint32_t rows = GK_MIN(threads, 128), jobs = GK_MIN(rows, device->limits.shared < 48 << 10 ? 64 : 128);
    /* With few jobs to a matrix, smaller tiles waste less. Routing is uneven, so allow for more than the mean. */
    uint32_t each = s->count * uses_of(step) / (uint32_t)GK_MAX(step->stack.matrices, 1);
    each += step->stack.routed ? each / 2 : 0;
    while (jobs > least && each <= jobs / 2)
        jobs /= 2;
    /* They also keep more processors busy. */
    uint64_t tiles =
        gk_vk_ceil_div(s->step->products[0].panels.rows * GK_VK_PANEL, rows) * gk_vk_ceil_div(GK_MAX(each, 1), jobs);
    for (; 4 * tiles < 3 * (uint64_t)device->processors && GK_MAX(rows, jobs) > least; tiles *= 2) {
        if (jobs >= rows)
            jobs /= 2;
        else
            rows /= 2;
    }
    return (tiling){
        {GK_VK_MATMUL_COOPERATIVE, {threads, [7] = rows, jobs, TEAMS}}, rows, jobs, GK_VK_COOPERATIVE_SPEED};
}

/* Binds only the columns that a product writes, so that one token's products need not wait for each other. */
static void bind_output(const gk_vk_slice *s, gk_vk_view rows, const gk_vk_product *product, gk_vk_dispatch *d) {
    struct gk_vk_matrix_args *args = &d->args.matrix;
    uint64_t skipped = product->out_at * sizeof(float) / GK_VK_ALIGNMENT * GK_VK_ALIGNMENT;
    uint64_t end = (uint64_t)(s->count - 1) * args->out_stride + (uint64_t)(args->uses - 1) * args->out_use_stride +
                   product->out_at + args->rows / (product->bundle.alternates ? 2 : 1);
    d->bindings[2] = gk_vk_part(rows, skipped, end * sizeof(float) - skipped);
    args->out_at = product->out_at - (uint32_t)(skipped / sizeof(float));
}

/* Workgroups take `tile_panels` each. `across` and `deep` are their other two counts, and `passes` is how often they
 * multiply by a weight of one matrix, all told. */
static void run_product(const gk_vk_slice *s, const gk_vk_product *product, gk_vk_dispatch *d, uint64_t tile_panels,
                        uint64_t across, uint64_t deep, uint64_t passes) {
    struct gk_vk_matrix_args *args = &d->args.matrix;
    uint64_t panel_work = passes * GK_VK_PANEL * args->cols,
             most = gk_vk_affordable(s->device, panel_work, tile_panels);
    for (uint64_t first = 0, count; first < product->panels.rows; first += count) {
        /* Only the device knows which of a stack's panels are wanted, so every choice is tried against those bound. */
        count = bind_panels(product, first, args->stack ? UINT64_MAX : most, d);
        uint64_t end = args->stack ? args->matrix_panels : first + count;
        for (uint64_t panel = args->stack ? 0 : first, taken; panel < end; panel += taken) {
            taken = GK_MIN(end - panel, GK_MIN(most, GK_VK_MAX_PIECE_ROWS));
            args->first_panel = (uint32_t)panel;
            d->work = taken * panel_work;
            gk_vk_run(s->session->batches, d, across, gk_vk_ceil_div(taken, tile_panels), deep);
        }
    }
}

/* Norms the inputs, sorts a stack's jobs, and leaves `d` bound to the results. */
static void prepare_tiles(const gk_vk_slice *s, tiling tile, gk_vk_dispatch *d) {
    const gk_linear_step *step = &s->source->linear;
    struct gk_vk_matrix_args *args = &d->args.matrix;
    uint32_t jobs = s->count * args->uses, used = GK_MIN(args->matrices, jobs);
    args->tile_jobs = tile.jobs;
    args->tiles = used + (jobs - used) / tile.jobs;
    gk_vk_dispatch prepare = *d,
                   sort = {{GK_VK_SORT, {gk_vk_threads_for(s->device, GK_VK_MAX_THREADS)}}, .args = d->args};
    prepare.kernel = (gk_vk_kernel){GK_VK_PREPARE,
                                    {gk_vk_threads_for(s->device, args->cols / 16), [7] = is_ragged(step),
                                     step->norm.kind != GK_NORM_NONE, is_cooperative(s->session->weights, step)}};
    prepare.bindings[0] = d->bindings[1];
    prepare.bindings[2] = d->bindings[1] = s->session->prepared;
    gk_vk_run(s->session->batches, &prepare, s->count, sources_of(step), 1);
    if (args->stack) {
        sort.bindings[0] = step->stack.routed ? d->bindings[4] : prepare.bindings[1];
        sort.bindings[1] = d->bindings[4] = s->session->schedule;
        gk_vk_run(s->session->batches, &sort, 1, 1, 1);
    }
    d->kernel = tile.kernel;
}

void gk_vk_record_linear(gk_vk_slice *s) {
    const gk_linear_step *step = &s->source->linear;
    gk_vk_session *session = s->session;
    s->count = (uint32_t)GK_MIN(s->count, session->prepared.size / gk_vk_prepared_bytes(session->weights, step));
    if (step->stack.matrices)
        s->count = (uint32_t)GK_MIN(GK_MIN(s->count, GK_MAX(MAX_USES / uses_of(step), 1)),
                                    session->schedule.size / gk_vk_schedule_bytes(step));
    gk_vk_dispatch d = {.bindings = {[1] = gk_vk_take_rows(s, step->input), [3] = s->step->constants}};
    if (step->stack.routed)
        d.bindings[4] = gk_vk_take_rows(s, GK_BUF_ROUTES);
    gk_vk_view outputs = gk_vk_take_rows(s, step->output);
    d.args.matrix = (struct gk_vk_matrix_args){
        .cols = (uint32_t)step->matrix[0].cols,
        .stack = step->stack.routed     ? GK_VK_ROUTED
                 : step->stack.matrices ? GK_VK_IN_ORDER
                                        : GK_VK_NO_STACK,
        .matrices = (uint32_t)GK_MAX(step->stack.matrices, 1),
        .uses = uses_of(step),
        .tokens = s->count,
        .routes_stride = gk_vk_row_floats(s, GK_BUF_ROUTES),
        .in_stride = gk_vk_row_floats(s, step->input),
        .in_use_stride = (uint32_t)step->stack.input_stride,
        .prepared_stride = sources_of(step) * source_chunks(session->weights, step),
        .prepared_use_stride = step->stack.input_stride ? source_chunks(session->weights, step) : 0,
        .out_stride = gk_vk_row_floats(s, step->output),
        .out_use_stride = (uint32_t)step->stack.output_stride,
        .norm = step->norm.kind,
        .norm_has_bias = step->norm.bias != NULL,
        .activation = step->activation,
        .eps = step->norm.eps,
        .scale = gk_or_one(step->scale),
        .clamp = step->clamp,
        .softcap = step->softcap,
    };

    bool few = s->count <= GK_VK_FEW_TOKENS;
    tiling tile = choose_tiling(s);
    if (!few)
        prepare_tiles(s, tile, &d);
    for (const gk_vk_product *p = s->step->products; p < s->step->products + s->step->product_count; p++) {
        if (few)
            d.kernel = choose_matvec(s->device, step, p);
        use_product(s, p, &d);
        bind_output(s, outputs, p, &d);
        uint64_t tiles = d.args.matrix.tiles, uses = uses_of(step);
        if (few)
            run_product(s, p, &d, 1, s->count, uses, s->count * uses * READ_COST);
        else
            run_product(s, p, &d, tile.rows / GK_VK_PANEL, tiles, 1, tiles * tile.jobs / tile.speed);
    }
}
