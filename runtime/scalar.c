/* The scalar back end, which defines the answer: weights decoded to floats, plain arithmetic and an F32 cache. It is
 * written to be read, and every other back end is tested against it. */
#include "runtime/scalar.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/parallel.h"
#include "runtime/lower.h"

typedef struct session {
    gk_arena arena;
    const gk_program *program;
    int threads;
    float *buffers[GK_BUF_COUNT];
    float **caches; /* By step: for each position, its key heads and then its value heads. */
    float *normed;  /* A linear step's input, a row for each token. */
    float *scratch; /* For each thread: decoded rows of weights, or one head's attention scores. */
    int64_t scratch_len;
} session;

static float *buffer_row(const session *s, gk_buffer buffer, int row) {
    return s->buffers[buffer] + row * s->program->width[buffer];
}

float gk_scalar_dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

void gk_scalar_norm(const gk_norm *norm, const float *src, float *dst, int64_t count) {
    if (norm->kind == GK_NORM_NONE) {
        memmove(dst, src, (size_t)count * sizeof *dst);
        return;
    }
    double sum = 0, squares = 0;
    for (int64_t i = 0; norm->kind == GK_NORM_LAYER && i < count; i++)
        sum += src[i];
    float mean = (float)(sum / (double)count);
    for (int64_t i = 0; i < count; i++)
        squares += (double)(src[i] - mean) * (src[i] - mean);
    float scale = 1 / sqrtf((float)(squares / (double)count) + norm->eps);
    for (int64_t i = 0; i < count; i++)
        dst[i] = (src[i] - mean) * scale * norm->gain[i] + (norm->bias ? norm->bias[i] : 0);
}

static void embed(const session *s, const gk_embed_step *step, const gk_batch *batch) {
    for (int token = 0; token < batch->count; token++) {
        float *x = buffer_row(s, GK_BUF_RESIDUAL, token);
        gk_decode_row(&step->tokens, batch->tokens[token], x);
        if (!step->positions.data)
            continue;
        gk_decode_row(&step->positions, batch->position + token, s->scratch);
        for (int64_t i = 0; i < step->positions.cols; i++)
            x[i] += s->scratch[i];
    }
}

static float gelu(float x) {
    return x / 2 * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
}

static float silu(float x) {
    return x / (1 + expf(-x));
}

/* What an output becomes, given matrix number `which`'s product. A gate takes its two matrices in turn. */
static float finish(const gk_linear_step *step, int which, float output, float product) {
    switch (step->finish) {
    case GK_FINISH_ADD: return output + product;
    case GK_FINISH_GELU: return gelu(product);
    case GK_FINISH_GATE: return which == 0 ? silu(product) : output * product;
    case GK_FINISH_STORE: break;
    }
    return step->clamp > 0 && fabsf(product) > step->clamp ? copysignf(step->clamp, product) : product;
}

typedef struct product_job {
    const session *s;
    const gk_linear_step *step;
    int which, tokens;
    float *output;
} product_job;

/* A matrix has as many shares of rows as there are threads. */
static void multiply_share(void *state, int64_t share, int worker) {
    const product_job *job = state;
    const session *s = job->s;
    const gk_matrix *matrix = &job->step->matrix[job->which];
    int64_t width = s->program->width[job->step->output];
    float *weights = s->scratch + worker * s->scratch_len;
    for (int64_t row = matrix->rows * share / s->threads; row < matrix->rows * (share + 1) / s->threads; row++) {
        gk_decode_row(matrix, row, weights);
        for (int token = 0; token < job->tokens; token++) {
            float product = gk_scalar_dot(weights, s->normed + token * matrix->cols, matrix->cols);
            float *y = &job->output[token * width + row];
            *y = finish(job->step, job->which, *y, product + (matrix->bias ? matrix->bias[row] : 0));
        }
    }
}

