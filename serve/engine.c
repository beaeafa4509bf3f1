#include "serve/engine.h"

#include <stdlib.h>
#include <time.h>

#include "base/system.h"

enum {
    SHARED_PROMPT_TOKENS = 64, /* In a pass that replies are waiting for. */
    SCORED_TOKENS = 32,        /* Of a prompt whose every token wants logits. */
    STACK_BYTES = 8 << 20,
};

/* How long the next pass waits for what was set aside: this share of the last one's time, or the least seconds. */
static const double waiting_share = 0.25, least_wait = 0.001;

typedef struct slot {
    gk_engine *engine;
    gk_context *context;
    gk_job *job; /* NULL if it is free. */
    gk_choice choice;
    uint64_t ticket;   /* When it was last taken. */
    size_t start, end; /* The tokens of the prompt, or texts to embed, that were last taken in. */
    size_t held;       /* Tokens in the context before the pass. */
    const float *logits;

    /* Work whose length a client decides is set aside for another thread, and passes go on without the slot. */
    void (*task)(struct slot *s);
    pthread_t helper;
    uint64_t task_pass;
    bool task_done; /* Under the lock. */
} slot;

struct gk_engine {
    gk_arena arena;
    const gk_model *model;
    slot *slots, **order; /* The second has those at work, oldest first. */
    int slot_count, busy;
    gk_sequence *sequences;
    slot **owners;
    size_t enlisted; /* Of those two, for the pass. */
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

static bool start_thread(pthread_t *thread, void *(*work)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool started = pthread_create(thread, &attributes, work, argument) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

static void wait_at_most(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    int64_t nanoseconds = end.tv_nsec + (int64_t)(seconds * 1e9);
    end = (struct timespec){end.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(condition, lock, &end);
}

/* ---- Slots. All of this runs under the lock. */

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
    for (slot *s; e->waiting && (s = choose_slot(e, &e->waiting->posted[e->waiting->admitted]));) {
        gk_job *job = e->waiting, **end = &e->waiting;
        const gk_choice *c = &job->posted[job->admitted++];
        *s = (slot){e, s->context, job, *c, ++e->tickets, .end = gk_context_reuse(s->context, common_start(s, c))};
        e->counts.reused_tokens += s->choice.reused = s->end;
        e->order[e->busy++] = s;
        job->running++;
        e->waiting = job->next;
        job->next = NULL;
        while (*end)
            end = &(*end)->next;
        *end = job->admitted < job->count ? job : NULL;
    }
}

/* Returns whether the slot goes on. */
static bool post(gk_engine *e, slot *s) {
    gk_job *job = s->job;
    gk_choice *posted = &job->posted[s->choice.index];
    size_t before = posted->generated;
    gk_choice_update(posted, &s->choice);
    e->counts.generated_tokens += posted->generated - before;
    bool goes_on = !posted->ending && !job->cancelled;
    if (!goes_on || (job->request.stream && posted->generated > before)) {
        job->has_news = true;
        pthread_cond_broadcast(&job->changed);
    }
    if (!goes_on) {
        gk_choice_free(&s->choice);
        job->running--;
        s->job = NULL;
    }
    return goes_on;
}

/* Takes back the slots whose tasks are done, posts all results, and frees the slots that have ended. */
static void collect(gk_engine *e) {
    int kept = 0;
    for (int i = 0; i < e->busy; i++) {
        slot *s = e->order[i];
        if (s->task && s->task_done) {
            pthread_join(s->helper, NULL);
            s->task = NULL;
        }
        if (s->task || post(e, s))
            e->order[kept++] = s;
    }
    e->busy = kept;
}

/* ---- A pass, without the lock */

static void *help(void *owner) {
    slot *s = owner;
    s->task(s);
    pthread_mutex_lock(&s->engine->lock);
    s->task_done = true;
    pthread_cond_signal(&s->engine->work);
    pthread_mutex_unlock(&s->engine->lock);
    return NULL;
}

static void perform(slot *s, void (*task)(slot *s), bool aside) {
    s->task = task;
    s->task_done = false;
    s->task_pass = s->engine->counts.passes;
    if (aside && start_thread(&s->helper, help, s))
        return;
    s->task = NULL;
    task(s);
}

static void fail(slot *s, const gk_error *err) {
    gk_choice_end(&s->choice, GK_ENDING_FAILED, err);
    gk_context_truncate(s->context, 0);
}

static void advance(slot *s) {
    gk_choice_advance(&s->choice, s->context, s->logits);
}

static bool chooses_aside(const slot *s) {
    return s->job->request.grammar || s->job->request.strict;
}

/* The engine's logits serve every slot, so a last token whose logits go aside is left to the pass. */
static size_t left_to_score(const slot *s) {
    return scores_prompt(&s->job->request) ? s->choice.prompt.count - s->end - chooses_aside(s) : 0;
}

static void score_prompt(slot *s) {
    gk_choice *c = &s->choice;
    float *logits = s->engine->logits;
    gk_error err;
    if (gk_context_eval_all(s->context, c->prompt.tokens + s->start, s->end - s->start, logits, &err) != GK_OK)
        fail(s, &err);
    for (size_t at = s->start + 1; at <= s->end && !c->ending; at++, logits += gk_model_vocab_size(c->model))
        if (at < c->prompt.count)
            gk_choice_score(c, logits, c->prompt.tokens[at]);
        else
            gk_choice_advance(c, s->context, logits);
}

static void embed(slot *s) {
    const gk_request *r = &s->job->request;
    gk_error err;
    float *vectors = s->job->vectors + s->start * (size_t)gk_model_embedding_size(s->engine->model);
    if (gk_context_embed(s->context, r->texts + s->start, s->end - s->start, vectors, &err) != GK_OK)
        fail(s, &err);
    else if (s->end == r->prompt_count)
        gk_choice_end(&s->choice, GK_ENDING_STOP, NULL);
}

/* Whole texts, at least one. Returns their tokens. */
static size_t take_texts(slot *s, size_t budget) {
    const gk_request *r = &s->job->request;
    size_t tokens = 0;
    s->start = s->end;
    do
        tokens += r->prompts[s->end++].count;
    while (s->end < r->prompt_count && tokens + r->prompts[s->end].count <= budget);
    return tokens;
}

/* A recurrent state can only go back to where a pass began, and a template rewrites the end of a prompt. */
static size_t take_tokens(slot *s, size_t budget) {
    size_t left = s->choice.prompt.count - s->end;
    bool recurrent = s->engine->model->program.needs & GK_FEATURE_RECURRENCE;
    s->start = s->end;
    s->end += GK_MIN(budget, recurrent && left > GK_PROMPT_TAIL ? left - GK_PROMPT_TAIL : left);
    return s->end - s->start;
}

static void enlist(gk_engine *e, slot *s, const gk_token *tokens, size_t count) {
    gk_context_tokens(s->context, &s->held);
    e->sequences[e->enlisted] = (gk_sequence){s->context, tokens, count};
    e->owners[e->enlisted++] = s;
}

/* Returns how many tokens of prompts the pass takes in. */
static size_t take_prompts(gk_engine *e) {
    bool shared = e->enlisted > 0;
    size_t used = 0, batch = (size_t)gk_context_capacity(e->slots->context)->batch;
    size_t budget = shared ? GK_MIN((size_t)SHARED_PROMPT_TOKENS, batch) : batch;
    for (int i = 0; i < e->busy && used < budget; i++) {
        slot *s = e->order[i];
        if (s->task || s->choice.generated > 0)
            continue;
        const gk_prompt *prompt = &s->choice.prompt;
        if (s->job->vectors) {
            size_t tokens = take_texts(s, budget - used);
            perform(s, embed, shared && tokens > budget);
            used += tokens;
        } else if (left_to_score(s) > 0) {
            used += take_tokens(s, GK_MIN(left_to_score(s), (size_t)SCORED_TOKENS));
            score_prompt(s);
        } else {
            size_t part = take_tokens(s, budget - used);
            enlist(e, s, prompt->tokens + s->start, part);
            used += part;
            if (s->end == prompt->count)
                budget = GK_MIN(budget, GK_MAX(used, (size_t)SHARED_PROMPT_TOKENS));
        }
    }
    return used;
}

/* After a failure each sequence goes alone, so that only its cause fails. */
static void evaluate(gk_engine *e) {
    bool failed = gk_context_eval_many(e->sequences, e->enlisted, NULL) != GK_OK;
    for (size_t i = 0; i < e->enlisted; i++) {
        slot *s = e->owners[i];
        const gk_sequence *sequence = &e->sequences[i];
        bool chooses = s->end == s->choice.prompt.count;
        gk_error err;
        s->logits = sequence->logits;
        if (failed)
            gk_context_truncate(s->context, s->held);
        if (failed &&
            gk_context_eval(s->context, sequence->tokens, sequence->count, chooses ? &s->logits : NULL, &err) != GK_OK)
            fail(s, &err);
        else if (chooses)
            perform(s, advance, chooses_aside(s));
    }
}

/* Returns how many tokens of prompts it took in. */
static size_t run_pass(gk_engine *e) {
    e->enlisted = 0;
    for (int i = 0; i < e->busy; i++)
        if (!e->order[i]->task && e->order[i]->choice.generated > 0)
            enlist(e, e->order[i], &e->order[i]->choice.next, 1);
    size_t used = take_prompts(e);
    evaluate(e);
    return used;
}

static void *run(void *engine) {
    gk_engine *e = engine;
    pthread_mutex_lock(&e->lock);
    for (double deadline = 0; !e->stopping;) {
        collect(e);
        admit(e);
        bool ready = false, awaited = false;
        for (int i = 0; i < e->busy; i++) {
            ready |= !e->order[i]->task;
            awaited |= e->order[i]->task && e->order[i]->task_pass + 1 == e->counts.passes;
        }
        double start = gk_seconds();
        if (!ready) {
            pthread_cond_wait(&e->work, &e->lock);
        } else if (awaited && start < deadline) {
            wait_at_most(&e->work, &e->lock, deadline - start);
        } else {
            pthread_mutex_unlock(&e->lock);
            size_t used = run_pass(e);
            double end = gk_seconds();
            deadline = end + GK_MAX((end - start) * waiting_share, least_wait);
            pthread_mutex_lock(&e->lock);
            e->counts.prompt_tokens += used;
            e->counts.passes++;
        }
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
    e->started = start_thread(&e->thread, run, e);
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
    job->posted = GK_NEW(&r->arena, gk_choice, (size_t)count);
    job->vectors = embeds ? GK_NEW(&r->arena, float, r->prompt_count *(size_t)gk_model_embedding_size(e->model)) : NULL;
    GK_TRY(gk_arena_check(&r->arena, err));
    for (; job->count < count; job->count++)
        job->choices[job->count] = job->posted[job->count] = gk_choice_start(r, e->model, job->count);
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

void gk_job_update(gk_job *job, double seconds) {
    pthread_mutex_lock(&job->engine->lock);
    if (!job->has_news)
        wait_at_most(&job->changed, &job->engine->lock, seconds);
    job->has_news = false;
    for (int i = 0; i < job->admitted; i++)
        gk_choice_update(&job->choices[i], &job->posted[i]);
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
    for (int i = 0; i < job->count; i++) {
        gk_choice_free(&job->choices[i]);
        gk_choice_free(&job->posted[i]);
    }
    gk_request_free(&job->request);
}
