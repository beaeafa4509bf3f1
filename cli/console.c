/* The line editor believes that it starts in the first column, but a reverse prompt leaves the cursor after "User:".
 * So the text on the cursor's row is remembered, and the editor draws it again as its prompt. */
#include "cli/console.h"

#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

#include "cli/paste.h"
#include "text/tokenizer.h"

enum { HISTORY_LINES = 1000, TAB_COLUMNS = 8, IMPATIENT = 3 };

static volatile sig_atomic_t interrupts, reading;

static struct {
    bool terminal, color;
    cli_style style;
    bool mid_line, ends_pasted;
    char partial[4]; /* The start of a character whose other bytes are yet to come. */
    size_t partial_len;
    gk_buf row;
    int column;
    EditLine *editor;
    History *history;
} console;

/* ---- Ctrl-C */

static void on_signal(int number) {
    if (number != SIGINT)
        return;
    if (reading) /* In case the read had not quite begun, another signal follows to break it off. */
        alarm(1);
    if (++interrupts >= IMPATIENT) { /* One batch of a large model can take minutes. */
        cli_paste_stop();
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
}

/* A read must be broken off by Ctrl-C, and a write must not. */
static void catch_interrupts(bool while_reading) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = while_reading ? 0 : SA_RESTART};
    sigaction(SIGALRM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    reading = while_reading;
}

int cli_console_interrupts(void) {
    return interrupts;
}

void cli_console_forgive(void) {
    if (interrupts > 0)
        interrupts--;
}

/* ---- Output */

static void set_style(cli_style style) {
    static const char *const codes[] = {"\033[0m", "\033[0;33m", "\033[0;1;32m", "\033[0;2m"};
    if (!console.color && style != CLI_STYLE_REASONING)
        style = CLI_STYLE_REPLY;
    if (style != console.style)
        fputs(codes[style], stdout);
    console.style = style;
}

static void start_row(void) {
    console.row.len = 0;
    console.column = 0;
}

static void put_cells(gk_str text, int width) {
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 && console.column + width > size.ws_col)
        start_row();
    fwrite(text.ptr, 1, text.len, stdout);
    gk_buf_append(&console.row, text.ptr, text.len);
    console.column += width;
}

static void put_character(gk_str character) {
    uint32_t code_point = 0;
    char shown[32];
    gk_utf8_decode(character, &code_point);
    gk_escape_terminal_into(shown, sizeof shown, character);
    if (code_point == '\n') {
        putchar('\n');
        start_row();
    } else if (code_point == '\t') {
        for (int spaces = TAB_COLUMNS - console.column % TAB_COLUMNS; spaces > 0; spaces--)
            put_cells(gk_cstr(" "), 1);
    } else if (gk_str_is(character, shown) || code_point == '\\') {
        put_cells(character, utf8proc_charwidth((int32_t)code_point));
    } else if (code_point != '\r') {
        put_cells(gk_cstr(shown), (int)strlen(shown));
    }
}

static void flush_partial(void) {
    if (console.partial_len > 0)
        put_character((gk_str){console.partial, console.partial_len});
    console.partial_len = 0;
}

static void put_byte(char byte) {
    if ((byte & 0xc0) != 0x80)
        flush_partial();
    console.partial[console.partial_len++] = byte;
    if (console.partial_len >= (size_t)utf8proc_utf8class[(uint8_t)console.partial[0]])
        flush_partial();
}

void cli_console_write(gk_str text, cli_style style) {
    if (text.len == 0)
        return;
    set_style(style);
    for (size_t i = 0; console.terminal && i < text.len; i++)
        put_byte(text.ptr[i]);
    if (!console.terminal)
        fwrite(text.ptr, 1, text.len, stdout);
    console.mid_line = text.ptr[text.len - 1] != '\n';
    fflush(stdout);
}

/* ---- Input */

static char *editor_prompt(EditLine *editor) {
    (void)editor;
    return console.row.failed ? "" : console.row.data;
}

static bool start_editor(void) {
    /* In the C locale the editor would drop all but ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
    if (!console.history)
        console.history = history_init();
    console.editor = console.history ? el_init("ggkit", stdin, stdout, stderr) : NULL;
    if (!console.editor)
        return false;
    history(console.history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(console.editor, EL_HIST, history, console.history);
    el_set(console.editor, EL_EDITOR, "emacs");
    el_set(console.editor, EL_PROMPT, editor_prompt);
    el_set(console.editor, EL_SIGNAL, 1);
    /* libedit loses text when it inserts or deletes within a line that wraps. Without these it redraws instead. */
    static const char *const shortcuts[] = {"IC", "ic", "im", "DC", "dc"};
    for (size_t i = 0; i < GK_COUNT(shortcuts); i++)
        el_set(console.editor, EL_SETTC, shortcuts[i], "", NULL);
    el_source(console.editor, NULL);
    return true;
}

