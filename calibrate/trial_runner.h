/* Running a planned model on the trial's passages, under one candidate after another. */
#ifndef GK_CALIBRATE_TRIAL_RUNNER_H
#define GK_CALIBRATE_TRIAL_RUNNER_H

#include "migrate/migration.h"

enum { GK_TRIAL_TOKENS = 256, GK_TRIAL_PASSAGES = 4 };

extern const char *const gk_trial_passages[GK_TRIAL_PASSAGES];

typedef struct gk_trial_score {
    int count;
    /* Of predicting each token, in nats; and of predicting, in its place, a token from elsewhere in the passage. */
    float loss[GK_TRIAL_PASSAGES * GK_TRIAL_TOKENS], control[GK_TRIAL_PASSAGES * GK_TRIAL_TOKENS];
} gk_trial_score;

typedef struct gk_trial_runner gk_trial_runner;

/* The migration must outlast it. Fails with GK_ERR_UNSUPPORTED if ggkit does not run the model. */
gk_status gk_trial_runner_create(const gk_migration *migration, gk_trial_runner **out, gk_error *err);
void gk_trial_runner_free(gk_trial_runner *runner);

/* Adds the first `count` tokens of a passage to the score, or as many as the model can hold. The order of parts is the
 * migration's own. */
gk_status gk_trial_runner_score(gk_trial_runner *runner, const gk_candidate *candidate, int passage, int count,
                                gk_trial_score *score, gk_error *err);

#endif
