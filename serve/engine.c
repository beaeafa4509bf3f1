#include "serve/engine.h"

#include <stdlib.h>
#include <time.h>

#include "base/system.h"

enum {
    SHARED_PROMPT_TOKENS = 64, /* In a pass that replies are waiting for. */
    SCORED_TOKENS = 32,        /* Of a prompt whose every token wants logits. */
    STACK_BYTES = 8 << 20,
};

typedef struct slot {
    gk_context *context;
    gk_job *job; /* NULL if it is free. */
    gk_choice *choice;
    uint64_t ticket; /* When it was last taken. */
    size_t done;     /* Tokens of the prompt, or texts to embed. */
    gk_token next;   /* The token last chosen. */
} slot;

struct gk_engine {
    gk_arena arena;
    const gk_model *model;
    slot *slots, **order; /* The second has those at work, oldest first. */
    int slot_count, busy;
    gk_sequence *sequences;
    slot **owners;
    float *logits;
    uint64_t tickets;
    bool started;
    pthread_t thread;

    pthread_mutex_t lock; /* Guards what follows, and the jobs. */
    pthread_cond_t work;
    gk_job *waiting;
    gk_engine_counts counts;
    bool stopping;
};

/* ---- Slots. All of this runs under the lock. */

static void tell(gk_job *job) {
    job->news++;
    pthread_cond_broadcast(&job->changed);
}

static bool scores_prompt(const gk_request *r) {
    return r->echo && r->top_logprobs >= 0;
}

/* The prompt's last token must give logits. */
static size_t common_start(const slot *s, const gk_choice *c) {
    size_t held, same = 0;
    const gk_token *tokens = gk_context_tokens(s->context, &held);
    if (c->request->no_reuse || scores_prompt(c->request) || c->request->kind == GK_REQUEST_EMBEDDING)
        return 0;
    while (same < held && same + 1 < c->prompt.count && tokens[same] == c->prompt.tokens[same])
        same++;
    return same;
}

/* The slot that has most of the prompt. But a few common tokens are not worth another conversation's whole cache, so
 * then it is the one that has been free for longest. */
static slot *choose_slot(const gk_engine *e, const gk_choice *c) {
    slot *oldest = NULL, *nearest = NULL;
    for (slot *s = e->slots; s < e->slots + e->slot_count; s++) {
        if (s->job)
            continue;
        oldest = !oldest || s->ticket < oldest->ticket ? s : oldest;
        nearest = !nearest || common_start(s, c) > common_start(nearest, c) ? s : nearest;
    }
    return nearest && 4 * common_start(nearest, c) >= c->prompt.count ? nearest : oldest;
}

/* A job with more choices goes to the back of the queue after each, so that it does not keep others out. */
static void admit(gk_engine *e) {
    for (slot *s; e->waiting && (s = choose_slot(e, &e->waiting->choices[e->waiting->admitted]));) {
        gk_job *job = e->waiting, **end = &e->waiting;
        gk_choice *c = &job->choices[job->admitted++];
        *s = (slot){s->context, job, c, ++e->tickets, gk_context_reuse(s->context, common_start(s, c))};
        e->counts.reused_tokens += c->reused = s->done;
        e->order[e->busy++] = s;
        job->running++;
        e->waiting = job->next;
        job->next = NULL;
        while (*end)
            end = &(*end)->next;
        *end = job->admitted < job->count ? job : NULL;
    }
}

static void release_ended(gk_engine *e) {
    int kept = 0;
    for (int i = 0; i < e->busy; i++) {
        slot *s = e->order[i];
        if (s->choice->ending == GK_ENDING_NONE && !s->job->cancelled) {
            e->order[kept++] = s;
            continue;
        }
        gk_sampler_free(s->choice->sampler);
        s->choice->sampler = NULL;
        s->job->running--;
        tell(s->job);
        s->job = NULL;
    }
    e->busy = kept;
}

/* ---- A pass. It takes the lock only to publish results. */

