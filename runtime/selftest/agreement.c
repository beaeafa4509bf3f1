/* One case. The scalar session always runs on its own results, so it is the reference both for a session that is
 * fed its inputs before every step and for one that runs each batch in a single call. */
#include "runtime/selftest/agreement.h"

#include <math.h>
#include <stdlib.h>

#include "base/arena.h"
#include "base/random.h"
#include "base/str.h"
#include "runtime/lower.h"
#include "runtime/reference/reference.h"
#include "runtime/selftest/tolerance.h"

/* Rounding errors feed on each other through a whole model, so this only tells a working program from a broken one. */
#define WHOLE_PROGRAM_TOLERANCE 0.25
#define LOSS_TOLERANCE 2e-4f
#define F16_CACHE_FRACTION 0.01f
#define F32_FRACTION 1e-4f

/* Three runs go side by side, each with a session for every sequence. */
typedef struct sequences {
    const gk_backend *backend;
    void *sessions[GK_CASE_SEQUENCES];
} sequences;

enum { REFERENCE, STEPWISE, WHOLE, RUNS };

typedef struct runner {
    gk_arena arena;
    const gk_case *test_case;
    const gk_backend *backend;
    sequences runs[RUNS];
    void *reference, *stepwise, *whole; /* The first session of each. */
    const gk_case_batch *shape;
    int sequence_count;
    gk_capacity capacity;
    gk_cache_peaks *peaks; /* By step. */
    float *input, *expected, *actual, *tolerance;
    int32_t *tokens;
    uint64_t random;
    float worst;
} runner;

/* The rows of a buffer that a step has to fill. */
typedef struct region {
    gk_buffer buffer;
    int first, count;
    int64_t width;
} region;

static region output_of(const gk_program *program, const gk_step *step, const gk_batch *batch) {
    region out = {.buffer = gk_step_output(step), .count = batch->count};
    if (step->outputs_only) {
        out.first = out.buffer == GK_BUF_LOGITS ? 0 : batch->first_output;
        out.count = batch->output_count;
    }
    out.width = program->width[out.buffer];
    return out;
}

static gk_status run_batch(const runner *r, int which, const gk_batch *plain, gk_error *err) {
    const sequences *run = &r->runs[which];
    gk_segment segments[GK_CASE_SEGMENTS];
    gk_batch batch = *plain;
    for (int i = 0, first = 0; i < GK_CASE_SEGMENTS && r->shape->segments[i].count; first += segments[i++].count) {
        segments[batch.segment_count++] = (gk_segment){.session = run->sessions[r->shape->segments[i].sequence],
                                                       .first = first,
                                                       .count = r->shape->segments[i].count,
                                                       .position = r->shape->segments[i].position};
        batch.segments = segments;
    }
    return run->backend->run(run->sessions[0], &batch, err);
}

static gk_status read_reference(const runner *r, gk_buffer buffer, int first, int count, float *dst, gk_error *err) {
    return gk_scalar_backend.read(r->reference, buffer, first, count, dst, err);
}

static gk_status compare(runner *r, int rows, int64_t width, const char *what, gk_error *err) {
    for (int64_t i = 0; i < rows * width; i++) {
        float error = fabsf(r->actual[i] - r->expected[i]), tolerance = r->tolerance[i] + 0x1p-24f;
        if (!(error <= tolerance))
            return gk_fail(err, GK_ERR_DEVICE, "%s %lld of row %lld is %g, but should be %g within %.2g", what,
                           (long long)(i % width), (long long)(i / width), r->actual[i], r->expected[i], tolerance);
        r->worst = GK_MAX(r->worst, error / tolerance);
    }
    return GK_OK;
}

static void fill_random(runner *r, float *values, int rows, int64_t width) {
    for (int row = 0; row < rows; row++, values += width) {
        float offset = gk_random_between(&r->random, -0.5f, 0.5f);
        for (int64_t i = 0, last = 0; i < width; i++) {
            /* Wherever a scale's span starts, its largest value is 127, and no pair of neighbours adds up to more. */
            int byte = (int)(gk_random(&r->random) % 255) - 127;
            byte = i % 16 == 0 ? (byte < 0 ? -127 : 127) : i % 2 && llabs(last + byte) > 127 ? -byte : byte;
            last = byte;
            if (r->test_case->input == GK_INPUT_RANDOM)
                values[i] = offset + gk_random_between(&r->random, -2.5f, 2.5f);
            else if (r->test_case->input == GK_INPUT_SMALL)
                values[i] = gk_random_between(&r->random, -0.125f, 0.125f);
            else if (r->test_case->input == GK_INPUT_EXTREME)
                values[i] = (row % 2 ? -127.0f : 127.0f) / 64;
            else
                values[i] = (float)byte / (float)(32 << (i / 256 + row) % 3);
        }
    }
}

