/* Recording the steps that remember a sequence, and laying out what they remember. */
#include "runtime/vulkan/record.h"

enum { QUAD = 4 * sizeof(float), MAX_SPLITS = 32, COOPERATIVE_TOKENS = 32 };

static uint32_t quads_of(int size) {
    return (uint32_t)(size + 7) / 8 * 2;
}

/* As cache.glsl has it. */
static uint64_t cached_bytes(int size, bool is_q8) {
    return 8 * (is_q8 ? quads_of(size) / 2 + gk_vk_ceil_div((uint64_t)size, 4 * GK_CACHE_BLOCK) : quads_of(size));
}

static uint64_t slots_of(const gk_step *step, const gk_capacity *capacity) {
    return gk_vk_round_up((uint64_t)gk_step_state(step, capacity).length, GK_VK_KEY_TILE);
}

gk_status gk_vk_state_create(gk_vk_pool *pool, const gk_step *step, const gk_capacity *capacity, gk_vk_table *out,
                             gk_error *err) {
    gk_state shape = gk_step_state(step, capacity);
    if (shape.kind == GK_STATE_NONE)
        return GK_OK;
    if (step->kind == GK_STEP_CONVOLVE)
        return gk_vk_table_create(pool, 1, (uint64_t)(shape.width * shape.length) * sizeof(float),
                                  "a convolution's state", out, err);
    if (step->kind == GK_STEP_SCAN)
        return gk_vk_table_create(pool, (uint64_t)step->scan.heads,
                                  gk_vk_ceil_div((uint64_t)step->scan.key_size, 4) * (uint64_t)shape.width * QUAD,
                                  "one head's state", out, err);
    uint64_t each = cached_bytes(step->attend.head_size, capacity->q8_keys) +
                    cached_bytes(gk_head_value_size(&step->attend), capacity->q8_values);
    return gk_vk_table_create(pool, (uint64_t)step->attend.kv_heads, slots_of(step, capacity) * each,
                              "one head's cache at this length", out, err);
}

/* The index of the step whose state this one uses. */
static int keeper_of(const gk_vk_slice *s) {
    int index = (int)(s->source - s->session->weights->program->steps);
    return s->source->kind == GK_STEP_ATTEND ? index - s->source->attend.cache_from : index;
}

static const gk_vk_table *state_of(const gk_vk_slice *s, const gk_segment *segment) {
    return &((const gk_vk_session *)segment->session)->states[keeper_of(s)];
}

static gk_vk_dispatch start_dispatch(gk_vk_slice *s) {
    return (gk_vk_dispatch){.bindings = {[1] = s->session->tokens, s->step->constants, gk_vk_take_rows(s, GK_BUF_QKV)}};
}

/* Binds the state's heads from `first` that lie together, and returns how many. */
static uint64_t bind_heads(const gk_vk_table *state, uint64_t first, gk_vk_dispatch *d) {
    uint64_t count = gk_vk_together(state, first, state->rows);
    d->bindings[0] = gk_vk_rows(state, first, count);
    return count;
}

/* ---- Attention */

static bool is_roomy(const gk_vk_device *device) {
    return device->limits.threads >= 256 && device->limits.shared >= 32 << 10 && !device->is_mobile;
}

static uint32_t most_queries(const gk_vk_device *device, const gk_attend_step *step) {
    uint32_t threads = is_roomy(device) ? 256 : 128, key = quads_of(step->head_size);
    return GK_MIN((GK_VK_ATTEND_ROOM * threads - key - quads_of(gk_head_value_size(step))) / key, threads / 16);
}

/* Workgroups that keep the device busy. */
static uint64_t enough_groups(const gk_vk_device *device) {
    return 4 * (uint64_t)GK_MAX(device->processors, 2);
}

static uint64_t partial_bytes(const gk_attend_step *step, uint32_t queries) {
    return (uint64_t)queries * (quads_of(gk_head_value_size(step)) + 1) * QUAD;
}

uint64_t gk_vk_partial_bytes(const gk_vk_device *device, const gk_attend_step *step) {
    return enough_groups(device) * partial_bytes(step, most_queries(device, step));
}

/* The next part of scratch memory that is used round and round. The stream makes a dispatch wait if its part is still
 * in use, and otherwise lets several sequences attend at once. */
static gk_vk_view next_part(gk_vk_view scratch, uint64_t *used, uint64_t size) {
    size = gk_vk_round_up(GK_MAX(size, 1), GK_VK_ALIGNMENT);
    *used = *used + size > scratch.size ? size : *used + size;
    return gk_vk_part(scratch, *used - size, size);
}

