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
    gk_sampler *sampler;
    bool constrained;

    /* Its readers share these with its writer, under a lock of theirs. */
    gk_reply reply; /* A completion has only content. */
    size_t settled; /* Bytes of the content that are no part of a stop. */
    gk_buf scores;  /* Of gk_scored: for each token itself, and then the request's top_logprobs best. */
    size_t generated, reused;
    gk_ending ending;
    gk_error err;
} gk_choice;

gk_choice gk_choice_start(const gk_request *request, const gk_model *model, int index);
void gk_choice_free(gk_choice *choice);

/* These two touch nothing that is shared. `history` is the prompt and the reply so far. */
gk_status gk_choice_sample(gk_choice *choice, const float *logits, const gk_token *history, size_t count,
                           gk_token *token, gk_error *err);
void gk_choice_score(const gk_choice *choice, const float *logits, gk_token token,
                     gk_scored scores[1 + GK_MOST_TOP_LOGPROBS]);

/* These may end it. */
void gk_choice_add_scores(gk_choice *choice, const gk_scored *scores);
void gk_choice_add(gk_choice *choice, gk_token token);
void gk_choice_end(gk_choice *choice, gk_ending ending);

#endif
