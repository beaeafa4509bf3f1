/* libcurl, loaded on first use: linked in, its three dozen libraries add 10 ms to every command. */
#ifndef GK_CLI_LIBCURL_H
#define GK_CLI_LIBCURL_H

#include <curl/curl.h>

#include "base/error.h"

// clang-format off
#define CLI_CURL_FUNCTIONS(X) \
    X(easy_init) X(easy_cleanup) X(easy_reset) X(easy_setopt) X(easy_perform) X(easy_strerror) X(easy_escape) \
    X(free) X(getdate) X(global_cleanup)
// clang-format on

#define CLI_CURL_FIELD(name) __typeof__(curl_##name) *(name);

extern struct cli_curl { CLI_CURL_FUNCTIONS(CLI_CURL_FIELD) } cli_curl;

/* Fills cli_curl. */
gk_status cli_curl_load(gk_error *err);

#endif
