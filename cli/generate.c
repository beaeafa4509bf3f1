/* The options, set-up and token loop behind run and chat. */
#include "cli/generate.h"

#include <ctype.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/source.h"
#include "base/system.h"
#include "model/chat_templates.h"
#include "runtime/context.h"

enum { UNTIL_FULL = -2, ROOM_TO_SHIFT = 4, TOKENS_BETWEEN_CHECKS = 512, PATIENCE_MS = 2000, EXIT_INTERRUPTED = 130 };

const cli_option cli_generate_table[] = {
    {"-p --prompt", CLI_TEXT, "TEXT", "text to start with"},
    {"-f --file", CLI_PATH, "FILE", "read the prompt from a file (- for standard input)"},
    {"-n --n-predict --predict", CLI_INT, "N",
     "tokens per reply; -1 (default): no limit, -2: until the context is full", UNTIL_FULL, INT32_MAX},
    {"-r --reverse-prompt", CLI_TEXT, "TEXT", "end a reply at this text; may be repeated"},
    {"-e --escape", CLI_FLAG, NULL, "expand \\n, \\r, \\t, \\', \\\", \\\\ and \\xNN in options"},
    {"--no-escape", CLI_FLAG, NULL, "leave them as they are (the default)"},
    {"--keep", CLI_INT, "N", "tokens of the prompt to keep when the context shifts; -1: all", -1, INT32_MAX},
    {"--no-context-shift", CLI_FLAG, NULL, "stop when the context is full"},
    {"-sys --system --system-prompt", CLI_TEXT, "TEXT", "system message of a conversation"},
    {"-sysf --system-prompt-file", CLI_PATH, "FILE", "read the system message from a file"},
    {"--chat-template", CLI_TEXT, "NAME", "one that the model names, or " GK_CHAT_TEMPLATE_NAMES},
    {"--chat-template-file", CLI_PATH, "FILE", "use the Jinja template in a file"},
    {"-st --single-turn", CLI_FLAG, NULL, "reply once, to the prompt and all that is piped in"},
    {"-co --color", CLI_FLAG, NULL, "tell prompt, input and reply apart by color; on, off or auto may follow"},
    {"--verbose-prompt", CLI_FLAG, NULL, "list the tokens of the prompt and of each input"},
    {0},
};

/* ---- Text options */

static gk_str unescape(gk_arena *arena, gk_str text) {
    static const char names[] = "nrt'\"\\", values[] = "\n\r\t'\"\\";
    char *start = GK_NEW(arena, char, text.len + 1), *out = start;
    if (!start)
        return gk_cstr("");
    for (const char *at = text.ptr, *end = at + text.len; at < end; at++) {
        const char *name = *at == '\\' && end - at > 1 ? memchr(names, at[1], sizeof names - 1) : NULL;
        if (name) {
            *out++ = values[name - names];
            at++;
        } else if (*at == '\\' && end - at > 3 && at[1] == 'x' && isxdigit((uint8_t)at[2]) &&
                   isxdigit((uint8_t)at[3])) {
            *out++ = (char)strtol((char[]){at[2], at[3], 0}, NULL, 16);
            at += 3;
        } else {
            *out++ = *at;
        }
    }
    return (gk_str){start, (size_t)(out - start)};
}

static gk_str expand(cli_generator *g, const char *text) {
    if (cli_has(g->args, "-e"))
        return unescape(&g->arena, gk_cstr(text));
    if (strstr(text, "\\n") && !cli_has(g->args, "--no-escape"))
        cli_note("\\n is taken as two characters; add -e to make it a line break");
    return gk_cstr(text);
}

gk_str cli_generator_text(cli_generator *g, const char *option) {
    return expand(g, cli_text(g->args, option, ""));
}

/* With LF line ends, and without the last: editors add that one unasked. */
static gk_status read_prompt_file(cli_generator *g, const char *path, bool escapes, gk_str *out) {
    gk_str rest, line;
    GK_TRY(gk_read_text(&g->arena, path, GK_MAX_TEXT_BYTES, &rest, &g->err));
    if (memchr(rest.ptr, '\0', rest.len))
        return gk_fail(&g->err, GK_ERR_FORMAT, "%s: it holds NUL bytes, so it is no prompt; give UTF-8 text",
                       strcmp(path, "-") ? path : "standard input");
    char *text = GK_NEW(&g->arena, char, rest.len + 1);
    size_t len = 0;
    while (text && gk_str_next_line(&rest, &line)) {
        memcpy(text + len, line.ptr, line.len);
        len += line.len;
        text[len++] = '\n';
    }
    if (len > 0)
        *out = escapes ? unescape(&g->arena, (gk_str){text, len - 1}) : (gk_str){text, len - 1};
    return GK_OK;
}

