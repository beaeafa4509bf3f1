#include "format/replace.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <utf8proc.h>

#include "format/gguf_header.h"
#include "format/hashes.h"

/* ---- Inputs */

/* Whether the paths differ at most in letter case and in how accents are composed. True if memory runs out. */
static bool spelled_alike(const char *a, const char *b) {
    char real[2][PATH_MAX];
    if (!realpath(a, real[0]) || !realpath(b, real[1]))
        return false;
    char *folded[2];
    for (int i = 0; i < 2; i++)
        folded[i] = (char *)utf8proc_NFKC_Casefold((const utf8proc_uint8_t *)real[i]);
    bool alike = folded[0] && folded[1] ? strcmp(folded[0], folded[1]) == 0 : strcasecmp(real[0], real[1]) == 0;
    free(folded[0]);
    free(folded[1]);
    return alike;
}

/* On exFAT through FUSE, and on some network shares, each spelling of a file's name has an inode number of its own. */
static bool is_same_file(const char *path, const struct stat *info, const char *input, const struct stat *other) {
    if (info->st_dev != other->st_dev)
        return false;
    return info->st_ino == other->st_ino ||
           (info->st_size == other->st_size && info->st_mtime == other->st_mtime && spelled_alike(path, input));
}

static const char *find_input(const gk_output *output, const struct stat *info) {
    struct stat other;
    for (size_t i = 0; output->plan && i < output->plan->input_count; i++) {
        const gk_source *input = gk_source_file(output->plan->inputs[i]);
        if (fstat(input->fd, &other) == 0 && is_same_file(output->path, info, input->path, &other))
            return input->path;
    }
    for (const char *const *input = output->inputs; input && *input; input++)
        if (stat(*input, &other) == 0 && is_same_file(output->path, info, *input, &other))
            return *input;
    return NULL;
}

bool gk_same_place(const char *a, const char *b) {
    gk_arena arena = {0};
    struct stat first, second;
    bool same = strcasecmp(gk_path_name(a), gk_path_name(b)) == 0 && stat(gk_path_folder(&arena, a), &first) == 0 &&
                stat(gk_path_folder(&arena, b), &second) == 0 && first.st_dev == second.st_dev &&
                first.st_ino == second.st_ino;
    gk_arena_free(&arena);
    return same || strcmp(a, b) == 0;
}

/* ---- Originals */

/* Each of these sets *what if the file is no earlier output, to say what it is. */

static gk_status judge_gguf(const gk_output *output, gk_plan *old, const gk_source *source, const char **what,
                            gk_error *err) {
    gk_status status = gk_gguf_parse_header(old, source, &(gk_gguf_options){0}, NULL);
    if (status == GK_ERR_MEMORY)
        return gk_fail_memory(err);
    /* A later shard goes with the first, which is checked too. */
    bool ours =
        status == GK_OK && (gk_meta_get(&old->meta, GK_KEY_TABLE_HASH) || gk_meta_int(&old->meta, "split.no", 0) > 0);
    if (status == GK_OK && (old->origin.version < 3 || old->origin.big_endian))
        *what = "an early GGUF file";
    else if (!ours && output->overwrite != GK_OVERWRITE_NAMED)
        *what = "a GGUF file that ggkit did not write";
    return GK_OK;
}

static bool has_foreign_extension(const gk_output *output) {
    const char *dot = strrchr(gk_path_name(output->path), '.');
    return dot && output->kind != GK_KIND_OTHER &&
           strcasecmp(dot, output->kind == GK_KIND_GGUF ? ".gguf" : ".bin") != 0;
}

static gk_status judge(const gk_output *output, gk_plan *old, const char **what, gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_plan_open_source(old, output->path, &source, err));
    gk_file_kind kind = gk_sniff(source);
    bool is_export = source->size >= 8 && memcmp(source->data, "tjgg\3\0\0\0", 8) == 0;
    if (kind == GK_KIND_GGUF && output->kind == kind)
        return judge_gguf(output, old, source, what, err);
    if (kind == GK_KIND_GGUF)
        *what = "a GGUF file";
    else if (kind == GK_KIND_LEGACY && !(output->kind == kind && is_export))
        *what = "a model from before GGUF";
    else if (kind == GK_KIND_SAFETENSORS || kind == GK_KIND_PYTORCH)
        *what = "a checkpoint";
    else if (kind == GK_KIND_OTHER && source->size && output->overwrite != GK_OVERWRITE_NAMED &&
             has_foreign_extension(output))
        *what = "another kind of file";
    return GK_OK;
}

