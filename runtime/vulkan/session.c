/* Setting up a session, and all that passes between it and the host. */
#include "runtime/vulkan/session.h"

#include <string.h>

#include "runtime/vulkan/record.h"

enum {
    STAGING_BYTES = 8 << 20,
    ARRIVALS_BYTES = 16 << 10,
    TOKEN_BYTES = 2 * sizeof(int32_t),
    BATCH_DEPTH = 32, /* A batch of more submissions than this is recorded anew each time. */
    /* Mesa's software device silently ends a thread's loops after 65,535 rounds in all. These keep well within that. */
    SOFTWARE_MAX_CONTEXT = 1 << 16, /* Half that with heads above SOFTWARE_USUAL_HEAD. */
    SOFTWARE_USUAL_HEAD = 256,
    SOFTWARE_MAX_COLS = 1 << 16,
};

static gk_status check_software_limits(const gk_vk_session *session, gk_error *err) {
    const gk_vk_device *device = session->pool.device;
    const gk_program *program = session->weights->program;
    int longest = SOFTWARE_MAX_CONTEXT;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->kind == GK_STEP_ATTEND && step->attend.head_size > SOFTWARE_USUAL_HEAD)
            longest = SOFTWARE_MAX_CONTEXT / 2;
    if (gk_vk_is_software(device) &&
        (session->capacity.context > longest || gk_program_widest(program) > SOFTWARE_MAX_COLS))
        return gk_fail(err, GK_ERR_LIMIT,
                       "%s: a software device takes contexts of at most %d and layers of at most %d; use a shorter "
                       "context length",
                       device->name, longest, SOFTWARE_MAX_COLS);
    return GK_OK;
}

/* With `each` bytes for as many tokens of a batch as one buffer holds. */
static gk_status create_scratch(gk_vk_session *session, uint64_t each, gk_vk_view *out, gk_error *err) {
    uint64_t most = session->pool.device->limits.buffer / GK_VK_ALIGNMENT * GK_VK_ALIGNMENT;
    return gk_vk_view_create(&session->pool, GK_MAX(GK_MIN(each * (uint64_t)session->capacity.batch, most), each),
                             "one token's activations", out, err);
}

static gk_status lay_out(gk_vk_session *session, gk_error *err) {
    const gk_program *program = session->weights->program;
    gk_vk_pool *pool = &session->pool;
    size_t batch = (size_t)session->capacity.batch;
    session->states = GK_NEW(&session->arena, gk_vk_table, (size_t)program->step_count);
    session->segments = GK_NEW(&session->arena, gk_segment, batch);
    session->serials = GK_NEW(&session->arena, uint64_t, batch);
    GK_TRY(gk_arena_check(&session->arena, err));
    uint64_t prepared = 0, schedule = 0, partials = 0;
    for (int i = 0; i < program->step_count; i++) {
        const gk_step *step = &program->steps[i];
        GK_TRY(gk_vk_state_create(pool, step, &session->capacity, &session->states[i], err));
        if (step->kind == GK_STEP_ATTEND)
            partials = GK_MAX(partials, gk_vk_partial_bytes(pool->device, &step->attend));
        if (step->kind == GK_STEP_LINEAR) {
            prepared = GK_MAX(prepared, gk_vk_prepared_bytes(session->weights, &step->linear));
            schedule = GK_MAX(schedule, gk_vk_schedule_bytes(&step->linear));
        }
    }
    for (int i = 0; i < GK_BUF_COUNT; i++) {
        uint64_t rows = i == GK_BUF_LOGITS ? (uint64_t)session->capacity.outputs : batch;
        GK_TRY(gk_vk_table_create(pool, program->width[i] ? rows : 0, (uint64_t)program->width[i] * sizeof(float),
                                  "one token's activations", &session->buffers[i], err));
    }
    GK_TRY(create_scratch(session, prepared, &session->prepared, err));
    GK_TRY(create_scratch(session, schedule, &session->schedule, err));
    partials = GK_MIN(partials, pool->device->limits.buffer / GK_VK_ALIGNMENT * GK_VK_ALIGNMENT);
    GK_TRY(gk_vk_view_create(pool, partials, "attention", &session->partials, err));
    GK_TRY(gk_vk_view_create(pool, GK_MIN(partials, ARRIVALS_BYTES), "attention", &session->arrivals, err));
    return gk_vk_view_create(pool, batch * TOKEN_BYTES, "a batch of this size", &session->tokens, err);
}

static gk_status connect_host(gk_vk_session *session, gk_vk_pool *host, gk_error *err) {
    GK_TRY(gk_vk_view_create(host, session->tokens.size, "a batch of this size", &session->host_tokens, err));
    uint64_t longest = 0, largest = gk_vk_session_save(session, NULL);
    for (const gk_vk_table *table = session->buffers; table < session->buffers + GK_BUF_COUNT; table++) {
        longest = GK_MAX(longest, table->stride);
        largest = GK_MAX(largest, table->stride * table->rows);
    }
    return gk_vk_staging_create(host, GK_MIN(largest, STAGING_BYTES), longest, &session->staging, err);
}