/* Most tokens choose the first expert, so that it gets more than a kernel takes at once. */
static void fill_routes(runner *r, int rows) {
    const gk_program *program = r->test_case->program;
    int experts = INT32_MAX;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->kind == GK_STEP_LINEAR && step->linear.stack.routed)
            experts = GK_MIN(experts, step->linear.stack.matrices);
    for (int64_t i = 0; i < rows * program->width[GK_BUF_ROUTES]; i += 2)
        r->input[i] = gk_random(&r->random) % 2 ? 0 : (float)(gk_random(&r->random) % (uint64_t)experts);
}

static gk_status invent_inputs(runner *r, int count, gk_error *err) {
    const gk_program *program = r->test_case->program;
    const gk_step *first = &program->steps[0];
    int64_t vocab = first->kind == GK_STEP_EMBED ? first->embed.tokens.rows : 1;
    for (int i = 0; i < count; i++)
        r->tokens[i] = (int32_t)(i == 1 ? vocab - 1 : gk_random(&r->random) % vocab);
    for (gk_buffer buffer = 0; first->kind != GK_STEP_EMBED && buffer < GK_BUF_LOGITS; buffer++) {
        if (program->width[buffer] == 0)
            continue;
        fill_random(r, r->input, count, program->width[buffer]);
        if (buffer == GK_BUF_ROUTES)
            fill_routes(r, count);
        GK_TRY(gk_scalar_backend.write(r->reference, buffer, 0, count, r->input, err));
        if (r->whole)
            GK_TRY(r->backend->write(r->whole, buffer, 0, count, r->input, err));
    }
    return GK_OK;
}

/* Leaves the rows in r->input. */
static gk_status copy_to_device(runner *r, gk_buffer buffer, int count, gk_error *err) {
    GK_TRY(read_reference(r, buffer, 0, count, r->input, err));
    return r->backend->write(r->stepwise, buffer, 0, count, r->input, err);
}

static gk_status find_tolerance(runner *r, const gk_batch *batch, region out, gk_error *err) {
    const gk_step *step = &r->test_case->program->steps[batch->first_step];
    if (step->kind == GK_STEP_LINEAR) {
        int first = step->outputs_only ? batch->first_output : 0;
        if (!gk_linear_tolerance(&step->linear, r->input + first * step->linear.matrix[0].cols, r->expected, out.count,
                                 r->capacity.threads, r->tolerance))
            return gk_fail_memory(err);
    } else if (step->kind == GK_STEP_ATTEND) {
        GK_TRY(read_reference(r, GK_BUF_QKV, 0, batch->count, r->input, err));
        gk_attend_tolerance(&step->attend, r->input, batch->count, &r->peaks[batch->first_step], r->tolerance);
    } else { /* An embedding is only decoded and added, in F32. */
        float top = 0;
        for (int64_t i = 0; i < out.count * out.width; i++)
            top = GK_MAX(top, fabsf(r->expected[i]));
        for (int64_t i = 0; i < out.count * out.width; i++)
            r->tolerance[i] = 0x1p-20f * top;
    }
    return GK_OK;
}

static gk_status check_input_kept(runner *r, gk_buffer input, int count, gk_error *err) {
    GK_TRY(r->backend->read(r->stepwise, input, 0, count, r->actual, err));
    if (memcmp(r->actual, r->input, count * r->test_case->program->width[input] * sizeof(float)) != 0)
        return gk_fail(err, GK_ERR_DEVICE, "its input was overwritten");
    return GK_OK;
}

/* Against the device's own logits, which are in r->actual. */
static gk_status check_losses(runner *r, region logits, gk_error *err) {
    int32_t *targets = r->tokens + r->capacity.batch;
    for (int row = 0; row < logits.count; row++) {
        const float *values = r->actual + row * logits.width;
        targets[row] = (int32_t)(row == 1 ? logits.width - 1 : gk_random(&r->random) % logits.width);
        r->expected[row] = gk_scalar_loss(values, logits.width, targets[row]);
        r->tolerance[row] = LOSS_TOLERANCE + 0x1p-20f * (fabsf(values[targets[row]]) + r->expected[row]);
    }
    GK_TRY(r->backend->score(r->stepwise, targets, logits.count, r->actual, err));
    return compare(r, logits.count, 1, "loss", err);
}

