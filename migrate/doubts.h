/* The choices that an old file leaves open, and what a trial of the model found out about them. */
#ifndef GK_MIGRATE_DOUBTS_H
#define GK_MIGRATE_DOUBTS_H

#include <stdbool.h>

typedef enum gk_factor {
    GK_FACTOR_ROPE_BASE,
    GK_FACTOR_ROPE_SCALE,
    GK_FACTOR_KEY_ROWS, /* 1 if the K rows are to be unscrambled. */
    GK_FACTOR_RESIDUAL, /* 1 if it is sequential. */
    GK_FACTOR_PARTS,    /* 1 if two parts are to change places. */
    GK_FACTOR_COUNT,
} gk_factor;

typedef struct gk_candidate {
    float value[GK_FACTOR_COUNT];
} gk_candidate;

enum { GK_MAX_VALUES = 4 };

typedef struct gk_doubts {
    /* The values that each factor may have, the first guess first and then from likely to unlikely. */
    float values[GK_FACTOR_COUNT][GK_MAX_VALUES];
    int count[GK_FACTOR_COUNT];
} gk_doubts;

/* The choice against the best candidate with another value of one factor, on the tokens that both were given. */
typedef struct gk_evidence {
    bool is_clear;
    int tokens;
    float perplexity, rival_perplexity; /* rival_perplexity is 0 if there was no rival. */
    float rival;
    float standard_errors; /* Of the difference in loss, token by token. */
} gk_evidence;

typedef struct gk_trial_result {
    bool predicts_text; /* If not, the choice is the first guess. */
    gk_candidate choice;
    gk_evidence evidence[GK_FACTOR_COUNT];
    int tokens_evaluated;
} gk_trial_result;

#endif
