/* ggkit run: continue a text, alone or taking turns with the user. The model sees just what the screen shows. */
#include <stdlib.h>

#include "cli/generate.h"

static const cli_option options[] = {
    {"-i --interactive", CLI_FLAG, NULL, "take turns: after each reply, add what the user types"},
    {"-if --interactive-first", CLI_FLAG, NULL, "the same, and the user goes first"},
    {"--in-prefix", CLI_TEXT, "TEXT", "put this before each input"},
    {"--in-suffix", CLI_TEXT, "TEXT", "put this after each input"},
    {"--in-prefix-bos", CLI_FLAG, NULL, "put the start token before each input"},
    {"-cml --chatml", CLI_FLAG, NULL, "chat in ChatML, with the prompt as the system message"},
    {"-ins --instruct", CLI_FLAG, NULL, "the same in Alpaca's format"},
    {"-cnv --conversation", CLI_FLAG, NULL, "chat, as ggkit chat does"},
    {"-no-cnv --no-conversation", CLI_FLAG, NULL, "continue the text (the default)"},
    {"--no-display-prompt", CLI_FLAG, NULL, "print only what the model writes"},
    {"-sp --special", CLI_FLAG, NULL, "print the names of control tokens"},
    {0},
};

typedef struct {
    cli_generator *g;
    gk_str prefix, suffix;
    gk_buf recent; /* The end of the reply, in which reverse prompts are looked for. */
    gk_buf input, turn;
    bool has_text; /* More than a start token has been queued. */
} transcript;

/* Returns how many tokens it queued. */
static size_t queue_text(transcript *t, gk_str text, unsigned flags) {
    gk_token *tokens;
    size_t count;
    flags |= GK_TOKENIZE_SPECIAL | (t->has_text ? GK_TOKENIZE_CONTINUE : 0);
    if (gk_tokenize(t->g->tokenizer, text.ptr, text.len, flags, &tokens, &count, &t->g->err) != GK_OK)
        return 0;
    cli_generator_queue(t->g, tokens, count);
    t->has_text |= text.len > 0;
    free(tokens);
    return count;
}

static void queue_start_token(cli_generator *g) {
    const gk_vocab *vocab = &g->tokenizer->vocab;
    gk_token start = vocab->bos >= 0 ? vocab->bos : vocab->eos;
    if (start >= 0)
        cli_generator_queue(g, &start, 1);
}

static bool queue_prompt(transcript *t) {
    cli_generator *g = t->g;
    gk_str prompt = g->piped.len > 0 ? g->piped : g->prompt;
    size_t count = queue_text(t, prompt, GK_TOKENIZE_BOS);
    if (count <= g->longest)
        cli_generator_grow(g, count);
    cli_generator_keep(g, count);
    if (cli_generator_check_fit(g, "the prompt", count) && !cli_has(g->args, "--no-display-prompt"))
        cli_console_write(prompt, CLI_STYLE_PROMPT);
    return g->err.status == GK_OK;
}

/* Whether this piece completes a reverse prompt, wherever in it that ends. */
static bool completes_stop(transcript *t, gk_str piece) {
    gk_buf *recent = &t->recent;
    size_t before = recent->len, longest = 0;
    gk_buf_append(recent, piece.ptr, piece.len);
    if (recent->failed)
        return true;
    for (size_t i = 0; i < t->g->stop_count; i++) {
        gk_str stop = t->g->stops[i];
        size_t from = before - GK_MIN(before, stop.len - 1);
        if (memmem(recent->data + from, recent->len - from, stop.ptr, stop.len))
            return true;
        longest = GK_MAX(longest, stop.len);
    }
    size_t kept = GK_MIN(recent->len, longest);
    memmove(recent->data, recent->data + recent->len - kept, kept);
    recent->len = kept;
    return false;
}

/* Gives CLI_STEP_TOKEN if a reverse prompt ended the reply. */
static cli_step reply(transcript *t) {
    cli_generator *g = t->g;
    if (g->queue.len == 0) /* With no prompt, a model needs something to follow. */
        queue_start_token(g);
    if (g->queue.len == 0 && g->err.status == GK_OK)
        gk_error_set(&g->err, GK_ERR_ARGUMENT, "this model has no start token, so it needs a prompt; give one with -p");
    t->recent.len = 0;
    for (size_t made = 0;; made++) {
        gk_token token;
        cli_step step = cli_generator_next(g, made, &token);
        if (step != CLI_STEP_TOKEN && step != CLI_STEP_END)
            return step;
        gk_str text = gk_token_text(g->tokenizer, token), named = gk_token_text_or_name(g->tokenizer, token);
        cli_console_write(cli_has(g->args, "--special") ? named : text, CLI_STYLE_REPLY);
        t->has_text = true;
        if (completes_stop(t, named))
            return CLI_STEP_TOKEN;
        if (step == CLI_STEP_END)
            return step;
    }
}