/* Given what the buffer held before in r->input: a fraction of the largest value that was written in each row. The
 * first `written` count even if they are unchanged, as when layers that share a cache attend to its only key. */
static void tolerate_fraction(runner *r, int rows, int64_t width, int64_t written, float fraction) {
    for (int64_t first = 0; first < rows * width; first += width) {
        float top = 0;
        for (int64_t i = first; i < first + width; i++)
            top = i - first < written || r->expected[i] != r->input[i] ? GK_MAX(top, fabsf(r->expected[i])) : top;
        for (int64_t i = first; i < first + width; i++)
            r->tolerance[i] = fraction * top;
    }
}

/* Each use of each token is taken as a plain step. What the step does not write has no tolerance. */
static gk_status tolerate_products(runner *r, const gk_step *whole, const gk_batch *batch, int rows, gk_error *err) {
    const gk_frame *frame = r->reference;
    const gk_linear_step *step = &whole->linear;
    int64_t width = frame->program->width[step->output];
    gk_batch_rows tokens = gk_step_rows(whole, batch);
    memset(r->tolerance, 0, (size_t)(rows * width) * sizeof *r->tolerance);
    for (int row = tokens.first; row < tokens.first + tokens.count; row++) {
        for (int use = 0; use < GK_MAX(step->stack.uses, 1); use++) {
            gk_linear_step plain = *step;
            int choice = gk_stack_choice(frame, &step->stack, row, use);
            for (gk_matrix *m = plain.matrix; m < plain.matrix + plain.matrix_count; m++) {
                m->data = gk_matrix_row(m, choice * m->stride);
                m->bias = m->bias ? m->bias + choice * m->stride : NULL;
                m->scale = m->scale ? m->scale + choice : NULL;
            }
            int64_t at = (step->output == GK_BUF_LOGITS ? row - tokens.first : row) * width + step->output_first +
                         use * step->stack.output_stride;
            const float *input = gk_frame_row(frame, step->input, row) + use * step->stack.input_stride;
            if (!gk_linear_tolerance(&plain, input, r->expected + at, 1, r->capacity.threads, r->tolerance + at))
                return gk_fail_memory(err);
        }
    }
    return GK_OK;
}

/* For steps beyond the basics, whose operands may be any columns of any buffers. */
static gk_status check_any_step(runner *r, const gk_batch *batch, gk_error *err) {
    const gk_program *program = r->test_case->program;
    const gk_step *step = &program->steps[batch->first_step];
    gk_buffer output = gk_step_output(step);
    int rows = output == GK_BUF_LOGITS ? batch->output_count : batch->count;
    for (gk_buffer buffer = 0; buffer < GK_BUF_LOGITS; buffer++)
        if (program->width[buffer] > 0)
            GK_TRY(copy_to_device(r, buffer, batch->count, err));
    GK_TRY(copy_to_device(r, output, rows, err));
    GK_TRY(run_batch(r, REFERENCE, batch, err));
    GK_TRY(run_batch(r, STEPWISE, batch, err));
    GK_TRY(read_reference(r, output, 0, rows, r->expected, err));
    GK_TRY(r->backend->read(r->stepwise, output, 0, rows, r->actual, err));
    if (step->kind == GK_STEP_LINEAR)
        GK_TRY(tolerate_products(r, step, batch, rows, err));
    else if (step->kind == GK_STEP_ATTEND)
        tolerate_fraction(r, rows, program->width[output],
                          (int64_t)step->attend.heads * gk_head_value_size(&step->attend), F16_CACHE_FRACTION);
    else
        tolerate_fraction(r, rows, program->width[output], 0, F32_FRACTION);
    return compare(r, rows, program->width[output], "value", err);
}

static gk_status check_step(runner *r, const gk_batch *batch, gk_error *err) {
    const gk_step *step = &r->test_case->program->steps[batch->first_step];
    if (r->test_case->program->needs || r->capacity.q8_keys || r->capacity.q8_values)
        return check_any_step(r, batch, err);
    region out = output_of(r->test_case->program, step, batch);
    if (step->kind == GK_STEP_LINEAR && step->linear.finish == GK_FINISH_ADD)
        GK_TRY(copy_to_device(r, out.buffer, batch->count, err));
    if (step->kind != GK_STEP_EMBED)
        GK_TRY(copy_to_device(r, gk_step_input(step), batch->count, err));
    GK_TRY(run_batch(r, REFERENCE, batch, err));
    GK_TRY(run_batch(r, STEPWISE, batch, err));
    if (step->kind == GK_STEP_LINEAR)
        GK_TRY(check_input_kept(r, gk_step_input(step), batch->count, err));
    if (out.count == 0)
        return GK_OK;

    GK_TRY(read_reference(r, out.buffer, out.first, out.count, r->expected, err));
    GK_TRY(r->backend->read(r->stepwise, out.buffer, out.first, out.count, r->actual, err));
    GK_TRY(find_tolerance(r, batch, out, err));
    GK_TRY(compare(r, out.count, out.width, "value", err));
    return out.buffer == GK_BUF_LOGITS && r->backend->score ? check_losses(r, out, err) : GK_OK;
}

