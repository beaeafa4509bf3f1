/* Resuming and checking a download. */
#include "hub/download.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "convert/cache.h"

static gk_status receive(gk_request *request, gk_error *err) {
    while (request->from < request->to) {
        gk_response reply;
        GK_TRY(gk_http_get(request, &reply, err));
        if (reply.end <= request->from || (reply.size >= 0 && (uint64_t)reply.size != request->to))
            return gk_fail(err, GK_ERR_IO,
                           "%s: the server does not send the %" PRIu64 " bytes that it announced; "
                           "try again later",
                           request->url, request->to);
        request->from = reply.end;
    }
    return GK_OK;
}

static gk_status complete(gk_request *request, const char *hash, gk_error *err) {
    if (ftruncate(request->fd, (off_t)request->from) != 0)
        return gk_fail_errno(err, request->path, "write");
    struct statvfs disk;
    if (fstatvfs(request->fd, &disk) == 0 && disk.f_blocks &&
        (uint64_t)disk.f_bavail * disk.f_frsize < request->to - request->from)
        return gk_fail(err, GK_ERR_IO, "%s: it needs %s, more than is free in the cache; make room or set HF_HOME",
                       request->url, gk_format_bytes(request->to - request->from).text);

    gk_client_note(request->client, "%s %s (%s)", request->from ? "resuming" : "downloading", request->stage,
                   gk_format_bytes(request->to).text);
    GK_TRY(receive(request, err));
    return hash ? gk_cache_check_file(request->path, hash, &request->progress, err) : GK_OK;
}

static gk_status resume(gk_request *request, const char *hash, const char *path, gk_error *err) {
    uint64_t held = (uint64_t)lseek(request->fd, 0, SEEK_END);
    bool resumed = hash && held && held <= request->to; /* Only a hash can vouch for bytes from before. */
    request->from = resumed ? held : 0;
    gk_status status = complete(request, hash, err);
    if (status == GK_ERR_FORMAT && resumed) {
        request->from = 0;
        status = complete(request, hash, err);
    }
    if (status == GK_ERR_FORMAT) {
        unlink(request->path);
        return gk_fail(err, status, "%s: the download does not have the hash %s, and was discarded; try again",
                       request->url, hash);
    }
    GK_TRY(status);
    return fsync(request->fd) == 0 && rename(request->path, path) == 0 ? GK_OK : gk_fail_errno(err, path, "write");
}

gk_status gk_download(gk_arena *arena, gk_request request, const char *hash, const char *path, bool locked,
                      gk_error *err) {
    request.path = locked ? gk_arena_printf(arena, "%s.incomplete", path).ptr
                          : gk_arena_printf(arena, "%s.%ld.incomplete", path, (long)getpid()).ptr;
    GK_TRY(gk_arena_check(arena, err));
    if ((request.fd = open(request.path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) < 0)
        return gk_fail_errno(err, request.path, "create");
    gk_status status = resume(&request, hash, path, err);
    if (status != GK_OK && !locked)
        unlink(request.path);
    close(request.fd);
    return status;
}
