/* From what a user calls a model to an open file. */
#include <signal.h>

#include "cli/cli.h"

static void note(void *user, const char *text) {
    (void)user;
    cli_note("%s", cli_advise(text).text);
}

static bool cancelled(void *user) {
    (void)user;
    return cli_interrupted();
}

gk_hub_options cli_hub(const cli_args *args) {
    return (gk_hub_options){.note = note,
                            .cancelled = cancelled,
                            .progress = cli_progress(),
                            .threads = (int)cli_int(args, "-t", 0),
                            .dry_run = cli_has(args, "--dry-run")};
}

gk_status cli_find(const cli_args *args, const char *name, gk_need need, const char **path, gk_error *err) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction before[GK_COUNT(signals)];
    for (size_t i = 0; i < GK_COUNT(signals); i++)
        sigaction(signals[i], NULL, &before[i]);
    gk_status status = gk_hub_resolve(cli_arena(args), name, need, cli_hub(args), path, err);
    for (size_t i = 0; i < GK_COUNT(signals); i++)
        sigaction(signals[i], &before[i], NULL);
    return status == GK_OK && cli_interrupted() ? gk_fail_cancelled(err) : status;
}

gk_status cli_open(const cli_args *args, const char *name, gk_form form, gk_plan **out, gk_error *err) {
    gk_open_options options = {.form = form,
                               .no_trial = cli_has(args, "--dry-run"),
                               .threads = (int)cli_int(args, "-t", 0),
                               .progress = cli_progress()};
    GK_TRY(cli_find(args, name, form == GK_FORM_GGUF ? GK_NEED_GGUF : GK_NEED_ANY, &name, err));
    GK_TRY(gk_file_open_with(name, &options, out, err));
    cli_print_notes(*out);
    return GK_OK;
}