static void end_slot(gk_engine *e, slot *s, gk_ending ending, const gk_error *err) {
    pthread_mutex_lock(&e->lock);
    if (err)
        s->choice->err = *err;
    gk_choice_end(s->choice, ending);
    pthread_mutex_unlock(&e->lock);
    if (err)
        gk_context_truncate(s->context, 0);
}

static void choose(gk_engine *e, slot *s, const float *logits) {
    gk_choice *c = s->choice;
    const gk_request *r = c->request;
    size_t count;
    const gk_token *history = gk_context_tokens(s->context, &count);
    gk_scored scores[1 + GK_MOST_TOP_LOGPROBS];
    gk_error err;
    if (r->max_tokens == 0) {
        end_slot(e, s, GK_ENDING_LENGTH, NULL);
        return;
    }
    if (gk_choice_sample(c, logits, history, count, &s->next, &err) != GK_OK) {
        end_slot(e, s, GK_ENDING_FAILED, &err);
        return;
    }
    if (r->top_logprobs >= 0)
        gk_choice_score(c, logits, s->next, scores);
    pthread_mutex_lock(&e->lock);
    if (r->top_logprobs >= 0)
        gk_choice_add_scores(c, scores);
    gk_choice_add(c, s->next);
    if (c->ending == GK_ENDING_NONE &&
        ((int64_t)c->generated == r->max_tokens || count + 1 >= (size_t)gk_context_length(s->context)))
        gk_choice_end(c, GK_ENDING_LENGTH);
    e->counts.generated_tokens++;
    if (r->stream)
        tell(s->job);
    pthread_mutex_unlock(&e->lock);
}

static size_t score_prompt(gk_engine *e, slot *s) {
    gk_choice *c = s->choice;
    size_t count = GK_MIN(c->prompt.count - s->done, (size_t)SCORED_TOKENS),
           vocab = (size_t)gk_model_vocab_size(e->model);
    gk_error err;
    if (gk_context_eval_all(s->context, c->prompt.tokens + s->done, count, e->logits, &err) != GK_OK) {
        end_slot(e, s, GK_ENDING_FAILED, &err);
        return count;
    }
    for (size_t i = 0; i < count && ++s->done < c->prompt.count; i++) {
        gk_scored scores[1 + GK_MOST_TOP_LOGPROBS];
        gk_choice_score(c, e->logits + i * vocab, c->prompt.tokens[s->done], scores);
        pthread_mutex_lock(&e->lock);
        gk_choice_add_scores(c, scores);
        pthread_mutex_unlock(&e->lock);
    }
    if (s->done == c->prompt.count)
        choose(e, s, e->logits + (count - 1) * vocab);
    return count;
}

/* Whole texts, at least one. */
static size_t embed(gk_engine *e, slot *s, size_t budget) {
    const gk_request *r = &s->job->request;
    size_t first = s->done, tokens = 0;
    do
        tokens += r->prompts[s->done++].count;
    while (s->done < r->prompt_count && tokens + r->prompts[s->done].count <= budget);
    gk_error err;
    float *vectors = s->job->vectors + first * (size_t)gk_model_embedding_size(e->model);
    if (gk_context_embed(s->context, r->texts + first, s->done - first, vectors, &err) != GK_OK)
        end_slot(e, s, GK_ENDING_FAILED, &err);
    else if (s->done == r->prompt_count)
        end_slot(e, s, GK_ENDING_STOP, NULL);
    return tokens;
}

/* A recurrent state can only go back to where a pass began, and a template rewrites the end of a prompt. */
static size_t prompt_part(const gk_engine *e, const slot *s, size_t budget) {
    size_t left = s->choice->prompt.count - s->done;
    return GK_MIN(budget, e->model->program.needs & GK_FEATURE_RECURRENCE && left > GK_PROMPT_TAIL
                              ? left - GK_PROMPT_TAIL
                              : left);
}

