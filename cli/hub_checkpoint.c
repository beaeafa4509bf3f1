/* Which of a repository's files a conversion needs. They are asked for by name, since not every mirror can list a
 * repository, and the config comes first, so that a model we cannot convert is refused before its weights are fetched.
 */
#include <dirent.h>

#include "cli/hub.h"
#include "cli/remote.h"
#include "convert/config.h"
#include "convert/weights.h"
#include "format/parts.h"

enum { OPTIONAL = CLI_HUB_FETCH | CLI_HUB_OPTIONAL };

typedef struct job {
    gk_convert_options options;
    int weights;   /* As for cli_hub_file; without CLI_HUB_FETCH they are only measured. */
    int64_t bytes; /* Of the weights; -1 if there are none. */
    gk_plan *plan; /* Of all but the weights. */
} job;

/* The last job that left cached weights unchecked. */
static job unchecked;

/* Fetches the first of the names, which end with NULL, that the repository has. *found is NULL if it has none. */
static gk_status fetch_first(cli_hub *hub, int flags, const char *const *names, const char **found, gk_error *err) {
    for (; (*found = *names); names++) {
        int64_t size;
        GK_TRY(cli_hub_file(hub, *names, flags, &size, err));
        if (size >= 0)
            break;
    }
    return GK_OK;
}

#define FETCH_FIRST(hub, flags, found, err, ...)                                                                       \
    fetch_first(hub, flags, (const char *[]){__VA_ARGS__, NULL}, found, err)

/* transformers does not always ask for the optional files, so a cache that it filled need not know of them. They come
 * before the others, which lets a download that broke off always be noticed. */
static gk_status fetch_tokenizer(cli_hub *hub, gk_error *err) {
    static const char *const extras[] = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                                         "generation_config.json", "chat_template.jinja"};
    const char *json, *other;
    GK_TRY(FETCH_FIRST(hub, CLI_HUB_FETCH, &json, err, "tokenizer.json"));
    GK_TRY(FETCH_FIRST(hub, OPTIONAL, &other, err, "tokenizer.model", "spiece.model", "tokenizer.model.v3"));
    if (!json && !other) {
        GK_TRY(FETCH_FIRST(hub, CLI_HUB_FETCH, &other, err, "vocab.json"));
        if (!other)
            return gk_fail(err, GK_ERR_IO, "%s: found no tokenizer there; check the name and the revision",
                           hub->source);
        GK_TRY(FETCH_FIRST(hub, CLI_HUB_FETCH, &other, err, "merges.txt"));
    }
    GK_TRY(FETCH_FIRST(hub, OPTIONAL, &other, err, "chat_template.json"));
    GK_TRY(cli_hub_folder(hub, "additional_chat_templates", ".jinja", err));
    for (size_t i = 0; i < GK_COUNT(extras); i++)
        GK_TRY(FETCH_FIRST(hub, CLI_HUB_FETCH, &other, err, extras[i]));
    return GK_OK;
}

static gk_status fetch_shards(cli_hub *hub, gk_plan *scratch, const char *index, int flags, int64_t *bytes,
                              gk_error *err) {
    const char **names;
    GK_TRY(gk_weights_index(scratch, cli_hub_path(hub, index), &names, err));
    for (*bytes = 0; *names; names++) {
        int64_t size;
        GK_TRY(cli_hub_file(hub, *names, flags, &size, err));
        if (size < 0)
            return gk_fail(err, GK_ERR_IO, "%s: the shard %s, which %s lists, is missing; try another revision",
                           hub->source, *names, index);
        *bytes += size;
    }
    return GK_OK;
}

static gk_status fetch_meta_weights(cli_hub *hub, int flags, int64_t *bytes, gk_error *err) {
    flags |= CLI_HUB_OPTIONAL; /* The shapes show a shard that is missing. */
    GK_TRY(cli_hub_file(hub, GK_META_SINGLE, flags, bytes, err));
    int64_t size = *bytes < 0 ? 0 : -1;
    for (int i = 0; size >= 0 && i < GK_MAX_META_SHARDS; i++) {
        GK_TRY(cli_hub_file(hub, gk_arena_printf(hub->arena, GK_META_SHARD, i).ptr, flags, &size, err));
        *bytes = size < 0 ? *bytes : GK_MAX(*bytes, 0) + size;
    }
    return GK_OK;
}

