/* Whatever a user or a server supplies is checked before it becomes part of a path in the cache. */
#include "cli/hub.h"

#include <sys/stat.h>
#include <unistd.h>

#include "cli/download.h"
#include "cli/hub_cache.h"
#include "cli/hub_env.h"
#include "cli/libcurl.h"
#include "convert/cache.h"

enum { MAX_LISTING_BYTES = 1 << 20 };

static bool dry_run;

void cli_hub_set_dry_run(bool value) {
    dry_run = value;
}

/* ---- Names */

/* Parts between slashes, none of them empty or starting with a dot. */
static bool stays_inside(const char *path) {
    gk_str text = gk_cstr(path);
    return text.len && !strchr("./", *path) && !gk_str_ends(text, "/") && !strstr(path, "/.") && !strstr(path, "//");
}

static const char *in_cache(const cli_hub *hub, const char *folder, const char *name) {
    return gk_arena_printf(hub->arena, "%s/%s/%s", hub->cache, folder, name).ptr;
}

static const char *of_commit(const cli_hub *hub, const char *folder, const char *file) {
    return gk_path_join(hub->arena, in_cache(hub, folder, hub->commit), file);
}

const char *cli_hub_path(const cli_hub *hub, const char *file) {
    return of_commit(hub, "snapshots", file);
}

static void use_commit(cli_hub *hub, const char *commit) {
    hub->commit = gk_arena_str(hub->arena, gk_cstr(commit)).ptr;
    hub->snapshot = in_cache(hub, "snapshots", commit);
}

/* Whether the files are those of a commit, and so never change. */
static bool is_pinned(const cli_hub *hub) {
    return hub->commit && gk_is_hex(hub->commit, GK_SHA1_DIGITS);
}

gk_status cli_hub_open(gk_arena *arena, const char *source, cli_hub *out, gk_error *err) {
    const char *name = source + strlen("hf:"), *at = strrchr(name, '@');
    const char *path = gk_arena_str(arena, (gk_str){name, at ? (size_t)(at - name) : strlen(name)}).ptr;
    const char *slash = strchr(path, '/'), *end = slash ? slash + 1 + strcspn(slash + 1, "/") : NULL;
    GK_TRY(gk_arena_check(arena, err));
    if (!slash || !stays_inside(path) || (at && !stays_inside(at + 1)))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: not a name on the hub; write hf:ORG/REPO[/FILE][@REVISION]", source);
    *out = (cli_hub){
        .arena = arena,
        .source = source,
        .repository = gk_arena_str(arena, (gk_str){path, (size_t)(end - path)}).ptr,
        .revision = at ? at + 1 : "main",
        .file = *end ? end + 1 : NULL,
        .cache = gk_arena_printf(arena, "%s/models--%.*s--%.*s", cli_env_cache(arena), (int)(slash - path), path,
                                 (int)(end - slash - 1), slash + 1)
                     .ptr,
    };
    if (gk_is_hex(out->revision, GK_SHA1_DIGITS))
        use_commit(out, out->revision);
    return gk_arena_check(arena, err);
}

/* ---- Requests */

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

cli_request cli_url_request(gk_arena *arena, const char *url) {
    bool on_hub = gk_str_starts(gk_cstr(url), cli_env_endpoint(arena)) && !arena->failed;
    return (cli_request){.url = url, .token = on_hub ? cli_env_token(arena) : NULL, .reconnect = on_hub};
}

static cli_request request_for(const cli_hub *hub, const char *root, const char *verb, const char *file) {
    gk_arena *arena = hub->arena;
    const char *revision = escape(arena, hub->commit ? hub->commit : hub->revision, false);
    cli_request request = cli_url_request(arena, gk_arena_printf(arena, "%s%s%s/%s/%s/%s", cli_env_endpoint(arena),
                                                                 root, escape(arena, hub->repository, true), verb,
                                                                 revision, escape(arena, file, true))
                                                     .ptr);
    request.once = hub->hasty && !hub->answered;
    return request;
}

cli_request cli_hub_request(const cli_hub *hub, const char *file) {
    return request_for(hub, "", "resolve", file);
}

/* ---- Which snapshot */

