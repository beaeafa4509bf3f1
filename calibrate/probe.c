/* Each matrix in turn gets noise about as large as the errors of 4 bits, and the model runs on from that layer. The
 * matrix's inputs give the directions of its sketch, which is then scaled so that it prices the noise at the divergence
 * that was measured. The model's weights never change: the one step is run on the CPU with a noisy copy, and its
 * output replaces the true one. */
#include "calibrate/probe.h"

#include <math.h>

#include "base/half.h"
#include "base/parallel.h"
#include "base/random.h"
#include "calibrate/inputs.h"
#include "calibrate/sensitivity.h"
#include "quantize/recipe.h"
#include "runtime/reference/reference.h"
#include "runtime/selftest/tolerance.h"

enum { WINDOW = 128, TOKENS_PER_PROBED = 8, ROWS_PER_TASK = 64 };

static const float noise = 0.08f; /* As a share of a row's root mean square. */

typedef struct probe {
    int step, which;
    gk_sensitivity stored;
    double divergence;          /* Summed over the tokens. */
    double variance, uses;      /* Of the noise, summed over the uses of rows. */
    double energy, rounding[2]; /* The summed squares of the inputs, and of their errors in short and long blocks. */
} probe;

typedef struct prober {
    gk_arena arena;
    gk_context *context;
    const gk_model *model;
    probe *probes;
    int probe_count, threads, tokens;
    const gk_token *text;
    uint64_t random;
    gk_inputs inputs;
    float *residuals; /* As each layer finds them without noise; the logits count as a layer. */
    int64_t result_width;
    float *clean, *noisy; /* Logits, or an encoder's vectors. */
    double *divergences;  /* By token. */

    /* For the probe at hand. */
    probe *probe;
    int first_step;
    const gk_matrix *matrix;
    int64_t rows;
    uint16_t *copy; /* In BF16. Only the rows that are used are filled. */
    float *uses, *variances, *scratch, *output;
    uint64_t seed;
} prober;

static const gk_matrix *matrix_of(const gk_step *step, int which) {
    return step->kind == GK_STEP_EMBED ? &step->embed.tokens : &step->linear.matrix[which];
}

/* Of the whole tensor. */
static int64_t row_count(const gk_step *step, int which) {
    return step->kind == GK_STEP_EMBED ? step->embed.tokens.rows
                                       : step->linear.matrix[which].stride * gk_stack_size(&step->linear);
}

static float random_sign(uint64_t *random) {
    return gk_random(random) % 2 ? 1.0f : -1.0f;
}

/* ---- The directions of errors that matter */

static void tally_lookups(prober *p) {
    memset(p->uses, 0, (size_t)p->rows * sizeof *p->uses);
    for (int token = 0; token < p->tokens; token++)
        p->uses[p->text[token]]++;
    for (int64_t i = 0; i < GK_SKETCH_ROWS * p->matrix->cols; i++)
        p->probe->stored.sketch[i] = random_sign(&p->random);
}

static double rounding_energy(const float *x, int64_t cols, int block) {
    double sum = 0;
    for (int64_t at = 0; cols % block == 0 && at < cols; at += block) {
        float errors[GK_LONG_BLOCK];
        gk_byte_rounding_errors(x + at, block, errors);
        sum += gk_scalar_dot(errors, errors, block);
    }
    return sum;
}

static void tally_inputs(prober *p, const gk_linear_step *step) {
    const int *ends = p->inputs.ends;
    int64_t cols = p->matrix->cols;
    for (int m = 0; m < gk_stack_size(step); m++)
        for (int64_t row = 0; row < p->matrix->stride; row++)
            p->uses[m * p->matrix->stride + row] = (float)(ends[m] - ends[m - 1]);
    for (int input = 0; input < ends[gk_stack_size(step) - 1]; input++) {
        const float *x = p->inputs.rows + input * cols;
        float *row = p->probe->stored.sketch + input % GK_SKETCH_ROWS * cols, sign = random_sign(&p->random);
        for (int64_t i = 0; i < cols; i++)
            row[i] += sign * x[i];
        p->probe->energy += gk_scalar_dot(x, x, cols);
        p->probe->rounding[0] += rounding_energy(x, cols, GK_SHORT_BLOCK);
        p->probe->rounding[1] += rounding_energy(x, cols, GK_LONG_BLOCK);
    }
}

/* ---- One step with noise */

