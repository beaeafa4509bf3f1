/* Whatever a user or a server supplies is checked before it becomes part of a path in the cache. */
#include "hub/repository.h"

#include <sys/stat.h>
#include <unistd.h>

#include "convert/cache.h"
#include "hub/cache.h"
#include "hub/download.h"
#include "hub/env.h"

enum { MAX_LISTING_BYTES = 1 << 20 };

/* ---- Names */

bool gk_stays_inside(const char *path) {
    gk_str text = gk_cstr(path);
    return text.len && !strchr("./", *path) && !gk_str_ends(text, "/") && !strstr(path, "/.") && !strstr(path, "//");
}

static const char *in_cache(const gk_repo *repo, const char *folder, const char *name) {
    return gk_arena_printf(repo->arena, "%s/%s/%s", repo->cache, folder, name).ptr;
}

static const char *of_commit(const gk_repo *repo, const char *folder, const char *file) {
    return gk_path_join(repo->arena, in_cache(repo, folder, repo->commit), file);
}

const char *gk_repo_path(const gk_repo *repo, const char *file) {
    return of_commit(repo, "snapshots", file);
}

void gk_repo_use_commit(gk_repo *repo, const char *commit) {
    repo->commit = gk_arena_str(repo->arena, gk_cstr(commit)).ptr;
    repo->snapshot = in_cache(repo, "snapshots", commit);
}

bool gk_repo_is_pinned(const gk_repo *repo) {
    return repo->commit && gk_is_hex(repo->commit, GK_SHA1_DIGITS);
}

gk_status gk_repo_open(gk_client *client, const char *source, gk_repo *out, gk_error *err) {
    gk_arena *arena = &client->arena;
    if (!gk_str_starts(gk_cstr(source), "hf:"))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: download it first, or name a model on the hub as hf:ORG/REPO",
                       source);
    const char *name = source + strlen("hf:"), *at = strrchr(name, '@');
    size_t len = at ? (size_t)(at - name) : strlen(name), plain = strcspn(name, ":@");
    /* A colon after the repository's name starts a tag; a later one is part of a file's name. */
    const char *first = strchr(name, '/'), *tag = NULL;
    if (plain < len && name[plain] == ':' && first && first + 1 + strcspn(first + 1, "/") > name + plain) {
        tag = gk_arena_str(arena, (gk_str){name + plain + 1, len - plain - 1}).ptr;
        len = plain;
    }
    const char *path = gk_arena_str(arena, (gk_str){name, len}).ptr;
    const char *slash = strchr(path, '/'), *end = slash ? slash + 1 + strcspn(slash + 1, "/") : NULL;
    GK_TRY(gk_arena_check(arena, err));
    if (!slash || !gk_stays_inside(path) || (at && !gk_stays_inside(at + 1)) || (tag && !gk_stays_inside(tag)))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: not a name on the hub; write hf:ORG/REPO[:TAG or /FILE][@REVISION]",
                       source);
    *out = (gk_repo){
        .client = client,
        .arena = arena,
        .source = source,
        .repository = gk_arena_str(arena, (gk_str){path, (size_t)(end - path)}).ptr,
        .revision = at ? at + 1 : "main",
        .tag = tag,
        .file = *end ? end + 1 : NULL,
        .cache = gk_arena_printf(arena, "%s/models--%.*s--%.*s", gk_env_cache(arena), (int)(slash - path), path,
                                 (int)(end - slash - 1), slash + 1)
                     .ptr,
    };
    if (gk_is_hex(out->revision, GK_SHA1_DIGITS))
        gk_repo_use_commit(out, out->revision);
    return gk_arena_check(arena, err);
}

/* ---- Requests */

/* Percent-encodes all but the slashes of a path. */
static const char *escape(gk_client *client, const char *text, bool path) {
    gk_arena *arena = &client->arena;
    size_t len = path ? strcspn(text, "/") : strlen(text);
    char *part = client->curl.easy_escape(NULL, text, (int)len);
    arena->failed |= !part;
    const char *rest = text[len] ? escape(client, text + len + 1, path) : "";
    const char *whole = gk_arena_printf(arena, "%s%s%s", part ? part : "", text[len] ? "/" : "", rest).ptr;
    client->curl.free(part);
    return whole;
}

gk_request gk_url_request(gk_client *client, const char *url) {
    gk_arena *arena = &client->arena;
    bool on_hub = gk_str_starts(gk_cstr(url), gk_env_endpoint(arena)) && !arena->failed;
    return (gk_request){
        .client = client, .url = url, .token = on_hub ? gk_env_token(arena) : NULL, .reconnect = on_hub};
}

