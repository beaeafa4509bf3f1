#include "cli/generate.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/io.h"
#include "base/source.h"
#include "model/chat_templates.h"
#include "runtime/context.h"
#include "text/grammar.h"

enum { UNTIL_FULL = -2, PATIENCE_MS = 2000, EXIT_INTERRUPTED = 130 };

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
    {"--chat-template-kwargs", CLI_TEXT, "JSON", "variables for the template, such as '{\"enable_thinking\": false}'"},
    {"-rea --reasoning", CLI_TEXT, "WHEN", "whether a chat model reasons before it answers: on, off or auto (default)"},
    {"--reasoning-budget", CLI_INT, "N", "0 is --reasoning off; -1 (default): no limit", -1, 0},
    {"-st --single-turn", CLI_FLAG, NULL, "reply once, to the prompt and all that is piped in"},
    {"--grammar", CLI_TEXT, "GBNF", "hold each reply to this grammar"},
    {"--grammar-file", CLI_PATH, "FILE", "read the grammar from a file"},
    {"-j --json-schema", CLI_TEXT, "JSON", "make each reply JSON that fits this schema; {} for any"},
    {"-jf --json-schema-file", CLI_PATH, "FILE", "read the schema from a file"},
    {"--draft-max --draft --draft-n --spec-draft-n-max", CLI_INT, "N",
     "check up to N guessed tokens in one pass (default 23); the text is the same", 0, 1 << 16},
    {"--no-draft", CLI_FLAG, NULL, "guess none"},
    {"-md --model-draft --spec-draft-model", CLI_PATH, "MODEL",
     "guess with a small model of the same family, not from earlier text"},
    {"--prompt-cache", CLI_PATH, "FILE", "take the evaluated prompt from this file, and save it there"},
    {"--prompt-cache-all", CLI_FLAG, NULL, "also save all that follows the prompt"},
    {"--prompt-cache-ro", CLI_FLAG, NULL, "only read it"},
    {"-co --color", CLI_FLAG, NULL, "tell prompt, input and reply apart by color; on, off or auto may follow"},
    {"--verbose-prompt", CLI_FLAG, NULL, "list the tokens of the prompt and of each input"},
    {0},
};

gk_str cli_expand(cli_session *s, const char *text) {
    if (strstr(text, "\\n") && !cli_has(s->args, "-e") && !cli_has(s->args, "--no-escape"))
        cli_note("\\n is taken as two characters; add -e to make it a line break");
    return cli_has(s->args, "-e") ? gk_unescape(&s->g.arena, gk_cstr(text)) : gk_cstr(text);
}

/* `text`, unless the option names a file that is not empty. */
static gk_status read_text(cli_session *s, const char *text, const char *option, gk_str *out) {
    gk_str read = {0};
    *out = cli_expand(s, text);
    if (cli_has(s->args, option))
        GK_TRY(gk_read_prompt(&s->g.arena, cli_text(s->args, option, ""), GK_MAX_TEXT_BYTES, &read, &s->g.err));
    if (read.ptr)
        *out = cli_has(s->args, "-e") ? gk_unescape(&s->g.arena, read) : read;
    return GK_OK;
}

/* Whether standard input is a file or a pipe, and not one that an option names. */
static bool is_piped(const cli_args *args) {
    struct stat input;
    if (fstat(STDIN_FILENO, &input) != 0 || S_ISCHR(input.st_mode))
        return false;
    static const char *const options[] = {"-f", "-sysf", "--chat-template-file", "--grammar-file", "-jf"};
    for (size_t i = 0; i < GK_COUNT(options); i++)
        if (!strcmp(cli_text(args, options[i], ""), "-") || gk_path_names(cli_text(args, options[i], ""), STDIN_FILENO))
            return false;
    return true;
}

static void print_text(void *user, gk_str text) {
    (void)user;
    cli_console_write(text, CLI_STYLE_REPLY);
}

static void print_token(void *generator, gk_token token) {
    cli_print_token(stderr, ((gk_generator *)generator)->tokenizer, token);
}

static bool is_interrupted(void *user) {
    (void)user;
    return cli_console_interrupts() || ferror(stdout);
}

static gk_status read_options(cli_session *s, const char *prompt_operand, bool read_piped) {
    const cli_args *args = s->args;
    gk_generator *g = &s->g;
    int64_t limit = cli_int(args, "-n", -1);
    g->options = (gk_generate_options){
        .context = cli_context_options(args, 0),
        .fixed_length = cli_has(args, "-c"),
        .no_shift = cli_has(args, "--no-context-shift") || limit == UNTIL_FULL,
        .max_tokens = limit,
        .keep = cli_int(args, "--keep", 0),
        .verbatim = true,
        .special = cli_has(args, "--special"),
        .longest_draft = cli_has(args, "--no-draft") ? 0 : (int)cli_int(args, "--draft-max", GK_DEFAULT_DRAFT),
        .cache_path = cli_text(args, "--prompt-cache", NULL),
        .cache_read_only = cli_has(args, "--prompt-cache-ro"),
        .user = g,
        .on_text = print_text,
        .note = cli_note,
        .on_prompt_token = cli_has(args, "--verbose-prompt") ? print_token : NULL,
        .interrupted = is_interrupted};
    GK_TRY(cli_read_sampling(args, &g->options.sampling, &g->err));
    GK_TRY(read_text(s, cli_text(args, "-p", prompt_operand ? prompt_operand : ""), "-f", &s->prompt));
    GK_TRY(read_text(s, cli_text(args, "-sys", ""), "-sysf", &s->system));
    for (int i = 0; cli_nth(args, "-r", i); i++)
        if (*cli_nth(args, "-r", i))
            gk_buf_append(&g->options.stops, (gk_str[]){cli_expand(s, cli_nth(args, "-r", i))}, sizeof(gk_str));
    /* A pipe that was only inherited may never end, and cannot be told from a slow one. */
    if (read_piped && poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, PATIENCE_MS) == 0)
        cli_note("waiting for standard input to end; if nothing is to come from there, add </dev/null");
    return read_piped ? gk_read_prompt(&g->arena, "-", GK_MAX_TEXT_BYTES, &s->piped, &g->err) : GK_OK;
}

