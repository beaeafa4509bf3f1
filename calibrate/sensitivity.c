/* Measuring sensitivities. For a small change D to a matrix, the KL divergence is half the expected square of
 * <D, G>, where G is the matrix's gradient when the logits' gradient is drawn with the covariance of their own
 * distribution. Rows are rounded independently, so that is a sum over rows of (D[r] · G[r])². G is too large to keep.
 * We keep how large each of its rows is, and a sketch of their directions: a few sums of them under random signs. */
#include "calibrate/sensitivity.h"

#include <math.h>

#include "base/parallel.h"
#include "base/random.h"
#include "calibrate/backward.h"
#include "calibrate/inputs.h"
#include "runtime/reference/reference.h"
#include "runtime/selftest/tolerance.h"

enum { WINDOW = 256 }; /* Tokens in one pass, whose inputs to every step are held at once. */

typedef struct meter {
    gk_arena arena;
    gk_context *context;
    gk_backward pass;
    int position;                 /* Of the batch being evaluated. */
    gk_sensitivity (*tallies)[3]; /* By step and matrix. */
    float *signs, *mixed;
    float scale; /* Of the logits' gradient, so that the sums come out as divergence per token. */
    uint64_t random, window_seed;
} meter;

static float random_sign(uint64_t *random) {
    return gk_random(random) % 2 ? 1.0f : -1.0f;
}

static gk_status keep_input(void *state, gk_context *context, int index, gk_error *err) {
    const meter *m = state;
    const gk_step *step = &m->pass.program->steps[index];
    if (step->kind == GK_STEP_EMBED)
        return GK_OK;
    gk_buffer input = gk_step_input(step);
    return gk_context_read(context, index, input, m->pass.inputs[index] + m->position * m->pass.program->width[input],
                           err);
}

/* Replaces logits by a draw whose covariance is diag(p) - p pᵀ. The gradient at a sampled token has the same, but
 * its rare large values would need many more tokens to average out. */
static void draw_gradient(void *state, int64_t token, int worker) {
    (void)worker;
    const meter *m = state;
    int64_t count = m->pass.program->width[GK_BUF_LOGITS];
    float *logits = m->pass.gradients[GK_BUF_LOGITS] + token * count;
    uint64_t random = m->window_seed + (uint64_t)token;
    float top = logits[0];
    for (int64_t i = 1; i < count; i++)
        top = GK_MAX(top, logits[i]);
    double total = 0, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        logits[i] = random_sign(&random) * gk_normal_exp((logits[i] - top) / 2);
        total += logits[i] * logits[i];
        sum += logits[i];
    }
    for (int64_t i = 0; i < count; i++)
        logits[i] = (float)(m->scale / sqrt(total) * logits[i] * (1 - logits[i] * sum / total));
}

/* The squared effects of rounding each token's input in blocks. */
static float rounding_cost(const gk_matrix_gradient *found, int tokens, int64_t cols, int block) {
    float cost = 0;
    for (int64_t row = 0; cols % block == 0 && row < tokens * cols; row += cols) {
        float effect = 0;
        for (int64_t at = row; at < row + cols; at += block) {
            float errors[GK_LONG_BLOCK];
            gk_byte_rounding_errors(found->input + at, block, errors);
            effect += gk_scalar_dot(errors, found->input_gradient + at, block);
        }
        cost += effect * effect;
    }
    return cost;
}

static void tally_product(void *state, const gk_matrix_gradient *found) {
    meter *m = state;
    const gk_matrix *matrix = &m->pass.program->steps[found->step].linear.matrix[found->which];
    gk_sensitivity sums = m->tallies[found->step][found->which];
    gk_view gradient = found->output_gradient, input = {found->input, matrix->cols, 1};
    sums.rounding[0] += rounding_cost(found, m->pass.tokens, matrix->cols, GK_SHORT_BLOCK);
    sums.rounding[1] += rounding_cost(found, m->pass.tokens, matrix->cols, GK_LONG_BLOCK);

    int64_t shift = gk_random(&m->random) % GK_SKETCH_ROWS; /* So that a dominant row is spread over the sketch. */
    for (int64_t row = 0; row < matrix->rows; row++)
        m->signs[row] = random_sign(&m->random);
    memset(m->mixed, 0, (size_t)m->pass.tokens * GK_SKETCH_ROWS * sizeof *m->mixed);
    for (int token = 0; token < m->pass.tokens; token++) {
        const float *g = gradient.data + token * gradient.down;
        for (int64_t row = 0; row < matrix->rows; row++) {
            sums.rows[row] += g[row] * g[row];
            m->mixed[token * GK_SKETCH_ROWS + (row + shift) % GK_SKETCH_ROWS] += m->signs[row] * g[row];
        }
    }
    gk_gemm(GK_SKETCH_ROWS, matrix->cols, m->pass.tokens, (gk_view){m->mixed, 1, GK_SKETCH_ROWS}, input, sums.sketch,
            matrix->cols);
}

static void tally_lookups(meter *m, const gk_token *tokens) {
    int64_t width = m->pass.program->width[GK_BUF_RESIDUAL];
    gk_sensitivity sums = m->tallies[0][0];
    uint64_t salt = gk_random(&m->random);
    for (int token = 0; token < m->pass.tokens; token++) {
        const float *g = m->pass.gradients[GK_BUF_RESIDUAL] + token * width;
        uint64_t hash = salt << 32 | (uint32_t)tokens[token];
        float *row = sums.sketch + gk_random(&hash) % GK_SKETCH_ROWS * width, sign = random_sign(&hash);
        sums.rows[tokens[token]] += gk_scalar_dot(g, g, width);
        for (int64_t i = 0; i < width; i++)
            row[i] += sign * g[i];
    }
}