static void trim_line_ends(gk_buf *text, size_t start) {
    while (text->len > start && (text->data[text->len - 1] == '\n' || text->data[text->len - 1] == '\r'))
        text->data[--text->len] = '\0';
}

static bool edit_line(const char *prompt, gk_buf *out) {
    flush_partial();
    set_style(CLI_STYLE_INPUT);
    if (console.row.len > 0)
        putchar('\r');
    gk_buf_append(&console.row, prompt, strlen(prompt));
    int count;
    const char *line = el_gets(console.editor, &count);
    console.ends_pasted = cli_paste_end_line(console.editor);
    console.mid_line = !line;
    start_row();
    set_style(CLI_STYLE_REPLY);
    if (!line)
        return false;
    size_t start = out->len;
    gk_buf_append(out, line, strlen(line));
    trim_line_ends(out, start);
    if (out->len > start)
        history(console.history, &(HistEvent){0}, H_ENTER, out->data + start);
    out->len = start;
    cli_paste_unfold(out, gk_cstr(line));
    trim_line_ends(out, start);
    return true;
}

/* Stops early at a NUL or just past the limit, for the caller to refuse. */
static bool read_plain_line(const char *prompt, gk_buf *out) {
    if (cli_console_attended())
        fputs(prompt, stderr);
    size_t start = out->len;
    int byte = ' ';
    while (byte > 0 && byte != '\n' && out->len <= GK_MAX_TEXT_BYTES && !out->failed && !interrupts) {
        char chunk[4096];
        size_t len = 0;
        while (len < sizeof chunk && byte > 0 && (byte = getc_unlocked(stdin)) != EOF && byte != '\n')
            chunk[len++] = (char)byte;
        size_t mark = out->len == start && gk_str_starts((gk_str){chunk, len}, "\xef\xbb\xbf") ? 3 : 0;
        gk_buf_append(out, chunk + mark, len - mark);
    }
    if ((byte == '\n' || byte == EOF) && out->len > start && out->data[out->len - 1] == '\r')
        out->data[--out->len] = '\0';
    return byte != EOF || out->len > start;
}

bool cli_console_attended(void) {
    return isatty(STDIN_FILENO);
}

bool cli_console_edit(bool commands) {
    if (!console.editor && console.terminal && cli_console_attended() && start_editor())
        cli_paste_start(console.editor, commands);
    return console.editor;
}

bool cli_console_ends_pasted(void) {
    return console.ends_pasted;
}

bool cli_console_read(const char *prompt, gk_buf *out, gk_error *err) {
    bool edit = console.editor, whole = false;
    out->len = 0;
    catch_interrupts(true);
    while (!whole && !interrupts && (edit ? edit_line(prompt, out) : read_plain_line(prompt, out))) {
        whole =
            out->failed || out->len > GK_MAX_TEXT_BYTES || console.ends_pasted || !gk_str_ends(gk_buf_str(out), "\\");
        if (!whole)
            out->data[out->len - 1] = '\n';
        prompt = *prompt ? "  " : "";
    }
    catch_interrupts(false);
    if (out->failed)
        (void)gk_fail_memory(err);
    else if (out->len > 0 && memchr(out->data, 0, out->len))
        gk_error_set(err, GK_ERR_FORMAT, "standard input: it holds NUL bytes, as UTF-16 does; send it as UTF-8");
    else if (out->len > GK_MAX_TEXT_BYTES)
        gk_error_set(err, GK_ERR_LIMIT, "standard input: a line is longer than the limit of %s; check what is piped in",
                     gk_format_bytes(GK_MAX_TEXT_BYTES).text);
    else
        return !interrupts && (whole || out->len > 0);
    return false;
}

void cli_console_open(bool color) {
    console.terminal = isatty(STDOUT_FILENO);
    console.color = color && cli_use_color(stdout);
    catch_interrupts(false);
}

void cli_console_close(void) {
    flush_partial();
    set_style(CLI_STYLE_REPLY);
    if (console.mid_line)
        fputc('\n', console.terminal ? stdout : stderr);
    fflush(stdout);
    if (console.editor)
        el_end(console.editor);
    cli_paste_stop();
    cli_paste_free();
    if (console.history)
        history_end(console.history);
    gk_buf_free(&console.row);
}
