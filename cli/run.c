/* ggkit run: continue a text, alone or taking turns with the user. The model sees just what the screen shows. */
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

/* An empty line lets the model go on, and a line that ends in a slash is added without its line break. */
static bool take_input(cli_session *s, gk_str prefix, gk_str suffix) {
    gk_buf line = {0};
    cli_console_write(prefix, CLI_STYLE_PROMPT);
    bool read = cli_console_read("", &line, &s->g.err);
    bool slash = gk_str_ends(gk_buf_str(&line), "/") && !cli_console_ends_pasted();
    if (read && line.len > 0) {
        cli_console_write(suffix, CLI_STYLE_PROMPT);
        if (cli_has(s->args, "--in-prefix-bos"))
            gk_generator_add_start_token(&s->g);
        gk_generator_add_input(&s->g, prefix, (gk_str){line.data, line.len - slash}, !slash, suffix);
    }
    gk_buf_free(&line);
    return read;
}

/* False if the user can have no turn after it. */
static bool take_reply(gk_generator *g) {
    const gk_str *stops = (const gk_str *)g->options.stops.data;
    if (gk_generator_reply(g) >= GK_REPLY_FULL || ferror(stdout))
        return false;
    if (g->finish == GK_REPLY_END || cli_console_interrupts())
        cli_console_write(gk_cstr("\n"), CLI_STYLE_REPLY);
    cli_console_forgive();
    if (g->finish == GK_REPLY_END && stops) { /* The user's turn starts as it would have. */
        cli_console_write(stops[0], CLI_STYLE_PROMPT);
        gk_generator_add_text(g, stops[0], 0);
    }
    return true;
}

static void continue_text(cli_session *s) {
    if (cli_has(s->args, "-sys -sysf"))
        cli_note("with -no-cnv there is no conversation, so the system message has no effect");
    if (cli_has(s->args, "--reasoning --reasoning-budget"))
        cli_note("with -no-cnv there is no chat template, so the setting for reasoning has no effect");
    gk_str prompt = s->piped.len > 0 ? s->piped : s->prompt;
    gk_str prefix = cli_expand(s, cli_text(s->args, "--in-prefix", ""));
    gk_str suffix = cli_expand(s, cli_text(s->args, "--in-suffix", ""));
    if (s->input == CLI_INPUT_TURNS && cli_console_attended())
        fputs("Ctrl-C interrupts the model, an empty line lets it go on, and Ctrl-D exits.\n"
              "End a line with \\ to add another, or with / to leave out its line break.\n\n",
              stderr);
    if (s->input == CLI_INPUT_TURNS)
        cli_console_edit(false);
    if (!gk_generator_add_prompt(&s->g, prompt))
        return;
    if (!cli_has(s->args, "--no-display-prompt"))
        cli_console_write(prompt, CLI_STYLE_PROMPT);
    if (s->input != CLI_INPUT_TURNS)
        gk_generator_reply(&s->g);
    else if (cli_has(s->args, "--interactive-first") || take_reply(&s->g))
        while (take_input(s, prefix, suffix) && take_reply(&s->g))
            continue;
}

static void chat(cli_session *s) {
    if (cli_has(s->args, "--in-prefix") || cli_has(s->args, "--in-suffix"))
        cli_note("the chat template frames each input, so --in-prefix and --in-suffix have no effect");
    s->template = cli_has(s->args, "--chatml") ? "chatml" : cli_has(s->args, "--instruct") ? "alpaca" : NULL;
    if (s->template && !cli_has(s->args, "-sys -sysf")) {
        s->system = s->prompt;
        s->prompt.len = 0;
    }
    cli_converse(s);
}

static int run(const cli_args *args) {
    if (cli_check_reasoning(args) != CLI_OK)
        return CLI_USAGE;
    bool chats =
        cli_has(args, "--reasoning --reasoning-budget") ||
        cli_has(args, "-sys -sysf -cnv -st -cml -ins --chat-template --chat-template-file --chat-template-kwargs");
    if (chats && !cli_has(args, "-no-cnv"))
        return cli_generate(args, CLI_INPUT_CHAT, chat);
    return cli_generate(args, cli_has(args, "-i -if") ? CLI_INPUT_TURNS : CLI_INPUT_PROMPT, continue_text);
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
    .options = {cli_model_table, cli_generate_table, options, cli_sampling_table, cli_adapter_table, cli_load_table},
    .max_operands = 2,
    .run = run,
};
