/* Setting up a session, and all that passes between it and the host. */
#include "runtime/vulkan/session.h"

#include <math.h>
#include <string.h>

enum {
    MAX_SPLITS = 32,
    STAGING_BYTES = 8 << 20,
    BATCH_DEPTH = 32, /* A batch of more submissions than this is recorded anew each time. */
    /* Mesa's software device silently ends a thread's loops after 65,535 rounds in all. These keep well within that. */
    SOFTWARE_MAX_CONTEXT = 1 << 16,
    SOFTWARE_MAX_COLS = 1 << 16,
};

static gk_status check_software_limits(const gk_vk_session *session, gk_error *err) {
    const gk_vk_device *device = session->pool.device;
    int64_t widest = 0;
    for (int i = 0; i < GK_BUF_LOGITS; i++)
        widest = GK_MAX(widest, session->weights->program->width[i]);
    if (gk_vk_is_software(device) && (session->capacity.context > SOFTWARE_MAX_CONTEXT || widest > SOFTWARE_MAX_COLS))
        return gk_fail(err, GK_ERR_LIMIT,
                       "%s: a software device takes contexts and layers of at most %d; use a shorter context length",
                       device->name, SOFTWARE_MAX_CONTEXT);
    return GK_OK;
}

/* Creates the step's cache, and widens the scratch buffers to suit it. */
static gk_status add_attention(gk_vk_session *session, const gk_attend_step *attend, gk_vk_table *cache,
                               uint64_t *floats, gk_error *err) {
    uint64_t heads = (uint64_t)attend->heads, chunks = gk_vk_head_chunks(attend);
    floats[GK_VK_QUERIES] = GK_MAX(floats[GK_VK_QUERIES], heads * chunks * 8);
    floats[GK_VK_PARTIALS] = GK_MAX(floats[GK_VK_PARTIALS], heads * ((uint64_t)attend->head_size + 2));
    if (attend->rope != GK_ROPE_NONE && attend->rope_pairs > session->rope_pairs) {
        session->rope_pairs = attend->rope_pairs;
        session->rope_freq = attend->rope_freq;
    }
    uint64_t positions = gk_vk_round_up((uint64_t)session->capacity.context, GK_VK_KEY_TILE);
    return gk_vk_table_create(&session->pool, (uint64_t)attend->kv_heads, 2 * positions * chunks * GK_VK_CHUNK,
                              "one head's cache at this length", cache, err);
}

static gk_status lay_out(gk_vk_session *session, gk_error *err) {
    const gk_program *program = session->weights->program;
    session->caches = GK_NEW(&session->arena, gk_vk_table, (size_t)program->step_count);
    if (!session->caches)
        return gk_fail_memory(err);
    uint64_t floats[GK_VK_BUFFER_COUNT] = {0};
    for (int i = 0; i < GK_BUF_COUNT; i++)
        floats[i] = (uint64_t)program->width[i];
    for (int i = 0; i < program->step_count; i++) {
        const gk_step *step = &program->steps[i];
        if (step->kind == GK_STEP_ATTEND)
            GK_TRY(add_attention(session, &step->attend, &session->caches[i], floats, err));
        if (step->kind == GK_STEP_LINEAR && step->linear.norm.kind != GK_NORM_NONE)
            floats[GK_VK_NORMED] = GK_MAX(floats[GK_VK_NORMED], floats[step->linear.input]);
    }
    uint64_t tiles = gk_vk_ceil_div((uint64_t)session->capacity.context, GK_VK_KEY_TILE);
    uint64_t fit =
        (session->pool.device->limits.buffer - GK_VK_ALIGNMENT) / (floats[GK_VK_PARTIALS] * sizeof(float) + 1);
    session->max_splits = (uint32_t)GK_MAX(GK_MIN(GK_MIN(tiles, fit), MAX_SPLITS), 1);
    floats[GK_VK_PARTIALS] *= session->max_splits;
    floats[GK_VK_TOKEN_INFO] = GK_VK_INFO_ROTATIONS + 2 * (uint64_t)session->rope_pairs;

    for (int i = 0; i < GK_VK_BUFFER_COUNT; i++) {
        int rows = i == GK_BUF_LOGITS    ? session->capacity.outputs
                   : i == GK_VK_PARTIALS ? GK_VK_FEW_TOKENS
                                         : session->capacity.batch;
        GK_TRY(gk_vk_table_create(&session->pool, floats[i] ? (uint64_t)rows : 0, floats[i] * sizeof(float),
                                  "one token's activations", &session->buffers[i], err));
    }
    return GK_OK;
}

