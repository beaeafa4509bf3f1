#include "runtime/draft.h"

#include <math.h>
#include <stdlib.h>

#include "base/system.h"
#include "runtime/context_parts.h"
#include "text/tokenizer.h"

enum {
    LONGEST_MATCH = 32,
    COPYING = 5,      /* A match this long is taken for a copy, */
    SMALL_CHANGE = 8, /* which is likely to go on after a change of up to so many tokens. */
    GRADES = 7,       /* Of evidence for a guess: the length of the match behind it, or the small model's confidence. */
    MOST_PADDING = 512, /* Tokens by which two sizes of one family's vocabulary may differ. */
};

/* Until the text shows better: how often a guess of each grade is right, and costs as shares of a single token's pass.
 */
static const float first_odds[GRADES] = {0.15f, 0.3f, 0.45f, 0.55f, 0.7f, 0.85f, 0.95f};
static const double first_check_cost = 0.25, first_guess_cost = 0.1;

struct gk_drafter {
    const gk_model *small;
    gk_context *small_context;
    int longest;

    gk_token tokens[1 + GK_LONGEST_DRAFT]; /* The token that was chosen, and then the guesses. */
    int grades[1 + GK_LONGEST_DRAFT];
    int guessed, judged;  /* Guesses are judged even if they were not worth checking, so learning costs nothing. */
    int source, count;    /* If the guesses copy the text: from where, and to where. */
    int copied, copy_end; /* Where the last copy stopped, in the same two places. */
    float right[GRADES], tried[GRADES];

    double pass_seconds, check_cost, guess_cost;
};

static gk_status check_small_model(const gk_model *model, const gk_model *small, gk_error *err) {
    GK_TRY(gk_check_predicts(small, err));
    const gk_vocab *ours = &model->tokenizer->vocab, *theirs = &small->tokenizer->vocab;
    size_t shared = GK_MIN(ours->count, theirs->count), same = 0;
    for (size_t i = 0; i < shared; i++)
        same += gk_str_equal(ours->tokens[i], theirs->tokens[i]);
    if (GK_MAX(ours->count, theirs->count) - same > GK_MIN(MOST_PADDING, shared / 8))
        return gk_fail(
            err, GK_ERR_FORMAT,
            "%s: its vocabulary is not that of %s, so it cannot draft for it; use a small model of the same family",
            small->plan->path, model->plan->path);
    return GK_OK;
}

gk_status gk_drafter_create(const gk_context *target, const gk_model *small, int longest, gk_drafter **out,
                            gk_error *err) {
    *out = NULL;
    GK_TRY(small ? check_small_model(target->model, small, err) : GK_OK);
    gk_drafter *d = malloc(sizeof *d);
    if (!d)
        return gk_fail_memory(err);
    *d = (gk_drafter){.small = small,
                      .longest = GK_MIN(GK_MIN(longest, GK_LONGEST_DRAFT), target->capacity.outputs - 1),
                      .check_cost = first_check_cost,
                      .guess_cost = small ? first_guess_cost : 0};
    for (int i = 0; i < GRADES; i++)
        d->right[i] = first_odds[i] * (d->tried[i] = 4);
    *out = d;
    return GK_OK;
}

void gk_drafter_free(gk_drafter *d) {
    if (d)
        gk_context_free(d->small_context);
    free(d);
}

void gk_drafter_learn(gk_drafter *d, gk_token token) {
    if (d->judged >= d->guessed)
        return;
    int grade = d->grades[++d->judged];
    bool right = d->tokens[d->judged] == token;
    d->right[grade] = d->right[grade] * 0.97f + (float)right;
    d->tried[grade] = d->tried[grade] * 0.97f + 1;
    d->guessed = right ? d->guessed : 0;
    if (right && d->source) {
        d->copied = d->source + d->judged;
        d->copy_end = d->count + d->judged;
    }
}

/* ---- What is worth checking */

static double odds_of(const gk_drafter *d, int grade) {
    return d->right[grade] / d->tried[grade];
}

