/* ggkit chat: a conversation through a chat template. Every turn renders the whole conversation, since a template may
 * rewrite earlier turns, and evaluates only what differs from the tokens already in the cache. */
#include <ctype.h>
#include <stdlib.h>

#include "cli/generate.h"
#include "text/jinja.h"
#include "text/template.h"

typedef struct {
    cli_generator *g;
    const char *template;
    gk_buf messages;   /* With their contents quoted. */
    size_t first_turn; /* 1 if a system message comes first. */
    gk_buf stops;      /* Of gk_str. */
    gk_buf input, quoted;
    gk_buf reply, made; /* The reply so far, as text and as tokens. */
} conversation;

static size_t message_count(const conversation *c) {
    return c->messages.len / sizeof(gk_message);
}

static size_t made_count(const conversation *c) {
    return c->made.len / sizeof(gk_token);
}

static bool failed(conversation *c) {
    if (c->messages.failed || c->stops.failed || c->input.failed || c->quoted.failed || c->reply.failed ||
        c->made.failed || c->g->arena.failed)
        (void)gk_fail_memory(&c->g->err);
    return c->g->err.status != GK_OK;
}

/* Takes the content from c->quoted. */
static void add_quoted(conversation *c, const char *role) {
    gk_message message = {role, gk_arena_str(&c->g->arena, gk_buf_str(&c->quoted))};
    gk_buf_append(&c->messages, &message, sizeof message);
    c->quoted.len = 0;
}

static void add_message(conversation *c, const char *role, gk_str content) {
    if (content.len > JINJA_MAX_OUTPUT)
        gk_error_set(&c->g->err, GK_ERR_LIMIT, "the message has %s and the limit is %s; shorten it",
                     gk_format_bytes(content.len).text, gk_format_bytes(JINJA_MAX_OUTPUT).text);
    else
        gk_quote(c->g->tokenizer, &c->quoted, content, false);
    add_quoted(c, role);
}

/* NULL on failure. */
static gk_token *tokenize(conversation *c, const void *messages, size_t length, size_t *count) {
    gk_token *tokens = NULL;
    if (!failed(c))
        gk_chat_tokenize_quoted(c->g->tokenizer, c->template, messages, length, &tokens, count, &c->g->err);
    return tokens;
}

/* Whether the context can hold the latest message, with the system message but no earlier turn. */
static bool fits_alone(conversation *c, const char *what) {
    if (failed(c))
        return false;
    const gk_message *all = (const gk_message *)c->messages.data;
    gk_message alone[2] = {all[0]};
    alone[c->first_turn] = all[message_count(c) - 1];
    size_t count = 0;
    free(tokenize(c, alone, c->first_turn + 1, &count));
    return cli_generator_check_fit(c->g, what, count);
}

static size_t common_start(const gk_token *a, size_t a_count, const gk_token *b, size_t b_count) {
    size_t count = 0;
    while (count < a_count && count < b_count && a[count] == b[count])
        count++;
    return count;
}

/* ---- Learning from the template */

/* Finds a faulty template or too long a system message before the user has typed anything. */
static void try_template(conversation *c) {
    add_message(c, "user", gk_cstr("a"));
    if (fits_alone(c, c->first_turn ? "the system message" : "the chat template"))
        c->messages.len -= sizeof(gk_message);
}

static bool has_sign(gk_str text) {
    for (size_t i = 0; i < text.len; i++)
        if (ispunct((uint8_t)text.ptr[i]))
            return true;
    return false;
}

/* An older model may not end its reply but go on to write the user's part. Whatever lines the template puts between a
 * reply and the next question, such as "### Instruction:", therefore stop it too. */