/* Returns the tokens of prompts that it took in. */
static size_t run_pass(gk_engine *e) {
    size_t count = 0, used = 0;
    for (int i = 0; i < e->busy; i++)
        if (e->order[i]->choice->generated > 0) {
            e->sequences[count] = (gk_sequence){e->order[i]->context, &e->order[i]->next, 1};
            e->owners[count++] = e->order[i];
        }
    size_t batch = (size_t)gk_context_capacity(e->slots->context)->batch;
    size_t budget = count ? GK_MIN((size_t)SHARED_PROMPT_TOKENS, batch) : batch;
    for (int i = 0; i < e->busy && used < budget; i++) {
        slot *s = e->order[i];
        if (s->choice->generated > 0)
            continue;
        if (s->job->vectors || scores_prompt(&s->job->request)) {
            used += s->job->vectors ? embed(e, s, budget - used) : score_prompt(e, s);
            continue;
        }
        size_t part = prompt_part(e, s, budget - used);
        e->sequences[count] = (gk_sequence){s->context, s->choice->prompt.tokens + s->done, part};
        e->owners[count++] = s;
        s->done += part;
        used += part;
        budget =
            s->done == s->choice->prompt.count ? GK_MIN(budget, GK_MAX(used, (size_t)SHARED_PROMPT_TOKENS)) : budget;
    }
    gk_error err;
    bool failed = gk_context_eval_many(e->sequences, count, &err) != GK_OK;
    for (size_t i = 0; i < count; i++)
        if (failed)
            end_slot(e, e->owners[i], GK_ENDING_FAILED, &err);
        else if (e->owners[i]->done == e->owners[i]->choice->prompt.count)
            choose(e, e->owners[i], e->sequences[i].logits);
    return used;
}

