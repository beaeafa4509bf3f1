#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/escape.h"

void gk_error_set(gk_error *err, gk_status status, const char *format, ...) {
    if (!err)
        return;
    char text[2 * sizeof err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    err->status = status;
    gk_escape_terminal_into(err->message, sizeof err->message, (gk_str){text, strlen(text)});
}

static const char *advice_for(int code) {
    switch (code) {
    case ENOENT:
    case ENOTDIR: return "check the path";
    case EACCES:
    case EPERM: return "check its permissions and its folder's";
    case EROFS: return "choose a writable folder";
    case ENOSPC:
    case EDQUOT: return "free some space or choose another disk";
    case EFBIG: return "choose another disk, or raise the file size limit";
    case EMFILE: return "raise the limit with ulimit -n";
    case ENOMEM: return "close other programs or raise the memory limit";
    case EIO: return "check the disk";
    default: return "put that right and try again";
    }
}

void gk_error_set_errno(gk_error *err, const char *path, const char *verb) {
    int code = errno;
    gk_error_set(err, GK_ERR_IO, "%s: cannot %s: %s; %s", path, verb, strerror(code), advice_for(code));
}

gk_status gk_error_within(gk_error *err, gk_status status, const char *where) {
    if (status != GK_OK && err)
        gk_error_set(err, status, "%s: %s", where, err->message);
    return status;
}

const char *gk_error_cause(const gk_error *err, const char *path) {
    size_t len = strlen(path);
    bool named = strncmp(err->message, path, len) == 0 && strncmp(err->message + len, ": ", 2) == 0;
    return err->message + (named ? len + 2 : 0);
}

gk_status gk_progress_report(const gk_progress *progress, const char *stage, uint64_t done, uint64_t total,
                             gk_error *err) {
    if (progress && progress->report && !progress->report(progress->user, stage, done, total))
        return gk_fail_cancelled(err);
    return GK_OK;
}