static void find_stops(conversation *c) {
    cli_generator *g = c->g;
    const gk_message probe[] = {{"user", gk_cstr("?")}, {"assistant", gk_cstr("\1")}, {"user", gk_cstr("\2")}};
    gk_template_input input = gk_template_input_for(g->tokenizer, probe, GK_COUNT(probe));
    input.bos_token = input.eos_token = gk_cstr("\n");
    input.add_generation_prompt = false;
    gk_str source, line;
    gk_buf text = {0};
    gk_buf_append(&c->stops, g->stops, g->stop_count * sizeof(gk_str));
    if (!failed(c) && gk_template_choose(g->tokenizer, c->template, &source, NULL) == GK_OK) {
        gk_status status = gk_template_render(source, &input, &text, NULL);
        const char *start = status == GK_OK && text.len ? memchr(text.data, '\1', text.len) : NULL;
        const char *end = start ? memchr(start, '\2', text.len - (size_t)(start - text.data)) : NULL;
        for (gk_str rest = {end ? start + 1 : "", end ? (size_t)(end - start - 1) : 0}; gk_str_next_line(&rest, &line);)
            if (has_sign(line))
                gk_buf_append(&c->stops, (gk_str[]){gk_arena_str(&g->arena, gk_str_trim(line))}, sizeof(gk_str));
        c->stops.failed |= status == GK_ERR_MEMORY;
    }
    gk_buf_free(&text);
}

/* ---- A turn */

static void forget_oldest_exchange(conversation *c) {
    gk_message *oldest = (gk_message *)c->messages.data + c->first_turn;
    c->messages.len -= 2 * sizeof *oldest;
    memmove(oldest, oldest + 2, (message_count(c) - c->first_turn) * sizeof *oldest);
}

static bool has_earlier_turns(const conversation *c) {
    return message_count(c) > c->first_turn + 1;
}

static bool leaves_room(size_t count, size_t length) {
    return count <= length - length / CLI_REPLY_SHARE;
}

/* Forgetting costs the cache, so it frees half the context at once. */
static gk_token *tokenize_to_fit(conversation *c, size_t *count) {
    size_t length = c->g->longest;
    gk_token *tokens = tokenize(c, c->messages.data, message_count(c), count);
    if (!tokens || leaves_room(*count + made_count(c), length))
        return tokens;
    if (!fits_alone(c, "the message")) {
        free(tokens);
        return NULL;
    }
    if (!has_earlier_turns(c) || !cli_generator_may_shift(c->g))
        return tokens;
    cli_note("the context of %zu tokens is nearly full, so the oldest turns are forgotten", length);
    while (tokens && *count + made_count(c) > length / 2 && has_earlier_turns(c)) {
        free(tokens);
        forget_oldest_exchange(c);
        tokens = tokenize(c, c->messages.data, message_count(c), count);
    }
    return tokens;
}

/* Queues what the cache lacks of the conversation and of the reply so far. A shift may take only from the reply. */
static void queue_conversation(conversation *c) {
    cli_generator *g = c->g;
    size_t count, cached_count, longest = g->longest;
    gk_token *tokens = tokenize_to_fit(c, &count);
    if (!tokens)
        return;
    if (count == 0) {
        gk_error_set(&g->err, GK_ERR_FORMAT,
                     "%s: the chat template writes nothing; choose another with --chat-template", g->tokenizer->path);
    } else {
        const gk_token *cached = gk_context_tokens(g->loaded.context, &cached_count);
        size_t reused = common_start(tokens, count - 1, cached, cached_count);
        gk_context_truncate(g->loaded.context, reused);
        cli_generator_grow(g, count + made_count(c));
        g->keep = count;
        g->queue.len = 0;
        cli_generator_queue(g, tokens + reused, count - reused);
        cli_generator_queue(g, (const gk_token *)c->made.data, made_count(c));
    }
    free(tokens);
    if (g->longest < longest) /* Memory has allowed less than was planned for. */
        queue_conversation(c);
}

/* A reply that outgrows the context costs the earlier turns, and then its own start. False if so little of it would
 * stay that it had better end. */
static bool make_room_for_reply(conversation *c) {
    cli_generator *g = c->g;
    if (!cli_generator_would_shift(g, made_count(c)))
        return true;
    if (has_earlier_turns(c)) {
        queue_conversation(c);
    } else if (!leaves_room(g->keep, g->length)) {
        cli_note("stopped: the context of %zu tokens is full", g->length);
        return false;
    }
    return true;
}

