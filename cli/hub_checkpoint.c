/* Which of a repository's files a conversion needs. They are asked for by name, since not every mirror can list a
 * repository, and the config comes first, so that a model we cannot convert is refused before its weights are fetched.
 */
#include "cli/hub.h"
#include "cli/remote.h"
#include "convert/config.h"
#include "convert/weights.h"

/* Fetches the first of the names, which end with NULL, that the repository has. *found is NULL if it has none. */
static gk_status fetch_first(cli_hub *hub, const char *const *names, const char **found, gk_error *err) {
    for (; (*found = *names); names++) {
        int64_t size;
        GK_TRY(cli_hub_file(hub, *names, true, &size, err));
        if (size >= 0)
            break;
    }
    return GK_OK;
}

#define FETCH_FIRST(hub, found, err, ...) fetch_first(hub, (const char *[]){__VA_ARGS__, NULL}, found, err)

static gk_status fetch_tokenizer(cli_hub *hub, gk_error *err) {
    static const char *const extras[] = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                                         "generation_config.json", "chat_template.jinja"};
    const char *json, *other;
    GK_TRY(FETCH_FIRST(hub, &json, err, "tokenizer.json"));
    GK_TRY(FETCH_FIRST(hub, &other, err, "tokenizer.model", "spiece.model"));
    if (!json && !other) {
        GK_TRY(FETCH_FIRST(hub, &other, err, "vocab.json"));
        if (!other)
            return gk_fail(err, GK_ERR_IO, "%s: found no tokenizer there; check the name and the revision",
                           hub->source);
        GK_TRY(FETCH_FIRST(hub, &other, err, "merges.txt"));
    }
    for (size_t i = 0; i < GK_COUNT(extras); i++)
        GK_TRY(FETCH_FIRST(hub, &other, err, extras[i]));
    return GK_OK;
}

static gk_status fetch_shards(cli_hub *hub, gk_plan *scratch, const char *index, bool download, int64_t *bytes,
                              gk_error *err) {
    const char **names;
    GK_TRY(gk_weights_index(scratch, cli_hub_path(hub, index), &names, err));
    for (*bytes = 0; *names; names++) {
        int64_t size;
        GK_TRY(cli_hub_file(hub, *names, download, &size, err));
        if (size < 0)
            return gk_fail(err, GK_ERR_IO, "%s: the shard %s, which %s lists, is missing; try another revision",
                           hub->source, *names, index);
        *bytes += size;
    }
    return GK_OK;
}

static gk_status fetch_meta_weights(cli_hub *hub, bool download, int64_t *bytes, gk_error *err) {
    GK_TRY(cli_hub_file(hub, GK_META_SINGLE, download, bytes, err));
    int64_t size = *bytes < 0 ? 0 : -1;
    for (int i = 0; size >= 0 && i < GK_MAX_META_SHARDS; i++) {
        GK_TRY(cli_hub_file(hub, gk_arena_printf(hub->arena, GK_META_SHARD, i).ptr, download, &size, err));
        *bytes = size < 0 ? *bytes : GK_MAX(*bytes, 0) + size;
    }
    return GK_OK;
}

/* Weights that are in the cache already serve, even if the repository has them in a better form. */
static gk_status fetch_weights(cli_hub *hub, gk_plan *scratch, bool download, int64_t *bytes, gk_error *err) {
    const char *const *name = gk_weight_files;
    while (*name && !gk_path_exists(cli_hub_path(hub, *name)))
        name++;
    for (name = *name ? name : gk_weight_files; *name; name++) {
        bool index = gk_str_ends(gk_cstr(*name), ".json");
        GK_TRY(cli_hub_file(hub, *name, download || index, bytes, err));
        if (*bytes >= 0)
            return index ? fetch_shards(hub, scratch, *name, download, bytes, err) : GK_OK;
    }
    return GK_OK;
}