static const char *cached_commit(const cli_hub *hub) {
    gk_str text;
    if (gk_read_text(hub->arena, in_cache(hub, "refs", hub->revision), 64, &text, NULL) != GK_OK)
        text = gk_cstr(hub->revision);
    const char *commit = gk_arena_str(hub->arena, gk_str_trim(text)).ptr;
    return stays_inside(commit) && gk_path_is_folder(in_cache(hub, "snapshots", commit)) ? commit : NULL;
}

const char *cli_hub_cached_snapshot(const cli_hub *hub) {
    const char *commit = cached_commit(hub);
    return commit ? in_cache(hub, "snapshots", commit) : NULL;
}

/* Refs and records serve only later runs, so a cache that is read-only does no harm. */
static void record(const cli_hub *hub, const char *path, const char *text) {
    gk_str before;
    if (gk_read_text(hub->arena, path, MAX_LISTING_BYTES, &before, NULL) != GK_OK || !gk_str_is(before, text))
        cli_cache_save(hub->arena, path, gk_cstr(text), NULL);
}

void cli_hub_move_ref(const cli_hub *hub) {
    if (!dry_run && !hub->offline && is_pinned(hub) && strcmp(hub->commit, hub->revision) != 0)
        record(hub, in_cache(hub, "refs", hub->revision), hub->commit);
}

static gk_status run_offline(cli_hub *hub, cli_hub_job *job, void *state, gk_error *err) {
    const char *commit = cached_commit(hub);
    if (!commit)
        return gk_fail(err, GK_ERR_IO, "%s: it is not in the cache; unset HF_HUB_OFFLINE to download it", hub->source);
    use_commit(hub, commit);
    hub->offline = true;
    return job(hub, state, err);
}

gk_status cli_hub_run(cli_hub *hub, cli_hub_job *job, void *state, gk_error *err) {
    if (cli_env_offline())
        return run_offline(hub, job, state, err);
    GK_TRY(cli_curl_load(err));
    const cli_hub untouched = *hub;
    const char *cached = cached_commit(hub);
    hub->hasty = cached != NULL;
    gk_status status = job(hub, state, err);
    /* Once the hub has named a newer commit, the cached one would be the wrong model. */
    bool answered = hub->answered;
    if (status != GK_ERR_IO || !cached || (answered && !(hub->commit && strcmp(hub->commit, cached) == 0)))
        return status;
    gk_error unreachable = *err;
    status = run_offline(hub, job, state, err);
    if (status == GK_OK) {
        cli_note("%s", unreachable.message);
        cli_note("using the files that are already in the cache");
    }
    if (status == GK_OK || status == GK_ERR_CANCELLED)
        return status;
    *hub = untouched;
    *err = unreachable;
    return answered ? GK_ERR_IO : job(hub, state, err);
}

/* ---- Files */

static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

static gk_progress progress(void) {
    gk_progress bar = cli_progress();
    return cli_env_flag("HF_HUB_DISABLE_PROGRESS_BARS") ? (gk_progress){0} : bar;
}

/* A file that is missing or damaged is no failure, but not `sound`. */
static gk_status check(const char *path, const char *hash, bool *sound, gk_error *err) {
    gk_progress bar = progress();
    gk_status status = gk_path_exists(path) ? gk_cache_check_file(path, hash, &bar, err) : GK_ERR_FORMAT;
    *sound = status == GK_OK;
    return status == GK_ERR_FORMAT ? GK_OK : status;
}

static gk_status download(cli_hub *hub, const char *file, int64_t size, const char *hash, const char *path, bool locked,
                          gk_error *err) {
    cli_request request = cli_hub_request(hub, file);
    request.to = (uint64_t)size;
    request.stage = file;
    request.progress = progress();
    GK_TRY(cli_cache_make_parents(hub->arena, path, err));
    hub->downloaded = true;
    return cli_download(hub->arena, request, hash, path, locked, err);
}

static gk_status store_blob(cli_hub *hub, const char *file, const cli_reply *about, bool locked, gk_error *err) {
    const char *path = cli_hub_path(hub, file), *blob = in_cache(hub, "blobs", about->etag);
    bool sound;
    GK_TRY(check(gk_path_exists(blob) ? blob : path, about->etag, &sound, err));
    if (sound && !gk_path_exists(blob))
        return GK_OK;
    if (!sound && (gk_path_exists(blob) || (gk_path_exists(path) && is_pinned(hub))))
        cli_note("the cached %s does not match its hash", file);
    if (!sound)
        GK_TRY(download(hub, file, about->size, about->etag, blob, locked, err));
    const char *target = blob + strlen(hub->cache) + 1;
    for (const char *c = path + strlen(hub->cache) + 1; *c; c++)
        target = *c == '/' ? gk_path_join(hub->arena, "..", target) : target;
    return cli_cache_link(hub->arena, blob, target, path, !sound, err);
}

