#include "serve/choice.h"

#include <math.h>

#include "serve/calls.h"
#include "text/stops.h"
#include "text/tokenizer.h"

gk_choice gk_choice_start(const gk_request *request, const gk_model *model, int index) {
    gk_choice c = {request, model, request->prompts[index / request->copies], index, .bare_call = request->forced};
    if (request->kind == GK_REQUEST_CHAT)
        c.reply = gk_reply_after(model->tokenizer, c.prompt.tokens, c.prompt.count, request->form);
    return c;
}

void gk_choice_free(gk_choice *c) {
    gk_sampler_free(c->sampler);
    gk_reply_free(&c->reply);
    gk_buf_free(&c->scores);
}

static void append_new(gk_buf *copy, const gk_buf *buf, size_t end) {
    if (end > copy->len)
        gk_buf_append(copy, buf->data + copy->len, end - copy->len);
}

static void check_memory(gk_choice *c) {
    if (c->reply.content.failed || c->reply.reasoning.failed || c->reply.calls.failed || c->scores.failed) {
        (void)gk_fail_memory(&c->err);
        c->ending = GK_ENDING_FAILED;
    }
}

void gk_choice_update(gk_choice *copy, const gk_choice *c) {
    if (copy->ending)
        return;
    append_new(&copy->reply.reasoning, &c->reply.reasoning, c->reply.reasoning.len);
    append_new(&copy->reply.content, &c->reply.content, c->settled);
    append_new(&copy->reply.calls, &c->reply.calls, c->ending ? c->reply.calls.len : 0);
    append_new(&copy->scores, &c->scores, c->scores.len);
    copy->settled = copy->reply.content.len;
    copy->generated = c->generated;
    copy->reused = c->reused;
    copy->bare_call = c->bare_call;
    if ((copy->ending = c->ending) == GK_ENDING_FAILED)
        copy->err = c->err;
    check_memory(copy);
}

/* ---- Writing */

void gk_choice_score(gk_choice *c, const float *logits, gk_token token) {
    gk_scored scores[1 + GK_MOST_TOP_LOGPROBS];
    int vocab = gk_model_vocab_size(c->model), top = GK_MAX(c->request->top_logprobs, 1);
    gk_scored *best = scores + 1;
    for (int i = 0; i < top; i++)
        best[i] = (gk_scored){-1, -INFINITY};
    for (gk_token t = 0; t < vocab; t++)
        for (int place = top - 1; place >= 0 && logits[t] > best[place].logprob; place--) {
            if (place + 1 < top)
                best[place + 1] = best[place];
            best[place] = (gk_scored){t, logits[t]};
        }
    double total = 0;
    for (gk_token t = 0; t < vocab; t++)
        total += expf(logits[t] - best->logprob);
    double shift = best->logprob + log(total);
    scores[0] = (gk_scored){token, logits[token]};
    for (int i = 0; i <= top; i++)
        scores[i].logprob = (float)(scores[i].logprob - shift);
    gk_buf_append(&c->scores, scores, (size_t)(1 + c->request->top_logprobs) * sizeof *scores);
}

static bool find_stop(gk_choice *c) {
    bool found = gk_find_stop(gk_buf_str(&c->reply.content), c->request->stops, c->request->stop_count, &c->settled);
    c->reply.content.len = found ? c->settled : c->reply.content.len;
    return found;
}

void gk_choice_end(gk_choice *c, gk_ending ending, const gk_error *err) {
    gk_reply_finish(&c->reply);
    c->ending = find_stop(c) && ending == GK_ENDING_LENGTH ? GK_ENDING_STOP : ending;
    c->settled = c->reply.content.len;
    if (ending == GK_ENDING_FAILED)
        c->err = *err;
    check_memory(c);
}

