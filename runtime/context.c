/* A context: the tokens of one sequence, and a session on each piece of the model. It checks all that back ends
 * trust, and carries buffers from one piece to the other. */
#include "runtime/context_parts.h"

#include <stdlib.h>

#include "runtime/reference/reference.h"

static gk_status prepare(gk_context *context, const gk_context_options *options, gk_error *err) {
    const gk_model *model = context->model;
    const gk_capacity *capacity = &context->capacity;
    GK_TRY(gk_model_capacity(model, options, &context->capacity, err));
    GK_TRY(gk_model_check_room(model, capacity, err));
    context->tokens = GK_NEW(&context->arena, gk_token, (size_t)capacity->context);
    context->logits = GK_NEW(&context->arena, float, model->hparams.vocab);
    context->sessions = GK_NEW(&context->arena, void *, (size_t)model->piece_count);
    context->segments = GK_NEW(&context->arena, gk_segment, (size_t)capacity->batch);
    context->owners = GK_NEW(&context->arena, gk_context *, (size_t)capacity->batch);
    context->gathered = GK_NEW(&context->arena, gk_token, (size_t)capacity->batch);
    context->rewind = gk_rewind_create(model, context->sessions, capacity);
    int64_t widest = model->hparams.width;
    for (int leg = 0; leg < model->leg_count; leg++)
        for (int buffer = 0; buffer < GK_BUF_COUNT; buffer++)
            widest = GK_MAX(widest, model->legs[leg].carried >> buffer & 1 ? model->program.width[buffer] : 0);
    context->rows = GK_NEW(&context->arena, float, (size_t)capacity->batch *(size_t)widest);
    GK_TRY(gk_arena_check(&context->arena, err));
    for (int i = 0; i < model->piece_count; i++) {
        void *session = NULL;
        gk_status status = model->pieces[i].target.backend->prepare(model->pieces[i].weights, capacity, &session, err);
        GK_TRY(gk_error_within(err, status, model->plan->path));
        context->sessions[i] = session;
    }
    return GK_OK;
}

gk_status gk_context_create(const gk_model *model, const gk_context_options *options, gk_context **out, gk_error *err) {
    *out = NULL;
    gk_context *context = calloc(1, sizeof *context);
    if (!context)
        return gk_fail_memory(err);
    context->model = model;
    gk_status status = prepare(context, options, err);
    if (status == GK_OK)
        *out = context;
    else
        gk_context_free(context);
    return status;
}

void gk_context_free(gk_context *context) {
    if (!context)
        return;
    for (int i = 0; context->sessions && i < context->model->piece_count; i++)
        if (context->sessions[i])
            context->model->pieces[i].target.backend->release(context->sessions[i]);
    gk_rewind_free(&context->rewind);
    gk_arena_free(&context->arena);
    free(context);
}

const gk_model *gk_context_model(const gk_context *context) {
    return context->model;
}

const gk_capacity *gk_context_capacity(const gk_context *context) {
    return &context->capacity;
}

int gk_context_length(const gk_context *context) {
    return context->capacity.context;
}

const gk_token *gk_context_tokens(const gk_context *context, size_t *count) {
    *count = context->count;
    return context->tokens;
}

void gk_context_truncate(gk_context *context, size_t count) {
    context->count = GK_MIN(context->count, count);
    gk_rewind_truncate(&context->rewind, (int)context->count);
}

size_t gk_context_reuse(gk_context *context, size_t count) {
    gk_context_truncate(context, count);
    return context->count = (size_t)gk_rewind_resume(&context->rewind);
}

uint64_t gk_context_evaluated(const gk_context *context) {
    return context->evaluated;
}

static const gk_backend *backend_of(const gk_context *context, int piece) {
    return context->model->pieces[piece].target.backend;
}

gk_status gk_check_predicts(const gk_model *model, gk_error *err) {
    if (model->hparams.arch->encoder)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: it is an encoder, which predicts no tokens; use it to embed text",
                       model->plan->path);
    return GK_OK;
}

