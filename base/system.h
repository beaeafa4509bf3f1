/* What this process may use of the machine. */
#ifndef GK_BASE_SYSTEM_H
#define GK_BASE_SYSTEM_H

#include <stdint.h>

/* Processors allowed by the affinity mask and the container's quota. */
int gk_usable_processors(void);

/* `requested` if positive; otherwise the physical cores among the usable processors. */
int gk_thread_count(int requested);

/* Physical memory, or the container's limit if that is lower. */
uint64_t gk_usable_memory(void);

/* Bytes that `ulimit -v` and `ulimit -d` still allow to be mapped. */
uint64_t gk_spare_address_space(void);

/* Seconds on a monotonic clock. */
double gk_seconds(void);

/* A signal may cut it short. */
void gk_sleep(double seconds);

#endif
