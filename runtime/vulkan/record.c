/* Recording a batch, and the steps that work on single rows. */
#include "runtime/vulkan/record.h"

enum { MAX_TOKENS = 2048 }; /* In one dispatch, which keeps its count of workgroups in bounds. */

gk_vk_view gk_vk_take_rows(gk_vk_slice *s, gk_buffer buffer) {
    const gk_vk_table *table = &s->session->buffers[buffer];
    uint64_t row = s->first - (buffer == GK_BUF_LOGITS ? s->first_output : 0);
    s->count = (uint32_t)gk_vk_together(table, row, row + s->count);
    return gk_vk_rows(table, row, s->count);
}

uint32_t gk_vk_threads_for(const gk_vk_device *device, uint64_t wanted) {
    uint32_t threads = 32;
    while (threads < wanted && 2 * threads <= GK_MIN(device->limits.threads, GK_VK_MAX_THREADS))
        threads *= 2;
    return threads;
}

static struct gk_vk_span span_of(const gk_vk_slice *s, gk_span span) {
    return (struct gk_vk_span){(uint32_t)span.first, (uint32_t)span.stride, gk_vk_row_floats(s, span.buffer)};
}

static void record_map(gk_vk_slice *s) {
    const gk_map_step *map = &s->source->map;
    gk_span gate = map->gate_width ? map->gate : map->input;
    gk_vk_dispatch d = {.kernel = {GK_VK_MAP, {gk_vk_threads_for(s->device, (uint64_t)map->width / 2)}},
                        .args.map = {.from = span_of(s, map->input),
                                     .gate = span_of(s, gate),
                                     .to = span_of(s, map->output),
                                     .width = (uint32_t)map->width,
                                     .gate_width = (uint32_t)map->gate_width,
                                     .norm = map->norm.kind,
                                     .gain_stride = (uint32_t)map->gain_stride,
                                     .bias_at = (uint32_t)gk_vk_map_bias_at(map),
                                     .activation = map->activation,
                                     .adds = map->add,
                                     .eps = map->norm.eps,
                                     .scale = gk_or_one(map->scale)}};
    d.bindings[0] = gk_vk_take_rows(s, map->input.buffer);
    d.bindings[1] = gk_vk_take_rows(s, gate.buffer);
    d.bindings[2] = gk_vk_take_rows(s, map->output.buffer);
    d.bindings[3] = s->step->constants;
    gk_vk_run(s->session->batches, &d, (uint64_t)map->count, s->count, 1);
}

static void record_route(gk_vk_slice *s) {
    const gk_route_step *route = &s->source->route;
    gk_vk_dispatch d = {.kernel = {GK_VK_ROUTE, {gk_vk_threads_for(s->device, (uint64_t)route->experts)}},
                        .args.route = {.experts = (uint32_t)route->experts,
                                       .used = (uint32_t)route->used,
                                       .groups = (uint32_t)route->groups,
                                       .groups_used = (uint32_t)route->groups_used,
                                       .sigmoid = route->sigmoid,
                                       .normed = route->normed,
                                       .in_stride = gk_vk_row_floats(s, GK_BUF_SCORES),
                                       .out_stride = gk_vk_row_floats(s, GK_BUF_ROUTES),
                                       .scale = gk_or_one(route->scale)}};
    d.bindings[0] = gk_vk_take_rows(s, GK_BUF_SCORES);
    d.bindings[1] = s->step->constants;
    d.bindings[2] = gk_vk_take_rows(s, GK_BUF_ROUTES);
    gk_vk_run(s->session->batches, &d, s->count, 1, 1);
}

static void record_mix(gk_vk_slice *s) {
    enum { THREADS = 128 };
    const gk_mix_step *mix = &s->source->mix;
    gk_vk_dispatch d = {.kernel = {GK_VK_MIX, {THREADS, (uint32_t)mix->used}},
                        .args.mix = {.width = (uint32_t)mix->width,
                                     .routes_stride = gk_vk_row_floats(s, GK_BUF_ROUTES),
                                     .in_stride = gk_vk_row_floats(s, GK_BUF_PARTS),
                                     .out_stride = gk_vk_row_floats(s, mix->output),
                                     .adds = mix->add,
                                     .scale = gk_or_one(mix->scale)}};
    d.bindings[0] = gk_vk_take_rows(s, GK_BUF_ROUTES);
    d.bindings[1] = gk_vk_take_rows(s, GK_BUF_PARTS);
    d.bindings[2] = gk_vk_take_rows(s, mix->output);
    gk_vk_run(s->session->batches, &d, gk_vk_ceil_div((uint64_t)mix->width, THREADS), s->count, 1);
}

/* Moves on to the next tokens before `end`. False if there are none. */
static bool advance(gk_vk_slice *s, int end) {
    s->first += s->count;
    s->count = GK_MIN((uint32_t)end - s->first, MAX_TOKENS);
    return s->count > 0;
}

static void over_segment(gk_vk_slice s, const gk_segment *segment, void (*record)(gk_vk_slice *, const gk_segment *)) {
    for (s.first = (uint32_t)segment->first; advance(&s, segment->first + segment->count);)
        record(&s, segment);
}

static void record_segments(gk_vk_slice s, const gk_batch *batch) {
    for (const gk_segment *segment = batch->segments; segment < batch->segments + batch->segment_count; segment++) {
        if (s.source->kind == GK_STEP_ATTEND && segment->count > 1 && !s.source->attend.cache_from)
            over_segment(s, segment, gk_vk_record_append);
        over_segment(s, segment,
                     s.source->kind == GK_STEP_ATTEND ? gk_vk_record_attend
                     : s.source->kind == GK_STEP_SCAN ? gk_vk_record_scan
                                                      : gk_vk_record_convolve);
    }
}

static void record_rows(gk_vk_slice s, gk_batch_rows rows) {
    static void (*const kinds[])(gk_vk_slice *) = {[GK_STEP_EMBED] = gk_vk_record_embed,
                                                   [GK_STEP_LINEAR] = gk_vk_record_linear,
                                                   [GK_STEP_MAP] = record_map,
                                                   [GK_STEP_ROUTE] = record_route,
                                                   [GK_STEP_MIX] = record_mix};
    for (s.first = (uint32_t)rows.first; advance(&s, rows.first + rows.count);)
        kinds[s.source->kind](&s);
}

void gk_vk_record(gk_vk_session *session) {
    const gk_batch *batch = &session->recorded;
    for (int i = batch->first_step; i < batch->end_step; i++) {
        gk_vk_slice s = {.session = session,
                         .device = session->pool.device,
                         .source = &session->weights->program->steps[i],
                         .step = &session->weights->steps[i],
                         .first_output = (uint32_t)batch->first_output};
        if (s.source->kind >= GK_STEP_ATTEND)
            record_segments(s, batch);
        else
            record_rows(s, gk_step_rows(s.source, batch));
    }
}