static gk_status connect_host(gk_vk_session *session, gk_vk_pool *host, gk_error *err) {
    const gk_vk_table *token_info = &session->buffers[GK_VK_TOKEN_INFO];
    GK_TRY(gk_vk_table_create(host, token_info->rows, token_info->stride, "a token's data", &session->host_token_info,
                              err));
    uint64_t longest = 0, largest = 0;
    for (const gk_vk_table *table = session->buffers; table < session->buffers + GK_BUF_COUNT; table++) {
        longest = GK_MAX(longest, table->stride);
        largest = GK_MAX(largest, table->stride * table->rows);
    }
    return gk_vk_staging_create(host, GK_MIN(largest, STAGING_BYTES), longest, &session->staging, err);
}

gk_status gk_vk_session_create(gk_vk_session *session, const gk_vk_weights *weights, const gk_capacity *capacity,
                               gk_error *err) {
    gk_vk_device *device = weights->pool.device;
    session->weights = weights;
    session->capacity = *capacity;
    session->pool = (gk_vk_pool){
        .device = device, .arena = &session->arena, .place = GK_VK_ON_DEVICE, .counts_only = weights->pool.counts_only};
    if (session->pool.counts_only)
        return lay_out(session, err);
    GK_TRY(check_software_limits(session, err));
    GK_TRY(lay_out(session, err));
    gk_vk_pool host = {.device = device, .arena = &session->arena, .place = GK_VK_ON_HOST};
    GK_TRY(connect_host(session, &host, err));
    GK_TRY(gk_vk_stream_create(&host, BATCH_DEPTH, &session->batches, err));
    GK_TRY(gk_vk_stream_create(&host, 1, &session->errands, err));
    /* The kernels read the padding of a row, and never write anything but zeros there. */
    for (int i = 0; i < GK_VK_BUFFER_COUNT; i++)
        gk_vk_clear(session->errands, &session->buffers[i]);
    for (int i = 0; i < weights->program->step_count; i++)
        gk_vk_clear(session->errands, &session->caches[i]);
    return gk_vk_wait(session->errands, err);
}

/* The host works out the rotations, since Vulkan promises nothing of the sine of an angle beyond pi. */
static void write_token_info(const gk_vk_session *session, const gk_batch *batch, int row) {
    uint8_t *info = gk_vk_rows(&session->host_token_info, (uint64_t)row, 1).mapped;
    int32_t *words = (int32_t *)info, position = batch->position + row;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): host memory is always mapped. */
    words[GK_VK_INFO_TOKEN] = batch->tokens ? batch->tokens[row] : 0;
    words[GK_VK_INFO_POSITION] = position;
    float *rotations = (float *)info + GK_VK_INFO_ROTATIONS;
    for (int i = 0; i < session->rope_pairs; i++) {
        float angle = (float)position * session->rope_freq[i]; /* Rounded as on every other back end. */
        *rotations++ = cosf(angle);
        *rotations++ = sinf(angle);
    }
}

