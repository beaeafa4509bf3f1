#include "cli/paste.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>
#include <wchar.h>

#include "cli/cli.h"

static const int ways_out[] = {SIGHUP, SIGTERM, SIGQUIT, SIGTSTP, SIGPIPE, SIGXCPU,
                               SIGBUS, SIGSEGV, SIGABRT, SIGUSR1, SIGUSR2};

static volatile sig_atomic_t started;

static struct {
    struct termios original;
    struct sigaction previous[GK_COUNT(ways_out)];
    bool guard_slash, colors;
    ptrdiff_t line_len; /* After the latest paste, if that ended the line; otherwise 0. */
} paste;

/* ---- The terminal's modes */

static void send_code(const char *code) {
    (void)!write(STDOUT_FILENO, code, strlen(code));
}

/* A terminal that gathers lines would cut a long one. Line ends are mapped as the editor has them mapped. */
static void hold_input(void) {
    struct termios modes;
    if (tcgetattr(STDIN_FILENO, &modes) != 0)
        return;
    modes.c_lflag &= ~(tcflag_t)(ECHO | ICANON);
    modes.c_iflag |= ICRNL | INLCR;
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    tcsetattr(STDIN_FILENO, TCSANOW, &modes);
}

static void take_terminal(void) {
    hold_input();
    send_code("\033[?2004h");
}

static void restore_terminal(void) {
    pid_t owner = tcgetpgrp(STDIN_FILENO);
    if (owner > 0 && owner != getpgrp()) /* It was restored before the shell took it back. */
        return;
    tcsetattr(STDIN_FILENO, TCSANOW, &paste.original);
    send_code(paste.colors ? "\033[?2004l\033[0m" : "\033[?2004l");
}

/* Lets the signal do what it would have done. Only a suspended program comes back. */
static void on_way_out(int number) {
    int saved = errno;
    size_t i = 0;
    struct sigaction ours;
    while (ways_out[i] != number)
        i++;
    restore_terminal();
    sigaction(number, &paste.previous[i], &ours);
    raise(number);
    sigaction(number, &ours, NULL);
    take_terminal();
    errno = saved;
}

/* ---- In the editor */

/* False if the input ends first. */
static bool read_block(EditLine *editor, gk_buf *block) {
    static const wchar_t mark[] = L"\033[201~";
    const size_t mark_size = sizeof mark - sizeof *mark;
    wchar_t character, partner = 0; /* The other half of a CRLF, which comes in either order. */
    while (!block->failed && el_wgetc(editor, &character) == 1) {
        bool line_end = character == '\r' || character == '\n', skip = character == 0 || character == partner;
        partner = !line_end || skip ? 0 : character == '\r' ? '\n' : '\r';
        if (!skip)
            gk_buf_append(block, line_end ? L"\n" : &character, sizeof character);
        if (block->len >= mark_size && memcmp(block->data + block->len - mark_size, mark, mark_size) == 0) {
            memset(block->data + block->len - mark_size, 0, sizeof character);
            return true;
        }
    }
    return false;
}

static unsigned char insert_block(EditLine *editor, wint_t key) {
    (void)key;
    gk_buf block = {0};
    bool whole = read_block(editor, &block);
    const wchar_t *text = (const wchar_t *)block.data;
    const LineInfoW *line = el_wline(editor);
    if (whole && *text) {
        if (paste.guard_slash && line->cursor == line->buffer && text[wcsspn(text, L" ")] == '/')
            el_winsertstr(editor, L" ");
        whole = el_winsertstr(editor, text) == 0;
        line = el_wline(editor);
        paste.line_len = line->cursor == line->lastchar ? line->lastchar - line->buffer : 0;
    }
    gk_buf_free(&block);
    return whole ? CC_REFRESH : CC_EOF;
}

/* Under vi's keys Escape is a command of its own, so it cannot begin a mark. */
static bool can_take_marks(EditLine *editor) {
    const char *terminal = getenv("TERM");
    const wchar_t *keys = L"";
    int editing = 0;
    el_wget(editor, EL_EDITOR, &keys);
    el_wget(editor, EL_EDITMODE, &editing);
    return editing && wcscmp(keys, L"emacs") == 0 && !(terminal && strcmp(terminal, "dumb") == 0);
}

void cli_paste_start(EditLine *editor, bool guard_slash) {
    if (!can_take_marks(editor) || tcgetattr(STDIN_FILENO, &paste.original) != 0)
        return;
    paste.guard_slash = guard_slash;
    paste.colors = cli_use_color(stdout);
    el_wset(editor, EL_ADDFN, L"paste", L"Insert a pasted block", insert_block);
    el_wset(editor, EL_BIND, L"\033[200~", L"paste", NULL);
    struct sigaction action = {.sa_handler = on_way_out, .sa_flags = SA_RESTART | SA_NODEFER};
    for (size_t i = 0; i < GK_COUNT(ways_out); i++)
        if (sigaction(ways_out[i], NULL, &paste.previous[i]) == 0 && paste.previous[i].sa_handler != SIG_IGN)
            sigaction(ways_out[i], &action, NULL);
    started = true;
    take_terminal();
}

void cli_paste_stop(void) {
    if (!started)
        return;
    restore_terminal();
    started = false;
    for (size_t i = 0; i < GK_COUNT(ways_out); i++)
        sigaction(ways_out[i], &paste.previous[i], NULL);
}

bool cli_paste_end_line(EditLine *editor) {
    const LineInfoW *line = el_wline(editor);
    bool pasted = paste.line_len > 0 && paste.line_len == line->lastchar - line->buffer - 1;
    paste.line_len = 0;
    if (started)
        hold_input();
    return pasted;
}