/* An empty line lets the model go on, and a line that ends in a slash is added without its line break. */
static bool take_input(transcript *t) {
    cli_generator *g = t->g;
    cli_console_write(t->prefix, CLI_STYLE_PROMPT);
    if (!cli_console_read("", &t->input, &g->err))
        return false;
    gk_str input = gk_buf_str(&t->input);
    if (input.len == 0)
        return true;
    bool line_break = !gk_str_ends(input, "/");
    input.len -= !line_break;
    cli_console_write(t->suffix, CLI_STYLE_PROMPT);

    t->turn.len = 0;
    gk_buf_append(&t->turn, t->prefix.ptr, t->prefix.len);
    gk_quote(g->tokenizer, &t->turn, input, false);
    gk_buf_append(&t->turn, "\n", line_break);
    gk_buf_append(&t->turn, t->suffix.ptr, t->suffix.len);
    if (cli_has(g->args, "--in-prefix-bos")) {
        queue_start_token(g);
        t->has_text = false;
    }
    queue_text(t, gk_buf_str(&t->turn), GK_TOKENIZE_QUOTED);
    cli_generator_fit_input(g);
    return !t->turn.failed;
}

static void take_turns(transcript *t, bool user_first) {
    cli_generator *g = t->g;
    if (user_first && !take_input(t))
        return;
    for (cli_step step; (step = reply(t)) != CLI_STEP_QUIT && !t->recent.failed;) {
        bool interrupted = cli_console_interrupts() > 0;
        cli_console_forgive();
        if (step == CLI_STEP_END || interrupted)
            cli_console_write(gk_cstr("\n"), CLI_STYLE_REPLY);
        if (step == CLI_STEP_END && g->stop_count > 0) { /* The user's turn starts as it would have. */
            cli_console_write(g->stops[0], CLI_STYLE_PROMPT);
            queue_text(t, g->stops[0], 0);
        }
        if (!take_input(t))
            return;
    }
}

static bool is_interactive(const cli_args *args) {
    return cli_has(args, "-i") || cli_has(args, "--interactive-first");
}

static void continue_text(cli_generator *g) {
    transcript t = {g, cli_generator_text(g, "--in-prefix"), cli_generator_text(g, "--in-suffix")};
    bool interactive = is_interactive(g->args);
    if (interactive && cli_console_attended())
        fputs("Ctrl-C interrupts the model, an empty line lets it go on, and Ctrl-D exits.\n"
              "End a line with \\ to add another, or with / to leave out its line break.\n\n",
              stderr);
    if (!queue_prompt(&t))
        return;
    if (interactive)
        take_turns(&t, cli_has(g->args, "--interactive-first"));
    else
        reply(&t);
    if (t.recent.failed || t.turn.failed)
        (void)gk_fail_memory(&g->err);
    gk_buf_free(&t.recent);
    gk_buf_free(&t.input);
    gk_buf_free(&t.turn);
}

static const char *template_flag(const cli_args *args) {
    return cli_has(args, "--chatml") ? "chatml" : cli_has(args, "--instruct") ? "alpaca" : NULL;
}

static bool has_system(const cli_args *args) {
    return cli_has(args, "-sys") || cli_has(args, "-sysf");
}

static bool chats(const cli_args *args) {
    bool asked = template_flag(args) || has_system(args) || cli_has(args, "-cnv") || cli_has(args, "--single-turn") ||
                 cli_has(args, "--chat-template") || cli_has(args, "--chat-template-file");
    return asked && !cli_has(args, "-no-cnv");
}

static void generate(cli_generator *g) {
    const cli_args *args = g->args;
    const char *template_name = template_flag(args);
    if (!chats(args)) {
        if (has_system(args))
            cli_note("with -no-cnv there is no conversation, so the system message has no effect");
        continue_text(g);
        return;
    }
    if (cli_has(args, "--in-prefix") || cli_has(args, "--in-suffix"))
        cli_note("the chat template frames each input, so --in-prefix and --in-suffix have no effect");
    if (template_name && !has_system(args))
        cli_converse(g, template_name, g->prompt, gk_cstr(""));
    else
        cli_converse(g, template_name, g->system, g->prompt);
}

static int run(const cli_args *args) {
    if (cli_has(args, "--list-devices"))
        return cli_list_devices();
    cli_generator g;
    cli_input input = chats(args) ? cli_chat_input(args) : is_interactive(args) ? CLI_INPUT_LINES : CLI_INPUT_PROMPT;
    int status = cli_generator_open(&g, args, input);
    if (status == CLI_OK)
        generate(&g);
    return cli_generator_close(&g, status);
}

const cli_command cli_run = {
    .name = "run",
    .operands = "[MODEL] [PROMPT]",
    .summary = "generate text from a model",
    .details = "The text goes to standard output, and everything else to standard error.\n"
               "The flags are llama.cpp's.\n"
               "\n"
               "  ggkit run model.gguf 'Once upon a time' -n 100\n"
               "  ggkit run -m model.gguf -f dialogue.txt -i -r 'User:' --color",
    .options = {cli_model_table, cli_generate_table, options, cli_sampling_table, cli_load_table},
    .max_operands = 2,
    .run = run,
};
