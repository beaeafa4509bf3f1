/* Each worker has a share of consecutive tasks, so that it reads weights as one stream. When that runs out it takes
 * from the others' shares, which evens out unequal cores and covers for absent threads. */
#include "runtime/cpu/team.h"

#include <sched.h>
#include <stdbool.h>
#include <time.h>
#ifdef _OPENMP
#include <omp.h>
#endif

/* A short wait is for a task that is running. A long one is for a thread that needs a core, perhaps this one. */
enum { SPINS = 200, YIELDS = 500, NAP_NS = 50000 };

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

static void wait_for_phase(const gk_worker *worker) {
    for (int tries = 0; !phase_is_over(worker); tries += tries < SPINS + YIELDS) {
        if (tries < SPINS)
            relax();
        else if (tries < SPINS + YIELDS)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    }
}

/* -1 if the share has no task left in this phase. */
static int take_from(const gk_worker *worker, int owner) {
    gk_team *team = worker->team;
    int64_t first = (int64_t)worker->count * owner / team->size,
            end = (int64_t)worker->count * (owner + 1) / team->size;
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
    for (; worker->visited < team->size; worker->visited++) {
        int task = take_from(worker, (worker->id + worker->visited) % team->size);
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

/* OpenMP orders the start and end of a region already, but ThreadSanitizer cannot see into its library. */
static void fence(gk_team *team) {
    atomic_fetch_add(&team->fence.value, 1);
}

static void run_worker(gk_team *team, int id, void (*work)(gk_worker *, void *), void *argument) {
    fence(team);
    work(&(gk_worker){.team = team, .id = id}, argument);
    fence(team);
}

__attribute__((no_sanitize("thread"))) static void run_workers(gk_team *team, void (*work)(gk_worker *, void *),
                                                               void *argument) {
#ifdef _OPENMP
#pragma omp parallel num_threads(team->size)
    run_worker(team, omp_get_thread_num(), work, argument);
#else
    run_worker(team, 0, work, argument);
#endif
}

void gk_team_run(gk_team *team, void (*work)(gk_worker *, void *), void *argument) {
    atomic_store(&team->done.value, 0);
    for (int i = 0; i < team->size; i++)
        atomic_store(&team->shares[i].value, 0);
    fence(team);
    run_workers(team, work, argument);
    fence(team);
}
