/* ggkit manual: the man page and shell completions, made from the same tables as --help. */
#include "cli/options.h"

#define FOR_EACH_COMMAND() for (const cli_command *const *command = cli_commands; *command; command++)

/* Prints text, replacing each character of `special` by the matching entry of `escapes`. */
static void print_escaped(gk_str text, const char *special, const char *const escapes[]) {
    for (size_t i = 0; i < text.len; i++) {
        const char *found = strchr(special, text.ptr[i]);
        if (found)
            fputs(escapes[found - special], stdout);
        else
            putchar(text.ptr[i]);
    }
}

/* ---- man */

static void print_roff(const char *before, gk_str text, const char *after) {
    fputs(before, stdout);
    print_escaped(text, "\\-'`", (const char *const[]){"\\e", "\\-", "\\(aq", "\\(ga"});
    fputs(after, stdout);
}

static void print_man_command(const cli_command *command) {
    printf(".SS \"ggkit %s [options]", command->name);
    print_roff(" ", gk_cstr(command->operands ? command->operands : ""), "\"\n");
    print_roff("\\&", gk_cstr(command->summary), "\n");
    gk_str rest = gk_cstr(command->details ? command->details : ""), line;
    fputs(rest.len ? ".PP\n" : "", stdout);
    while (gk_str_next_line(&rest, &line))
        if (gk_str_starts(line, " "))
            print_roff(".nf\n\\&", line, "\n.fi\n");
        else
            print_roff(line.len ? "\\&" : ".PP", line, "\n");
    const cli_option *option;
    for (int i = 0; (option = cli_option_at(command, i)); i++) {
        const char *before = ".TP\n\\fB";
        for (const char *names = option->names; *names; before = ", \\fB")
            print_roff(before, gk_take_word(&names, " "), "\\fR");
        if (option->value)
            print_roff(" \\fI", gk_cstr(option->value), "\\fR");
        print_roff("\n\\&", gk_cstr(option->help), "\n");
    }
}

static void print_man(void) {
    printf(".TH GGKIT 1 \"\" \"ggkit %s\"\n"
           ".SH NAME\nggkit \\- upgrade, convert, quantize, inspect and run model files\n"
           ".SH SYNOPSIS\n.B ggkit\n.I COMMAND\n[options]\n"
           ".SH DESCRIPTION\nResults go to standard output; progress and diagnostics go to standard error.\n"
           "In an option's name, _ and \\- are the same.\n"
           ".SH COMMANDS\n",
           gk_version());
    FOR_EACH_COMMAND ()
        print_man_command(*command);
    puts(".SH ENVIRONMENT\n"
         ".TP\n.B NO_COLOR\nIf set, no colours are used unless asked for.\n"
         ".TP\n.B HF_TOKEN, HF_ENDPOINT, HF_HOME\nThe access token, server and cache for hf: sources.\n"
         ".TP\n.B OLLAMA_MODELS, XDG_CACHE_HOME\nThe store for ollama: names, and where converted checkpoints are "
         "kept.\n"
         ".TP\n.B LLAMA_API_KEY, LLAMA_ARG_API_KEY_FILE\nKeys that a server requires, and a file of them.\n"
         ".TP\n.B GGKIT_CPU\nForces a set of CPU kernels.\n"
         ".SH EXIT STATUS\n0 for success, 1 for failure, 2 for a mistake in the command line.");
}

/* ---- bash */

static void print_bash(void) {
    fputs("_ggkit() {\n    local words=\n    if [ \"$COMP_CWORD\" = 1 ]; then\n        words='--help --version",
          stdout);
    FOR_EACH_COMMAND ()
        printf(" %s", (*command)->name);
    puts("'\n    elif [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then\n        case ${COMP_WORDS[1]} in");
    FOR_EACH_COMMAND () {
        printf("        %s) words='--help", (*command)->name);
        const cli_option *option;
        for (int i = 0; (option = cli_option_at(*command, i)); i++)
            printf(" %s", option->names);
        puts("' ;;");
    }
    puts("        esac\n    fi\n    COMPREPLY=($(compgen -W \"$words\" -- \"${COMP_WORDS[COMP_CWORD]}\"))\n}\n"
         "complete -o default -F _ggkit ggkit");
}

