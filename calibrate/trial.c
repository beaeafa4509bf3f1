/* The candidates are scored on the start of a passage, which shows a wrong scale or order of rows; then those that are
 * left on whole passages, which shows a wrong base, until one is left or the budget is spent. They are compared token
 * by token: some tokens are far harder than others, and that cancels in a difference. */
#include "calibrate/trial.h"

#include <math.h>
#include <stdlib.h>

#include "calibrate/trial_runner.h"

enum { LEAST_BUDGET = 1024, MOST_BUDGET = 8192, FIRST_ROUND_TOKENS = 128, SHORTEST_PASSAGE = 192, ORDER_TOKENS = 64 };

/* A difference is clear if it is this many standard errors, and this many nats a token. */
static const double clear_errors = 3, clear_nats = 0.02;

typedef struct {
    gk_candidate candidate;
    int unlikeliness; /* 0 for the first guess. */
    int rounds;       /* How many it has been in. */
    gk_trial_score score;
} entrant;

typedef struct {
    gk_migration *migration;
    gk_trial_runner *runner;
    entrant *entrants;
    int count, budget;
    gk_trial_result result;
} trial;

/* ---- Statistics */

static double mean(const float *values, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += values[i];
    return sum / GK_MAX(count, 1);
}

/* By how many standard errors `worse` lies above `better`; 0 if the difference is too small to matter. */
static double lead(const float *better, const float *worse, int count) {
    double difference = mean(worse, count) - mean(better, count), squares = 0;
    for (int i = 0; i < count; i++)
        squares += pow(worse[i] - better[i] - difference, 2);
    return fabs(difference) < clear_nats ? 0 : difference / sqrt(squares / count / GK_MAX(count - 1, 1) + 1e-12);
}

static int common_tokens(const entrant *a, const entrant *b) {
    return GK_MIN(a->score.count, b->score.count);
}

static double lead_over(const entrant *a, const entrant *b) {
    return lead(a->score.loss, b->score.loss, common_tokens(a, b));
}

static double excess_loss(const entrant *a, const entrant *b) {
    return mean(a->score.loss, common_tokens(a, b)) - mean(b->score.loss, common_tokens(a, b));
}

/* Beating a blind guess is not enough, since a model that knows only which tokens are common does that. */
static bool predicts_text(const trial *t, const gk_trial_score *score) {
    const gk_value *tokens = gk_meta_get(&t->migration->plan->meta, "tokenizer.ggml.tokens");
    return mean(score->loss, score->count) < log((double)tokens->array.count) &&
           lead(score->loss, score->control, score->count) > clear_errors;
}

static gk_evidence weigh(const entrant *chosen, const entrant *rival, gk_factor factor) {
    int tokens = rival ? common_tokens(chosen, rival) : chosen->score.count;
    gk_evidence evidence = {.tokens = tokens, .perplexity = (float)exp(mean(chosen->score.loss, tokens))};
    if (rival) {
        evidence.rival = rival->candidate.value[factor];
        evidence.rival_perplexity = (float)exp(fmin(mean(rival->score.loss, tokens), 80));
        evidence.standard_errors = (float)lead_over(chosen, rival);
    }
    evidence.is_clear = !rival || evidence.standard_errors > clear_errors;
    return evidence;
}

/* ---- The rounds */

static gk_status score(trial *t, entrant *e, int passage, int tokens, gk_error *err) {
    GK_TRY(gk_progress_report(&t->migration->request.options.progress, "trying settings",
                              (uint64_t)t->result.tokens_evaluated, (uint64_t)t->budget + 1, err));
    int before = e->score.count = passage == 0 ? 0 : e->score.count;
    GK_TRY(gk_trial_runner_score(t->runner, &e->candidate, passage, tokens, &e->score, err));
    t->result.tokens_evaluated += e->score.count - before;
    return GK_OK;
}

/* Every combination but the order of parts, starting with the first guess. */
static gk_status list_entrants(trial *t, gk_error *err) {
    const gk_doubts *doubts = &t->migration->doubts;
    t->count = 1;
    for (gk_factor f = 0; f < GK_FACTOR_PARTS; f++)
        t->count *= doubts->count[f];
    if (!(t->entrants = calloc((size_t)t->count, sizeof *t->entrants)))
        return gk_fail_memory(err);
    for (int i = 0; i < t->count; i++)
        for (int f = 0, rest = i; f < GK_FACTOR_PARTS; rest /= doubts->count[f++]) {
            int choice = rest % doubts->count[f];
            t->entrants[i].candidate.value[f] = doubts->values[f][choice];
            t->entrants[i].unlikeliness += f == GK_FACTOR_ROPE_BASE ? choice : choice > 0;
        }
    t->result.choice = t->entrants[0].candidate;
    return GK_OK;
}

static entrant *best_of_all(const trial *t) {
    entrant *best = t->entrants;
    for (entrant *e = t->entrants; e < t->entrants + t->count; e++)
        if (e->rounds > best->rounds || (e->rounds == best->rounds && excess_loss(e, best) < 0))
            best = e;
    return best;
}

