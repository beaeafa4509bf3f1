#include "cli/paste.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>
#include <utf8proc.h>
#include <wchar.h>

#include "cli/cli.h"

static const int ways_out[] = {SIGHUP, SIGTERM, SIGQUIT, SIGTSTP, SIGPIPE, SIGXCPU,
                               SIGBUS, SIGSEGV, SIGABRT, SIGUSR1, SIGUSR2};

static volatile sig_atomic_t started;

typedef struct {
    char label[64];
    gk_buf text;
} fold;

static struct {
    gk_buf folds; /* They stay, since the history has their labels. */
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

/* ---- Long blocks. The editor cannot draw a line that is taller than the screen. */

static size_t fold_count(void) {
    return paste.folds.len / sizeof(fold);
}

/* Never too few. */
static size_t rows_of(const wchar_t *text, size_t len, size_t columns) {
    size_t cells = 0;
    for (size_t i = 0; i < len; i++)
        cells += text[i] == '\n' ? columns : text[i] == '\t' ? 8 : text[i] >= ' ' && text[i] <= '~' ? 1 : 2;
    return cells / columns + 1;
}

static bool fits_on_screen(const LineInfoW *line, const wchar_t *text) {
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0)
        size = (struct winsize){.ws_row = 24, .ws_col = 80};
    size_t used = rows_of(line->buffer, (size_t)(line->lastchar - line->buffer), size.ws_col);
    return used + rows_of(text, wcslen(text), size.ws_col) < size.ws_row;
}

static bool insert_folded(EditLine *editor, const wchar_t *text) {
    fold *f = gk_buf_extend(&paste.folds, sizeof *f);
    if (!f)
        return false;
    size_t lines = 0;
    for (; *text; text++) {
        uint8_t bytes[4];
        gk_buf_append(&f->text, bytes, (size_t)utf8proc_encode_char((int32_t)*text, bytes));
        lines += *text == '\n' || !text[1];
    }
    snprintf(f->label, sizeof f->label, "[paste %zu: %zu line%s]", fold_count(), lines, lines == 1 ? "" : "s");
    return !f->text.failed && el_insertstr(editor, f->label) == 0;
}

void cli_paste_unfold(gk_buf *out, gk_str line) {
    const fold *folds = (const fold *)paste.folds.data;
    for (size_t at = 0; at < line.len;) {
        gk_str rest = {line.ptr + at, line.len - at};
        size_t i = 0;
        while (i < fold_count() && !gk_str_starts(rest, folds[i].label))
            i++;
        gk_str piece = i < fold_count() ? gk_buf_str(&folds[i].text) : (gk_str){rest.ptr, 1};
        gk_buf_append(out, piece.ptr, piece.len);
        at += i < fold_count() ? strlen(folds[i].label) : 1;
    }
}

void cli_paste_free(void) {
    for (size_t i = 0; i < fold_count(); i++)
        gk_buf_free(&((fold *)paste.folds.data)[i].text);
    gk_buf_free(&paste.folds);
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
        whole = fits_on_screen(el_wline(editor), text) ? el_winsertstr(editor, text) == 0 : insert_folded(editor, text);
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
