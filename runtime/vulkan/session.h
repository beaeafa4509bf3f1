/* One sequence on the device: its buffers and caches, and the commands that run a batch over them. */
#ifndef GK_RUNTIME_VULKAN_SESSION_H
#define GK_RUNTIME_VULKAN_SESSION_H

#include "runtime/vulkan/stream.h"
#include "runtime/vulkan/weights.h"

/* All that a recording depends on. Tokens and positions reach the device in a buffer instead, so while a model
 * generates, one recording serves for a whole tile of keys. */
typedef struct gk_vk_shape {
    int count, first_output, output_count, first_step, end_step;
    int key_tiles; /* In the cache once the batch is there too. */
} gk_vk_shape;

/* The program's own buffers come first. */
enum {
    GK_VK_NORMED = GK_BUF_COUNT,
    GK_VK_QUERIES,
    GK_VK_PARTIALS, /* It has rows for GK_VK_FEW_TOKENS. */
    GK_VK_TOKEN_INFO,
    GK_VK_BUFFER_COUNT,
};

typedef struct gk_vk_session {
    gk_arena arena;
    gk_vk_pool pool;
    const gk_vk_weights *weights;
    gk_capacity capacity;
    gk_vk_table buffers[GK_VK_BUFFER_COUNT]; /* A row for each token. */
    gk_vk_table *caches;                     /* For each step, a row for each head. */
    uint32_t max_splits;
    const float *rope_freq;
    int rope_pairs;

    gk_vk_table host_token_info;
    gk_vk_view staging;
    gk_vk_stream *batches, *errands; /* Apart, so that reading logits leaves the batch's recording alone. */
    gk_vk_shape recorded;
} gk_vk_session;

/* Fills a zeroed *session; freeing its arena undoes that, also after a failure. If the weights were only counted, it
 * only works out session->pool.bytes. */
gk_status gk_vk_session_create(gk_vk_session *session, const gk_vk_weights *weights, const gk_capacity *capacity,
                               gk_error *err);

/* Adds a batch's commands to session->batches. */
void gk_vk_record(const gk_vk_session *session, const gk_vk_shape *shape);

/* The back end's functions of the same names. */
gk_status gk_vk_session_run(void *opaque, const gk_batch *batch, gk_error *err);
gk_status gk_vk_session_read(void *opaque, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err);
gk_status gk_vk_session_write(void *opaque, gk_buffer buffer, int first_row, int count, const float *src,
                              gk_error *err);
gk_status gk_vk_session_score(void *opaque, const int32_t *targets, int count, float *loss, gk_error *err);

/* Chunks of eight F16 values in one head's key or value. */
static inline uint32_t gk_vk_head_chunks(const gk_attend_step *attend) {
    return ((uint32_t)attend->head_size + 7) / 8;
}

#endif
