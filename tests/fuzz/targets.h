/* What each fuzzer does with its input. A target may fail in any way but by crashing, leaking or hanging. */
#ifndef GK_TESTS_FUZZ_TARGETS_H
#define GK_TESTS_FUZZ_TARGETS_H

/* `path` holds the input, and `scratch` may be written. */
typedef void fuzz_target(const char *path, const char *scratch);

/* NULL if there is none of that name. */
fuzz_target *fuzz_target_named(const char *name);

fuzz_target fuzz_request, fuzz_reply; /* In serve.c. */

#endif
