/* Who may talk to the server. A browser lets any page send requests to loopback, and by rebinding a name even read the
 * answers, so being local proves nothing by itself. */
#ifndef GK_SERVE_ACCESS_H
#define GK_SERVE_ACCESS_H

#include <sys/socket.h>

#include "base/str.h"

typedef struct gk_access {
    const gk_str *keys, *origins; /* An origin may be "*". */
    size_t key_count, origin_count;
    bool loopback; /* It listens only there. */
} gk_access;

bool gk_is_loopback(const struct sockaddr *address);

/* Each takes headers, which are NULL if absent. */
bool gk_access_allows_host(const gk_access *access, const char *host);
bool gk_access_allows_origin(const gk_access *access, const char *origin, const char *host);
bool gk_access_allows_key(const gk_access *access, const char *authorization);

#endif