gk_status gk_context_check_tokens(const gk_context *context, const gk_token *tokens, size_t count, gk_error *err) {
    const gk_model *model = context->model;
    GK_REQUIRE(tokens || count == 0);
    if (count > (size_t)context->capacity.context - context->count)
        return gk_fail(err, GK_ERR_LIMIT, "%zu more tokens do not fit a context of %d that holds %zu; use a longer one",
                       count, context->capacity.context, context->count);
    for (size_t i = 0; i < count; i++)
        if ((uint32_t)tokens[i] >= model->hparams.vocab)
            return gk_fail(err, GK_ERR_ARGUMENT, "%s: it has no token %d; its ids end at %u", model->plan->path,
                           tokens[i], model->hparams.vocab - 1);
    return GK_OK;
}

/* Runs the leg's share of the program's steps before `end_step`. */
static gk_status run_leg(gk_context *context, const gk_leg *leg, int end_step, const gk_observer *observer,
                         gk_error *err) {
    const gk_backend *backend = backend_of(context, leg->piece);
    void *session = context->sessions[leg->piece];
    gk_batch batch = context->latest;
    for (gk_buffer buffer = 0; buffer < GK_BUF_COUNT; buffer++) {
        if (!(leg->carried >> buffer & 1))
            continue;
        GK_TRY(gk_context_read(context, leg->first_step - 1, buffer, context->rows, err));
        GK_TRY(backend->write(session, buffer, 0, batch.count, context->rows, err));
    }
    for (int i = 0; i < batch.segment_count; i++)
        context->segments[i].session = context->owners[i]->sessions[leg->piece];
    int shift = leg->first_own - leg->first_step, end = GK_MIN(leg->end_step, end_step);
    for (int step = GK_MAX(batch.first_step, leg->first_step), next; step < end; step = next) {
        next = observer ? step + 1 : end;
        if (observer)
            GK_TRY(observer->before(observer->state, context, step, err));
        batch.first_step = step + shift, batch.end_step = next + shift;
        GK_TRY(backend->run(session, &batch, err));
    }
    return GK_OK;
}

gk_status gk_context_run_latest(gk_context *context, int end_step, const gk_observer *observer, gk_error *err) {
    context->evaluated += (uint64_t)context->latest.count;
    for (int i = 0; i < context->model->leg_count; i++)
        GK_TRY(run_leg(context, &context->model->legs[i], end_step, observer, err));
    return GK_OK;
}

/* Evaluates tokens of the context's list from where the states stand. */
static gk_status run_stored(gk_context *context, int count, int first_output, int end_step, const gk_observer *observer,
                            gk_error *err) {
    int position = context->rewind.position, outputs = count - first_output;
    context->latest = (gk_batch){.tokens = context->tokens + position,
                                 .count = count,
                                 .position = position,
                                 .first_output = outputs ? first_output : 0,
                                 .output_count = outputs};
    gk_status status = gk_context_run_latest(context, end_step, observer, err);
    gk_rewind_advance(&context->rewind, position + count);
    if (status != GK_OK)
        gk_rewind_truncate(&context->rewind, position);
    return status;
}

gk_status gk_context_catch_up(gk_context *context, gk_error *err) {
    for (int left; (left = (int)context->count - gk_rewind_resume(&context->rewind)) > 0;) {
        int size = GK_MIN(left, context->capacity.batch);
        GK_TRY(run_stored(context, size, size, context->model->program.step_count, NULL, err));
    }
    return GK_OK;
}

/* `tokens` may lie further on in the context's own list, as they do for a shift. */
static gk_status append(gk_context *context, const gk_token *tokens, int count, int first_output, int end_step,
                        const gk_observer *observer, gk_error *err) {
    GK_TRY(gk_context_catch_up(context, err));
    memmove(context->tokens + context->count, tokens, (size_t)count * sizeof *tokens);
    GK_TRY(run_stored(context, count, first_output, end_step, observer, err));
    context->count += (size_t)count;
    return GK_OK;
}