static gk_status read_texts(cli_generator *g, const char *prompt_operand) {
    g->prompt = expand(g, cli_text(g->args, "-p", prompt_operand ? prompt_operand : ""));
    if (cli_has(g->args, "-f"))
        GK_TRY(read_prompt_file(g, cli_text(g->args, "-f", NULL), cli_has(g->args, "-e"), &g->prompt));
    g->system = cli_generator_text(g, "--system");
    if (cli_has(g->args, "-sysf"))
        GK_TRY(read_prompt_file(g, cli_text(g->args, "-sysf", NULL), cli_has(g->args, "-e"), &g->system));
    int count = 0;
    while (cli_nth(g->args, "-r", count))
        count++;
    g->stops = GK_NEW(&g->arena, gk_str, (size_t)count);
    for (int i = 0; g->stops && i < count; i++)
        if (*cli_nth(g->args, "-r", i))
            g->stops[g->stop_count++] = expand(g, cli_nth(g->args, "-r", i));
    return gk_arena_check(&g->arena, &g->err);
}

/* Whether standard input is a file or a pipe, and not one that an option names. */
static bool is_piped(const cli_args *args) {
    struct stat input, named;
    if (fstat(STDIN_FILENO, &input) != 0 || S_ISCHR(input.st_mode))
        return false;
    static const char *const options[] = {"-f", "-sysf", "--chat-template-file"};
    for (size_t i = 0; i < GK_COUNT(options); i++) {
        const char *path = cli_text(args, options[i], "");
        if (strcmp(path, "-") == 0 ||
            (stat(path, &named) == 0 && named.st_dev == input.st_dev && named.st_ino == input.st_ino))
            return false;
    }
    return true;
}

/* A pipe that was only inherited may never end, and cannot be told from a slow one. */
static gk_status read_piped(cli_generator *g) {
    if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, PATIENCE_MS) == 0)
        cli_note("waiting for standard input to end; if nothing is to come from there, add </dev/null");
    return read_prompt_file(g, "-", false, &g->piped);
}

/* ---- Opening and closing */

int cli_generator_open(cli_generator *g, const cli_args *args, cli_input input) {
    *g = (cli_generator){args};
    int operand = 0;
    const char *path = cli_has(args, "-m") ? cli_text(args, "-m", NULL) : cli_operand(args, operand++);
    int prompts = cli_operand_count(args) - operand + cli_has(args, "-p") + cli_has(args, "-f");
    if (prompts > 1)
        return cli_usage(args, "give the prompt once, and in quotes if it has spaces");

    bool piped = path && input != CLI_INPUT_LINES && is_piped(args), wanted = input == CLI_INPUT_WHOLE || prompts == 0;
    gk_buf biases = {0};
    int status = CLI_FAILED, unread = 0;
    if (cli_parse_biases(args, &biases, &g->err) == GK_OK && read_texts(g, cli_operand(args, operand)) == GK_OK &&
        (!piped || !wanted || read_piped(g) == GK_OK))
        status = cli_model_open(args, path, 0, &g->loaded);
    if (status == CLI_OK) {
        if (piped && !wanted && ioctl(STDIN_FILENO, FIONREAD, &unread) == 0 && unread > 0)
            cli_note("a prompt was given, so standard input is not read; --single-turn reads both, as a chat message");
        g->tokenizer = gk_model_tokenizer(g->loaded.model);
        g->length = (size_t)gk_context_length(g->loaded.context);
        g->longest = cli_has(args, "-c") ? g->length : GK_MAX(g->length, g->loaded.model->hparams.context);
        g->seed = cli_choose_seed(args);
        if (cli_create_sampler(args, g->loaded.model, &biases, g->seed, &g->sampler, &g->err) != GK_OK)
            status = CLI_FAILED;
        cli_console_open(cli_has(args, "--color") && strcmp(cli_text(args, "--color", ""), "off") != 0);
    }
    gk_buf_free(&biases);
    return status;
}

static double rate(size_t tokens, double seconds) {
    return seconds > 0 ? (double)tokens / seconds : 0;
}

