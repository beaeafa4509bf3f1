/* Every turn renders the whole conversation, since a template may rewrite earlier turns. */
#include "runtime/conversation.h"

#include <stdlib.h>

#include "text/jinja.h"
#include "text/template.h"

static size_t message_count(const gk_conversation *c) {
    return c->messages.len / sizeof(gk_message);
}

/* Takes the content from c->quoted. */
static void add_quoted(gk_conversation *c, const char *role) {
    gk_message message = {role, gk_arena_str(&c->g->arena, gk_chat_answer(c->g->tokenizer, gk_buf_str(&c->quoted)))};
    gk_buf_append(&c->messages, &message, sizeof message);
    c->g->arena.failed |= c->messages.failed || c->quoted.failed;
    c->quoted.len = 0;
}

static void add_message(gk_conversation *c, const char *role, gk_str content) {
    if (content.len > JINJA_MAX_OUTPUT)
        gk_error_set(&c->g->err, GK_ERR_LIMIT, "the message has %s and the limit is %s; shorten it",
                     gk_format_bytes(content.len).text, gk_format_bytes(JINJA_MAX_OUTPUT).text);
    else
        gk_quote(c->g->tokenizer, &c->quoted, content, false);
    add_quoted(c, role);
}

/* NULL on failure. */
static gk_token *tokenize(gk_conversation *c, const void *messages, size_t length, size_t *count) {
    gk_token *tokens = NULL;
    if (gk_generator_ok(c->g))
        gk_chat_tokenize_quoted(c->g->tokenizer, c->template, c->variables, messages, length, &tokens, count,
                                &c->g->err);
    if (tokens && c->skip_reasoning)
        gk_chat_close_reasoning(c->g->tokenizer, &tokens, count, &c->g->err);
    return tokens;
}

/* Whether the context can hold the latest message, with the system message but no earlier turn. */
static bool fits_alone(gk_conversation *c, const char *what) {
    if (!gk_generator_ok(c->g))
        return false;
    const gk_message *all = (const gk_message *)c->messages.data;
    gk_message alone[2] = {all[0]};
    alone[c->first_turn] = all[message_count(c) - 1];
    size_t count = 0;
    free(tokenize(c, alone, c->first_turn + 1, &count));
    return gk_generator_check_fit(c->g, what, count);
}

/* ---- A turn */

static void forget_oldest_exchange(gk_conversation *c) {
    gk_message *oldest = (gk_message *)c->messages.data + c->first_turn;
    gk_buf_append(&c->forgotten, oldest, 2 * sizeof *oldest);
    c->g->arena.failed |= c->forgotten.failed;
    c->messages.len -= 2 * sizeof *oldest;
    memmove(oldest, oldest + 2, (message_count(c) - c->first_turn) * sizeof *oldest);
}

static bool has_earlier_turns(const gk_conversation *c) {
    return message_count(c) > c->first_turn + 1;
}

static bool leaves_room(size_t count, size_t length) {
    return count <= length - length / GK_FREE_SHARE;
}

/* Forgetting costs the cache, so it frees half the context at once. */
static gk_token *tokenize_to_fit(gk_conversation *c, size_t *count) {
    size_t length = c->g->longest, made = gk_generator_made(c->g);
    gk_token *tokens = tokenize(c, c->messages.data, message_count(c), count);
    if (!tokens || leaves_room(*count + made, length))
        return tokens;
    if (!fits_alone(c, "the message")) {
        free(tokens);
        return NULL;
    }
    if (!has_earlier_turns(c) || c->g->options.no_shift)
        return tokens;
    if (c->g->options.note)
        c->g->options.note("the context of %zu tokens is nearly full, so the oldest turns are forgotten", length);
    while (tokens && *count + made > length / 2 && has_earlier_turns(c)) {
        free(tokens);
        forget_oldest_exchange(c);
        tokens = tokenize(c, c->messages.data, message_count(c), count);
    }
    return tokens;
}

static void queue_conversation(gk_conversation *c) {
    gk_generator *g = c->g;
    size_t count, longest = g->longest;
    gk_token *tokens = tokenize_to_fit(c, &count);
    if (tokens && count == 0)
        gk_error_set(&g->err, GK_ERR_FORMAT, "%s: the chat template writes nothing; choose another template",
                     g->tokenizer->path);
    else if (tokens)
        gk_generator_set_tokens(g, tokens, count);
    if (tokens)
        c->opening = gk_reply_after(g->tokenizer, tokens, count, GK_CALLS_NONE);
    free(tokens);
    if (g->longest < longest) /* Memory has allowed less than was planned for. */
        queue_conversation(c);
}

/* A reply that outgrows the context costs the earlier turns, and then its own start. False if so little of it would
 * stay that it had better end. */
static bool make_room_for_reply(void *owner) {
    gk_conversation *c = owner;
    const gk_generator *g = c->g;
    bool ends = !has_earlier_turns(c) && !leaves_room(g->keep, g->length);
    if (has_earlier_turns(c))
        queue_conversation(c);
    if (ends && g->options.note)
        g->options.note("stopped: the context of %zu tokens is full", g->length);
    return !ends;
}