gk_status gk_context_keep_place(gk_context *context, gk_error *err) {
    if (!gk_rewind_wants(&context->rewind, (int)context->count))
        return GK_OK;
    GK_TRY(gk_context_catch_up(context, err));
    gk_rewind_save(&context->rewind);
    return GK_OK;
}

gk_status gk_context_check_finite(const gk_context *context, const float *values, size_t count, gk_error *err) {
    float probe = 0;
#pragma omp simd reduction(+ : probe)
    for (size_t i = 0; i < count; i++)
        probe += values[i] * 0;
    if (probe == 0)
        return GK_OK;
    return gk_fail(err, GK_ERR_FORMAT, "%s: its output is not a number; verify the file and test the device",
                   context->model->plan->path);
}

gk_status gk_context_eval(gk_context *context, const gk_token *tokens, size_t count, const float **logits,
                          gk_error *err) {
    if (logits && count == 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "logits need at least one token to follow");
    GK_TRY(gk_check_predicts(context->model, err));
    GK_TRY(gk_context_check_tokens(context, tokens, count, err));
    const gk_model *model = context->model;
    size_t tail = logits && count > GK_PROMPT_TAIL &&
                          gk_rewind_wants(&context->rewind, (int)(context->count + count - GK_PROMPT_TAIL))
                      ? count - GK_PROMPT_TAIL
                      : count;
    for (size_t done = 0; done < count;) {
        if (done == tail || (done == 0 && count > 1))
            GK_TRY(gk_context_keep_place(context, err));
        int size = (int)GK_MIN((done < tail ? tail : count) - done, (size_t)context->capacity.batch);
        int outputs = logits && done + (size_t)size == count;
        GK_TRY(append(context, tokens + done, size, size - outputs, model->program.step_count, NULL, err));
        done += (size_t)size;
    }
    if (logits)
        return gk_context_slice_row(context, 0, logits, err);
    int last = model->piece_count - 1; /* This waits for the device. */
    return backend_of(context, last)->read(context->sessions[last], GK_BUF_LOGITS, 0, 0, context->logits, err);
}

gk_status gk_context_slice_row(gk_context *context, int row, const float **logits, gk_error *err) {
    int last = context->model->piece_count - 1;
    GK_TRY(backend_of(context, last)->read(context->sessions[last], GK_BUF_LOGITS, row, 1, context->logits, err));
    *logits = context->logits;
    return gk_context_check_finite(context, context->logits, context->model->hparams.vocab, err);
}

/* The tail is evaluated afresh. Unlike rotating cached keys, that is exact, and right for every kind of position. */
gk_status gk_context_shift(gk_context *context, size_t keep, size_t discard, gk_error *err) {
    if (keep > context->count || discard > context->count - keep)
        return gk_fail(err, GK_ERR_ARGUMENT, "cannot keep %zu tokens and discard %zu out of %zu", keep, discard,
                       context->count);
    if (discard == 0)
        return GK_OK;
    size_t tail = context->count - keep - discard;
    gk_context_truncate(context, keep);
    return gk_context_eval(context, context->tokens + keep + discard, tail, NULL, err);
}

gk_status gk_context_advance(gk_context *context, const gk_token *tokens, int count, int first_output,
                             const gk_observer *observer, gk_error *err) {
    GK_TRY(gk_check_predicts(context->model, err));
    GK_TRY(gk_context_check_tokens(context, tokens, (size_t)count, err));
    int logits_step = gk_logits_step(&context->model->program);
    GK_TRY(append(context, tokens, count, first_output, logits_step, observer, err));
    return observer ? observer->before(observer->state, context, logits_step, err) : GK_OK;
}

