/* Where migrate/ meets convert/, and the public gk_migrate. */
#include "api/migrate.h"

#include "calibrate/trial.h"
#include "convert/convert.h"

gk_status gk_migration_prepare(const char *path, const gk_migrate_options *options, int gqa, const char *scratch_folder,
                               gk_migration *out, gk_error *err) {
    return gk_migration_open(path, &(gk_migration_request){*options, gqa, gk_convert_vocab, scratch_folder}, out, err);
}

gk_status gk_migration_complete(gk_migration *m, const char *output, const gk_writing *options, gk_error *err) {
    gk_output target = gk_output_for(output, GK_KIND_GGUF, m->plan, options);
    if (!options->split_max_bytes)
        GK_TRY(gk_output_check(&target, err)); /* A trial can take minutes. */
    GK_TRY(gk_migration_try(m, 0, err));
    return gk_migration_write(m, output, *options, err);
}

static gk_status migrate(const char *input, const char *output, const char *folder, const gk_migrate_options *given,
                         gk_error *err) {
    gk_migration migration;
    GK_TRY(gk_migration_prepare(input, given, 0, folder, &migration, err));
    gk_writing write = {.threads = given->threads,
                        .overwrite = given->overwrite ? GK_OVERWRITE_NAMED : GK_OVERWRITE_NEVER,
                        .progress = given->progress};
    gk_status status = gk_migration_complete(&migration, output, &write, err);
    gk_plan_free(migration.plan);
    return status;
}

gk_status gk_migrate(const char *input, const char *output, const gk_migrate_options *options, gk_error *err) {
    gk_arena arena = {0};
    const char *folder = gk_path_folder(&arena, output);
    gk_status status = arena.failed ? gk_fail_memory(err)
                                    : migrate(input, output, folder, options ? options : &(gk_migrate_options){0}, err);
    gk_arena_free(&arena);
    return status;
}
