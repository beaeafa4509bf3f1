/* ggkit: errors, and reading and writing GGUF and GGJT files. See docs/api.md.
 * Options may be NULL, and a zero field means its default, so set them up with `= {0}`. */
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

/* Metadata and tensors, from a file or on their way to one. What is taken from it lasts until it is closed or saved. */
typedef struct gk_file gk_file;

/* Numbered as in GGUF. */
typedef enum gk_value_type {
    GK_U8,
    GK_I8,
    GK_U16,
    GK_I16,
    GK_U32,
    GK_I32,
    GK_F32,
    GK_BOOL,
    GK_STRING,
    GK_ARRAY,
    GK_U64,
    GK_I64,
    GK_F64,
    GK_VALUE_TYPE_END,
} gk_value_type;

typedef struct gk_array {
    gk_value_type type;
    size_t count;
    const void *items; /* A C array: of the number type, of bool, of gk_str, or of gk_value for arrays in arrays. */
} gk_array;

typedef struct gk_value {
    gk_value_type type;
    union {
        uint64_t u; /* The unsigned types and GK_BOOL. */
        int64_t i;
        double f;
        gk_str s;
        gk_array array;
    };
} gk_value;

typedef struct gk_tensor_info {
    gk_str name;
    const char *type; /* "F16", "Q4_K", ... */
    int rank;
    int64_t dim[4]; /* dim[0] is the row length; unused ones are 1. */
    uint64_t bytes;
} gk_tensor_info;

/* Fills `dst` with `count` rows of a tensor, as they are stored; false stops the work. It is called from any thread,
 * but from one at a time, in any order, and perhaps more than once for a row. */
typedef struct gk_row_source {
    bool (*read)(void *user, int64_t first, int64_t count, void *dst);
    void *user;
} gk_row_source;

typedef enum gk_container { GK_CONTAINER_GGUF, GK_CONTAINER_GGJT } gk_container;

typedef struct gk_write_options {
    gk_container container;
    bool overwrite;
    bool plain;           /* Leave out every ggkit.* key, and with them the hashes. */
    bool keep_non_finite; /* Otherwise a NaN or an infinity among the weights is an error. */
    int threads;
    /* With either of these, the shards are PATH-00001-of-0000N.gguf and so on. */
    uint64_t split_max_bytes, split_max_tensors;
    gk_progress progress;
    uint64_t reserved[8];
} gk_write_options;

GK_API const char *gk_version(void);

/* The first takes GGUF version 1 to 3. The second also takes GGJT and the other containers from before GGUF, with their
 * own keys, names and types. For a model in several files, name the first. ggkit_tools.h opens everything else. */
GK_API gk_status gk_file_open(const char *path, gk_file **out, gk_error *err);
GK_API gk_status gk_file_open_stored(const char *path, gk_file **out, gk_error *err);
GK_API gk_status gk_file_create(gk_file **out, gk_error *err);
GK_API void gk_file_close(gk_file *file);

/* What a user should be told of the file and of the work on it so far, in a line that is safe to print. NULL past the
 * last. */
GK_API const char *gk_file_note(const gk_file *file, size_t index);

GK_API size_t gk_file_key_count(const gk_file *file);
GK_API gk_str gk_file_key(const gk_file *file, size_t index);

/* Each returns false, leaving *out alone, if the key is absent or holds another kind of value. */
GK_API bool gk_file_get(const gk_file *file, const char *key, gk_value *out);
GK_API bool gk_file_get_string(const gk_file *file, const char *key, gk_str *out);
GK_API bool gk_file_get_int(const gk_file *file, const char *key, int64_t *out);
GK_API bool gk_file_get_float(const gk_file *file, const char *key, double *out);

/* Writes a one-line summary of the value at `index`, safe to print and cut to fit `size`. */
GK_API void gk_file_describe_value(const gk_file *file, size_t index, char *text, size_t size);

GK_API size_t gk_file_tensor_count(const gk_file *file);
GK_API gk_tensor_info gk_file_tensor(const gk_file *file, size_t index);
GK_API bool gk_file_find_tensor(const gk_file *file, const char *name, size_t *index);

/* The tensor's bytes where they lie, mapped or in memory. NULL if its rows are computed when they are read. */
GK_API const void *gk_file_tensor_data(const gk_file *file, size_t index);

/* Rows are counted through all dimensions but the first. `dst` is aligned for floats. */
GK_API gk_status gk_file_read_rows(const gk_file *file, size_t index, int64_t first, int64_t count, void *dst,
                                   gk_error *err);
GK_API gk_status gk_file_read_floats(const gk_file *file, size_t index, int64_t first, int64_t count, float *dst,
                                     gk_error *err);

/* Changes are made to the gk_file alone, until it is written or saved. The value is copied, with its items. */
GK_API gk_status gk_file_set(gk_file *file, const char *key, const gk_value *value, gk_error *err);
GK_API gk_status gk_file_remove(gk_file *file, const char *key, gk_error *err);

/* Each replaces the tensor of that name, or else adds one at the end. `data` is not copied, and holds info->bytes. */
GK_API gk_status gk_file_put_tensor(gk_file *file, const gk_tensor_info *info, const void *data, gk_error *err);
GK_API gk_status gk_file_put_rows(gk_file *file, const gk_tensor_info *info, const gk_row_source *rows, gk_error *err);

/* The later tensors move down by one. */
GK_API gk_status gk_file_drop_tensor(gk_file *file, const char *name, gk_error *err);

/* The output gets its name only when it is whole and on disk, and never replaces what it is made from. */
GK_API gk_status gk_file_write(gk_file *file, const char *path, const gk_write_options *options, gk_error *err);

/* Puts changed metadata into the GGUF file that was opened: in place if it fits, and otherwise by an atomic rewrite.
 * Whether or not that succeeds, the file is then opened afresh. `progress` may be NULL. */
GK_API gk_status gk_file_save(gk_file *file, const gk_progress *progress, gk_error *err);

#ifdef __cplusplus
}
#endif
#endif
