#include "serve/http.h"

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <microhttpd.h>
#include <netdb.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/system.h"
#include "serve/answer.h"

#ifdef __APPLE__
#define LIBRARY "libmicrohttpd.12.dylib"
#else
#define LIBRARY "libmicrohttpd.so.12"
#endif

#ifndef POLLRDHUP /* It shows a hang-up even behind bytes that nobody has read. */
#define POLLRDHUP 0
#endif

// clang-format off
#define FUNCTIONS(X) \
    X(start_daemon) X(stop_daemon) X(lookup_connection_value) X(get_connection_info) X(queue_response) \
    X(create_response_from_buffer) X(create_response_from_callback) X(add_response_header) X(destroy_response)
// clang-format on
#define FIELD(name) __typeof__(MHD_##name) *(name);
#define FIND(name) found = found && (*(void **)&s->mhd.name = dlsym(library, "MHD_" #name));

enum { STACK_BYTES = 8 << 20, STREAM_BLOCK = 4096, SMALL_BODY = 16 << 10, MEDIUM_BODY = 256 << 10 };
static const double patience = 0.05; /* Seconds between looks at whether a waiting client is still there. */

static const char page[] = {
#include "obj/serve/page.inc"
};

struct gk_server {
    struct {
        FUNCTIONS(FIELD)
    } mhd;
    gk_server_options options;
    int socket;
    char url[128];
    struct MHD_Daemon *daemon;
    const gk_served *served;
    gk_engine *engine;
    int64_t started;
    pthread_mutex_t reading[2]; /* For bodies of medium size, and for large ones. */
    _Atomic int answering;
    _Atomic bool draining, closing;
    _Atomic uint64_t answered[6]; /* By the first digit of the status. */
};

typedef struct exchange {
    gk_server *server;
    struct MHD_Connection *connection;
    const struct route *route;
    const char *path;
    const char *origin; /* If it is one that may read the answer. */
    gk_buf body, out;
    bool counted, ended;
    size_t sent; /* Bytes of the body that have come, and then of `out` that have gone. */
    gk_job job;
    gk_answer answer;
} exchange;

typedef struct route {
    const char *method, *path; /* A * stands for any ending. */
    enum MHD_Result (*answer)(exchange *x);
    gk_request_kind kind;
    bool is_public;
} route;

/* ---- Responses */

static const char *header(const exchange *x, const char *name) {
    return x->server->mhd.lookup_connection_value(x->connection, MHD_HEADER_KIND, name);
}

static enum MHD_Result respond(exchange *x, unsigned status, const char *type, struct MHD_Response *response) {
    gk_server *s = x->server;
    const char *const headers[][2] = {{"Content-Type", type},
                                      {"Cache-Control", "no-store"},
                                      {"X-Content-Type-Options", "nosniff"},
                                      {"X-Accel-Buffering", "no"},
                                      {"Content-Security-Policy",
                                       "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
                                       "connect-src 'self'; frame-ancestors 'none'"},
                                      {"Access-Control-Allow-Origin", x->origin},
                                      {"Access-Control-Allow-Headers", x->origin ? "Authorization, *" : NULL},
                                      {"WWW-Authenticate", status == MHD_HTTP_UNAUTHORIZED ? "Bearer" : NULL},
                                      {"Retry-After", status == MHD_HTTP_SERVICE_UNAVAILABLE ? "1" : NULL}};
    if (!response)
        return MHD_NO;
    for (size_t i = 0; i < GK_COUNT(headers); i++)
        if (headers[i][1])
            s->mhd.add_response_header(response, headers[i][0], headers[i][1]);
    s->answered[status / 100]++;
    enum MHD_Result result = s->mhd.queue_response(x->connection, status, response);
    s->mhd.destroy_response(response);
    return result;
}

static enum MHD_Result send_out(exchange *x, unsigned status, const char *type) {
    if (x->out.failed)
        return MHD_NO;
    return respond(x, status, type,
                   x->server->mhd.create_response_from_buffer(x->out.len, x->out.data, MHD_RESPMEM_PERSISTENT));
}

static enum MHD_Result refuse(exchange *x, unsigned status, const char *code, const char *message) {
    gk_answer_error(x->server->served, status, code, message, &x->out);
    return send_out(x, status, "application/json");
}

static enum MHD_Result refuse_size(exchange *x) {
    return refuse(x, MHD_HTTP_CONTENT_TOO_LARGE, NULL, "the body is past the limit of 4 MiB; shorten it");
}

/* ---- Routes that need no work */

static enum MHD_Result send_page(exchange *x) {
    gk_buf_append(&x->out, page, sizeof page);
    return send_out(x, MHD_HTTP_OK, "text/html; charset=utf-8");
}

