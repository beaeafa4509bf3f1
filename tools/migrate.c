/* Where migrate/ meets convert/, and the public gk_migrate. */
#include "tools/migrate.h"

#include "convert/convert.h"

gk_status gk_migration_prepare(const char *path, const gk_migrate_options *options, int gqa, gk_migration *out,
                               gk_error *err) {
    return gk_migration_open(path, &(gk_migration_request){*options, gqa, gk_convert_vocab}, out, err);
}

gk_status gk_migrate(const char *input, const char *output, const gk_migrate_options *options, gk_error *err) {
    gk_migrate_options given = options ? *options : (gk_migrate_options){0};
    gk_migration migration;
    GK_TRY(gk_migration_prepare(input, &given, 0, &migration, err));
    gk_write_options write = {.threads = given.threads,
                              .overwrite = given.overwrite ? GK_OVERWRITE_NAMED : GK_OVERWRITE_NEVER,
                              .progress = given.progress};
    gk_status status = gk_migration_write(&migration, output, write, err);
    gk_plan_free(migration.plan);
    return status;
}