static gk_request request_for(const gk_repo *repo, const char *root, const char *verb, const char *file) {
    gk_arena *arena = repo->arena;
    const char *revision = escape(repo->client, repo->commit ? repo->commit : repo->revision, false);
    gk_request request =
        gk_url_request(repo->client, gk_arena_printf(arena, "%s%s%s/%s/%s/%s", gk_env_endpoint(arena), root,
                                                     escape(repo->client, repo->repository, true), verb, revision,
                                                     escape(repo->client, file, true))
                                         .ptr);
    request.once = repo->hasty && !repo->answered;
    return request;
}

gk_request gk_repo_request(const gk_repo *repo, const char *file) {
    return request_for(repo, "", "resolve", file);
}

gk_request gk_repo_api_request(const gk_repo *repo, const char *verb, const char *path) {
    return request_for(repo, "api/models/", verb, path);
}

/* ---- Which snapshot */

static const char *cached_commit(const gk_repo *repo) {
    gk_str text;
    if (gk_read_text(repo->arena, in_cache(repo, "refs", repo->revision), 64, &text, NULL) != GK_OK)
        text = gk_cstr(repo->revision);
    const char *commit = gk_arena_str(repo->arena, gk_str_trim(text)).ptr;
    return gk_stays_inside(commit) && gk_path_is_folder(in_cache(repo, "snapshots", commit)) ? commit : NULL;
}

const char *gk_repo_cached_snapshot(const gk_repo *repo) {
    const char *commit = cached_commit(repo);
    return commit ? in_cache(repo, "snapshots", commit) : NULL;
}

void gk_repo_record(const gk_repo *repo, const char *path, const char *text) {
    gk_str before;
    if (gk_read_text(repo->arena, path, MAX_LISTING_BYTES, &before, NULL) != GK_OK || !gk_str_is(before, text))
        gk_cache_save(repo->arena, path, gk_cstr(text), NULL);
}

void gk_repo_move_ref(const gk_repo *repo) {
    if (!repo->client->options.dry_run && !repo->offline && gk_repo_is_pinned(repo) &&
        strcmp(repo->commit, repo->revision) != 0)
        gk_repo_record(repo, in_cache(repo, "refs", repo->revision), repo->commit);
}

static gk_status run_offline(gk_repo *repo, gk_repo_job *job, void *state, gk_error *err) {
    const char *commit = cached_commit(repo);
    if (!commit)
        return gk_fail(err, GK_ERR_IO, "%s: it is not in the cache; unset HF_HUB_OFFLINE to download it", repo->source);
    gk_repo_use_commit(repo, commit);
    repo->offline = true;
    return job(repo, state, err);
}

gk_status gk_repo_run(gk_repo *repo, gk_repo_job *job, void *state, gk_error *err) {
    if (gk_env_offline())
        return run_offline(repo, job, state, err);
    GK_TRY(gk_client_start(repo->client, err));
    const gk_repo untouched = *repo;
    const char *cached = cached_commit(repo);
    repo->hasty = cached != NULL;
    gk_status status = job(repo, state, err);
    /* Once the hub has named a newer commit, the cached one would be the wrong model. */
    bool answered = repo->answered;
    if (status != GK_ERR_IO || !cached || (answered && !(repo->commit && strcmp(repo->commit, cached) == 0)))
        return status;
    gk_error unreachable = *err;
    status = run_offline(repo, job, state, err);
    if (status == GK_OK) {
        gk_client_note(repo->client, "%s", unreachable.message);
        gk_client_note(repo->client, "using the files that are already in the cache");
    }
    if (status == GK_OK || status == GK_ERR_CANCELLED)
        return status;
    *repo = untouched;
    *err = unreachable;
    return answered ? GK_ERR_IO : job(repo, state, err);
}

/* ---- Files */

static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

static gk_progress progress(const gk_repo *repo) {
    return gk_env_flag("HF_HUB_DISABLE_PROGRESS_BARS") ? (gk_progress){0} : repo->client->options.progress;
}

/* A file that is missing or damaged is no failure, but not `sound`. */
static gk_status check(const gk_repo *repo, const char *path, const char *hash, bool *sound, gk_error *err) {
    gk_progress bar = progress(repo);
    gk_status status = gk_path_exists(path) ? gk_cache_check_file(path, hash, &bar, err) : GK_ERR_FORMAT;
    *sound = status == GK_OK;
    return status == GK_ERR_FORMAT ? GK_OK : status;
}

static gk_status download(gk_repo *repo, const char *file, int64_t size, const char *hash, const char *path,
                          bool locked, gk_error *err) {
    gk_request request = gk_repo_request(repo, file);
    request.to = (uint64_t)size;
    request.stage = file;
    request.progress = progress(repo);
    GK_TRY(gk_cache_make_parents(repo->arena, path, err));
    repo->downloaded = true;
    return gk_download(repo->arena, request, hash, path, locked, err);
}