static gk_status store(cli_hub *hub, const char *file, const cli_reply *about, gk_error *err) {
    gk_arena *arena = hub->arena;
    bool hashed = gk_is_blob_hash(about->etag);
    if (!hashed && is_pinned(hub) && size_of(cli_hub_path(hub, file)) == about->size)
        return GK_OK;
    if (!hashed)
        cli_note("the server gives no hash for %s: only its size is checked", file);
    const char *lock = gk_arena_printf(arena, "%s/.locks/%s/%s.lock", gk_path_folder(arena, hub->cache),
                                       gk_path_name(hub->cache), hashed ? about->etag : "unhashed")
                           .ptr;
    int fd;
    GK_TRY(cli_cache_lock(arena, lock, file, &fd, err));
    gk_status status = hashed ? store_blob(hub, file, about, fd >= 0, err)
                              : download(hub, file, about->size, NULL, cli_hub_path(hub, file), fd >= 0, err);
    if (fd >= 0)
        close(fd);
    return status;
}

static void record_reply(const cli_hub *hub, const char *file, const cli_reply *about) {
    if (about->size >= 0) {
        unlink(of_commit(hub, ".no_exist", file));
        if (is_pinned(hub) && gk_is_blob_hash(about->etag))
            record(hub, of_commit(hub, ".hashes", file), about->etag);
        return;
    }
    record(hub, of_commit(hub, ".no_exist", file), "");
    if (!is_pinned(hub))
        unlink(cli_hub_path(hub, file));
}

/* *about has a size of -1 if the repository lacks the file. */
static gk_status describe(cli_hub *hub, const char *file, cli_reply *about, gk_error *err) {
    cli_request request = cli_hub_request(hub, file);
    GK_TRY(gk_arena_check(hub->arena, err));
    gk_status status = cli_http_head(&request, about, err);
    bool absent = about->status == 404 && (!*about->error || strcmp(about->error, "EntryNotFound") == 0);
    hub->answered |= status == GK_OK || absent || strcmp(about->error, "RevisionNotFound") == 0;
    if (!absent)
        GK_TRY(status);
    if (!absent && about->size < 0)
        return gk_fail(err, GK_ERR_IO, "%s: the server does not give its size; check HF_ENDPOINT", request.url);
    bool named = gk_is_hex(about->commit, GK_SHA1_DIGITS);
    if (!hub->commit && (named || !absent)) /* Later requests name it, so that all files come from the same one. */
        use_commit(hub, named ? about->commit : hub->revision);
    about->size = absent ? -1 : about->size;
    if (hub->commit)
        record_reply(hub, file, about);
    return GK_OK;
}

/* Sets *settled unless the hub has to be asked. */
static gk_status look_in_cache(cli_hub *hub, const char *file, int flags, int64_t *size, bool *settled, gk_error *err) {
    const char *path = cli_hub_path(hub, file), *hash = gk_cache_hash(hub->arena, path);
    if ((*size = size_of(path)) >= 0) {
        bool checked = hash && (flags & (CLI_HUB_FETCH | CLI_HUB_UNCHECKED)) == CLI_HUB_FETCH;
        gk_progress bar = progress();
        *settled = hash || hub->offline;
        return !checked       ? GK_OK
               : hub->offline ? gk_cache_check_file(path, hash, &bar, err)
                              : check(path, hash, settled, err);
    }
    json_object *tree = gk_cache_tree(hub->arena, hub->cache, hub->commit);
    /* A mirror may lack a file for a while, so a record of its absence counts only without the network. */
    bool absent = flags & CLI_HUB_OPTIONAL || gk_path_exists(of_commit(hub, ".no_exist", file));
    *settled = !hash && (tree ? !json_object_object_get(tree, file) : hub->offline && absent);
    if (*settled || !hub->offline)
        return GK_OK;
    return gk_fail(err, GK_ERR_IO, "%s: the cache %s %s; unset HF_HUB_OFFLINE to complete it%s%s", hub->source,
                   hash ? "lacks" : "does not say whether the repository has", file,
                   hash ? "" : ", or take it as it is by naming ", hash ? "" : hub->snapshot);
}

