/* The progress bar, and turning signals into a clean cancellation. */
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/system.h"
#include "cli/cli.h"

static atomic_bool interrupted;

static struct {
    bool enabled, visible;
    char stage[32];
    uint64_t first_done, last_done;
    double start, last_drawn;
} bar;

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = true;
}

bool cli_interrupted(void) {
    return interrupted;
}

void cli_progress_clear(void) {
    if (bar.visible)
        fputs("\r\033[K", stderr);
    bar.visible = false;
}

static void draw(uint64_t done, uint64_t total, double elapsed) {
    static const char full[] = "##############################";
    int width = (int)strlen(full);
    double share = (double)done / (double)total;
    long left = (long)(elapsed * (double)(total - done) / (double)GK_MAX(done - bar.first_done, 1) + 0.5);
    fprintf(stderr, "\r%s [%-*.*s] %3d%%  %ld:%02ld left\033[K", bar.stage, width, (int)(share * width), full,
            (int)(100 * share), left / 60, left % 60);
    bar.visible = true;
}

static bool report(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user;
    if (!bar.enabled)
        return !interrupted;
    double now = gk_seconds();
    stage = stage ? stage : "";
    if (strncmp(stage, bar.stage, sizeof bar.stage - 1) != 0 || done < bar.last_done || bar.start == 0) {
        snprintf(bar.stage, sizeof bar.stage, "%s", stage);
        bar.start = bar.last_drawn = now;
        bar.first_done = done;
    }
    bar.last_done = done;
    if (done >= total) {
        cli_progress_clear();
    } else if (now - bar.last_drawn >= 0.1) {
        bar.last_drawn = now;
        draw(done, total, now - bar.start);
    }
    return !interrupted;
}

gk_progress cli_progress(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < GK_COUNT(signals) && !interrupted; i++) {
        struct sigaction before, action = {.sa_handler = note_interrupt, .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
        /* nohup asks for a hang-up to be ignored. */
        if (sigaction(signals[i], NULL, &before) == 0 && !(signals[i] == SIGHUP && before.sa_handler == SIG_IGN))
            sigaction(signals[i], &action, NULL);
    }
    bar.enabled = isatty(STDERR_FILENO);
    return (gk_progress){report, NULL};
}