gk_status gk_vk_session_run(void *opaque, const gk_batch *batch, gk_error *err) {
    gk_vk_session *session = opaque;
    GK_TRY(gk_vk_wait(session->batches, err)); /* The last batch may not have fetched its tokens' data yet. */
    for (int row = 0; row < batch->count; row++)
        write_token_info(session, batch, row);
    int key_tiles = (int)gk_vk_ceil_div((uint64_t)batch->position + (uint64_t)batch->count, GK_VK_KEY_TILE);
    gk_vk_shape shape = {.count = batch->count,
                         .first_output = batch->first_output,
                         .output_count = batch->output_count,
                         .first_step = batch->first_step,
                         .end_step = batch->end_step,
                         .key_tiles = key_tiles};
    if (memcmp(&shape, &session->recorded, sizeof shape) != 0 || !gk_vk_replay(session->batches))
        gk_vk_record(session, &shape);
    session->recorded = shape;
    return gk_vk_submit(session->batches, err);
}

/* An errand's results are good only if the batch before it came through too. */
static gk_status finish_errand(gk_vk_session *session, gk_error *err) {
    GK_TRY(gk_vk_wait(session->errands, err));
    return gk_vk_wait(session->batches, err);
}

/* The next rows that can pass through the staging buffer together. */
static gk_vk_view next_rows(const gk_vk_session *session, const gk_vk_table *table, int first, int end) {
    uint64_t count = gk_vk_together(table, (uint64_t)first, (uint64_t)end);
    return gk_vk_rows(table, (uint64_t)first, GK_MIN(count, session->staging.size / table->stride));
}

gk_status gk_vk_session_read(void *opaque, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err) {
    gk_vk_session *session = opaque;
    const gk_vk_table *table = &session->buffers[buffer];
    size_t width = (size_t)session->weights->program->width[buffer];
    for (int row = first_row; row < first_row + count;) {
        gk_vk_view rows = next_rows(session, table, row, first_row + count);
        gk_vk_copy(session->errands, session->staging, rows);
        GK_TRY(finish_errand(session, err));
        for (uint64_t at = 0; at < rows.size; at += table->stride, row++, dst += width)
            memcpy(dst, session->staging.mapped + at, width * sizeof *dst);
    }
    return finish_errand(session, err);
}

gk_status gk_vk_session_write(void *opaque, gk_buffer buffer, int first_row, int count, const float *src,
                              gk_error *err) {
    gk_vk_session *session = opaque;
    const gk_vk_table *table = &session->buffers[buffer];
    size_t width = (size_t)session->weights->program->width[buffer];
    for (int row = first_row; row < first_row + count;) {
        gk_vk_view rows = next_rows(session, table, row, first_row + count);
        memset(session->staging.mapped, 0, rows.size);
        for (uint64_t at = 0; at < rows.size; at += table->stride, row++, src += width)
            memcpy(session->staging.mapped + at, src, width * sizeof *src);
        gk_vk_copy(session->errands, rows, gk_vk_part(session->staging, 0, rows.size));
        GK_TRY(finish_errand(session, err));
    }
    return GK_OK;
}

gk_status gk_vk_session_score(void *opaque, const int32_t *targets, int count, float *loss, gk_error *err) {
    gk_vk_session *session = opaque;
    const gk_vk_table *logits = &session->buffers[GK_BUF_LOGITS];
    uint32_t width = (uint32_t)session->weights->program->width[GK_BUF_LOGITS];
    for (uint64_t row = 0, rows; row < (uint64_t)count; row += rows) {
        rows = GK_MIN(gk_vk_together(logits, row, (uint64_t)count), session->staging.size / sizeof *loss);
        gk_vk_view words = gk_vk_part(session->staging, 0, rows * sizeof *loss);
        /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): host memory is always mapped. */
        memcpy(words.mapped, targets + row, words.size);
        gk_vk_run(session->errands, &(gk_vk_dispatch){.pipeline = session->weights->score,
                                                      .bindings = {gk_vk_rows(logits, row, rows), words},
                                                      .args.score = {width, (uint32_t)(logits->stride / sizeof(float))},
                                                      .groups = {rows, 1, 1}});
        GK_TRY(finish_errand(session, err));
        memcpy(loss + row, words.mapped, words.size);
    }
    return GK_OK;
}
