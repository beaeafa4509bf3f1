/* Choosing the next token. By default only one pass touches the whole vocabulary: it picks the few candidates that the
 * later stages could keep, best first, and each stage then shortens that list. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "text/constraint.h"

enum { SCAN_BLOCK = 32, MIROSTAT_FIT_TOKENS = 100, REFUSED_SHARE = 32 };

typedef struct {
    gk_token token;
    float logit;
    float probability;
    float key; /* What a stage ranks by, if not the logit. */
} candidate;

struct gk_sampler {
    gk_arena arena;
    gk_sampler_options options;
    size_t vocab_size;
    float *adjusted;
    uint32_t *repeats; /* All zero between calls. */
    candidate *list;
    size_t count;
    uint64_t random;
    double max_surprise;       /* Mirostat's mu. */
    gk_constraint *constraint; /* NULL without a constraint. */
    bool stuck;                /* The constraint left no token to choose. */
};

gk_sampler_options gk_sampler_defaults(void) {
    return (gk_sampler_options){.repeat_last_n = 64,
                                .repeat_penalty = 1,
                                .top_k = 40,
                                .tail_free = 1,
                                .typical_p = 1,
                                .top_p = 0.95f,
                                .min_p = 0.05f,
                                .temperature = 0.8f,
                                .mirostat_tau = 5,
                                .mirostat_eta = 0.1f,
                                .xtc_threshold = 0.1f};
}

static gk_status check_options(int vocab_size, const gk_sampler_options *options, gk_error *err) {
    if (vocab_size <= 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "a sampler needs a vocabulary of at least one token");
    if (options->mirostat < 0 || options->mirostat > 2)
        return gk_fail(err, GK_ERR_ARGUMENT, "there is no Mirostat %d; choose 1, 2, or 0 for none", options->mirostat);
    for (size_t i = 0; i < options->bias_count; i++)
        if (options->biases[i].token < 0 || options->biases[i].token >= vocab_size)
            return gk_fail(err, GK_ERR_ARGUMENT, "there is no token %d to bias; ids run from 0 to %d",
                           options->biases[i].token, vocab_size - 1);
    return GK_OK;
}

gk_status gk_sampler_create(int vocab_size, const gk_sampler_options *options, gk_sampler **out, gk_error *err) {
    gk_sampler_options chosen = options ? *options : gk_sampler_defaults();
    *out = NULL;
    GK_TRY(check_options(vocab_size, &chosen, err));
    gk_sampler *s = malloc(sizeof *s);
    if (!s)
        return gk_fail_memory(err);
    *s = (gk_sampler){.options = chosen,
                      .vocab_size = (size_t)vocab_size,
                      .random = chosen.seed,
                      .max_surprise = 2 * chosen.mirostat_tau};
    if (chosen.bias_count > 0)
        s->options.biases = gk_arena_copy(&s->arena, chosen.biases, chosen.bias_count * sizeof *chosen.biases);
    s->adjusted = GK_NEW(&s->arena, float, s->vocab_size);
    s->repeats = GK_NEW(&s->arena, uint32_t, s->vocab_size);
    s->list = GK_NEW(&s->arena, candidate, s->vocab_size);
    if (s->arena.failed) {
        gk_sampler_free(s);
        return gk_fail_memory(err);
    }
    *out = s;
    return GK_OK;
}

void gk_sampler_free(gk_sampler *sampler) {
    if (!sampler)
        return;
    gk_constraint_free(sampler->constraint);
    gk_arena_free(&sampler->arena);
    free(sampler);
}

gk_status gk_sampler_constrain(gk_sampler *sampler, const gk_grammar *grammar, gk_error *err) {
    GK_REQUIRE(sampler);
    gk_constraint *constraint = NULL;
    if (grammar)
        GK_TRY(gk_constraint_create(grammar, sampler->vocab_size, &constraint, err));
    gk_constraint_free(sampler->constraint);
    sampler->constraint = constraint;
    sampler->stuck = false;
    return GK_OK;
}

gk_status gk_sampler_check(const gk_sampler *sampler, gk_error *err) {
    GK_REQUIRE(sampler);
    if (sampler->constraint)
        GK_TRY(gk_constraint_check(sampler->constraint, err));
    if (sampler->stuck)
        return gk_fail(
            err, GK_ERR_ARGUMENT,
            "the grammar or schema allows no token that the model can choose here; loosen it, or forbid fewer tokens");
    return GK_OK;
}

/* ---- Biases and penalties */

