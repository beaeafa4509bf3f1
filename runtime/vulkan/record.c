/* Turning steps into dispatches. A step is cut by tokens, rows or heads wherever one of its tables passes from one
 * buffer to the next, and wherever a dispatch would be too much work for one submission. */
#include "runtime/vulkan/session.h"

enum {
    MAX_TOKENS = 1024, /* In one dispatch, which keeps its count of workgroups in bounds. */
    READ_COST = 4,     /* Fetching a weight for one token takes about as long as this many multiplications. */
    FLOAT = sizeof(float),
    QUAD = 4 * sizeof(float),
};

/* Tokens of the batch whose rows lie together in each of a step's buffers. */
typedef struct {
    const gk_vk_session *session;
    uint64_t first, count;
    uint64_t first_output;
} slice;

static uint64_t first_row(const slice *s, int buffer) {
    return s->first - (buffer == GK_BUF_LOGITS ? s->first_output : 0);
}

static void keep_together(slice *s, int buffer) {
    uint64_t row = first_row(s, buffer);
    s->count = gk_vk_together(&s->session->buffers[buffer], row, row + s->count);
}

static gk_vk_view rows_of(const slice *s, int buffer) {
    return gk_vk_rows(&s->session->buffers[buffer], first_row(s, buffer), s->count);
}

static uint32_t stride_of(const slice *s, int buffer, size_t element) {
    return (uint32_t)(s->session->buffers[buffer].stride / element);
}

/* How many things of `work` each make one submission: a multiple of `unit`, and never none. */
static uint64_t affordable(const slice *s, uint64_t work, uint64_t unit) {
    return GK_MAX(s->session->pool.device->limits.work / work / unit, 1) * unit;
}

static void record_token_info(slice *s) {
    keep_together(s, GK_VK_TOKEN_INFO);
    gk_vk_copy(s->session->batches, rows_of(s, GK_VK_TOKEN_INFO),
               gk_vk_rows(&s->session->host_token_info, s->first, s->count));
}

/* What embed, matvec and matmul need to know of some panels. */
static gk_vk_dispatch over_panels(const gk_vk_product *product, uint64_t first, uint64_t count) {
    const gk_matrix *matrix = product->stack.matrices;
    uint64_t rows = GK_MIN(count * GK_VK_PANEL, gk_vk_stack_rows(&product->stack) - first * GK_VK_PANEL);
    return (gk_vk_dispatch){.pipeline = product->for_few,
                            .bindings = {gk_vk_rows(&product->panels, first, count)},
                            .args.matrix = {.first_row = (uint32_t)(first * GK_VK_PANEL),
                                            .rows = (uint32_t)rows,
                                            .cols = (uint32_t)matrix->cols,
                                            .panel_stride = (uint32_t)(product->panels.stride / GK_VK_CHUNK),
                                            .rest_at = (uint32_t)gk_vk_body_chunks(matrix),
                                            .out_at = product->out_at,
                                            .finish = product->finish},
                            .groups = {1, 1, 1}};
}

static void record_embed(slice *s, const gk_vk_step *step) {
    keep_together(s, GK_VK_TOKEN_INFO);
    keep_together(s, GK_BUF_RESIDUAL);
    for (const gk_vk_product *product = step->products; product < step->products + step->product_count; product++) {
        for (uint64_t first = 0, count; first < product->panels.rows; first += count) {
            count = gk_vk_together(&product->panels, first, product->panels.rows);
            gk_vk_dispatch d = over_panels(product, first, count);
            d.bindings[1] = rows_of(s, GK_VK_TOKEN_INFO);
            d.bindings[2] = rows_of(s, GK_BUF_RESIDUAL);
            d.args.matrix.in_stride = stride_of(s, GK_VK_TOKEN_INFO, sizeof(uint32_t));
            d.args.matrix.out_stride = stride_of(s, GK_BUF_RESIDUAL, QUAD);
            d.groups[0] = s->count;
            gk_vk_run(s->session->batches, &d);
        }
    }
}

static void record_norm(const slice *s, const gk_linear_step *linear, const gk_vk_step *step) {
    gk_vk_dispatch d = {
        .pipeline = step->norm,
        .bindings = {rows_of(s, linear->input), rows_of(s, GK_VK_NORMED), gk_vk_rows(&step->constants, 0, 1)},
        .args.norm = {.kind = linear->norm.kind,
                      .width = (uint32_t)linear->matrix[0].cols,
                      .in_stride = stride_of(s, linear->input, QUAD),
                      .out_stride = stride_of(s, GK_VK_NORMED, QUAD),
                      .eps = linear->norm.eps},
        .groups = {s->count, 1, 1}};
    gk_vk_run(s->session->batches, &d);
}