static gk_str reply_part(const gk_generator *g, size_t start, size_t end) {
    return start < end ? (gk_str){g->reply.data + start, end - start} : gk_cstr("");
}

/* Keeps what was sent, and the control tokens in and around it: one may mark the end of the model's reasoning. */
static void remember_reply(gk_conversation *c) {
    const gk_generator *g = c->g;
    const gk_token *tokens = (const gk_token *)g->reply_tokens.data;
    size_t start = g->start;
    for (size_t i = 0, at = 0; i < g->reply_tokens.len / sizeof *tokens; i++) {
        gk_str text = gk_token_text(g->tokenizer, tokens[i]), name = gk_token_text_or_name(g->tokenizer, tokens[i]);
        at += text.len;
        if (text.len > 0 || name.len == 0)
            continue;
        if (gk_str_trim(reply_part(g, g->sent, at)).len > 0)
            break;
        gk_quote(g->tokenizer, &c->quoted, reply_part(g, start, at), true);
        gk_buf_append(&c->quoted, name.ptr, name.len);
        start = at;
    }
    gk_quote(g->tokenizer, &c->quoted, reply_part(g, start, g->sent), true);
    add_quoted(c, "assistant");
}

bool gk_conversation_open(gk_conversation *c, gk_generator *g, const char *template, const char *variables,
                          gk_str system) {
    *c = (gk_conversation){.g = g, .template = template, .variables = variables, .first_turn = system.len > 0};
    g->options.verbatim = false;
    g->options.trim = true;
    g->before_shift = make_room_for_reply;
    g->owner = c;
    if (system.len > 0)
        add_message(c, "system", system);
    /* A trial finds a faulty template or too long a system message before the user has typed anything. */
    add_message(c, "user", gk_cstr("a"));
    if (!fits_alone(c, c->first_turn ? "the system message" : "the chat template"))
        return false;
    c->messages.len -= sizeof(gk_message);
    gk_chat_find_stops(g->tokenizer, template, variables, &g->arena, &g->options.stops);
    return gk_generator_ok(g);
}

void gk_conversation_close(gk_conversation *c) {
    c->g->before_shift = NULL;
    gk_buf_free(&c->messages);
    gk_buf_free(&c->quoted);
    gk_buf_free(&c->forgotten);
}

void gk_conversation_ask(gk_conversation *c, gk_str question) {
    add_message(c, "user", question);
    queue_conversation(c);
}

/* If no turn is left, the latest forgotten one comes back. */
static void drop_messages(gk_conversation *c, size_t count) {
    const size_t exchange = 2 * sizeof(gk_message);
    c->messages.len -= count * sizeof(gk_message);
    if (message_count(c) == c->first_turn && c->forgotten.len > 0) {
        c->forgotten.len -= exchange;
        gk_buf_append(&c->messages, c->forgotten.data + c->forgotten.len, exchange);
    }
}

void gk_conversation_withdraw(gk_conversation *c) {
    c->g->err.status = GK_OK;
    drop_messages(c, 1);
}

gk_finish_reason gk_conversation_reply(gk_conversation *c, void (*on_token)(void *user), void *user) {
    gk_generator *g = c->g;
    gk_generator_begin(g);
    while (g->finish == GK_REPLY_OPEN) {
        const float *logits = gk_generator_evaluate(g);
        if (logits)
            gk_generator_accept(g, logits);
        if (on_token && gk_generator_ok(g))
            on_token(user);
    }
    if (gk_generator_ok(g) && g->finish != GK_REPLY_FAILED)
        remember_reply(c);
    return gk_generator_ok(g) ? g->finish : GK_REPLY_FAILED;
}

/* ---- Going back */

bool gk_conversation_ask_again(gk_conversation *c) {
    if (message_count(c) == c->first_turn)
        return false;
    c->messages.len -= sizeof(gk_message);
    queue_conversation(c);
    return true;
}

bool gk_conversation_undo(gk_conversation *c) {
    if (message_count(c) == c->first_turn)
        return false;
    drop_messages(c, 2);
    return true;
}

const gk_message *gk_conversation_transcript(const gk_conversation *c, gk_arena *arena, size_t *count) {
    const gk_message *kept = (const gk_message *)c->messages.data, *old = (const gk_message *)c->forgotten.data;
    size_t old_count = c->forgotten.len / sizeof *old;
    *count = message_count(c) + old_count;
    gk_message *all = GK_NEW(arena, gk_message, *count);
    for (size_t i = 0; all && i < *count; i++) {
        gk_message quoted = i < c->first_turn               ? kept[i]
                            : i < c->first_turn + old_count ? old[i - c->first_turn]
                                                            : kept[i - old_count];
        char *text = GK_NEW(arena, char, quoted.content.len);
        all[i] = (gk_message){quoted.role, {text, 0}};
        for (size_t at = 0; text && at < quoted.content.len; at++)
            if (quoted.content.ptr[at] != GK_QUOTE)
                text[all[i].content.len++] = quoted.content.ptr[at];
    }
    return all;
}
