#include "runtime/frame.h"

#include <string.h>

enum { ALIGNMENT = 128 };

static void *alloc_aligned(gk_arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || __builtin_add_overflow(bytes, ALIGNMENT, &bytes))
        bytes = SIZE_MAX;
    uint8_t *block = gk_arena_alloc(arena, bytes, 1);
    return block ? block + -(uintptr_t)block % ALIGNMENT : NULL;
}

void *gk_frame_alloc(gk_frame *frame, size_t count, size_t size) {
    return alloc_aligned(&frame->arena, count, size);
}

/* The first pass adds up the fixed states, and the second gives every state its place. */
static void place_states(gk_frame *frame, gk_state_size_fn *state_size) {
    const gk_program *program = frame->program;
    for (int pass = 0; pass < 2; pass++) {
        frame->fixed = pass ? gk_frame_alloc(frame, frame->fixed_bytes, 1) : NULL;
        frame->fixed_bytes = 0;
        for (int i = 0; !frame->arena.failed && i < program->step_count; i++) {
            gk_state state = gk_step_state(&program->steps[i], &frame->capacity);
            size_t bytes =
                state.kind ? (size_t)GK_MIN(state_size(&program->steps[i], &frame->capacity), (double)(SIZE_MAX >> 16))
                           : 0;
            if (pass)
                frame->states[i] =
                    state.kind == GK_STATE_CACHE ? gk_frame_alloc(frame, bytes, 1) : frame->fixed + frame->fixed_bytes;
            frame->fixed_bytes += state.kind == GK_STATE_CACHE ? 0 : gk_align_up(bytes, ALIGNMENT);
        }
    }
}

void *gk_frame_create(size_t size, const gk_program *program, const gk_capacity *capacity,
                      gk_state_size_fn *state_size) {
    gk_arena arena = {0};
    gk_frame *frame = alloc_aligned(&arena, 1, size);
    if (!frame)
        return NULL;
    *frame = (gk_frame){.arena = arena, .program = program, .capacity = *capacity};
    frame->capacity.threads = GK_MAX(capacity->threads, 1);
    for (int i = 0; i < GK_BUF_COUNT; i++) {
        int rows = i == GK_BUF_LOGITS ? capacity->outputs : capacity->batch;
        frame->buffers[i] = gk_frame_alloc(frame, (size_t)rows, (size_t)program->width[i] * sizeof(float));
    }
    frame->states = gk_frame_alloc(frame, (size_t)program->step_count, sizeof *frame->states);
    place_states(frame, state_size);
    return frame;
}

gk_status gk_frame_finish(gk_frame *frame, void **session, gk_error *err) {
    if (frame->arena.failed) {
        gk_frame_release(frame);
        return gk_fail_memory(err);
    }
    *session = frame;
    return GK_OK;
}

void gk_frame_release(void *session) {
    gk_arena arena = session ? ((gk_frame *)session)->arena : (gk_arena){0};
    gk_arena_free(&arena);
}

int gk_row_position(const gk_batch *batch, int row) {
    const gk_segment *segment = batch->segments;
    while (segment && row >= segment->first + segment->count)
        segment++;
    return segment ? segment->position + row - segment->first : batch->position + row;
}

void *gk_segment_state(gk_segment segment, const gk_step *step, gk_state *shape) {
    const gk_frame *owner = segment.session;
    step -= step->kind == GK_STEP_ATTEND ? step->attend.cache_from : 0;
    if (shape)
        *shape = gk_step_state(step, &owner->capacity);
    return owner->states[step - owner->program->steps];
}

static size_t rows_bytes(const gk_frame *frame, gk_buffer buffer, int count) {
    return (size_t)count * (size_t)frame->program->width[buffer] * sizeof(float);
}

gk_status gk_frame_read(void *session, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err) {
    (void)err;
    if (count > 0)
        memcpy(dst, gk_frame_row(session, buffer, first_row), rows_bytes(session, buffer, count));
    return GK_OK;
}

gk_status gk_frame_write(void *session, gk_buffer buffer, int first_row, int count, const float *src, gk_error *err) {
    (void)err;
    if (count > 0)
        memcpy(gk_frame_row(session, buffer, first_row), src, rows_bytes(session, buffer, count));
    return GK_OK;
}

size_t gk_frame_save(void *session, void *dst) {
    const gk_frame *frame = session;
    if (dst)
        memcpy(dst, frame->fixed, frame->fixed_bytes);
    return frame->fixed_bytes;
}

void gk_frame_restore(void *session, const void *src) {
    const gk_frame *frame = session;
    memcpy(frame->fixed, src, frame->fixed_bytes);
}
