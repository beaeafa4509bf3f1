/* Preloaded into the program to make one of its calls go wrong. FAULT is KIND:N, and N counts from 1:
 *   alloc:N   the Nth allocation made by the program's own code fails
 *   write:N   the Nth call that changes a file fails as if the disk were full
 *   kill:N    the process is killed halfway through that call
 *   thread:N  the Nth thread cannot start
 * When the fault happens, the file that FAULT_MARK names is created. If FAULT_NO_TMPFILE is set, files without a name
 * cannot be made, as on NFS. */
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static atomic_long calls;

static bool strikes(const char *kind) {
    const char *fault = getenv("FAULT"), *mark = getenv("FAULT_MARK");
    if (!fault || !mark || strncmp(fault, kind, strlen(kind)) != 0 || ++calls != strtol(fault + strlen(kind), NULL, 10))
        return false;
    close(creat(mark, 0600));
    return true;
}

/* Other libraries are left alone: how they cope is not ours to mend. */
static bool allocation_fails(void *caller) {
    Dl_info from, program;
    if (!dladdr(caller, &from) || !dladdr((void *)getauxval(AT_ENTRY), &program) || // NOLINT(performance-no-int-to-ptr)
        from.dli_fbase != program.dli_fbase || !strikes("alloc:"))
        return false;
    errno = ENOMEM;
    return true;
}

void *malloc(size_t size) {
    return allocation_fails(__builtin_return_address(0)) ? NULL : __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    return allocation_fails(__builtin_return_address(0)) ? NULL : __libc_calloc(count, size);
}

void *realloc(void *old, size_t size) {
    return allocation_fails(__builtin_return_address(0)) ? NULL : __libc_realloc(old, size);
}

void *aligned_alloc(size_t alignment, size_t size) {
    return allocation_fails(__builtin_return_address(0)) ? NULL : REAL(aligned_alloc)(alignment, size);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
    return strikes("thread:") ? EAGAIN : REAL(pthread_create)(thread, attributes, start, argument);
}

static bool change_fails(void) {
    if (strikes("kill:"))
        raise(SIGKILL);
    if (!strikes("write:"))
        return false;
    errno = ENOSPC;
    return true;
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    /* A disk writes a sector whole, so only longer writes are torn. */
    if (size > 512)
        REAL(pwrite64)(fd, data, size / 2, offset);
    return change_fails() ? -1 : REAL(pwrite64)(fd, data, size, offset);
}

int fsync(int fd) {
    (void)fd; /* A killed process loses nothing that it has written, so the tests need not wait for the disk. */
    return change_fails() ? -1 : 0;
}

int ftruncate64(int fd, off64_t size) {
    return change_fails() ? -1 : REAL(ftruncate64)(fd, size);
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return change_fails() ? -1 : REAL(linkat)(from_folder, from, to_folder, to, flags);
}

int rename(const char *from, const char *to) {
    return change_fails() ? -1 : REAL(rename)(from, to);
}

int open64(const char *path, int flags, ...) {
    bool nameless = (flags & O_TMPFILE) == O_TMPFILE;
    va_list args;
    va_start(args, flags);
    mode_t mode = nameless || (flags & O_CREAT) ? va_arg(args, mode_t) : 0;
    va_end(args);
    if (nameless && getenv("FAULT_NO_TMPFILE")) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return REAL(open64)(path, flags, mode);
}
