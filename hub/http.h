/* HTTP requests, through libcurl. */
#ifndef GK_HUB_HTTP_H
#define GK_HUB_HTTP_H

#include "hub/client.h"

typedef struct gk_request {
    gk_client *client;
    const char *url;
    const char *token; /* Sent to the URL's own host, and to none that it redirects to. May be NULL. */
    bool once;         /* Do not try again after a failure that may pass. */
    bool reconnect;    /* Count a server that cannot be found among those. */
    /* For a GET, the bytes [from, to) are written to the same place in `fd`. A server that does not know ranges
     * starts at 0 instead. */
    int fd;
    char *memory;     /* If set, it takes the place of `fd`, and no range is asked for. */
    const char *path; /* Of `fd`, for messages. */
    uint64_t from, to;
    const char *stage;
    gk_progress progress;
} gk_request;

/* Filled as far as the request got, also when it fails. */
typedef struct gk_response {
    long status;      /* 0 if no server answered. */
    int64_t size;     /* Of the whole file; -1 if unknown. */
    uint64_t end;     /* Where the bytes that were written end. */
    char etag[80];    /* Without quotes. */
    char commit[48];  /* The Hugging Face repository's. */
    char error[32];   /* The hub's name for what went wrong. */
    char next[1024];  /* The address of the next page of a list. */
    long retry_after; /* The seconds that the server asks us to wait; -1 if it does not. */
} gk_response;

/* Both fail unless the status is a success, or if the environment forbids the network. They try again after a failure
 * that may pass, and a GET goes on where it broke off. */
gk_status gk_http_head(const gk_request *request, gk_response *reply, gk_error *err);
gk_status gk_http_get(const gk_request *request, gk_response *reply, gk_error *err);

/* Whether the server has said no in a way that another try would not change. */
bool gk_response_is_refusal(const gk_response *reply);

#endif
