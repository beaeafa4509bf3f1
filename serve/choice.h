/* One reply as it is written: choosing its tokens, and finding where its text stops. */
#ifndef GK_SERVE_CHOICE_H
#define GK_SERVE_CHOICE_H

#include "serve/request.h"

typedef enum gk_ending { GK_ENDING_NONE, GK_ENDING_STOP, GK_ENDING_LENGTH, GK_ENDING_FAILED } gk_ending;

/* A token with the model's own log probability of it, before any sampling. */
typedef struct gk_scored {
    gk_token token;
    float logprob;
} gk_scored;

typedef struct gk_choice {
    const gk_request *request;
    const gk_model *model;
    gk_prompt prompt;
    int index;

    /* Its results. */
    gk_reply reply; /* A completion has only content. */
    size_t settled; /* Bytes of the content that are no part of a stop. */
    gk_buf scores;  /* Of gk_scored: for each token itself, and then the request's top_logprobs best. */
    size_t generated, reused;
    gk_ending ending;
    gk_error err;
    bool bare_call; /* A grammar makes its calls one JSON object, whatever the model's form. */

    /* Its writer's own. */
    gk_sampler *sampler;
    bool constrained;
    gk_token next;     /* To be evaluated. */
    size_t call_start; /* The tokens in the context before its calls. */
} gk_choice;

gk_choice gk_choice_start(const gk_request *request, const gk_model *model, int index);
void gk_choice_free(gk_choice *choice);

/* Scores a token of the prompt, by the logits before it. */
void gk_choice_score(gk_choice *choice, const float *logits, gk_token token);

/* Sets `next`, or ends it. The logits are those of the context, which it may truncate. */
void gk_choice_advance(gk_choice *choice, gk_context *context, const float *logits);

/* `err` is for GK_ENDING_FAILED. */
void gk_choice_end(gk_choice *choice, gk_ending ending, const gk_error *err);

/* Gives a copy the results that are new and certain. It costs only as much as there is of those. */
void gk_choice_update(gk_choice *copy, const gk_choice *choice);

#endif