static void penalize(gk_sampler *s, const gk_token *recent, size_t count) {
    const gk_sampler_options *o = &s->options;
    float factor = o->repeat_penalty > 0 ? o->repeat_penalty : 1;
    for (size_t i = 0; i < count; i++)
        if ((size_t)recent[i] < s->vocab_size)
            s->repeats[recent[i]]++;
    for (size_t i = 0; i < count; i++) {
        if ((size_t)recent[i] >= s->vocab_size || s->repeats[recent[i]] == 0)
            continue;
        float *logit = &s->adjusted[recent[i]];
        *logit = *logit > 0 ? *logit / factor : *logit * factor;
        *logit -= (float)s->repeats[recent[i]] * o->frequency_penalty + o->presence_penalty;
        s->repeats[recent[i]] = 0;
    }
}

static const float *adjust(gk_sampler *s, const float *logits, const gk_token *history, size_t count) {
    const gk_sampler_options *o = &s->options;
    bool penalties = history && !o->mirostat && (o->repeat_penalty != 1 || o->frequency_penalty || o->presence_penalty);
    size_t recent = !penalties ? 0 : o->repeat_last_n < 0 ? count : GK_MIN(count, (size_t)o->repeat_last_n);
    if (recent == 0 && o->bias_count == 0)
        return logits;
    memcpy(s->adjusted, logits, s->vocab_size * sizeof *logits);
    for (size_t i = 0; i < o->bias_count; i++)
        s->adjusted[o->biases[i].token] += o->biases[i].bias;
    if (recent > 0)
        penalize(s, history + count - recent, recent);
    return s->adjusted;
}

/* ---- Picking candidates. NaN and minus infinity are never picked. */

static bool is_worse(candidate a, candidate b) {
    return (a.logit < b.logit) | ((a.logit == b.logit) & (a.token > b.token));
}

static int by_logit(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return is_worse(*a, *b) - is_worse(*b, *a);
}

static int by_key(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return a->key != b->key ? (a->key < b->key ? -1 : 1) : by_logit(a, b);
}

static void sort_by_logit(gk_sampler *s) {
    qsort(s->list, s->count, sizeof *s->list, by_logit);
}

/* Passes over the whole blocks from `at` on that hold nothing above the floor. */
static size_t skip_blocks(const float *logits, size_t at, size_t size, float floor) {
    typedef float four_floats __attribute__((vector_size(16)));
    typedef int64_t two_masks __attribute__((vector_size(16)));
    for (; at + SCAN_BLOCK <= size; at += SCAN_BLOCK) {
        two_masks above = {0};
#pragma GCC unroll 8
        for (size_t i = 0; i < SCAN_BLOCK; i += 4) {
            four_floats values;
            memcpy(&values, logits + at + i, sizeof values);
            above |= (two_masks)(values > floor);
        }
        if (above[0] | above[1])
            break;
    }
    return at;
}

/* Puts `item` at or below `at` in a heap whose top is the worst candidate. */
static void sift_down(candidate *heap, size_t count, size_t at, candidate item) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], item))
            break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

static void offer(gk_sampler *s, size_t count, candidate item) {
    if (s->count == count) {
        sift_down(s->list, count, 0, item);
        return;
    }
    s->list[s->count++] = item;
    for (size_t at = s->count == count ? count / 2 : 0; at-- > 0;)
        sift_down(s->list, count, at, s->list[at]);
}

/* The best `count` logits, in order. The worst so far is a floor that soon lets whole blocks be passed over. So a
 * `filter` that allows much is asked about few tokens; with one that allows little this gives up, and is false. */
static bool pick_best(gk_sampler *s, const float *logits, size_t count, gk_constraint *filter) {
    size_t refused = 0;
    float floor = -INFINITY;
    s->count = 0;
    for (size_t i = 0; (i = skip_blocks(logits, i, s->vocab_size, floor)) < s->vocab_size;) {
        for (size_t end = GK_MIN(i + SCAN_BLOCK, s->vocab_size); i < end; i++) {
            if (!(logits[i] > floor))
                continue;
            if (!filter || gk_constraint_allows(filter, (gk_token)i))
                offer(s, count, (candidate){.token = (gk_token)i, .logit = logits[i]});
            else if (++refused > s->vocab_size / REFUSED_SHARE)
                return false;
            floor = s->count == count ? s->list[0].logit : floor;
        }
    }
    sort_by_logit(s);
    return true;
}