/* ---- zsh */

static void print_zsh_text(const char *text) {
    print_escaped(gk_cstr(text), "'[]:\\", (const char *const[]){"'\\''", "\\[", "\\]", "\\:", "\\\\"});
}

static void print_zsh_option(const cli_option *option) {
    for (const char *names = option->names; *names;) {
        gk_str name = gk_take_word(&names, " ");
        printf("        '*%.*s[", (int)name.len, name.ptr);
        print_zsh_text(option->help);
        putchar(']');
        if (option->value) {
            putchar(':');
            print_zsh_text(option->value);
            fputs(option->kind == CLI_PATH || option->kind == CLI_OUTPUT ? ":_files" : ": ", stdout);
        }
        puts("' \\");
    }
}

static void print_zsh(void) {
    puts("#compdef ggkit\nif ((CURRENT == 2)); then\n    local -a commands=(");
    FOR_EACH_COMMAND () {
        printf("        '%s:", (*command)->name);
        print_zsh_text((*command)->summary);
        puts("'");
    }
    puts("    )\n    _describe command commands\n    return\nfi\nshift words\n((CURRENT--))\ncase $words[1] in");
    FOR_EACH_COMMAND () {
        printf("%s)\n    _arguments \\\n", (*command)->name);
        const cli_option *option;
        for (int i = 0; (option = cli_option_at(*command, i)); i++)
            print_zsh_option(option);
        puts("        '*:file:_files' ;;");
    }
    puts("esac");
}

/* ---- fish */

static void print_fish_description(const char *text) {
    fputs(" -d '", stdout);
    print_escaped(gk_cstr(text), "'\\", (const char *const[]){"\\'", "\\\\"});
    puts("'");
}

static void print_fish_option(const cli_command *command, const cli_option *option) {
    printf("complete -c ggkit -n '__fish_seen_subcommand_from %s'", command->name);
    for (const char *names = option->names; *names;) {
        gk_str name = gk_take_word(&names, " ");
        int dashes = gk_str_starts(name, "--") ? 2 : 1;
        printf(" -%c %.*s", dashes == 2 ? 'l' : name.len == 2 ? 's' : 'o', (int)name.len - dashes, name.ptr + dashes);
    }
    fputs(option->kind == CLI_FLAG                                 ? ""
          : option->kind == CLI_PATH || option->kind == CLI_OUTPUT ? " -r"
                                                                   : " -x",
          stdout);
    print_fish_description(option->help);
}

static void print_fish(void) {
    FOR_EACH_COMMAND () {
        printf("complete -c ggkit -n __fish_use_subcommand -f -a %s", (*command)->name);
        print_fish_description((*command)->summary);
        const cli_option *option;
        for (int i = 0; (option = cli_option_at(*command, i)); i++)
            print_fish_option(*command, option);
    }
}

static int run(const cli_args *args) {
    static const struct {
        const char *name;
        void (*print)(void);
    } forms[] = {{"man", print_man}, {"bash", print_bash}, {"zsh", print_zsh}, {"fish", print_fish}};
    for (size_t i = 0; i < GK_COUNT(forms); i++)
        if (strcmp(cli_operand(args, 0), forms[i].name) == 0) {
            forms[i].print();
            return CLI_OK;
        }
    return cli_usage(args, "'%s' is none of man, bash, zsh and fish", cli_operand(args, 0));
}

const cli_command cli_manual = {
    .name = "manual",
    .operands = "man|bash|zsh|fish",
    .summary = "print the man page, or completions for a shell",
    .details = "`make install` puts all four where they belong. To try one at once:\n\n"
               "  source <(ggkit manual bash)",
    .min_operands = 1,
    .max_operands = 1,
    .run = run,
};
