/* Which of a repository's files a conversion needs. They are asked for by name, since not every mirror can list a
 * repository, and the config comes first, so that a model we cannot convert is refused before its weights are fetched.
 */
#include "convert/card.h"
#include "convert/config.h"
#include "convert/peft.h"
#include "convert/weights.h"
#include "hub/adapter.h"
#include "hub/hub.h"
#include "hub/repository.h"

enum { OPTIONAL = GK_REPO_FETCH | GK_REPO_OPTIONAL };

typedef struct job {
    gk_convert_options options;
    int weights;   /* As for gk_repo_file; without GK_REPO_FETCH they are only measured. */
    int64_t bytes; /* Of the weights; -1 if there are none. */
    gk_plan *plan; /* Of all but the weights. NULL for an adapter. */
} job;

/* Fetches the first of the names, which end with NULL, that the repository has. *found is NULL if it has none. */
static gk_status fetch_first(gk_repo *repo, int flags, const char *const *names, const char **found, gk_error *err) {
    for (; (*found = *names); names++) {
        int64_t size;
        GK_TRY(gk_repo_file(repo, *names, flags, &size, err));
        if (size >= 0)
            break;
    }
    return GK_OK;
}

#define FETCH_FIRST(repo, flags, found, err, ...)                                                                      \
    fetch_first(repo, flags, (const char *[]){__VA_ARGS__, NULL}, found, err)

/* transformers does not always ask for the optional files, so a cache that it filled need not know of them. They come
 * before the others, which lets a download that broke off always be noticed. */
static gk_status fetch_tokenizer(gk_repo *repo, gk_error *err) {
    static const char *const extras[] = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                                         "generation_config.json", "chat_template.jinja"};
    const char *json, *other;
    GK_TRY(FETCH_FIRST(repo, GK_REPO_FETCH, &json, err, "tokenizer.json"));
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, &other, err, "tokenizer.model", "spiece.model", "tokenizer.model.v3"));
    if (!json && !other) {
        GK_TRY(FETCH_FIRST(repo, GK_REPO_FETCH, &other, err, "vocab.json"));
        if (!other)
            return gk_fail(err, GK_ERR_IO, "%s: found no tokenizer there; check the name and the revision",
                           repo->source);
        GK_TRY(FETCH_FIRST(repo, GK_REPO_FETCH, &other, err, "merges.txt"));
    }
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, &other, err, "chat_template.json"));
    GK_TRY(gk_repo_folder(repo, "additional_chat_templates", ".jinja", err));
    for (size_t i = 0; i < GK_COUNT(extras); i++)
        GK_TRY(FETCH_FIRST(repo, GK_REPO_FETCH, &other, err, extras[i]));
    return GK_OK;
}

static gk_status fetch_shards(gk_repo *repo, gk_plan *scratch, const char *index, int flags, int64_t *bytes,
                              gk_error *err) {
    const char **names;
    GK_TRY(gk_weights_index(scratch, gk_repo_path(repo, index), &names, err));
    for (*bytes = 0; *names; names++) {
        int64_t size;
        GK_TRY(gk_repo_file(repo, *names, flags, &size, err));
        if (size < 0)
            return gk_fail(err, GK_ERR_IO, "%s: the shard %s, which %s lists, is missing; try another revision",
                           repo->source, *names, index);
        *bytes += size;
    }
    return GK_OK;
}

static gk_status fetch_meta_weights(gk_repo *repo, int flags, int64_t *bytes, gk_error *err) {
    flags |= GK_REPO_OPTIONAL; /* The shapes show a shard that is missing. */
    GK_TRY(gk_repo_file(repo, GK_META_SINGLE, flags, bytes, err));
    int64_t size = *bytes < 0 ? 0 : -1;
    for (int i = 0; size >= 0 && i < GK_MAX_META_SHARDS; i++) {
        GK_TRY(gk_repo_file(repo, gk_arena_printf(repo->arena, GK_META_SHARD, i).ptr, flags, &size, err));
        *bytes = size < 0 ? *bytes : GK_MAX(*bytes, 0) + size;
    }
    return GK_OK;
}

/* Weights that are in the cache already serve, even if the repository has them in a better form. */
static gk_status fetch_weights(gk_repo *repo, gk_plan *scratch, int flags, int64_t *bytes, gk_error *err) {
    const char *chosen[2] = {0};
    GK_TRY(gk_weights_configured(scratch, repo->snapshot, chosen, err));
    *chosen = *chosen ? *chosen : gk_weights_find(repo->arena, repo->snapshot);
    for (const char *const *name = *chosen ? chosen : gk_weight_files; *name; name++) {
        bool index = gk_str_ends(gk_cstr(*name), ".json");
        GK_TRY(gk_repo_file(repo, *name, (index ? GK_REPO_FETCH : flags) | GK_REPO_OPTIONAL, bytes, err));
        if (*bytes >= 0)
            return index ? fetch_shards(repo, scratch, *name, flags, bytes, err) : GK_OK;
    }
    return GK_OK;
}

