/* Which of a repository's files a conversion needs. They are asked for by name, since not every mirror can list a
 * repository, and the config comes first, so that a model we cannot convert is refused before its weights are fetched.
 */
#include "cli/hub.h"
#include "cli/remote.h"
#include "convert/config.h"
#include "convert/weights.h"
#include "format/parts.h"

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
    GK_TRY(FETCH_FIRST(hub, &other, err, "tokenizer.model", "spiece.model", "tokenizer.model.v3"));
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
    const char *cached[] = {gk_weights_find(hub->arena, hub->snapshot), NULL};
    for (const char *const *name = *cached ? cached : gk_weight_files; *name; name++) {
        bool index = gk_str_ends(gk_cstr(*name), ".json");
        GK_TRY(cli_hub_file(hub, *name, download || index, bytes, err));
        if (*bytes >= 0)
            return index ? fetch_shards(hub, scratch, *name, download, bytes, err) : GK_OK;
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

/* Everything but the weights, checked by making a plan of it. */
static gk_status fetch_description(cli_hub *hub, gk_convert_options options, bool *meta, gk_plan **out, gk_error *err) {
    const char *name;
    GK_TRY(FETCH_FIRST(hub, &name, err, "config.json", "params.json"));
    if (!name)
        return gk_fail(err, GK_ERR_IO,
                       "%s: found no config.json there; check the name and the revision, or name a GGUF file as "
                       "hf:ORG/REPO/FILE.gguf",
                       hub->source);
    *meta = strcmp(name, "params.json") == 0;
    GK_TRY(check_config(hub, name, err));
    GK_TRY(fetch_tokenizer(hub, err));
    options.vocab_only = true;
    return gk_convert_open(hub->snapshot, &options, out, err);
}

/* Also finds the size of the weights, or -1 if there are none. The caller frees *out, after a failure too. */
static gk_status survey(cli_hub *hub, gk_convert_options options, bool download, int64_t *bytes, gk_plan **out,
                        gk_error *err) {
    bool meta = false;
    *bytes = -1;
    GK_TRY(fetch_description(hub, options, &meta, out, err));
    /* All shards are asked about before the first is fetched. */
    for (int pass = 0; pass <= download; pass++)
        GK_TRY(meta ? fetch_meta_weights(hub, pass, bytes, err) : fetch_weights(hub, *out, pass, bytes, err));
    if (*bytes < 0 && download)
        return gk_fail(err, GK_ERR_IO, "%s: found no weights there, as safetensors or PyTorch files", hub->source);
    return GK_OK;
}

static gk_status fetch_checkpoint(cli_hub *hub, gk_convert_options options, gk_error *err) {
    gk_plan *plan = NULL;
    int64_t bytes;
    gk_status status = survey(hub, options, !options.vocab_only, &bytes, &plan, err);
    gk_plan_free(plan);
    return status;
}

/* The named file, or every part of the split GGUF that it belongs to. */
static gk_status fetch_file(cli_hub *hub, gk_error *err) {
    gk_part_name part;
    bool split = gk_shard_name_parse(hub->file, &part);
    for (part.number = 1; part.number <= (split ? part.count : 1); part.number++) {
        const char *name = split ? gk_shard_name(hub->arena, part) : hub->file;
        int64_t size;
        GK_TRY(cli_hub_file(hub, name, true, &size, err));
        if (size < 0)
            return gk_fail(err, GK_ERR_IO, "%s: found no %s there; check the name and the revision", hub->source, name);
    }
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
    if (hub.file) {
        GK_TRY(fetch_file(&hub, err));
    } else if (tokenizer_only) {
        const char *found;
        GK_TRY(FETCH_FIRST(&hub, &found, err, "config.json", "params.json"));
        GK_TRY(fetch_tokenizer(&hub, err));
    } else {
        GK_TRY(fetch_checkpoint(&hub, (gk_convert_options){0}, err));
    }
    *path = hub.file ? cli_hub_path(&hub, hub.file) : hub.snapshot;
    return gk_arena_check(arena, err);
}

static gk_status preview(cli_hub *hub, gk_convert_options options, gk_plan **out, gk_error *err) {
    int64_t bytes;
    GK_TRY(survey(hub, options, false, &bytes, out, err));
    (*out)->path = hub->source;
    (*out)->origin.bytes = (uint64_t)GK_MAX(bytes, 0);
    if (bytes < 0)
        gk_plan_note(*out, "found no weights in this checkpoint");
    else
        gk_plan_note(*out, "this checkpoint has %s of weights, which were not read; ggkit convert downloads them",
                     gk_format_bytes((uint64_t)bytes).text);
    return GK_OK;
}

static gk_status open_repository(gk_arena *arena, const char *source, gk_convert_options options, bool download,
                                 gk_plan **out, gk_error *err) {
    cli_hub hub;
    GK_TRY(open_hub(arena, source, &hub, err));
    if (hub.file)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: a checkpoint is a whole repository; write hf:%s, or give a GGUF file to ggkit quantize",
                       source, hub.repository);
    if (!download)
        return preview(&hub, options, out, err);
    GK_TRY(fetch_checkpoint(&hub, options, err));
    return gk_convert_open(hub.snapshot, &options, out, err);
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
