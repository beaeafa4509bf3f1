/* Downloading a file whose size, and perhaps hash, are known. */
#ifndef GK_HUB_DOWNLOAD_H
#define GK_HUB_DOWNLOAD_H

#include "hub/http.h"

/* Fetches request.url to `path`, which appears only when it has request.to bytes and matches `hash`: a SHA-256, a Git
 * blob's SHA-1, or NULL. Until then the bytes are kept in PATH.incomplete, and a later call goes on from there.
 * A caller that has not `locked` out other programs gets a file of its own for them, which is not kept. */
gk_status gk_download(gk_arena *arena, gk_request request, const char *hash, const char *path, bool locked,
                      gk_error *err);

#endif