static gk_status check_config(gk_repo *repo, const char *name, gk_error *err) {
    gk_plan *scratch;
    gk_config config;
    GK_TRY(gk_plan_create(repo->source, &scratch, err));
    gk_status status = gk_config_read(scratch, gk_repo_path(repo, name), &config, err);
    gk_plan_free(scratch);
    return status;
}

/* *name is NULL if there is none. */
static gk_status fetch_config(gk_repo *repo, const char **name, gk_error *err) {
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, name, err, "config.json", "params.json"));
    return *name || !repo->offline ? GK_OK : FETCH_FIRST(repo, GK_REPO_FETCH, name, err, "config.json");
}

/* An adapter cannot be described without its weights, which are small. */
static gk_status fetch_adapter(gk_repo *repo, const job *j, gk_error *err) {
    const char *found, *revision;
    if (!(j->weights & GK_REPO_FETCH) || j->options.vocab_only)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it is a PEFT adapter, with nothing to show but its weights; "
                       "converting it downloads them",
                       repo->source);
    GK_TRY(gk_peft_base_name(repo->arena, repo->snapshot, &found, &revision, err));
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, &found, err, GK_CARD_FILE));
    GK_TRY(fetch_first(repo, OPTIONAL, gk_peft_weight_files, &found, err));
    if (found)
        gk_repo_move_ref(repo);
    return GK_OK;
}

/* Everything but the weights, checked by making a plan of it. */
static gk_status fetch_description(gk_repo *repo, job *j, bool *meta, gk_error *err) {
    const char *name, *adapter, *modules, *card;
    gk_plan_free(j->plan);
    j->plan = NULL;
    GK_TRY(fetch_config(repo, &name, err));
    if (name)
        GK_TRY(check_config(repo, name, err));
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, &adapter, err, GK_PEFT_CONFIG));
    if (!name && adapter)
        return fetch_adapter(repo, j, err);
    if (!name)
        return gk_fail(err, GK_ERR_IO,
                       "%s: found no config.json there; check the name and the revision, or name a GGUF file as "
                       "hf:ORG/REPO/FILE.gguf",
                       repo->source);
    *meta = strcmp(name, "params.json") == 0;
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, &card, err, GK_CARD_FILE));
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, &modules, err, "modules.json"));
    if (modules)
        GK_TRY(FETCH_FIRST(repo, GK_REPO_FETCH, &modules, err, "1_Pooling/config.json"));
    GK_TRY(fetch_tokenizer(repo, err));
    gk_convert_options options = j->options;
    options.vocab_only = true;
    return gk_convert_open(repo->snapshot, &options, &j->plan, err);
}

/* A tokenizer alone does not displace a revision that has weights. */
static void move_ref_for_tokenizer(const gk_repo *repo) {
    static const char *const endings[] = {".safetensors", ".bin", ".pth", ".gguf"};
    const char *before = gk_repo_cached_snapshot(repo);
    gk_names files = before ? gk_folder_files(repo->arena, before, 0) : (gk_names){0};
    bool weights = false;
    for (size_t file = 0; file < files.count; file++)
        for (size_t i = 0; i < GK_COUNT(endings); i++)
            weights |= gk_str_ends(gk_cstr(files.items[file]), endings[i]);
    if (!weights)
        gk_repo_move_ref(repo);
}

static gk_status fetch_checkpoint(gk_repo *repo, void *state, gk_error *err) {
    job *j = state;
    bool meta = false, fetch = j->weights & GK_REPO_FETCH;
    j->bytes = -1;
    GK_TRY(fetch_description(repo, j, &meta, err));
    if (!j->plan)
        return GK_OK;
    if (fetch && j->options.vocab_only) {
        move_ref_for_tokenizer(repo);
        return GK_OK;
    }
    /* All shards are asked about before the first is fetched. */
    for (int pass = 0; pass <= fetch; pass++) {
        int flags = pass ? j->weights : 0;
        GK_TRY(meta ? fetch_meta_weights(repo, flags, &j->bytes, err)
                    : fetch_weights(repo, j->plan, flags, &j->bytes, err));
    }
    if (fetch && j->bytes < 0 && gk_peft_folder(repo->arena, repo->snapshot))
        return fetch_adapter(repo, j, err);
    if (fetch && j->bytes < 0)
        return gk_fail(err, GK_ERR_IO, "%s: %s", repo->source,
                       repo->offline ? "its weights are not in the cache; unset HF_HUB_OFFLINE to download them"
                                     : "found no weights there, as safetensors or PyTorch files");
    if (fetch)
        gk_repo_move_ref(repo);
    return GK_OK;
}

