#include "runtime/generate.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/system.h"
#include "runtime/context.h"
#include "text/stops.h"

enum { ROOM_TO_SHIFT = 4, TOKENS_BETWEEN_CHECKS = 512 };

static gk_status open_aids(gk_generator *g) {
    const gk_generate_options *o = &g->options;
    bool drafts = gk_model_has(g->model, GK_FEATURE_SAME_BITS);
    if (o->draft_model && !drafts && o->note)
        o->note("on a GPU, drafts could change the text, so none are made");
    if (o->cache_path && !gk_model_saves_states(g->model) && o->note)
        o->note("on this device the prompt cache holds only the text, which is evaluated again");
    if (o->longest_draft > 0 && drafts)
        GK_TRY(gk_drafter_create(g->context, o->draft_model, o->longest_draft, &g->drafter, &g->err));
    if (o->cache_path)
        GK_TRY(gk_prompt_cache_open(&g->arena, o->cache_path, g->context, !o->cache_read_only, &g->cache, &g->err));
    return GK_OK;
}

gk_status gk_generator_open(gk_generator *g, gk_context **context) {
    g->context = *context;
    *context = NULL;
    g->model = gk_context_model(g->context);
    GK_TRY(gk_check_predicts(g->model, &g->err));
    g->tokenizer = gk_model_tokenizer(g->model);
    g->length = (size_t)gk_context_length(g->context);
    g->longest = g->options.fixed_length ? g->length : GK_MAX(g->length, g->model->hparams.context);
    GK_TRY(open_aids(g));
    return gk_sampling_create(&g->options.sampling, gk_model_file(g->model), g->tokenizer,
                              gk_model_vocab_size(g->model), &g->sampler, &g->err);
}

void gk_generator_close(gk_generator *g) {
    gk_sampler_free(g->sampler);
    gk_drafter_free(g->drafter);
    gk_context_free(g->context);
    gk_buf_free(&g->options.sampling.biases);
    gk_buf_free(&g->options.sampling.unknown_keys);
    gk_buf_free(&g->options.stops);
    gk_buf_free(&g->queue);
    gk_buf_free(&g->reply);
    gk_buf_free(&g->reply_tokens);
    gk_reply_free(&g->lead_in);
    gk_arena_free(&g->arena);
}

bool gk_generator_ok(gk_generator *g) {
    if (g->arena.failed || g->options.stops.failed || g->queue.failed || g->reply.failed || g->reply_tokens.failed ||
        g->lead_in.content.failed)
        (void)gk_fail_memory(&g->err);
    return g->err.status == GK_OK;
}

/* ---- Room in the context */

static size_t cached(const gk_generator *g) {
    size_t count;
    gk_context_tokens(g->context, &count);
    return count - g->ahead;
}

static void drop_guesses(gk_generator *g) {
    if (g->ahead)
        gk_context_truncate(g->context, cached(g));
    g->ahead = 0;
}

static size_t queued(const gk_generator *g) {
    return g->queue.len / sizeof(gk_token);
}

/* Takes the first length that memory allows. The old context goes first, since a GPU may have no room for both. */
static void replace_context(gk_generator *g, const size_t *lengths, size_t count) {
    gk_context_options options = g->options.context;
    gk_context_free(g->context);
    g->context = NULL;
    for (size_t i = 0; i < count && !g->context; i++) {
        options.length = (int)GK_MIN(lengths[i], g->longest);
        if (gk_context_create(g->model, &options, &g->context, i + 1 < count ? NULL : &g->err) != GK_OK)
            g->longest = GK_MIN(g->longest, lengths[GK_MIN(i + 1, count - 1)]);
    }
    g->length = (size_t)options.length;
}

/* Makes the context long enough for `count` tokens and a reply, as far as `longest` allows. Lack of memory lowers that.
 * The cache is evaluated again. */
