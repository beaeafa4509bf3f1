/* An input file, open read-only until its arena is freed. Headers and the runtime use the mapping; tools read
 * weights with gk_source_read, which keeps resident memory flat and turns a shrinking file into an error. */
#ifndef GK_BASE_SOURCE_H
#define GK_BASE_SOURCE_H

#include "base/arena.h"
#include "base/cursor.h"

typedef struct gk_source {
    const char *path;
    const uint8_t *data; /* All `size` bytes, mapped. */
    uint64_t size;
    int fd;
    int64_t modified;               /* In nanoseconds, when it was opened. */
    struct gk_checksums *checksums; /* See base/checksum.h. */
    const struct gk_source *packed; /* The compressed file that this is the content of, or NULL. */
} gk_source;

/* Stands in for gk_source_open, which gives readers the content of a compressed file under that file's path. */
typedef struct gk_opener {
    gk_status (*open)(const struct gk_opener *self, gk_arena *arena, const char *path, const gk_source **out,
                      gk_error *err);
} gk_opener;

gk_status gk_source_open(gk_arena *arena, const char *path, const gk_source **out, gk_error *err);

/* Maps a file that is open already, which is closed even on failure. A negative `fd` fails by errno. */
gk_status gk_source_adopt(gk_arena *arena, const char *path, int fd, const gk_source **out, gk_error *err);

/* Any thread may read. An unchecked read leaves the source's checksums out of it. */
gk_status gk_source_read(const gk_source *source, uint64_t offset, size_t size, void *dst, gk_error *err);
gk_status gk_source_read_unchecked(const gk_source *source, uint64_t offset, size_t size, void *dst, gk_error *err);

/* Fails if the file has been written to since it was opened. */
gk_status gk_source_check_unchanged(const gk_source *source, gk_error *err);

/* Fails if the file has been written to, or its path now names another. */
gk_status gk_source_check_current(const gk_source *source, gk_error *err);

/* Gives back the pages that reading through the mapping made resident. They stay readable. */
void gk_source_drop_pages(const gk_source *source);

/* The file that the source's path names. */
static inline const gk_source *gk_source_file(const gk_source *source) {
    return source->packed ? source->packed : source;
}

static inline gk_cursor gk_source_cursor(const gk_source *source, uint64_t offset) {
    gk_cursor cursor = {.data = source->data, .size = source->size};
    gk_cursor_take(&cursor, offset);
    return cursor;
}

/* A whole text file or pipe ("-" is standard input), NUL-terminated, without a UTF-8 byte-order mark. Line ends stay
 * as they are. UTF-16 and more than `limit` bytes are refused. */
gk_status gk_read_text(gk_arena *arena, const char *path, uint64_t limit, gk_str *out, gk_error *err);

/* The same with LF line ends, and without the last: editors add that one unasked. {0} for an empty file. */
gk_status gk_read_prompt(gk_arena *arena, const char *path, uint64_t limit, gk_str *out, gk_error *err);

/* The part of a path after its last slash. */
const char *gk_path_name(const char *path);

/* "FOLDER/NAME", or NULL if `folder` is. */
const char *gk_path_join(gk_arena *arena, const char *folder, const char *name);

/* The folder that holds `path`: "." if it names none. */
const char *gk_path_folder(gk_arena *arena, const char *path);

/* The path without a final .gz, in any letter case. */
gk_str gk_path_unpacked(const char *path);

bool gk_path_is_folder(const char *path);
bool gk_path_exists(const char *path);

#endif
