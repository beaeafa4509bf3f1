/* The ATTEND step: append the batch to the cache, then share out the queries of each cache head. A single token has
 * too few queries to share, so its work is shared out by spans of positions instead. Every query goes through the same
 * spans and merges them in order, so neither threads nor batches change a result. */
#include "runtime/cpu/session.h"

#include <float.h>
#include <math.h>

enum { APPEND_TOKENS = 16, TASK_QUERIES = 48, SPAN = 2 * GK_CPU_KEY_BLOCK, SPANS_AT_ONCE = 16 };

typedef struct attend_job {
    const gk_cpu_session *session;
    const gk_attend_step *step;
    gk_segment segment;    /* Tokens are counted from its start. */
    const gk_step *writer; /* Of the cache. */
    int group;             /* Query heads for each cache head. */
} attend_job;

void gk_cpu_prepare_attend(gk_cpu_session *session) {
    gk_frame *frame = &session->frame;
    size_t heads = 0;
    for (int i = 0; i < frame->program->step_count; i++)
        if (frame->program->steps[i].kind == GK_STEP_ATTEND)
            heads = GK_MAX(heads, (size_t)frame->program->steps[i].attend.heads);
    session->rotations = gk_frame_alloc(frame, (size_t)frame->capacity.batch, GK_MAX_HEAD_SIZE * sizeof(float));
    session->spans = gk_frame_alloc(frame, heads * (1 + SPANS_AT_ONCE), sizeof(gk_cpu_query));
    for (int i = 0; i < session->team.running; i++) {
        session->scratch[i].queries = gk_frame_alloc(frame, TASK_QUERIES, sizeof(gk_cpu_query));
        session->scratch[i].earlier = gk_frame_alloc(frame, TASK_QUERIES, sizeof(gk_cpu_query));
    }
}

