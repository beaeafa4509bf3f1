/* Resuming and checking a download. */
#include "cli/download.h"

#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { SHA1_DIGITS = 40, HASH_CHUNK = 1 << 16 };

bool cli_is_hex(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static gk_status digest(EVP_MD_CTX *context, const cli_request *request, bool git, char *hex, gk_error *err) {
    unsigned char data[HASH_CHUNK];
    int prefix = git ? snprintf((char *)data, sizeof data, "blob %" PRIu64, request->to) + 1 : 0;
    bool ok = context && EVP_DigestInit(context, git ? EVP_sha1() : EVP_sha256()) &&
              EVP_DigestUpdate(context, data, (size_t)prefix);
    for (uint64_t at = 0; ok && at < request->to;) {
        ssize_t got = pread(request->fd, data, sizeof data, (off_t)at);
        if (got <= 0)
            return gk_fail_errno(err, request->path, "read");
        ok = EVP_DigestUpdate(context, data, (size_t)got);
        GK_TRY(gk_progress_report(&request->progress, "checking", at += (uint64_t)got, request->to, err));
    }
    unsigned size;
    if (!ok || !EVP_DigestFinal(context, data, &size))
        return gk_fail_memory(err);
    for (unsigned i = 0; i < size; i++)
        snprintf(hex + 2 * i, 3, "%02x", data[i]);
    return GK_OK;
}

static gk_status check_hash(const cli_request *request, const char *hash, gk_error *err) {
    char actual[2 * EVP_MAX_MD_SIZE + 1];
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    gk_status status = digest(context, request, strlen(hash) == SHA1_DIGITS, actual, err);
    EVP_MD_CTX_free(context);
    GK_TRY(status);
    if (strcmp(actual, hash) == 0)
        return GK_OK;
    unlink(request->path);
    return gk_fail(err, GK_ERR_FORMAT, "%s: the download has hash %s instead of %s, and was discarded; try again",
                   request->url, actual, hash);
}

/* A broken connection is tried again for as long as each try gets further. */
static gk_status receive(cli_request *request, gk_error *err) {
    while (request->from < request->to) {
        cli_reply reply;
        gk_status status = cli_http_get(request, &reply, err);
        if (status == GK_ERR_CANCELLED || (status != GK_OK && reply.end <= request->from))
            return status;
        if (reply.end <= request->from || (reply.size >= 0 && (uint64_t)reply.size != request->to))
            return gk_fail(err, GK_ERR_IO,
                           "%s: the server does not send the %" PRIu64 " bytes that it announced; "
                           "try again later",
                           request->url, request->to);
        request->from = reply.end;
    }
    return GK_OK;
}

static gk_status complete(cli_request *request, const char *hash, const char *path, gk_error *err) {
    if (flock(request->fd, LOCK_EX | LOCK_NB) != 0)
        return gk_fail(err, GK_ERR_IO, "%s: another program is downloading it; wait for that to finish", request->url);
    uint64_t held = (uint64_t)lseek(request->fd, 0, SEEK_END);
    request->from = hash && held <= request->to ? held : 0; /* Only a hash can vouch for bytes from before. */
    if (ftruncate(request->fd, (off_t)request->from) != 0)
        return gk_fail_errno(err, request->path, "write");
    struct statvfs disk;
    if (fstatvfs(request->fd, &disk) == 0 && disk.f_blocks &&
        (uint64_t)disk.f_bavail * disk.f_frsize < request->to - request->from)
        return gk_fail(err, GK_ERR_IO, "%s: it needs %s, more than is free in the cache; make room or set HF_HOME",
                       request->url, gk_format_bytes(request->to - request->from).text);

    cli_note("%s %s (%s)", request->from ? "resuming" : "downloading", request->stage,
             gk_format_bytes(request->to).text);
    GK_TRY(receive(request, err));
    if (hash)
        GK_TRY(check_hash(request, hash, err));
    if (fsync(request->fd) != 0 || rename(request->path, path) != 0)
        return gk_fail_errno(err, path, "write");
    return GK_OK;
}

gk_status cli_download(gk_arena *arena, cli_request request, const char *hash, const char *path, gk_error *err) {
    request.path = gk_arena_printf(arena, "%s.incomplete", path).ptr;
    GK_TRY(gk_arena_check(arena, err));
    if ((request.fd = open(request.path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) < 0)
        return gk_fail_errno(err, request.path, "create");
    gk_status status = complete(&request, hash, path, err);
    close(request.fd);
    return status;
}
