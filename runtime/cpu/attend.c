/* The ATTEND step: append the batch to the cache, then share out the queries of each cache head. A single token has
 * too few queries to share, so a long cache is cut into spans instead. No cut depends on the number of threads, so
 * neither does the result. */
#include "runtime/cpu/session.h"

#include "base/half.h"

#include <float.h>
#include <math.h>

enum { APPEND_TOKENS = 16, TASK_QUERIES = 48, MAX_SPANS = 16 };

typedef struct attend_job {
    const gk_cpu_session *session;
    const gk_batch *batch;
    const gk_attend_step *step;
    uint16_t *cache;
    int group; /* Query heads for each cache head. */
} attend_job;

static size_t cached_positions(const gk_cpu_session *session) {
    return (size_t)gk_round_up(session->capacity.context, GK_CPU_ROW_GROUP);
}

/* A key and a padded value. */
static size_t cached_halves(const gk_attend_step *step) {
    return (size_t)(step->head_size + gk_round_up(step->head_size, GK_CPU_ROW_GROUP));
}

void gk_cpu_prepare_attend(gk_cpu_session *session) {
    const gk_program *program = session->program;
    session->caches = gk_cpu_alloc(session, (size_t)program->step_count, sizeof *session->caches);
    size_t heads = 0;
    for (int i = 0; session->caches && i < program->step_count; i++) {
        if (program->steps[i].kind != GK_STEP_ATTEND)
            continue;
        const gk_attend_step *step = &program->steps[i].attend;
        size_t position_bytes = step->kv_heads * cached_halves(step) * sizeof(uint16_t);
        session->caches[i] = gk_cpu_alloc(session, cached_positions(session), position_bytes);
        heads = GK_MAX(heads, (size_t)step->heads);
    }
    session->rotations = gk_cpu_alloc(session, (size_t)session->capacity.batch, GK_MAX_HEAD_SIZE * sizeof(float));
    session->spans = gk_cpu_alloc(session, heads * MAX_SPANS, sizeof(gk_cpu_query));
    for (int i = 0; i < session->team.size; i++)
        session->scratch[i].queries = gk_cpu_alloc(session, TASK_QUERIES, sizeof(gk_cpu_query));
}

static gk_cpu_cache cache_of(const attend_job *job, int kv_head) {
    size_t positions = cached_positions(job->session);
    uint16_t *keys = job->cache + kv_head * positions * cached_halves(job->step);
    return (gk_cpu_cache){.keys = keys,
                          .values = keys + positions * job->step->head_size,
                          .capacity = (int)positions,
                          .head_size = job->step->head_size};
}

static float *head_of(const attend_job *job, gk_buffer buffer, int token, int head) {
    return gk_cpu_row(job->session, buffer, token) + (size_t)head * job->step->head_size;
}

/* ---- Positions */

static float *rotations_of(const attend_job *job, int token) {
    return job->session->rotations + (size_t)token * GK_MAX_HEAD_SIZE;
}

static void compute_rotations(const attend_job *job, int token) {
    float *rotations = rotations_of(job, token);
    for (int i = 0; i < job->step->rope_pairs; i++) {
        float angle = (float)(job->batch->position + token) * job->step->rope_freq[i];
        rotations[2 * i] = cosf(angle);
        rotations[2 * i + 1] = sinf(angle);
    }
}

static void norm_and_rotate(const attend_job *job, const gk_norm *norm, int token, float *head) {
    const gk_attend_step *step = job->step;
    if (norm->kind != GK_NORM_NONE)
        job->session->kernels->norm(norm, head, head, step->head_size);
    if (step->rope == GK_ROPE_NONE)
        return;
    const float *rotations = rotations_of(job, token);
    int stride = step->rope == GK_ROPE_ADJACENT ? 2 : 1,
        partner = step->rope == GK_ROPE_ADJACENT ? 1 : step->rope_pairs;
    for (int i = 0; i < step->rope_pairs; i++, head += stride) {
        float x = head[0], y = head[partner], cosine = rotations[2 * i], sine = rotations[2 * i + 1];
        head[0] = x * cosine - y * sine;
        head[partner] = x * sine + y * cosine;
    }
}

/* ---- Appending */

static void append_head(const attend_job *job, int token, int kv_head) {
    const gk_attend_step *step = job->step;
    gk_cpu_cache cache = cache_of(job, kv_head);
    size_t size = (size_t)step->head_size, panel = (size_t)job->session->kernels->panel;
    size_t position = (size_t)job->batch->position + token;

    uint16_t halves[GK_MAX_HEAD_SIZE], *column = cache.keys + position / panel * panel * size + position % panel;
    float *key = head_of(job, GK_BUF_QKV, token, step->heads + kv_head);
    norm_and_rotate(job, &step->k_norm, token, key);
    gk_f32_to_f16_row(key, halves, size);
    for (size_t d = 0; d < size; d++)
        column[d * panel] = halves[d];

    const float *value = head_of(job, GK_BUF_QKV, token, step->heads + step->kv_heads + kv_head);
    for (size_t d = 0; d < size; d += panel)
        gk_f32_to_f16_row(value + d, cache.values + d * cache.capacity + position * panel, GK_MIN(panel, size - d));
}

