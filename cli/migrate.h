/* The parts of `ggkit migrate`. */
#ifndef GK_CLI_MIGRATE_H
#define GK_CLI_MIGRATE_H

#include "api/migrate.h"
#include "cli/cli.h"
#include "cli/json.h"

typedef struct cli_migrate_settings {
    gk_migrate_options options;
    int gqa;
    gk_writing write;
    bool dry_run, json;
} cli_migrate_settings;

typedef struct cli_migrated {
    bool canonical, predicts_no_text;
} cli_migrated;

/* Upgrades one file and reports on it: into `json` unless that is NULL, and otherwise on stdout. A canonical file is
 * left alone unless `copy_canonical`. */
gk_status cli_migrate_file(const cli_migrate_settings *settings, const char *input, const char *output,
                           bool copy_canonical, json_object *json, cli_migrated *result, gk_error *err);

/* Upgrades files and the models below folders. `output_folder` may be NULL. Returns the exit status. */
int cli_migrate_many(const cli_migrate_settings *settings, const char *const *inputs, int count,
                     const char *output_folder);

/* Whether it is NAME.bin.1 beside NAME.bin, or NAME-00002-of-00003.gguf. */
bool cli_is_later_part(const char *path);

/* Where `input` goes unless the user says: in `folder`, or beside it if that is NULL. */
const char *cli_migrate_output(gk_arena *arena, const char *input, const char *folder);

/* `output` is NULL if there is none. */
void cli_migrate_print(const gk_migration *migration, const char *output, bool dry_run);
void cli_migrate_json(json_object *json, const gk_migration *migration, const char *output, bool dry_run);

#endif