static void describe_attention(const gk_vk_slice *s, const gk_segment *segment, gk_vk_dispatch *d) {
    const gk_attend_step *step = &s->source->attend;
    const gk_capacity *capacity = &((const gk_vk_session *)segment->session)->capacity;
    const uint32_t constants[] = {(uint32_t)step->head_size, (uint32_t)gk_head_value_size(step), capacity->q8_keys,
                                  capacity->q8_values};
    memcpy(d->kernel.constants + 1, constants, sizeof constants);
    d->args.attend = (struct gk_vk_attend_args){
        .first_token = s->first,
        .tokens = s->count,
        .tokens_ahead = step->bidirectional ? (uint32_t)(segment->first + segment->count) - s->first : 0,
        .group = (uint32_t)(step->heads / step->kv_heads),
        .cache_stride = (uint32_t)(state_of(s, segment)->stride / 8),
        .slots = (uint32_t)slots_of(s->source - step->cache_from, capacity),
        .window = (uint32_t)step->window,
        .splits = 1,
        .qkv_stride = gk_vk_row_floats(s, GK_BUF_QKV),
        .query_stride = (uint32_t)gk_query_column(step, 1),
        .keys_at = (uint32_t)gk_key_column(step, 0),
        .values_at = (uint32_t)gk_value_column(step, 0),
        .out_stride = gk_vk_row_floats(s, GK_BUF_ATTN),
        .rope_pairs = step->rope == GK_ROPE_NONE ? 0 : (uint32_t)step->rope_pairs,
        .rope_halves = step->rope == GK_ROPE_HALVES,
        .rope_at = (uint32_t)gk_vk_rope_at(step, gk_rope_freq(step, capacity->context) != step->rope_freq),
        .trained_length = (uint32_t)step->trained_length,
        .q_norm = step->q_norm.kind,
        .k_norm = step->k_norm.kind,
        .q_eps = step->q_norm.eps,
        .k_eps = step->k_norm.eps,
        .rope_gain = gk_or_one(step->rope_gain),
        .scale = step->scale,
        .temperature = step->temperature,
        .softcap = step->softcap,
    };
}

void gk_vk_record_append(gk_vk_slice *s, const gk_segment *segment) {
    const gk_vk_table *cache = state_of(s, segment);
    gk_vk_dispatch d = start_dispatch(s);
    d.kernel = (gk_vk_kernel){GK_VK_APPEND, {64}};
    describe_attention(s, segment, &d);
    for (uint64_t first = 0, heads; first < cache->rows; first += heads) {
        heads = bind_heads(cache, first, &d);
        d.args.attend.first_kv_head = (uint32_t)first;
        gk_vk_run(s->session->batches, &d, s->count, heads, 1);
    }
}

/* With too few queries to fill the device, the context is split into stretches. */
static void split_context(const gk_vk_slice *s, uint64_t teams, uint64_t keys, gk_vk_dispatch *d) {
    gk_vk_session *session = s->session;
    uint64_t each = teams * partial_bytes(&s->source->attend, d->kernel.constants[5]);
    uint64_t splits = enough_groups(s->device) / teams / (uint64_t)session->recorded.segment_count;
    splits = GK_MIN(GK_MIN(splits, gk_vk_ceil_div(keys, GK_VK_KEY_TILE)), session->partials.size / each);
    splits = teams * sizeof(uint32_t) > session->arrivals.size ? 1 : GK_MIN(GK_MAX(splits, 1), MAX_SPLITS);
    d->args.attend.splits = (uint32_t)splits;
    d->bindings[5] = next_part(session->partials, &session->partials_used, splits > 1 ? splits * each : 0);
    d->bindings[6] = next_part(session->arrivals, &session->arrivals_used, splits > 1 ? teams * sizeof(uint32_t) : 0);
}

/* Whether there are enough tokens to fill its matrices, and room for their heads in registers and shared memory. */
static bool suits_cooperative(const gk_vk_slice *s) {
    uint64_t size = (uint64_t)s->source->attend.head_size, queries = 4 * (uint64_t)s->device->matrix_side;
    uint64_t tiles = 2 * GK_VK_COOPERATIVE_KEYS * (2 * gk_vk_round_up(size, 16) + GK_VK_CHUNK);
    uint64_t scores = queries * (GK_VK_COOPERATIVE_KEYS * sizeof(float) + GK_VK_CHUNK), norms = (queries + 1) * 64;
    return s->device->limits.matrices && s->count >= COOPERATIVE_TOKENS && size <= 256 &&
           tiles + scores + norms <= s->device->limits.shared;
}

static gk_vk_kernel choose_attend(const gk_vk_slice *s, const gk_segment *segment) {
    const gk_attend_step *step = &s->source->attend;
    if (suits_cooperative(s))
        return (gk_vk_kernel){GK_VK_ATTEND_COOPERATIVE, {4 * s->device->subgroup, [5] = 4 * s->device->matrix_side}};
    uint32_t group = (uint32_t)(step->heads / step->kv_heads), queries = most_queries(s->device, step);
    if (segment->count == 1)
        queries = (uint32_t)gk_vk_ceil_div(group, gk_vk_ceil_div(group, queries));
    else if (s->count * group <= 4 || gk_vk_is_software(s->device)) /* It would be slow to compile more. */
        queries = GK_MIN(queries, 4);
    uint32_t threads = is_roomy(s->device) ? 256 : 128, loads = is_roomy(s->device) ? 8 : 4;
    while (loads > 1 && (loads * threads / GK_VK_KEY_TILE > quads_of(step->head_size) || gk_vk_is_software(s->device)))
        loads /= 2;
    return (gk_vk_kernel){is_roomy(s->device) ? GK_VK_ATTEND : GK_VK_ATTEND_SMALL,
                          {threads, [5] = queries, segment->count == 1 && !step->cache_from, loads}};
}