static const char *describe_step(gk_arena *arena, const gk_step *step) {
    static const char *const names[GK_STEP_KINDS] = {
        [GK_STEP_MAP] = "a norm or gate",       [GK_STEP_ROUTE] = "routing",
        [GK_STEP_MIX] = "the sum of experts",   [GK_STEP_ATTEND] = "attention",
        [GK_STEP_CONVOLVE] = "the convolution", [GK_STEP_SCAN] = "the recurrence"};
    if (names[step->kind])
        return gk_arena_printf(arena, "%s of layer %d", names[step->kind], step->layer).ptr;
    const gk_matrix *matrices = step->kind == GK_STEP_EMBED ? &step->embed.tokens : step->linear.matrix;
    const char *text = "";
    for (int i = 0; i < (step->kind == GK_STEP_EMBED ? 1 : step->linear.matrix_count); i++)
        text = gk_arena_printf(arena, "%s%s%.*s %s [%lld, %lld]", text, i ? ", " : "", GK_STR_ARG(matrices[i].name),
                               matrices[i].type->name, (long long)matrices[i].cols, (long long)matrices[i].rows)
                   .ptr;
    return text;
}

static gk_status check_named_step(runner *r, const gk_batch *batch, gk_error *err) {
    gk_status status = check_step(r, batch, err);
    if (status == GK_OK)
        return GK_OK;
    const char *step = describe_step(&r->arena, &r->test_case->program->steps[batch->first_step]);
    gk_str where = gk_arena_printf(&r->arena, "step %d (%s), batch of %d at position %d", batch->first_step, step,
                                   batch->count, batch->position);
    return gk_error_within(err, status, where.ptr);
}

/* The distance between the rows, against the spread of the expected ones about their means. */
static double relative_distance(const float *expected, const float *actual, int rows, int64_t width) {
    double distance = 0, spread = 0;
    for (int row = 0; row < rows; row++, expected += width, actual += width) {
        double mean = 0, shift = 0;
        for (int64_t i = 0; i < width; i++) {
            mean += expected[i] / (double)width;
            shift += (actual[i] - expected[i]) / (double)width;
        }
        for (int64_t i = 0; i < width; i++) {
            distance += pow(actual[i] - expected[i] - shift, 2);
            spread += pow(expected[i] - mean, 2);
        }
    }
    return distance == 0 ? 0 : sqrt(distance / spread);
}

static gk_status check_whole(runner *r, const gk_batch *batch, gk_error *err) {
    const gk_program *program = r->test_case->program;
    region out = output_of(program, &program->steps[program->step_count - 1], batch);
    GK_TRY(run_batch(r, WHOLE, batch, err));
    GK_TRY(r->backend->read(r->whole, out.buffer, out.first, out.count, r->actual, err));
    GK_TRY(read_reference(r, out.buffer, out.first, out.count, r->expected, err));
    double distance = relative_distance(r->expected, r->actual, out.count, out.width);
    if (!(distance <= WHOLE_PROGRAM_TOLERANCE))
        return gk_fail(err, GK_ERR_DEVICE,
                       "batch of %d at position %d: each step is right alone, but run together they are %.0f%% off",
                       batch->count, batch->position, 100 * distance);
    r->worst = GK_MAX(r->worst, (float)(distance / WHOLE_PROGRAM_TOLERANCE));
    return GK_OK;
}

static gk_batch with_steps(gk_batch batch, int first_step, int end_step) {
    batch.first_step = first_step;
    batch.end_step = end_step;
    return batch;
}

