/* Whether a repository's name stands for its checkpoint or for one of its GGUF files, and which. */
#include <strings.h>
#include <unistd.h>

#include "convert/weights.h"
#include "format/parts.h"
#include "hub/repository.h"

enum { MAX_DEPTH = 8 };

/* ---- Tags */

/* Projectors, importance matrices and draft heads are published beside a model under the same tags. */
static bool is_model(const char *file) {
    static const char *const drafts[] = {"mtp-", "dflash-", "eagle3-", "dspark-"};
    const char *name = gk_path_name(file);
    gk_part_name part;
    for (size_t i = 0; i < GK_COUNT(drafts); i++)
        if (strstr(name, drafts[i]))
            return false;
    return gk_str_ends(gk_cstr(name), ".gguf") && !strcasestr(name, "mmproj") && !strcasestr(name, "imatrix") &&
           (!gk_shard_name_parse(file, &part) || part.number == 1);
}

/* Without .gguf and a shard's numbers. */
static gk_str stem_of(const char *file) {
    gk_part_name part;
    return gk_shard_name_parse(file, &part) ? part.prefix : (gk_str){file, strlen(file) - strlen(".gguf")};
}

/* 0 if the path does not have the tag as a whole word. An underscore joins the words of a tag, so it never ends one,
 * and starts only the name of a type. The end of the name beats the middle, where x-f16-Q4_0 has its origin. */
static int match(const char *file, const char *tag) {
    gk_str stem = stem_of(file);
    size_t len = strlen(tag);
    int best = 0;
    for (size_t at = 0; at + len <= stem.len; at++) {
        if (strncasecmp(file + at, tag, len) != 0 || !strchr("-./", file[at + len]))
            continue;
        bool starts = at == 0 || strchr("-./", file[at - 1]);
        bool joined = !starts && file[at - 1] == '_' && gk_file_type_by_name(tag) >= 0;
        int score = joined ? 1 : !starts ? 0 : file[at + len] == '/' ? 2 : at + len < stem.len ? 3 : 4;
        best = GK_MAX(best, score);
    }
    return best;
}

static const char *find_tag(gk_names models, const char *tag) {
    const char *found = NULL;
    for (size_t i = 0; i < models.count; i++)
        if (match(models.items[i], tag) > (found ? match(found, tag) : 0))
            found = models.items[i];
    return found;
}

/* The shortest ending of its name that chooses the file. */
static const char *tag_of(gk_arena *arena, gk_names models, const char *file) {
    const char *stem = gk_arena_str(arena, stem_of(file)).ptr, *name = gk_path_name(stem);
    for (size_t at = strlen(name); at-- > 1;)
        if (strchr("-.", name[at - 1]) && find_tag(models, name + at) == file)
            return name + at;
    return find_tag(models, name) == file ? name : file;
}

/* The first two are llama.cpp's choice. */
static const char *find_default(gk_arena *arena, gk_names models) {
    static const char *const best[] = {"Q4_K_M", "Q8_0",    "Q4_K", "Q5_K_M", "Q4_K_S", "Q5_K_S", "Q5_K",  "Q6_K",
                                       "IQ4_XS", "IQ4_NL",  "Q4_0", "Q5_0",   "Q5_1",   "Q4_1",   "MXFP4", "MXFP4_MOE",
                                       "F16",    "FP16",    "BF16", "Q3_K_L", "Q3_K_M", "IQ3_M",  "IQ3_S", "Q3_K_S",
                                       "IQ3_XS", "IQ3_XXS", "F32",  "Q2_K",   "IQ2_M",  "Q2_K_S"};
    for (size_t i = 0; i < GK_COUNT(best); i++)
        if (find_tag(models, best[i]))
            return find_tag(models, best[i]);
    /* A file with no type in its name is likely to be better than the few types that are left. */
    for (size_t i = 0; i < models.count; i++)
        if (gk_file_type_by_name(tag_of(arena, models, models.items[i])) < 0)
            return models.items[i];
    return models.items[0];
}

/* ---- Remembering */

static const char *choice_path(const gk_repo *repo) {
    gk_str tag = gk_arena_printf(repo->arena, ":%s", repo->tag ? repo->tag : "");
    for (char *c = (char *)tag.ptr; *c; c++)
        if (*c >= 'a' && *c <= 'z')
            *c = (char)(*c - 'a' + 'A');
    return gk_arena_printf(repo->arena, "%s/.choices/%s/tag-%s", repo->cache, repo->revision, tag.ptr + !!tag.len).ptr;
}

void gk_repo_remember(const gk_repo *repo, const char *file) {
    if (!repo->file && !repo->offline && !repo->client->options.dry_run)
        gk_repo_record(repo, choice_path(repo), gk_arena_printf(repo->arena, "%s\n%s", repo->commit, file).ptr);
}

/* The revision may since have moved on for the sake of another file, so without the network the choice takes its
 * commit with it. */