static gk_cpu_cache cache_of(const attend_job *job, int kv_head) {
    gk_cpu_cache cache = gk_cpu_cache_of(job->segment.session, job->writer, kv_head);
    cache.softcap = job->step->softcap;
    return cache;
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

static void append_head(const attend_job *job, int kv_head, int first, int end) {
    const gk_attend_step *step = job->step;
    gk_cpu_cache cache = cache_of(job, kv_head);
    for (int token = first; token < end; token++) {
        float *qkv = token_row(job, GK_BUF_QKV, token), *key = qkv + gk_key_column(step, kv_head);
        norm_and_rotate(job, &step->k_norm, token, key);
        gk_cpu_cache_append(&cache, job->session->kernels->panel, job->segment.position + token, key,
                            qkv + gk_value_column(step, kv_head));
    }
}

static void append(const attend_job *job, gk_worker *worker, bool new_rotations) {
    int count = job->segment.count, tasks = (int)gk_ceil_div(count, APPEND_TOKENS);
    for (int task = gk_first_task(worker, tasks); task >= 0; task = gk_next_task(worker)) {
        int first = task * APPEND_TOKENS, end = GK_MIN(count, first + APPEND_TOKENS);
        for (int token = first; new_rotations && token < end; token++)
            compute_rotations(job, token);
        for (int kv_head = 0; kv_head < job->step->kv_heads && !job->step->cache_from; kv_head++)
            append_head(job, kv_head, first, end);
    }
}

/* ---- Attending */

static int first_seen(const attend_job *job, int token) {
    return job->step->window ? GK_MAX(job->segment.position + token - job->step->window + 1, 0) : 0;
}

static int first_block(const attend_job *job, int token) {
    return first_seen(job, token) / GK_CPU_KEY_BLOCK * GK_CPU_KEY_BLOCK;
}

static void forget_span(const attend_job *job, gk_cpu_query *query) {
    memset(query->out, 0, gk_round_up(gk_head_value_size(job->step), GK_CPU_ROW_GROUP) * sizeof(float));
    query->max = -FLT_MAX;
    query->sum = 0;
}

static void start_query(const attend_job *job, int token, int head, gk_cpu_query *query) {
    const gk_attend_step *step = job->step;
    int position = job->segment.position + token;
    memcpy(query->q, token_row(job, GK_BUF_QKV, token) + gk_query_column(step, head), step->head_size * sizeof(float));
    norm_and_rotate(job, &step->q_norm, token, query->q);
    job->session->kernels->scale(query->q, gk_query_scale(step, position), query->q, step->head_size);
    forget_span(job, query);
    query->slope = step->alibi ? step->alibi[head] : 0;
    query->first = first_seen(job, token);
    query->position = step->bidirectional ? job->segment.position + job->segment.count - 1 : position;
}

/* A span that the query does not see changes nothing, on either side. */
static void merge_span(const attend_job *job, gk_cpu_query *into, const gk_cpu_query *span) {
    float max = GK_MAX(into->max, span->max), kept = expf(into->max - max), added = expf(span->max - max);
    int size = gk_head_value_size(job->step);
#pragma omp simd
    for (int d = 0; d < size; d++)
        into->out[d] = into->out[d] * kept + span->out[d] * added;
    into->sum = into->sum * kept + span->sum * added;
    into->max = max;
}

static void finish_query(const attend_job *job, int token, int head, const gk_cpu_query *query) {
    int size = gk_head_value_size(job->step);
    float sum = query->sum + (job->step->sinks ? expf(job->step->sinks[head] - query->max) : 0);
    job->session->kernels->scale(query->out, 1 / sum, token_row(job, GK_BUF_ATTN, token) + (size_t)head * size, size);
}

/* The part of a span that lies from `start` to `end` - 1. */
static void attend_span(const attend_job *job, const gk_cpu_cache *cache, int span, int start, int end,
                        gk_cpu_query *queries, int count) {
    job->session->kernels->attend(cache, GK_MAX(start, span * SPAN), span * SPAN + GK_MIN(SPAN, end - span * SPAN),
                                  queries, count);
}

/* Returns the queries with their attention to all spans. */
static const gk_cpu_query *attend_spans(const attend_job *job, const gk_cpu_scratch *scratch, int kv_head, int start,
                                        int count) {
    gk_cpu_cache cache = cache_of(job, kv_head);
    int end = scratch->queries[count - 1].position + 1, first_span = start / SPAN, last_span = (end - 1) / SPAN;
    for (int span = first_span; span <= last_span; span++) {
        attend_span(job, &cache, span, start, end, scratch->queries, count);
        for (int i = 0; last_span > first_span && i < count; i++) {
            if (span == first_span)
                forget_span(job, &scratch->earlier[i]);
            merge_span(job, &scratch->earlier[i], &scratch->queries[i]);
            forget_span(job, &scratch->queries[i]);
        }
    }
    return last_span > first_span ? scratch->earlier : scratch->queries;
}

/* A cache head's queries are numbered by token, then by head. Late ones see more and cost more, so they go first. */
static void attend_by_query(const attend_job *job, gk_worker *worker) {
    const gk_cpu_scratch *scratch = &job->session->scratch[worker->id];
    int group = job->group, total = job->segment.count * group, parts = (int)gk_ceil_div(total, TASK_QUERIES);
    for (int task = gk_first_task(worker, job->step->kv_heads * parts); task >= 0; task = gk_next_task(worker)) {
        int kv_head = task / parts, first = (parts - 1 - task % parts) * TASK_QUERIES;
        int count = GK_MIN(TASK_QUERIES, total - first);
        for (int i = 0; i < count; i++)
            start_query(job, (first + i) / group, kv_head * group + (first + i) % group, &scratch->queries[i]);
        const gk_cpu_query *results = attend_spans(job, scratch, kv_head, first_block(job, first / group), count);
        for (int i = 0; i < count; i++)
            finish_query(job, (first + i) / group, kv_head * group + (first + i) % group, &results[i]);
    }
}

static void attend_by_span(const attend_job *job, gk_worker *worker) {
    const gk_attend_step *step = job->step;
    gk_cpu_query *earlier = job->session->spans, *parts = earlier + step->heads;
    int start = first_block(job, 0), end = job->segment.position + 1, end_span = (end - 1) / SPAN + 1;
    for (int first = start / SPAN; first < end_span; first += SPANS_AT_ONCE) {
        int spans = GK_MIN(SPANS_AT_ONCE, end_span - first);
        for (int task = gk_first_task(worker, step->kv_heads * spans); task >= 0; task = gk_next_task(worker)) {
            int kv_head = task / spans, span = task % spans;
            gk_cpu_cache cache = cache_of(job, kv_head);
            gk_cpu_query *queries = parts + span * step->heads + kv_head * job->group;
            for (int i = 0; i < job->group; i++)
                start_query(job, 0, kv_head * job->group + i, &queries[i]);
            attend_span(job, &cache, first + span, start, end, queries, job->group);
        }
        for (int head = gk_first_task(worker, step->heads); head >= 0; head = gk_next_task(worker)) {
            if (first == start / SPAN)
                forget_span(job, &earlier[head]);
            for (int span = 0; span < spans; span++)
                merge_span(job, &earlier[head], &parts[span * step->heads + head]);
            if (first + spans == end_span)
                finish_query(job, 0, head, &earlier[head]);
        }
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
        attend_job job = {.session = run->session,
                          .step = &step,
                          .segment = segment,
                          .writer = whole - step.cache_from,
                          .group = step.heads / step.kv_heads};
        append(&job, run->worker, new_rotations);
        if (segment.count == 1 && segment.position - first_block(&job, 0) >= SPAN)
            attend_by_span(&job, run->worker);
        else
            attend_by_query(&job, run->worker);
    }
}