static gk_status check_existing(const gk_output *output, gk_error *err) {
    gk_plan *old;
    const char *what = NULL;
    GK_TRY(gk_plan_create(output->path, &old, err));
    gk_status status = judge(output, old, &what, err);
    gk_plan_free(old);
    GK_TRY(status);
    if (what)
        return gk_fail(
            err, GK_ERR_IO,
            "%s: it is %s, not an earlier output, and may be the only copy; choose another name, or delete it yourself",
            output->path, what);
    if (output->overwrite == GK_OVERWRITE_NEVER)
        return gk_fail(err, GK_ERR_IO, "%s: it already exists; choose another name, or allow it to be overwritten",
                       output->path);
    return GK_OK;
}

static gk_status check_absent(const char *path, gk_error *err) {
    if (!*gk_path_name(path))
        return gk_fail(err, GK_ERR_IO, "'%s' is not a file name; name the output", path);
    gk_arena arena = {0};
    bool writable = access(gk_path_folder(&arena, path), W_OK | X_OK) == 0;
    gk_status status = writable ? GK_OK : arena.failed ? gk_fail_memory(err) : gk_fail_errno(err, path, "create");
    gk_arena_free(&arena);
    return status;
}

gk_status gk_output_check(const gk_output *output, gk_error *err) {
    const char *path = output->path;
    struct stat entry, info;
    if (output->edited)
        return gk_source_check_current(output->edited, err);
    if (output->check_place)
        GK_TRY(output->check_place(path, err));
    if (lstat(path, &entry) != 0)
        return errno == ENOENT ? check_absent(path, err) : gk_fail_errno(err, path, "create");
    const char *input = stat(path, &info) == 0 ? find_input(output, &info) : NULL;
    if (input)
        return gk_fail(err, GK_ERR_IO, "%s: it is the same file as the input %s; choose another name", path, input);
    if (!S_ISREG(entry.st_mode))
        return gk_fail(err, GK_ERR_IO, "%s: it is a %s; name a regular file to write", path,
                       S_ISDIR(entry.st_mode)   ? "folder"
                       : S_ISLNK(entry.st_mode) ? "symbolic link"
                                                : "pipe or a device");
    return check_existing(output, err);
}

/* ---- Attributes */

#ifdef __APPLE__
#define listxattr(path, names, size) listxattr(path, names, size, 0)
#define getxattr(path, name, value, size) getxattr(path, name, value, size, 0, 0)
#define fsetxattr(fd, name, value, size, flags) fsetxattr(fd, name, value, size, 0, flags)
#define fremovexattr(fd, name) fremovexattr(fd, name, 0)
#endif

#define ACCESS_LIST "system.posix_acl_access"

/* False with errno set if one was left behind. */
static bool copy_extended_attributes(const char *path, int fd, bool same_group) {
    enum { MOST_BYTES = 1 << 16 }; /* Linux's limit, on the list and on each value. */
    char *names = malloc(2 * (size_t)MOST_BYTES);
    if (!names)
        return false;
    char *value = names + MOST_BYTES;
    fremovexattr(fd, ACCESS_LIST); /* The folder's default, which the old file may not have had. */
    ssize_t len = listxattr(path, names, MOST_BYTES);
    int failure = len < 0 && errno != ENOTSUP && errno != ENOSYS ? errno : 0;
    for (const char *name = names; name < names + GK_MAX(len, 0); name += strlen(name) + 1) {
        if (!same_group && strcmp(name, ACCESS_LIST) == 0)
            continue;
        ssize_t size = getxattr(path, name, value, MOST_BYTES);
        /* Security labels are the system's to give, and it may refuse even the one that it has given already. */
        if ((size < 0 || fsetxattr(fd, name, value, (size_t)size, 0) != 0) &&
            !gk_str_starts(gk_cstr(name), "security."))
            failure = errno;
    }
    free(names);
    errno = failure;
    return failure == 0;
}

gk_status gk_output_inherit(const gk_output *output, int fd, gk_error *err) {
    struct stat old, now;
    if (lstat(output->path, &old) != 0)
        return GK_OK;
    /* Some file systems refuse these calls and give every file the same owner and mode, so the result is what counts.
     */
    (void)!fchown(fd, (uid_t)-1, old.st_gid);
    bool same_group = fstat(fd, &now) == 0 && now.st_gid == old.st_gid;
    if (!copy_extended_attributes(output->path, fd, same_group) && (output->edited || errno == ENOMEM))
        return gk_fail_errno(err, output->path, "keep its extended attributes");
    (void)!fchown(fd, old.st_uid, (gid_t)-1);
    mode_t others = old.st_mode & S_IRWXO;
    fchmod(fd, old.st_mode & (same_group ? 07777 : S_IRWXU | others << 3 | others));
    if (output->edited &&
        (fstat(fd, &now) != 0 || now.st_uid != old.st_uid || !same_group || now.st_mode != old.st_mode))
        return gk_fail(
            err, GK_ERR_IO,
            "%s: rewriting it would change its owner, group or mode; edit it as its owner, or write an edited copy",
            output->path);
    return GK_OK;
}