/* The logits, with minus infinity for each token that the constraint does not allow. */
static const float *forbid(gk_sampler *s, const float *logits) {
    const uint64_t *mask = gk_constraint_mask(s->constraint);
    float none[64];
    for (size_t i = 0; i < GK_COUNT(none); i++)
        none[i] = -INFINITY;
    for (size_t at = 0; at < s->vocab_size; at += 64) {
        uint64_t allowed = mask ? mask[at / 64] : 0;
        size_t count = GK_MIN(s->vocab_size - at, 64);
        memmove(s->adjusted + at, allowed ? logits + at : none, count * sizeof *logits);
        for (uint64_t rest = allowed ? ~allowed << (64 - count) >> (64 - count) : 0; rest; rest &= rest - 1)
            s->adjusted[at + (size_t)__builtin_ctzll(rest)] = -INFINITY;
    }
    return s->adjusted;
}

/* How likely a token is beside the best one. */
static float weight(float logit, float best, float temperature) {
    return logit == best ? 1 : expf((logit - best) / temperature);
}

static double vocabulary_weight(const gk_sampler *s, const float *logits, float temperature) {
    double total = 0;
    for (size_t i = 0; i < s->vocab_size; i++)
        total += logits[i] > -INFINITY ? weight(logits[i], s->list[0].logit, temperature) : 0;
    return total;
}

/* To a list of just the best token, adds every other whose weight is at least `least`, in no order. */
static void pick_by_weight(gk_sampler *s, const float *logits, float temperature, double least) {
    float floor = least > 0 ? s->list[0].logit + temperature * (float)log(least) : -FLT_MAX;
    for (size_t i = 0; i < s->vocab_size; i++)
        if (logits[i] >= floor && (gk_token)i != s->list[0].token)
            s->list[s->count++] = (candidate){.token = (gk_token)i, .logit = logits[i]};
}

/* Sets probabilities as fractions of the weight `total`, or of the list's own if that is 0. */
static void normalize(gk_sampler *s, float temperature, double total) {
    double sum = 0;
    for (size_t i = 0; i < s->count; i++)
        sum += s->list[i].probability = weight(s->list[i].logit, s->list[0].logit, temperature);
    for (size_t i = 0; i < s->count; i++)
        s->list[i].probability /= (float)(total > 0 ? total : sum);
}

