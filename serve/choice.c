#include "serve/choice.h"

#include <math.h>

#include "text/stops.h"
#include "text/tokenizer.h"

gk_choice gk_choice_start(const gk_request *request, const gk_model *model, int index) {
    gk_choice c = {request, model, request->prompts[index / request->copies], index};
    if (request->kind == GK_REQUEST_CHAT)
        c.reply = gk_reply_after(model->tokenizer, c.prompt.tokens, c.prompt.count, request->form);
    return c;
}

void gk_choice_free(gk_choice *c) {
    gk_sampler_free(c->sampler);
    gk_reply_free(&c->reply);
    gk_buf_free(&c->scores);
}

gk_status gk_choice_sample(gk_choice *c, const float *logits, const gk_token *history, size_t count, gk_token *token,
                           gk_error *err) {
    const gk_request *r = c->request;
    if (!c->sampler) {
        gk_sampler_options options = r->sampling;
        options.seed += (uint64_t)(c->index % r->copies) << 32;
        GK_TRY(gk_sampler_create(gk_model_vocab_size(c->model), &options, &c->sampler, err));
    }
    if (r->grammar && !c->constrained && c->reply.part != GK_PART_REASONING) {
        GK_TRY(gk_sampler_constrain(c->sampler, r->grammar, err));
        c->constrained = true;
    }
    size_t skipped = r->penalizes_prompt ? 0 : c->prompt.count;
    *token = gk_sample(c->sampler, logits, history + skipped, count - skipped);
    GK_TRY(*token < 0 ? gk_sampler_check(c->sampler, err) : GK_OK);
    if (*token < 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "the biases and the constraint leave no token to choose; loosen them");
    return GK_OK;
}

void gk_choice_score(const gk_choice *c, const float *logits, gk_token token,
                     gk_scored scores[1 + GK_MOST_TOP_LOGPROBS]) {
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
}

void gk_choice_add_scores(gk_choice *c, const gk_scored *scores) {
    gk_buf_append(&c->scores, scores, (size_t)(1 + c->request->top_logprobs) * sizeof *scores);
}

static bool find_stop(gk_choice *c) {
    bool found = gk_find_stop(gk_buf_str(&c->reply.content), c->request->stops, c->request->stop_count, &c->settled);
    c->reply.content.len = found ? c->settled : c->reply.content.len;
    return found;
}

static void close_with(gk_choice *c, gk_ending ending) {
    c->settled = c->reply.content.len;
    c->ending = ending;
    if (c->reply.content.failed || c->reply.reasoning.failed || c->reply.calls.failed || c->scores.failed) {
        (void)gk_fail_memory(&c->err);
        c->ending = GK_ENDING_FAILED;
    }
}

void gk_choice_end(gk_choice *c, gk_ending ending) {
    gk_reply_finish(&c->reply);
    close_with(c, !c->request->forced && find_stop(c) && ending == GK_ENDING_LENGTH ? GK_ENDING_STOP : ending);
}

/* A control token has no text, so a stop may be its name. */
static bool is_stop(const gk_choice *c, gk_token token) {
    const gk_tokenizer *tokenizer = c->model->tokenizer;
    bool stops = gk_token_is_end(tokenizer, token);
    for (size_t i = 0; i < c->request->stop_count && gk_token_text(tokenizer, token).len == 0; i++)
        stops |= gk_str_equal(c->request->stops[i], gk_token_text_or_name(tokenizer, token));
    return stops;
}

void gk_choice_add(gk_choice *c, gk_token token) {
    gk_str text = gk_token_text(c->model->tokenizer, token);
    c->generated++;
    if (is_stop(c, token)) {
        gk_choice_end(c, GK_ENDING_STOP);
        return;
    }
    if (c->request->kind == GK_REQUEST_CHAT && !c->constrained)
        gk_reply_add_token(&c->reply, c->model->tokenizer, token);
    else /* A constrained text is what the grammar says, even if it looks like a tag. */
        gk_buf_append(&c->reply.content, text.ptr, text.len);
    if (!c->request->forced && find_stop(c))
        close_with(c, GK_ENDING_STOP);
}
