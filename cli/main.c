/* The program: choosing a command, and what holds for all of them. */
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli/model.h"
#include "cli/options.h"

extern const cli_command cli_migrate, cli_convert, cli_quantize, cli_imatrix, cli_export, cli_inspect, cli_verify,
    cli_hash, cli_edit, cli_split, cli_merge, cli_run, cli_chat, cli_serve, cli_embed, cli_perplexity, cli_compare,
    cli_tokenize, cli_bench, cli_selftest, cli_manual;

const cli_command *const cli_commands[] = {
    &cli_migrate, &cli_convert,  &cli_quantize, &cli_imatrix,  &cli_export, &cli_inspect, &cli_verify, &cli_hash,
    &cli_edit,    &cli_split,    &cli_merge,    &cli_run,      &cli_chat,   &cli_serve,   &cli_embed,  &cli_perplexity,
    &cli_compare, &cli_tokenize, &cli_bench,    &cli_selftest, &cli_manual, NULL};

/* Reading a mapping past the end of its file raises this signal. */
static void report_lost_mapping(int signal_number) {
    static const char message[] =
        "ggkit: a file shrank or its disk failed while it was in use; check the file and try again\n";
    (void)signal_number;
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(CLI_FAILED);
}

/* Each shard of a split model stays open. */
static void allow_many_open_files(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

static int fail_unknown_command(const char *word) {
    gk_guess guess = {gk_cstr(word)};
    for (const cli_command *const *command = cli_commands; *command; command++)
        gk_consider(&guess, gk_cstr((*command)->name));
    gk_consider(&guess, gk_cstr("--help"));
    gk_consider(&guess, gk_cstr("--version"));
    if (guess.best.len)
        cli_failf("unknown command '%s'; did you mean %.*s?", word, GK_STR_ARG(guess.best));
    else
        cli_failf("unknown command '%s'; `ggkit --help` lists the commands", word);
    return CLI_USAGE;
}

static int dispatch(int count, char **words) {
    bool help = count > 0 && gk_is_listed("help -h --help", gk_cstr(words[0]));
    if (count == help) {
        cli_print_overview(help ? stdout : stderr);
        return help ? CLI_OK : CLI_USAGE;
    }
    if (gk_is_listed("version -V --version", gk_cstr(words[0]))) {
        printf("ggkit %s\n", gk_version());
        cli_print_backends();
        return CLI_OK;
    }
    for (const cli_command *const *command = cli_commands; *command; command++)
        if (strcmp(words[help], (*command)->name) == 0)
            return help ? (cli_print_help(*command), CLI_OK) : cli_run_command(*command, count - 1, words + 1);
    return fail_unknown_command(words[help]);
}

int main(int argc, char **argv) {
    allow_many_open_files();
    signal(SIGBUS, report_lost_mapping);
    signal(SIGXFSZ, SIG_IGN); /* The write then fails, and says why. */
    int status = dispatch(GK_MAX(argc - 1, 0), argv + 1);
    cli_progress_clear();
    if (fflush(stdout) != 0 || ferror(stdout))
        return cli_failf("cannot write to standard output; check where it leads");
    return status;
}
