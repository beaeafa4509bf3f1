/* Threads that work through a batch together. Every worker walks the same sequence of phases, and a phase is a number
 * of independent tasks:
 *
 *     for (int task = gk_first_task(worker, count); task >= 0; task = gk_next_task(worker))
 *
 * The loop ends when all the tasks are done, not when all the workers arrive. So a thread that is late, descheduled
 * between tasks or never started holds nobody up. In return, a worker may touch shared data only inside a task. */
#ifndef GK_RUNTIME_CPU_TEAM_H
#define GK_RUNTIME_CPU_TEAM_H

#include <stdatomic.h>
#include <stdint.h>

typedef struct gk_counter {
    _Alignas(128) _Atomic uint64_t value; /* Alone in its pair of cache lines. */
} gk_counter;

typedef struct gk_team {
    int running;        /* More threads than processors would only wait for each other. */
    gk_counter *shares; /* One per worker: the phase, and how many tasks of that worker's share are taken. */
    gk_counter done;    /* Tasks finished in all phases. */
} gk_team;

typedef struct gk_worker {
    gk_team *team;
    int id;
    uint32_t phase;
    uint64_t due;                 /* What team->done will be when this phase ends. */
    int count, visited, finished; /* Tasks in the phase, shares found empty, and tasks that this worker did. */
} gk_worker;

typedef void gk_work(gk_worker *worker, void *argument);

/* Calls `work` on at most team->running threads, and returns when all have. */
void gk_team_run(gk_team *team, gk_work *work, void *argument);

int gk_first_task(gk_worker *worker, int count);
int gk_next_task(gk_worker *worker);

#endif
