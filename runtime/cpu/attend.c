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
    const gk_attend_step *step;
    gk_segment segment; /* Tokens are counted from its start. */
    uint16_t *cache;
    int positions;
    int group; /* Query heads for each cache head. */
} attend_job;

static size_t cached_positions(gk_state state) {
    return (size_t)gk_round_up(state.length, GK_CPU_ROW_GROUP);
}

/* A key and a padded value. */
static size_t cached_halves(const gk_attend_step *step) {
    return (size_t)(step->head_size + gk_round_up(gk_head_value_size(step), GK_CPU_ROW_GROUP));
}

double gk_cpu_cache_size(const gk_attend_step *step, gk_state state) {
    return (double)cached_positions(state) * step->kv_heads * (double)cached_halves(step) * sizeof(uint16_t);
}

void gk_cpu_prepare_attend(gk_cpu_session *session) {
    gk_frame *frame = &session->frame;
    size_t heads = 0;
    for (int i = 0; i < frame->program->step_count; i++)
        if (frame->program->steps[i].kind == GK_STEP_ATTEND)
            heads = GK_MAX(heads, (size_t)frame->program->steps[i].attend.heads);
    session->rotations = gk_frame_alloc(frame, (size_t)frame->capacity.batch, GK_MAX_HEAD_SIZE * sizeof(float));
    session->spans = gk_frame_alloc(frame, heads * MAX_SPANS, sizeof(gk_cpu_query));
    for (int i = 0; i < session->team.running; i++)
        session->scratch[i].queries = gk_frame_alloc(frame, TASK_QUERIES, sizeof(gk_cpu_query));
}

static gk_cpu_cache cache_of(const attend_job *job, int kv_head) {
    const gk_attend_step *step = job->step;
    uint16_t *keys = job->cache + (size_t)kv_head * job->positions * cached_halves(step);
    return (gk_cpu_cache){.keys = keys,
                          .values = keys + (size_t)job->positions * step->head_size,
                          .capacity = job->positions,
                          .head_size = step->head_size,
                          .value_size = gk_head_value_size(step),
                          .softcap = step->softcap};
}

static float *token_row(const attend_job *job, gk_buffer buffer, int token) {
    return gk_frame_row(&job->session->frame, buffer, job->segment.first + token);
}

/* ---- Positions */

static float *rotations_of(const attend_job *job, int token) {
    return job->session->rotations + (size_t)(job->segment.first + token) * GK_MAX_HEAD_SIZE;
}