static void linear(const session *s, const gk_linear_step *step, const gk_batch *batch) {
    int first = step->outputs_only ? batch->first_output : 0;
    int tokens = step->outputs_only ? batch->output_count : batch->count;
    if (tokens == 0)
        return;
    int64_t cols = step->matrix[0].cols;
    for (int token = 0; token < tokens; token++)
        gk_scalar_norm(&step->norm, buffer_row(s, step->input, first + token), s->normed + token * cols, cols);

    float *output = buffer_row(s, step->output, step->output == GK_BUF_LOGITS ? 0 : first);
    for (int which = 0; which < step->matrix_count; which++) {
        gk_parallel_for(s->threads, s->threads, multiply_share,
                        &(product_job){.s = s, .step = step, .which = which, .tokens = tokens, .output = output});
        if (step->finish == GK_FINISH_STORE)
            output += step->matrix[which].rows;
    }
}

void gk_scalar_rotate(const gk_attend_step *step, float *qkv, int position) {
    for (int pair = 0; step->rope != GK_ROPE_NONE && pair < step->rope_pairs; pair++) {
        int i = step->rope == GK_ROPE_ADJACENT ? 2 * pair : pair;
        int j = step->rope == GK_ROPE_ADJACENT ? i + 1 : i + step->rope_pairs;
        float angle = (float)position * step->rope_freq[pair], cosine = cosf(angle), sine = sinf(angle);
        for (float *x = qkv; x < qkv + (step->heads + step->kv_heads) * step->head_size; x += step->head_size) {
            float a = x[i], b = x[j];
            x[i] = a * cosine - b * sine;
            x[j] = a * sine + b * cosine;
        }
    }
}

void gk_scalar_place(const gk_attend_step *step, float *qkv, int position) {
    for (int head = 0; head < step->heads + step->kv_heads; head++) {
        float *x = qkv + head * step->head_size;
        gk_scalar_norm(head < step->heads ? &step->q_norm : &step->k_norm, x, x, step->head_size);
    }
    gk_scalar_rotate(step, qkv, position);
}

/* Floats that one position takes in a cache. */
static int64_t cache_width(const gk_attend_step *step) {
    return 2 * (int64_t)step->kv_heads * step->head_size;
}

static void attend_head(const gk_attend_step *step, const float *cache, int head, int position, const float *query,
                        float *scores, float *output) {
    int size = step->head_size;
    int64_t stride = cache_width(step);
    const float *keys = cache + head / (step->heads / step->kv_heads) * size, *values = keys + stride / 2;

    float top = -INFINITY, total = 0;
    for (int past = 0; past <= position; past++) {
        scores[past] = gk_scalar_dot(query, keys + past * stride, size) * step->scale;
        if (step->alibi)
            scores[past] -= step->alibi[head] * (float)(position - past);
        top = GK_MAX(top, scores[past]);
    }
    for (int past = 0; past <= position; past++)
        total += scores[past] = expf(scores[past] - top);

    memset(output, 0, (size_t)size * sizeof *output);
    for (int past = 0; past <= position; past++) {
        float weight = scores[past] / total;
#pragma omp simd
        for (int i = 0; i < size; i++)
            output[i] += weight * values[past * stride + i];
    }
}

typedef struct attend_job {
    const session *s;
    const gk_attend_step *step;
    const float *cache;
    const gk_batch *batch;
} attend_job;

static void attend_tokens(void *state, int64_t head, int worker) {
    const attend_job *job = state;
    const session *s = job->s;
    int64_t at = head * job->step->head_size;
    for (int token = 0; token < job->batch->count; token++)
        attend_head(job->step, job->cache, (int)head, job->batch->position + token,
                    buffer_row(s, GK_BUF_QKV, token) + at, s->scratch + worker * s->scratch_len,
                    buffer_row(s, GK_BUF_ATTN, token) + at);
}

static void attend(const session *s, const gk_attend_step *step, float *cache, const gk_batch *batch) {
    int size = step->head_size;
    for (int token = 0; token < batch->count; token++) {
        float *qkv = buffer_row(s, GK_BUF_QKV, token);
        int position = batch->position + token;
        gk_scalar_place(step, qkv, position);
        memcpy(cache + position * cache_width(step), qkv + step->heads * size, cache_width(step) * sizeof *cache);
    }
    gk_parallel_for(s->threads, step->heads, attend_tokens,
                    &(attend_job){.s = s, .step = step, .cache = cache, .batch = batch});
}

