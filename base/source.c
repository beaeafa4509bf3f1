#include "base/source.h"

#include <errno.h>
#include <fcntl.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buf.h"
#include "base/checksum.h"
#include "base/io.h"
#include "base/str.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "weights are used in place, which takes a little-endian, 64-bit host");

static void close_source(void *object) {
    gk_source *source = object;
    if (source->size)
        munmap((void *)source->data, source->size);
    close(source->fd);
}

static int64_t modified_at(const struct stat *info) {
#ifdef __APPLE__
    struct timespec time = info->st_mtimespec;
#else
    struct timespec time = info->st_mtim;
#endif
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

gk_status gk_source_open(gk_arena *arena, const char *path, const gk_source **out, gk_error *err) {
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    return gk_source_adopt(arena, path, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), out, err);
}

gk_status gk_source_adopt(gk_arena *arena, const char *path, int fd, const gk_source **out, gk_error *err) {
    if (fd < 0)
        return gk_fail_errno(err, path, "open");
    gk_source *source = GK_NEW(arena, gk_source, 1);
    const char *own_path = gk_arena_str(arena, gk_cstr(path)).ptr;
    if (!source || arena->failed) {
        close(fd);
        return gk_fail_memory(err);
    }
    *source = (gk_source){.path = own_path, .data = (const uint8_t *)"", .fd = fd};
    if (!gk_arena_defer(arena, close_source, source))
        return gk_fail_memory(err);

    struct stat info;
    if (fstat(source->fd, &info) != 0)
        return gk_fail_errno(err, path, "read");
    if (S_ISDIR(info.st_mode))
        return gk_fail(err, GK_ERR_IO, "%s: this is a folder; name a file, or convert it if it is a checkpoint", path);
    if (!S_ISREG(info.st_mode))
        return gk_fail(err, GK_ERR_IO, "%s: this is a pipe or a device; save it as a file first", path);
    if (info.st_size > 0) {
        void *data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_SHARED, source->fd, 0);
        if (data == MAP_FAILED)
            return gk_fail_errno(err, path, "map");
        source->data = data;
        source->size = (uint64_t)info.st_size;
    }
    source->modified = modified_at(&info);
    *out = source;
    return GK_OK;
}

gk_status gk_source_read_unchecked(const gk_source *source, uint64_t offset, size_t size, void *dst, gk_error *err) {
    if (gk_read_at(source->fd, offset, dst, size))
        return GK_OK;
    if (errno)
        return gk_fail_errno(err, source->path, "read");
    return gk_fail(err, GK_ERR_IO, "%s: the file shrank while it was being read; try again once it is whole",
                   source->path);
}

gk_status gk_source_read(const gk_source *source, uint64_t offset, size_t size, void *dst, gk_error *err) {
    GK_TRY(gk_source_read_unchecked(source, offset, size, dst, err));
    return gk_checksums_feed(source, offset, dst, size, err);
}

static gk_status fail_changed(const gk_source *source, gk_error *err) {
    return gk_fail(err, GK_ERR_IO, "%s: another program changed it meanwhile; try again when that is done",
                   source->path);
}

gk_status gk_source_check_unchanged(const gk_source *source, gk_error *err) {
    struct stat info;
    if (fstat(source->fd, &info) != 0)
        return gk_fail_errno(err, source->path, "read");
    return (uint64_t)info.st_size == source->size && modified_at(&info) == source->modified ? GK_OK
                                                                                            : fail_changed(source, err);
}

gk_status gk_source_check_current(const gk_source *source, gk_error *err) {
    return gk_path_names(source->path, source->fd) ? gk_source_check_unchanged(source, err) : fail_changed(source, err);
}

void gk_source_drop_pages(const gk_source *source) {
    if (source->size)
        madvise((void *)source->data, source->size, MADV_DONTNEED);
}

static gk_status read_all(int fd, const char *path, uint64_t limit, gk_buf *text, gk_error *err) {
    struct stat info;
    bool too_long = fstat(fd, &info) == 0 && S_ISREG(info.st_mode) && (uint64_t)info.st_size > limit;
    while (!too_long) {
        char chunk[1 << 14];
        ssize_t got = read(fd, chunk, sizeof chunk);
        if (got < 0 && errno != EINTR)
            return gk_fail_errno(err, path, "read");
        gk_buf_append(text, chunk, (size_t)GK_MAX(got, 0));
        if (text->failed)
            return gk_fail_memory(err);
        if (got == 0)
            return GK_OK;
        too_long = text->len > limit;
    }
    return gk_fail(err, GK_ERR_LIMIT, "%s: it is larger than the limit of %s; check that it is the right file", path,
                   gk_format_bytes(limit).text);
}

static void free_buf(void *buf) {
    gk_buf_free(buf);
}

gk_status gk_read_text(gk_arena *arena, const char *path, uint64_t limit, gk_str *out, gk_error *err) {
    gk_buf *buf = GK_NEW(arena, gk_buf, 1);
    if (!buf || !gk_arena_defer(arena, free_buf, buf))
        return gk_fail_memory(err);
    bool standard_input = strcmp(path, "-") == 0;
    int fd = standard_input ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return gk_fail_errno(err, path, "open");
    gk_status status = read_all(fd, path, limit, buf, err);
    if (!standard_input)
        close(fd);
    GK_TRY(status);

    gk_str text = gk_buf_str(buf);
    if (gk_str_starts(text, "\xff\xfe") || gk_str_starts(text, "\xfe\xff"))
        return gk_fail(err, GK_ERR_FORMAT, "%s: this text is UTF-16; save it as UTF-8", path);
    *out = gk_str_starts(text, "\xef\xbb\xbf") ? (gk_str){text.ptr + 3, text.len - 3} : text;
    return GK_OK;
}

gk_status gk_read_prompt(gk_arena *arena, const char *path, uint64_t limit, gk_str *out, gk_error *err) {
    gk_str rest, line;
    GK_TRY(gk_read_text(arena, path, limit, &rest, err));
    if (memchr(rest.ptr, '\0', rest.len))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it holds NUL bytes, so it is no prompt; give UTF-8 text",
                       strcmp(path, "-") ? path : "standard input");
    char *text = GK_NEW(arena, char, rest.len + 1);
    size_t len = 0;
    while (text && gk_str_next_line(&rest, &line)) {
        memcpy(text + len, line.ptr, line.len);
        len += line.len;
        text[len++] = '\n';
    }
    *out = len > 0 ? (gk_str){text, len - 1} : (gk_str){0};
    return gk_arena_check(arena, err);
}

const char *gk_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *gk_path_folder(gk_arena *arena, const char *path) {
    size_t len = (size_t)(gk_path_name(path) - path);
    return len == 0 ? "." : gk_arena_str(arena, (gk_str){path, len > 1 ? len - 1 : 1}).ptr;
}

gk_str gk_path_unpacked(const char *path) {
    const char *dot = strrchr(path, '.');
    return (gk_str){path, dot && strcasecmp(dot, ".gz") == 0 ? (size_t)(dot - path) : strlen(path)};
}

bool gk_path_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

const char *gk_path_join(gk_arena *arena, const char *folder, const char *name) {
    if (!folder)
        return NULL;
    return gk_arena_printf(arena, "%s%s%s", folder, gk_str_ends(gk_cstr(folder), "/") ? "" : "/", name).ptr;
}

bool gk_path_exists(const char *path) {
    return access(path, F_OK) == 0;
}