static bool differs_only_in(const entrant *a, const entrant *b, gk_factor factor) {
    for (gk_factor f = 0; f < GK_FACTOR_COUNT; f++)
        if (f != factor && a->candidate.value[f] != b->candidate.value[f])
            return false;
    return true;
}

/* Who follows the leader into `round`: the first guess, the leader with another base, and then the best of the others.
 * After the first whole passage, only those that have not clearly lost. NULL if none is left. */
static entrant *next_entrant(const trial *t, const entrant *leader, int round) {
    entrant *next = NULL;
    double next_rank = INFINITY;
    for (entrant *e = t->entrants; e < t->entrants + t->count; e++) {
        bool sibling = differs_only_in(e, leader, GK_FACTOR_ROPE_BASE);
        bool is_in =
            round == 1 && sibling ? e->rounds <= 1 : e->rounds == round && lead_over(leader, e) <= clear_errors;
        double rank = sibling ? e->unlikeliness : e == t->entrants ? -1 : 100 + excess_loss(e, leader);
        if (is_in && e != leader && rank < next_rank)
            next = e, next_rank = rank;
    }
    return next;
}

/* The likeliest candidate that the best does not clearly beat. */
static const entrant *choose(const trial *t) {
    const entrant *best = best_of_all(t), *chosen = best;
    for (const entrant *e = t->entrants; e < t->entrants + t->count; e++)
        if (lead_over(best, e) <= clear_errors && (e->rounds == best->rounds || e == t->entrants) &&
            (e->unlikeliness < chosen->unlikeliness ||
             (e->unlikeliness == chosen->unlikeliness && excess_loss(e, chosen) < 0)))
            chosen = e;
    return chosen;
}

static void conclude(trial *t, const entrant *chosen) {
    for (gk_factor f = 0; f < GK_FACTOR_PARTS; f++) {
        const entrant *rival = NULL, *guess = NULL;
        for (const entrant *e = t->entrants; e < t->entrants + t->count; e++) {
            if (e->rounds == 0)
                continue;
            if (e->candidate.value[f] != chosen->candidate.value[f] &&
                (!rival || excess_loss(e, chosen) < excess_loss(rival, chosen)))
                rival = e;
            if (e->candidate.value[f] == t->entrants->candidate.value[f] &&
                (!guess || excess_loss(e, chosen) < excess_loss(guess, chosen)))
                guess = e;
        }
        /* A value that replaces the first guess is measured against that. */
        bool changed = chosen->candidate.value[f] != t->entrants->candidate.value[f];
        if (rival)
            t->result.evidence[f] = weigh(chosen, changed ? guess : rival, f);
        t->result.evidence[f].is_clear |= changed;
        t->result.choice.value[f] = chosen->candidate.value[f];
    }
}

static int tokens_left(const trial *t) {
    return t->budget - t->result.tokens_evaluated;
}

static gk_status enter(trial *t, entrant *e, gk_error *err) {
    e->rounds = 1;
    return score(t, e, 0, FIRST_ROUND_TOKENS, err);
}

/* Whether the leader has clearly beaten a value of `factor` that lies between its own and this entrant's. */
static bool is_hopeless(const trial *t, const entrant *leader, const entrant *entry, gk_factor factor) {
    float from = leader->candidate.value[factor], to = entry->candidate.value[factor];
    for (const entrant *e = t->entrants; e < t->entrants + t->count; e++) {
        float value = e->candidate.value[factor];
        if (differs_only_in(e, leader, factor) && (value - from) * (to - value) > 0 &&
            lead_over(leader, e) > clear_errors)
            return true;
    }
    return false;
}

/* Whether any value of `factor` has clearly beaten another, all else being equal. */
static bool is_settled(const trial *t, gk_factor factor) {
    for (const entrant *a = t->entrants; a < t->entrants + t->count; a++)
        for (const entrant *b = t->entrants; b < t->entrants + t->count; b++)
            if (differs_only_in(a, b, factor) && lead_over(a, b) > clear_errors)
                return true;
    return false;
}

static gk_status vary_leader(trial *t, gk_factor factor, gk_error *err) {
    for (entrant *e = t->entrants; e < t->entrants + t->count && tokens_left(t) >= FIRST_ROUND_TOKENS; e++) {
        const entrant *leader = best_of_all(t);
        if (e->rounds == 0 && differs_only_in(e, leader, factor) && !is_hopeless(t, leader, e, factor))
            GK_TRY(enter(t, e, err));
    }
    return GK_OK;
}

/* Fewer tokens for each would tell nothing. So if the budget does not cover all combinations, one setting is varied at
 * a time, and the base, which shows too little here, waits. A wrong scale can hide the right order of rows, and the
 * other way round, so what is still open gets a second turn. */
static gk_status hold_first_round(trial *t, gk_error *err) {
    static const gk_factor turns[] = {GK_FACTOR_KEY_ROWS, GK_FACTOR_RESIDUAL, GK_FACTOR_ROPE_SCALE};
    bool has_room = t->count * FIRST_ROUND_TOKENS <= tokens_left(t) - t->budget / 2;
    for (int i = 0; i < (has_room ? t->count : 1); i++)
        GK_TRY(enter(t, &t->entrants[i], err));
    for (int pass = 0; pass < 2; pass++)
        for (size_t i = 0; i < GK_COUNT(turns); i++)
            if (!is_settled(t, turns[i]))
                GK_TRY(vary_leader(t, turns[i], err));
    return GK_OK;
}