static void print_timings(const cli_generator *g) {
    fprintf(stderr, "\nload        %9.1f ms\n", g->loaded.load_seconds * 1e3);
    fprintf(stderr, "prompt      %9.1f ms  %6zu tokens  %9.1f tokens/s\n", g->prompt_time.seconds * 1e3,
            g->prompt_time.tokens, rate(g->prompt_time.tokens, g->prompt_time.seconds));
    fprintf(stderr, "generation  %9.1f ms  %6zu tokens  %9.1f tokens/s  seed %u\n", g->reply_time.seconds * 1e3,
            g->generated, rate(g->reply_time.tokens, g->reply_time.seconds), g->seed);
}

int cli_generator_close(cli_generator *g, int status) {
    cli_console_close();
    if (g->err.status == GK_OK)
        gk_arena_check(&g->arena, &g->err);
    if (g->err.status != GK_OK) {
        status = cli_fail(&g->err);
    } else if (status == CLI_OK) {
        if (g->shifted)
            cli_note("the context of %zu tokens filled up, so older text was forgotten", g->length);
        if (g->full)
            cli_note("stopped: the context of %zu tokens is full", g->length);
        print_timings(g);
        status = cli_console_interrupts() ? EXIT_INTERRUPTED : CLI_OK;
    }
    gk_sampler_free(g->sampler);
    cli_model_close(&g->loaded);
    gk_buf_free(&g->queue);
    gk_arena_free(&g->arena);
    return status;
}

/* ---- Room in the context */

static size_t cached(const cli_generator *g) {
    size_t count;
    gk_context_tokens(g->loaded.context, &count);
    return count;
}

static size_t queued(const cli_generator *g) {
    return g->queue.len / sizeof(gk_token);
}

/* Takes the first length that memory allows. The old context goes first, since a GPU may have no room for both. */
static void replace_context(cli_generator *g, const size_t *lengths, size_t count) {
    gk_context_options options = {.batch = (int)cli_int(g->args, "-b", 0), .threads = (int)cli_int(g->args, "-t", 0)};
    gk_context_free(g->loaded.context);
    g->loaded.context = NULL;
    for (size_t i = 0; i < count && !g->loaded.context; i++) {
        options.length = (int)GK_MIN(lengths[i], g->longest);
        if (gk_context_create(g->loaded.model, &options, &g->loaded.context, i + 1 < count ? NULL : &g->err) != GK_OK)
            g->longest = GK_MIN(g->longest, lengths[GK_MIN(i + 1, count - 1)]);
    }
    g->length = (size_t)options.length;
}

void cli_generator_grow(cli_generator *g, size_t count) {
    size_t roomy = count + count / (CLI_REPLY_SHARE - 1), doubled = g->length, held;
    if (g->err.status != GK_OK || roomy <= g->length || g->length == g->longest)
        return;
    while (doubled < roomy)
        doubled *= 2;
    const gk_token *tokens = gk_context_tokens(g->loaded.context, &held);
    gk_token *copy = gk_arena_copy(&g->arena, tokens, held * sizeof *tokens);
    if (gk_arena_check(&g->arena, &g->err) != GK_OK)
        return;
    const size_t lengths[] = {doubled, roomy, GK_MAX(count, g->length), g->length};
    replace_context(g, lengths, GK_COUNT(lengths));
    if (g->loaded.context)
        gk_context_eval(g->loaded.context, copy, held, NULL, &g->err);
}

bool cli_generator_check_fit(cli_generator *g, const char *what, size_t count) {
    const gk_model *model = g->loaded.model;
    bool chosen = cli_has(g->args, "-c"),
         all = g->longest == (chosen ? gk_model_positions(model) : model->hparams.context);
    if (g->err.status == GK_OK && count > g->longest)
        gk_error_set(&g->err, GK_ERR_LIMIT, "%s needs %zu tokens of context and %s %zu; shorten it%s", what, count,
                     all      ? "the model was trained on"
                     : chosen ? "there are"
                              : "memory has room for",
                     g->longest, chosen && !all ? " or raise -c" : "");
    return g->err.status == GK_OK;
}

void cli_generator_keep(cli_generator *g, size_t prompt_tokens) {
    int64_t asked = cli_int(g->args, "--keep", 0);
    size_t keep = asked < 0 ? prompt_tokens : (size_t)asked + (gk_tokenizer_added_bos(g->tokenizer) >= 0);
    g->keep = GK_MIN(keep, prompt_tokens);
}

bool cli_generator_may_shift(const cli_generator *g) {
    return !cli_has(g->args, "--no-context-shift") && cli_int(g->args, "-n", -1) != UNTIL_FULL;
}

static size_t kept(const cli_generator *g) {
    size_t used = cached(g);
    return GK_MIN(GK_MIN(g->keep, used), g->length - GK_MIN(g->length, (size_t)ROOM_TO_SHIFT));
}