static void compute_rotations(const attend_job *job, int token) {
    float *rotations = rotations_of(job, token), gain = gk_or_one(job->step->rope_gain);
    for (int i = 0; i < job->step->rope_pairs; i++) {
        float angle = (float)(job->segment.position + token) * job->step->rope_freq[i];
        rotations[2 * i] = cosf(angle) * gain;
        rotations[2 * i + 1] = sinf(angle) * gain;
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
    size_t position = (size_t)((job->segment.position + token) % cache.capacity);

    uint16_t halves[GK_MAX_HEAD_SIZE], *column = cache.keys + position / panel * panel * size + position % panel;
    float *key = token_row(job, GK_BUF_QKV, token) + gk_key_column(step, kv_head);
    norm_and_rotate(job, &step->k_norm, token, key);
    gk_f32_to_f16_row(key, halves, size);
    for (size_t d = 0; d < size; d++)
        column[d * panel] = halves[d];

    const float *value = token_row(job, GK_BUF_QKV, token) + gk_value_column(step, kv_head);
    size = (size_t)cache.value_size;
    for (size_t d = 0; d < size; d += panel)
        gk_f32_to_f16_row(value + d, cache.values + d * cache.capacity + position * panel, GK_MIN(panel, size - d));
}

static void append(const attend_job *job, gk_worker *worker, bool new_rotations) {
    int count = job->segment.count, tasks = (int)gk_ceil_div(count, APPEND_TOKENS);
    for (int task = gk_first_task(worker, tasks); task >= 0; task = gk_next_task(worker)) {
        int first = task * APPEND_TOKENS, end = GK_MIN(count, first + APPEND_TOKENS);
        for (int token = first; new_rotations && token < end; token++)
            compute_rotations(job, token);
        for (int kv_head = 0; kv_head < job->step->kv_heads && !job->step->cache_from; kv_head++)
            for (int token = first; token < end; token++)
                append_head(job, token, kv_head);
    }
}

/* ---- Attending */

static int first_seen(const attend_job *job, int token) {
    return job->step->window ? GK_MAX(job->segment.position + token - job->step->window + 1, 0) : 0;
}

static int first_block(const attend_job *job, int token) {
    return first_seen(job, token) / GK_CPU_KEY_BLOCK * GK_CPU_KEY_BLOCK;
}

static void start_query(const attend_job *job, int token, int head, bool with_sink, gk_cpu_query *query) {
    const gk_attend_step *step = job->step;
    int position = job->segment.position + token;
    memcpy(query->q, token_row(job, GK_BUF_QKV, token) + gk_query_column(step, head), step->head_size * sizeof(float));
    norm_and_rotate(job, &step->q_norm, token, query->q);
    job->session->kernels->scale(query->q, gk_query_scale(step, position), query->q, step->head_size);
    memset(query->out, 0, gk_round_up(gk_head_value_size(step), GK_CPU_ROW_GROUP) * sizeof(float));
    query->max = with_sink && step->sinks ? step->sinks[head] : -FLT_MAX;
    query->sum = with_sink && step->sinks ? 1 : 0;
    query->slope = step->alibi ? step->alibi[head] : 0;
    query->first = first_seen(job, token);
    query->position = step->bidirectional ? job->segment.position + job->segment.count - 1 : position;
}

static void finish_query(const attend_job *job, int token, int head, const gk_cpu_query *query) {
    int size = gk_head_value_size(job->step);
    job->session->kernels->scale(query->out, 1 / query->sum, token_row(job, GK_BUF_ATTN, token) + (size_t)head * size,
                                 size);
}

/* A cache head's queries are numbered by token, then by head. Late ones see more and cost more, so they go first. */
static void attend_by_query(const attend_job *job, gk_worker *worker) {
    gk_cpu_query *queries = job->session->scratch[worker->id].queries;
    int group = job->group, total = job->segment.count * group, parts = (int)gk_ceil_div(total, TASK_QUERIES);
    for (int task = gk_first_task(worker, job->step->kv_heads * parts); task >= 0; task = gk_next_task(worker)) {
        int kv_head = task / parts, first = (parts - 1 - task % parts) * TASK_QUERIES;
        int count = GK_MIN(TASK_QUERIES, total - first);
        gk_cpu_cache cache = cache_of(job, kv_head);
        for (int i = 0; i < count; i++)
            start_query(job, (first + i) / group, kv_head * group + (first + i) % group, true, &queries[i]);
        job->session->kernels->attend(&cache, first_block(job, first / group), queries[count - 1].position + 1, queries,
                                      count);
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
    int start = first_block(job, 0), end = job->segment.position + 1;
    int length = (int)gk_round_up(gk_ceil_div(end - start, MAX_SPANS), 2 * GK_CPU_KEY_BLOCK);
    int spans = (int)gk_ceil_div(end - start, length);
    for (int task = gk_first_task(worker, step->kv_heads * spans); task >= 0; task = gk_next_task(worker)) {
        int kv_head = task / spans, span = task % spans, first = start + span * length;
        gk_cpu_cache cache = cache_of(job, kv_head);
        gk_cpu_query *queries = job->session->spans + span * step->heads + kv_head * job->group;
        for (int i = 0; i < job->group; i++)
            start_query(job, 0, kv_head * job->group + i, span == 0, &queries[i]);
        job->session->kernels->attend(&cache, first, first + GK_MIN(length, end - first), queries, job->group);
    }
    for (int head = gk_first_task(worker, step->heads); head >= 0; head = gk_next_task(worker)) {
        gk_cpu_query *query = job->session->spans + head;
        for (int span = 1; span < spans; span++)
            merge_query(query, query + span * step->heads, gk_head_value_size(step));
        finish_query(job, 0, head, query);
    }
}

static bool same_rotations(const gk_attend_step *a, const gk_attend_step *b) {
    return a && a->rope_freq == b->rope_freq && a->long_rope_freq == b->long_rope_freq &&
           a->rope_pairs == b->rope_pairs && a->rope_gain == b->rope_gain;
}

void gk_cpu_attend(gk_cpu_run *run, const gk_step *whole) {
    bool new_rotations = whole->attend.rope != GK_ROPE_NONE && !same_rotations(run->rotated, &whole->attend);
    run->rotated = new_rotations ? &whole->attend : run->rotated;
    for (int i = 0; i < gk_segment_count(run->batch); i++) {
        gk_segment segment = gk_segment_at(&run->session->frame, run->batch, i);
        gk_attend_step step = gk_attend_for(&whole->attend, segment);
        gk_state state;
        attend_job job = {.session = run->session,
                          .step = &step,
                          .segment = segment,
                          .cache = gk_segment_state(segment, whole, &state),
                          .group = step.heads / step.kv_heads};
        job.positions = (int)cached_positions(state);
        append(&job, run->worker, new_rotations);
        if (segment.count == 1 && segment.position - first_block(&job, 0) >= 2 * GK_CPU_KEY_BLOCK)
            attend_by_span(&job, run->worker);
        else
            attend_by_query(&job, run->worker);
    }
}