static void add_noise(void *state, int64_t task, int worker) {
    const prober *p = state;
    int64_t cols = p->matrix->cols;
    float *weights = p->scratch + worker * cols;
    uint64_t random = p->seed + (uint64_t)task;
    for (int64_t row = task * ROWS_PER_TASK; row < GK_MIN((task + 1) * ROWS_PER_TASK, p->rows); row++) {
        p->variances[row] = 0;
        if (p->uses[row] == 0)
            continue;
        gk_decode_row(p->matrix, row, weights);
        p->variances[row] = noise * noise * gk_scalar_dot(weights, weights, cols) / (float)cols;
        float size = sqrtf(p->variances[row]), steps[2] = {size, -size};
        uint32_t signs = 0;
        for (int64_t i = 0; i < cols; i++) {
            signs = i % 32 ? signs >> 1 : gk_random(&random);
            p->copy[row * cols + i] = gk_f32_to_bf16(weights[i] + steps[signs & 1]);
        }
    }
}

static gk_step noisy_step(prober *p, gk_step step) {
    p->seed = (uint64_t)gk_random(&p->random) << 32;
    gk_parallel_for(p->threads, (p->rows + ROWS_PER_TASK - 1) / ROWS_PER_TASK, add_noise, p);
    for (int64_t row = 0; row < p->rows; row++) {
        p->probe->stored.rows[row] += p->uses[row];
        p->probe->uses += p->uses[row];
        p->probe->variance += p->uses[row] * p->variances[row];
    }
    gk_matrix *matrix = step.kind == GK_STEP_EMBED ? &step.embed.tokens : &step.linear.matrix[p->probe->which];
    int parts = 1 + (step.kind == GK_STEP_LINEAR && gk_is_fused(&step.linear));
    for (int part = 0; part < parts; part++) {
        matrix[part].type = gk_type_by_id(GK_TYPE_BF16);
        matrix[part].data = p->copy + part * matrix->rows * matrix->cols;
    }
    return step;
}

static gk_status run_session(prober *p, const gk_step *step, void *session, gk_error *err) {
    const gk_backend *cpu = &gk_cpu_backend;
    gk_buffer output = gk_step_output(step);
    if (step->kind == GK_STEP_LINEAR) {
        GK_TRY(cpu->write(session, step->linear.input, 0, p->tokens, p->inputs.buffer, err));
        if (step->linear.stack.routed)
            GK_TRY(cpu->write(session, GK_BUF_ROUTES, 0, p->tokens, p->inputs.routes, err));
    }
    if (output != GK_BUF_LOGITS) { /* The step may add to it, or fill only some columns. */
        GK_TRY(gk_context_read(p->context, p->probe->step, output, p->output, err));
        GK_TRY(cpu->write(session, output, 0, p->tokens, p->output, err));
    }
    gk_batch batch = {.tokens = p->text, .count = p->tokens, .output_count = p->tokens, .end_step = 1};
    GK_TRY(cpu->run(session, &batch, err));
    return cpu->read(session, output, 0, p->tokens, output == GK_BUF_LOGITS ? p->noisy : p->output, err);
}

static gk_status run_aside(prober *p, gk_step step, gk_error *err) {
    const gk_backend *cpu = &gk_cpu_backend;
    gk_program program = gk_program_of(&step, 1);
    for (int buffer = 0; buffer < GK_BUF_LOGITS; buffer++)
        program.width[buffer] = gk_piece_at(p->model, p->probe->step)->program.width[buffer];
    gk_capacity capacity = {.context = p->tokens, .batch = p->tokens, .outputs = p->tokens, .threads = p->threads};
    void *weights, *session;
    GK_TRY(cpu->load(0, &program, &weights, err));
    gk_status status = cpu->prepare(weights, &capacity, &session, err);
    if (status == GK_OK) {
        status = run_session(p, &step, session, err);
        cpu->release(session);
    }
    cpu->unload(weights);
    return status;
}

/* ---- Running the model */

static float *residual_of(const prober *p, int layer) {
    return p->residuals + (int64_t)layer * p->tokens * p->model->hparams.width;
}

static gk_status keep_residual(void *state, gk_context *context, int index, gk_error *err) {
    const prober *p = state;
    const gk_step *step = &p->model->program.steps[index];
    if (index == 0 || step->layer == step[-1].layer)
        return GK_OK;
    return gk_context_read(context, index, GK_BUF_RESIDUAL, residual_of(p, step->layer), err);
}

