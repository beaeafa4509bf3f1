/* Migration with everything that it may need from other tools. */
#ifndef GK_API_MIGRATE_H
#define GK_API_MIGRATE_H

#include "migrate/migration.h"

/* Like gk_migration_open, with checkpoints' tokenizers at hand. */
gk_status gk_migration_prepare(const char *path, const gk_migrate_options *options, int gqa, const char *scratch_folder,
                               gk_migration *out, gk_error *err);

/* Tries the model if that is called for, and writes it. */
gk_status gk_migration_complete(gk_migration *migration, const char *output, const gk_writing *options, gk_error *err);

typedef enum gk_revision { GK_REVISION_NONE, GK_REVISION_EDIT, GK_REVISION_REMAKE } gk_revision;

/* What it takes for `output`, made earlier from `source`, to follow the options. For an edit, its metadata is changed
 * and only has to be saved; whatever the options do not touch stays as it is. */
gk_status gk_migration_revise(gk_plan *output, const char *source, const gk_migrate_options *options, int gqa,
                              gk_revision *revision, gk_error *err);

#endif