gk_status gk_repo_fetch_tokenizer(gk_repo *repo, gk_error *err) {
    const char *config;
    GK_TRY(FETCH_FIRST(repo, OPTIONAL, &config, err, "config.json", "params.json"));
    GK_TRY(fetch_tokenizer(repo, err));
    move_ref_for_tokenizer(repo);
    return GK_OK;
}

gk_status gk_repo_fetch_checkpoint(gk_repo *repo, bool vocab_only, gk_error *err) {
    job j = {.options = {.vocab_only = vocab_only}, .weights = GK_REPO_FETCH};
    gk_status status = fetch_checkpoint(repo, &j, err);
    gk_plan_free(j.plan);
    return status;
}

gk_status gk_repo_describe(gk_repo *repo, gk_convert_options options, gk_plan **out, gk_error *err) {
    job j = {.options = options};
    gk_status status = fetch_checkpoint(repo, &j, err);
    if (status != GK_OK) {
        gk_plan_free(j.plan);
        return status;
    }
    *out = j.plan;
    j.plan->path = repo->source;
    j.plan->origin.bytes = (uint64_t)GK_MAX(j.bytes, 0);
    if (j.bytes < 0)
        gk_plan_note(j.plan, "found no weights in %s", repo->offline ? "the cache" : "this checkpoint");
    else
        gk_plan_note(j.plan, "this checkpoint has %s of weights, which were not read; converting it downloads them",
                     gk_format_bytes((uint64_t)j.bytes).text);
    return GK_OK;
}

static gk_status describe(gk_repo *repo, void *state, gk_error *err) {
    job *j = state;
    return gk_repo_describe(repo, j->options, &j->plan, err);
}

static gk_status fetch_files(gk_repo *repo, gk_convert_options options, int flags, gk_error *err) {
    job j = {.options = options, .weights = flags};
    gk_status status = gk_repo_run(repo, fetch_checkpoint, &j, err);
    gk_plan_free(j.plan);
    return status;
}

static gk_status write_converted(gk_client *client, const char *path, gk_convert_options options, gk_hub_writer *write,
                                 void *state, gk_error *err) {
    gk_plan *plan;
    bool adapter = !options.vocab_only && (options.base ? gk_peft_folder(&client->arena, path) != NULL
                                                        : gk_convert_is_adapter(&client->arena, path));
    GK_TRY(gk_arena_check(&client->arena, err));
    if (options.base && !adapter)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: only the weights of a PEFT adapter have a base; name none", path);
    GK_TRY(adapter ? gk_hub_open_adapter(client, path, options, &plan, err)
                   : gk_convert_open(path, &options, &plan, err));
    gk_status status = write(plan, state, err);
    gk_plan_free(plan);
    return status;
}

static gk_status convert(gk_client *client, const char *source, gk_convert_options options, gk_hub_writer *write,
                         void *state, gk_error *err) {
    if (gk_path_exists(source))
        return write_converted(client, source, options, write, state, err);
    if (gk_str_starts(gk_cstr(source), "ollama:"))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: it is GGUF already; run, inspect or quantize it as it is", source);
    if (!gk_is_remote(source))
        return gk_fail(err, GK_ERR_IO,
                       "%s: no such file or folder; check the path, or for a model on the hub write hf:ORG/REPO",
                       source);
    gk_repo repo;
    GK_TRY(gk_repo_open(client, source, &repo, err));
    if (repo.file || repo.tag)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: a checkpoint is a whole repository; write hf:%s, or quantize a GGUF file instead", source,
                       repo.repository);
    if (client->options.dry_run) {
        job j = {.options = options};
        GK_TRY(gk_repo_run(&repo, describe, &j, err));
        gk_status status = write(j.plan, state, err);
        gk_plan_free(j.plan);
        return status;
    }
    gk_repo again = repo;
    GK_TRY(fetch_files(&repo, options, GK_REPO_FETCH | GK_REPO_UNCHECKED, err));
    gk_status status = write_converted(client, repo.snapshot, options, write, state, err);
    bool damage = status == GK_ERR_FORMAT || status == GK_ERR_UNSUPPORTED || status == GK_ERR_LIMIT;
    if (!damage || fetch_files(&again, options, GK_REPO_FETCH, &(gk_error){0}) != GK_OK || !again.downloaded)
        return status;
    return write_converted(client, again.snapshot, options, write, state, err);
}

gk_status gk_hub_convert(const char *source, gk_convert_options options, gk_hub_options hub, gk_hub_writer *write,
                         void *state, gk_error *err) {
    gk_client client = {.options = hub};
    gk_status status = convert(&client, source, options, write, state, err);
    gk_client_close(&client);
    return status;
}