gk_status cli_hub_file(cli_hub *hub, const char *file, int flags, int64_t *size, gk_error *err) {
    if (!stays_inside(file))
        return gk_fail(err, GK_ERR_FORMAT, "%s: the name \"%s\" is hidden or lies outside it; do not trust this model",
                       hub->source, file);
    bool settled = false;
    if (hub->offline || is_pinned(hub))
        GK_TRY(look_in_cache(hub, file, flags, size, &settled, err));
    if (settled)
        return gk_arena_check(hub->arena, err);
    cli_reply about;
    bool unpinned = !is_pinned(hub), unhashed = unpinned || !gk_cache_hash(hub->arena, cli_hub_path(hub, file));
    GK_TRY(describe(hub, file, &about, err));
    if (about.size >= 0 && is_pinned(hub) && unhashed) /* What the hub has just said may settle it. */
        GK_TRY(look_in_cache(hub, file, flags, size, &settled, err));
    if ((*size = about.size) >= 0 && flags & CLI_HUB_FETCH && !(settled && gk_path_exists(cli_hub_path(hub, file))))
        GK_TRY(store(hub, file, &about, err));
    return gk_arena_check(hub->arena, err);
}

/* ---- Folders */

/* The hub's JSON array, as the "files" of an object. */
static gk_status ask_for_listing(cli_hub *hub, const char *folder, gk_str *out, gk_error *err) {
    cli_request request = request_for(hub, "api/models/", "tree", folder);
    cli_reply reply;
    request.to = MAX_LISTING_BYTES;
    request.memory = GK_NEW(hub->arena, char, MAX_LISTING_BYTES);
    GK_TRY(gk_arena_check(hub->arena, err));
    gk_status status = cli_http_get(&request, &reply, err);
    bool refused = reply.status / 100 == 4 || reply.status == 501;
    if (!refused || reply.status == 408 || reply.status == 429)
        GK_TRY(status);
    hub->answered = true;
    gk_str list = reply.status == 404 ? gk_cstr("[]") : (gk_str){request.memory, reply.end};
    *out = gk_arena_printf(hub->arena, "{\"files\":%.*s}", (int)list.len, list.ptr);
    return gk_arena_check(hub->arena, err);
}

static json_object *parse_listing(cli_hub *hub, gk_str text) {
    json_object *root;
    if (gk_json_parse(hub->arena, "", text, &root, NULL) != GK_OK)
        return NULL;
    root = gk_json_get(root, "files");
    return json_object_is_type(root, json_type_array) ? root : NULL;
}

static gk_status fetch_listed(cli_hub *hub, const char *file, const char *folder, const char *suffix, gk_error *err) {
    int64_t size = 0;
    if (strcmp(gk_path_folder(hub->arena, file), folder) == 0 && gk_str_ends(gk_cstr(file), suffix))
        GK_TRY(cli_hub_file(hub, file, CLI_HUB_FETCH, &size, err));
    return size >= 0 ? GK_OK
                     : gk_fail(err, GK_ERR_IO, "%s: %s is listed but missing; try another revision", hub->source, file);
}

gk_status cli_hub_folder(cli_hub *hub, const char *folder, const char *suffix, gk_error *err) {
    json_object *tree = gk_cache_tree(hub->arena, hub->cache, hub->commit), *files = NULL;
    for (gk_json_member m = gk_json_members(tree); gk_json_next(&m);)
        GK_TRY(fetch_listed(hub, m.key, folder, suffix, err));
    const char *saved = of_commit(hub, ".listings", folder);
    gk_str text;
    if (hub->offline && gk_read_text(hub->arena, saved, MAX_LISTING_BYTES, &text, NULL) == GK_OK)
        files = parse_listing(hub, text);
    if (!tree && !hub->offline) {
        GK_TRY(ask_for_listing(hub, folder, &text, err));
        if ((files = parse_listing(hub, text)))
            record(hub, saved, text.ptr);
        else
            cli_note("the server does not list folders, so any files in %s/ are left out", folder);
    }
    for (size_t i = 0; i < gk_json_length(files); i++)
        GK_TRY(fetch_listed(hub, gk_json_text(gk_json_at(files, i), "path").ptr, folder, suffix, err));
    return gk_arena_check(hub->arena, err);
}