/* How much of the reply is certain: not a stop, nor what may become one, nor the white space before either. */
static size_t settled_bytes(const conversation *c, size_t from, bool *stopped) {
    const gk_str *stops = (const gk_str *)c->stops.data;
    size_t settled = c->reply.len, stop_at = SIZE_MAX;
    for (size_t at = c->reply.len; at-- > from;) {
        for (size_t i = 0; i < c->stops.len / sizeof *stops; i++) {
            size_t len = GK_MIN(stops[i].len, c->reply.len - at);
            if (memcmp(c->reply.data + at, stops[i].ptr, len) != 0)
                continue;
            settled = at;
            stop_at = len == stops[i].len ? at : stop_at;
        }
    }
    *stopped = stop_at != SIZE_MAX;
    settled = *stopped ? stop_at : settled;
    while (settled > from && isspace((uint8_t)c->reply.data[settled - 1]))
        settled--;
    return settled;
}

/* Empty unless it is a control token, which prints as nothing. */
static gk_str control_name(const conversation *c, gk_token token) {
    return gk_token_text(c->g->tokenizer, token).len ? gk_cstr("") : gk_token_text_or_name(c->g->tokenizer, token);
}

/* A control token that begins a stop is taken for the whole of it. */
static bool begins_stop(const conversation *c, gk_token token) {
    gk_str name = control_name(c, token);
    const gk_str *stops = (const gk_str *)c->stops.data;
    for (size_t i = 0; name.len > 0 && i < c->stops.len / sizeof *stops; i++)
        if (stops[i].len >= name.len && memcmp(stops[i].ptr, name.ptr, name.len) == 0)
            return true;
    return false;
}

static gk_str reply_part(const conversation *c, size_t start, size_t end) {
    return start < end ? (gk_str){c->reply.data + start, end - start} : gk_cstr("");
}

static void show_reply(const conversation *c, size_t *shown, size_t end) {
    cli_console_write(reply_part(c, *shown, end), CLI_STYLE_REPLY);
    *shown = end;
}

/* Keeps what was shown, and the control tokens in and around it: one may mark the end of the model's reasoning. */
static void remember_reply(conversation *c, size_t start, size_t end) {
    const gk_token *tokens = (const gk_token *)c->made.data;
    for (size_t i = 0, at = 0; i < made_count(c) && !c->reply.failed; i++) {
        gk_str name = control_name(c, tokens[i]);
        at += gk_token_text(c->g->tokenizer, tokens[i]).len;
        if (name.len == 0)
            continue;
        if (gk_str_trim(reply_part(c, end, at)).len > 0)
            break;
        gk_quote(c->g->tokenizer, &c->quoted, reply_part(c, start, at), true);
        gk_buf_append(&c->quoted, name.ptr, name.len);
        start = at;
    }
    gk_quote(c->g->tokenizer, &c->quoted, reply_part(c, start, end), true);
    add_quoted(c, "assistant");
    c->reply.len = c->made.len = 0;
}

static cli_step reply(conversation *c) {
    cli_step step = CLI_STEP_PAUSE;
    gk_token token;
    size_t start = 0, shown = 0; /* White space before `start` is not shown. */
    bool stopped = false;
    while (!stopped && make_room_for_reply(c) &&
           (step = cli_generator_next(c->g, made_count(c), &token)) == CLI_STEP_TOKEN && !begins_stop(c, token)) {
        gk_str piece = gk_token_text(c->g->tokenizer, token);
        gk_buf_append(&c->made, &token, sizeof token);
        gk_buf_append(&c->reply, piece.ptr, piece.len);
        if (failed(c))
            break;
        while (start == shown && start < c->reply.len && isspace((uint8_t)c->reply.data[start]))
            shown = ++start;
        show_reply(c, &shown, settled_bytes(c, shown, &stopped));
    }
    if (!stopped)
        show_reply(c, &shown, start + gk_str_trim(gk_buf_str(&c->reply)).len);
    remember_reply(c, start, shown);
    if (!failed(c))
        cli_console_write(gk_cstr("\n"), CLI_STYLE_REPLY);
    return step;
}