static gk_status hold_rounds(trial *t, gk_error *err) {
    GK_TRY(hold_first_round(t, err));
    if (!(t->result.predicts_text = predicts_text(t, &best_of_all(t)->score)))
        return GK_OK;
    for (int round = 1; round <= GK_TRIAL_PASSAGES; round++) {
        entrant *leader = best_of_all(t), *next = next_entrant(t, leader, round);
        /* The first guess must not take all that is left for another base. */
        bool three =
            next && !differs_only_in(next, leader, GK_FACTOR_ROPE_BASE) && tokens_left(t) >= 3 * SHORTEST_PASSAGE;
        int tokens = GK_MIN(tokens_left(t) / (three ? 3 : 2), GK_TRIAL_TOKENS);
        if (!next || tokens < SHORTEST_PASSAGE)
            break;
        GK_TRY(score(t, leader, round - 1, tokens, err));
        for (leader->rounds++; tokens <= tokens_left(t) && next; next = next_entrant(t, leader, round)) {
            GK_TRY(score(t, next, round - 1, tokens, err));
            next->rounds = round + 1;
        }
    }
    conclude(t, choose(t));
    return GK_OK;
}

/* ---- The whole */

static gk_status plan_again(trial *t, gk_error *err) {
    gk_migration *m = t->migration, fresh;
    gk_migration_request request = m->request;
    request.tried = true;
    request.trial = t->result;
    gk_trial_runner_free(t->runner);
    t->runner = NULL;
    GK_TRY(gk_migration_open(m->plan->path, &request, &fresh, err));
    gk_plan_free(m->plan);
    *m = fresh;
    return GK_OK;
}

static gk_status set_order(trial *t, bool swapped, gk_error *err) {
    t->result.choice.value[GK_FACTOR_PARTS] = swapped;
    GK_TRY(plan_again(t, err));
    return gk_trial_runner_create(t->migration, &t->runner, err);
}

/* Parts in the wrong order mix up the vocabulary and predict nothing, whatever the other settings are. So the order is
 * settled first, and the other one is made only if the given one fails. */
static gk_status settle_order(trial *t, gk_error *err) {
    entrant given = t->entrants[0], swapped = given;
    GK_TRY(score(t, &given, 0, ORDER_TOKENS, err));
    t->result.evidence[GK_FACTOR_PARTS] = weigh(&given, NULL, GK_FACTOR_PARTS);
    if (predicts_text(t, &given.score) || t->migration->doubts.count[GK_FACTOR_PARTS] < 2)
        return GK_OK;
    swapped.candidate.value[GK_FACTOR_PARTS] = 1;
    GK_TRY(set_order(t, true, err));
    GK_TRY(score(t, &swapped, 0, ORDER_TOKENS, err));
    bool swap = lead_over(&swapped, &given) > clear_errors;
    t->result.evidence[GK_FACTOR_PARTS] = weigh(swap ? &swapped : &given, swap ? &given : &swapped, GK_FACTOR_PARTS);
    return swap ? GK_OK : set_order(t, false, err);
}

static gk_status hold(trial *t, gk_error *err) {
    gk_migration *m = t->migration;
    GK_TRY(list_entrants(t, err));
    GK_TRY(gk_trial_runner_create(m, &t->runner, err));
    if (m->doubts_parts)
        GK_TRY(settle_order(t, err));
    GK_TRY(hold_rounds(t, err));
    if (!t->result.predicts_text && m->doubts_parts)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its %d parts predict no text%s, so they are out of order, damaged or of different models; "
                       "check their names and fetch them again, or do without the trial",
                       m->plan->path, m->plan->origin.parts, m->plan->origin.parts == 2 ? " in either order" : "");
    GK_TRY(gk_progress_report(&m->request.options.progress, "trying settings", 1, 1, err));
    return plan_again(t, err);
}

gk_status gk_migration_try(gk_migration *m, int budget, gk_error *err) {
    if (!gk_migration_has_doubts(m) || m->request.options.no_trial)
        return GK_OK;
    /* What 1,024 tokens cost a 7B model. */
    double affordable = LEAST_BUDGET * 6e9 / (double)GK_MAX(gk_plan_parameters(m->plan), 1);
    trial t = {.migration = m, .budget = budget ? budget : (int)fmin(fmax(affordable, LEAST_BUDGET), MOST_BUDGET)};
    gk_error why;
    gk_status status = hold(&t, &why);
    gk_trial_runner_free(t.runner);
    free(t.entrants);
    if (status == GK_ERR_UNSUPPORTED) {
        gk_plan_note(m->plan, "its settings could not be tried, since %s", gk_error_cause(&why, m->plan->path));
        m->request.options.no_trial = true;
        return gk_arena_check(&m->plan->arena, err);
    }
    if (status != GK_OK && err)
        *err = why;
    return status;
}