static gk_status interfere(void *state, gk_context *context, int index, gk_error *err) {
    prober *p = state;
    const gk_step *step = &p->model->program.steps[index];
    if (index == p->first_step && step->layer >= 0)
        GK_TRY(gk_context_write(context, index, GK_BUF_RESIDUAL, residual_of(p, step->layer), err));
    if (index == p->probe->step + 1)
        return gk_context_write(context, index, gk_step_output(step - 1), p->output, err);
    if (index != p->probe->step)
        return GK_OK;
    if (step->kind == GK_STEP_EMBED) {
        tally_lookups(p);
    } else {
        GK_TRY(gk_inputs_read(&p->inputs, context, index, p->tokens, err));
        tally_inputs(p, &step->linear);
    }
    return run_aside(p, noisy_step(p, *step), err);
}

static gk_status read_results(const prober *p, float *dst, gk_error *err) {
    return p->model->hparams.arch->encoder
               ? gk_context_read(p->context, p->model->program.step_count - 1, GK_BUF_RESIDUAL, dst, err)
               : gk_context_logits(p->context, 0, p->tokens, dst, err);
}

static double kl_divergence(const float *clean, const float *noisy, int64_t count) {
    float top = clean[0], noisy_top = noisy[0];
    for (int64_t i = 1; i < count; i++)
        top = GK_MAX(top, clean[i]), noisy_top = GK_MAX(noisy_top, noisy[i]);
    double total = 0, noisy_total = 0, gap = 0;
    for (int64_t i = 0; i < count; i++) {
        float a = clean[i] - top, b = noisy[i] - noisy_top, weight = expf(a);
        total += weight;
        noisy_total += expf(b);
        gap += (double)weight * (a - b);
    }
    return gap / total + log(noisy_total / total);
}

/* An encoder predicts nothing, so the measure is one less the cosine. */
static double angle_divergence(const float *clean, const float *noisy, int64_t count) {
    double product = 0, squares = 0, noisy_squares = 0;
    for (int64_t i = 0; i < count; i++) {
        product += (double)clean[i] * noisy[i];
        squares += (double)clean[i] * clean[i];
        noisy_squares += (double)noisy[i] * noisy[i];
    }
    return squares * noisy_squares == 0 ? 0 : 1 - product / sqrt(squares * noisy_squares);
}

static void compare_token(void *state, int64_t token, int worker) {
    (void)worker;
    const prober *p = state;
    int64_t width = p->result_width;
    p->divergences[token] = (p->model->hparams.arch->encoder ? angle_divergence : kl_divergence)(
        p->clean + token * width, p->noisy + token * width, width);
}

static gk_status run_probe(prober *p, probe *it, gk_error *err) {
    const gk_step *steps = p->model->program.steps, *step = &steps[it->step];
    p->probe = it;
    p->matrix = matrix_of(step, it->which);
    p->rows = row_count(step, it->which);
    for (p->first_step = it->step; p->first_step > 0 && steps[p->first_step - 1].layer == step->layer;)
        p->first_step--;
    GK_TRY(gk_context_trace(p->context, p->text, p->tokens, p->first_step, &(gk_observer){interfere, p}, err));
    if (gk_step_output(step) != GK_BUF_LOGITS)
        GK_TRY(read_results(p, p->noisy, err));
    gk_parallel_for(p->threads, p->tokens, compare_token, p);
    for (int token = 0; token < p->tokens; token++)
        it->divergence += p->divergences[token];
    return GK_OK;
}

/* ---- From end to end */

