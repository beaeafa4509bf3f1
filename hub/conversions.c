#include "hub/conversions.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "convert/json.h"
#include "convert/weights.h"
#include "format/gguf.h"
#include "hub/cache.h"
#include "hub/env.h"
#include "hub/folder.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* Files that come and go beside a checkpoint, and that no conversion reads. */
static bool is_bystander(const char *name) {
    static const char *const endings[] = {".gguf", ".md", ".log", ".tmp", ".incomplete"};
    for (size_t i = 0; i < GK_COUNT(endings); i++)
        if (gk_str_ends(gk_cstr(name), endings[i]))
            return true;
    return gk_str_ends(gk_cstr(name), ".txt") && strcmp(name, "merges.txt") != 0;
}

/* The time of the last change of status is there for copies that keep the time of modification. */
static uint64_t hash_folder(gk_arena *arena, const char *folder, uint64_t hash) {
    gk_names files = gk_folder_files(arena, folder, 0);
    for (size_t i = 0; i < files.count; i++) {
        struct stat info;
        if (is_bystander(files.items[i]) || stat(gk_path_join(arena, folder, files.items[i]), &info) != 0)
            continue;
        int64_t facts[] = {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec, info.st_ctim.tv_sec,
                           info.st_ctim.tv_nsec};
        hash = XXH64(facts, sizeof facts, XXH64(files.items[i], strlen(files.items[i]), hash));
    }
    return hash;
}

static gk_status fingerprint(gk_arena *arena, const char *checkpoint, uint64_t *hash, gk_error *err) {
    const char *folder = gk_path_is_folder(checkpoint) ? checkpoint : gk_path_folder(arena, checkpoint);
    char real[PATH_MAX]; /* A snapshot's has the commit. */
    gk_str version = gk_arena_printf(arena, "%s %s", GK_VERSION, realpath(folder, real) ? real : folder);
    *hash = hash_folder(arena, folder, XXH64(version.ptr, version.len, 0));
    *hash = hash_folder(arena, gk_path_join(arena, folder, "additional_chat_templates"), *hash);
    gk_plan *scratch;
    const char *weights = NULL;
    GK_TRY(gk_plan_create(checkpoint, &scratch, err));
    /* A config that cannot be read is for the conversion to report. */
    if (gk_weights_configured(scratch, folder, &weights, NULL) == GK_OK && weights)
        *hash = hash_folder(arena, gk_path_folder(arena, gk_path_join(arena, folder, weights)), *hash);
    gk_plan_free(scratch);
    return gk_arena_check(arena, err);
}

static gk_status locate(gk_arena *arena, const gk_conversion *conversion, const char **path, gk_error *err) {
    uint64_t state, source = XXH64(conversion->source, strlen(conversion->source), conversion->vocab_only);
    GK_TRY(fingerprint(arena, conversion->checkpoint, &state, err));
    const char *label = conversion->label + strspn(conversion->label, ".");
    *path = gk_arena_printf(arena, "%s/%.200s-%016" PRIx64 "/%.200s%s-%012" PRIx64 ".gguf", gk_env_conversions(arena),
                            label, source, label, conversion->vocab_only ? "-vocab" : "", state >> 16)
                .ptr;
    return gk_arena_check(arena, err);
}

static gk_status announce(gk_client *client, const char *path) {
    gk_client_note(client, "using the converted model in %s", path);
    return GK_OK;
}

gk_status gk_conversion_find(gk_client *client, const gk_conversion *conversion, const char **path, gk_error *err) {
    GK_TRY(locate(&client->arena, conversion, path, err));
    if (gk_cache_is_whole_gguf(*path))
        return announce(client, *path);
    *path = NULL;
    return GK_OK;
}

/* A program that is running an earlier conversion keeps its mapping. */
static void remove_conversions(gk_arena *arena, const char *folder) {
    gk_names files = gk_folder_files(arena, folder, 0);
    for (size_t i = 0; i < files.count; i++)
        if (gk_str_ends(gk_cstr(files.items[i]), ".gguf"))
            unlink(gk_path_join(arena, folder, files.items[i]));
}

static gk_status convert(gk_client *client, const gk_conversion *conversion, const char *path, gk_error *err) {
    gk_plan *plan;
    GK_TRY(gk_convert_open(conversion->checkpoint, &(gk_convert_options){.vocab_only = conversion->vocab_only}, &plan,
                           err));
    for (size_t i = 0; i < plan->note_count; i++)
        gk_client_note(client, "note: %s", plan->notes[i]);
    gk_client_note(client, "converting it once, to %s (%s)", path, gk_format_bytes(gk_gguf_size(plan)).text);
    remove_conversions(&client->arena, gk_path_folder(&client->arena, path));
    gk_writing writing = {
        .threads = client->options.threads, .overwrite = GK_OVERWRITE_NAMED, .progress = client->options.progress};
    gk_status status = gk_gguf_write(plan, path, &writing, err);
    gk_plan_free(plan);
    return status;
}

/* The folder is private, as the checkpoint may be. */
static gk_status lock_folder(gk_client *client, const char *folder, int *fd, gk_error *err) {
    GK_TRY(gk_cache_make_parents(&client->arena, folder, err));
    if (mkdir(folder, 0700) != 0 && errno != EEXIST)
        return gk_fail_errno(err, folder, "create");
    return gk_cache_lock(client, gk_path_join(&client->arena, folder, ".lock"), "converting", "it", fd, err);
}

gk_status gk_conversion_get(gk_client *client, const gk_conversion *conversion, const char **path, gk_error *err) {
    GK_TRY(locate(&client->arena, conversion, path, err));
    if (gk_cache_is_whole_gguf(*path))
        return announce(client, *path);
    int fd;
    gk_status status = lock_folder(client, gk_path_folder(&client->arena, *path), &fd, err);
    if (status == GK_ERR_IO)
        return gk_fail(err, status, "%s, or set XDG_CACHE_HOME to a folder that can hold the converted model",
                       err->message);
    GK_TRY(status);
    status = gk_cache_is_whole_gguf(*path) ? announce(client, *path) : convert(client, conversion, *path, err);
    if (fd >= 0)
        close(fd);
    return status;
}