static void append(const attend_job *job, gk_worker *worker, bool new_rotations) {
    int count = job->batch->count, tasks = (int)gk_ceil_div(count, APPEND_TOKENS);
    for (int task = gk_first_task(worker, tasks); task >= 0; task = gk_next_task(worker)) {
        int first = task * APPEND_TOKENS, end = GK_MIN(count, first + APPEND_TOKENS);
        for (int token = first; new_rotations && token < end; token++)
            compute_rotations(job, token);
        for (int kv_head = 0; kv_head < job->step->kv_heads; kv_head++)
            for (int token = first; token < end; token++)
                append_head(job, token, kv_head);
    }
}

/* ---- Attending */

static void start_query(const attend_job *job, int token, int head, gk_cpu_query *query) {
    const gk_attend_step *step = job->step;
    memcpy(query->q, head_of(job, GK_BUF_QKV, token, head), step->head_size * sizeof(float));
    norm_and_rotate(job, &step->q_norm, token, query->q);
    job->session->kernels->scale(query->q, step->scale, query->q, step->head_size);
    memset(query->out, 0, gk_round_up(step->head_size, GK_CPU_ROW_GROUP) * sizeof(float));
    query->max = -FLT_MAX;
    query->sum = 0;
    query->slope = step->alibi ? step->alibi[head] : 0;
    query->position = job->batch->position + token;
}

static void finish_query(const attend_job *job, int token, int head, const gk_cpu_query *query) {
    float *dst = head_of(job, GK_BUF_ATTN, token, head);
    job->session->kernels->scale(query->out, 1 / query->sum, dst, job->step->head_size);
}

/* A cache head's queries are numbered by token, then by head. Late ones see more and cost more, so they go first. */
static void attend_by_query(const attend_job *job, gk_worker *worker) {
    gk_cpu_query *queries = job->session->scratch[worker->id].queries;
    int group = job->group, total = job->batch->count * group, parts = (int)gk_ceil_div(total, TASK_QUERIES);
    for (int task = gk_first_task(worker, job->step->kv_heads * parts); task >= 0; task = gk_next_task(worker)) {
        int kv_head = task / parts, first = (parts - 1 - task % parts) * TASK_QUERIES;
        int count = GK_MIN(TASK_QUERIES, total - first);
        gk_cpu_cache cache = cache_of(job, kv_head);
        for (int i = 0; i < count; i++)
            start_query(job, (first + i) / group, kv_head * group + (first + i) % group, &queries[i]);
        job->session->kernels->attend(&cache, 0, queries[count - 1].position + 1, queries, count);
        for (int i = 0; i < count; i++)
            finish_query(job, (first + i) / group, kv_head * group + (first + i) % group, &queries[i]);
    }
}

static void merge_query(gk_cpu_query *into, const gk_cpu_query *other, int head_size) {
    float max = GK_MAX(into->max, other->max), kept = expf(into->max - max), added = expf(other->max - max);
#pragma omp simd
    for (int d = 0; d < head_size; d++)
        into->out[d] = into->out[d] * kept + other->out[d] * added;
    into->sum = into->sum * kept + other->sum * added;
    into->max = max;
}

static void attend_by_span(const attend_job *job, gk_worker *worker) {
    const gk_attend_step *step = job->step;
    int end = job->batch->position + 1, length = (int)gk_round_up(gk_ceil_div(end, MAX_SPANS), 2 * GK_CPU_KEY_BLOCK);
    int spans = (int)gk_ceil_div(end, length);
    for (int task = gk_first_task(worker, step->kv_heads * spans); task >= 0; task = gk_next_task(worker)) {
        int kv_head = task / spans, span = task % spans, first = span * length;
        gk_cpu_cache cache = cache_of(job, kv_head);
        gk_cpu_query *queries = job->session->spans + span * step->heads + kv_head * job->group;
        for (int i = 0; i < job->group; i++)
            start_query(job, 0, kv_head * job->group + i, &queries[i]);
        job->session->kernels->attend(&cache, first, first + GK_MIN(length, end - first), queries, job->group);
    }
    for (int head = gk_first_task(worker, step->heads); head >= 0; head = gk_next_task(worker)) {
        gk_cpu_query *query = job->session->spans + head;
        for (int span = 1; span < spans; span++)
            merge_query(query, query + span * step->heads, step->head_size);
        finish_query(job, 0, head, query);
    }
}

void gk_cpu_attend(const gk_cpu_session *session, gk_worker *worker, const gk_batch *batch, int step_index,
                   const gk_attend_step *previous) {
    const gk_attend_step *step = &session->program->steps[step_index].attend;
    attend_job job = {.session = session,
                      .batch = batch,
                      .step = step,
                      .cache = session->caches[step_index],
                      .group = step->heads / step->kv_heads};
    bool same_rotations = previous && previous->rope != GK_ROPE_NONE && previous->rope_freq == step->rope_freq &&
                          previous->rope_pairs == step->rope_pairs;
    append(&job, worker, step->rope != GK_ROPE_NONE && !same_rotations);
    if (batch->count == 1 && batch->position >= 2 * GK_CPU_KEY_BLOCK)
        attend_by_span(&job, worker);
    else
        attend_by_query(&job, worker);
}