static enum MHD_Result send_health(exchange *x) {
    gk_buf_printf(&x->out, "{\"status\":\"ok\"}");
    return send_out(x, MHD_HTTP_OK, "application/json");
}

static json_object *describe_model(const gk_server *s, json_object *model) {
    gk_json_put_text(model, "id", s->served->name);
    gk_json_put_text(model, "object", "model");
    gk_json_put_int(model, "created", s->started);
    gk_json_put_text(model, "owned_by", "ggkit");
    gk_json_put_int(model, "max_model_len", s->served->length);
    return model;
}

static enum MHD_Result send_models(exchange *x) {
    json_object *root = json_object_new_object();
    gk_json_put_text(root, "object", "list");
    describe_model(x->server, gk_json_put_object(gk_json_put_array(root, "data"), NULL));
    gk_append_json(&x->out, root);
    return send_out(x, MHD_HTTP_OK, "application/json");
}

static enum MHD_Result send_model(exchange *x) {
    if (strcmp(x->path + strlen(x->route->path) - 1, x->server->served->name) != 0)
        return refuse(x, MHD_HTTP_NOT_FOUND, "model_not_found", "no model has this name; /v1/models lists the one");
    gk_append_json(&x->out, describe_model(x->server, json_object_new_object()));
    return send_out(x, MHD_HTTP_OK, "application/json");
}

static enum MHD_Result send_metrics(exchange *x) {
    gk_engine_counts n = gk_engine_count(x->server->engine);
    const struct {
        const char *name, *help;
        uint64_t value;
    } metrics[] = {{"prompt_tokens_total", "Tokens of prompts that were evaluated", n.prompt_tokens},
                   {"cached_tokens_total", "Tokens of prompts that were reused", n.reused_tokens},
                   {"generated_tokens_total", "Tokens that were generated", n.generated_tokens},
                   {"passes_total", "Passes over the weights", n.passes},
                   {"client_errors_total", "Answers with a status of 4xx", x->server->answered[4]},
                   {"server_errors_total", "Answers with a status of 5xx", x->server->answered[5]},
                   {"requests_running", "Slots at work", n.running},
                   {"requests_waiting", "Requests that wait for a slot", n.waiting}};
    for (size_t i = 0; i < GK_COUNT(metrics); i++) {
        const char *name = metrics[i].name, *type = gk_str_ends(gk_cstr(name), "_total") ? "counter" : "gauge";
        gk_buf_printf(&x->out, "# HELP ggkit_%s %s.\n# TYPE ggkit_%s %s\nggkit_%s %" PRIu64 "\n", name, metrics[i].help,
                      name, type, name, metrics[i].value);
    }
    return send_out(x, MHD_HTTP_OK, "text/plain; version=0.0.4; charset=utf-8");
}

/* ---- Jobs */