/* The first guess costs more than the others, since a batch has a fixed cost. */
static double check_units(int count) {
    return count ? count + 0.5 : 0;
}

/* A draft as it grows. */
typedef struct outlook {
    int count;
    double all_right, tokens;
} outlook;

static outlook extend(outlook draft, double odds) {
    return (outlook){draft.count + 1, draft.all_right * odds, draft.tokens + draft.all_right * odds};
}

/* Tokens for the time of one pass. After a wrong guess, a recurrent state takes the right ones in again. */
static double speed_of(const gk_drafter *d, const gk_context *context, outlook draft, double guess_cost) {
    double again = context->rewind.recurrent ? (1 - draft.all_right) * (1 + d->check_cost * draft.tokens) : 0;
    return draft.tokens / (1 + d->check_cost * check_units(draft.count) + guess_cost * draft.count + again);
}

static int worth_checking(const gk_drafter *d, const gk_context *context) {
    int best = 0;
    double fastest = 1.05; /* The estimates are not good enough to take a smaller gain. */
    for (outlook draft = {0, 1, 1}; draft.count < d->guessed;) {
        draft = extend(draft, odds_of(d, d->grades[draft.count + 1]));
        double speed = speed_of(d, context, draft, 0);
        best = speed > fastest ? draft.count : best;
        fastest = GK_MAX(fastest, speed);
    }
    return best;
}

static void approach(double *estimate, double sample, double rate) {
    *estimate += (sample - *estimate) * rate;
}

/* Costs drift back to the first ones while nothing is drafted, so that a busy moment does not end drafting for good. */
static void time_pass(gk_drafter *d, int checked, double seconds) {
    if (checked == 0) {
        approach(&d->pass_seconds, seconds, d->pass_seconds == 0 || seconds < d->pass_seconds / 2 ? 1 : 0.1);
        approach(&d->check_cost, first_check_cost, 0.002);
        approach(&d->guess_cost, d->small ? first_guess_cost : 0, 0.002);
    } else if (d->pass_seconds > 0) {
        approach(&d->check_cost, GK_MAX(0.02, GK_MIN(1, (seconds / d->pass_seconds - 1) / check_units(checked))), 0.15);
    }
}

/* ---- Guessing from earlier text */

static int grade_of_match(int length) {
    return length <= 4 ? length - 1 : length < 8 ? 4 : length < 16 ? 5 : 6;
}

/* What followed the longest earlier match of the text's end, and of those the latest. */
static void guess_from_text(gk_drafter *d, const gk_token *text, int count, int most) {
    int longest = 0, next = 0;
    for (int end = count - 1; end >= 0 && longest < LONGEST_MATCH; end--) {
        int length = text[end] == d->tokens[0];
        while (length && length <= end && length < LONGEST_MATCH && text[end - length] == text[count - length])
            length++;
        if (length && end >= d->copied && end - d->copied <= SMALL_CHANGE && count - d->copy_end <= SMALL_CHANGE)
            length += COPYING;
        next = length > longest ? end + 1 : next;
        longest = GK_MAX(longest, length);
    }
    d->source = longest >= COPYING ? next : 0;
    d->count = count + 1;
    for (; longest && d->guessed < most; next++) { /* A short period runs on into the guesses themselves. */
        d->grades[d->guessed + 1] = grade_of_match(longest + d->guessed);
        d->tokens[d->guessed + 1] = next < count ? text[next] : d->tokens[next - count];
        d->guessed++;
    }
}

/* ---- Guessing with a small model */