static gk_status set_up(prober *p, gk_plan *file, gk_error *err) {
    const gk_program *program = &p->model->program;
    const gk_hparams *h = &p->model->hparams;
    int64_t most_rows = 0, most_weights = 0, widest = gk_program_widest(program);
    p->probes = GK_NEW(&p->arena, probe, 3 * (size_t)program->step_count);
    GK_TRY(gk_inputs_init(&p->arena, program, p->tokens, &p->inputs, err));
    for (int i = 0; i < program->step_count; i++) {
        const gk_step *step = &program->steps[i];
        bool lookup = step->kind == GK_STEP_EMBED;
        for (int which = 0; which < (step->kind == GK_STEP_LINEAR ? gk_tensors_in_step(&step->linear) : lookup);
             which++) {
            const gk_matrix *matrix = matrix_of(step, which);
            if (!gk_is_quantized_by_recipes(p->model->plan, gk_plan_find(p->model->plan, matrix->name)))
                continue;
            int64_t rows = row_count(step, which);
            probe *it = &p->probes[p->probe_count++];
            *it = (probe){.step = i, .which = which};
            GK_TRY(gk_add_sensitivity(file, matrix->name, lookup ? GK_USE_LOOKUP : GK_USE_PRODUCT, rows, matrix->cols,
                                      &it->stored, err));
            most_rows = GK_MAX(most_rows, rows);
            most_weights = GK_MAX(most_weights, rows * matrix->cols);
        }
    }
    p->result_width = h->arch->encoder ? h->width : program->width[GK_BUF_LOGITS];
    p->residuals = GK_NEW(&p->arena, float, (size_t)p->tokens * h->width * (h->layers + 1));
    p->clean = GK_NEW(&p->arena, float, (size_t)(p->tokens * p->result_width));
    p->noisy = GK_NEW(&p->arena, float, (size_t)(p->tokens * p->result_width));
    p->divergences = GK_NEW(&p->arena, double, (size_t)p->tokens);
    p->copy = GK_NEW(&p->arena, uint16_t, (size_t)most_weights);
    p->uses = GK_NEW(&p->arena, float, (size_t)most_rows);
    p->variances = GK_NEW(&p->arena, float, (size_t)most_rows);
    p->scratch = GK_NEW(&p->arena, float, (size_t)(p->threads * widest));
    p->output = GK_NEW(&p->arena, float, (size_t)(p->tokens * widest));
    return gk_arena_check(&p->arena, err);
}

/* Noise of variance v in every row is priced at v times the sketch's summed squares. */
static void scale_sketch(const probe *it, int64_t cols, int tokens) {
    double divergence = GK_MAX(it->divergence, 0) / tokens, squares = 0;
    for (int64_t i = 0; i < GK_SKETCH_ROWS * cols; i++)
        squares += (double)it->stored.sketch[i] * it->stored.sketch[i];
    double price = squares * it->variance / it->uses, scale = price > 0 ? sqrt(divergence / price) : 0;
    for (int64_t i = 0; i < GK_SKETCH_ROWS * cols; i++)
        it->stored.sketch[i] = (float)(it->stored.sketch[i] * scale);
    for (int i = 0; it->energy > 0 && i < 2; i++)
        it->stored.rounding[i] = (float)(divergence * it->rounding[i] / (it->energy * noise * noise));
}

/* Probes go from the last layer to the first, so that the caches and inputs that earlier layers leave stay clean. */
static gk_status probe_all(prober *p, const gk_corpus *corpus, int windows, const gk_progress *progress,
                           gk_error *err) {
    uint64_t done = 0, total = (uint64_t)windows * (uint64_t)p->probe_count;
    for (int window = 0; window < windows; window++) {
        p->text = gk_corpus_chunk(corpus, (int)((int64_t)window * corpus->chunk_count / windows));
        GK_TRY(gk_context_trace(p->context, p->text, p->tokens, 0, &(gk_observer){keep_residual, p}, err));
        GK_TRY(read_results(p, p->clean, err));
        for (int i = p->probe_count; i-- > 0;) {
            GK_TRY(gk_progress_report(progress, "measuring sensitivities", done++, total, err));
            GK_TRY(run_probe(p, &p->probes[i], err));
        }
    }
    for (const probe *it = p->probes; it < p->probes + p->probe_count; it++)
        scale_sketch(it, matrix_of(&p->model->program.steps[it->step], it->which)->cols, windows * p->tokens);
    return GK_OK;
}

gk_status gk_probe_sensitivities(gk_context *context, const gk_corpus *corpus, int tokens, const gk_progress *progress,
                                 gk_imatrix *imatrix, gk_error *err) {
    const gk_capacity *capacity = gk_context_capacity(context);
    prober p = {.context = context,
                .model = gk_context_model(context),
                .threads = capacity->threads,
                .tokens = GK_MIN(GK_MIN(WINDOW, capacity->batch), corpus->chunk_size)};
    int windows = GK_MIN((tokens - 1) / TOKENS_PER_PROBED / p.tokens + 1, corpus->chunk_count);
    gk_status status = set_up(&p, imatrix->file, err);
    if (status == GK_OK)
        status = probe_all(&p, corpus, windows, progress, err);
    gk_arena_free(&p.arena);
    return status;
}