static void print_timing(const char *name, gk_timing time, size_t tokens) {
    fprintf(stderr, "\n%-11s %9.1f ms  %6zu tokens  %9.1f tokens/s", name, time.seconds * 1e3, tokens,
            time.seconds > 0 ? (double)time.tokens / time.seconds : 0);
}

static int print_summary(const gk_generator *g, double load_seconds) {
    if (g->shifted)
        cli_note("the context of %zu tokens filled up, so older text was forgotten", g->length);
    if (g->finish == GK_REPLY_FULL)
        cli_note("stopped: the context of %zu tokens is full", g->length);
    fprintf(stderr, "\nload        %9.1f ms", load_seconds * 1e3);
    print_timing("prompt", g->prompt_time, g->prompt_time.tokens);
    if (g->cache)
        fprintf(stderr, "  %zu more from the prompt cache", g->restored);
    print_timing("generation", g->reply_time, g->generated);
    fprintf(stderr, "  seed %u\n", (unsigned)g->options.sampling.options.seed);
    if (g->drafted)
        fprintf(stderr, "drafts      %20zu tokens  %9zu accepted\n", g->drafted, g->confirmed);
    return cli_console_interrupts() ? EXIT_INTERRUPTED : CLI_OK;
}

/* It runs on the CPU, as the model must that it drafts for. */
static gk_status load_draft_model(cli_session *s, gk_model **out) {
    const char *path = cli_text(s->args, "--model-draft", NULL);
    if (!path)
        return GK_OK;
    GK_TRY(cli_find(s->args, path, GK_NEED_RUNNABLE, &path, &s->g.err));
    GK_TRY(gk_model_load(path, NULL, out, &s->g.err));
    s->g.options.draft_model = *out;
    return GK_OK;
}

static gk_status load_grammar(cli_session *s, const gk_context *context, gk_grammar **out) {
    const char *path = cli_text(s->args, "--grammar-file", cli_text(s->args, "-jf", NULL));
    const char *given = cli_text(s->args, "--grammar", cli_text(s->args, "-j", NULL));
    if (!path && !given)
        return GK_OK;
    gk_str text = gk_cstr(given ? given : "");
    if (path)
        GK_TRY(gk_read_text(&s->g.arena, path, GK_MAX_GRAMMAR_BYTES, &text, &s->g.err));
    const gk_tokenizer *tokenizer = gk_model_tokenizer(gk_context_model(context));
    gk_status status = cli_has(s->args, "-j -jf") ? gk_grammar_from_schema(text, tokenizer, out, &s->g.err)
                                                  : gk_grammar_parse(text, tokenizer, out, &s->g.err);
    s->g.options.grammar = *out;
    return path ? gk_error_within(&s->g.err, status, path) : status;
}

int cli_generate(const cli_args *args, cli_input input, void (*talk)(cli_session *)) {
    int operand = cli_model_operands(args), status = CLI_FAILED, unread = 0;
    int prompts = cli_operand_count(args) - operand + cli_has(args, "-p") + cli_has(args, "-f");
    if (prompts > 1)
        return cli_usage(args, "give the prompt once, and in quotes if it has spaces");
    if (cli_has(args, "--prompt-cache-all --prompt-cache-ro") && !cli_has(args, "--prompt-cache"))
        return cli_usage(args, "name the prompt cache with --prompt-cache FILE");
    if (cli_has(args, "--grammar") + cli_has(args, "--grammar-file") + cli_has(args, "-j") + cli_has(args, "-jf") > 1)
        return cli_usage(args, "give one grammar or one schema");
    bool whole = input == CLI_INPUT_CHAT && cli_has(args, "--single-turn");
    bool piped = cli_model_path(args) && (whole || input == CLI_INPUT_PROMPT) && is_piped(args);
    bool wanted = whole || prompts == 0; /* Otherwise a shell loop may be reading it. */
    cli_session s = {.args = args, .input = input};
    gk_loaded loaded = {0};
    gk_model *small = NULL;
    gk_grammar *grammar = NULL;
    if (read_options(&s, cli_operand(args, operand), piped && wanted) == GK_OK && gk_generator_ok(&s.g))
        status = cli_model_open(args, cli_model_path(args), 1, &loaded);
    if (status == CLI_OK && piped && !wanted && ioctl(STDIN_FILENO, FIONREAD, &unread) == 0 && unread > 0)
        cli_note("a prompt was given, so standard input is not read; --single-turn reads both, as a chat message");
    if (status == CLI_OK && load_grammar(&s, loaded.context, &grammar) == GK_OK &&
        load_draft_model(&s, &small) == GK_OK && gk_generator_open(&s.g, &loaded.context) == GK_OK) {
        cli_print_sampling(&s.g.options.sampling);
        cli_console_open(cli_has(args, "--color") && strcmp(cli_text(args, "--color", ""), "off") != 0);
        talk(&s);
        cli_console_close();
        if (cli_has(args, "--prompt-cache-all"))
            gk_generator_save(&s.g);
    }
    if (!gk_generator_ok(&s.g))
        status = cli_fail(&s.g.err);
    else if (status == CLI_OK)
        status = print_summary(&s.g, loaded.seconds);
    gk_generator_close(&s.g);
    gk_grammar_free(grammar);
    gk_model_free(small);
    gk_unload(&loaded);
    return status;
}
