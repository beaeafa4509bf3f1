/* The cache holds models--ORG--REPO/, and in it blobs/HASH, snapshots/COMMIT/FILE as links to those, and refs/REVISION
 * naming a commit. Whatever a user or a server supplies is checked before it becomes part of such a path. */
#include "cli/hub.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/download.h"
#include "cli/libcurl.h"
#include "convert/json.h"

enum { COMMIT_DIGITS = 40, SHA256_DIGITS = 64 };

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *home(gk_arena *arena) {
    if (setting("HF_HOME"))
        return setting("HF_HOME");
    if (setting("XDG_CACHE_HOME"))
        return gk_path_join(arena, setting("XDG_CACHE_HOME"), "huggingface");
    return gk_path_join(arena, setting("HOME") ? setting("HOME") : ".", ".cache/huggingface");
}

/* Ends in a slash. */
static const char *endpoint(gk_arena *arena) {
    return gk_path_join(arena, setting("HF_ENDPOINT") ? setting("HF_ENDPOINT") : "https://huggingface.co", "");
}

cli_request cli_hub_request(gk_arena *arena, const char *url) {
    cli_request request = {.url = url};
    if (!gk_str_starts(gk_cstr(url), endpoint(arena)) || arena->failed)
        return request;
    gk_str token = gk_cstr(setting("HF_TOKEN") ? setting("HF_TOKEN") : "");
    if (token.len || gk_read_text(arena, gk_path_join(arena, home(arena), "token"), 4096, &token, NULL) == GK_OK)
        request.token = gk_arena_str(arena, gk_str_trim(token)).ptr;
    return request;
}

/* Parts between slashes, none of them empty or starting with a dot. */
static bool stays_inside(const char *path) {
    gk_str text = gk_cstr(path);
    return text.len && !strchr("./", *path) && !gk_str_ends(text, "/") && !strstr(path, "/.") && !strstr(path, "//");
}

gk_status cli_hub_open(gk_arena *arena, const char *source, cli_hub *out, gk_error *err) {
    GK_TRY(cli_curl_load(err));
    const char *name = source + strlen("hf:"), *at = strrchr(name, '@');
    const char *path = gk_arena_str(arena, (gk_str){name, at ? (size_t)(at - name) : strlen(name)}).ptr;
    const char *slash = strchr(path, '/'), *end = slash ? slash + 1 + strcspn(slash + 1, "/") : NULL;
    const char *root = setting("HF_HUB_CACHE") ? setting("HF_HUB_CACHE") : gk_path_join(arena, home(arena), "hub");
    const char *offline = setting("HF_HUB_OFFLINE");
    GK_TRY(gk_arena_check(arena, err));
    if (!slash || !stays_inside(path) || (at && !stays_inside(at + 1)))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: not a name on the hub; write hf:ORG/REPO[/FILE][@REVISION]", source);
    *out = (cli_hub){
        .arena = arena,
        .source = source,
        .repository = gk_arena_str(arena, (gk_str){path, (size_t)(end - path)}).ptr,
        .revision = at ? at + 1 : "main",
        .file = *end ? end + 1 : NULL,
        .cache = gk_arena_printf(arena, "%s/models--%.*s--%.*s", root, (int)(slash - path), path,
                                 (int)(end - slash - 1), slash + 1)
                     .ptr,
        .offline = offline && strcmp(offline, "0") != 0 && strcasecmp(offline, "false") != 0,
    };
    return gk_arena_check(arena, err);
}

/* Percent-encodes all but the slashes of a path. */
static const char *escape(gk_arena *arena, const char *text, bool path) {
    size_t len = path ? strcspn(text, "/") : strlen(text);
    char *part = cli_curl.easy_escape(NULL, text, (int)len);
    arena->failed |= !part;
    const char *rest = text[len] ? escape(arena, text + len + 1, path) : "";
    const char *whole = gk_arena_printf(arena, "%s%s%s", part ? part : "", text[len] ? "/" : "", rest).ptr;
    cli_curl.free(part);
    return whole;
}

const char *cli_hub_url(const cli_hub *hub, const char *file) {
    gk_arena *arena = hub->arena;
    return gk_arena_printf(arena, "%s%s/resolve/%s/%s", endpoint(arena), escape(arena, hub->repository, true),
                           escape(arena, hub->revision, false), escape(arena, file, true))
        .ptr;
}

const char *cli_hub_path(const cli_hub *hub, const char *file) {
    return gk_path_join(hub->arena, hub->snapshot, file);
}

static const char *in_cache(const cli_hub *hub, const char *folder, const char *name) {
    return gk_arena_printf(hub->arena, "%s/%s/%s", hub->cache, folder, name).ptr;
}