static void grow(gk_generator *g, size_t count) {
    size_t roomy = count + count / (GK_FREE_SHARE - 1), doubled = g->length, held;
    if (!gk_generator_ok(g) || roomy <= g->length || g->length == g->longest)
        return;
    while (doubled < roomy)
        doubled *= 2;
    const gk_token *tokens = gk_context_tokens(g->context, &held);
    gk_token *copy = gk_arena_copy(&g->arena, tokens, held * sizeof *tokens);
    const size_t lengths[] = {doubled, roomy, GK_MAX(count, g->length), g->length};
    if (gk_generator_ok(g))
        replace_context(g, lengths, GK_COUNT(lengths));
    if (gk_generator_ok(g))
        gk_context_eval(g->context, copy, held, NULL, &g->err);
}

bool gk_generator_check_fit(gk_generator *g, const char *what, size_t count) {
    bool fixed = g->options.fixed_length;
    bool all = g->longest == (fixed ? gk_model_positions(g->model) : g->model->hparams.context);
    const char *bound = all ? "the model was trained on" : fixed ? "there are" : "memory has room for";
    if (gk_generator_ok(g) && count > g->longest)
        gk_error_set(&g->err, GK_ERR_LIMIT, "%s needs %zu tokens of context and %s %zu; shorten it%s", what, count,
                     bound, g->longest, fixed && !all ? " or lengthen the context" : "");
    return gk_generator_ok(g);
}

static size_t kept(const gk_generator *g) {
    return GK_MIN(GK_MIN(g->keep, cached(g)), g->length - GK_MIN(g->length, (size_t)ROOM_TO_SHIFT));
}

/* Drops the older half of the tokens that are not kept, or `least` if that is more. */
static void shift(gk_generator *g, size_t least) {
    size_t keep = kept(g), half = (cached(g) - keep + 1) / 2;
    g->shifted = true;
    gk_context_shift(g->context, keep, GK_MAX(half, least), &g->err);
}

/* Whether the queue runs past the end of the context, even after that has grown. */
static bool overflows(gk_generator *g) {
    size_t count = gk_generator_ok(g) ? cached(g) + queued(g) : 0;
    if (count > g->length)
        grow(g, count);
    return count > g->length && gk_generator_ok(g);
}

/* How many more tokens fit, after growing or shifting if none did. */
static size_t make_room(gk_generator *g) {
    if (overflows(g) && cached(g) == g->length && !g->options.no_shift)
        shift(g, 0);
    return gk_generator_ok(g) ? g->length - cached(g) : 0;
}

/* ---- Queueing */

static void queue(gk_generator *g, const gk_token *tokens, size_t count) {
    for (size_t i = 0; i < count && g->options.on_prompt_token; i++)
        g->options.on_prompt_token(g->options.user, tokens[i]);
    gk_buf_append(&g->queue, tokens, count * sizeof *tokens);
    g->queue_is_reply &= count == 0;
}

size_t gk_generator_made(const gk_generator *g) {
    return g->finish == GK_REPLY_OPEN ? g->reply_tokens.len / sizeof(gk_token) : 0;
}

void gk_generator_set_tokens(gk_generator *g, const gk_token *tokens, size_t count) {
    size_t held, reused = 0;
    drop_guesses(g);
    const gk_token *cache = gk_context_tokens(g->context, &held);
    while (reused < held && reused < count - 1 && cache[reused] == tokens[reused]) /* The last must give logits. */
        reused++;
    gk_context_truncate(g->context, reused);
    grow(g, count + gk_generator_made(g));
    g->keep = count;
    g->queue.len = 0;
    queue(g, tokens + reused, count - reused);
    queue(g, (const gk_token *)g->reply_tokens.data, gk_generator_made(g));
}

size_t gk_generator_add_text(gk_generator *g, gk_str text, unsigned flags) {
    gk_token *tokens;
    size_t count;
    flags |= GK_TOKENIZE_SPECIAL | (g->has_text ? GK_TOKENIZE_CONTINUE : 0);
    if (gk_tokenize(g->tokenizer, text.ptr, text.len, flags, &tokens, &count, &g->err) != GK_OK)
        return 0;
    queue(g, tokens, count);
    g->has_text |= text.len > 0;
    free(tokens);
    return count;
}

