/* Each worker has a share of consecutive tasks, so that it reads weights as one stream. When that runs out it takes
 * from the others' shares, which evens out unequal cores and covers for absent threads. */
#include "runtime/cpu/team.h"

#include "base/parallel.h"

#include <time.h>

static const double longest_spin =
    5e-3; /* Seconds. A longer wait is for a thread that needs a core, perhaps this one. */

static bool phase_is_over(const gk_worker *worker) {
    return atomic_load(&worker->team->done.value) >= worker->due;
}

static void wait_for_phase(const gk_worker *worker) {
    if (!gk_spin_until(&worker->team->done.value, worker->due, longest_spin))
        while (!phase_is_over(worker))
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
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

typedef struct team_job {
    gk_team *team;
    gk_work *work;
    void *argument;
} team_job;

static void run_worker(void *state, int id) {
    const team_job *job = state;
    job->work(&(gk_worker){.team = job->team, .id = id}, job->argument);
}

void gk_team_run(gk_team *team, gk_work *work, void *argument) {
    atomic_store(&team->done.value, 0);
    for (int i = 0; i < team->running; i++)
        atomic_store(&team->shares[i].value, 0);
    gk_parallel(team->running, run_worker, &(team_job){team, work, argument});
}
