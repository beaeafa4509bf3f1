/* Failing. A message reads "FILE: cause; what to do next", in lower case and without a full stop. */
#ifndef GK_BASE_ERROR_H
#define GK_BASE_ERROR_H

#include "ggkit_format.h"

#define GK_PRINTF(format_index, first_arg) __attribute__((format(printf, format_index, first_arg)))
#define GK_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define GK_MIN(a, b) ((a) < (b) ? (a) : (b))
#define GK_MAX(a, b) ((a) > (b) ? (a) : (b))

/* Returns from the calling function if `call` fails. */
#define GK_TRY(call)                                                                                                   \
    do {                                                                                                               \
        gk_status status_ = (call);                                                                                    \
        if (status_ != GK_OK)                                                                                          \
            return status_;                                                                                            \
    } while (0)

/* Escapes the formatted text, so names from a file may be passed as they are. `err` may be NULL, and the arguments
 * may include err->message. */
void gk_error_set(gk_error *err, gk_status status, const char *format, ...) GK_PRINTF(3, 4);

/* Macros, so that compilers and analyzers see which status comes back. */
#define gk_fail(err, status, ...) (gk_error_set(err, status, __VA_ARGS__), (status))
#define gk_fail_memory(err) gk_fail(err, GK_ERR_MEMORY, "out of memory; close other programs and try again")
#define gk_fail_cancelled(err) gk_fail(err, GK_ERR_CANCELLED, "interrupted")

/* For public functions: returns an error that names the pointer if it is NULL. */
#define GK_REQUIRE(pointer)                                                                                            \
    GK_TRY((pointer) ? GK_OK : gk_fail(err, GK_ERR_ARGUMENT, "%s: %s is NULL; give one", __func__, #pointer))

/* "PATH: cannot VERB: <errno's text>; <advice>". Call it straight after the failure. */
void gk_error_set_errno(gk_error *err, const char *path, const char *verb);
#define gk_fail_errno(err, path, verb) (gk_error_set_errno(err, path, verb), GK_ERR_IO)

/* Puts "WHERE: " before the message if `status` is a failure, and returns `status`. */
gk_status gk_error_within(gk_error *err, gk_status status, const char *where);

/* The message without its leading "PATH: ". */
const char *gk_error_cause(const gk_error *err, const char *path);

/* Reports progress; fails if the user cancels. `progress` may be NULL. */
gk_status gk_progress_report(const gk_progress *progress, const char *stage, uint64_t done, uint64_t total,
                             gk_error *err);

#endif
