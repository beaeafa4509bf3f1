/* A request of OpenAI's API, checked and turned into tokens. A field that would change the answer is honoured or
 * refused. Every failure but GK_ERR_MEMORY is the client's, and GK_ERR_LIMIT means that the context is too short. */
#ifndef GK_SERVE_REQUEST_H
#define GK_SERVE_REQUEST_H

#include "api/json.h"
#include "ggkit_grammar.h"
#include "runtime/context.h"
#include "text/reply.h"

enum {
    GK_MOST_BODY_BYTES = 4 << 20,
    GK_MOST_BODY_OBJECTS = 1 << 16,
    GK_MOST_BODY_DEPTH = 64,
    GK_MOST_CHOICES = 128,
    GK_MOST_INPUTS = 2048,
    GK_MOST_STOPS = 32,
    GK_MOST_STOP_BYTES = 256,
    GK_MOST_TOP_LOGPROBS = 20,
};

/* What all requests to one model share. */
typedef struct gk_served {
    const gk_model *model;
    const char *name;
    const char *chat_template, *variables; /* As for gk_chat_tokenize_quoted. */
    const char *reasoning;                 /* "on" or "off" sets enable_thinking, unless a request does. May be NULL. */
    const gk_str *stops;                   /* Of the template. */
    size_t stop_count;
    gk_sampler_options sampling; /* Unless a request sets others. A seed of UINT32_MAX is always a new one. */
    int64_t max_tokens;          /* Likewise; negative for no limit. */
    int length;                  /* Of each context. */
} gk_served;

typedef enum gk_request_kind {
    GK_REQUEST_CHAT,
    GK_REQUEST_COMPLETION,
    GK_REQUEST_EMBEDDING,
    GK_REQUEST_TOKENIZE,
    GK_REQUEST_DETOKENIZE,
} gk_request_kind;

typedef struct gk_prompt {
    const gk_token *tokens;
    size_t count;
} gk_prompt;

typedef struct gk_request {
    gk_arena arena;
    gk_request_kind kind;
    gk_prompt *prompts;
    gk_str *texts; /* To embed: one for each prompt. */
    size_t prompt_count;
    int copies; /* Choices for each prompt. */

    gk_sampler_options sampling;
    bool penalizes_prompt;
    int64_t max_tokens;
    gk_str stops[2 * GK_MOST_STOPS]; /* Its own, and then the template's. */
    size_t stop_count;
    gk_grammar *grammar;
    int top_logprobs; /* -1 for no log probabilities at all. */
    bool stream, stream_usage, echo, base64, no_reuse;

    json_object *tools;
    gk_call_form form;     /* None unless the model may choose to call a tool. */
    bool forced, one_call; /* If forced, the grammar makes the whole reply a call in JSON. */
    gk_grammar *strict;    /* Likewise, for calls that the model chooses, if they must keep to their schemas. */
} gk_request;

/* Free *out either way. */
gk_status gk_request_read(const gk_served *served, gk_request_kind kind, gk_str body, gk_request *out, gk_error *err);

static inline void gk_request_free(gk_request *request) {
    gk_arena_free(&request->arena);
}

#endif
