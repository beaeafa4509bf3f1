/* One sequence on the device: its buffers and states, and the commands that run a batch over them. */
#ifndef GK_RUNTIME_VULKAN_SESSION_H
#define GK_RUNTIME_VULKAN_SESSION_H

#include "runtime/vulkan/stream.h"
#include "runtime/vulkan/weights.h"

/* For so few tokens, it is faster to read the weights once for each than to fill a tile. */
enum { GK_VK_FEW_TOKENS = 8 };

typedef struct gk_vk_session {
    gk_arena arena;
    gk_vk_pool pool;
    const gk_vk_weights *weights;
    gk_capacity capacity;
    uint64_t serial;                   /* No other session has had it, as one may have had this address. */
    gk_vk_table buffers[GK_BUF_COUNT]; /* A row for each token. */
    gk_vk_table *states;               /* For each step, a row for each head. */
    gk_vk_view tokens, host_tokens;    /* Each token's id and position. */
    gk_vk_view prepared, schedule;     /* For matmul. */
    gk_vk_view partials, arrivals;     /* For attention in stretches. */
    uint64_t partials_used, arrivals_used;

    gk_vk_stream *batches, *errands; /* Apart, so that reading and writing leave the batch's recording alone. */

    /* All that the recording depends on. Tokens and positions reach the device through memory instead, and each
     * segment's `position` is a power of two that no sequence passes. So while a model generates, one recording serves
     * until the context doubles. */
    gk_batch recorded;
    gk_segment *segments;
    uint64_t *serials; /* Of each segment's session. */

    gk_vk_view staging;
    gk_vk_view fetched; /* Rows that the latest batch copied to `staging` unasked, if it still has them. */
} gk_vk_session;

/* Fills a zeroed *session; freeing its arena undoes that, also after a failure. If the weights were only counted, it
 * only works out session->pool.bytes. */
gk_status gk_vk_session_create(gk_vk_session *session, const gk_vk_weights *weights, const gk_capacity *capacity,
                               gk_error *err);

/* The back end's functions of the same names. */
gk_status gk_vk_session_run(void *opaque, const gk_batch *batch, gk_error *err);
gk_status gk_vk_session_read(void *opaque, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err);
gk_status gk_vk_session_write(void *opaque, gk_buffer buffer, int first_row, int count, const float *src,
                              gk_error *err);
gk_status gk_vk_session_score(void *opaque, const int32_t *targets, int count, float *loss, gk_error *err);
size_t gk_vk_session_save(void *opaque, void *dst);
void gk_vk_session_restore(void *opaque, const void *src);

#endif