void gk_generator_add_start_token(gk_generator *g) {
    gk_token start = g->tokenizer->vocab.bos >= 0 ? g->tokenizer->vocab.bos : g->tokenizer->vocab.eos;
    queue(g, &start, start >= 0);
    g->has_text = false;
}

bool gk_generator_add_prompt(gk_generator *g, gk_str prompt) {
    size_t count = 0;
    const gk_token *saved = g->cache && prompt.len == 0 ? gk_prompt_cache_tokens(g->cache, &count) : NULL;
    if (count > 0)
        queue(g, saved, count);
    g->has_text |= count > 0;
    count = count ? count : gk_generator_add_text(g, prompt, GK_TOKENIZE_BOS);
    size_t keep = g->options.keep < 0 ? count : (size_t)g->options.keep + (gk_tokenizer_added_bos(g->tokenizer) >= 0);
    g->keep = GK_MIN(keep, count);
    if (count <= g->longest)
        grow(g, count);
    return gk_generator_check_fit(g, "the prompt", count);
}

static bool input_fits(gk_generator *g) {
    return gk_generator_ok(g) && gk_generator_check_fit(g, "the input", kept(g) + queued(g));
}

void gk_generator_add_input(gk_generator *g, gk_str prefix, gk_str input, bool line_break, gk_str suffix) {
    gk_buf text = {0};
    gk_buf_append(&text, prefix.ptr, prefix.len);
    gk_quote(g->tokenizer, &text, input, false);
    gk_buf_append(&text, "\n", line_break);
    gk_buf_append(&text, suffix.ptr, suffix.len);
    gk_generator_add_text(g, gk_buf_str(&text), GK_TOKENIZE_QUOTED);
    g->arena.failed |= text.failed;
    gk_buf_free(&text);
    /* Room for all of it at once, so that no later shift takes its start. Growing may find that memory is short. */
    if (input_fits(g) && overflows(g) && input_fits(g) && !g->options.no_shift)
        shift(g, cached(g) + queued(g) - g->length);
}

/* ---- Stop strings */

/* How much of the reply is certain: not a stop, nor what may become one, nor trimmed white space before either. */
static size_t settled_bytes(const gk_generator *g, bool *stopped) {
    const gk_buf *stops = &g->options.stops;
    size_t settled = g->sent;
    *stopped = gk_find_stop(gk_buf_str(&g->reply), (const gk_str *)stops->data, stops->len / sizeof(gk_str), &settled);
    while (g->options.trim && settled > g->sent && isspace((uint8_t)g->reply.data[settled - 1]))
        settled--;
    return settled;
}

/* A control token has no text, so one whose name begins a stop is taken for the whole of it. */
static bool begins_stop(const gk_generator *g, gk_str name) {
    const gk_str *stops = (const gk_str *)g->options.stops.data;
    for (size_t i = 0; name.len > 0 && i < g->options.stops.len / sizeof *stops; i++)
        if (stops[i].len >= name.len && memcmp(stops[i].ptr, name.ptr, name.len) == 0)
            return true;
    return false;
}

/* ---- Grammars */

static void begin_grammar(gk_generator *g) {
    gk_token end[GK_PROMPT_END_TOKENS];
    size_t held, start = GK_COUNT(end);
    const gk_token *tokens = gk_context_tokens(g->context, &held), *waiting = (const gk_token *)g->queue.data;
    held -= g->ahead;
    for (size_t at = held + queued(g); g->options.grammar && at-- > 0 && start > 0;)
        end[--start] = at < held ? tokens[at] : waiting[at - held];
    gk_reply_free(&g->lead_in);
    g->lead_in = gk_reply_after(g->tokenizer, end + start, GK_COUNT(end) - start, GK_CALLS_NONE);
    gk_sampler_constrain(g->sampler, g->lead_in.part == GK_PART_REASONING ? NULL : g->options.grammar, &g->err);
}

static void follow_reasoning(gk_generator *g, gk_token token) {
    if (g->lead_in.part != GK_PART_REASONING)
        return;
    gk_reply_add_token(&g->lead_in, g->tokenizer, token);
    if (g->lead_in.part != GK_PART_REASONING)
        gk_sampler_constrain(g->sampler, g->options.grammar, &g->err);
}