/* Gives it the text that it lacks. *ready is false if it cannot hold that, or does not know a token. */
static gk_status catch_up(gk_drafter *d, const gk_context *target, bool *ready, gk_error *err) {
    const gk_capacity *capacity = &target->capacity;
    gk_context_options options = {.length = (int)gk_context_length_for(&d->small->hparams, (uint64_t)capacity->context),
                                  .threads = capacity->threads};
    if (!d->small_context || gk_context_length(d->small_context) != options.length) {
        gk_context_free(d->small_context);
        GK_TRY(gk_context_create(d->small, &options, &d->small_context, err));
    }
    gk_context *small = d->small_context;
    size_t same = 0;
    while (same < small->count && same < target->count && small->tokens[same] == target->tokens[same])
        same++;
    gk_context_truncate(small, same);
    *ready = gk_context_check_tokens(small, target->tokens + same, target->count - same, NULL) == GK_OK;
    GK_TRY(*ready ? gk_context_eval(small, target->tokens + same, target->count - same, NULL, err) : GK_OK);
    GK_TRY(gk_context_catch_up(small, err));
    gk_rewind_save_for_draft(&small->rewind);
    return GK_OK;
}

static int grade_of_likeliest(const float *logits, uint32_t count, gk_token *token) {
    static const float bounds[GRADES - 1] = {0.2f, 0.35f, 0.5f, 0.65f, 0.8f, 0.95f};
    float total = 0;
    int grade = 0;
    *token = 0;
    for (uint32_t i = 1; i < count; i++)
        *token = logits[i] > logits[*token] ? (gk_token)i : *token;
    for (uint32_t i = 0; i < count; i++)
        total += logits[i] > logits[*token] - 12 ? expf(logits[i] - logits[*token]) : 0;
    while (grade < GRADES - 1 && 1 / total > bounds[grade])
        grade++;
    return grade;
}

/* Goes on while one more guess of a good grade would raise the speed. */
static gk_status guess_with_model(gk_drafter *d, const gk_context *target, int most, gk_error *err) {
    uint32_t vocab = GK_MIN(d->small->hparams.vocab, target->model->hparams.vocab);
    bool ready = false;
    for (outlook draft = {0, 1, 1}; draft.count < most; draft = extend(draft, odds_of(d, d->grades[d->guessed]))) {
        outlook hoped = extend(draft, GK_MAX(odds_of(d, GRADES - 2), first_odds[GRADES - 3]));
        if (speed_of(d, target, hoped, d->guess_cost) <= speed_of(d, target, draft, d->guess_cost))
            break;
        GK_TRY(ready ? GK_OK : catch_up(d, target, &ready, err));
        if (!ready || gk_context_check_tokens(d->small_context, &d->tokens[d->guessed], 1, NULL) != GK_OK)
            break;
        const float *logits;
        double start = gk_seconds();
        GK_TRY(gk_context_eval(d->small_context, &d->tokens[d->guessed], 1, &logits, err));
        d->guessed++;
        d->grades[d->guessed] = grade_of_likeliest(logits, vocab, &d->tokens[d->guessed]);
        if (d->pass_seconds > 0)
            approach(&d->guess_cost, GK_MIN(1, (gk_seconds() - start) / d->pass_seconds), 0.1);
    }
    return GK_OK;
}

/* ---- Checking */

gk_status gk_drafter_eval(gk_drafter *d, gk_context *context, gk_token token, size_t room, size_t *ahead,
                          gk_error *err) {
    int most = (int)GK_MIN(room, (size_t)d->longest);
    d->tokens[0] = token;
    d->guessed = d->judged = 0;
    if (d->small) /* Costs are shares of a plain pass, so one comes first: good guesses would leave no room for it. */
        GK_TRY(guess_with_model(d, context, d->pass_seconds > 0 ? most : 0, err));
    else
        guess_from_text(d, context->tokens, (int)context->count, most);
    int count = worth_checking(d, context);
    GK_TRY(gk_context_catch_up(context, err));
    double start = gk_seconds();
    int rows;
    if (count > 0)
        gk_rewind_save_for_draft(&context->rewind);
    GK_TRY(gk_context_advance(context, d->tokens, 1 + count, 0, NULL, err));
    GK_TRY(gk_context_run_slice(context, 0, 1 + count, &rows, err));
    time_pass(d, count, gk_seconds() - start);
    *ahead = (size_t)count;
    return GK_OK;
}