/* Drops the older half of the tokens that are not kept, or `least` if that is more. */
static void shift(cli_generator *g, size_t least) {
    size_t keep = kept(g), half = (cached(g) - keep + 1) / 2;
    g->shifted = true;
    gk_context_shift(g->loaded.context, keep, GK_MAX(half, least), &g->err);
}

/* Whether the queue runs past the end of the context, even after that has grown. */
static bool overflows(cli_generator *g) {
    size_t count = cached(g) + queued(g);
    if (count > g->length)
        cli_generator_grow(g, count);
    return count > g->length && g->err.status == GK_OK;
}

void cli_generator_fit_input(cli_generator *g) {
    if (g->err.status == GK_OK && cli_generator_check_fit(g, "the input", kept(g) + queued(g)) && overflows(g) &&
        cli_generator_check_fit(g, "the input", kept(g) + queued(g)) && cli_generator_may_shift(g))
        shift(g, cached(g) + queued(g) - g->length);
}

static bool wants_token(const cli_generator *g, size_t made) {
    int64_t limit = cli_int(g->args, "-n", -1);
    return limit < 0 || made < (size_t)limit;
}

bool cli_generator_would_shift(cli_generator *g, size_t made) {
    return g->err.status == GK_OK && wants_token(g, made) && overflows(g) && cli_generator_may_shift(g);
}

/* How many more tokens fit, after growing or shifting if none did. */
static size_t make_room(cli_generator *g) {
    if (overflows(g) && cached(g) == g->length) {
        g->full = !cli_generator_may_shift(g);
        if (!g->full)
            shift(g, 0);
    }
    return g->err.status == GK_OK ? g->length - cached(g) : 0;
}

/* ---- Generating */

static void enqueue(cli_generator *g, const gk_token *tokens, size_t count, bool is_reply) {
    gk_buf_append(&g->queue, tokens, count * sizeof *tokens);
    if (count > 0)
        g->queue_is_reply = is_reply;
    if (g->queue.failed)
        (void)gk_fail_memory(&g->err);
}

void cli_generator_queue(cli_generator *g, const gk_token *tokens, size_t count) {
    for (size_t i = 0; i < count && cli_has(g->args, "--verbose-prompt"); i++)
        cli_print_token(stderr, g->tokenizer, tokens[i]);
    enqueue(g, tokens, count, false);
}

/* Evaluates the queue a part at a time, so that Ctrl-C is heard during a long prompt. Gives the logits, or NULL. */
static const float *evaluate_queue(cli_generator *g) {
    const float *logits = NULL;
    size_t part = (size_t)GK_MAX(cli_int(g->args, "-b", 0), TOKENS_BETWEEN_CHECKS);
    while (g->queue.len > 0 && !cli_console_interrupts()) {
        size_t room = make_room(g), count = GK_MIN(GK_MIN(queued(g), part), room);
        if (count == 0 || gk_context_eval(g->loaded.context, (const gk_token *)g->queue.data, count,
                                          count == queued(g) ? &logits : NULL, &g->err) != GK_OK)
            return NULL;
        g->queue.len -= count * sizeof(gk_token);
        memmove(g->queue.data, g->queue.data + count * sizeof(gk_token), g->queue.len);
        (g->queue_is_reply ? &g->reply_time : &g->prompt_time)->tokens += count;
    }
    return logits;
}

cli_step cli_generator_next(cli_generator *g, size_t made, gk_token *token) {
    if (g->err.status != GK_OK || ferror(stdout))
        return CLI_STEP_QUIT;
    if (!wants_token(g, made))
        return CLI_STEP_PAUSE;

    double start = gk_seconds();
    const float *logits = evaluate_queue(g);
    size_t count = 0;
    const gk_token *history = logits ? gk_context_tokens(g->loaded.context, &count) : NULL;
    *token = logits ? gk_sample(g->sampler, logits, history, count) : -1;
    (g->queue_is_reply ? &g->reply_time : &g->prompt_time)->seconds += gk_seconds() - start;
    if (!logits)
        return g->full || g->err.status != GK_OK ? CLI_STEP_QUIT : CLI_STEP_PAUSE;
    if (*token < 0) {
        gk_error_set(&g->err, GK_ERR_FORMAT,
                     "%s: the model gave no token a usable score; check its weights with ggkit verify",
                     g->tokenizer->path);
        return CLI_STEP_QUIT;
    }
    enqueue(g, token, 1, true);
    g->generated++;
    return gk_token_is_end(g->tokenizer, *token) ? CLI_STEP_END : CLI_STEP_TOKEN;
}