/* ---- Replying */

static void send_text(const gk_generator *g, gk_str text) {
    if (text.len > 0 && g->options.on_text)
        g->options.on_text(g->options.user, text);
}

static void release(gk_generator *g, size_t end) {
    if (!g->options.verbatim && end > g->sent)
        send_text(g, (gk_str){g->reply.data + g->sent, end - g->sent});
    g->sent = end;
}

/* What was held back has not become a stop after all. */
static void finish(gk_generator *g, gk_finish_reason reason) {
    drop_guesses(g);
    release(g, g->options.trim ? g->start + gk_str_trim(gk_buf_str(&g->reply)).len : g->reply.len);
    g->finish = gk_generator_ok(g) ? reason : GK_REPLY_FAILED;
}

void gk_generator_begin(gk_generator *g) {
    g->reply.len = g->reply_tokens.len = g->start = g->sent = 0;
    g->finish = GK_REPLY_OPEN;
    if (queued(g) == 0 && gk_generator_ok(g)) /* With no prompt, a model needs something to follow. */
        gk_generator_add_start_token(g);
    if (queued(g) == 0 && gk_generator_ok(g))
        gk_error_set(&g->err, GK_ERR_ARGUMENT, "this model has no start token, so it needs a prompt; give it one");
    if (gk_generator_ok(g))
        begin_grammar(g);
}

static gk_timing *timing(gk_generator *g) {
    return g->queue_is_reply ? &g->reply_time : &g->prompt_time;
}

static const gk_token *queue_of(const gk_generator *g) {
    return (const gk_token *)g->queue.data;
}

static void dequeue(gk_generator *g, size_t count) {
    g->queue.len -= count * sizeof(gk_token);
    memmove(g->queue.data, queue_of(g) + count, g->queue.len);
}

static gk_status evaluate_with_drafts(gk_generator *g, size_t room) {
    if (g->ahead) { /* The token was guessed, so it has been evaluated. */
        g->ahead--;
        g->confirmed++;
        g->row++;
    } else {
        size_t wanted = g->options.max_tokens < 0 ? room : (size_t)g->options.max_tokens - gk_generator_made(g);
        GK_TRY(gk_drafter_eval(g->drafter, g->context, *queue_of(g), GK_MIN(room, wanted) - 1, &g->ahead, &g->err));
        g->drafted += g->ahead;
        g->row = 0;
    }
    return gk_context_slice_row(g->context, g->row, &g->logits, &g->err);
}

/* All but the last `left` tokens, a part at a time, so that a long prompt can be interrupted. */
static gk_finish_reason evaluate_queue(gk_generator *g, size_t left) {
    size_t part = (size_t)GK_MAX(g->options.context.batch, TOKENS_BETWEEN_CHECKS);
    while (queued(g) > left) {
        if (g->options.interrupted && g->options.interrupted(g->options.user))
            return GK_REPLY_INTERRUPTED;
        size_t room = make_room(g), count = GK_MIN(GK_MIN(queued(g) - left, part), room);
        if (count == 0)
            return GK_REPLY_FULL;
        if (g->drafter && g->queue_is_reply)
            evaluate_with_drafts(g, room);
        else
            gk_context_eval(g->context, queue_of(g), count, count == queued(g) ? &g->logits : NULL, &g->err);
        if (g->err.status != GK_OK)
            return GK_REPLY_FAILED;
        dequeue(g, count);
        timing(g)->tokens += count;
    }
    return GK_REPLY_OPEN;
}

void gk_generator_save(gk_generator *g) {
    if (g->cache && !g->options.cache_read_only && g->began && gk_generator_ok(g))
        gk_prompt_cache_save(g->cache, g->context, queue_of(g), queued(g), &g->err);
}