static gk_status store_blob(gk_repo *repo, const char *file, const gk_response *about, bool locked, gk_error *err) {
    const char *path = gk_repo_path(repo, file), *blob = in_cache(repo, "blobs", about->etag);
    bool sound;
    GK_TRY(check(repo, gk_path_exists(blob) ? blob : path, about->etag, &sound, err));
    if (sound && !gk_path_exists(blob))
        return GK_OK;
    if (!sound && (gk_path_exists(blob) || (gk_path_exists(path) && gk_repo_is_pinned(repo))))
        gk_client_note(repo->client, "the cached %s does not match its hash", file);
    if (!sound)
        GK_TRY(download(repo, file, about->size, about->etag, blob, locked, err));
    const char *target = blob + strlen(repo->cache) + 1;
    for (const char *c = path + strlen(repo->cache) + 1; *c; c++)
        target = *c == '/' ? gk_path_join(repo->arena, "..", target) : target;
    return gk_cache_link(repo->arena, blob, target, path, !sound, err);
}

static gk_status store(gk_repo *repo, const char *file, const gk_response *about, gk_error *err) {
    gk_arena *arena = repo->arena;
    bool hashed = gk_is_blob_hash(about->etag);
    if (!hashed && gk_repo_is_pinned(repo) && size_of(gk_repo_path(repo, file)) == about->size)
        return GK_OK;
    if (!hashed)
        gk_client_note(repo->client, "the server gives no hash for %s: only its size is checked", file);
    const char *lock = gk_arena_printf(arena, "%s/.locks/%s/%s.lock", gk_path_folder(arena, repo->cache),
                                       gk_path_name(repo->cache), hashed ? about->etag : "unhashed")
                           .ptr;
    int fd;
    GK_TRY(gk_cache_lock(repo->client, lock, "downloading", file, &fd, err));
    gk_status status = hashed ? store_blob(repo, file, about, fd >= 0, err)
                              : download(repo, file, about->size, NULL, gk_repo_path(repo, file), fd >= 0, err);
    if (fd >= 0)
        close(fd);
    return status;
}

static void record_reply(const gk_repo *repo, const char *file, const gk_response *about) {
    if (about->size >= 0) {
        unlink(of_commit(repo, ".no_exist", file));
        if (gk_repo_is_pinned(repo) && gk_is_blob_hash(about->etag))
            gk_repo_record(repo, of_commit(repo, ".hashes", file), about->etag);
        return;
    }
    gk_repo_record(repo, of_commit(repo, ".no_exist", file), "");
    if (!gk_repo_is_pinned(repo))
        unlink(gk_repo_path(repo, file));
}

/* *about has a size of -1 if the repository lacks the file. */
static gk_status describe(gk_repo *repo, const char *file, gk_response *about, gk_error *err) {
    gk_request request = gk_repo_request(repo, file);
    GK_TRY(gk_arena_check(repo->arena, err));
    gk_status status = gk_http_head(&request, about, err);
    bool absent = about->status == 404 && (!*about->error || strcmp(about->error, "EntryNotFound") == 0);
    repo->answered |= status == GK_OK || absent || strcmp(about->error, "RevisionNotFound") == 0;
    if (!absent)
        GK_TRY(status);
    if (!absent && about->size < 0)
        return gk_fail(err, GK_ERR_IO, "%s: the server does not give its size; check HF_ENDPOINT", request.url);
    bool named = gk_is_hex(about->commit, GK_SHA1_DIGITS);
    if (!repo->commit && (named || !absent)) /* Later requests name it, so that all files come from the same one. */
        gk_repo_use_commit(repo, named ? about->commit : repo->revision);
    about->size = absent ? -1 : about->size;
    if (repo->commit)
        record_reply(repo, file, about);
    return GK_OK;
}

/* Sets *settled unless the hub has to be asked. */
static gk_status look_in_cache(gk_repo *repo, const char *file, int flags, int64_t *size, bool *settled,
                               gk_error *err) {
    const char *path = gk_repo_path(repo, file), *hash = gk_cache_hash(repo->arena, path);
    if ((*size = size_of(path)) >= 0) {
        bool checked = hash && (flags & (GK_REPO_FETCH | GK_REPO_UNCHECKED)) == GK_REPO_FETCH;
        gk_progress bar = progress(repo);
        *settled = hash || repo->offline;
        return !checked        ? GK_OK
               : repo->offline ? gk_cache_check_file(path, hash, &bar, err)
                               : check(repo, path, hash, settled, err);
    }
    json_object *tree = gk_cache_tree(repo->arena, repo->cache, repo->commit);
    /* A mirror may lack a file for a while, so a record of its absence counts only without the network. */
    bool absent = flags & GK_REPO_OPTIONAL || gk_path_exists(of_commit(repo, ".no_exist", file));
    *settled = !hash && (tree ? !json_object_object_get(tree, file) : repo->offline && absent);
    if (*settled || !repo->offline)
        return GK_OK;
    return gk_fail(err, GK_ERR_IO, "%s: the cache %s %s; unset HF_HUB_OFFLINE to complete it%s%s", repo->source,
                   hash ? "lacks" : "does not say whether the repository has", file,
                   hash ? "" : ", or take it as it is by naming ", hash ? "" : repo->snapshot);
}

