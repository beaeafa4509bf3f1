/* A session's buffers and states in the host's memory. The scalar and CPU back ends' sessions both start with one. */
#ifndef GK_RUNTIME_FRAME_H
#define GK_RUNTIME_FRAME_H

#include "base/arena.h"
#include "runtime/backend.h"

typedef struct gk_frame {
    gk_arena arena; /* The session lives in it. */
    const gk_program *program;
    gk_capacity capacity;
    float *buffers[GK_BUF_COUNT];
    void **states; /* By step. */
    char *fixed;   /* The rings and recurrent states, end to end. */
    size_t fixed_bytes;
} gk_frame;

/* The bytes of a state in the back end's own layout. */
typedef double gk_state_size_fn(const gk_step *step, const gk_capacity *capacity);

/* Makes a session of `size` bytes, or returns NULL. A later failure to allocate is left in its arena. */
void *gk_frame_create(size_t size, const gk_program *program, const gk_capacity *capacity,
                      gk_state_size_fn *state_size);

/* Zeroed, and aligned to a pair of cache lines. */
void *gk_frame_alloc(gk_frame *frame, size_t count, size_t size);

/* Hands the session over, or releases it if anything failed. */
gk_status gk_frame_finish(gk_frame *frame, void **session, gk_error *err);

static inline float *gk_frame_row(const gk_frame *frame, gk_buffer buffer, int row) {
    return frame->buffers[buffer] + row * frame->program->width[buffer];
}

static inline float *gk_frame_piece(const gk_frame *frame, gk_span span, int row, int piece) {
    return gk_frame_row(frame, span.buffer, row) + span.first + piece * span.stride;
}

/* The position of the token in a row. */
int gk_row_position(const gk_batch *batch, int row);

/* The state that a step uses for a segment; and, unless it is NULL, its shape. */
void *gk_segment_state(gk_segment segment, const gk_step *step, gk_state *shape);

/* As in gk_backend. */
void gk_frame_release(void *session);
gk_status gk_frame_read(void *session, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err);
gk_status gk_frame_write(void *session, gk_buffer buffer, int first_row, int count, const float *src, gk_error *err);
size_t gk_frame_save(void *session, void *dst);
void gk_frame_restore(void *session, const void *src);

#endif
