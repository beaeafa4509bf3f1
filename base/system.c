#include "base/system.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"

#ifdef __linux__

static bool read_setting(const char *path, char *text, size_t size) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t len = read(fd, text, size - 1);
    close(fd);
    text[GK_MAX(len, 0)] = '\0';
    return len > 0;
}

/* A file that holds "LIMIT" or "LIMIT PERIOD", as their ratio. 0 for no file or no limit ("max", -1). */
static double read_limit(const char *path) {
    char text[64], *rest;
    if (!read_setting(path, text, sizeof text))
        return 0;
    long long limit = strtoll(text, &rest, 10), period = strtoll(rest, NULL, 10);
    return limit > 0 ? (double)limit / (double)GK_MAX(period, 1) : 0;
}

/* The tightest limit in the version 2 control groups that hold this process, or 0. */
static double cgroup_limit(const char *setting) {
    char groups[2048], path[sizeof groups + 64];
    char *group = read_setting("/proc/self/cgroup", groups, sizeof groups) ? strstr(groups, "0::/") : NULL;
    if (!group)
        return 0;
    group += strlen("0::");
    double tightest = 0;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, setting);
        double limit = read_limit(path);
        if (limit > 0 && (tightest == 0 || limit < tightest))
            tightest = limit;
    }
    return tightest;
}

static int within_quota(int processors) {
    double quota = cgroup_limit("cpu.max");
    if (quota == 0)
        quota = read_limit("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") /
                GK_MAX(read_limit("/sys/fs/cgroup/cpu/cpu.cfs_period_us"), 1);
    return quota > 0 && quota < processors ? GK_MAX((int)(quota + 0.5), 1) : processors;
}

/* A core is known by the first of its hardware threads. */
static int core_of(int cpu) {
    char path[96], siblings[32];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    return read_setting(path, siblings, sizeof siblings) ? (int)strtol(siblings, NULL, 10) : cpu;
}

static int count_processors(bool whole_cores) {
    cpu_set_t allowed, counted;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return within_quota((int)sysconf(_SC_NPROCESSORS_ONLN));
    CPU_ZERO(&counted);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            CPU_SET(whole_cores ? core_of(cpu) : cpu, &counted);
    return within_quota(CPU_COUNT(&counted));
}

static double memory_limit(void) {
    double limit = cgroup_limit("memory.max");
    return limit > 0 ? limit : read_limit("/sys/fs/cgroup/memory/memory.limit_in_bytes");
}

/* One of the columns of statm, which counts pages. */
static uint64_t mapped_bytes(int resource) {
    char text[160], *rest = text;
    uint64_t pages = 0;
    if (read_setting("/proc/self/statm", text, sizeof text))
        for (int column = 0; column <= (resource == RLIMIT_DATA ? 5 : 0); column++)
            pages = strtoull(rest, &rest, 10);
    return pages * (uint64_t)sysconf(_SC_PAGESIZE);
}

#else

static int count_processors(bool whole_cores) {
    (void)whole_cores;
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

static double memory_limit(void) {
    return 0;
}

static uint64_t mapped_bytes(int resource) {
    (void)resource;
    return 0;
}

#endif

int gk_usable_processors(void) {
    int processors = count_processors(false);
    return GK_MAX(processors, 1);
}

int gk_thread_count(int requested) {
    int threads = requested > 0 ? requested : count_processors(true);
    return GK_MAX(threads, 1);
}

uint64_t gk_usable_memory(void) {
    double physical = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE), limit = memory_limit();
    return (uint64_t)(limit > 0 && limit < physical ? limit : physical);
}

static uint64_t spare_under(int resource) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return UINT64_MAX;
    uint64_t used = mapped_bytes(resource);
    return limit.rlim_cur > used ? limit.rlim_cur - used : 0;
}

uint64_t gk_spare_address_space(void) {
    uint64_t total = spare_under(RLIMIT_AS), data = spare_under(RLIMIT_DATA);
    return GK_MIN(total, data);
}

double gk_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void gk_sleep(double seconds) {
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){.tv_sec = whole, .tv_nsec = (long)((seconds - (double)whole) * 1e9)}, NULL);
}