static bool has_left(const exchange *x) {
    int socket = x->server->mhd.get_connection_info(x->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    struct pollfd watch = {socket, POLLIN | POLLRDHUP};
    char byte;
    return x->server->closing ||
           (poll(&watch, 1, 0) > 0 && (watch.revents & ~POLLIN || recv(socket, &byte, 1, MSG_PEEK) <= 0));
}

/* A long wait gets a comment, so that nothing on the way takes the stream for idle. */
static ssize_t read_events(void *exchange_, uint64_t position, char *dst, size_t room) {
    (void)position;
    exchange *x = exchange_;
    if (x->sent == x->out.len)
        x->sent = x->out.len = 0;
    for (double start = gk_seconds(); x->out.len == 0 && !x->ended;) {
        if (has_left(x) || x->out.failed)
            return MHD_CONTENT_READER_END_WITH_ERROR;
        gk_job_update(&x->job, patience);
        x->ended = gk_answer_events(&x->answer, &x->out);
        if (x->out.len == 0 && gk_seconds() - start > GK_MIN(x->server->options.idle_seconds / 4.0, 10))
            gk_buf_printf(&x->out, ":\n\n");
    }
    size_t size = GK_MIN(room, x->out.len - x->sent);
    if (x->out.failed || size == 0)
        return x->out.failed ? MHD_CONTENT_READER_END_WITH_ERROR : MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(dst, x->out.data + x->sent, size);
    x->sent += size;
    return (ssize_t)size;
}

static enum MHD_Result send_whole(exchange *x) {
    const gk_error *failure = NULL;
    for (bool ready = x->job.count == 0; !ready && !failure;) {
        if (has_left(x))
            return MHD_NO;
        gk_job_update(&x->job, patience);
        failure = gk_answer_failure(&x->answer);
        ready = gk_answer_ready(&x->answer);
    }
    if (failure)
        return refuse(x, gk_failure_status(failure), NULL, failure->message);
    gk_answer_whole(&x->answer, &x->out);
    return send_out(x, MHD_HTTP_OK, "application/json");
}

/* Reading takes many times a body's size in memory, so all but the small take turns, with those of their own size. */
static gk_status read_request(exchange *x, gk_error *err) {
    gk_server *s = x->server;
    bool waits = x->body.len > SMALL_BODY, large = x->body.len > MEDIUM_BODY;
    if (waits)
        pthread_mutex_lock(&s->reading[large]);
    gk_status status = gk_request_read(s->served, x->route->kind, gk_buf_str(&x->body), &x->job.request, err);
    if (waits)
        pthread_mutex_unlock(&s->reading[large]);
    gk_buf_free(&x->body);
    return status;
}

static enum MHD_Result send_result(exchange *x) {
    gk_server *s = x->server;
    gk_error err;
    gk_status status = read_request(x, &err);
    if (status != GK_OK)
        return refuse(x, status == GK_ERR_MEMORY ? MHD_HTTP_INTERNAL_SERVER_ERROR : MHD_HTTP_BAD_REQUEST,
                      status == GK_ERR_LIMIT ? "context_length_exceeded" : NULL, err.message);
    if (x->route->kind <= GK_REQUEST_EMBEDDING &&
        gk_job_submit(s->engine, &x->job, s->options.most_waiting, &err) != GK_OK)
        return refuse(x, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, err.message);
    x->answer.served = s->served;
    x->answer.job = &x->job;
    if (!x->job.request.stream)
        return send_whole(x);
    return respond(x, MHD_HTTP_OK, "text/event-stream",
                   s->mhd.create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_events, x, NULL));
}

/* ---- Requests */

static const route routes[] = {
    {"GET", "/", send_page, .is_public = true},
    {"GET", "/health", send_health, .is_public = true},
    {"GET", "/v1/health", send_health, .is_public = true},
    {"GET", "/v1/models", send_models},
    {"GET", "/v1/models/*", send_model},
    {"GET", "/metrics", send_metrics},
    {"POST", "/v1/chat/completions", send_result, GK_REQUEST_CHAT},
    {"POST", "/v1/completions", send_result, GK_REQUEST_COMPLETION},
    {"POST", "/v1/embeddings", send_result, GK_REQUEST_EMBEDDING},
    {"POST", "/tokenize", send_result, GK_REQUEST_TOKENIZE},
    {"POST", "/detokenize", send_result, GK_REQUEST_DETOKENIZE},
};

/* All that the headers decide, before any of the body is taken. */
static enum MHD_Result admit(exchange *x, const char *path, const char *method) {
    const gk_access *access = &x->server->options.access;
    const char *host = header(x, "Host"), *origin = header(x, "Origin"), *length = header(x, "Content-Length");
    const route *found = routes;
    while (found < routes + GK_COUNT(routes) && fnmatch(found->path, path, 0) != 0)
        found++;
    if (!gk_access_allows_host(access, host) || !gk_access_allows_origin(access, origin, host))
        return refuse(x, MHD_HTTP_FORBIDDEN, NULL,
                      "this Host or Origin is foreign; the server must be started with that origin allowed");
    x->origin = origin;
    if (found == routes + GK_COUNT(routes))
        return refuse(
            x, MHD_HTTP_NOT_FOUND, NULL,
            "there is no such route; use /v1/chat/completions, /v1/completions, /v1/embeddings or /v1/models");
    if (strcmp(method, "OPTIONS") == 0)
        return send_out(x, MHD_HTTP_NO_CONTENT, NULL);
    if (!found->is_public && !gk_access_allows_key(access, header(x, "Authorization")))
        return refuse(x, MHD_HTTP_UNAUTHORIZED, "invalid_api_key",
                      "the key is missing or wrong; send it as 'Authorization: Bearer KEY'");
    if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, found->method) != 0)
        return refuse(x, MHD_HTTP_METHOD_NOT_ALLOWED, NULL,
                      *found->method == 'G' ? "this route takes GET" : "this route takes POST");
    if (length && strtoull(length, NULL, 10) > GK_MOST_BODY_BYTES)
        return refuse_size(x);
    x->route = found;
    return MHD_YES;
}

