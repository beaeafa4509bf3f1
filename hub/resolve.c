/* From what a user calls a model to a path. */
#include <limits.h>
#include <stdlib.h>

#include "convert/json.h"
#include "format/parts.h"
#include "format/sniff.h"
#include "hub/cache.h"
#include "hub/conversions.h"
#include "hub/names.h"
#include "hub/ollama.h"
#include "hub/repository.h"

typedef struct request {
    gk_need need;
    const char *path;
    gk_conversion conversion; /* Still to be made, if there is no path. */
} request;

/* The file, or every part of the split GGUF that it belongs to. *first is the one to open. */
static gk_status fetch_parts(gk_repo *repo, const char *file, int flags, const char **first, gk_error *err) {
    gk_part_name part = {0};
    bool split = gk_shard_name_parse(file, &part);
    for (part.number = 1; part.number <= (split ? part.count : 1); part.number++) {
        const char *name = split ? gk_shard_name(repo->arena, part) : file;
        int64_t size;
        GK_TRY(gk_repo_file(repo, name, flags | GK_REPO_OPTIONAL, &size, err));
        if (size < 0)
            return gk_fail(err, GK_ERR_IO, "%s: found no %s %s", repo->source, name,
                           repo->offline ? "in the cache; unset HF_HUB_OFFLINE to download it"
                                         : "there; check the name and the revision");
        if (part.number == 1)
            *first = gk_repo_path(repo, name);
    }
    return GK_OK;
}

/* Hashing gigabytes would hold up every start, so a cached model that is only run is checked if it fails to open. */
static gk_status fetch_gguf(gk_repo *repo, const char *file, request *r, gk_error *err) {
    bool hasty = r->need == GK_NEED_RUNNABLE || r->need == GK_NEED_VOCAB;
    GK_TRY(fetch_parts(repo, file, GK_REPO_FETCH | (hasty ? GK_REPO_UNCHECKED : 0), &r->path, err));
    if (hasty && !gk_cache_is_whole_gguf(r->path))
        GK_TRY(fetch_parts(repo, file, GK_REPO_FETCH, &r->path, err));
    gk_repo_move_ref(repo);
    gk_repo_remember(repo, file);
    return GK_OK;
}

static gk_status fetch(gk_repo *repo, void *state, gk_error *err) {
    request *r = state;
    const char *file;
    r->path = NULL;
    GK_TRY(gk_repo_choose(repo, &file, err));
    if (file)
        return fetch_gguf(repo, file, r, err);
    bool converted = r->need != GK_NEED_ANY && r->need != GK_NEED_TOKENIZER, vocab_only = r->need == GK_NEED_VOCAB;
    r->conversion = (gk_conversion){
        .checkpoint = repo->snapshot,
        .source = gk_arena_printf(repo->arena, "hf:%s@%s", repo->repository, repo->revision).ptr,
        .label = gk_path_name(repo->repository),
        .vocab_only = vocab_only,
    };
    /* A commit's files never change, so there is nothing more to ask about one that has been converted. */
    if (converted && (repo->offline || gk_repo_is_pinned(repo)))
        GK_TRY(gk_conversion_find(repo->client, &r->conversion, &r->path, err));
    if (r->path && !vocab_only)
        gk_repo_move_ref(repo);
    if (r->path)
        return GK_OK;
    GK_TRY(r->need == GK_NEED_TOKENIZER ? gk_repo_fetch_tokenizer(repo, err)
                                        : gk_repo_fetch_checkpoint(repo, vocab_only, err));
    r->conversion.checkpoint = repo->snapshot;
    r->path = converted ? NULL : repo->snapshot;
    return GK_OK;
}

static bool is_checkpoint(gk_arena *arena, const char *path) {
    const char *folder = gk_path_is_folder(path) ? path : gk_path_folder(arena, path);
    gk_file_kind kind;
    return (gk_path_exists(gk_path_join(arena, folder, "config.json")) ||
            gk_path_exists(gk_path_join(arena, folder, "params.json"))) &&
           gk_sniff_path(path, &kind, NULL) == GK_OK &&
           (kind == GK_KIND_FOLDER || kind == GK_KIND_SAFETENSORS || kind == GK_KIND_PYTORCH);
}

static gk_status resolve(gk_client *client, const char *name, gk_need need, const char **path, gk_error *err) {
    *path = name;
    if (gk_has_scheme(name, "ollama:"))
        return gk_ollama_find(client, name, path, err);
    if (gk_is_remote(name)) {
        gk_repo repo;
        request r = {.need = need};
        GK_TRY(gk_repo_open(client, name, &repo, err));
        GK_TRY(gk_repo_run(&repo, fetch, &r, err));
        return (*path = r.path) ? GK_OK : gk_conversion_get(client, &r.conversion, path, err);
    }
    char real[PATH_MAX];
    if (need != GK_NEED_RUNNABLE && need != GK_NEED_VOCAB)
        return GK_OK;
    GK_TRY(need == GK_NEED_RUNNABLE ? gk_convert_refuse_adapter(&client->arena, name, err) : GK_OK);
    if (!is_checkpoint(&client->arena, name))
        return GK_OK;
    /* A file's own link is not followed: it belongs to the folder that has its config. */
    bool is_folder = gk_path_is_folder(name);
    if (!realpath(is_folder ? name : gk_path_folder(&client->arena, name), real))
        return gk_fail_errno(err, name, "resolve");
    gk_conversion local = {.checkpoint = name,
                           .source = gk_path_join(&client->arena, real, is_folder ? "" : gk_path_name(name)),
                           .label = gk_path_name(real),
                           .vocab_only = need == GK_NEED_VOCAB};
    return gk_conversion_get(client, &local, path, err);
}

gk_status gk_hub_resolve(gk_arena *arena, const char *name, gk_need need, gk_hub_options options, const char **path,
                         gk_error *err) {
    gk_client client = {.options = options};
    const char *found;
    gk_status status = resolve(&client, name, need, &found, err);
    if (status == GK_OK && (status = gk_arena_check(&client.arena, err)) == GK_OK)
        *path = found == name ? name : gk_arena_str(arena, gk_cstr(found)).ptr;
    gk_client_close(&client);
    return status == GK_OK ? gk_arena_check(arena, err) : status;
}
