/* A model repository on the Hugging Face hub, and its files in the cache that the hub's own tools use. */
#ifndef GK_CLI_HUB_H
#define GK_CLI_HUB_H

#include "cli/http.h"

typedef struct cli_hub {
    gk_arena *arena;
    const char *source, *repository, *revision;
    const char *file;     /* NULL unless the source names one. */
    const char *cache;    /* The repository's folder there. */
    const char *commit;   /* Or the revision, on a mirror that names no commits. NULL until the first file is found. */
    const char *snapshot; /* The folder of the commit's files. */
    bool offline;         /* Only the cache is consulted. */
    bool answered;        /* The hub has replied. */
    bool hasty;           /* Until it has, a request that fails is not repeated, since the cache may serve. */
    bool downloaded;      /* Some file has been. */
} cli_hub;

/* `source` is hf:ORG/REPO[/FILE][@REVISION]. No request is made yet. */
gk_status cli_hub_open(gk_arena *arena, const char *source, cli_hub *out, gk_error *err);

/* Does `job`, which asks for the files that it needs. If the hub fails, the job gets the cache instead. */
typedef gk_status cli_hub_job(cli_hub *hub, void *state, gk_error *err);
gk_status cli_hub_run(cli_hub *hub, cli_hub_job *job, void *state, gk_error *err);

/* A request that carries the user's token if `url` is on the hub. */
cli_request cli_url_request(gk_arena *arena, const char *url);
cli_request cli_hub_request(const cli_hub *hub, const char *file);

enum {
    CLI_HUB_FETCH = 1,     /* Put the file in the snapshot, and check its hash if it is there already. */
    CLI_HUB_UNCHECKED = 2, /* With that: the caller will check it. */
    CLI_HUB_OPTIONAL = 4,  /* Take it for absent if the hub cannot be asked and the cache does not say. */
};

/* Sets *size to the file's, or to -1 if the repository lacks it. */
gk_status cli_hub_file(cli_hub *hub, const char *file, int flags, int64_t *size, gk_error *err);

/* Fetches the files directly within `folder` whose names end in `suffix`. Some file must have been found before. */
gk_status cli_hub_folder(cli_hub *hub, const char *folder, const char *suffix, gk_error *err);

/* The file's path in the snapshot. */
const char *cli_hub_path(const cli_hub *hub, const char *file);

/* The snapshot that the cache has for the revision; NULL if none. */
const char *cli_hub_cached_snapshot(const cli_hub *hub);

/* Makes the commit the one that serves for the revision without a network. Call it once its files are there. */
void cli_hub_move_ref(const cli_hub *hub);

#endif
