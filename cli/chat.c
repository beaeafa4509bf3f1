/* ggkit chat: a conversation through a chat template. Every turn renders the whole conversation, since a template may
 * rewrite earlier turns, and evaluates only what differs from the tokens already in the cache. */
#include <ctype.h>
#include <stdlib.h>

#include "cli/generate.h"
#include "runtime/text/template.h"

typedef struct {
    cli_generator *g;
    const char *template;
    gk_buf messages;
    size_t first_turn; /* 1 if a system message comes first. */
    gk_buf stops;      /* Of gk_str. */
    gk_buf input, reply;
} conversation;

static size_t message_count(const conversation *c) {
    return c->messages.len / sizeof(gk_message);
}

static bool failed(conversation *c) {
    if (c->messages.failed || c->stops.failed || c->reply.failed || c->g->arena.failed)
        (void)gk_fail_memory(&c->g->err);
    return c->g->err.status != GK_OK;
}

static void add_message(conversation *c, const char *role, gk_str content) {
    gk_buf_append(&c->messages, &(gk_message){role, gk_arena_str(&c->g->arena, content)}, sizeof(gk_message));
}

/* NULL on failure. */
static gk_token *tokenize(conversation *c, size_t *count) {
    gk_token *tokens = NULL;
    if (!failed(c))
        gk_chat_tokenize(c->g->tokenizer, c->template, (const gk_message *)c->messages.data, message_count(c), &tokens,
                         count, &c->g->err);
    return tokens;
}

static size_t common_start(const gk_token *a, size_t a_count, const gk_token *b, size_t b_count) {
    size_t count = 0;
    while (count < a_count && count < b_count && a[count] == b[count])
        count++;
    return count;
}

/* ---- Learning from the template */

/* What comes before the user's first word outlasts a shift of the context. This also finds a faulty template before
 * the user has typed anything. */