/* The prompt's last token is left out on both sides: it must give logits, and a recurrent state could not go back. */
static gk_finish_reason use_prompt_cache(gk_generator *g) {
    size_t count, length = queued(g);
    const gk_token *saved = gk_prompt_cache_tokens(g->cache, &count);
    bool known = count >= length && memcmp(saved, queue_of(g), g->queue.len) == 0;
    g->began = true;
    g->restored = gk_prompt_cache_restore(g->cache, g->context, queue_of(g), length - 1);
    dequeue(g, g->restored);
    gk_finish_reason reason = evaluate_queue(g, 1);
    if (reason == GK_REPLY_OPEN && !(known && g->restored == length - 1))
        gk_generator_save(g);
    return gk_generator_ok(g) ? reason : GK_REPLY_FAILED;
}

static gk_finish_reason evaluate(gk_generator *g) {
    if (queued(g) == 0 || !gk_generator_ok(g))
        return GK_REPLY_FAILED;
    gk_finish_reason reason = g->cache && !g->began ? use_prompt_cache(g) : GK_REPLY_OPEN;
    return reason == GK_REPLY_OPEN ? evaluate_queue(g, 0) : reason;
}

const float *gk_generator_evaluate(gk_generator *g) {
    const gk_generate_options *o = &g->options;
    bool wanted = o->max_tokens < 0 || gk_generator_made(g) < (size_t)o->max_tokens;
    if (wanted && g->before_shift && overflows(g) && !o->no_shift)
        wanted = g->before_shift(g->owner);
    double start = gk_seconds();
    gk_finish_reason reason = wanted ? evaluate(g) : GK_REPLY_LENGTH;
    if (!wanted && g->cache && !g->began && queued(g) > 0 && gk_generator_ok(g)) /* A run may only fill the cache. */
        use_prompt_cache(g);
    timing(g)->seconds += gk_seconds() - start;
    if (reason != GK_REPLY_OPEN)
        finish(g, reason);
    return reason == GK_REPLY_OPEN ? g->logits : NULL;
}

static void extend_reply(gk_generator *g, gk_token token) {
    const gk_generate_options *o = &g->options;
    gk_str text = gk_token_text(g->tokenizer, token), named = gk_token_text_or_name(g->tokenizer, token);
    bool end = gk_token_is_end(g->tokenizer, token), stopped = false;
    if (o->verbatim) {
        send_text(g, o->special ? named : text);
        text = named;
    } else if (end || (text.len == 0 && begins_stop(g, named))) {
        finish(g, end ? GK_REPLY_END : GK_REPLY_STOP);
        return;
    }
    gk_buf_append(&g->reply_tokens, &token, sizeof token);
    gk_buf_append(&g->reply, text.ptr, text.len);
    while (o->trim && g->start == g->sent && g->start < g->reply.len && isspace((uint8_t)g->reply.data[g->start]))
        g->sent = ++g->start;
    release(g, settled_bytes(g, &stopped));
    if (stopped || end)
        g->finish = stopped ? GK_REPLY_STOP : GK_REPLY_END;
}

void gk_generator_accept(gk_generator *g, const float *logits) {
    size_t count;
    double start = gk_seconds();
    const gk_token *history = gk_context_tokens(g->context, &count);
    gk_token token = gk_sample(g->sampler, logits, history, cached(g));
    timing(g)->seconds += gk_seconds() - start;
    if (token < 0) {
        if (gk_sampler_check(g->sampler, &g->err) == GK_OK)
            gk_error_set(&g->err, GK_ERR_FORMAT, "%s: the model gave no token a usable score; verify its weights",
                         g->tokenizer->path);
        finish(g, GK_REPLY_FAILED);
        return;
    }
    gk_buf_append(&g->queue, &token, sizeof token);
    g->queue_is_reply = g->has_text = true;
    g->generated++;
    if (g->drafter)
        gk_drafter_learn(g->drafter, token);
    follow_reasoning(g, token);
    extend_reply(g, token);
    if (g->ahead && (g->finish != GK_REPLY_OPEN || history[cached(g)] != token))
        drop_guesses(g);
}

gk_finish_reason gk_generator_reply(gk_generator *g) {
    gk_generator_begin(g);
    for (const float *logits; g->finish == GK_REPLY_OPEN && (logits = gk_generator_evaluate(g));)
        gk_generator_accept(g, logits);
    return gk_generator_ok(g) ? g->finish : GK_REPLY_FAILED;
}