static gk_status fetch_model(cli_hub *hub, gk_plan *scratch, bool download, int64_t *bytes, gk_error *err) {
    const char *name;
    gk_config config;
    GK_TRY(FETCH_FIRST(hub, &name, err, "config.json", "params.json"));
    if (!name)
        return gk_fail(err, GK_ERR_IO,
                       "%s: found no config.json there; check the name and the revision, or name a GGUF file as "
                       "hf:ORG/REPO/FILE.gguf",
                       hub->source);
    GK_TRY(gk_config_read(scratch, cli_hub_path(hub, name), &config, err));
    GK_TRY(fetch_tokenizer(hub, err));
    GK_TRY(config.family == &gk_meta_family ? fetch_meta_weights(hub, download, bytes, err)
                                            : fetch_weights(hub, scratch, download, bytes, err));
    if (*bytes < 0 && download)
        return gk_fail(err, GK_ERR_IO, "%s: found no weights there, as safetensors or PyTorch files", hub->source);
    return GK_OK;
}

/* Everything but the weights, and those too with `download`. *bytes is their size, or -1 if there are none. */
static gk_status fetch_checkpoint(cli_hub *hub, bool download, int64_t *bytes, gk_error *err) {
    gk_plan *scratch;
    GK_TRY(gk_plan_create(hub->source, &scratch, err));
    gk_status status = fetch_model(hub, scratch, download, bytes, err);
    gk_plan_free(scratch);
    return status;
}

gk_status cli_resolve_source(gk_arena *arena, const char *source, bool tokenizer_only, const char **path,
                             gk_error *err) {
    *path = source;
    if (!cli_is_remote(source))
        return GK_OK;
    if (!gk_str_starts(gk_cstr(source), "hf:"))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: download it first, or name a model on the hub as hf:ORG/REPO",
                       source);
    cli_hub hub;
    const char *found;
    int64_t bytes;
    GK_TRY(cli_hub_open(arena, source, &hub, err));
    if (hub.file) {
        GK_TRY(FETCH_FIRST(&hub, &found, err, hub.file));
        if (!found)
            return gk_fail(err, GK_ERR_IO, "%s: found no such file; check the name and the revision", source);
    } else if (tokenizer_only) {
        GK_TRY(FETCH_FIRST(&hub, &found, err, "config.json", "params.json"));
        GK_TRY(fetch_tokenizer(&hub, err));
    } else {
        GK_TRY(fetch_checkpoint(&hub, true, &bytes, err));
    }
    *path = hub.file ? cli_hub_path(&hub, hub.file) : hub.snapshot;
    return gk_arena_check(arena, err);
}

const char *cli_repository_name(gk_arena *arena, const char *source) {
    cli_hub hub;
    bool named = gk_str_starts(gk_cstr(source), "hf:") && cli_hub_open(arena, source, &hub, NULL) == GK_OK;
    return named && !hub.file ? gk_path_name(hub.repository) : NULL;
}

static gk_status preview(gk_arena *arena, const char *source, gk_convert_options options, gk_plan **out,
                         gk_error *err) {
    cli_hub hub;
    int64_t bytes;
    GK_TRY(cli_hub_open(arena, source, &hub, err));
    GK_TRY(fetch_checkpoint(&hub, false, &bytes, err));
    options.vocab_only = true;
    options.name = options.name ? options.name : gk_path_name(hub.repository);
    GK_TRY(gk_convert_open(hub.snapshot, &options, out, err));
    (*out)->path = source;
    (*out)->origin.bytes = (uint64_t)GK_MAX(bytes, 0);
    if (bytes < 0)
        gk_plan_note(*out, "found no weights in this checkpoint");
    else
        gk_plan_note(*out, "this checkpoint has %s of weights, which were not read; ggkit convert downloads them",
                     gk_format_bytes((uint64_t)bytes).text);
    return GK_OK;
}

gk_status cli_preview_repository(const char *source, gk_convert_options options, gk_plan **out, gk_error *err) {
    gk_arena arena = {0};
    gk_status status = preview(&arena, source, options, out, err);
    gk_arena_free(&arena);
    return status;
}
