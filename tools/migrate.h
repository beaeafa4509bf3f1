/* Migration with everything that it may need from other tools. */
#ifndef GK_TOOLS_MIGRATE_H
#define GK_TOOLS_MIGRATE_H

#include "migrate/migration.h"

/* Like gk_migration_open, with checkpoints' tokenizers at hand. */
gk_status gk_migration_prepare(const char *path, const gk_migrate_options *options, int gqa, gk_migration *out,
                               gk_error *err);

#endif
