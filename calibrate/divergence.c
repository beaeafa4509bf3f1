/* KL divergence, top-token agreement and paired perplexity, from one slice of logits at a time. */
#include "calibrate/divergence.h"

#include <math.h>
#include <stdlib.h>

#include "base/parallel.h"

typedef struct verdict {
    float loss, kl;
    bool same_top;
} verdict;

/* A row of logits, as a distribution. */
typedef struct summary {
    double log_total;
    int64_t top;
} summary;

typedef struct comparison {
    gk_arena arena;
    gk_context *const *contexts;
    int count, threads, slice;
    int64_t vocab, positions, done;
    verdict *verdicts;                   /* By model, then position. */
    float *base, *probabilities, *other; /* A slice each: the base's logits and probabilities, and another's logits. */
    summary *summaries;                  /* Of the base's slice. */
} comparison;

/* Also fills `probabilities`, unless it is NULL. */
static summary summarize(const float *logits, int64_t count, float *probabilities) {
    int64_t top = 0;
    for (int64_t i = 1; i < count; i++)
        if (logits[i] > logits[top])
            top = i;
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        float weight = expf(logits[i] - logits[top]);
        total += weight;
        if (probabilities)
            probabilities[i] = weight;
    }
    for (int64_t i = 0; probabilities && i < count; i++)
        probabilities[i] *= (float)(1 / total);
    return (summary){log(total) + logits[top], top};
}

static verdict judge(const comparison *c, int64_t row, gk_token target) {
    const float *base = c->base + row * c->vocab, *probabilities = c->probabilities + row * c->vocab;
    const float *other = c->other + row * c->vocab;
    summary own = summarize(other, c->vocab, NULL);
    double shift = own.log_total - c->summaries[row].log_total, kl = 0;
#pragma omp simd reduction(+ : kl)
    for (int64_t i = 0; i < c->vocab; i++)
        kl += probabilities[i] * ((double)base[i] - other[i] + shift);
    return (verdict){(float)(own.log_total - other[target]), (float)GK_MAX(kl, 0), own.top == c->summaries[row].top};
}

typedef struct slice_job {
    const comparison *c;
    const gk_token *targets;
    int model;
} slice_job;

/* The base comes first, since the others are judged against it. */
static void judge_row(void *state, int64_t row, int worker) {
    (void)worker;
    const slice_job *job = state;
    const comparison *c = job->c;
    verdict *result = &c->verdicts[job->model * c->positions + c->done + row];
    if (job->model > 0) {
        *result = judge(c, row, job->targets[row]);
        return;
    }
    const float *logits = c->base + row * c->vocab;
    c->summaries[row] = summarize(logits, c->vocab, c->probabilities + row * c->vocab);
    *result = (verdict){(float)(c->summaries[row].log_total - logits[job->targets[row]]), 0, true};
}

static gk_status compare_slice(comparison *c, int first, int rows, const gk_token *targets, gk_error *err) {
    for (int model = 0; model < c->count; model++) {
        GK_TRY(gk_context_logits(c->contexts[model], first, rows, model == 0 ? c->base : c->other, err));
        gk_parallel_for(c->threads, rows, judge_row, &(slice_job){c, targets, model});
    }
    c->done += rows;
    return GK_OK;
}

static gk_status compare_chunk(comparison *c, const gk_corpus *corpus, int chunk, int batch, gk_error *err) {
    for (int position = 0; position < corpus->chunk_size; position += batch) {
        int count = GK_MIN(batch, corpus->chunk_size - position), first = 0, scored = 0;
        for (int model = 0; model < c->count; model++)
            GK_TRY(gk_corpus_advance(corpus, chunk, position, count, c->contexts[model], &first, &scored, err));
        for (int at = first; at < first + scored; at += c->slice)
            GK_TRY(compare_slice(c, at, GK_MIN(c->slice, first + scored - at),
                                 gk_corpus_chunk(corpus, chunk) + position + at + 1, err));
    }
    return GK_OK;
}

static int by_divergence(const void *a, const void *b) {
    float x = ((const verdict *)a)->kl, y = ((const verdict *)b)->kl;
    return (x > y) - (x < y);
}

