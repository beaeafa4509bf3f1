/* What the requests of one job share: the caller's options, memory and a connection. */
#ifndef GK_HUB_CLIENT_H
#define GK_HUB_CLIENT_H

#include <curl/curl.h>

#include "hub/hub.h"

// clang-format off
#define GK_CURL_FUNCTIONS(X) \
    X(global_init) X(global_cleanup) X(easy_init) X(easy_cleanup) X(easy_reset) X(easy_setopt) X(easy_perform) \
    X(easy_strerror) X(easy_escape) X(free) X(getdate)
// clang-format on

#define GK_CURL_FIELD(name) __typeof__(curl_##name) *(name);

/* Set `options`, and leave the rest zero. */
typedef struct gk_client {
    gk_hub_options options;
    gk_arena arena;
    CURL *handle;
    struct {
        GK_CURL_FUNCTIONS(GK_CURL_FIELD)
    } curl;
} gk_client;

/* Fills `curl` and `handle`. libcurl is loaded only now: linked in, its three dozen libraries add 10 ms to every
 * command. */
gk_status gk_client_start(gk_client *client, gk_error *err);
void gk_client_close(gk_client *client);

void gk_client_note(const gk_client *client, const char *format, ...) GK_PRINTF(2, 3);
bool gk_client_cancelled(const gk_client *client);

/* Sleeps, unless the caller cancels. */
gk_status gk_client_pause(const gk_client *client, double seconds, gk_error *err);

#endif