static gk_status run(void *state, const gk_batch *batch, gk_error *err) {
    (void)err;
    const session *s = state;
    for (int i = batch->first_step; i < batch->end_step; i++) {
        const gk_step *step = &s->program->steps[i];
        switch (step->kind) {
        case GK_STEP_EMBED: embed(s, &step->embed, batch); break;
        case GK_STEP_LINEAR: linear(s, &step->linear, batch); break;
        case GK_STEP_ATTEND: attend(s, &step->attend, s->caches[i], batch); break;
        }
    }
    return GK_OK;
}

float gk_scalar_loss(const float *logits, int64_t count, int32_t target) {
    float top = logits[0];
    for (int64_t i = 1; i < count; i++)
        top = GK_MAX(top, logits[i]);
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += expf(logits[i] - top);
    return (float)log(total) + (top - logits[target]);
}

static gk_status read_rows(void *state, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err) {
    (void)err;
    const session *s = state;
    if (count > 0)
        memcpy(dst, buffer_row(s, buffer, first_row), count * s->program->width[buffer] * sizeof *dst);
    return GK_OK;
}

static gk_status write_rows(void *state, gk_buffer buffer, int first_row, int count, const float *src, gk_error *err) {
    (void)err;
    const session *s = state;
    memcpy(buffer_row(s, buffer, first_row), src, count * s->program->width[buffer] * sizeof *src);
    return GK_OK;
}

static void release(void *state) {
    session *s = state;
    gk_arena_free(&s->arena);
    free(s);
}

static gk_status prepare(void *weights, const gk_capacity *capacity, void **out, gk_error *err) {
    session *s = calloc(1, sizeof *s);
    if (!s)
        return gk_fail_memory(err);
    const gk_program *program = s->program = weights;
    int64_t widest = gk_program_widest(program);
    for (int i = 0; i < GK_BUF_COUNT; i++) {
        int rows = i == GK_BUF_LOGITS ? capacity->outputs : capacity->batch;
        s->buffers[i] = GK_NEW(&s->arena, float, rows * program->width[i]);
    }
    s->threads = GK_MAX(capacity->threads, 1);
    s->scratch_len = GK_MAX(widest, capacity->context);
    s->scratch = GK_NEW(&s->arena, float, s->threads * s->scratch_len);
    s->normed = GK_NEW(&s->arena, float, capacity->batch *widest);
    s->caches = GK_NEW(&s->arena, float *, program->step_count);
    for (int i = 0; s->caches && i < program->step_count; i++)
        if (program->steps[i].kind == GK_STEP_ATTEND)
            s->caches[i] = GK_NEW(&s->arena, float, capacity->context *cache_width(&program->steps[i].attend));
    if (s->arena.failed) {
        release(s);
        return gk_fail_memory(err);
    }
    *out = s;
    return GK_OK;
}

/* The program itself serves as the weights. */
static gk_status load(int device, const gk_program *program, void **weights, gk_error *err) {
    (void)device, (void)err;
    *weights = (void *)program;
    return GK_OK;
}

static void unload(void *weights) {
    (void)weights;
}

static int list_devices(gk_device *devices, int capacity, gk_error *err) {
    (void)err;
    if (capacity < 1)
        return 0;
    devices[0] =
        (gk_device){.name = "scalar", .description = "the slow reference that defines the answer", .is_software = true};
    return 1;
}

const gk_backend gk_scalar_backend = {
    .abi = GK_BACKEND_ABI,
    .name = "scalar",
    .batch = 64,
    .list_devices = list_devices,
    .load = load,
    .unload = unload,
    .prepare = prepare,
    .release = release,
    .run = run,
    .read = read_rows,
    .write = write_rows,
};
