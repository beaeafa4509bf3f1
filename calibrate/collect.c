/* Before each linear step its input is read back from the device, normed as the step will norm it, and added to
 * the sums. Each sum is added to by one thread in a fixed order, so the result does not depend on their number. */
#include "calibrate/collect.h"

#include <math.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "base/system.h"
#include "calibrate/gemm.h"
#include "calibrate/inputs.h"

/* The triangle of products is covered by strips of this many rows, which never cross a band. */
enum { STRIP = 128 };

typedef struct step_sums {
    float *squares, *counts, *first;
    float *products; /* Freed as soon as they are packed, so that memory never holds both forms of all. */
    char *correlations;
} step_sums;

typedef struct collector {
    gk_arena arena;
    const gk_program *program;
    int64_t band;
    int threads, chunks;
    int position, tokens; /* Of the current batch. */
    step_sums *sums;      /* By step. */
    gk_inputs inputs;
    float *strips; /* One for each thread. */
} collector;

static void add_strip(const collector *c, int64_t cols, int64_t first, float *strip, float *products) {
    int64_t rows = GK_MIN(STRIP, cols - first), start = first - first % c->band, width = first + rows - start;
    const float *input = c->inputs.rows;
    memset(strip, 0, (size_t)(rows * width) * sizeof *strip);
    gk_gemm(rows, width, c->tokens, (gk_view){input + first, 1, cols}, (gk_view){input + start, cols, 1}, strip, width);
    for (int64_t i = 0; i < rows; i++) {
        float *row = products + gk_products_row(c->band, first + i);
#pragma omp simd
        for (int64_t k = 0; k <= first + i - start; k++)
            row[k] += strip[i * width + k];
    }
}

static void add_squares(const float *input, int rows, int64_t cols, int64_t first, float *squares) {
    float sums[STRIP] = {0};
    int64_t count = GK_MIN(STRIP, cols - first);
    for (int64_t at = first; at < rows * cols; at += cols)
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            sums[i] += input[at + i] * input[at + i];
    for (int64_t i = 0; i < count; i++)
        squares[first + i] += sums[i];
}

typedef struct step_job {
    const collector *c;
    const step_sums *sums;
    int64_t cols;
    int matrices;
} step_job;

static void add_columns(void *state, int64_t strip, int worker) {
    const step_job *job = state;
    const collector *c = job->c;
    const int *ends = c->inputs.ends;
    for (int m = 0; m < job->matrices; m++)
        add_squares(c->inputs.rows + ends[m - 1] * job->cols, ends[m] - ends[m - 1], job->cols, strip * STRIP,
                    job->sums->squares + m * job->cols);
    if (job->sums->products)
        add_strip(c, job->cols, strip * STRIP, c->strips + worker * STRIP * c->band, job->sums->products);
}

static gk_status observe(void *state, gk_context *context, int index, gk_error *err) {
    const collector *c = state;
    if (c->program->steps[index].kind != GK_STEP_LINEAR)
        return GK_OK;
    const gk_linear_step *step = &c->program->steps[index].linear;
    const step_sums *sums = &c->sums[index];
    step_job job = {.c = c, .sums = sums, .cols = step->matrix[0].cols, .matrices = gk_stack_size(step)};
    GK_TRY(gk_inputs_read(&c->inputs, context, index, c->tokens, err));
    for (int m = 0; m < job.matrices; m++)
        sums->counts[m] += (float)(c->inputs.ends[m] - c->inputs.ends[m - 1]);
    for (int64_t i = 0; c->position == 0 && sums->first && i < job.cols; i++)
        sums->first[i] += c->inputs.rows[i] / (float)c->chunks;
    gk_parallel_for(c->threads, (job.cols + STRIP - 1) / STRIP, add_columns, &job);
    return GK_OK;
}

/* An expert sees too few tokens for correlations, and a router is never rounded. */
static int64_t product_count(int64_t band, const gk_step *step) {
    bool kept = band > 0 && step->kind == GK_STEP_LINEAR && !step->linear.stack.matrices &&
                step->linear.output != GK_BUF_SCORES;
    return kept ? gk_products_row(band, step->linear.matrix[0].cols) : 0;
}

static bool feeds_attention(const gk_step *step) {
    if (step->linear.output != GK_BUF_QKV)
        return false;
    while (step->kind < GK_STEP_ATTEND)
        step++;
    return step->kind == GK_STEP_ATTEND;
}

