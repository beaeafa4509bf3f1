/* The options, set-up and token loop behind run and chat. */
#include "cli/generate.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/source.h"
#include "base/system.h"
#include "format/chat_templates.h"

enum { UNTIL_FULL = -2, ROOM_TO_SHIFT = 4, TOKENS_BETWEEN_CHECKS = 512, EXIT_INTERRUPTED = 130 };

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
    {"--chat-template", CLI_TEXT, "NAME", "use a built-in template: " GK_CHAT_TEMPLATE_NAMES},
    {"--chat-template-file", CLI_PATH, "FILE", "use the Jinja template in a file"},
    {"-st --single-turn", CLI_FLAG, NULL, "end a conversation after one reply"},
    {"-co --color", CLI_FLAG, NULL, "tell prompt, input and reply apart by color; on, off or auto may follow"},
    {"--verbose-prompt", CLI_FLAG, NULL, "list the tokens of the prompt and of each input"},
    {0},
};

const cli_option cli_sampling_table[] = {
    {"-s --seed", CLI_INT, "N", "seed; -1 (default) takes a new one", -1, UINT32_MAX},
    {"--temp --temperature", CLI_REAL, "T", "temperature (0.8); 0 takes the best token", -1, 1e6},
    {"--top-k", CLI_INT, "N", "keep the N best tokens (40); 0 keeps all", -1, INT32_MAX},
    {"--tfs", CLI_REAL, "Z", "tail-free sampling (1: off)", 0, 1},
    {"--typical --typical-p", CLI_REAL, "P", "locally typical sampling (1: off)", 0, 1},
    {"--top-p", CLI_REAL, "P", "keep the best tokens that add up to P (0.95)", 0, 1},
    {"--min-p", CLI_REAL, "P", "keep tokens at least P times as likely as the best (0.05)", 0, 1},
    {"--repeat-penalty", CLI_REAL, "X", "divide the logits of recent tokens by X (1: off)", 1e-6, 1e6},
    {"--presence-penalty", CLI_REAL, "X", "subtract X from the logits of recent tokens (0)", -1e6, 1e6},
    {"--frequency-penalty", CLI_REAL, "X", "subtract X for each recent use (0)", -1e6, 1e6},
    {"--repeat-last-n", CLI_INT, "N", "tokens that count as recent (64); -1: the whole context", -1, INT32_MAX},
    {"--mirostat", CLI_INT, "N", "use Mirostat 1 or 2 in place of penalties and filters", 0, 2},
    {"--mirostat-ent --mirostat-tau", CLI_REAL, "X", "Mirostat's target surprise, in bits (5)", 0, 1e6},
    {"--mirostat-lr --mirostat-eta", CLI_REAL, "X", "Mirostat's learning rate (0.1)", 0, 1e6},
    {"-l --logit-bias", CLI_TEXT, "ID+X", "add to a token's logit, as 15043+1 or 2-inf; may be repeated"},
    {"--ignore-eos", CLI_FLAG, NULL, "never choose an end token"},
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
static gk_status read_prompt_file(cli_generator *g, const char *path, gk_str *out) {
    gk_str rest, line;
    GK_TRY(gk_read_text(&g->arena, path, GK_MAX_TEXT_BYTES, &rest, &g->err));
    if (memchr(rest.ptr, '\0', rest.len))
        return gk_fail(&g->err, GK_ERR_FORMAT, "%s: it holds NUL bytes, so it is no prompt; name a file of UTF-8 text",
                       path);
    char *text = GK_NEW(&g->arena, char, rest.len + 1);
    size_t len = 0;
    while (text && gk_str_next_line(&rest, &line)) {
        memcpy(text + len, line.ptr, line.len);
        len += line.len;
        text[len++] = '\n';
    }
    if (len > 0)
        *out = cli_has(g->args, "-e") ? unescape(&g->arena, (gk_str){text, len - 1}) : (gk_str){text, len - 1};
    return GK_OK;
}

static gk_status read_texts(cli_generator *g, const char *prompt_operand) {
    g->prompt = expand(g, cli_text(g->args, "-p", prompt_operand ? prompt_operand : ""));
    if (cli_has(g->args, "-f"))
        GK_TRY(read_prompt_file(g, cli_text(g->args, "-f", NULL), &g->prompt));
    g->system = cli_generator_text(g, "--system");
    if (cli_has(g->args, "-sysf"))
        GK_TRY(read_prompt_file(g, cli_text(g->args, "-sysf", NULL), &g->system));
    int count = 0;
    while (cli_nth(g->args, "-r", count))
        count++;
    g->stops = GK_NEW(&g->arena, gk_str, (size_t)count);
    for (int i = 0; g->stops && i < count; i++)
        if (*cli_nth(g->args, "-r", i))
            g->stops[g->stop_count++] = expand(g, cli_nth(g->args, "-r", i));
    return gk_arena_check(&g->arena, &g->err);
}

/* ---- Sampling options */

static gk_status parse_biases(const cli_args *args, gk_buf *biases, gk_error *err) {
    const char *text;
    for (int i = 0; (text = cli_nth(args, "--logit-bias", i)); i++) {
        char *sign, *end;
        long long token = strtoll(text, &sign, 10);
        float bias = strtof(sign, &end);
        if (!isdigit((uint8_t)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-') || *end || isnan(bias))
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "--logit-bias '%s' is not a token id and a signed number; write it as 15043+1 or 2-inf",
                           text);
        gk_buf_append(biases, &(gk_logit_bias){(gk_token)token, bias}, sizeof(gk_logit_bias));
    }
    return GK_OK;
}

static uint32_t choose_seed(const cli_args *args) {
    uint32_t seed = (uint32_t)cli_int(args, "--seed", -1);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return seed != UINT32_MAX ? seed : (uint32_t)(now.tv_sec ^ now.tv_nsec ^ getpid()) & INT32_MAX;
}

static gk_status create_sampler(cli_generator *g, gk_buf *biases) {
    const cli_args *args = g->args;
    int vocab_size = gk_model_vocab_size(g->loaded.model);
    for (gk_token token = cli_has(args, "--ignore-eos") ? 0 : vocab_size; token < vocab_size; token++)
        if (gk_token_is_end(g->tokenizer, token))
            gk_buf_append(biases, &(gk_logit_bias){token, -INFINITY}, sizeof(gk_logit_bias));
    if (biases->failed)
        return gk_fail_memory(&g->err);

    gk_sampler_options o = gk_sampler_defaults();
    o.biases = (const gk_logit_bias *)biases->data;
    o.bias_count = biases->len / sizeof(gk_logit_bias);
    o.repeat_last_n = (int)cli_int(args, "--repeat-last-n", o.repeat_last_n);
    o.repeat_penalty = (float)cli_real(args, "--repeat-penalty", o.repeat_penalty);
    o.frequency_penalty = (float)cli_real(args, "--frequency-penalty", o.frequency_penalty);
    o.presence_penalty = (float)cli_real(args, "--presence-penalty", o.presence_penalty);
    o.top_k = (int)cli_int(args, "--top-k", o.top_k);
    o.tail_free = (float)cli_real(args, "--tfs", o.tail_free);
    o.typical_p = (float)cli_real(args, "--typical", o.typical_p);
    o.top_p = (float)cli_real(args, "--top-p", o.top_p);
    o.min_p = (float)cli_real(args, "--min-p", o.min_p);
    o.temperature = (float)cli_real(args, "--temp", o.temperature);
    o.mirostat = (int)cli_int(args, "--mirostat", o.mirostat);
    o.mirostat_tau = (float)cli_real(args, "--mirostat-ent", o.mirostat_tau);
    o.mirostat_eta = (float)cli_real(args, "--mirostat-lr", o.mirostat_eta);
    o.seed = g->seed = choose_seed(args);
    return gk_sampler_create(vocab_size, &o, &g->sampler, &g->err);
}

/* ---- Opening and closing */

int cli_generator_open(cli_generator *g, const cli_args *args) {
    *g = (cli_generator){args};
    int operand = 0;
    const char *path = cli_has(args, "-m") ? cli_text(args, "-m", NULL) : cli_operand(args, operand++);
    if (cli_operand_count(args) - operand + cli_has(args, "-p") + cli_has(args, "-f") > 1)
        return cli_usage(args, "give the prompt once, and in quotes if it has spaces");

    gk_buf biases = {0};
    int status = CLI_FAILED;
    if (parse_biases(args, &biases, &g->err) == GK_OK && read_texts(g, cli_operand(args, operand)) == GK_OK)
        status = cli_model_open(args, path, 0, &g->loaded);
    if (status == CLI_OK) {
        g->tokenizer = gk_model_tokenizer(g->loaded.model);
        g->length = (size_t)gk_context_length(g->loaded.context);
        status = create_sampler(g, &biases) == GK_OK ? CLI_OK : CLI_FAILED;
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

/* ---- Generating */

void cli_generator_keep(cli_generator *g, size_t prompt_tokens, int64_t fallback) {
    int64_t asked = cli_int(g->args, "--keep", fallback);
    size_t keep = asked < 0 ? prompt_tokens : (size_t)asked + (gk_tokenizer_added_bos(g->tokenizer) >= 0);
    g->keep = GK_MIN(GK_MIN(keep, prompt_tokens), g->length - GK_MIN(g->length, (size_t)ROOM_TO_SHIFT));
}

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

bool cli_generator_may_shift(const cli_generator *g) {
    return !cli_has(g->args, "--no-context-shift") && cli_int(g->args, "-n", -1) != UNTIL_FULL;
}

/* How many more tokens fit, after dropping the older half of those not kept if none did. */
static size_t make_room(cli_generator *g) {
    size_t used;
    gk_context_tokens(g->loaded.context, &used);
    if (used < g->length)
        return g->length - used;
    g->full = !cli_generator_may_shift(g);
    size_t discard = (used - g->keep + 1) / 2;
    return !g->full && gk_context_shift(g->loaded.context, g->keep, discard, &g->err) == GK_OK ? discard : 0;
}

/* Evaluates the queue a part at a time, so that Ctrl-C is heard during a long prompt. Gives the logits, or NULL. */
static const float *evaluate_queue(cli_generator *g) {
    const float *logits = NULL;
    size_t part = (size_t)GK_MAX(cli_int(g->args, "-b", 0), TOKENS_BETWEEN_CHECKS);
    while (g->queue.len > 0 && !cli_console_interrupts()) {
        size_t queued = g->queue.len / sizeof(gk_token), room = make_room(g),
               count = GK_MIN(GK_MIN(queued, part), room);
        if (count == 0 || gk_context_eval(g->loaded.context, (const gk_token *)g->queue.data, count,
                                          count == queued ? &logits : NULL, &g->err) != GK_OK)
            return NULL;
        g->queue.len -= count * sizeof(gk_token);
        memmove(g->queue.data, g->queue.data + count * sizeof(gk_token), g->queue.len);
        (g->queue_is_reply ? &g->reply_time : &g->prompt_time)->tokens += count;
    }
    return logits;
}

cli_step cli_generator_next(cli_generator *g, size_t made, gk_token *token) {
    int64_t limit = cli_int(g->args, "-n", -1);
    if (g->err.status != GK_OK || ferror(stdout))
        return CLI_STEP_QUIT;
    if (limit >= 0 && made >= (size_t)limit)
        return CLI_STEP_PAUSE;

    double start = gk_seconds();
    const float *logits = evaluate_queue(g);
    size_t count;
    const gk_token *history = gk_context_tokens(g->loaded.context, &count);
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
