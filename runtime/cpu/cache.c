/* The layout of the attention cache. A step's state holds its heads in turn, each with its keys and then its values. */
#include "runtime/cpu/session.h"

#include "base/half.h"

static size_t cached_positions(const gk_step *step, const gk_capacity *capacity) {
    return (size_t)gk_round_up(gk_step_state(step, capacity).length, GK_CPU_ROW_GROUP);
}

static size_t padded_value_size(const gk_attend_step *step) {
    return (size_t)gk_round_up(gk_head_value_size(step), GK_CPU_ROW_GROUP);
}

static size_t scale_count(size_t size) {
    return (size + GK_CACHE_BLOCK - 1) / GK_CACHE_BLOCK;
}

/* For each position. */
static size_t plane_bytes(size_t size, bool q8) {
    return q8 ? size + scale_count(size) * sizeof(uint16_t) : size * sizeof(uint16_t);
}

static size_t head_bytes(const gk_attend_step *step, const gk_capacity *capacity) {
    return plane_bytes((size_t)step->head_size, capacity->q8_keys) +
           plane_bytes(padded_value_size(step), capacity->q8_values);
}

double gk_cpu_cache_size(const gk_step *step, const gk_capacity *capacity) {
    return (double)cached_positions(step, capacity) * step->attend.kv_heads *
           (double)head_bytes(&step->attend, capacity);
}

static gk_cpu_plane plane_at(uint8_t *start, size_t positions, size_t size, bool q8) {
    return (gk_cpu_plane){start, q8 ? (void *)(start + positions * size) : NULL};
}

gk_cpu_cache gk_cpu_cache_of(const gk_cpu_session *session, const gk_step *step, int kv_head) {
    const gk_capacity *capacity = &session->frame.capacity;
    const gk_attend_step *attend = &step->attend;
    size_t positions = cached_positions(step, capacity), size = (size_t)attend->head_size;
    uint8_t *keys = (uint8_t *)session->frame.states[step - session->frame.program->steps] +
                    (size_t)kv_head * positions * head_bytes(attend, capacity);
    uint8_t *values = keys + positions * plane_bytes(size, capacity->q8_keys);
    return (gk_cpu_cache){.keys = plane_at(keys, positions, size, capacity->q8_keys),
                          .values = plane_at(values, positions, padded_value_size(attend), capacity->q8_values),
                          .capacity = (int)positions,
                          .head_size = attend->head_size,
                          .value_size = gk_head_value_size(attend)};
}

/* ---- Appending */

static size_t number_size(gk_cpu_plane plane) {
    return plane.scales ? 1 : sizeof(uint16_t);
}

typedef union rounded_head {
    uint16_t halves[GK_MAX_HEAD_SIZE];
    int8_t codes[GK_MAX_HEAD_SIZE];
} rounded_head;

/* Any scales go straight to their places. */
static void round_head(const gk_cpu_cache *cache, gk_cpu_plane plane, size_t slot, const float *head, size_t size,
                       rounded_head *out) {
    uint16_t scales[GK_MAX_HEAD_SIZE / GK_CACHE_BLOCK];
    if (!plane.scales) {
        gk_f32_to_f16_row(head, out->halves, size);
        return;
    }
    gk_round_for_cache(head, (int)size, out->codes, scales);
    for (size_t i = 0; i < scale_count(size); i++)
        plane.scales[i * (size_t)cache->capacity + slot] = scales[i];
}

void gk_cpu_cache_append(const gk_cpu_cache *cache, int panel, int position, const float *key, const float *value) {
    rounded_head head;
    size_t slot = (size_t)(position % cache->capacity), size = (size_t)cache->head_size, width = (size_t)panel;
    size_t column = slot / width * width * size + slot % width;
    round_head(cache, cache->keys, slot, key, size, &head);
    for (size_t d = 0; cache->keys.scales && d < size; d++)
        cache->keys.data[column + d * width] = (uint8_t)head.codes[d];
    for (size_t d = 0; !cache->keys.scales && d < size; d++)
        ((uint16_t *)(void *)cache->keys.data)[column + d * width] = head.halves[d];

    size = (size_t)cache->value_size;
    size_t unit = number_size(cache->values);
    round_head(cache, cache->values, slot, value, size, &head);
    for (size_t d = 0; d < size; d += width)
        memcpy(cache->values.data + (d * (size_t)cache->capacity + slot * width) * unit, (uint8_t *)&head + d * unit,
               GK_MIN(width, size - d) * unit);
}

/* ---- Saving and loading */

static void visit_scales(const gk_cpu_cache *cache, gk_cpu_plane plane, int size, size_t count, gk_state_visitor to) {
    for (size_t i = 0; plane.scales && i < scale_count((size_t)size); i++)
        to.visit(to.state, plane.scales + i * (size_t)cache->capacity, count * sizeof *plane.scales);
}

static void visit_head(const gk_cpu_cache *cache, size_t panel, size_t count, gk_state_visitor to) {
    size_t unit = number_size(cache->values);
    to.visit(to.state, cache->keys.data, count * (size_t)cache->head_size * number_size(cache->keys));
    for (size_t d = 0; d < (size_t)cache->value_size; d += panel)
        to.visit(to.state, cache->values.data + d * (size_t)cache->capacity * unit, count * panel * unit);
    visit_scales(cache, cache->keys, cache->head_size, count, to);
    visit_scales(cache, cache->values, cache->value_size, count, to);
}

uint32_t gk_cpu_visit_states(void *opaque, int positions, gk_state_visitor to) {
    const gk_cpu_session *session = opaque;
    const gk_frame *frame = &session->frame;
    size_t count = (size_t)gk_round_up(positions, GK_CPU_ROW_GROUP);
    for (const gk_step *step = frame->program->steps; step < frame->program->steps + frame->program->step_count; step++)
        for (int head = 0; gk_step_state(step, &frame->capacity).kind == GK_STATE_CACHE && head < step->attend.kv_heads;
             head++) {
            gk_cpu_cache cache = gk_cpu_cache_of(session, step, head);
            visit_head(&cache, (size_t)session->kernels->panel, count, to);
        }
    to.visit(to.state, frame->fixed, frame->fixed_bytes);
    return (uint32_t)session->kernels->panel;
}
