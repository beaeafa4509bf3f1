/* Before each linear step its input is read back from the device, normed as the step will norm it, and added to
 * the sums. Each sum is added to by one thread in a fixed order, so the result does not depend on their number. */
#include "calibrate/collect.h"

#include <math.h>

#include "base/parallel.h"
#include "base/system.h"
#include "calibrate/gemm.h"
#include "runtime/reference/reference.h"

/* The triangle of products is covered by strips of this many rows, which never cross a band. */
enum { STRIP = 128 };

typedef struct step_sums {
    float *squares, *products, *first;
} step_sums;

typedef struct collector {
    gk_arena arena;
    const gk_program *program;
    int64_t band;
    int threads, chunks;
    int position, tokens; /* Of the current batch. */
    step_sums *sums;      /* By step. */
    float *input;
    float *strips; /* One for each thread. */
} collector;

static void add_strip(const collector *c, int64_t cols, int64_t first, float *strip, float *products) {
    int64_t rows = GK_MIN(STRIP, cols - first), start = first - first % c->band, width = first + rows - start;
    memset(strip, 0, (size_t)(rows * width) * sizeof *strip);
    gk_gemm(rows, width, c->tokens, (gk_view){c->input + first, 1, cols}, (gk_view){c->input + start, cols, 1}, strip,
            width);
    for (int64_t i = 0; i < rows; i++) {
        float *row = products + gk_products_row(c->band, first + i);
#pragma omp simd
        for (int64_t k = 0; k <= first + i - start; k++)
            row[k] += strip[i * width + k];
    }
}

static void add_squares(const collector *c, int64_t cols, int64_t first, float *squares) {
    float sums[STRIP] = {0};
    int64_t count = GK_MIN(STRIP, cols - first);
    for (const float *x = c->input + first; x < c->input + c->tokens * cols; x += cols)
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            sums[i] += x[i] * x[i];
    for (int64_t i = 0; i < count; i++)
        squares[first + i] += sums[i];
}

typedef struct step_job {
    const collector *c;
    const gk_norm *norm;
    const step_sums *sums;
    int64_t cols;
} step_job;

static void norm_token(void *state, int64_t token, int worker) {
    (void)worker;
    const step_job *job = state;
    float *row = job->c->input + token * job->cols;
    gk_scalar_norm(job->norm, row, row, job->cols);
}

static void add_columns(void *state, int64_t strip, int worker) {
    const step_job *job = state;
    const collector *c = job->c;
    add_squares(c, job->cols, strip * STRIP, job->sums->squares);
    if (c->band > 0)
        add_strip(c, job->cols, strip * STRIP, c->strips + worker * STRIP * c->band, job->sums->products);
}

static gk_status observe(void *state, gk_context *context, int index, gk_error *err) {
    const collector *c = state;
    if (c->program->steps[index].kind != GK_STEP_LINEAR)
        return GK_OK;
    const gk_linear_step *step = &c->program->steps[index].linear;
    int64_t cols = step->matrix[0].cols;
    GK_TRY(gk_context_read(context, index, step->input, c->input, err));
    step_job job = {.c = c, .norm = &step->norm, .sums = &c->sums[index], .cols = cols};
    if (step->norm.kind != GK_NORM_NONE)
        gk_parallel_for(c->threads, c->tokens, norm_token, &job);
    for (int64_t i = 0; c->position == 0 && c->sums[index].first && i < cols; i++)
        c->sums[index].first[i] += c->input[i] / (float)c->chunks;
    gk_parallel_for(c->threads, (cols + STRIP - 1) / STRIP, add_columns, &job);
    return GK_OK;
}

static int64_t product_count(const collector *c, const gk_step *step) {
    return c->band > 0 && step->kind == GK_STEP_LINEAR ? gk_products_row(c->band, step->linear.matrix[0].cols) : 0;
}

static gk_status check_room(const collector *c, gk_error *err) {
    uint64_t bytes = 0;
    for (int i = 0; i < c->program->step_count; i++)
        bytes += sizeof(float) * (uint64_t)product_count(c, &c->program->steps[i]);
    if (bytes > gk_usable_memory())
        return gk_fail(err, GK_ERR_MEMORY, "correlations in bands of %d need %s of memory; use narrower bands",
                       (int)c->band, gk_format_bytes(bytes).text);
    return GK_OK;
}

