/* --help. */
#include "cli/options.h"

enum { HELP_COLUMN = 32, PAGE_WIDTH = 100 };

void cli_print_overview(FILE *stream) {
    fputs("ggkit upgrades, converts, quantizes, inspects and runs model files.\n\n"
          "usage: ggkit COMMAND [options]\n\n",
          stream);
    for (const cli_command *const *command = cli_commands; *command; command++)
        fprintf(stream, "  %-12s %s\n", (*command)->name, (*command)->summary);
    fputs("\n`ggkit COMMAND --help` explains one; `ggkit --version` lists the back ends.\n", stream);
}

/* Prints words from `column` on, going back to HELP_COLUMN on a new line where the page ends. */
static void print_wrapped(const char *text, int column) {
    for (bool first = true; *text; first = false) {
        gk_str word = gk_take_word(&text, " ");
        if (first ? column >= HELP_COLUMN - 1 : column + (int)word.len >= PAGE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += printf("%*s%.*s", GK_MAX(HELP_COLUMN - column, 1), "", (int)word.len, word.ptr);
    }
    putchar('\n');
}

void cli_print_help(const cli_command *command) {
    printf("usage: ggkit %s [options] %s\n\n%s\n", command->name, command->operands ? command->operands : "",
           command->summary);
    if (command->details) {
        gk_str details = gk_str_trim(gk_cstr(command->details));
        printf("\n%.*s\n", (int)(details.ptr + details.len - command->details), command->details);
    }
    const cli_option *option;
    for (int i = 0; (option = cli_option_at(command, i)); i++) {
        fputs(i == 0 ? "\noptions:\n" : "", stdout);
        int column = 0;
        for (const char *names = option->names; *names;) {
            gk_str name = gk_take_word(&names, " ");
            column += printf("%s%.*s", column ? ", " : "  ", (int)name.len, name.ptr);
        }
        if (option->value)
            column += printf(" %s", option->value);
        print_wrapped(option->help, column);
    }
}