/* Weights that are in the cache already serve, even if the repository has them in a better form. */
static gk_status fetch_weights(cli_hub *hub, gk_plan *scratch, int flags, int64_t *bytes, gk_error *err) {
    const char *chosen[2] = {0};
    GK_TRY(gk_weights_configured(scratch, hub->snapshot, chosen, err));
    *chosen = *chosen ? *chosen : gk_weights_find(hub->arena, hub->snapshot);
    for (const char *const *name = *chosen ? chosen : gk_weight_files; *name; name++) {
        bool index = gk_str_ends(gk_cstr(*name), ".json");
        GK_TRY(cli_hub_file(hub, *name, (index ? CLI_HUB_FETCH : flags) | CLI_HUB_OPTIONAL, bytes, err));
        if (*bytes >= 0)
            return index ? fetch_shards(hub, scratch, *name, flags, bytes, err) : GK_OK;
    }
    return GK_OK;
}

static gk_status check_config(cli_hub *hub, const char *name, gk_error *err) {
    gk_plan *scratch;
    gk_config config;
    GK_TRY(gk_plan_create(hub->source, &scratch, err));
    gk_status status = gk_config_read(scratch, cli_hub_path(hub, name), &config, err);
    gk_plan_free(scratch);
    return status;
}

/* *name is NULL if there is none. */
static gk_status fetch_config(cli_hub *hub, const char **name, gk_error *err) {
    GK_TRY(FETCH_FIRST(hub, OPTIONAL, name, err, "config.json", "params.json"));
    return *name || !hub->offline ? GK_OK : FETCH_FIRST(hub, CLI_HUB_FETCH, name, err, "config.json");
}

/* Everything but the weights, checked by making a plan of it. */
static gk_status fetch_description(cli_hub *hub, job *j, bool *meta, gk_error *err) {
    const char *name, *adapter;
    GK_TRY(fetch_config(hub, &name, err));
    if (!name)
        return gk_fail(err, GK_ERR_IO,
                       "%s: found no config.json there; check the name and the revision, or name a GGUF file as "
                       "hf:ORG/REPO/FILE.gguf",
                       hub->source);
    *meta = strcmp(name, "params.json") == 0;
    GK_TRY(check_config(hub, name, err));
    GK_TRY(FETCH_FIRST(hub, OPTIONAL, &adapter, err, "adapter_config.json"));
    GK_TRY(fetch_tokenizer(hub, err));
    gk_convert_options options = j->options;
    options.vocab_only = true;
    gk_plan_free(j->plan);
    j->plan = NULL;
    return gk_convert_open(hub->snapshot, &options, &j->plan, err);
}

/* A tokenizer alone does not displace a revision that has weights. */
static void move_ref_for_tokenizer(const cli_hub *hub) {
    static const char *const endings[] = {".safetensors", ".bin", ".pth", ".gguf"};
    const char *before = cli_hub_cached_snapshot(hub);
    DIR *folder = before ? opendir(before) : NULL;
    bool weights = false;
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        for (size_t i = 0; i < GK_COUNT(endings); i++)
            weights |= gk_str_ends(gk_cstr(entry->d_name), endings[i]);
    if (folder)
        closedir(folder);
    if (!weights)
        cli_hub_move_ref(hub);
}

static gk_status fetch_checkpoint(cli_hub *hub, void *state, gk_error *err) {
    job *j = state;
    bool meta = false, fetch = j->weights & CLI_HUB_FETCH;
    j->bytes = -1;
    GK_TRY(fetch_description(hub, j, &meta, err));
    if (fetch && j->options.vocab_only) {
        move_ref_for_tokenizer(hub);
        return GK_OK;
    }
    /* All shards are asked about before the first is fetched. */
    for (int pass = 0; pass <= fetch; pass++) {
        int flags = pass ? j->weights : 0;
        GK_TRY(meta ? fetch_meta_weights(hub, flags, &j->bytes, err)
                    : fetch_weights(hub, j->plan, flags, &j->bytes, err));
    }
    if (fetch && j->bytes < 0)
        return gk_fail(err, GK_ERR_IO, "%s: %s", hub->source,
                       hub->offline ? "its weights are not in the cache; unset HF_HUB_OFFLINE to download them"
                                    : "found no weights there, as safetensors or PyTorch files");
    if (fetch)
        cli_hub_move_ref(hub);
    return GK_OK;
}

static gk_status fetch_tokenizer_only(cli_hub *hub, void *state, gk_error *err) {
    (void)state;
    const char *config;
    GK_TRY(FETCH_FIRST(hub, OPTIONAL, &config, err, "config.json", "params.json"));
    GK_TRY(fetch_tokenizer(hub, err));
    move_ref_for_tokenizer(hub);
    return GK_OK;
}

