/* From what a user calls a model to an open file. */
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
    return (gk_hub_options){
        .note = note, .cancelled = cancelled, .progress = cli_progress(), .dry_run = cli_has(args, "--dry-run")};
}

gk_status cli_open(const cli_args *args, const char *name, gk_form form, gk_plan **out, gk_error *err) {
    gk_arena arena = {0};
    const char *path;
    gk_open_options options = {.form = form,
                               .no_trial = cli_has(args, "--dry-run"),
                               .threads = (int)cli_int(args, "-t", 0),
                               .progress = cli_progress()};
    gk_status status = gk_hub_resolve(&arena, name, false, cli_hub(args), &path, err);
    if (status == GK_OK && (status = gk_file_open_with(path, &options, out, err)) == GK_OK)
        cli_print_notes(*out);
    gk_arena_free(&arena);
    return status;
}
