/* The ATTEND step. A row of the cache holds a position's key heads, then its value heads. */
#include "runtime/reference/reference.h"

#include <math.h>
#include <string.h>

#include "base/half.h"
#include "base/parallel.h"

gk_attend_step gk_attend_for(const gk_attend_step *step, gk_segment segment) {
    gk_attend_step chosen = *step;
    chosen.rope_freq = gk_rope_freq(step, ((const gk_frame *)segment.session)->capacity.context);
    return chosen;
}

float gk_query_scale(const gk_attend_step *step, int position) {
    int lengths = step->temperature != 0 ? position / step->trained_length : 0;
    return lengths ? step->scale * (1 + step->temperature * log1pf((float)lengths)) : step->scale;
}

/* Queries, then keys unless they are another step's. */
static int placed_heads(const gk_attend_step *step) {
    return step->heads + (step->cache_from ? 0 : step->kv_heads);
}

static float *placed_head(const gk_attend_step *step, float *qkv, int head) {
    return qkv + (head < step->heads ? gk_query_column(step, head) : gk_key_column(step, head - step->heads));
}

void gk_scalar_rotate(const gk_attend_step *step, float *qkv, int position) {
    for (int pair = 0; step->rope != GK_ROPE_NONE && pair < step->rope_pairs; pair++) {
        int i = step->rope == GK_ROPE_ADJACENT ? 2 * pair : pair;
        int j = step->rope == GK_ROPE_ADJACENT ? i + 1 : i + step->rope_pairs;
        float angle = (float)position * step->rope_freq[pair], gain = gk_or_one(step->rope_gain);
        float cosine = cosf(angle) * gain, sine = sinf(angle) * gain;
        for (int head = 0; head < placed_heads(step); head++) {
            float *x = placed_head(step, qkv, head), a = x[i], b = x[j];
            x[i] = a * cosine - b * sine;
            x[j] = a * sine + b * cosine;
        }
    }
}

void gk_scalar_place(const gk_attend_step *step, float *qkv, int position) {
    for (int head = 0; head < placed_heads(step); head++) {
        float *x = placed_head(step, qkv, head);
        gk_scalar_norm(head < step->heads ? &step->q_norm : &step->k_norm, x, x, step->head_size);
    }
    gk_scalar_rotate(step, qkv, position);
}

void gk_round_for_cache(const float *head, int size, int8_t *codes, uint16_t *scales) {
    for (int first = 0; first < size; first += GK_CACHE_BLOCK) {
        int end = GK_MIN(first + GK_CACHE_BLOCK, size);
        float largest = 0, unusable = 0; /* NaN unless all are finite. */
#pragma omp simd reduction(max : largest) reduction(+ : unusable)
        for (int d = first; d < end; d++) {
            largest = GK_MAX(largest, fabsf(head[d]));
            unusable += head[d] * 0;
        }
        /* Too large rather than too small, so that no code passes 127. */
        *scales = gk_f32_to_f16(largest / 127 + 0x1p-24f + unusable);
        float inverse = 1 / gk_f16_to_f32(*scales++);
#pragma omp simd
        for (int d = first; d < end; d++)
            codes[d] = (int8_t)gk_f32_bits(head[d] * inverse + 0x1.8p23f);
    }
}

static void round_heads(float *heads, int count, int size) {
    int8_t codes[GK_MAX_HEAD_SIZE];
    uint16_t scales[GK_MAX_HEAD_SIZE / GK_CACHE_BLOCK];
    for (int head = 0; head < count; head++, heads += size) {
        gk_round_for_cache(heads, size, codes, scales);
        for (int d = 0; d < size; d++)
            heads[d] = (float)codes[d] * gk_f16_to_f32(scales[d / GK_CACHE_BLOCK]);
    }
}

typedef struct attend_job {
    const gk_reference *r;
    gk_attend_step step;
    gk_segment segment;
    float *cache;
    gk_state shape;
} attend_job;

static float *cache_row(const attend_job *job, int position) {
    return job->cache + position % job->shape.length * job->shape.width;
}

static void append(const attend_job *job, float *qkv, int position) {
    const gk_attend_step *step = &job->step;
    const gk_capacity *capacity = &((const gk_frame *)job->segment.session)->capacity;
    if (capacity->q8_keys)
        round_heads(qkv + gk_key_column(step, 0), step->kv_heads, step->head_size);
    if (capacity->q8_values)
        round_heads(qkv + gk_value_column(step, 0), step->kv_heads, gk_head_value_size(step));
    memcpy(cache_row(job, position), qkv + gk_key_column(step, 0), (size_t)job->shape.width * sizeof(float));
}

static void attend_head(const attend_job *job, int head, int token, float *scores) {
    const gk_attend_step *step = &job->step;
    int row = job->segment.first + token, position = job->segment.position + token, size = gk_head_value_size(step);
    int first = step->window ? GK_MAX(position - step->window + 1, 0) : 0;
    int count = (step->bidirectional ? job->segment.position + job->segment.count : position + 1) - first;
    int kv_head = head / (step->heads / step->kv_heads);
    int64_t key = gk_key_column(step, kv_head) - gk_key_column(step, 0),
            value = gk_value_column(step, kv_head) - gk_key_column(step, 0);
    const float *query = gk_frame_row(&job->r->frame, GK_BUF_QKV, row) + gk_query_column(step, head);

    float sink = step->sinks ? step->sinks[head] : -INFINITY, top = sink, scale = gk_query_scale(step, position);
    for (int i = 0; i < count; i++) {
        scores[i] = gk_scalar_dot(query, cache_row(job, first + i) + key, step->head_size) * scale;
        if (step->softcap > 0)
            scores[i] = step->softcap * tanhf(scores[i] / step->softcap);
        if (step->alibi)
            scores[i] -= step->alibi[head] * (float)(position - first - i);
        top = GK_MAX(top, scores[i]);
    }
    float total = expf(sink - top);
    for (int i = 0; i < count; i++)
        total += scores[i] = expf(scores[i] - top);

    float *output = gk_frame_row(&job->r->frame, GK_BUF_ATTN, row) + head * size;
    memset(output, 0, (size_t)size * sizeof *output);
    for (int i = 0; i < count; i++) {
        const float weight = scores[i] / total, *values = cache_row(job, first + i) + value;
#pragma omp simd
        for (int d = 0; d < size; d++)
            output[d] += weight * values[d];
    }
}

static void attend_tokens(void *state, int64_t head, int worker) {
    const attend_job *job = state;
    for (int token = 0; token < job->segment.count; token++)
        attend_head(job, (int)head, token, job->r->scratch + worker * job->r->scratch_len);
}

void gk_reference_attend(const gk_reference *r, const gk_step *step, const gk_batch *batch) {
    for (int i = 0; i < gk_segment_count(batch); i++) {
        gk_segment segment = gk_segment_at(&r->frame, batch, i);
        attend_job job = {.r = r, .step = gk_attend_for(&step->attend, segment), .segment = segment};
        job.cache = gk_segment_state(segment, step, &job.shape);
        for (int token = 0; token < segment.count; token++) {
            float *qkv = gk_frame_row(&r->frame, GK_BUF_QKV, segment.first + token);
            gk_scalar_place(&job.step, qkv, segment.position + token);
            if (!job.step.cache_from)
                append(&job, qkv, segment.position + token);
        }
        gk_parallel_for(r->frame.capacity.threads, job.step.heads, attend_tokens, &job);
    }
}