static gk_status sample(gk_choice *c, const float *logits, const gk_token *history, size_t count, gk_error *err) {
    const gk_request *r = c->request;
    const gk_grammar *grammar = c->bare_call && r->strict ? r->strict : r->grammar;
    if (!c->sampler) {
        gk_sampler_options options = r->sampling;
        options.seed += (uint64_t)(c->index % r->copies) << 32;
        GK_TRY(gk_sampler_create(gk_model_vocab_size(c->model), &options, &c->sampler, err));
    }
    if (grammar && !c->constrained && c->reply.part != GK_PART_REASONING) {
        GK_TRY(gk_sampler_constrain(c->sampler, grammar, err));
        c->constrained = true;
    }
    size_t skipped = r->penalizes_prompt ? 0 : c->prompt.count;
    c->next = gk_sample(c->sampler, logits, history + skipped, count - skipped);
    GK_TRY(c->next < 0 ? gk_sampler_check(c->sampler, err) : GK_OK);
    if (c->next < 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "the biases leave no token to choose; loosen them");
    return GK_OK;
}

/* A control token has no text, so a stop may be its name. */
static bool is_stop(const gk_choice *c, gk_token token) {
    const gk_tokenizer *tokenizer = c->model->tokenizer;
    bool stops = gk_token_is_end(tokenizer, token);
    for (size_t i = 0; i < c->request->stop_count && gk_token_text(tokenizer, token).len == 0; i++)
        stops |= gk_str_equal(c->request->stops[i], gk_token_text_or_name(tokenizer, token));
    return stops;
}

/* Returns whether the reply stops with it. */
static bool add(gk_choice *c, gk_token token) {
    gk_str text = gk_token_text(c->model->tokenizer, token);
    if (is_stop(c, token))
        return true;
    if (c->request->kind == GK_REQUEST_CHAT && !c->constrained)
        gk_reply_add_token(&c->reply, c->model->tokenizer, token);
    else /* A constrained text is what the grammar says, even if it looks like a tag. */
        gk_buf_append(c->bare_call ? &c->reply.calls : &c->reply.content, text.ptr, text.len);
    if (!find_stop(c))
        return false;
    c->reply.held.len = 0;
    return true;
}

/* Calls that break a strict schema are dropped. If there is room, the model writes one again under the grammar. */
static gk_status check_calls(gk_choice *c, gk_context *context, bool room, gk_ending *ending, gk_error *err) {
    const gk_request *r = c->request;
    bool fit;
    size_t count;
    const gk_token *history = gk_context_tokens(context, &count);
    GK_TRY(gk_check_calls(r->form, gk_buf_str(&c->reply.calls), r->tools, r->strict, &fit, err));
    if (fit)
        return GK_OK;
    c->reply.calls.len = 0;
    c->bare_call = true;
    *ending = room && c->call_start <= count ? GK_ENDING_NONE : GK_ENDING_LENGTH;
    if (*ending == GK_ENDING_NONE) {
        c->next = history[c->call_start - 1];
        gk_context_truncate(context, c->call_start - 1);
    }
    return GK_OK;
}

static gk_status advance(gk_choice *c, gk_context *context, const float *logits, gk_ending *ending, gk_error *err) {
    const gk_request *r = c->request;
    size_t count;
    const gk_token *history = gk_context_tokens(context, &count);
    GK_TRY(sample(c, logits, history, count, err));
    if (r->top_logprobs >= 0)
        gk_choice_score(c, logits, c->next);
    bool stops = add(c, c->next);
    bool room = (int64_t)++c->generated != r->max_tokens && count + 1 < (size_t)gk_context_length(context);
    if (c->reply.part == GK_PART_CALLS && !c->call_start) /* Their tag stays, but Llama's have none. */
        c->call_start = count + !gk_str_starts(gk_buf_str(&c->reply.calls), "{");
    *ending = stops ? GK_ENDING_STOP : room ? GK_ENDING_NONE : GK_ENDING_LENGTH;
    return *ending && r->strict && !c->bare_call ? check_calls(c, context, room, ending, err) : GK_OK;
}

void gk_choice_advance(gk_choice *c, gk_context *context, const float *logits) {
    gk_ending ending = GK_ENDING_LENGTH;
    gk_error err;
    if (c->request->max_tokens != 0 && advance(c, context, logits, &ending, &err) != GK_OK)
        ending = GK_ENDING_FAILED;
    if (ending)
        gk_choice_end(c, ending, &err);
}