/* The named file, or every part of the split GGUF that it belongs to. */
static gk_status fetch_file(cli_hub *hub, void *state, gk_error *err) {
    (void)state;
    gk_part_name part;
    bool split = gk_shard_name_parse(hub->file, &part);
    for (part.number = 1; part.number <= (split ? part.count : 1); part.number++) {
        const char *name = split ? gk_shard_name(hub->arena, part) : hub->file;
        int64_t size;
        GK_TRY(cli_hub_file(hub, name, OPTIONAL, &size, err));
        if (size < 0)
            return gk_fail(err, GK_ERR_IO, "%s: found no %s %s", hub->source, name,
                           hub->offline ? "in the cache; unset HF_HUB_OFFLINE to download it"
                                        : "there; check the name and the revision");
    }
    cli_hub_move_ref(hub);
    return GK_OK;
}

static gk_status open_hub(gk_arena *arena, const char *source, cli_hub *hub, gk_error *err) {
    if (!gk_str_starts(gk_cstr(source), "hf:"))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: download it first, or name a model on the hub as hf:ORG/REPO",
                       source);
    return cli_hub_open(arena, source, hub, err);
}

gk_status cli_resolve_source(gk_arena *arena, const char *source, bool tokenizer_only, const char **path,
                             gk_error *err) {
    *path = source;
    if (!cli_is_remote(source))
        return GK_OK;
    cli_hub hub;
    GK_TRY(open_hub(arena, source, &hub, err));
    job j = {.weights = CLI_HUB_FETCH};
    gk_status status = cli_hub_run(&hub,
                                   hub.file         ? fetch_file
                                   : tokenizer_only ? fetch_tokenizer_only
                                                    : fetch_checkpoint,
                                   &j, err);
    gk_plan_free(j.plan);
    GK_TRY(status);
    *path = hub.file ? cli_hub_path(&hub, hub.file) : hub.snapshot;
    return gk_arena_check(arena, err);
}

static void describe_weights(gk_plan *plan, const cli_hub *hub, int64_t bytes) {
    plan->path = hub->source;
    plan->origin.bytes = (uint64_t)GK_MAX(bytes, 0);
    if (bytes < 0)
        gk_plan_note(plan, "found no weights in %s", hub->offline ? "the cache" : "this checkpoint");
    else
        gk_plan_note(plan, "this checkpoint has %s of weights, which were not read; ggkit convert downloads them",
                     gk_format_bytes((uint64_t)bytes).text);
}

static gk_status open_repository(gk_arena *arena, const char *source, gk_convert_options options, bool download,
                                 gk_plan **out, gk_error *err) {
    cli_hub hub;
    GK_TRY(open_hub(arena, source, &hub, err));
    if (hub.file)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: a checkpoint is a whole repository; write hf:%s, or give a GGUF file to ggkit quantize",
                       source, hub.repository);
    job j = {.options = options, .weights = download ? CLI_HUB_FETCH | CLI_HUB_UNCHECKED : 0};
    gk_status status = cli_hub_run(&hub, fetch_checkpoint, &j, err);
    *out = j.plan;
    GK_TRY(status);
    if (!download)
        describe_weights(*out, &hub, j.bytes);
    if (!download || options.vocab_only)
        return GK_OK;
    gk_plan_free(*out);
    unchecked = (job){.options = options, .weights = CLI_HUB_FETCH};
    return gk_convert_open(hub.snapshot, &options, out, err);
}

bool cli_mend_repository(const char *source, gk_status failure) {
    bool damage = failure == GK_ERR_FORMAT || failure == GK_ERR_UNSUPPORTED || failure == GK_ERR_LIMIT;
    if (!damage || !unchecked.weights)
        return false;
    gk_arena arena = {0};
    gk_error err;
    cli_hub hub;
    job j = unchecked;
    bool mended = cli_hub_open(&arena, source, &hub, &err) == GK_OK &&
                  cli_hub_run(&hub, fetch_checkpoint, &j, &err) == GK_OK && hub.downloaded;
    gk_plan_free(j.plan);
    gk_arena_free(&arena);
    return mended;
}

gk_status cli_open_repository(const char *source, gk_convert_options options, bool download, gk_plan **out,
                              gk_error *err) {
    gk_arena arena = {0};
    *out = NULL;
    gk_status status = open_repository(&arena, source, options, download, out, err);
    if (status != GK_OK) {
        gk_plan_free(*out);
        *out = NULL;
    }
    gk_arena_free(&arena);
    return status;
}
