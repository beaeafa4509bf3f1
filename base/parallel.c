/* A call hires free helpers and makes each an offer, which it takes back from those that have not woken by the end. */
#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "base/error.h"
#include "base/system.h"

enum {
    MOST_HELPERS = 1023,
    STACK_BYTES = 4 << 20, /* Our frames reach 310 KiB, and the process's thread-local data comes out of it too. */
    WORK_BYTES = 16 << 20, /* Of address space, left for what each thread may allocate. */
    SPINS = 1000,
    IDLE_SECONDS = 2, /* Then a helper ends, so that it never keeps a process alive. */
};
static const double spin_seconds = 1e-3, retry_seconds = 1; /* The spin spans the gap between two tokens. */

/* In this order, so that a caller waits for IDLE or later and a helper for OFFERED or later. */
enum { RUNNING, IDLE, OFFERED, ENDED };

typedef struct helper {
    _Alignas(128) _Atomic uint64_t stage;
    gk_worker_fn *work;
    void *state;
    int worker;
    struct helper *next; /* Hired by the same call. */
    bool hired, joinable;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} helper;

/* The lock guards the rest of this, and each helper's `hired`. */
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static helper helpers[MOST_HELPERS];
static int helper_count;
static double retry_time; /* After a thread fails to start. */

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

bool gk_spin_until(const _Atomic uint64_t *value, uint64_t least, double seconds) {
    for (int i = 0; i < SPINS; i++) {
        if (atomic_load(value) >= least)
            return true;
        relax();
    }
    for (double end = gk_seconds() + seconds; atomic_load(value) < least; sched_yield())
        if (gk_seconds() > end)
            return false;
    return true;
}

static bool advance(helper *h, uint64_t from, uint64_t to) {
    return atomic_compare_exchange_strong(&h->stage, &from, to);
}

/* Taking the lock waits for a thread that has seen the old stage to fall asleep. */
static void wake(helper *h) {
    pthread_mutex_lock(&h->lock);
    pthread_mutex_unlock(&h->lock);
    pthread_cond_broadcast(&h->changed);
}

/* May return early. False if it slept for all of IDLE_SECONDS. */
static bool await_stage(helper *h, uint64_t least) {
    if (gk_spin_until(&h->stage, least, spin_seconds))
        return true;
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    end.tv_sec += IDLE_SECONDS;
    pthread_mutex_lock(&h->lock);
    bool in_time = atomic_load(&h->stage) >= least || pthread_cond_timedwait(&h->changed, &h->lock, &end) == 0;
    pthread_mutex_unlock(&h->lock);
    return in_time;
}

static void *serve(void *opaque) {
    helper *h = opaque;
    while (atomic_load(&h->stage) != ENDED) {
        if (advance(h, OFFERED, RUNNING)) {
            h->work(h->state, h->worker);
            atomic_store(&h->stage, IDLE);
            wake(h);
        } else if (!await_stage(h, OFFERED)) {
            advance(h, IDLE, ENDED);
        }
    }
    return NULL;
}

static void join(helper *h) {
    if (h->joinable)
        pthread_join(h->thread, NULL);
    h->joinable = false;
}

/* Signals are for the application's threads, except those that a thread brings on itself. */
static bool start_thread(helper *h) {
    static const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < GK_COUNT(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    h->joinable = pthread_create(&h->thread, &attributes, serve, h) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return h->joinable;
}

/* Gives a helper that has ended a new thread, with the offer made. */
static bool revive(helper *h) {
    join(h);
    if (gk_seconds() < retry_time)
        return false;
    atomic_store(&h->stage, OFFERED);
    if (gk_spare_address_space() / WORK_BYTES > (uint64_t)(h - helpers) + 4 && start_thread(h))
        return true;
    atomic_store(&h->stage, ENDED);
    retry_time = gk_seconds() + retry_seconds;
    return false;
}

static void lock_pool(void) {
    pthread_mutex_lock(&pool_lock);
}

static void unlock_pool(void) {
    pthread_mutex_unlock(&pool_lock);
}

static void forget_helpers(void) {
    helper_count = 0;
    unlock_pool();
}

__attribute__((constructor)) static void prepare_for_fork(void) {
    pthread_atfork(lock_pool, unlock_pool, forget_helpers);
}

/* No thread may run this code once it is unloaded. Helpers can still be hired, or the lock held, only at exit. */
__attribute__((destructor)) static void end_helpers(void) {
    if (pthread_mutex_trylock(&pool_lock) != 0)
        return;
    for (helper *h = helpers; h < helpers + helper_count; h++)
        if (!h->hired && advance(h, IDLE, ENDED))
            wake(h);
    for (helper *h = helpers; h < helpers + helper_count; h++)
        if (!h->hired)
            join(h);
    unlock_pool();
}

/* The first free helpers, so that a run of calls gives each thread the same worker's share. */
static helper *hire(int wanted, gk_worker_fn *work, void *state) {
    helper *crew = NULL;
    lock_pool();
    for (int i = 0, worker = 1; i < MOST_HELPERS && worker <= wanted; i++) {
        helper *h = &helpers[i];
        bool is_new = i == helper_count;
        if (is_new) {
            *h = (helper){.stage = ENDED, .lock = PTHREAD_MUTEX_INITIALIZER};
            if (pthread_cond_init(&h->changed, NULL) != 0)
                break;
        }
        if (h->hired)
            continue;
        h->work = work;
        h->state = state;
        h->worker = worker;
        if (advance(h, IDLE, OFFERED) || revive(h)) {
            h->hired = true;
            h->next = crew;
            crew = h;
            worker++;
            helper_count += is_new;
        } else if (is_new) {
            break;
        }
    }
    unlock_pool();
    return crew;
}

void gk_parallel(int threads, gk_worker_fn *work, void *state) {
    if (threads <= 1) {
        work(state, 0);
        return;
    }
    helper *crew = hire(threads - 1, work, state);
    for (helper *h = crew; h; h = h->next)
        wake(h);
    work(state, 0);
    for (helper *h = crew; h; h = h->next)
        advance(h, OFFERED, IDLE);
    for (helper *h = crew; h; h = h->next)
        while (atomic_load(&h->stage) == RUNNING)
            await_stage(h, IDLE);
    lock_pool();
    for (helper *h = crew; h; h = h->next)
        h->hired = false;
    unlock_pool();
}

typedef struct loop {
    gk_item_fn *work;
    void *state;
    int64_t count;
    _Atomic int64_t next;
} loop;

static void take_items(void *opaque, int worker) {
    loop *l = opaque;
    for (int64_t item; (item = atomic_fetch_add(&l->next, 1)) < l->count;)
        l->work(l->state, item, worker);
}

void gk_parallel_for(int threads, int64_t count, gk_item_fn *work, void *state) {
    gk_parallel((int)GK_MIN(threads, count), take_items, &(loop){.work = work, .state = state, .count = count});
}
