/* One request at a time. The Hugging Face hub describes a large file in the headers of its redirect to a content
 * network, so those win over the headers of the last reply. */
#include "hub/http.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "base/io.h"
#include "hub/env.h"

/* All but the last are those of the hub's Python client. */
enum { RETRIES = 5, LONGEST_BACKOFF = 8, PATIENT_HEAD_SECONDS = 60, LONGEST_WAIT = 3600 };

typedef struct transfer {
    const gk_request *request;
    gk_response *reply;
    bool head, linked_etag, linked_size, rate_limited;
    bool passing; /* Another try may not meet this failure. */
    long timeout;
    gk_status status;
    gk_error *err;
} transfer;

/* Retry-After has seconds or a date. The hub's RateLimit, "NAME";r=REQUESTS_LEFT;t=SECONDS, prevails. */
static void read_wait(transfer *t, const char *name, const char *value) {
    long *wait = &t->reply->retry_after;
    const char *left = strstr(value, "r="), *reset = strstr(value, "t=");
    if (t->reply->status == 429 && !strcasecmp(name, "ratelimit") && left && reset && left[2] == '0') {
        *wait = strtol(reset + 2, NULL, 10);
        t->rate_limited = true;
    } else if (!t->rate_limited && !strcasecmp(name, "retry-after")) {
        time_t date = *value >= '0' && *value <= '9' ? 0 : t->request->client->curl.getdate(value, NULL);
        *wait = date < 0 ? -1 : date ? GK_MAX(date - time(NULL), 0) : strtol(value, NULL, 10);
    }
}

static size_t on_header(char *data, size_t one, size_t size, void *user) {
    transfer *t = user;
    gk_response *reply = t->reply;
    char line[2048], name[32], value[80];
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
    read_wait(t, name, value);
    const char *next = strcasecmp(name, "link") ? NULL : strstr(line, "rel=\"next\"");
    while (next && next > line && *next != '<')
        next--;
    if (next)
        sscanf(next, "<%1023[^>]", reply->next);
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
    } else if (!strcasecmp(name, "x-error-code")) {
        sscanf(value, "%31s", reply->error);
    }
    return size;
}

/* Returning less than was given ends the transfer. */
static size_t on_body(char *data, size_t one, size_t size, void *user) {
    transfer *t = user;
    const gk_request *request = t->request;
    size_t wanted = GK_MIN(one * size, request->to - GK_MIN(t->reply->end, request->to));
    if (request->memory) {
        memcpy(request->memory + GK_MIN(t->reply->end, request->to), data, wanted);
    } else if (!gk_write_at(request->fd, t->reply->end, data, wanted)) {
        t->status = gk_fail_errno(t->err, request->path, "write");
        return 0;
    }
    t->reply->end += wanted;
    return wanted;
}

static int on_progress(void *user, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent) {
    (void)total, (void)done, (void)to_send, (void)sent;
    transfer *t = user;
    const gk_request *request = t->request;
    if (t->status == GK_OK && gk_client_cancelled(request->client))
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

static CURLcode configure(transfer *t, const char *range) {
    const char *certificates = gk_env(gk_env("CURL_CA_BUNDLE") ? "CURL_CA_BUNDLE" : "SSL_CERT_FILE");
    const gk_client *client = t->request->client;
    CURL *handle = client->handle;
    client->curl.easy_reset(handle);
    client->curl.easy_setopt(handle, CURLOPT_NOBODY, (long)t->head);
    client->curl.easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
    client->curl.easy_setopt(handle, CURLOPT_MAXREDIRS, 10L);
    client->curl.easy_setopt(handle, CURLOPT_FAILONERROR, 1L);
    client->curl.easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    client->curl.easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, t->timeout);
    client->curl.easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    client->curl.easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, t->timeout);
    client->curl.easy_setopt(handle, CURLOPT_BUFFERSIZE, 512L << 10);
    client->curl.easy_setopt(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    client->curl.easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    client->curl.easy_setopt(handle, CURLOPT_HEADERDATA, t);
    client->curl.easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    client->curl.easy_setopt(handle, CURLOPT_WRITEDATA, t);
    client->curl.easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_progress);
    client->curl.easy_setopt(handle, CURLOPT_XFERINFODATA, t);
    client->curl.easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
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
        {CURLOPT_CAPATH, gk_env("SSL_CERT_DIR")},
    };
    CURLcode code = CURLE_OK;
    for (size_t i = 0; i < GK_COUNT(strings) && code == CURLE_OK; i++)
        if (strings[i].value && *strings[i].value)
            code = client->curl.easy_setopt(handle, strings[i].option, strings[i].value);
    return code;
}

