/* A model repository on the Hugging Face hub, and its files in the cache that the hub's own tools use. */
#ifndef GK_HUB_REPOSITORY_H
#define GK_HUB_REPOSITORY_H

#include "hub/folder.h"
#include "hub/http.h"

typedef struct gk_repo {
    gk_client *client;
    gk_arena *arena; /* The client's. */
    const char *source, *repository, *revision;
    const char *tag;      /* NULL unless the source has one. */
    const char *file;     /* NULL unless the source names one. */
    const char *cache;    /* The repository's folder there. */
    const char *commit;   /* Or the revision, on a mirror that names no commits. NULL until the first file is found. */
    const char *snapshot; /* The folder of the commit's files. */
    bool offline;         /* Only the cache is consulted. */
    bool answered;        /* The hub has replied. */
    bool hasty;           /* Until it has, a request that fails is not repeated, since the cache may serve. */
    bool downloaded;      /* Some file has been. */
} gk_repo;

/* `source` is hf:ORG/REPO[:TAG|/FILE][@REVISION]. No request is made yet. */
gk_status gk_repo_open(gk_client *client, const char *source, gk_repo *out, gk_error *err);

/* Does `job`, which asks for the files that it needs. If the hub fails, the job gets the cache instead. */
typedef gk_status gk_repo_job(gk_repo *repo, void *state, gk_error *err);
gk_status gk_repo_run(gk_repo *repo, gk_repo_job *job, void *state, gk_error *err);

/* A request that carries the user's token if `url` is on the hub. */
gk_request gk_url_request(gk_client *client, const char *url);
gk_request gk_repo_request(const gk_repo *repo, const char *file);
gk_request gk_repo_api_request(const gk_repo *repo, const char *verb, const char *path);

enum {
    GK_REPO_FETCH = 1,     /* Put the file in the snapshot, and check its hash if it is there already. */
    GK_REPO_UNCHECKED = 2, /* With that: the caller will check it. */
    GK_REPO_OPTIONAL = 4,  /* Take it for absent if the hub cannot be asked and the cache does not say. */
};

/* Sets *size to the file's, or to -1 if the repository lacks it. */
gk_status gk_repo_file(gk_repo *repo, const char *file, int flags, int64_t *size, gk_error *err);

/* Fetches the files directly within `folder` whose names end in `suffix`. Some file must have been found before. */
gk_status gk_repo_folder(gk_repo *repo, const char *folder, const char *suffix, gk_error *err);

/* The file's path in the snapshot. */
const char *gk_repo_path(const gk_repo *repo, const char *file);

/* The snapshot that the cache has for the revision; NULL if none. */
const char *gk_repo_cached_snapshot(const gk_repo *repo);

/* Makes the commit the one that serves for the revision without a network. Call it once its files are there. */
void gk_repo_move_ref(const gk_repo *repo);

void gk_repo_use_commit(gk_repo *repo, const char *commit);

/* Whether the files are those of a commit, and so never change. */
bool gk_repo_is_pinned(const gk_repo *repo);

/* Saves a small file in the cache. It serves only later runs, so a cache that is read-only does no harm. */
void gk_repo_record(const gk_repo *repo, const char *path, const char *text);

/* Whether `path` is parts between slashes, none of them empty or starting with a dot. */
bool gk_stays_inside(const char *path);

/* listing.c: adds every file of the repository, or none if the server does not list them. */
gk_status gk_repo_list(gk_repo *repo, gk_names *files, gk_error *err);

/* choose.c: the file that the source stands for; NULL if that is the repository's checkpoint. Once the file is in the
 * cache, remembering it makes the source mean the same without a network. */
gk_status gk_repo_choose(gk_repo *repo, const char **file, gk_error *err);
void gk_repo_remember(const gk_repo *repo, const char *file);

/* checkpoint.c, for use within a job: the files that a conversion needs, or only those of the tokenizer. */
gk_status gk_repo_fetch_checkpoint(gk_repo *repo, bool vocab_only, gk_error *err);
gk_status gk_repo_fetch_tokenizer(gk_repo *repo, gk_error *err);

/* Also within a job: the checkpoint without its tensors, and a note of their size. */
gk_status gk_repo_describe(gk_repo *repo, gk_convert_options options, gk_plan **out, gk_error *err);

#endif