static gk_status add_entries(collector *c, gk_imatrix *imatrix, float tokens, gk_error *err) {
    gk_arena *arena = &imatrix->file->arena;
    const float *count = gk_arena_copy(arena, &tokens, sizeof tokens);
    for (int i = 0; i < c->program->step_count; i++) {
        const gk_step *step = &c->program->steps[i];
        if (step->kind != GK_STEP_LINEAR)
            continue;
        int64_t cols = step->linear.matrix[0].cols;
        c->sums[i].squares = GK_NEW(arena, float, (size_t)cols);
        c->sums[i].products = c->band > 0 ? GK_NEW(arena, float, (size_t)product_count(c, step)) : NULL;
        c->sums[i].first = c->band > 0 && step->linear.output == GK_BUF_QKV ? GK_NEW(arena, float, (size_t)cols) : NULL;
        for (int which = 0; which < step->linear.matrix_count; which++) {
            gk_str name = gk_arena_str(arena, step->linear.matrix[which].name);
            gk_imatrix_entry entry = {.name = name,
                                      .columns = cols,
                                      .experts = 1,
                                      .sums = c->sums[i].squares,
                                      .counts = count,
                                      .products = c->sums[i].products,
                                      .first = c->sums[i].first};
            GK_TRY(gk_arena_check(arena, err));
            GK_TRY(gk_imatrix_add(imatrix, &entry, err));
        }
    }
    return GK_OK;
}

static gk_status check_finite(const gk_imatrix *imatrix, const char *path, gk_error *err) {
    for (const gk_imatrix_entry *entry = imatrix->entries; entry < imatrix->entries + imatrix->count; entry++)
        for (int64_t i = 0; i < entry->columns; i++)
            if (!isfinite(entry->sums[i]))
                return gk_fail(err, GK_ERR_FORMAT,
                               "%s: the input of %.*s is not a number; verify the file and test the device", path,
                               GK_STR_ARG(entry->name));
    return GK_OK;
}

static gk_status collect(collector *c, gk_context *context, const gk_corpus *corpus, const gk_progress *progress,
                         gk_imatrix *imatrix, gk_error *err) {
    int batch = gk_context_capacity(context)->batch;
    int64_t total = (int64_t)corpus->chunk_count * corpus->chunk_size;
    if (c->program->needs)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: a model with %s cannot be calibrated; use llama.cpp",
                       gk_context_model(context)->plan->path, gk_feature_name(c->program->needs));
    GK_TRY(check_room(c, err));
    c->sums = GK_NEW(&c->arena, step_sums, (size_t)c->program->step_count);
    c->input = GK_NEW(&c->arena, float, (size_t)(batch * gk_program_widest(c->program)));
    c->strips = GK_NEW(&c->arena, float, (size_t)(c->threads * STRIP * c->band));
    GK_TRY(gk_arena_check(&c->arena, err));
    GK_TRY(add_entries(c, imatrix, (float)total, err));

    for (int64_t done = 0; done < total; done += c->tokens) {
        c->position = (int)(done % corpus->chunk_size);
        c->tokens = GK_MIN(batch, corpus->chunk_size - c->position);
        GK_TRY(gk_progress_report(progress, "collecting inputs", (uint64_t)done, (uint64_t)total, err));
        gk_context_truncate(context, (size_t)c->position);
        GK_TRY(gk_context_advance(context, corpus->tokens + done, c->tokens, 0, &(gk_observer){observe, c}, err));
        GK_TRY(check_finite(imatrix, gk_context_model(context)->plan->path, err));
    }
    gk_imatrix_describe(imatrix, corpus->path, (uint32_t)corpus->chunk_count, (uint32_t)corpus->chunk_size);
    return gk_arena_check(&imatrix->file->arena, err);
}

gk_status gk_collect_inputs(gk_context *context, const gk_corpus *corpus, const gk_progress *progress,
                            gk_imatrix *imatrix, gk_error *err) {
    collector c = {.program = &gk_context_model(context)->program,
                   .band = imatrix->band,
                   .threads = gk_context_capacity(context)->threads,
                   .chunks = corpus->chunk_count};
    gk_status status = collect(&c, context, corpus, progress, imatrix, err);
    gk_arena_free(&c.arena);
    return status;
}
