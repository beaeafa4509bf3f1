/* One request at a time. The Hugging Face hub describes a large file in the headers of its redirect to a content
 * network, so those win over the headers of the last reply. */
#include "cli/http.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "base/io.h"
#include "cli/libcurl.h"

typedef struct transfer {
    const cli_request *request;
    cli_reply *reply;
    bool head, linked_etag, linked_size;
    gk_status status;
    gk_error *err;
} transfer;

static size_t on_header(char *data, size_t one, size_t size, void *user) {
    transfer *t = user;
    cli_reply *reply = t->reply;
    char line[256], name[32], value[80];
    snprintf(line, sizeof line, "%.*s", (int)(one * size), data);
    if (gk_str_starts(gk_cstr(line), "HTTP/")) {
        reply->status = strtol(line + strcspn(line, " "), NULL, 10);
        reply->end = 0;
    }
    /* A content network's address is signed for GET, so a HEAD stops at the redirect that describes the file. */
    if (t->head && t->linked_etag && t->linked_size && !line[strspn(line, "\r\n")])
        return 0;
    if (sscanf(line, "%31[^:]: %79[^\r\n]", name, value) != 2)
        return size;
    bool final = reply->status / 100 == 2;
    bool linked_etag = !strcasecmp(name, "x-linked-etag"), linked_size = !strcasecmp(name, "x-linked-size");
    if (!t->linked_etag && (linked_etag || (final && !strcasecmp(name, "etag")))) {
        sscanf(value + strspn(value, "W/\""), "%79[^\"]", reply->etag);
        t->linked_etag = linked_etag;
    } else if (!t->linked_size && (linked_size || (reply->status == 200 && !strcasecmp(name, "content-length")))) {
        reply->size = strtoll(value, NULL, 10);
        t->linked_size = linked_size;
    } else if (reply->status == 206 && !strcasecmp(name, "content-range") && strchr(value, '/')) {
        reply->end = strtoull(value + strcspn(value, " "), NULL, 10);
        reply->size = strtoll(strchr(value, '/') + 1, NULL, 10);
    } else if (!*reply->commit && !strcasecmp(name, "x-repo-commit")) {
        sscanf(value, "%47s", reply->commit);
    }
    return size;
}

/* Returning less than was given ends the transfer. */
static size_t on_body(char *data, size_t one, size_t size, void *user) {
    transfer *t = user;
    const cli_request *request = t->request;
    size_t wanted = GK_MIN(one * size, request->to - GK_MIN(t->reply->end, request->to));
    if (!gk_write_at(request->fd, t->reply->end, data, wanted)) {
        t->status = gk_fail_errno(t->err, request->path, "write");
        return 0;
    }
    t->reply->end += wanted;
    return wanted;
}

static int on_progress(void *user, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent) {
    (void)total, (void)done, (void)to_send, (void)sent;
    transfer *t = user;
    const cli_request *request = t->request;
    if (t->status == GK_OK && cli_interrupted())
        t->status = gk_fail_cancelled(t->err);
    if (t->status == GK_OK && t->reply->end)
        t->status = gk_progress_report(&request->progress, request->stage, t->reply->end, request->to, t->err);
    return t->status != GK_OK;
}

static gk_status explain(const char *url, long status, const char *failure, gk_error *err) {
    if (status < 400)
        return gk_fail(err, GK_ERR_IO, "%s: %s; check the connection and try again", url, failure);
    return gk_fail(err, GK_ERR_IO, "%s: the server answered %ld; %s", url, status,
                   status == 401 || status == 403
                       ? "check the name, and for a private or gated model accept its terms and set HF_TOKEN"
                   : status == 404 ? "check the name and the revision"
                                   : "try again later");
}

/* One handle for the life of the program, so that requests share a connection. */
static CURL *handle;

static void close_handle(void) {
    cli_curl.easy_cleanup(handle);
    cli_curl.global_cleanup();
}

static CURLcode configure(transfer *t, const char *range) {
    const char *certificates = getenv("CURL_CA_BUNDLE") ? getenv("CURL_CA_BUNDLE") : getenv("SSL_CERT_FILE");
    cli_curl.easy_reset(handle);
    cli_curl.easy_setopt(handle, CURLOPT_NOBODY, (long)t->head);
    cli_curl.easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
    cli_curl.easy_setopt(handle, CURLOPT_MAXREDIRS, 10L);
    cli_curl.easy_setopt(handle, CURLOPT_FAILONERROR, 1L);
    cli_curl.easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    cli_curl.easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, 30L);
    cli_curl.easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    cli_curl.easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, 60L);
    cli_curl.easy_setopt(handle, CURLOPT_BUFFERSIZE, 512L << 10);
    cli_curl.easy_setopt(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    cli_curl.easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    cli_curl.easy_setopt(handle, CURLOPT_HEADERDATA, t);
    cli_curl.easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    cli_curl.easy_setopt(handle, CURLOPT_WRITEDATA, t);
    cli_curl.easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_progress);
    cli_curl.easy_setopt(handle, CURLOPT_XFERINFODATA, t);
    cli_curl.easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    const struct {
        CURLoption option;
        const char *value;
    } strings[] = {
        {CURLOPT_URL, t->request->url},
        {CURLOPT_XOAUTH2_BEARER, t->request->token},
        {CURLOPT_RANGE, range},
        {CURLOPT_PROTOCOLS_STR, "http,https"},
        {CURLOPT_USERAGENT, "ggkit/" GK_VERSION},
        {CURLOPT_CAINFO, certificates},
    };
    CURLcode code = CURLE_OK;
    for (size_t i = 0; i < GK_COUNT(strings) && code == CURLE_OK; i++)
        if (strings[i].value && *strings[i].value)
            code = cli_curl.easy_setopt(handle, strings[i].option, strings[i].value);
    return code;
}

/* A HEAD if `range` is NULL. */
static gk_status perform(const cli_request *request, const char *range, cli_reply *reply, gk_error *err) {
    *reply = (cli_reply){.size = -1};
    GK_TRY(cli_curl_load(err));
    if (!handle && (!(handle = cli_curl.easy_init()) || atexit(close_handle)))
        return gk_fail_memory(err);
    transfer t = {.request = request, .reply = reply, .head = !range, .err = err};
    CURLcode code = configure(&t, range);
    if (code == CURLE_OK)
        code = cli_curl.easy_perform(handle);
    GK_TRY(t.status);
    if (code == CURLE_OK || (t.head ? t.linked_etag && t.linked_size : reply->end == request->to))
        return GK_OK;
    return explain(request->url, reply->status, cli_curl.easy_strerror(code), err);
}

gk_status cli_http_head(const cli_request *request, cli_reply *reply, gk_error *err) {
    return perform(request, NULL, reply, err);
}

gk_status cli_http_get(const cli_request *request, cli_reply *reply, gk_error *err) {
    char range[48];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, request->from, request->to - 1);
    return perform(request, range, reply, err);
}