bool gk_response_is_refusal(const gk_response *reply) {
    return reply->status == 501 || (reply->status / 100 == 4 && reply->status != 408 && reply->status != 429);
}

static bool may_pass(const transfer *t, CURLcode code) {
    switch (code) {
    case CURLE_HTTP_RETURNED_ERROR: return !gk_response_is_refusal(t->reply);
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT: return t->request->reconnect;
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return true;
    default: return false;
    }
}

static gk_status perform(transfer *t, uint64_t from) {
    const gk_request *request = t->request;
    char range[48] = "";
    if (!t->head && !request->memory)
        snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, from, request->to - 1);
    *t->reply = (gk_response){.size = -1, .retry_after = -1};
    CURLcode code = configure(t, range);
    if (code == CURLE_OK)
        code = request->client->curl.easy_perform(request->client->handle);
    GK_TRY(t->status);
    if (code == CURLE_OK ||
        (t->head ? t->linked_etag && t->linked_size && t->reply->status < 400 : t->reply->end == request->to))
        return GK_OK;
    t->passing = may_pass(t, code);
    return explain(request->url, t->reply->status, request->client->curl.easy_strerror(code), t->err);
}

static gk_status wait_to_retry(const gk_request *request, const gk_response *reply, int failures, gk_error *err) {
    long seconds = reply->retry_after >= 0 ? reply->retry_after : GK_MIN(1 << failures, LONGEST_BACKOFF);
    if (seconds > LONGEST_WAIT)
        return gk_fail(err, GK_ERR_IO, "%s: the server answered %ld and asks for a wait of %ld minutes; try again then",
                       request->url, reply->status, seconds / 60);
    const char *advice = strrchr(err->message, ';');
    gk_client_note(request->client, "%.*s; trying again in %ld s", advice ? (int)(advice - err->message) : -1,
                   err->message, seconds);
    return gk_client_pause(request->client, (double)seconds, err);
}

static gk_status persist(const gk_request *request, bool head, gk_response *reply, gk_error *err) {
    long timeout;
    *reply = (gk_response){.size = -1};
    if (gk_env_offline())
        return gk_fail(err, GK_ERR_IO, "%s: the network is turned off; unset HF_HUB_OFFLINE to reach it", request->url);
    GK_TRY(gk_env_seconds(head ? "HF_HUB_ETAG_TIMEOUT" : "HF_HUB_DOWNLOAD_TIMEOUT", &timeout, err));
    GK_TRY(gk_client_start(request->client, err));
    uint64_t from = request->from;
    for (int failures = 0;;) {
        transfer t = {.request = request, .reply = reply, .head = head, .timeout = timeout, .err = err};
        gk_status status = perform(&t, from);
        bool further = reply->end > from; /* A download that gets further is tried again at once, without limit. */
        if (!t.passing || (!further && (request->once || failures == RETRIES)))
            return status;
        if (further)
            from = reply->end, failures = 0;
        else
            GK_TRY(wait_to_retry(request, reply, failures++, err));
        timeout = head ? GK_MAX(timeout, PATIENT_HEAD_SECONDS) : timeout;
    }
}

gk_status gk_http_head(const gk_request *request, gk_response *reply, gk_error *err) {
    return persist(request, true, reply, err);
}

gk_status gk_http_get(const gk_request *request, gk_response *reply, gk_error *err) {
    return persist(request, false, reply, err);
}