static void *run(void *engine) {
    gk_engine *e = engine;
    pthread_mutex_lock(&e->lock);
    while (!e->stopping) {
        release_ended(e);
        admit(e);
        if (e->busy == 0) {
            pthread_cond_wait(&e->work, &e->lock);
            continue;
        }
        pthread_mutex_unlock(&e->lock);
        size_t used = run_pass(e);
        pthread_mutex_lock(&e->lock);
        e->counts.prompt_tokens += used;
        e->counts.passes++;
    }
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

/* ---- The engine */

static gk_status make_slots(gk_engine *e, const gk_context_options *options, gk_error *err) {
    uint64_t cache = gk_model_cache_bytes(e->model, gk_context_capacity(e->slots->context));
    if (e->model->gpu_layers == 0 && cache > gk_usable_memory() / (uint64_t)e->slot_count)
        return gk_fail(
            err, GK_ERR_MEMORY,
            "%s: %d contexts with %s of cache each do not fit in memory; use fewer, or a shorter context length",
            e->model->plan->path, e->slot_count, gk_format_bytes(cache).text);
    for (int i = 1; i < e->slot_count; i++)
        GK_TRY(gk_context_create(e->model, options, &e->slots[i].context, err));
    return GK_OK;
}

gk_status gk_engine_create(gk_context **first, const gk_context_options *options, int slots, gk_engine **out,
                           gk_error *err) {
    gk_engine *e = *out = malloc(sizeof *e);
    if (!e)
        return gk_fail_memory(err);
    *e = (gk_engine){.model = gk_context_model(*first), .lock = PTHREAD_MUTEX_INITIALIZER};
    if (pthread_cond_init(&e->work, NULL) != 0) {
        free(e);
        *out = NULL;
        return gk_fail_memory(err);
    }
    e->slots = GK_NEW(&e->arena, slot, (size_t)slots);
    e->order = GK_NEW(&e->arena, slot *, (size_t)slots);
    e->owners = GK_NEW(&e->arena, slot *, (size_t)slots);
    e->sequences = GK_NEW(&e->arena, gk_sequence, (size_t)slots);
    e->logits = GK_NEW(&e->arena, float, (size_t)SCORED_TOKENS * e->model->hparams.vocab);
    GK_TRY(gk_arena_check(&e->arena, err));
    e->slot_count = slots;
    e->slots->context = *first;
    *first = NULL;
    GK_TRY(make_slots(e, options, err));
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return gk_fail_memory(err);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    e->started = pthread_create(&e->thread, &attributes, run, e) == 0;
    pthread_attr_destroy(&attributes);
    return e->started ? GK_OK : gk_fail_memory(err);
}

void gk_engine_free(gk_engine *e) {
    if (!e)
        return;
    pthread_mutex_lock(&e->lock);
    e->stopping = true;
    pthread_cond_signal(&e->work);
    pthread_mutex_unlock(&e->lock);
    if (e->started)
        pthread_join(e->thread, NULL);
    for (int i = 0; i < e->slot_count; i++)
        gk_context_free(e->slots[i].context);
    pthread_cond_destroy(&e->work);
    gk_arena_free(&e->arena);
    free(e);
}

static uint64_t count_waiting(const gk_engine *e) {
    uint64_t count = 0;
    for (const gk_job *job = e->waiting; job; job = job->next)
        count++;
    return count;
}

gk_engine_counts gk_engine_count(gk_engine *e) {
    pthread_mutex_lock(&e->lock);
    gk_engine_counts counts = e->counts;
    counts.running = (uint64_t)e->busy;
    counts.waiting = count_waiting(e);
    pthread_mutex_unlock(&e->lock);
    return counts;
}

/* ---- Jobs */

gk_status gk_job_submit(gk_engine *e, gk_job *job, int most_waiting, gk_error *err) {
    gk_request *r = &job->request;
    bool embeds = r->kind == GK_REQUEST_EMBEDDING;
    int count = embeds ? 1 : (int)r->prompt_count * r->copies;
    job->choices = GK_NEW(&r->arena, gk_choice, (size_t)count);
    job->vectors = embeds ? GK_NEW(&r->arena, float, r->prompt_count *(size_t)gk_model_embedding_size(e->model)) : NULL;
    GK_TRY(gk_arena_check(&r->arena, err));
    for (; job->count < count; job->count++)
        job->choices[job->count] = gk_choice_start(r, e->model, job->count);
    if (pthread_cond_init(&job->changed, NULL) != 0)
        return gk_fail_memory(err);
    job->engine = e;
    pthread_mutex_lock(&e->lock);
    gk_job **end = &e->waiting;
    while (*end)
        end = &(*end)->next;
    bool full = (int64_t)count_waiting(e) + e->busy >= (int64_t)most_waiting + e->slot_count;
    *end = full ? NULL : job;
    pthread_cond_signal(&e->work);
    pthread_mutex_unlock(&e->lock);
    return full ? gk_fail(err, GK_ERR_LIMIT, "%d requests are waiting already; try again soon", most_waiting) : GK_OK;
}

void gk_job_lock(gk_job *job, uint64_t *seen, double seconds) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    int64_t nanoseconds = end.tv_nsec + (int64_t)(seconds * 1e9);
    end = (struct timespec){end.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_mutex_lock(&job->engine->lock);
    if (job->news == *seen)
        pthread_cond_timedwait(&job->changed, &job->engine->lock, &end);
    *seen = job->news;
}

void gk_job_unlock(gk_job *job) {
    pthread_mutex_unlock(&job->engine->lock);
}

void gk_job_free(gk_job *job) {
    if (job->engine) {
        pthread_mutex_lock(&job->engine->lock);
        job->cancelled = true;
        gk_job **link = &job->engine->waiting;
        while (*link && *link != job)
            link = &(*link)->next;
        *link = *link ? job->next : NULL;
        while (job->running > 0)
            pthread_cond_wait(&job->changed, &job->engine->lock);
        pthread_mutex_unlock(&job->engine->lock);
        pthread_cond_destroy(&job->changed);
    }
    for (int i = 0; i < job->count; i++)
        gk_choice_free(&job->choices[i]);
    gk_request_free(&job->request);
}
