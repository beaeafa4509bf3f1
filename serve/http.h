/* The server's HTTP side, with a thread for each connection. docs/serve.md lists the routes and the limits. */
#ifndef GK_SERVE_HTTP_H
#define GK_SERVE_HTTP_H

#include "serve/access.h"
#include "serve/engine.h"

typedef struct gk_server gk_server;

typedef struct gk_server_options {
    const char *host;
    int port; /* 0 for any that is free. */
    bool open_without_key;
    gk_access access; /* `loopback` is filled in. */
    int most_connections, most_waiting, idle_seconds;
} gk_server_options;

/* Takes the port but does not listen yet, so that a mistake shows before a model is loaded. Free *out either way. */
gk_status gk_server_bind(const gk_server_options *options, gk_server **out, gk_error *err);

/* Both must last until the server is freed. */
gk_status gk_server_start(gk_server *server, const gk_served *served, gk_engine *engine, gk_error *err);

/* As http://127.0.0.1:8080. */
const char *gk_server_url(const gk_server *server);

/* From now on it takes no new work. Returns how many requests are still being answered. */
int gk_server_drain(gk_server *server);

/* Cuts off any that are. */
void gk_server_free(gk_server *server);

#endif