static enum MHD_Result handle(void *server, struct MHD_Connection *connection, const char *path, const char *method,
                              const char *version, const char *data, size_t *size, void **state) {
    (void)version;
    exchange *x = *state;
    if (!x) {
        if (!(*state = x = calloc(1, sizeof *x)))
            return MHD_NO;
        x->server = server;
        x->connection = connection;
        return admit(x, path, method);
    }
    if (*size > 0) { /* No answer can be given amid a body, so one in chunks may run a little past the limit. */
        x->sent += *size;
        gk_buf_append(&x->body, data, x->sent <= GK_MOST_BODY_BYTES ? *size : 0);
        *size = 0;
        return x->sent <= 4 * GK_MOST_BODY_BYTES && !x->body.failed ? MHD_YES : MHD_NO;
    }
    if (x->sent > GK_MOST_BODY_BYTES)
        return refuse_size(x);
    x->sent = 0;
    x->counted = true;
    x->server->answering++;
    if (x->server->draining)
        return refuse(x, MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "the server is shutting down; try another");
    x->path = path;
    return x->route->answer(x);
}

static void complete(void *server, struct MHD_Connection *connection, void **state,
                     enum MHD_RequestTerminationCode why) {
    (void)connection, (void)why;
    exchange *x = *state;
    if (!x)
        return;
    gk_job_free(&x->job);
    gk_buf_free(&x->body);
    gk_buf_free(&x->out);
    ((gk_server *)server)->answering -= x->counted;
    free(x);
    *state = NULL;
}

/* ---- The server */

static gk_status take_address(gk_server *s, const struct addrinfo *address, gk_error *err) {
    gk_server_options *o = &s->options;
    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    char host[64], port[8];
    o->access.loopback = gk_is_loopback(address->ai_addr);
    if (!o->access.loopback && o->access.key_count == 0 && !o->open_without_key)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: other machines could use the model there; require a key, or say to go without", o->host);
    if ((s->socket = socket(address->ai_family, SOCK_STREAM, 0)) < 0 ||
        setsockopt(s->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(s->socket, address->ai_addr, address->ai_addrlen) != 0 ||
        getsockname(s->socket, (struct sockaddr *)&bound, &size) != 0 ||
        getnameinfo((struct sockaddr *)&bound, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return gk_fail(err, GK_ERR_IO, "cannot listen on port %d of %s (%s); choose another port", o->port, o->host,
                       strerror(errno));
    snprintf(s->url, sizeof s->url, address->ai_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
    return GK_OK;
}

/* The library is loaded only now: linked in, it and its TLS would slow the start of every command. */
gk_status gk_server_bind(const gk_server_options *options, gk_server **out, gk_error *err) {
    gk_server *s = *out = malloc(sizeof *s);
    if (!s)
        return gk_fail_memory(err);
    *s = (gk_server){
        .options = *options, .socket = -1, .reading = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER}};
    void *library = dlopen(LIBRARY, RTLD_NOW);
    bool found = library != NULL;
    FUNCTIONS(FIND)
    if (!found)
        return gk_fail(err, GK_ERR_IO, "%s; install libmicrohttpd to serve a model", dlerror());
    char port[16];
    struct addrinfo *addresses;
    snprintf(port, sizeof port, "%d", options->port);
    int failure = getaddrinfo(options->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (failure)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: %s; name an address of this machine", options->host,
                       gai_strerror(failure));
    const struct addrinfo *chosen = addresses;
    while (chosen->ai_family != AF_INET && chosen->ai_next) /* Every client finds localhost there. */
        chosen = chosen->ai_next;
    gk_status status = take_address(s, chosen, err);
    freeaddrinfo(addresses);
    return status;
}

gk_status gk_server_start(gk_server *s, const gk_served *served, gk_engine *engine, gk_error *err) {
    s->served = served;
    s->engine = engine;
    s->started = time(NULL);
    if (listen(s->socket, SOMAXCONN) == 0)
        s->daemon = s->mhd.start_daemon(
            MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, handle, s,
            MHD_OPTION_LISTEN_SOCKET, s->socket, MHD_OPTION_NOTIFY_COMPLETED, complete, s, MHD_OPTION_CONNECTION_LIMIT,
            (unsigned)s->options.most_connections, MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)s->options.idle_seconds,
            MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES, MHD_OPTION_END);
    if (!s->daemon)
        return gk_fail(err, GK_ERR_IO, "cannot serve at %s (%s); choose another port", s->url, strerror(errno));
    s->socket = -1;
    return GK_OK;
}

const char *gk_server_url(const gk_server *s) {
    return s->url;
}

int gk_server_drain(gk_server *s) {
    s->draining = true;
    return s->answering;
}

void gk_server_free(gk_server *s) {
    if (!s)
        return;
    s->closing = true;
    if (s->daemon)
        s->mhd.stop_daemon(s->daemon);
    if (s->socket >= 0)
        close(s->socket);
    free(s);
}