static void clear_table(gk_vk_session *session, const gk_vk_table *table) {
    for (uint64_t row = 0; row < table->rows; row += table->rows_per_piece)
        gk_vk_clear(session->errands, table->pieces[row / table->rows_per_piece]);
}

gk_status gk_vk_session_create(gk_vk_session *session, const gk_vk_weights *weights, const gk_capacity *capacity,
                               gk_error *err) {
    static _Atomic uint64_t serials;
    gk_vk_device *device = weights->pool.device;
    session->weights = weights;
    session->capacity = *capacity;
    session->serial = ++serials;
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
    for (int i = 0; i < GK_BUF_COUNT; i++)
        clear_table(session, &session->buffers[i]);
    for (int i = 0; i < weights->program->step_count; i++)
        clear_table(session, &session->states[i]);
    gk_vk_clear(session->errands, session->arrivals);
    return gk_vk_wait(session->errands, err);
}

/* ---- Batches */

/* Makes session->recorded describe the batch. True if it already did. */
static bool note_shape(gk_vk_session *session, const gk_batch *batch) {
    const gk_batch *old = &session->recorded;
    int count = gk_segment_count(batch), keys = GK_VK_KEY_TILE;
    bool same = old->segment_count == count && old->first_output == batch->first_output &&
                old->output_count == batch->output_count && old->first_step == batch->first_step &&
                old->end_step == batch->end_step;
    for (int i = 0; i < count; i++)
        for (gk_segment s = gk_segment_at(session, batch, i); keys < s.position + s.count && keys <= INT32_MAX / 2;)
            keys *= 2;
    for (int i = 0; i < count; i++) {
        gk_segment segment = gk_segment_at(session, batch, i), *noted = &session->segments[i];
        uint64_t serial = ((const gk_vk_session *)segment.session)->serial;
        same = same && session->serials[i] == serial && noted->count == segment.count && noted->position == keys;
        *noted = segment;
        noted->position = keys;
        session->serials[i] = serial;
    }
    session->recorded = *batch;
    session->recorded.segments = session->segments;
    session->recorded.segment_count = count;
    return same;
}

/* The last step's results, if they are few. The host is likely to want them, and a submission of their own would take
 * longer than the copy. */
static gk_vk_view worth_fetching(const gk_vk_session *session, const gk_batch *batch) {
    const gk_program *program = session->weights->program;
    if (batch->end_step < program->step_count || batch->first_step == batch->end_step)
        return (gk_vk_view){0};
    const gk_step *last = &program->steps[batch->end_step - 1];
    const gk_vk_table *table = &session->buffers[gk_step_output(last)];
    uint64_t count = (uint64_t)(gk_step_output(last) == GK_BUF_LOGITS ? batch->output_count : batch->count);
    bool fits = count <= GK_MIN(table->rows_per_piece, session->staging.size / table->stride);
    return count > 0 && count <= GK_VK_FEW_TOKENS && fits ? gk_vk_rows(table, 0, count) : (gk_vk_view){0};
}

gk_status gk_vk_session_run(void *opaque, const gk_batch *batch, gk_error *err) {
    gk_vk_session *session = opaque;
    GK_TRY(gk_vk_wait(session->batches, err)); /* The last batch may not have fetched its tokens yet. */
    bool has_guests = false;
    for (int i = 0; i < gk_segment_count(batch); i++) {
        gk_segment segment = gk_segment_at(session, batch, i);
        GK_TRY(gk_vk_wait(((gk_vk_session *)segment.session)->errands, err)); /* A failed restore shows here. */
        has_guests |= segment.session != session;
        for (int row = segment.first; row < segment.first + segment.count; row++) {
            int32_t token[] = {batch->tokens ? batch->tokens[row] : 0, segment.position + row - segment.first};
            memcpy(session->host_tokens.mapped + row * sizeof token, token, sizeof token);
        }
    }
    session->fetched = worth_fetching(session, batch);
    if (!note_shape(session, batch) || !gk_vk_replay(session->batches)) {
        gk_vk_copy(session->batches, session->tokens, session->host_tokens);
        gk_vk_record(session);
        if (session->fetched.size)
            gk_vk_copy(session->batches, session->staging, session->fetched);
    }
    /* A guest could be released while its state is in use. */
    return has_guests ? gk_vk_wait(session->batches, err) : gk_vk_submit(session->batches, err);
}

/* ---- Errands */

/* Frees the staging buffer. An errand's results are good only if the batch before it came through. */
static gk_status start_errand(gk_vk_session *session, gk_error *err) {
    session->fetched = (gk_vk_view){0};
    return gk_vk_wait(session->batches, err);
}

