/* Messages, and text from files on its way to a terminal. */
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/cli.h"

bool cli_use_color(FILE *stream) {
    const char *no_color = getenv("NO_COLOR"), *terminal = getenv("TERM");
    return isatty(fileno(stream)) && !(no_color && *no_color) && !(terminal && strcmp(terminal, "dumb") == 0);
}

void cli_print_text(FILE *stream, gk_str text, int width) {
    /* A character at a time, so that printing needs no memory. */
    while (text.len) {
        uint32_t code_point;
        size_t len = gk_utf8_decode(text, &code_point);
        len = GK_MAX(len, 1);
        char shown[16];
        gk_escape_terminal_into(shown, sizeof shown, (gk_str){text.ptr, len});
        fputs(shown, stream);
        width -= shown[0] == '\\' ? (int)strlen(shown) : 1;
        width = GK_MAX(width, 0);
        text = (gk_str){text.ptr + len, text.len - len};
    }
    fprintf(stream, "%*s", width, "");
}

gk_quoted cli_escaped(const char *text) {
    gk_quoted out;
    gk_escape_terminal_into(out.text, sizeof out.text, gk_cstr(text));
    return out;
}

GK_PRINTF(2, 0) static void print_message(const char *prefix, const char *format, va_list args) {
    char raw[2048], line[2 * sizeof raw];
    vsnprintf(raw, sizeof raw, format, args);
    gk_escape_terminal_into(line, sizeof line, gk_cstr(raw));
    cli_progress_clear();
    fflush(stdout);
    fprintf(stderr, "%s%s\n", prefix, line);
}

int cli_failf(const char *format, ...) {
    va_list args;
    va_start(args, format);
    print_message(cli_use_color(stderr) ? "\033[1;31mggkit:\033[0m " : "ggkit: ", format, args);
    va_end(args);
    return CLI_FAILED;
}

int cli_fail(const gk_error *err) {
    cli_failf("%s", cli_advise(err->message).text);
    return err->status == GK_ERR_ARGUMENT ? CLI_USAGE : CLI_FAILED;
}

void cli_note(const char *format, ...) {
    va_list args;
    va_start(args, format);
    print_message("", format, args);
    va_end(args);
}

void cli_print_note(const char *note) {
    cli_note("note: %s", cli_advise(note).text);
}

void cli_print_notes(gk_plan *plan) {
    for (size_t i = 0; !plan->on_note && i < plan->note_count; i++)
        cli_print_note(plan->notes[i]);
    plan->on_note = cli_print_note;
}

int cli_json_print(json_object *root) {
    const char *text = gk_json_render(root, true);
    cli_progress_clear();
    int status = text ? (puts(text), CLI_OK) : cli_failf("out of memory; close other programs and try again");
    json_object_put(root);
    return status;
}
