/* Turning steps into dispatches. A step is cut by tokens, rows or heads wherever one of its tables passes from one
 * buffer to the next, and wherever a dispatch would be too much work for one submission. */
#ifndef GK_RUNTIME_VULKAN_RECORD_H
#define GK_RUNTIME_VULKAN_RECORD_H

#include "runtime/vulkan/session.h"

/* Multiplications in cooperative matrices that count as one towards the limit on work. */
enum { GK_VK_COOPERATIVE_SPEED = 8 };

/* Some tokens of the batch in one step. Each kind of step shortens it to what it can take at once. */
typedef struct gk_vk_slice {
    gk_vk_session *session;
    const gk_vk_device *device;
    const gk_step *source;
    const gk_vk_step *step;
    uint32_t first, count;
    uint32_t first_output;
} gk_vk_slice;

/* The slice's rows of a buffer, which it is first shortened to have together. Later calls may shorten it further, so
 * take every buffer before reading the count. */
gk_vk_view gk_vk_take_rows(gk_vk_slice *s, gk_buffer buffer);

static inline uint32_t gk_vk_row_floats(const gk_vk_slice *s, gk_buffer buffer) {
    return (uint32_t)(s->session->buffers[buffer].stride / sizeof(float));
}

/* How many things of `work` each make one submission: a multiple of `unit`, and never none. */
static inline uint64_t gk_vk_affordable(const gk_vk_device *device, uint64_t work, uint64_t unit) {
    return GK_MAX(device->limits.work / GK_MAX(work, 1) / unit, 1) * unit;
}

/* The least power of two that reaches `wanted`, within what is useful and allowed. */
uint32_t gk_vk_threads_for(const gk_vk_device *device, uint64_t wanted);

void gk_vk_record_embed(gk_vk_slice *s);
void gk_vk_record_linear(gk_vk_slice *s);

/* Bytes of session->prepared and session->schedule that a step needs for each token. */
uint64_t gk_vk_prepared_bytes(const gk_vk_weights *weights, const gk_linear_step *step);
uint64_t gk_vk_schedule_bytes(const gk_linear_step *step);

/* These take tokens of one segment. Its `position` is only a bound on how many keys there are. */
void gk_vk_record_append(gk_vk_slice *s, const gk_segment *segment);
void gk_vk_record_attend(gk_vk_slice *s, const gk_segment *segment);
void gk_vk_record_convolve(gk_vk_slice *s, const gk_segment *segment);
void gk_vk_record_scan(gk_vk_slice *s, const gk_segment *segment);

/* The table that holds a step's state, and the most bytes of session->partials that the step can use. */
gk_status gk_vk_state_create(gk_vk_pool *pool, const gk_step *step, const gk_capacity *capacity, gk_vk_table *out,
                             gk_error *err);
uint64_t gk_vk_partial_bytes(const gk_vk_device *device, const gk_attend_step *step);

/* Adds the commands of session->recorded to session->batches. */
void gk_vk_record(gk_vk_session *session);

#endif
