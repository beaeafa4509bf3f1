/* What bounds this machine: how fast it reads memory, and how fast it multiplies bytes with the instructions that
 * ggkit's kernels use here. Prints JSON. usage: ceiling THREADS */
#include "base/parallel.h"
#include "base/system.h"
#include "runtime/cpu/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BUFFER_BYTES = 1 << 30, LINE = 64, TRIES = 3, ROUNDS = 20000000, CHAINS = 12 };

typedef struct read_job {
    const uint8_t *buffer;
    size_t share; /* Bytes for each thread. */
    int streams;
    size_t lead; /* Words ahead to prefetch, as the kernels do. */
} read_job;

/* Reads one word of each cache line, as interleaved streams. */
static void read_lines(void *state, int64_t part, int worker) {
    (void)worker;
    const read_job *job = state;
    const volatile uint64_t *words = (const uint64_t *)(job->buffer + part * job->share);
    int streams = job->streams;
    size_t length =
        (job->share / LINE / streams - 67) * (LINE / 8); /* An odd gap keeps streams in different cache sets. */
    for (size_t i = 0; i < length; i += LINE / 8)
        for (int stream = 0; stream < streams; stream++) {
            __builtin_prefetch((const uint64_t *)words + stream * length + i + job->lead);
            (void)words[stream * length + i];
        }
}

/* In GB/s, by whichever pattern is best. */
static double read_rate(int threads) {
    uint8_t *buffer = aligned_alloc(1 << 21, BUFFER_BYTES);
    if (!buffer)
        return 0;
#ifdef MADV_HUGEPAGE
    madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
#endif
    memset(buffer, 1, BUFFER_BYTES);
    size_t share = (size_t)BUFFER_BYTES / LINE / threads * LINE;
    double best = 0;
    for (int try = 0; try < 4 * 4 * 2; try++) {
        double start = gk_seconds();
        gk_parallel_for(threads, threads, read_lines,
                        &(read_job){buffer, share, 1 << try % 4, (size_t)(try / 4 % 4) * 64});
        double rate = BUFFER_BYTES / (gk_seconds() - start) / 1e9;
        best = GK_MAX(best, rate);
    }
    free(buffer);
    return best;
}

/* Repeats `code` with \r standing for each of CHAINS registers. */
#define CHAINED(code) ".irp r,0,1,2,3,4,5,6,7,8,9,10,11\n" code "\n.endr"
#define REGISTERS(v) v "0", v "1", v "2", v "3", v "4", v "5", v "6", v "7", v "8", v "9", v "10", v "11", v "12"
#define REPEAT(code, prefix)                                                                                           \
    for (int i = 0; i < ROUNDS; i++)                                                                                   \
    __asm__ volatile(CHAINED(code) : : : REGISTERS(prefix))

/* Returns the multiply-adds in each link of a chain; 0 if the kernels have no such instruction. */
static int multiply_bytes(const char *kernels) {
#if defined(__x86_64__)
    if (strcmp(kernels, "avx512") == 0) {
        REPEAT("vpdpbusd %%zmm14, %%zmm15, %%zmm\\r", "xmm");
        return 64;
    }
    if (strcmp(kernels, "avxvnni") == 0) {
        REPEAT("%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\r", "xmm");
        return 32;
    }
    if (strcmp(kernels, "avx2") == 0) {
        REPEAT("vpmaddubsw %%ymm14, %%ymm15, %%ymm12; vpaddw %%ymm12, %%ymm\\r, %%ymm\\r", "xmm");
        return 32;
    }
#elif defined(__aarch64__)
    if (strcmp(kernels, "neon") == 0) {
        REPEAT(".arch armv8.2-a+dotprod\nsdot v\\r\\().4s, v14.16b, v15.16b", "v");
        return 16;
    }
#endif
    (void)kernels;
    return 0;
}

typedef struct multiply_job {
    const char *kernels;
    _Atomic int per_link; /* Multiply-adds, over all threads. */
} multiply_job;

static void multiply_part(void *state, int64_t part, int worker) {
    (void)part, (void)worker;
    multiply_job *job = state;
    job->per_link += multiply_bytes(job->kernels);
}

/* In billions of multiply-adds a second. */
static double multiply_rate(int threads, const char *kernels) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        multiply_job job = {kernels, 0};
        double start = gk_seconds();
        gk_parallel_for(threads, threads, multiply_part, &job);
        double rate = (double)job.per_link * ROUNDS * CHAINS / (gk_seconds() - start) / 1e9;
        best = GK_MAX(best, rate);
    }
    return best;
}

int main(int argc, char **argv) {
    int threads = gk_thread_count(argc > 1 ? atoi(argv[1]) : 0);
    const gk_cpu_kernels *kernels;
    const char *name;
    gk_error err;
    if (gk_cpu_choose(&kernels, &name, &err) != GK_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    printf("{\"kernels\": \"%s\", \"threads\": %d, \"read_gb_s\": %.1f, \"int8_gmac_s\": %.1f}\n", name, threads,
           read_rate(threads), multiply_rate(threads, name));
    return 0;
}
