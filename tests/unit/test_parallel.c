/* The thread pool: nested, shared, forked and idle. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/parallel.h"

enum { THREADS = 5, SIDE = 40, PATIENCE = 60 };

typedef struct meeting {
    _Atomic uint64_t arrivals;
    int calls[THREADS];
    sigset_t blocked[THREADS];
} meeting;

/* Nobody leaves until all have come, so no offer lapses. */
static void meet(void *state, int worker) {
    meeting *m = state;
    m->calls[worker]++;
    pthread_sigmask(SIG_BLOCK, NULL, &m->blocked[worker]);
    m->arrivals++;
    gk_spin_until(&m->arrivals, THREADS, PATIENCE);
}

static bool all_meet(meeting *m) {
    gk_parallel(THREADS, meet, m);
    bool once = true;
    for (int i = 0; i < THREADS; i++)
        once &= m->calls[i] == 1;
    return once;
}

static void workers_run_at_once_and_take_only_their_own_signals(void **state) {
    (void)state;
    meeting m = {0};
    assert_true(all_meet(&m));
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(sigismember(&m.blocked[i], SIGINT), i > 0);
        assert_int_equal(sigismember(&m.blocked[i], SIGALRM), i > 0);
        assert_int_equal(sigismember(&m.blocked[i], SIGBUS), 0);
    }
}

static void helpers_return_after_sleeping_and_after_ending(void **state) {
    (void)state;
    assert_true(all_meet(&(meeting){0}));
    usleep(50000);
    assert_true(all_meet(&(meeting){0}));
    sleep(3);
    assert_true(all_meet(&(meeting){0}));
}

static void count_cell(void *state, int64_t column, int worker) {
    ((int *)state)[column] += worker < 3;
}

static void count_row(void *state, int64_t row, int worker) {
    (void)worker;
    gk_parallel_for(3, SIDE, count_cell, (int *)state + row * SIDE);
}

static void *count_often(void *cells) {
    for (int i = 0; i < SIDE; i++)
        gk_parallel_for(1 + i % THREADS, SIDE, count_row, cells);
    return NULL;
}

static void nested_loops_in_several_threads_do_each_item_once(void **state) {
    (void)state;
    static int cells[THREADS][SIDE * SIDE];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, count_often, cells[i]), 0);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        for (int cell = 0; cell < SIDE * SIDE; cell++)
            assert_int_equal(cells[i][cell], SIDE);
    }
    gk_parallel_for(THREADS, 0, count_cell, NULL);
}

static void a_forked_child_gets_helpers_of_its_own(void **state) {
    (void)state;
#ifdef __SANITIZE_THREAD__
    skip(); /* It cannot follow threads started after a fork. */
#endif
    assert_true(all_meet(&(meeting){0}));
    pid_t child = fork();
    if (child == 0)
        _exit(!all_meet(&(meeting){0}));
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(all_meet(&(meeting){0}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_run_at_once_and_take_only_their_own_signals),
        cmocka_unit_test(helpers_return_after_sleeping_and_after_ending),
        cmocka_unit_test(nested_loops_in_several_threads_do_each_item_once),
        cmocka_unit_test(a_forked_child_gets_helpers_of_its_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