static gk_status check_batch(runner *r, const gk_case_batch *shape, gk_error *err) {
    const gk_program *program = r->test_case->program;
    gk_batch batch = {.tokens = r->tokens,
                      .count = shape->count,
                      .position = shape->position,
                      .first_output = shape->first_output,
                      .output_count = shape->output_count};
    bool sliced = program->width[GK_BUF_LOGITS] > 0 && batch.output_count > r->capacity.outputs;
    int end = program->step_count - sliced;
    r->shape = shape;
    GK_TRY(invent_inputs(r, batch.count, err));
    for (int i = 0; i < end; i++) {
        gk_batch one = with_steps(batch, i, i + 1);
        GK_TRY(check_named_step(r, &one, err));
    }
    batch = with_steps(batch, 0, end);
    if (!sliced)
        return r->whole ? check_whole(r, &batch, err) : GK_OK;

    if (r->whole)
        GK_TRY(run_batch(r, WHOLE, &batch, err));
    batch = with_steps(batch, end, end + 1);
    for (int left = shape->output_count; left > 0; left -= batch.output_count) {
        batch.first_output = shape->first_output + shape->output_count - left;
        batch.output_count = GK_MIN(left, r->capacity.outputs);
        GK_TRY(check_named_step(r, &batch, err));
        if (r->whole)
            GK_TRY(check_whole(r, &batch, err));
    }
    return GK_OK;
}

/* The capacity is exact, so that a kernel which runs past the end of a buffer or cache has nothing to hide in. */
static gk_status allocate(runner *r, gk_error *err) {
    const gk_case *test_case = r->test_case;
    gk_capacity *capacity = &r->capacity;
    *capacity = (gk_capacity){.context = 1,
                              .batch = 1,
                              .outputs = GK_MAX(test_case->slice, 1),
                              .threads = test_case->threads,
                              .q8_keys = test_case->q8_keys,
                              .q8_values = test_case->q8_values};
    r->sequence_count = 1;
    for (const gk_case_batch *batch = test_case->batches; batch->count; batch++) {
        capacity->batch = GK_MAX(capacity->batch, batch->count);
        capacity->context = GK_MAX(capacity->context, batch->position + batch->count);
        for (int i = 0; i < GK_CASE_SEGMENTS; i++) {
            capacity->context = GK_MAX(capacity->context, batch->segments[i].position + batch->segments[i].count);
            r->sequence_count = GK_MAX(r->sequence_count, batch->segments[i].sequence + 1);
        }
    }
    int64_t size = 0;
    for (int i = 0; i < GK_BUF_COUNT; i++)
        size = GK_MAX(size, test_case->program->width[i] * (i == GK_BUF_LOGITS ? capacity->outputs : capacity->batch));
    float **arrays[] = {&r->input, &r->expected, &r->actual, &r->tolerance};
    for (size_t i = 0; i < GK_COUNT(arrays); i++)
        *arrays[i] = GK_NEW(&r->arena, float, (size_t)size);
    r->tokens = GK_NEW(&r->arena, int32_t, (size_t)(capacity->batch + capacity->outputs));
    r->peaks = GK_NEW(&r->arena, gk_cache_peaks, (size_t)test_case->program->step_count);
    return gk_arena_check(&r->arena, err);
}

static gk_status open_run(runner *r, int which, void *weights, void **first, gk_error *err) {
    sequences *run = &r->runs[which];
    run->backend = which == REFERENCE ? &gk_scalar_backend : r->backend;
    for (int i = 0; i < r->sequence_count; i++) {
        GK_TRY(run->backend->prepare(weights, &r->capacity, &run->sessions[i], err));
        if (!gk_arena_defer(&r->arena, run->backend->release, run->sessions[i]))
            return gk_fail_memory(err);
    }
    *first = run->sessions[0];
    return GK_OK;
}

static gk_status run(runner *r, void *weights, gk_error *err) {
    const gk_program *program = r->test_case->program;
    void *reference_weights;
    GK_TRY(allocate(r, err));
    GK_TRY(gk_scalar_backend.load(0, program, &reference_weights, err));
    if (!gk_arena_defer(&r->arena, gk_scalar_backend.unload, reference_weights))
        return gk_fail_memory(err);
    GK_TRY(open_run(r, REFERENCE, reference_weights, &r->reference, err));
    GK_TRY(open_run(r, STEPWISE, weights, &r->stepwise, err));
    /* Rounding may rightly give a token another expert, and then nothing after it can be compared. */
    if (program->step_count > 1 && !program->width[GK_BUF_ROUTES])
        GK_TRY(open_run(r, WHOLE, weights, &r->whole, err));
    for (const gk_case_batch *batch = r->test_case->batches; batch->count; batch++)
        GK_TRY(check_batch(r, batch, err));
    return GK_OK;
}

gk_status gk_case_run(const gk_case *test_case, const gk_backend *backend, void *weights, float *worst, gk_error *err) {
    runner r = {.test_case = test_case, .backend = backend};
    gk_status status = run(&r, weights, err);
    gk_arena_free(&r.arena);
    *worst = r.worst;
    return status;
}