void gk_vk_record_attend(gk_vk_slice *s, const gk_segment *segment) {
    const gk_attend_step *step = &s->source->attend;
    const gk_vk_table *cache = state_of(s, segment);
    uint64_t group = (uint64_t)(step->heads / step->kv_heads);
    uint64_t keys = (uint64_t)(step->window ? GK_MIN(step->window, segment->position) : segment->position);
    uint64_t head_work = keys * group * (uint64_t)(step->head_size + gk_head_value_size(step));
    head_work /= suits_cooperative(s) ? GK_VK_COOPERATIVE_SPEED : 1;
    s->count =
        (uint32_t)GK_MIN(s->count, gk_vk_affordable(s->device, head_work * cache->rows, suits_cooperative(s) ? 64 : 4));
    s->count = (uint32_t)GK_MIN(s->count, GK_MAX(GK_VK_MAX_GROUPS / group, 1));
    gk_vk_dispatch d = start_dispatch(s);
    d.bindings[4] = gk_vk_take_rows(s, GK_BUF_ATTN);
    d.kernel = choose_attend(s, segment);
    describe_attention(s, segment, &d);
    uint64_t tiles = gk_vk_ceil_div(s->count * group, d.kernel.constants[5]);
    for (uint64_t first = 0, heads; first < cache->rows; first += heads) {
        heads = bind_heads(cache, first, &d);
        d.args.attend.first_kv_head = (uint32_t)first;
        d.work = s->count * heads * head_work;
        if (d.kernel.shader != GK_VK_ATTEND_COOPERATIVE)
            split_context(s, tiles * heads, keys, &d);
        gk_vk_run(s->session->batches, &d, tiles, heads, d.args.attend.splits);
    }
}

/* ---- Recurrence */

void gk_vk_record_convolve(gk_vk_slice *s, const gk_segment *segment) {
    enum { THREADS = 64 };
    const gk_convolve_step *step = &s->source->convolve;
    gk_vk_dispatch d = start_dispatch(s);
    d.kernel = (gk_vk_kernel){GK_VK_CONVOLVE, {THREADS}};
    d.args.convolve = (struct gk_vk_convolve_args){.first_token = s->first,
                                                   .tokens = s->count,
                                                   .stride = gk_vk_row_floats(s, GK_BUF_QKV),
                                                   .first = (uint32_t)step->first,
                                                   .channels = (uint32_t)step->channels,
                                                   .taps = (uint32_t)step->taps,
                                                   .activation = step->activation};
    bind_heads(state_of(s, segment), 0, &d);
    gk_vk_run(s->session->batches, &d, gk_vk_ceil_div((uint64_t)step->channels, THREADS), 1, 1);
}

void gk_vk_record_scan(gk_vk_slice *s, const gk_segment *segment) {
    const gk_scan_step *step = &s->source->scan;
    const gk_vk_table *state = state_of(s, segment);
    uint64_t head_work = 4 * (uint64_t)step->key_size * (uint64_t)step->value_size;
    s->count = (uint32_t)GK_MIN(s->count, gk_vk_affordable(s->device, head_work * state->rows, 1));
    gk_vk_dispatch d = start_dispatch(s);
    d.bindings[4] = gk_vk_take_rows(s, GK_BUF_ATTN);
    uint32_t parts = 1;
    while (parts * GK_VK_SCAN_SHARE < (uint32_t)step->key_size)
        parts *= 2;
    d.kernel = (gk_vk_kernel){GK_VK_SCAN, {GK_VK_SCAN_THREADS, parts}};
    d.args.scan = (struct gk_vk_scan_args){.first_token = s->first,
                                           .tokens = s->count,
                                           .in_stride = gk_vk_row_floats(s, GK_BUF_QKV),
                                           .out_stride = gk_vk_row_floats(s, GK_BUF_ATTN),
                                           .state_stride = (uint32_t)(state->stride / QUAD),
                                           .heads = (uint32_t)step->heads,
                                           .key_heads = (uint32_t)step->key_heads,
                                           .key_size = (uint32_t)step->key_size,
                                           .value_size = (uint32_t)step->value_size,
                                           .grouped = step->grouped,
                                           .is_delta = !step->skip,
                                           .queries = (uint32_t)step->queries,
                                           .keys = (uint32_t)step->keys,
                                           .values = (uint32_t)step->values,
                                           .times = (uint32_t)step->times,
                                           .betas = (uint32_t)step->betas,
                                           .scale = gk_or_one(step->scale)};
    for (uint64_t first = 0, heads; first < state->rows; first += heads) {
        heads = bind_heads(state, first, &d);
        d.args.scan.first_head = (uint32_t)first;
        d.work = s->count * heads * head_work;
        gk_vk_run(s->session->batches, &d, gk_vk_ceil_div((uint64_t)step->value_size, GK_VK_SCAN_THREADS / parts),
                  heads, 1);
    }
}
