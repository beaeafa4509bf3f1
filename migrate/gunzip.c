/* Readers need to seek and the trial needs a mapping, so the content goes to a file that never gets a name. */
#include "migrate/gunzip.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

enum { PIECE_BYTES = 1 << 20 };

typedef struct unpacked {
    const gk_source *packed;
    gk_outfile *content;
    struct unpacked *next;
} unpacked;

typedef struct {
    gk_opener opener;
    gk_arena arena;
    const char *folder;
    gk_progress progress;
    unpacked *files;
    int users;
} gunzip;

/* The two descriptors share one offset, which sources never use. */
static gzFile open_stream(const gk_source *source) {
    int fd = fcntl(source->fd, F_DUPFD_CLOEXEC, 0);
    gzFile stream = fd < 0 ? NULL : gzdopen(fd, "rb");
    if (fd >= 0 && !stream)
        close(fd);
    return stream;
}

bool gk_sniff_gzip(const char *path, gk_file_kind *kind, bool *is_ggla) {
    gk_arena arena = {0};
    const gk_source *source;
    uint8_t magic[4] = {0};
    gzFile stream = gk_source_open(&arena, path, &source, NULL) == GK_OK ? open_stream(source) : NULL;
    if (stream && !gzdirect(stream))
        gzread(stream, magic, sizeof magic);
    gzclose(stream);
    gk_arena_free(&arena);
    *kind = gk_sniff(&(gk_source){.data = magic, .size = sizeof magic});
    if (is_ggla)
        *is_ggla = memcmp(magic, "algg", sizeof magic) == 0;
    return *kind != GK_KIND_OTHER;
}

bool gk_is_gzip(const char *path) {
    gk_arena arena = {0};
    const gk_source *source;
    bool is_gzip = gk_source_open(&arena, path, &source, NULL) == GK_OK &&
                   gk_str_starts((gk_str){(const char *)source->data, source->size}, "\x1f\x8b");
    gk_arena_free(&arena);
    return is_gzip;
}

static gk_status inflate_all(gunzip *g, const unpacked *file, gzFile stream, char *bytes, gk_error *err) {
    for (uint64_t at = 0;;) {
        int got = gzread(stream, bytes, PIECE_BYTES), cause;
        gzerror(stream, &cause);
        if (cause == Z_ERRNO)
            return gk_fail_errno(err, file->packed->path, "read");
        if (cause == Z_MEM_ERROR)
            return gk_fail_memory(err);
        if (cause != Z_OK)
            return gk_fail(err, GK_ERR_FORMAT, "%s: this gzip file is %s; download or copy it again",
                           file->packed->path, cause == Z_BUF_ERROR ? "cut short" : "damaged");
        GK_TRY(gk_outfile_write(file->content, at, bytes, (size_t)got, err));
        GK_TRY(gk_progress_report(&g->progress, "unpacking", got ? (uint64_t)gzoffset(stream) : file->packed->size,
                                  file->packed->size, err));
        if (got == 0)
            return GK_OK;
        at += (uint64_t)got;
    }
}

static gk_status unpack(gunzip *g, const char *path, unpacked **out, gk_error *err) {
    unpacked *file = *out = GK_NEW(&g->arena, unpacked, 1);
    GK_TRY(file ? gk_source_open(&g->arena, path, &file->packed, err) : gk_fail_memory(err));
    GK_TRY(gk_outfile_scratch(&g->arena, g->folder, file->packed->size, &file->content, err));
    char *bytes = malloc(PIECE_BYTES);
    gzFile stream = open_stream(file->packed);
    gk_status status = stream && bytes ? inflate_all(g, file, stream, bytes, err) : gk_fail_memory(err);
    gzclose(stream);
    free(bytes);
    GK_TRY(status);
    file->next = g->files;
    g->files = file;
    return GK_OK;
}

static void release(void *object) {
    gunzip *g = object;
    if (--g->users > 0)
        return;
    gk_arena_free(&g->arena);
    free(g);
}

static gk_status retain(gunzip *g, gk_arena *arena, gk_error *err) {
    g->users++;
    return gk_arena_defer(arena, release, g) ? GK_OK : gk_fail_memory(err);
}

static gk_status open_content(const gk_opener *opener, gk_arena *arena, const char *path, const gk_source **out,
                              gk_error *err) {
    gunzip *g = (gunzip *)opener;
    unpacked *file = g->files;
    while (file && strcmp(file->packed->path, path) != 0)
        file = file->next;
    if (!file)
        GK_TRY(unpack(g, path, &file, err));
    GK_TRY(gk_outfile_as_source(file->content, arena, path, out, err));
    ((gk_source *)*out)->packed = file->packed;
    return retain(g, arena, err);
}

gk_status gk_gunzip_opener(gk_arena *arena, const char *folder, gk_progress progress, const gk_opener **out,
                           gk_error *err) {
    gunzip *g = malloc(sizeof *g);
    if (!g)
        return gk_fail_memory(err);
    *g = (gunzip){.opener = {open_content}, .folder = folder, .progress = progress};
    *out = &g->opener;
    return retain(g, arena, err);
}