static void record_product(const slice *s, const gk_linear_step *linear, int input, const gk_vk_product *product) {
    uint64_t square = s->session->weights->square;
    uint64_t tile_panels = square * GK_VK_ROW_LANES / GK_VK_PANEL, tile_tokens = square * GK_VK_TOKEN_LANES;
    bool few = s->count <= GK_VK_FEW_TOKENS;
    uint64_t passes = few ? s->count * READ_COST : gk_vk_round_up(s->count, tile_tokens);
    uint64_t panel_work = passes * GK_VK_PANEL * (uint64_t)linear->matrix[0].cols;
    for (uint64_t first = 0, count; first < product->panels.rows; first += count) {
        count = gk_vk_together(&product->panels, first, product->panels.rows);
        count = GK_MIN(count, affordable(s, panel_work, tile_panels));
        gk_vk_dispatch d = over_panels(product, first, count);
        d.pipeline = few ? product->for_few : product->for_many;
        d.bindings[1] = rows_of(s, input);
        d.bindings[2] = rows_of(s, linear->output);
        d.bindings[3] = gk_vk_rows(&product->biases, 0, 1);
        d.args.matrix.tokens = (uint32_t)s->count;
        d.args.matrix.in_stride = stride_of(s, input, QUAD);
        d.args.matrix.out_stride = stride_of(s, linear->output, FLOAT);
        d.args.matrix.limit = linear->finish == GK_FINISH_STORE ? linear->clamp : 0;
        d.groups[0] = few ? s->count : gk_vk_ceil_div(s->count, tile_tokens);
        d.groups[1] = few ? count : gk_vk_ceil_div(count, tile_panels);
        d.work = count * panel_work;
        gk_vk_run(s->session->batches, &d);
    }
}

static void record_linear(slice *s, const gk_linear_step *linear, const gk_vk_step *step) {
    int input = step->norm ? GK_VK_NORMED : (int)linear->input;
    keep_together(s, linear->input);
    keep_together(s, input);
    keep_together(s, linear->output);
    if (step->norm)
        record_norm(s, linear, step);
    for (int i = 0; i < step->product_count; i++)
        record_product(s, linear, input, &step->products[i]);
}

static struct gk_vk_attend_args attend_args(const slice *s, const gk_attend_step *attend, const gk_vk_table *cache) {
    return (struct gk_vk_attend_args){
        .tokens = (uint32_t)s->count,
        .heads = (uint32_t)attend->heads,
        .kv_heads = (uint32_t)attend->kv_heads,
        .head_size = (uint32_t)attend->head_size,
        .values_at = (uint32_t)(cache->stride / GK_VK_CHUNK / 2),
        .cache_stride = (uint32_t)(cache->stride / GK_VK_CHUNK),
        .info_stride = stride_of(s, GK_VK_TOKEN_INFO, sizeof(uint32_t)),
        .query_stride = stride_of(s, GK_VK_QUERIES, QUAD),
        .qkv_stride = stride_of(s, GK_BUF_QKV, 2 * sizeof(float)),
        .partial_stride = stride_of(s, GK_VK_PARTIALS, FLOAT),
        .out_stride = stride_of(s, GK_BUF_ATTN, FLOAT),
        .rope_pairs = attend->rope == GK_ROPE_NONE ? 0 : (uint32_t)attend->rope_pairs,
        .rope_halves = attend->rope == GK_ROPE_HALVES,
        .q_norm = attend->q_norm.kind,
        .k_norm = attend->k_norm.kind,
        .q_eps = attend->q_norm.eps,
        .k_eps = attend->k_norm.eps,
        .scale = attend->scale,
    };
}