gk_status gk_check_room_to_collect(const gk_program *program, int64_t band, gk_error *err) {
    uint64_t bytes = 0;
    for (int i = 0; i < program->step_count; i++)
        bytes += sizeof(float) * (uint64_t)product_count(band, &program->steps[i]);
    if (bytes > gk_usable_memory())
        return gk_fail(err, GK_ERR_MEMORY, "correlations in bands of %d need %s of memory; use narrower bands",
                       (int)band, gk_format_bytes(bytes).text);
    return GK_OK;
}

static gk_status add_entries(collector *c, gk_imatrix *imatrix, gk_error *err) {
    gk_arena *arena = &imatrix->file->arena;
    for (int i = 0; i < c->program->step_count; i++) {
        const gk_step *step = &c->program->steps[i];
        if (step->kind != GK_STEP_LINEAR)
            continue;
        int64_t cols = step->linear.matrix[0].cols, matrices = gk_stack_size(&step->linear);
        int64_t products = product_count(c->band, step);
        step_sums *sums = &c->sums[i];
        sums->squares = GK_NEW(arena, float, (size_t)(matrices * cols));
        sums->counts = GK_NEW(arena, float, (size_t)matrices);
        sums->products = products ? calloc((size_t)products, sizeof(float)) : NULL;
        if (products && !sums->products)
            return gk_fail_memory(err);
        sums->correlations = products ? GK_NEW(arena, char, gk_correlation_bytes(c->band, cols)) : NULL;
        sums->first = products && feeds_attention(step) ? GK_NEW(arena, float, (size_t)cols) : NULL;
        for (int which = 0; which < gk_tensors_in_step(&step->linear); which++) {
            gk_imatrix_entry entry = {.name = gk_arena_str(arena, step->linear.matrix[which].name),
                                      .columns = cols,
                                      .experts = matrices,
                                      .sums = sums->squares,
                                      .counts = sums->counts,
                                      .correlations = sums->correlations,
                                      .first = sums->first};
            GK_TRY(gk_arena_check(arena, err));
            GK_TRY(gk_imatrix_add(imatrix, &entry, err));
        }
    }
    return GK_OK;
}

static gk_status check_finite(const gk_imatrix *imatrix, const char *path, gk_error *err) {
    for (const gk_imatrix_entry *entry = imatrix->entries; entry < imatrix->entries + imatrix->count; entry++)
        for (int64_t i = 0; i < entry->columns * entry->experts; i++)
            if (!isfinite(entry->sums[i]))
                return gk_fail(err, GK_ERR_FORMAT,
                               "%s: the input of %.*s is not a number; verify the file and test the device", path,
                               GK_STR_ARG(entry->name));
    return GK_OK;
}

static void pack_step(void *state, int64_t index, int worker) {
    (void)worker;
    const collector *c = state;
    step_sums *sums = &c->sums[index];
    int64_t cols = sums->products ? c->program->steps[index].linear.matrix[0].cols : 0;
    for (int64_t first = 0; first < cols; first += c->band)
        gk_pack_band(sums->products + gk_products_row(c->band, first), sums->squares + first,
                     GK_MIN(c->band, cols - first), sums->correlations + gk_correlation_bytes(c->band, first));
    free(sums->products);
    sums->products = NULL;
}

static gk_status collect(collector *c, gk_context *context, const gk_corpus *corpus, const gk_progress *progress,
                         gk_imatrix *imatrix, gk_error *err) {
    int batch = gk_context_capacity(context)->batch;
    int64_t total = (int64_t)corpus->chunk_count * corpus->chunk_size;
    c->sums = GK_NEW(&c->arena, step_sums, (size_t)c->program->step_count);
    c->strips = GK_NEW(&c->arena, float, (size_t)(c->threads * STRIP * c->band));
    GK_TRY(gk_inputs_init(&c->arena, c->program, batch, &c->inputs, err));
    GK_TRY(add_entries(c, imatrix, err));

    for (int64_t done = 0; done < total; done += c->tokens) {
        c->position = (int)(done % corpus->chunk_size);
        c->tokens = GK_MIN(batch, corpus->chunk_size - c->position);
        GK_TRY(gk_progress_report(progress, "collecting inputs", (uint64_t)done, (uint64_t)total, err));
        gk_context_truncate(context, (size_t)c->position);
        GK_TRY((gk_context_model(context)->hparams.arch->encoder ? gk_context_trace : gk_context_advance)(
            context, corpus->tokens + done, c->tokens, 0, &(gk_observer){observe, c}, err));
        GK_TRY(check_finite(imatrix, gk_context_model(context)->plan->path, err));
    }
    gk_parallel_for(c->threads, c->program->step_count, pack_step, c);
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
    for (int i = 0; c.sums && i < c.program->step_count; i++)
        free(c.sums[i].products);
    gk_arena_free(&c.arena);
    return status;
}