/* Uniform in [0, 1), by SplitMix64: a seed gives the same numbers on every machine. */
static double next_random(gk_sampler *s) {
    uint64_t bits = s->random += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

/* ---- Stages. Each keeps at least one candidate. */

/* Keeps the shortest head of the list whose probabilities reach `mass`. */
static void keep_mass(gk_sampler *s, double mass) {
    size_t count = 1;
    for (double sum = s->list[0].probability; count < s->count && sum < mass; count++)
        sum += s->list[count].probability;
    s->count = count;
}

/* The tail begins where the fraction `z` of the curvature of the sorted probabilities has been passed. */
static void keep_tail_free(gk_sampler *s, float z) {
    normalize(s, 1, 0);
    candidate *list = s->list;
    double total = 0, sum = 0;
    for (size_t i = 0; i + 2 < s->count; i++)
        total += list[i].key = fabsf(list[i].probability - 2 * list[i + 1].probability + list[i + 2].probability);
    for (size_t i = 0; i + 2 < s->count; i++) {
        sum += total > 1e-6 ? list[i].key / total : 1.0 / (double)(s->count - 2);
        if (sum > z && i > 0)
            s->count = i;
    }
}

/* Typical tokens are those whose surprise is nearest to the expected surprise. */
static void keep_typical(gk_sampler *s, float mass) {
    normalize(s, 1, 0);
    double entropy = 0;
    for (size_t i = 0; i < s->count && s->list[i].probability > 0; i++)
        entropy -= s->list[i].probability * logf(s->list[i].probability);
    for (size_t i = 0; i < s->count; i++)
        s->list[i].key = fabsf(logf(s->list[i].probability) + (float)entropy);
    qsort(s->list, s->count, sizeof *s->list, by_key);
    keep_mass(s, nextafter(mass, 2));
    sort_by_logit(s);
}

/* XTC: of the tokens that reach the threshold, only the least likely stays. */
static void exclude_top_choices(gk_sampler *s, float threshold) {
    sort_by_logit(s);
    normalize(s, 1, 0);
    size_t dropped = 0;
    while (dropped + 1 < s->count && s->list[dropped + 1].probability >= threshold)
        dropped++;
    s->count -= dropped;
    memmove(s->list, s->list + dropped, s->count * sizeof *s->list);
}

/* With no top-k, picks what top-p and min-p could keep. Gives the vocabulary's weight if top-p needs it. */
static double pick_without_top_k(gk_sampler *s, const float *logits) {
    const gk_sampler_options *o = &s->options;
    double total = o->top_p < 1 ? vocabulary_weight(s, logits, 1) : 0;
    /* A token below an equal part of what top-p leaves out cannot be among those that it keeps. */
    pick_by_weight(s, logits, 1, fmax(o->min_p, (1 - o->top_p) * total / (double)s->vocab_size));
    if (o->top_p < 1)
        sort_by_logit(s);
    return total;
}

static void keep_by_filters(gk_sampler *s, const float *logits) {
    const gk_sampler_options *o = &s->options;
    bool tail_free = o->tail_free < 1;
    bool typical = o->typical_p < 1;
    bool by_weight = o->top_k <= 0 && !tail_free && !typical;
    if (!s->constraint || o->top_k <= 0 || !pick_best(s, logits, (size_t)o->top_k, s->constraint)) {
        logits = s->constraint ? forbid(s, logits) : logits;
        pick_best(s, logits, by_weight ? 1 : o->top_k > 0 ? (size_t)o->top_k : s->vocab_size, NULL);
    }
    if (s->count == 0)
        return;
    double total = by_weight ? pick_without_top_k(s, logits) : 0;
    if (tail_free)
        keep_tail_free(s, o->tail_free);
    if (typical)
        keep_typical(s, o->typical_p);
    if (o->top_p < 1) {
        normalize(s, 1, total);
        keep_mass(s, o->top_p);
    }
    while (s->count > 1 && weight(s->list[s->count - 1].logit, s->list[0].logit, 1) < o->min_p)
        s->count--;
    if (o->xtc_probability > 0 && next_random(s) < o->xtc_probability)
        exclude_top_choices(s, o->xtc_threshold);
}

/* Mirostat 1 fits a Zipf law to the best tokens, and from it finds the top-k that gives the wanted surprise. */
static size_t zipf_top_k(const gk_sampler *s) {
    double products = 0, squares = 0;
    for (size_t i = 0; i + 1 < s->count; i++) {
        double delta = log((double)(i + 2) / (double)(i + 1));
        products += delta * (s->list[i].logit - s->list[i + 1].logit) / s->options.temperature;
        squares += delta * delta;
    }
    double exponent = products / squares, excess = exponent - 1, size = (double)s->vocab_size;
    double k = pow(excess * exp2(s->max_surprise) / (1 - pow(size, -excess)), 1 / exponent);
    return k >= 1 ? (size_t)fmin(k, size) : 1;
}

static void keep_by_mirostat(gk_sampler *s, const float *logits) {
    float temperature = s->options.temperature;
    pick_best(s, logits, s->options.mirostat == 1 ? MIROSTAT_FIT_TOKENS : 1, NULL);
    if (s->count == 0 || !(temperature > 0))
        return;
    if (s->options.mirostat == 1)
        pick_best(s, logits, zipf_top_k(s), NULL);
    else
        pick_by_weight(s, logits, temperature, exp2(-s->max_surprise) * vocabulary_weight(s, logits, temperature));
}

static gk_token draw(gk_sampler *s, const float *logits) {
    const gk_sampler_options *o = &s->options;
    if (o->mirostat)
        keep_by_mirostat(s, s->constraint ? forbid(s, logits) : logits);
    else
        keep_by_filters(s, logits);
    if (s->count == 0)
        return -1;
    if (!(o->temperature > 0))
        return s->list[0].token;

    normalize(s, o->temperature, 0);
    while (s->list[s->count - 1].probability == 0) /* Rounding must not land the draw on an impossible token. */
        s->count--;
    keep_mass(s, next_random(s));
    const candidate *chosen = &s->list[s->count - 1];
    if (o->mirostat)
        s->max_surprise -= o->mirostat_eta * (-log2f(chosen->probability) - o->mirostat_tau);
    return chosen->token;
}

gk_token gk_sample(gk_sampler *s, const float *logits, const gk_token *history, size_t history_count) {
    gk_token token = draw(s, adjust(s, logits, history, history_count));
    if (!s->constraint)
        return token;
    if (token < 0) /* A text that is whole and cannot go on ends, even if the biases forbid that. */
        token = gk_constraint_end(s->constraint);
    s->stuck = token < 0;
    if (token >= 0)
        gk_constraint_advance(s->constraint, token);
    return gk_constraint_check(s->constraint, NULL) == GK_OK ? token : -1;
}