static bool read_question(conversation *c, gk_str *question) {
    if (cli_console_attended())
        fputc('\n', stderr);
    while (cli_console_read("> ", &c->input, &c->g->err))
        if (gk_str_trim(*question = gk_buf_str(&c->input)).len > 0)
            return true;
    return false;
}

/* Someone at a terminal keeps the conversation, and may try a shorter message. */
static bool withdraw_if_too_long(conversation *c) {
    if (c->g->err.status != GK_ERR_LIMIT || !cli_console_attended())
        return false;
    cli_note("%s", c->g->err.message);
    c->g->err.status = GK_OK;
    c->messages.len -= sizeof(gk_message);
    return true;
}

static void take_turns(conversation *c, gk_str question) {
    bool once = cli_has(c->g->args, "--single-turn");
    if (cli_console_attended() && !once)
        fputs("Ctrl-C interrupts a reply and Ctrl-D exits. End a line with \\ to add another.\n", stderr);
    for (; !failed(c) && (question.len > 0 || read_question(c, &question)); question.len = 0) {
        add_message(c, "user", question);
        queue_conversation(c);
        if (!once && withdraw_if_too_long(c))
            continue;
        if (reply(c) == CLI_STEP_QUIT || once)
            break;
        cli_console_forgive();
    }
}

/* The instruction, a blank line, and the text that it is about. */
static gk_str with_piped(conversation *c, gk_str first) {
    gk_str piped = c->g->piped;
    if (gk_str_trim(piped).len == 0)
        return first;
    if (first.len == 0)
        return piped;
    gk_buf_append(&c->input, first.ptr, first.len);
    gk_buf_append(&c->input, "\n\n", 2);
    gk_buf_append(&c->input, piped.ptr, piped.len);
    return gk_buf_str(&c->input);
}

cli_input cli_chat_input(const cli_args *args) {
    return cli_has(args, "--single-turn") ? CLI_INPUT_WHOLE : CLI_INPUT_LINES;
}

void cli_converse(cli_generator *g, const char *template_name, gk_str system, gk_str first) {
    conversation c = {g, cli_text(g->args, "--chat-template", template_name), .first_turn = system.len > 0};
    const char *path = cli_text(g->args, "--chat-template-file", NULL);
    gk_str source;
    if (path && gk_template_read(&g->arena, path, &source, &g->err) == GK_OK)
        c.template = source.ptr;
    if (system.len > 0)
        add_message(&c, "system", system);
    try_template(&c);
    find_stops(&c);
    if (!failed(&c))
        take_turns(&c, with_piped(&c, first));
    failed(&c);
    gk_buf_free(&c.messages);
    gk_buf_free(&c.stops);
    gk_buf_free(&c.input);
    gk_buf_free(&c.quoted);
    gk_buf_free(&c.reply);
    gk_buf_free(&c.made);
}

static int run(const cli_args *args) {
    if (cli_has(args, "--list-devices"))
        return cli_list_devices();
    cli_generator g;
    int status = cli_generator_open(&g, args, cli_chat_input(args));
    if (status == CLI_OK)
        cli_converse(&g, NULL, g.system, g.prompt);
    return cli_generator_close(&g, status);
}

const cli_command cli_chat = {
    .name = "chat",
    .operands = "[MODEL] [MESSAGE]",
    .summary = "hold a conversation with a model",
    .details = "It uses the model's own chat template. For a model that has none, name the one it was trained on.\n"
               "A prompt is the first message. Piped, each line is a message, and only the replies are printed.\n"
               "With --single-turn, the prompt and all that is piped in make one message.\n"
               "\n"
               "  ggkit chat model.gguf --system 'Answer in one sentence.'\n"
               "  ggkit chat vicuna-7b.gguf --chat-template vicuna\n"
               "  ggkit chat model.gguf 'Summarize this:' --single-turn < report.txt > summary.txt",
    .options = {cli_model_table, cli_generate_table, cli_sampling_table, cli_load_table},
    .max_operands = 2,
    .run = run,
};
