/* Several sequences in one batch, so that they share each pass over the weights. */
#include "runtime/context_parts.h"

bool gk_model_shares_batches(const gk_model *model) {
    return gk_model_has(model, GK_FEATURE_SEGMENTS);
}

/* Adds a sequence's tokens to the batch that `context` is gathering in `latest`. */
static void gather(gk_context *context, gk_context *owner, const gk_token *tokens, size_t count, size_t position) {
    gk_batch *batch = &context->latest;
    memcpy(context->gathered + batch->count, tokens, count * sizeof *tokens);
    context->owners[batch->segment_count] = owner;
    context->segments[batch->segment_count++] =
        (gk_segment){.first = batch->count, .count = (int)count, .position = (int)position};
    batch->output_count = batch->count += (int)count;
}

static void start_gathering(gk_context *context) {
    context->latest = (gk_batch){.tokens = context->gathered, .segments = context->segments};
}

static gk_status check_sequences(const gk_sequence *sequences, size_t count, size_t *total, gk_error *err) {
    for (size_t i = 0; i < count; i++) {
        for (size_t other = 0; other < i; other++)
            if (sequences[other].context == sequences[i].context ||
                sequences[other].context->model != sequences[i].context->model)
                return gk_fail(err, GK_ERR_ARGUMENT, "sequences that go together need different contexts of one model");
        if (sequences[i].count == 0)
            return gk_fail(err, GK_ERR_ARGUMENT, "logits need at least one token to follow");
        GK_TRY(gk_check_predicts(sequences[i].context->model, err));
        GK_TRY(gk_context_check_tokens(sequences[i].context, sequences[i].tokens, sequences[i].count, err));
        *total += sequences[i].count;
    }
    return GK_OK;
}

/* The first context lends its buffers and threads. Each sequence's last row moves up, so that they are multiplied by
 * the output matrix together. */
static gk_status eval_together(gk_sequence *sequences, int count, gk_error *err) {
    gk_context *lead = sequences[0].context;
    const gk_backend *backend = gk_last_piece(lead->model)->target.backend;
    void *session = lead->sessions[lead->model->piece_count - 1];
    for (int i = 0; i < count; i++)
        GK_TRY(sequences[i].count > 1 ? gk_context_keep_place(sequences[i].context, err) : GK_OK);
    for (int i = 0; i < count; i++)
        GK_TRY(gk_context_catch_up(sequences[i].context, err));
    start_gathering(lead);
    for (gk_sequence *s = sequences; s < sequences + count; s++) {
        gather(lead, s->context, s->tokens, s->count, s->context->count);
        memmove(s->context->tokens + s->context->count, s->tokens, s->count * sizeof *s->tokens);
        gk_rewind_advance(&s->context->rewind, (int)(s->context->count += s->count));
    }
    GK_TRY(gk_context_run_latest(lead, gk_logits_step(&lead->model->program), NULL, err));
    for (int i = 0; i < count; i++) {
        int last = lead->segments[i].first + lead->segments[i].count - 1;
        GK_TRY(backend->read(session, GK_BUF_RESIDUAL, last, 1, lead->rows, err));
        GK_TRY(backend->write(session, GK_BUF_RESIDUAL, i, 1, lead->rows, err));
    }
    for (int done = 0, taken; done < count; done += taken) {
        GK_TRY(gk_context_run_slice(lead, done, count - done, &taken, err));
        for (int i = 0; i < taken; i++) {
            gk_sequence *s = &sequences[done + i];
            s->logits = s->context->logits;
            GK_TRY(backend->read(session, GK_BUF_LOGITS, i, 1, s->context->logits, err));
            GK_TRY(gk_context_check_finite(lead, s->logits, lead->model->hparams.vocab, err));
        }
    }
    return GK_OK;
}

static bool fits_a_batch(const gk_sequence *sequence) {
    return sequence->count <= (size_t)sequence->context->capacity.batch;
}

gk_status gk_context_eval_many(gk_sequence *sequences, size_t count, gk_error *err) {
    size_t total = 0;
    GK_TRY(check_sequences(sequences, count, &total, err));
    for (size_t first = 0, end; first < count; first = end) {
        gk_sequence *lead = &sequences[first];
        total = lead->count;
        for (end = first + 1;
             end < count && gk_model_shares_batches(lead->context->model) && fits_a_batch(&sequences[end]); end++)
            if ((total += sequences[end].count) > (size_t)lead->context->capacity.batch)
                break;
        GK_TRY(end - first > 1 ? eval_together(lead, (int)(end - first), err)
                               : gk_context_eval(lead->context, lead->tokens, lead->count, &lead->logits, err));
    }
    return GK_OK;
}

gk_status gk_context_residuals(gk_context *context, const gk_token *const *texts, const size_t *lengths, size_t count,
                               gk_residual_fn *visit, void *state, gk_error *err) {
    const gk_model *model = context->model;
    /* Texts may share one session's states if every step is done with one text before it starts the next. */
    bool packs = gk_model_shares_batches(model) && !model->hparams.shared_cache_layers;
    int end_step = gk_logits_step(&model->program), batch = context->capacity.batch;
    gk_context_truncate(context, 0);
    for (size_t i = 0; i < count; i++)
        GK_TRY(gk_context_check_tokens(context, texts[i], lengths[i], err));
    for (size_t text = 0, done = 0; text < count;) {
        size_t first = text;
        start_gathering(context);
        do {
            size_t size = GK_MIN(lengths[text] - done, (size_t)batch);
            gather(context, context, texts[text] + done, size, done);
            done = done + size < lengths[text] ? done + size : 0;
            text += done == 0;
        } while (packs && done == 0 && text < count && lengths[text] <= (size_t)(batch - context->latest.count));
        context->latest.position = context->segments[0].position;
        context->latest.segments = packs ? context->segments : NULL;
        GK_TRY(gk_context_run_latest(context, end_step, NULL, err));
        GK_TRY(gk_context_read(context, end_step - 1, GK_BUF_RESIDUAL, context->rows, err));
        GK_TRY(
            gk_context_check_finite(context, context->rows, (size_t)context->latest.count * model->hparams.width, err));
        float *row = context->rows;
        for (int i = 0; i < context->latest.segment_count; i++)
            for (int token = 0; token < context->segments[i].count; token++, row += model->hparams.width)
                visit(state, first + (size_t)i, (size_t)context->segments[i].position + (size_t)token, row);
    }
    return GK_OK;
}