static gk_status measure_window(meter *m, const gk_token *tokens, gk_error *err) {
    int batch = gk_context_capacity(m->context)->batch;
    int64_t vocab = m->pass.program->width[GK_BUF_LOGITS];
    float *logits = m->pass.gradients[GK_BUF_LOGITS];
    gk_context_truncate(m->context, 0);
    for (m->position = 0; m->position < m->pass.tokens; m->position += batch) {
        int count = GK_MIN(batch, m->pass.tokens - m->position);
        GK_TRY(gk_context_advance(m->context, tokens + m->position, count, 0, &(gk_observer){keep_input, m}, err));
        GK_TRY(gk_context_logits(m->context, 0, count, logits + m->position * vocab, err));
    }
    m->window_seed = (uint64_t)gk_random(&m->random) << 32;
    gk_parallel_for(m->pass.threads, m->pass.tokens, draw_gradient, m);
    gk_backward_run(&m->pass, tally_product, m);
    tally_lookups(m, tokens);
    return GK_OK;
}

static gk_status add_zeros(gk_plan *file, gk_str weight, const char *suffix, int64_t cols, int64_t rows, float **out,
                           gk_error *err) {
    *out = GK_NEW(&file->arena, float, (size_t)(cols * rows));
    GK_TRY(gk_imatrix_add_tensor(file, weight, suffix, *out, cols, rows, err));
    return gk_arena_check(&file->arena, err);
}

gk_status gk_add_sensitivity(gk_plan *file, gk_str weight, gk_use use, int64_t rows, int64_t cols, gk_sensitivity *out,
                             gk_error *err) {
    if (use == GK_USE_PRODUCT)
        GK_TRY(add_zeros(file, weight, GK_ROUNDING_SUFFIX, 2, 1, &out->rounding, err));
    GK_TRY(add_zeros(file, weight, GK_ROWS_SUFFIX(use), rows, 1, &out->rows, err));
    return add_zeros(file, weight, GK_SKETCH_SUFFIX(use), cols, GK_SKETCH_ROWS, &out->sketch, err);
}

bool gk_is_sketch(gk_str name) {
    return gk_str_ends(name, GK_SKETCH_SUFFIX(GK_USE_PRODUCT)) || gk_str_ends(name, GK_SKETCH_SUFFIX(GK_USE_LOOKUP));
}

bool gk_is_sensitivity(gk_str name) {
    return gk_is_sketch(name) || gk_str_ends(name, GK_ROWS_SUFFIX(GK_USE_PRODUCT)) ||
           gk_str_ends(name, GK_ROWS_SUFFIX(GK_USE_LOOKUP)) || gk_str_ends(name, GK_ROUNDING_SUFFIX);
}

gk_status gk_narrow_sketches(gk_plan *file, gk_error *err) {
    for (gk_tensor *tensor = file->tensors; tensor < file->tensors + file->tensor_count; tensor++)
        if (gk_is_sketch(tensor->name))
            GK_TRY(gk_tensor_cast(&file->arena, tensor, GK_TYPE_BF16, err));
    return GK_OK;
}

static gk_status add_tally(gk_plan *file, const gk_matrix *matrix, gk_use use, gk_sensitivity *out, gk_error *err) {
    return gk_add_sensitivity(file, matrix->name, use, matrix->rows, matrix->cols, out, err);
}

bool gk_has_gradients(const gk_program *program) {
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->kind == GK_STEP_LINEAR && gk_is_fused(&step->linear))
            return false;
    return program->needs == 0;
}

static gk_status set_up(meter *m, int window, gk_plan *file, gk_error *err) {
    const gk_program *program = &gk_context_model(m->context)->program;
    m->tallies = gk_arena_alloc(&m->arena, (size_t)program->step_count, sizeof *m->tallies);
    m->signs = GK_NEW(&m->arena, float, (size_t)GK_MAX(gk_program_widest(program), program->width[GK_BUF_LOGITS]));
    m->mixed = GK_NEW(&m->arena, float, (size_t)window *GK_SKETCH_ROWS);
    GK_TRY(gk_backward_init(&m->arena, program, window, gk_context_capacity(m->context)->threads, &m->pass, err));
    GK_TRY(add_tally(file, &program->steps[0].embed.tokens, GK_USE_LOOKUP, &m->tallies[0][0], err));
    for (int i = 0; i < program->step_count; i++) {
        const gk_step *step = &program->steps[i];
        for (int which = 0; step->kind == GK_STEP_LINEAR && which < step->linear.matrix_count; which++)
            GK_TRY(add_tally(file, &step->linear.matrix[which], GK_USE_PRODUCT, &m->tallies[i][which], err));
    }
    return GK_OK;
}

gk_status gk_measure_sensitivities(gk_context *context, const gk_corpus *corpus, int tokens,
                                   const gk_progress *progress, gk_imatrix *imatrix, gk_error *err) {
    int window = GK_MIN(WINDOW, corpus->chunk_size);
    int windows = GK_MIN((tokens - 1) / window + 1, corpus->chunk_count);
    meter m = {.context = context, .scale = sqrtf(0.5f / (float)windows / (float)window)};
    gk_status status = set_up(&m, window, imatrix->file, err);
    for (int i = 0; status == GK_OK && i < windows; i++) {
        status = gk_progress_report(progress, "measuring sensitivities", (uint64_t)i, (uint64_t)windows, err);
        if (status == GK_OK) /* The starts of chunks, spread evenly over the text. */
            status =
                measure_window(&m, gk_corpus_chunk(corpus, (int)((int64_t)i * corpus->chunk_count / windows)), err);
    }
    gk_arena_free(&m.arena);
    return status;
}
