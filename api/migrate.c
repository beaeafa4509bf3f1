/* Upgrading one file. */
#include "api/migrate.h"

#include <strings.h>

#include "calibrate/trial.h"
#include "convert/convert.h"

gk_status gk_migration_prepare(const char *path, const gk_migrate_options *options, int gqa, const char *scratch_folder,
                               gk_migration *out, gk_error *err) {
    return gk_migration_open(
        path,
        &(gk_migration_request){
            .options = *options, .gqa = gqa, .read_vocab = gk_convert_vocab, .scratch_folder = scratch_folder},
        out, err);
}

const char *gk_migrate_output(gk_arena *arena, const char *input, const char *folder) {
    gk_str stem = gk_model_stem(folder ? gk_path_name(input) : input);
    bool gguf = strcasecmp(stem.ptr + stem.len, ".gguf") == 0;
    const char *slash = folder && !gk_str_ends(gk_cstr(folder), "/") ? "/" : "";
    return gk_arena_printf(arena, "%s%s%.*s%s.gguf", folder ? folder : "", slash, (int)stem.len, stem.ptr,
                           gguf ? ".migrated" : "")
        .ptr;
}

static const char *shard_pattern(gk_arena *arena, const char *output) {
    size_t len = strlen(output) - (gk_str_ends(gk_cstr(output), ".gguf") ? strlen(".gguf") : 0);
    const char *pattern = gk_arena_printf(arena, "%.*s-*-of-*.gguf", (int)len, output).ptr;
    return arena->failed ? output : pattern;
}

static gk_status complete(const gk_migrate_job *job, gk_migration *m, const char *output, gk_error *err) {
    if (output && job->dry_run && !job->write.overwrite && gk_path_exists(output))
        gk_plan_note(m->plan, "%s already exists, so writing it takes leave to overwrite", output);
    if (!output || job->dry_run)
        return gk_arena_check(&m->plan->arena, err);
    GK_TRY(gk_check_output(output, GK_KIND_GGUF, m->plan, &job->write, err)); /* A trial can take minutes. */
    GK_TRY(gk_migration_try(m, 0, err));
    if (job->earlier)
        GK_TRY(gk_migration_inherit(m, job->earlier, err));
    return gk_migration_write(m, output, job->write, err);
}

static gk_status migrate(const gk_migrate_job *job, gk_migrate_row *row, const char *scratch_folder,
                         bool copy_canonical, gk_error *err) {
    gk_migration m;
    GK_TRY(gk_migration_prepare(row->input, &job->options, job->gqa, scratch_folder, &m, err));
    const char *output = m.canonical && !copy_canonical ? NULL : row->output;
    gk_status status = complete(job, &m, output, err);
    row->outcome = m.canonical ? GK_CANONICAL : job->dry_run ? GK_PLANNED : GK_UPGRADED;
    row->warning = m.request.tried && !m.request.trial.predicts_text ? GK_PREDICTS_NO_TEXT : NULL;
    if ((row->reported = status == GK_OK && job->on_result))
        job->on_result(job->user, &m,
                       output && job->write.split_max_bytes ? shard_pattern(&m.plan->arena, output) : output);
    gk_plan_free(m.plan);
    return status;
}

gk_status gk_migrate_file(const gk_migrate_job *job, gk_migrate_row *row, bool copy_canonical, gk_error *err) {
    gk_arena arena = {0};
    const char *folder = job->dry_run ? NULL : gk_path_folder(&arena, row->output);
    gk_status status = arena.failed ? gk_fail_memory(err) : migrate(job, row, folder, copy_canonical, err);
    gk_arena_free(&arena);
    return status;
}

gk_status gk_migrate(const char *input, const char *output, const gk_migrate_options *options, gk_error *err) {
    GK_REQUIRE(input);
    GK_REQUIRE(output);
    gk_migrate_job job = {.options = options ? *options : (gk_migrate_options){0}};
    job.write = (gk_writing){.threads = job.options.threads,
                             .overwrite = job.options.overwrite ? GK_OVERWRITE_NAMED : GK_OVERWRITE_NEVER,
                             .progress = job.options.progress};
    return gk_migrate_file(&job, &(gk_migrate_row){.input = input, .output = output}, true, err);
}
