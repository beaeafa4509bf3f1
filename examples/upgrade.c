/* Upgrades an old model file to GGUF.  cc upgrade.c $(pkg-config --cflags --libs ggkit) */
#include <stdio.h>

#include <ggkit_tools.h>

static bool show_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    fprintf(user, "\r%-16s %3.0f%%", stage, total ? 100.0 * done / total : 0);
    return true; /* False would cancel, and leave no output. */
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: upgrade OLD.bin NEW.gguf\n", stderr);
        return 2;
    }
    gk_migrate_options options = {0};
    options.progress = (gk_progress){show_progress, stderr};
    gk_error err;
    gk_status status = gk_migrate(argv[1], argv[2], &options, &err);
    fprintf(stderr, "\n%s\n", status == GK_OK ? "written and verified" : err.message);
    return status != GK_OK;
}