static const char *recall(gk_repo *repo) {
    gk_str text, line;
    if (gk_read_text(repo->arena, choice_path(repo), 4096, &text, NULL) != GK_OK || !gk_str_next_line(&text, &line))
        return NULL;
    gk_repo then = *repo;
    const char *commit = gk_arena_str(repo->arena, line).ptr, *file = gk_arena_str(repo->arena, text).ptr;
    if (!repo->offline && !(gk_repo_is_pinned(repo) && strcmp(commit, repo->commit) == 0))
        return NULL;
    gk_repo_use_commit(&then, commit);
    if (!gk_stays_inside(commit) || !gk_stays_inside(file) || !gk_path_exists(gk_repo_path(&then, file)))
        return NULL;
    *repo = then;
    return file;
}

/* ---- Choosing */

static gk_status has_any(gk_repo *repo, const char *const *names, bool *found, gk_error *err) {
    int64_t size = -1;
    for (; *names && size < 0; names++)
        GK_TRY(gk_repo_file(repo, *names, GK_REPO_OPTIONAL, &size, err));
    *found = size >= 0;
    return GK_OK;
}

/* By asking for names, as not every mirror lists files. A config proves nothing: many GGUF repositories have one. */
static gk_status has_weights(gk_repo *repo, bool *found, gk_error *err) {
    const char *meta[] = {GK_META_SINGLE, gk_arena_printf(repo->arena, GK_META_SHARD, 0).ptr, NULL};
    if ((*found = gk_repo_is_pinned(repo) && gk_weights_find(repo->arena, repo->snapshot)))
        return GK_OK;
    GK_TRY(has_any(repo, gk_weight_files, found, err));
    return *found ? GK_OK : has_any(repo, meta, found, err);
}

/* Without a listing, the cache's files are all that there is to choose from. */
static gk_status list_models(gk_repo *repo, gk_names *models, bool *listed, gk_error *err) {
    gk_names files = {0};
    if (!repo->offline)
        GK_TRY(gk_repo_list(repo, &files, err));
    const char *snapshot = repo->commit ? repo->snapshot : gk_repo_cached_snapshot(repo);
    if (!(*listed = files.count > 0) && snapshot)
        files = gk_folder_files(repo->arena, snapshot, MAX_DEPTH);
    for (size_t i = 0; i < files.count; i++)
        if (is_model(files.items[i]) && gk_stays_inside(files.items[i]))
            gk_names_add(repo->arena, models, files.items[i]);
    return gk_arena_check(repo->arena, err);
}

static gk_status fail_tag(const gk_repo *repo, gk_names models, bool listed, gk_error *err) {
    enum { MOST_TAGS = 200 };
    gk_names tags = {0};
    for (size_t i = 0; i < GK_MIN(models.count, MOST_TAGS); i++)
        gk_names_add(repo->arena, &tags, tag_of(repo->arena, models, models.items[i]));
    const char *list = gk_names_join(repo->arena, tags);
    if (repo->offline)
        return gk_fail(err, GK_ERR_IO, "%s: it is not in the cache; unset HF_HUB_OFFLINE to download it%s%s",
                       repo->source, *list ? ", or choose from: " : "", list);
    if (!listed)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: the server lists no files for it; check the name and the revision, or name the file as "
                       "hf:ORG/REPO/FILE.gguf",
                       repo->source);
    if (!*list)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: it has no GGUF model; for a checkpoint, leave out the tag",
                       repo->source);
    return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: no GGUF file there has that tag; choose from: %s", repo->source, list);
}

static gk_status choose(gk_repo *repo, const char **file, gk_error *err) {
    /* The first reply also names the commit. */
    bool config, checkpoint = false, listed;
    GK_TRY(has_any(repo, (const char *[]){"config.json", repo->tag ? NULL : "params.json", NULL}, &config, err));
    if ((*file = recall(repo)))
        return GK_OK;
    if (config && !repo->tag)
        GK_TRY(has_weights(repo, &checkpoint, err));
    if (checkpoint) {
        if (!repo->offline && !repo->client->options.dry_run)
            unlink(choice_path(repo));
        return GK_OK;
    }
    gk_names models = {0};
    GK_TRY(list_models(repo, &models, &listed, err));
    if (repo->tag && strcasecmp(repo->tag, "latest") != 0)
        return (*file = find_tag(models, repo->tag)) ? GK_OK : fail_tag(repo, models, listed, err);
    *file = models.count ? find_default(repo->arena, models) : NULL;
    return GK_OK;
}

gk_status gk_repo_choose(gk_repo *repo, const char **file, gk_error *err) {
    if ((*file = repo->file))
        return GK_OK;
    GK_TRY(choose(repo, file, err));
    if (*file)
        gk_client_note(repo->client, "%s is %s", repo->source, *file);
    return gk_arena_check(repo->arena, err);
}
