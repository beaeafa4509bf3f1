/* A model repository on the Hugging Face hub, and its files in the cache that the hub's own tools use. */
#ifndef GK_CLI_HUB_H
#define GK_CLI_HUB_H

#include "cli/http.h"

typedef struct cli_hub {
    gk_arena *arena;
    const char *source, *repository, *revision;
    const char *file;     /* NULL unless the source names one. */
    const char *cache;    /* The repository's folder there. */
    const char *snapshot; /* The folder of the revision's files; NULL until the first is asked for. */
    bool pinned;          /* `revision` has become a commit, whose files never change. */
    bool offline;         /* Only the cache is consulted. */
} cli_hub;

/* `source` is hf:ORG/REPO[/FILE][@REVISION]. No request is made yet. */
gk_status cli_hub_open(gk_arena *arena, const char *source, cli_hub *out, gk_error *err);

const char *cli_hub_url(const cli_hub *hub, const char *file);

/* A request that carries the user's token if `url` is on the hub. */
cli_request cli_hub_request(gk_arena *arena, const char *url);

/* Sets *size to the file's, or to -1 if the repository lacks it. With `download`, puts it in the snapshot. */
gk_status cli_hub_file(cli_hub *hub, const char *file, bool download, int64_t *size, gk_error *err);

/* The file's path in the snapshot. */
const char *cli_hub_path(const cli_hub *hub, const char *file);

#endif
