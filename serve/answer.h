/* A job's results as OpenAI's JSON, whole or as events. */
#ifndef GK_SERVE_ANSWER_H
#define GK_SERVE_ANSWER_H

#include "serve/engine.h"

/* How much of a choice has been sent. */
typedef struct gk_sent {
    size_t reasoning, content, scores, offset;
    bool began, ended;
} gk_sent;

/* Set the first two, and leave the rest zero. */
typedef struct gk_answer {
    const gk_served *served;
    gk_job *job;
    char id[32];
    int64_t created;
    gk_sent sent[GK_MOST_CHOICES];
} gk_answer;

/* The first failure among the choices, or NULL. */
const gk_error *gk_answer_failure(const gk_answer *answer);

/* Whether every choice has ended. */
bool gk_answer_ready(const gk_answer *answer);

/* The answer to a request of any kind that is ready. */
void gk_answer_whole(gk_answer *answer, gk_buf *out);

/* Appends events for what is new, and returns whether the last is among them. */
bool gk_answer_events(gk_answer *answer, gk_buf *out);

/* `code` may be NULL. */
void gk_answer_error(const gk_served *served, unsigned status, const char *code, const char *message, gk_buf *out);

/* Appends the value as text, and frees it. */
void gk_append_json(gk_buf *out, json_object *value);

/* HTTP's, for a choice that failed. Clients try again after 500, which is no use if their grammar is the cause. */
unsigned gk_failure_status(const gk_error *failure);

#endif