gk_status gk_repo_file(gk_repo *repo, const char *file, int flags, int64_t *size, gk_error *err) {
    if (!gk_stays_inside(file))
        return gk_fail(err, GK_ERR_FORMAT, "%s: the name \"%s\" is hidden or lies outside it; do not trust this model",
                       repo->source, file);
    bool settled = false;
    if (repo->offline || gk_repo_is_pinned(repo))
        GK_TRY(look_in_cache(repo, file, flags, size, &settled, err));
    if (settled)
        return gk_arena_check(repo->arena, err);
    gk_response about;
    bool unpinned = !gk_repo_is_pinned(repo),
         unhashed = unpinned || !gk_cache_hash(repo->arena, gk_repo_path(repo, file));
    GK_TRY(describe(repo, file, &about, err));
    if (about.size >= 0 && gk_repo_is_pinned(repo) && unhashed) /* What the hub has just said may settle it. */
        GK_TRY(look_in_cache(repo, file, flags, size, &settled, err));
    if ((*size = about.size) >= 0 && flags & GK_REPO_FETCH && !(settled && gk_path_exists(gk_repo_path(repo, file))))
        GK_TRY(store(repo, file, &about, err));
    return gk_arena_check(repo->arena, err);
}

/* ---- Folders */

/* The hub's JSON array, as the "files" of an object. */
static gk_status ask_for_listing(gk_repo *repo, const char *folder, gk_str *out, gk_error *err) {
    gk_request request = gk_repo_api_request(repo, "tree", folder);
    gk_response reply;
    request.to = MAX_LISTING_BYTES;
    request.memory = GK_NEW(repo->arena, char, MAX_LISTING_BYTES);
    GK_TRY(gk_arena_check(repo->arena, err));
    gk_status status = gk_http_get(&request, &reply, err);
    if (!gk_response_is_refusal(&reply))
        GK_TRY(status);
    repo->answered = true;
    gk_str list = reply.status == 404 ? gk_cstr("[]") : (gk_str){request.memory, reply.end};
    *out = gk_arena_printf(repo->arena, "{\"files\":%.*s}", (int)list.len, list.ptr);
    return gk_arena_check(repo->arena, err);
}

static json_object *parse_listing(gk_repo *repo, gk_str text) {
    json_object *root;
    if (gk_json_parse(repo->arena, "", text, &root, NULL) != GK_OK)
        return NULL;
    root = gk_json_get(root, "files");
    return json_object_is_type(root, json_type_array) ? root : NULL;
}

static gk_status fetch_listed(gk_repo *repo, const char *file, const char *folder, const char *suffix, gk_error *err) {
    int64_t size = 0;
    if (strcmp(gk_path_folder(repo->arena, file), folder) == 0 && gk_str_ends(gk_cstr(file), suffix))
        GK_TRY(gk_repo_file(repo, file, GK_REPO_FETCH, &size, err));
    return size >= 0
               ? GK_OK
               : gk_fail(err, GK_ERR_IO, "%s: %s is listed but missing; try another revision", repo->source, file);
}

gk_status gk_repo_folder(gk_repo *repo, const char *folder, const char *suffix, gk_error *err) {
    json_object *tree = gk_cache_tree(repo->arena, repo->cache, repo->commit), *files = NULL;
    for (gk_json_member m = gk_json_members(tree); gk_json_next(&m);)
        GK_TRY(fetch_listed(repo, m.key, folder, suffix, err));
    const char *saved = of_commit(repo, ".listings", folder);
    gk_str text;
    if (repo->offline && gk_read_text(repo->arena, saved, MAX_LISTING_BYTES, &text, NULL) == GK_OK)
        files = parse_listing(repo, text);
    if (!tree && !repo->offline) {
        GK_TRY(ask_for_listing(repo, folder, &text, err));
        if ((files = parse_listing(repo, text)))
            gk_repo_record(repo, saved, text.ptr);
        else
            gk_client_note(repo->client, "the server does not list folders, so any files in %s/ are left out", folder);
    }
    for (size_t i = 0; i < gk_json_length(files); i++)
        GK_TRY(fetch_listed(repo, gk_json_text(gk_json_at(files, i), "path").ptr, folder, suffix, err));
    return gk_arena_check(repo->arena, err);
}
