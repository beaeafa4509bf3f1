/* ggkit: errors, and reading the metadata and tensor table of a GGUF file. See docs/api.md. */
#ifndef GGKIT_FORMAT_H
#define GGKIT_FORMAT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GK_VERSION "0.1.0"
#define GK_API __attribute__((visibility("default")))

typedef enum gk_status {
    GK_OK,
    GK_ERR_ARGUMENT,    /* The caller asked for something that makes no sense. */
    GK_ERR_IO,          /* The system refused to open, read or write. */
    GK_ERR_FORMAT,      /* The input is damaged or is not what it should be. */
    GK_ERR_UNSUPPORTED, /* The input is sound but needs something that ggkit lacks. */
    GK_ERR_LIMIT,       /* The input or request is past a stated limit. */
    GK_ERR_MEMORY,
    GK_ERR_DEVICE,
    GK_ERR_CANCELLED,
} gk_status;

/* Filled by a call that fails. The message is one line of UTF-8, safe to print: file, cause and next step. */
typedef struct gk_error {
    gk_status status;
    char message[1020];
} gk_error;

/* Bytes with a length. They need not end in NUL, and those from a file may be anything. */
typedef struct gk_str {
    const char *ptr;
    size_t len;
} gk_str;

/* Called from one thread at a time during long work. Returning false cancels it. `report` may be NULL. */
typedef struct gk_progress {
    bool (*report)(void *user, const char *stage, uint64_t done, uint64_t total);
    void *user;
} gk_progress;

/* An open GGUF file. Strings taken from it last until it is closed. */
typedef struct gk_file gk_file;

typedef struct gk_tensor_info {
    gk_str name;
    const char *type; /* "F16", "Q4_K", ... */
    int rank;
    int64_t dim[4]; /* dim[0] is the row length; unused ones are 1. */
    uint64_t bytes;
} gk_tensor_info;

GK_API const char *gk_version(void);

/* Opens GGUF version 1 to 3; for a split model, name its first part. */
GK_API gk_status gk_file_open(const char *path, gk_file **out, gk_error *err);
GK_API void gk_file_close(gk_file *file);

GK_API size_t gk_file_key_count(const gk_file *file);
GK_API gk_str gk_file_key(const gk_file *file, size_t index);

/* Each returns false, leaving *out alone, if the key is absent or holds another kind of value. */
GK_API bool gk_file_get_string(const gk_file *file, const char *key, gk_str *out);
GK_API bool gk_file_get_int(const gk_file *file, const char *key, int64_t *out);
GK_API bool gk_file_get_float(const gk_file *file, const char *key, double *out);

/* Writes a one-line summary of the value at `index`, safe to print and cut to fit `size`. */
GK_API void gk_file_describe_value(const gk_file *file, size_t index, char *text, size_t size);

GK_API size_t gk_file_tensor_count(const gk_file *file);
GK_API gk_tensor_info gk_file_tensor(const gk_file *file, size_t index);

#ifdef __cplusplus
}
#endif
#endif