static gk_status make_parents(gk_arena *arena, const char *path, gk_error *err) {
    const char *folder = gk_path_folder(arena, path);
    GK_TRY(gk_arena_check(arena, err));
    if (gk_path_is_folder(folder))
        return GK_OK;
    GK_TRY(make_parents(arena, folder, err));
    return mkdir(folder, 0777) == 0 || errno == EEXIST ? GK_OK : gk_fail_errno(err, folder, "create");
}

/* ---- Which snapshot */

/* The commit that the revision was when last seen, if its snapshot is there. */
static bool use_cached_snapshot(cli_hub *hub) {
    gk_str commit = gk_cstr(hub->revision);
    if (gk_read_text(hub->arena, in_cache(hub, "refs", hub->revision), 64, &commit, NULL) != GK_OK)
        commit = gk_cstr(hub->revision);
    const char *name = gk_arena_str(hub->arena, gk_str_trim(commit)).ptr, *folder = in_cache(hub, "snapshots", name);
    if (!stays_inside(name) || !gk_path_is_folder(folder))
        return false;
    hub->snapshot = folder;
    return hub->offline = hub->pinned = true;
}

/* Later requests name the commit, so that all files come from the same one. */
static gk_status pin(cli_hub *hub, const char *commit, gk_error *err) {
    hub->pinned = cli_is_hex(commit, COMMIT_DIGITS);
    hub->snapshot = in_cache(hub, "snapshots", hub->pinned ? commit : hub->revision);
    if (!hub->pinned || strcmp(commit, hub->revision) == 0)
        return GK_OK;
    const char *ref = in_cache(hub, "refs", hub->revision);
    hub->revision = gk_arena_str(hub->arena, gk_cstr(commit)).ptr;
    /* The ref serves only later runs without a network, so a cache that is read-only does no harm here. */
    if (make_parents(hub->arena, ref, NULL) == GK_OK)
        gk_outfile_save(ref, NULL, true, gk_cstr(commit), NULL);
    return gk_arena_check(hub->arena, err);
}

/* ---- Files */

static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

static gk_status store(cli_hub *hub, const char *file, const cli_reply *about, gk_error *err) {
    bool hashed = cli_is_hex(about->etag, COMMIT_DIGITS) || cli_is_hex(about->etag, SHA256_DIGITS);
    const char *path = cli_hub_path(hub, file), *blob = hashed ? in_cache(hub, "blobs", about->etag) : path;
    cli_request request = cli_hub_request(hub->arena, cli_hub_url(hub, file));
    request.to = (uint64_t)about->size;
    request.stage = file;
    request.progress = cli_progress();
    GK_TRY(make_parents(hub->arena, path, err));
    GK_TRY(make_parents(hub->arena, blob, err));
    if (!hashed) {
        cli_note("the server gives no hash for %s: only its size is checked", file);
        return cli_download(hub->arena, request, NULL, path, err);
    }
    if (size_of(blob) != about->size)
        GK_TRY(cli_download(hub->arena, request, about->etag, blob, err));

    const char *target = blob + strlen(hub->cache) + 1;
    for (const char *c = path + strlen(hub->cache) + 1; *c; c++)
        target = *c == '/' ? gk_path_join(hub->arena, "..", target) : target;
    GK_TRY(gk_arena_check(hub->arena, err));
    unlink(path);
    return symlink(target, path) == 0 ? GK_OK : gk_fail_errno(err, path, "create");
}

static gk_status ask_server(cli_hub *hub, const char *file, bool download, int64_t *size, gk_error *err) {
    cli_request request = cli_hub_request(hub->arena, cli_hub_url(hub, file));
    cli_reply about;
    GK_TRY(gk_arena_check(hub->arena, err));
    gk_status status = cli_http_head(&request, &about, err);
    if (about.status == 404)
        return GK_OK;
    if (status == GK_ERR_IO && !hub->snapshot && use_cached_snapshot(hub)) {
        cli_note("%s", err->message);
        cli_note("using the files that are already in the cache");
        *size = size_of(cli_hub_path(hub, file));
        return GK_OK;
    }
    GK_TRY(status);
    if ((*size = about.size) < 0)
        return gk_fail(err, GK_ERR_IO, "%s: the server does not give its size; check HF_ENDPOINT", request.url);
    if (!hub->snapshot)
        GK_TRY(pin(hub, about.commit, err));
    if (!download || (hub->pinned && size_of(cli_hub_path(hub, file)) == about.size))
        return GK_OK;
    return store(hub, file, &about, err);
}

gk_status cli_hub_file(cli_hub *hub, const char *file, bool download, int64_t *size, gk_error *err) {
    if (hub->offline && !hub->snapshot && !use_cached_snapshot(hub))
        return gk_fail(err, GK_ERR_IO, "%s: it is not in the cache; unset HF_HUB_OFFLINE to download it", hub->source);
    *size = hub->offline ? size_of(cli_hub_path(hub, file)) : -1;
    if (!hub->offline)
        GK_TRY(ask_server(hub, file, download, size, err));
    return gk_arena_check(hub->arena, err);
}
