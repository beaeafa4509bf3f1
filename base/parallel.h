/* Work on several threads, from one pool for the process. Any thread may call these at any time, even from inside
 * them. They cannot fail: the caller is worker 0, and when no other thread can be had it does everything. */
#ifndef GK_BASE_PARALLEL_H
#define GK_BASE_PARALLEL_H

#include <stdbool.h>
#include <stdint.h>

typedef void gk_worker_fn(void *state, int worker);

/* Offers `work` to workers 0 to threads - 1, and returns when every call that began has ended. The offer lapses when
 * worker 0's call returns, so the calls must take tasks from a common store until there are none. */
void gk_parallel(int threads, gk_worker_fn *work, void *state);

typedef void gk_item_fn(void *state, int64_t item, int worker);

/* Calls `work` once for each item from 0 to count - 1. Items are handed out in order, as workers come free. */
void gk_parallel_for(int threads, int64_t count, gk_item_fn *work, void *state);

/* Polls for about `seconds`, letting other threads have the core after the first microseconds. Returns whether *value
 * has reached `least`. */
bool gk_spin_until(const _Atomic uint64_t *value, uint64_t least, double seconds);

#endif
