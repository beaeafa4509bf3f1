/* libFuzzer's entry points. FUZZ_TARGET names the target, and FUZZ_FOLDER is where its input becomes a file. */
#include <sanitizer/asan_interface.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/fuzz/targets.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
void *__real_mmap64(void *, size_t, int, int, int, off_t), *__wrap_mmap64(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t), __wrap_munmap(void *, size_t);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *name = getenv("FUZZ_TARGET"), *folder = getenv("FUZZ_FOLDER");
    fuzz_target *target = name && folder ? fuzz_target_named(name) : NULL;
    if (!target)
        abort();
    char path[4096], scratch[4096];
    snprintf(path, sizeof path, "%s/input", folder);
    snprintf(scratch, sizeof scratch, "%s/output", folder);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0)
        abort();
    target(path, scratch);
    return 0;
}

/* A mapping's last page can be read past the end of the file. These make the sanitizer object to that. */

static size_t page_slack(size_t size) {
    return -size % (size_t)sysconf(_SC_PAGESIZE);
}

void *__wrap_mmap64(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    char *mapping = __real_mmap64(address, size, protection, flags, fd, offset);
    if (mapping != MAP_FAILED)
        ASAN_POISON_MEMORY_REGION(mapping + size, page_slack(size));
    return mapping;
}

int __wrap_munmap(void *mapping, size_t size) {
    ASAN_UNPOISON_MEMORY_REGION((char *)mapping + size, page_slack(size));
    return __real_munmap(mapping, size);
}