static void keep_preamble(conversation *c) {
    gk_token *tokens[2];
    size_t counts[2];
    for (int i = 0; i < 2; i++) {
        add_message(c, "user", gk_cstr(i ? "a" : "1"));
        tokens[i] = tokenize(c, &counts[i]);
        c->messages.len = c->first_turn * sizeof(gk_message);
    }
    if (tokens[0] && tokens[1])
        cli_generator_keep(c->g, GK_MIN(common_start(tokens[0], counts[0], tokens[1], counts[1]), c->g->length / 2),
                           -1);
    free(tokens[0]);
    free(tokens[1]);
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
    gk_template_input input = {probe, GK_COUNT(probe), gk_cstr("\n"), gk_cstr("\n")};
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

/* Leaves an eighth of the context for the reply. Forgetting costs the cache, so it frees half the context at once. */
static gk_token *tokenize_to_fit(conversation *c, size_t *count) {
    size_t length = c->g->length;
    gk_token *tokens = tokenize(c, count);
    if (!tokens || *count <= length - length / 8 || message_count(c) == c->first_turn + 1 ||
        !cli_generator_may_shift(c->g))
        return tokens;
    cli_note("the context of %zu tokens is nearly full, so the oldest turns are forgotten", length);
    while (tokens && *count > length / 2 && message_count(c) > c->first_turn + 1) {
        free(tokens);
        forget_oldest_exchange(c);
        tokens = tokenize(c, count);
    }
    return tokens;
}

static void queue_conversation(conversation *c) {
    cli_generator *g = c->g;
    size_t count, cached_count;
    gk_token *tokens = tokenize_to_fit(c, &count);
    if (!tokens)
        return;
    if (count == 0) {
        gk_error_set(&g->err, GK_ERR_FORMAT,
                     "%s: the chat template writes nothing; choose another with --chat-template", g->tokenizer->path);
    } else {
        if (count > g->length && cli_generator_may_shift(g))
            cli_note("the context holds %zu of these %zu tokens, so the start is forgotten; raise -c", g->length,
                     count);
        const gk_token *cached = gk_context_tokens(g->loaded.context, &cached_count);
        size_t reused = common_start(tokens, count - 1, cached, cached_count);
        gk_context_truncate(g->loaded.context, reused);
        g->queue.len = 0;
        cli_generator_queue(g, tokens + reused, count - reused);
    }
    free(tokens);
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

/* A control token prints as nothing, so one that begins a stop is taken for the whole of it. */
static bool begins_stop(const conversation *c, gk_token token) {
    gk_str name = gk_token_text_or_name(c->g->tokenizer, token);
    const gk_str *stops = (const gk_str *)c->stops.data;
    for (size_t i = 0; name.len > gk_token_text(c->g->tokenizer, token).len && i < c->stops.len / sizeof *stops; i++)
        if (stops[i].len >= name.len && memcmp(stops[i].ptr, name.ptr, name.len) == 0)
            return true;
    return false;
}

static void show_reply(const conversation *c, size_t *shown, size_t end) {
    if (end > *shown)
        cli_console_write((gk_str){c->reply.data + *shown, end - *shown}, CLI_STYLE_REPLY);
    *shown = end;
}

static cli_step reply(conversation *c) {
    cli_step step;
    gk_token token;
    size_t shown = 0;
    bool stopped = false;
    c->reply.len = 0;
    for (size_t made = 0; !stopped && (step = cli_generator_next(c->g, made, &token)) == CLI_STEP_TOKEN; made++) {
        gk_str piece = gk_token_text(c->g->tokenizer, token);
        for (; c->reply.len == 0 && piece.len > 0 && isspace((uint8_t)*piece.ptr); piece.len--)
            piece.ptr++;
        gk_buf_append(&c->reply, piece.ptr, piece.len);
        show_reply(c, &shown, settled_bytes(c, shown, &stopped));
        if (failed(c) || begins_stop(c, token))
            break;
    }
    if (!stopped)
        show_reply(c, &shown, gk_str_trim(gk_buf_str(&c->reply)).len);
    add_message(c, "assistant", (gk_str){gk_buf_str(&c->reply).ptr, shown});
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

static void take_turns(conversation *c, gk_str question) {
    bool once = cli_has(c->g->args, "--single-turn");
    if (cli_console_attended() && !once)
        fputs("Ctrl-C interrupts a reply and Ctrl-D exits. End a line with \\ to add another.\n", stderr);
    for (; !failed(c) && (question.len > 0 || read_question(c, &question)); question.len = 0) {
        add_message(c, "user", question);
        queue_conversation(c);
        if (reply(c) == CLI_STEP_QUIT || once)
            break;
        cli_console_forgive();
    }
}

void cli_converse(cli_generator *g, const char *template_name, gk_str system, gk_str first) {
    conversation c = {g, cli_text(g->args, "--chat-template", template_name), .first_turn = system.len > 0};
    const char *path = cli_text(g->args, "--chat-template-file", NULL);
    gk_str source;
    if (path && gk_template_read(&g->arena, path, &source, &g->err) == GK_OK)
        c.template = source.ptr;
    if (system.len > 0)
        add_message(&c, "system", system);
    keep_preamble(&c);
    find_stops(&c);
    if (!failed(&c))
        take_turns(&c, first);
    failed(&c);
    gk_buf_free(&c.messages);
    gk_buf_free(&c.stops);
    gk_buf_free(&c.input);
    gk_buf_free(&c.reply);
}

static int run(const cli_args *args) {
    if (cli_has(args, "--list-devices"))
        return cli_list_devices();
    cli_generator g;
    int status = cli_generator_open(&g, args);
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
               "\n"
               "  ggkit chat model.gguf --system 'Answer in one sentence.'\n"
               "  ggkit chat vicuna-7b.gguf --chat-template vicuna\n"
               "  ggkit chat model.gguf -f question.txt --single-turn > answer.txt",
    .options = {cli_model_table, cli_generate_table, cli_sampling_table, cli_load_table},
    .max_operands = 2,
    .run = run,
};