gk_status gk_context_trace(gk_context *context, const gk_token *tokens, int count, int first_step,
                           const gk_observer *observer, gk_error *err) {
    bool predicts = !context->model->hparams.arch->encoder;
    int end_step = gk_logits_step(&context->model->program);
    gk_context_truncate(context, 0);
    GK_TRY(gk_context_check_tokens(context, tokens, (size_t)count, err));
    context->latest = (gk_batch){.tokens = tokens, .count = count, .output_count = count, .first_step = first_step};
    GK_TRY(gk_context_run_latest(context, end_step, observer, err));
    return predicts ? observer->before(observer->state, context, end_step, err) : GK_OK;
}

gk_status gk_context_read(gk_context *context, int step, gk_buffer buffer, float *dst, gk_error *err) {
    int piece = (int)(gk_piece_at(context->model, step) - context->model->pieces);
    return backend_of(context, piece)->read(context->sessions[piece], buffer, 0, context->latest.count, dst, err);
}

gk_status gk_context_write(gk_context *context, int step, gk_buffer buffer, const float *src, gk_error *err) {
    int piece = (int)(gk_piece_at(context->model, step) - context->model->pieces);
    return backend_of(context, piece)->write(context->sessions[piece], buffer, 0, context->latest.count, src, err);
}

gk_status gk_context_run_slice(gk_context *context, int first, int count, int *taken, gk_error *err) {
    int last = context->model->piece_count - 1;
    gk_batch batch = context->latest;
    batch.first_output = first;
    batch.output_count = *taken = GK_MIN(count, context->capacity.outputs);
    batch.end_step = context->model->pieces[last].program.step_count;
    batch.first_step = gk_logits_step(&context->model->pieces[last].program);
    return backend_of(context, last)->run(context->sessions[last], &batch, err);
}

gk_status gk_context_logits(gk_context *context, int first, int count, float *dst, gk_error *err) {
    int last = context->model->piece_count - 1;
    size_t vocab = context->model->hparams.vocab;
    for (int done = 0, taken; done < count; done += taken) {
        GK_TRY(gk_context_run_slice(context, first + done, count - done, &taken, err));
        GK_TRY(
            backend_of(context, last)->read(context->sessions[last], GK_BUF_LOGITS, 0, taken, dst + done * vocab, err));
    }
    return gk_context_check_finite(context, dst, count * vocab, err);
}

gk_status gk_context_eval_all(gk_context *context, const gk_token *tokens, size_t count, float *logits, gk_error *err) {
    GK_TRY(gk_check_predicts(context->model, err));
    GK_TRY(gk_context_check_tokens(context, tokens, count, err));
    GK_REQUIRE(logits || count == 0);
    GK_TRY(gk_context_keep_place(context, err));
    for (size_t done = 0; done < count; done += (size_t)context->capacity.batch) {
        int size = (int)GK_MIN(count - done, (size_t)context->capacity.batch);
        GK_TRY(gk_context_advance(context, tokens + done, size, 0, NULL, err));
        GK_TRY(gk_context_logits(context, 0, size, logits + done * context->model->hparams.vocab, err));
    }
    return GK_OK;
}

static gk_status score_slice(gk_context *context, int count, const gk_token *targets, float *losses, gk_error *err) {
    int last = context->model->piece_count - 1;
    const gk_backend *backend = backend_of(context, last);
    if (backend->score)
        return backend->score(context->sessions[last], targets, count, losses, err);
    for (int row = 0; row < count; row++) {
        GK_TRY(backend->read(context->sessions[last], GK_BUF_LOGITS, row, 1, context->logits, err));
        losses[row] = gk_scalar_loss(context->logits, context->model->hparams.vocab, targets[row]);
    }
    return GK_OK;
}

gk_status gk_context_losses(gk_context *context, int first, int count, const gk_token *targets, float *losses,
                            gk_error *err) {
    for (int done = 0, taken; done < count; done += taken) {
        GK_TRY(gk_context_run_slice(context, first + done, count - done, &taken, err));
        GK_TRY(score_slice(context, taken, targets + done, losses + done, err));
    }
    return gk_context_check_finite(context, losses, (size_t)count, err);
}