/* Sorts `own`, so the base comes last. */
static gk_divergence conclude(verdict *own, const verdict *base, int64_t count) {
    gk_mean loss = {0}, base_loss = {0}, kl = {0}, same_top = {0}, change = {0};
    for (int64_t i = 0; i < count; i++) {
        gk_mean_add(&loss, own[i].loss);
        gk_mean_add(&base_loss, base[i].loss);
        gk_mean_add(&kl, own[i].kl);
        gk_mean_add(&same_top, own[i].same_top);
    }
    /* To first order, each position moves the difference of the perplexities by this much. */
    double perplexity = exp(loss.value), base_perplexity = exp(base_loss.value);
    for (int64_t i = 0; i < count; i++)
        gk_mean_add(&change, perplexity * own[i].loss - base_perplexity * base[i].loss);

    qsort(own, (size_t)count, sizeof *own, by_divergence);
    double rank = 0.99 * (double)(count - 1), below = own[(int64_t)rank].kl, above = own[(int64_t)ceil(rank)].kl;
    return (gk_divergence){.perplexity = perplexity,
                           .perplexity_error = perplexity * gk_mean_error(&loss),
                           .change = perplexity - base_perplexity,
                           .change_error = gk_mean_error(&change),
                           .kl = kl.value,
                           .kl_error = gk_mean_error(&kl),
                           .kl_p99 = below + (above - below) * (rank - floor(rank)),
                           .same_top = same_top.value};
}

/* The models must agree on what the text's tokens are. */
static gk_status check_model(const gk_context *context, const gk_model *base, const gk_corpus *corpus, gk_error *err) {
    const gk_model *model = gk_context_model(context);
    bool same = model->hparams.vocab == base->hparams.vocab;
    for (const gk_token *token = corpus->tokens; same && token < gk_corpus_chunk(corpus, corpus->chunk_count); token++)
        same = gk_str_equal(gk_token_text(model->tokenizer, *token), gk_token_text(base->tokenizer, *token));
    if (!same)
        return gk_fail(
            err, GK_ERR_UNSUPPORTED,
            "%s: its vocabulary is not that of %s; compare versions of one model, or compare their weights alone",
            model->plan->path, base->plan->path);
    if (gk_context_length(context) < corpus->chunk_size)
        return gk_fail(err, GK_ERR_LIMIT, "%s: it has too few positions; use a context length of %d", model->plan->path,
                       gk_context_length(context));
    return GK_OK;
}

static gk_status compare(comparison *c, const gk_corpus *corpus, const gk_progress *progress, gk_error *err) {
    int batch = corpus->chunk_size;
    for (int model = 0; model < c->count; model++) {
        GK_TRY(check_model(c->contexts[model], gk_context_model(c->contexts[0]), corpus, err));
        batch = GK_MIN(batch, gk_context_capacity(c->contexts[model])->batch);
    }
    c->verdicts = GK_NEW(&c->arena, verdict, (size_t)(c->count * c->positions));
    c->base = GK_NEW(&c->arena, float, (size_t)(c->slice * c->vocab));
    c->probabilities = GK_NEW(&c->arena, float, (size_t)(c->slice * c->vocab));
    c->other = GK_NEW(&c->arena, float, (size_t)(c->slice * c->vocab));
    c->summaries = GK_NEW(&c->arena, summary, (size_t)c->slice);
    GK_TRY(gk_arena_check(&c->arena, err));
    for (int chunk = 0; chunk < corpus->chunk_count; chunk++) {
        GK_TRY(gk_progress_report(progress, "comparing", (uint64_t)chunk, (uint64_t)corpus->chunk_count, err));
        GK_TRY(compare_chunk(c, corpus, chunk, batch, err));
    }
    return GK_OK;
}

gk_status gk_measure_divergence(gk_context *const *contexts, int count, const gk_corpus *corpus,
                                const gk_progress *progress, gk_divergence *results, gk_error *err) {
    const gk_capacity *capacity = gk_context_capacity(contexts[0]);
    comparison c = {.contexts = contexts,
                    .count = count,
                    .threads = capacity->threads,
                    .slice = capacity->outputs,
                    .vocab = gk_context_model(contexts[0])->hparams.vocab,
                    .positions = (int64_t)corpus->chunk_count * gk_corpus_scored_count(corpus)};
    gk_status status = compare(&c, corpus, progress, err);
    for (int model = count - 1; status == GK_OK && model >= 0; model--)
        results[model] = conclude(c.verdicts + model * c.positions, c.verdicts, c.positions);
    gk_arena_free(&c.arena);
    return status;
}
