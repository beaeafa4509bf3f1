/* Downloading a file whose size, and perhaps hash, are known. */
#ifndef GK_CLI_DOWNLOAD_H
#define GK_CLI_DOWNLOAD_H

#include "cli/http.h"

/* Whether `text` is exactly `digits` lower-case hexadecimal digits. */
bool cli_is_hex(const char *text, size_t digits);

/* Fetches request.url to `path`, which appears only when it has request.to bytes and matches `hash`: a SHA-256, a Git
 * blob's SHA-1, or NULL. Until then the bytes are kept in PATH.incomplete, and a later call goes on from there. */
gk_status cli_download(gk_arena *arena, cli_request request, const char *hash, const char *path, gk_error *err);

#endif
