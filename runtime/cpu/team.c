/* Each worker has a share of consecutive tasks, so that it reads weights as one stream. When that runs out it takes
 * from the others' shares, which evens out unequal cores and covers for absent threads. */
#include "runtime/cpu/team.h"

#include "base/error.h"
#include "base/system.h"

#include <sched.h>
#include <stdbool.h>
#include <time.h>
#ifdef _OPENMP
#include <omp.h>
#endif

/* A short wait is for a task that is running. A long one is for a thread that needs a core, perhaps this one. */
enum { SPINS = 1000 };
static const double long_wait = 500e-6, longest_yield = 5e-3, longest_retreat = 0.5; /* Seconds. */

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool phase_is_over(const gk_worker *worker) {
    return atomic_load(&worker->team->done.value) >= worker->due;
}

static void wait_for_phase(gk_worker *worker) {
    for (int i = 0; i < SPINS; i++) {
        if (phase_is_over(worker))
            return;
        relax();
    }
    double start = gk_seconds(), waited = 0;
    for (; !phase_is_over(worker); waited = gk_seconds() - start) {
        if (waited < longest_yield)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
    worker->stalled += waited > long_wait ? waited : 0;
}

/* -1 if the share has no task left in this phase. */
static int take_from(const gk_worker *worker, int owner) {
    gk_team *team = worker->team;
    int64_t first = (int64_t)worker->count * owner / team->running,
            end = (int64_t)worker->count * (owner + 1) / team->running;
    uint64_t start = (uint64_t)worker->phase << 32, seen = atomic_load(&team->shares[owner].value);
    for (;;) {
        uint64_t taken = seen < start ? 0 : seen - start; /* Huge if the team has moved on. */
        if (taken >= (uint64_t)(end - first))
            return -1;
        if (atomic_compare_exchange_weak(&team->shares[owner].value, &seen, start + taken + 1))
            return (int)(first + (int64_t)taken);
    }
}

static int take_or_wait(gk_worker *worker) {
    gk_team *team = worker->team;
    for (; worker->visited < team->running; worker->visited++) {
        int task = take_from(worker, (worker->id + worker->visited) % team->running);
        if (task >= 0)
            return task;
        if (worker->finished)
            atomic_fetch_add(&team->done.value, (uint64_t)worker->finished);
        worker->finished = 0;
        if (phase_is_over(worker))
            return -1;
    }
    wait_for_phase(worker);
    return -1;
}

int gk_first_task(gk_worker *worker, int count) {
    worker->phase++;
    worker->due += (uint64_t)count;
    worker->count = count;
    worker->visited = 0;
    return take_or_wait(worker);
}

int gk_next_task(gk_worker *worker) {
    worker->finished++;
    return take_or_wait(worker);
}

/* OpenMP orders the start and end of a region already, but ThreadSanitizer cannot see into its library. The counter
 * is not in the team, whose very allocation is among the things to order. */
static void fence(void) {
    static atomic_uint crossings;
    atomic_fetch_add(&crossings, 1);
}

static void run_worker(gk_team *team, int id, gk_work *work, void *argument, double *productive) {
    fence();
    gk_worker worker = {.team = team, .id = id};
    double start = gk_seconds();
    work(&worker, argument);
    if (id == 0)
        *productive = gk_seconds() - start - worker.stalled;
    fence();
}

__attribute__((no_sanitize("thread"))) static void run_workers(gk_team *team, gk_work *work, void *argument,
                                                               double *productive) {
#ifdef _OPENMP
#pragma omp parallel num_threads(team->running)
    run_worker(team, omp_get_thread_num(), work, argument, productive);
#else
    run_worker(team, 0, work, argument, productive);
#endif
}

/* OpenMP does wait for every thread, at both ends of a region, and on a busy machine that can take far longer than a
 * token's work. One stall may be chance; but a team that has mostly waited since the last one halves itself, for long
 * enough that trying again costs little. */
static void note_stall(gk_team *team, double now, double lost) {
    if (2 * lost > now - team->stall_time) {
        team->running = (team->running + 1) / 2;
        team->retry_time = now + GK_MIN(40 * lost, longest_retreat);
    }
    team->stall_time = now;
}

void gk_team_run(gk_team *team, gk_work *work, void *argument) {
    double start = gk_seconds(), productive = 0;
    if (start >= team->retry_time)
        team->running = team->size;
    atomic_store(&team->done.value, 0);
    for (int i = 0; i < team->size; i++)
        atomic_store(&team->shares[i].value, 0);
    fence();
    run_workers(team, work, argument, &productive);
    fence();
    double end = gk_seconds(), lost = end - start - productive;
    if (lost > long_wait)
        note_stall(team, end, lost);
}