/* Appends and attends for the cache heads that `d` has bound. */
static void record_heads(const slice *s, const gk_vk_step *step, gk_vk_dispatch d, uint64_t heads, uint64_t work) {
    const struct gk_vk_attend_args *args = &d.args.attend;
    uint64_t group = args->heads / args->kv_heads, teams = gk_vk_ceil_div(s->count * group, GK_VK_TEAM_QUERIES);
    d.pipeline = step->append;
    d.bindings[4] = rows_of(s, GK_BUF_QKV);
    d.groups[0] = group + 2;
    d.groups[1] = heads;
    d.groups[2] = s->count;
    gk_vk_run(s->session->batches, &d);

    d.pipeline = teams < GK_VK_TEAMS ? step->attend_one_team : step->attend;
    d.bindings[4] = rows_of(s, args->splits > 1 ? GK_VK_PARTIALS : GK_BUF_ATTN);
    d.groups[0] = teams < GK_VK_TEAMS ? teams : gk_vk_ceil_div(teams, GK_VK_TEAMS);
    d.groups[2] = args->splits;
    d.work = work;
    gk_vk_run(s->session->batches, &d);
}

static void record_attend(slice *s, const gk_vk_shape *shape, int index) {
    const gk_attend_step *attend = &s->session->weights->program->steps[index].attend;
    const gk_vk_step *step = &s->session->weights->steps[index];
    const gk_vk_table *cache = &s->session->caches[index];
    uint64_t tiles = (uint64_t)shape->key_tiles, group = (uint64_t)(attend->heads / attend->kv_heads);
    uint64_t span = shape->count <= GK_VK_FEW_TOKENS ? gk_vk_ceil_div(tiles, s->session->max_splits) : tiles;
    uint64_t splits = gk_vk_ceil_div(tiles, span);
    uint64_t work =
        group * tiles * GK_VK_KEY_TILE * 2 * (uint64_t)attend->head_size; /* For a token and a cache head. */

    s->count = GK_MIN(s->count, affordable(s, work * cache->rows, GK_VK_TEAM_QUERIES));
    keep_together(s, GK_VK_TOKEN_INFO);
    keep_together(s, GK_BUF_QKV);
    keep_together(s, GK_VK_QUERIES);
    keep_together(s, GK_BUF_ATTN);
    if (splits > 1)
        keep_together(s, GK_VK_PARTIALS);

    gk_vk_dispatch d = {
        .bindings = {rows_of(s, GK_VK_TOKEN_INFO), gk_vk_rows(&step->constants, 0, 1), [3] = rows_of(s, GK_VK_QUERIES)},
        .args.attend = attend_args(s, attend, cache)};
    d.args.attend.splits = (uint32_t)splits;
    d.args.attend.span = (uint32_t)(span * GK_VK_KEY_TILE);
    for (uint64_t first = 0, count; first < cache->rows; first += count) {
        count = GK_MIN(gk_vk_together(cache, first, cache->rows), affordable(s, work * s->count, 1));
        d.bindings[2] = gk_vk_rows(cache, first, count);
        d.args.attend.first_kv_head = (uint32_t)first;
        record_heads(s, step, d, count, work * s->count * count);
    }
    if (splits > 1)
        gk_vk_run(s->session->batches,
                  &(gk_vk_dispatch){.pipeline = step->merge,
                                    .bindings = {rows_of(s, GK_VK_PARTIALS), rows_of(s, GK_BUF_ATTN)},
                                    .args = d.args,
                                    .groups = {(uint64_t)attend->heads, s->count, 1}});
}

/* Each kind of step shortens the slice to what it can take at once. */
static void record_step(const gk_vk_session *session, const gk_vk_shape *shape, int index) {
    const gk_step *source = &session->weights->program->steps[index];
    const gk_vk_step *step = &session->weights->steps[index];
    bool outputs_only = source->outputs_only;
    slice s = {.session = session,
               .first = outputs_only ? (uint64_t)shape->first_output : 0,
               .first_output = (uint64_t)shape->first_output};
    for (uint64_t end = s.first + (uint64_t)(outputs_only ? shape->output_count : shape->count); s.first < end;
         s.first += s.count) {
        s.count = GK_MIN(end - s.first, MAX_TOKENS);
        switch (source->kind) {
        case GK_STEP_EMBED: record_embed(&s, step); break;
        case GK_STEP_LINEAR: record_linear(&s, &source->linear, step); break;
        case GK_STEP_ATTEND: record_attend(&s, shape, index); break;
        default: break; /* Loading refused it. */
        }
    }
}

void gk_vk_record(const gk_vk_session *session, const gk_vk_shape *shape) {
    for (slice s = {.session = session}; s.first < (uint64_t)shape->count; s.first += s.count) {
        s.count = (uint64_t)shape->count - s.first;
        record_token_info(&s);
    }
    for (int i = shape->first_step; i < shape->end_step; i++)
        record_step(session, shape, i);
}