static gk_status download(gk_vk_session *session, gk_vk_view src, gk_error *err) {
    GK_TRY(start_errand(session, err));
    gk_vk_copy(session->errands, session->staging, src);
    return gk_vk_wait(session->errands, err);
}

static gk_status upload(gk_vk_session *session, gk_vk_view dst, gk_error *err) {
    gk_vk_copy(session->errands, dst, gk_vk_part(session->staging, 0, dst.size));
    return gk_vk_wait(session->errands, err);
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
    GK_TRY(gk_vk_wait(session->batches, err));
    for (int row = first_row; row < first_row + count;) {
        gk_vk_view rows = next_rows(session, table, row, first_row + count), *fetched = &session->fetched;
        bool is_here = rows.buffer == fetched->buffer && rows.offset >= fetched->offset &&
                       rows.offset + rows.size <= fetched->offset + fetched->size;
        if (!is_here)
            GK_TRY(download(session, rows, err));
        const uint8_t *src = session->staging.mapped + (is_here ? rows.offset - fetched->offset : 0);
        for (uint64_t at = 0; at < rows.size; at += table->stride, row++, dst += width)
            memcpy(dst, src + at, width * sizeof *dst);
    }
    return GK_OK;
}

gk_status gk_vk_session_write(void *opaque, gk_buffer buffer, int first_row, int count, const float *src,
                              gk_error *err) {
    gk_vk_session *session = opaque;
    const gk_vk_table *table = &session->buffers[buffer];
    size_t width = (size_t)session->weights->program->width[buffer];
    GK_TRY(start_errand(session, err));
    for (int row = first_row; row < first_row + count;) {
        gk_vk_view rows = next_rows(session, table, row, first_row + count);
        for (uint64_t at = 0; at < rows.size; at += table->stride, row++, src += width)
            memcpy(session->staging.mapped + at, src, width * sizeof *src);
        GK_TRY(upload(session, rows, err));
    }
    return GK_OK;
}

gk_status gk_vk_session_score(void *opaque, const int32_t *targets, int count, float *loss, gk_error *err) {
    gk_vk_session *session = opaque;
    const gk_vk_table *logits = &session->buffers[GK_BUF_LOGITS];
    uint32_t width = (uint32_t)session->weights->program->width[GK_BUF_LOGITS];
    GK_TRY(start_errand(session, err));
    for (uint64_t row = 0, rows; row < (uint64_t)count; row += rows) {
        rows = GK_MIN(gk_vk_together(logits, row, (uint64_t)count), session->staging.size / sizeof *loss);
        gk_vk_view words = gk_vk_part(session->staging, 0, rows * sizeof *loss);
        /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): host memory is always mapped. */
        memcpy(words.mapped, targets + row, words.size);
        gk_vk_dispatch d = {.kernel = {GK_VK_SCORE, {gk_vk_threads_for(session->pool.device, width / 16)}},
                            .bindings = {gk_vk_rows(logits, row, rows), words},
                            .args.score = {width, (uint32_t)(logits->stride / sizeof(float))}};
        gk_vk_run(session->errands, &d, rows, 1, 1);
        GK_TRY(gk_vk_wait(session->errands, err));
        memcpy(loss + row, words.mapped, words.size);
    }
    return GK_OK;
}

/* Copies the rings and recurrent states to `dst` or from `src`, or with neither only counts their bytes. A failure
 * stays in its stream, for the next run to report. */
static size_t copy_states(gk_vk_session *session, uint8_t *dst, const uint8_t *src) {
    const gk_program *program = session->weights->program;
    size_t done = 0;
    for (int i = 0; i < program->step_count; i++) {
        const gk_vk_table *table = &session->states[i];
        if (gk_step_state(&program->steps[i], &session->capacity).kind == GK_STATE_CACHE)
            continue;
        for (uint64_t row = 0; row < table->rows; row += table->rows_per_piece) {
            gk_vk_view piece = table->pieces[row / table->rows_per_piece];
            for (uint64_t at = 0; (dst || src) && at < piece.size; at += session->staging.size) {
                gk_vk_view part = gk_vk_part(piece, at, GK_MIN(piece.size - at, session->staging.size));
                if (dst && download(session, part, NULL) == GK_OK)
                    memcpy(dst + done + at, session->staging.mapped, part.size);
                if (src && start_errand(session, NULL) == GK_OK) {
                    memcpy(session->staging.mapped, src + done + at, part.size);
                    upload(session, part, NULL);
                }
            }
            done += piece.size;
        }
    }
    return done;
}

size_t gk_vk_session_save(void *opaque, void *dst) {
    return copy_states(opaque, dst, NULL);
}

void gk_vk_session_restore(void *opaque, const void *src) {
    copy_states(opaque, NULL, src);
}
