/* Upgrading a folder or several files: every model, whatever happens to the others. Files are listed before any is
 * written, so the outputs of this run are never taken for inputs. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "api/migrate.h"
#include "format/edit.h"
#include "format/gguf.h"
#include "format/parts.h"
#include "format/sniff.h"
#include "migrate/gunzip.h"
#include "migrate/staleness.h"

typedef struct batch {
    const gk_migrate_job *job;
    gk_migrate_table *table;
    gk_migrate_row **last;
    gk_strmap outputs;
} batch;

/* ---- Finding the models */

/* Sets `first` to the path of the first part, if `path` is a later one. */
static bool find_first_part(const char *path, char first[PATH_MAX]) {
    int end = (int)gk_path_unpacked(path).len, digits = end;
    while (digits > 0 && path[digits - 1] >= '0' && path[digits - 1] <= '9')
        digits--;
    gk_part_name shard;
    if (gk_shard_name_parse(path, &shard) && shard.number > 1)
        snprintf(first, PATH_MAX, "%.*s-00001-of-%05d.gguf", (int)shard.prefix.len, shard.prefix.ptr, shard.count);
    else if (digits > 0 && digits < end && path[digits - 1] == '.')
        snprintf(first, PATH_MAX, "%.*s%s", digits - 1, path, path + end);
    else
        return false;
    return gk_path_exists(first);
}

/* wget gives a second download of one name the ending that a second part has. */
static bool is_later_part(const char *path, char first[PATH_MAX]) {
    gk_plan *whole = NULL;
    bool later = find_first_part(path, first) && gk_file_open_stored(path, &whole, NULL) != GK_OK;
    gk_plan_free(whole);
    return later;
}

bool gk_awaits_migration(const char *path) {
    gk_file_kind kind;
    struct stat info;
    char first[PATH_MAX];
    if (gk_sniff_gzip(path, &kind, NULL))
        return true;
    if (gk_sniff_path(path, &kind, NULL) != GK_OK || kind == GK_KIND_FOLDER)
        return false;
    if (kind == GK_KIND_LEGACY || find_first_part(path, first))
        return true;
    if (kind != GK_KIND_GGUF) /* A failed download, say, or a checkpoint. */
        return strcasecmp(path + gk_model_stem(path).len, ".bin") == 0 && stat(path, &info) == 0 && info.st_size > 0;
    gk_plan *plan = NULL;
    gk_staleness stale;
    bool needs_upgrade = gk_file_open(path, &plan, NULL) == GK_OK && gk_find_staleness(plan, &stale, NULL) == GK_OK &&
                         (stale.why_stale || stale.refusal);
    gk_plan_free(plan);
    return needs_upgrade;
}

static gk_migrate_row *add_row(batch *b, const char *input, const char *output_folder) {
    gk_migrate_row *row = GK_NEW(&b->table->arena, gk_migrate_row, 1);
    if (!row)
        return NULL;
    *row = (gk_migrate_row){.input = input, .output = gk_migrate_output(&b->table->arena, input, output_folder)};
    *b->last = row;
    b->last = &row->next;
    b->table->models++;
    return row;
}

static void set_outcome(batch *b, gk_migrate_row *row, gk_outcome result, const gk_error *err) {
    row->outcome = result;
    row->detail = gk_arena_str(&b->table->arena, gk_cstr(gk_error_cause(err, row->input))).ptr;
}

static void skip(batch *b, const char *path, const char *what) {
    gk_migrate_row *row = add_row(b, path, NULL);
    if (!row)
        return;
    row->outcome = GK_SKIPPED;
    row->detail = gk_arena_printf(&b->table->arena, "it is %s", what).ptr;
    b->table->models--;
}

/* By content; a file that only has a model's name, such as a failed download, is tried so that its error shows. */
static void sort_file(batch *b, const char *path, const char *output_folder) {
    gk_arena arena = {0};
    const gk_source *source;
    gk_file_kind kind;
    const char *archive = NULL;
    char first[PATH_MAX];
    if (!gk_sniff_gzip(path, &kind, NULL) && gk_source_open(&arena, path, &source, NULL) == GK_OK) {
        kind = gk_sniff(source);
        archive = gk_describe_archive((gk_str){(const char *)source->data, source->size});
    }
    gk_arena_free(&arena);
    bool is_model = kind == GK_KIND_LEGACY || kind == GK_KIND_GGUF, hidden = gk_path_name(path)[0] == '.';
    if (kind == GK_KIND_SAFETENSORS || kind == GK_KIND_PYTORCH)
        skip(b, path, "a checkpoint; convert its folder");
    else if (archive)
        skip(b, path, archive);
    else if (!is_model && (hidden || gk_model_stem(path).len == strlen(path)))
        b->table->other_files++;
    else if (is_later_part(path, first))
        b->table->later_parts++;
    else if (hidden)
        skip(b, path, "a hidden file; name it to upgrade it");
    else
        add_row(b, path, output_folder);
}

/* Links to files count, but links to folders are not followed. */
static void find_models(batch *b, const char *folder, const char *output_folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, alphasort);
    if (count < 0) {
        gk_error err;
        gk_error_set_errno(&err, folder, "list it");
        gk_migrate_row *row = add_row(b, folder, NULL);
        if (row)
            set_outcome(b, row, GK_FAILED, &err);
        return;
    }
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name, *path = gk_path_join(&b->table->arena, folder, name);
        struct stat link, info;
        if (lstat(path, &link) != 0 || stat(path, &info) != 0)
            skip(b, path, "a link to nothing, or out of reach");
        else if (S_ISREG(info.st_mode))
            sort_file(b, path, output_folder);
        else if (!S_ISDIR(info.st_mode))
            b->table->other_files++;
        else if (S_ISLNK(link.st_mode))
            skip(b, path, "a link to a folder; name it to upgrade what it holds");
        else if (name[0] != '.')
            find_models(b, path, gk_path_join(&b->table->arena, output_folder, name));
        else if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            skip(b, path, "a hidden folder; name it to upgrade what it holds");
        free(entries[i]);
    }
    free((void *)entries);
}

/* A wildcard names a model's later parts too. */
static bool follows_another_input(const char *path, const char *const *inputs, int count) {
    char first[PATH_MAX];
    bool later = is_later_part(path, first);
    for (int i = 0; later && i < count; i++)
        if (strcmp(inputs[i], first) == 0)
            return true;
    return false;
}

static gk_status find_all(batch *b, const char *const *inputs, int count, const char *output_folder, gk_error *err) {
    for (int i = 0; i < count; i++) {
        size_t before = b->table->models;
        bool folder = gk_path_is_folder(inputs[i]);
        /* Several folders may hold files of one name, so each gets a folder of its own. */
        const char *name =
            gk_path_name(gk_path_folder(&b->table->arena, gk_path_join(&b->table->arena, inputs[i], "x")));
        if (folder)
            find_models(b, inputs[i],
                        count > 1 && name[0] != '.' ? gk_path_join(&b->table->arena, output_folder, name)
                                                    : output_folder);
        else if (!follows_another_input(inputs[i], inputs, count))
            add_row(b, inputs[i], output_folder);
        else
            b->table->later_parts++;
        GK_TRY(gk_arena_check(&b->table->arena, err));
        if (folder && b->table->models == before && count > 1 && i == count - 1 && !output_folder)
            return gk_fail(
                err, GK_ERR_IO,
                "%s: there is no old model or GGUF file in it; to put the results there, name it as the output",
                inputs[i]);
    }
    return GK_OK;
}

/* ---- Upgrading them */

static gk_descent descent_of_output(const gk_migrate_row *row) {
    gk_plan *plan;
    if (gk_gguf_open(row->output, NULL, &plan, NULL) != GK_OK)
        return GK_FROM_ANOTHER_SOURCE;
    gk_descent descent = gk_migrated_from(plan, row->input);
    gk_plan_free(plan);
    return descent;
}

static gk_status make_folders(gk_arena *arena, const char *folder, gk_error *err) {
    if (gk_path_is_folder(folder))
        return GK_OK;
    const char *parent = gk_path_folder(arena, folder);
    GK_TRY(gk_arena_check(arena, err));
    if (strlen(parent) < strlen(folder))
        GK_TRY(make_folders(arena, parent, err));
    return mkdir(folder, 0777) == 0 || errno == EEXIST ? GK_OK : gk_fail_errno(err, folder, "create it");
}

/* The trial and the report go by the settings that it has. */
static gk_status remake(gk_migrate_job job, gk_migrate_row *row, gk_plan *earlier, gk_error *err) {
    job.earlier = earlier;
    job.options = gk_with_stored_rope(earlier, job.options);
    job.write.overwrite = GK_OVERWRITE_OURS;
    return gk_migrate_file(&job, row, false, err);
}

/* Gives an output of an earlier run the settings that are asked for now. */
static gk_status revise(const gk_migrate_job *job, gk_migrate_row *row, gk_error *err) {
    gk_plan *plan;
    gk_revision revision;
    GK_TRY(gk_file_open_with(row->output, &(gk_open_options){.form = GK_FORM_GGUF}, &plan, err));
    gk_status status = gk_migration_revise(plan, row->input, &job->options, job->gqa, &revision, err);
    row->outcome = revision == GK_REVISION_NONE ? GK_DONE : job->dry_run ? GK_PLANNED : GK_EDITED;
    if (status == GK_OK && revision == GK_REVISION_EDIT && !job->dry_run) {
        for (size_t i = 0; (plan->on_note = job->on_note) && i < plan->note_count; i++)
            plan->on_note(plan->notes[i]);
        status = gk_edit_save(plan, job->write.progress, err);
    }
    if (status == GK_OK && revision == GK_REVISION_REMAKE)
        status = remake(*job, row, plan, err);
    gk_plan_free(plan);
    return status;
}

static gk_status upgrade(batch *b, gk_migrate_row *row, bool adapter, gk_error *err) {
    gk_migrate_job job = *b->job;
    if (!adapter)
        job.options.base = NULL;
    GK_TRY(gk_progress_report(&job.write.progress, "starting", 1, 1, err));
    bool occupied = gk_path_exists(row->output);
    gk_descent descent = occupied ? descent_of_output(row) : GK_FROM_ANOTHER_SOURCE;
    if (occupied && descent == GK_FROM_ANOTHER_SOURCE)
        return gk_fail(err, GK_ERR_IO, "%s is in the way, and was not made from this file; rename or delete it",
                       row->output);
    if (descent == GK_FROM_THIS_FIRST_PART && !job.write.overwrite)
        return gk_fail(err, GK_ERR_IO, "%s may have been made from other later parts; make it again by overwriting",
                       row->output);
    if (occupied && !job.write.overwrite)
        return revise(&job, row, err);
    job.write.overwrite = occupied ? GK_OVERWRITE_OURS : GK_OVERWRITE_NEVER;
    if (!job.dry_run)
        GK_TRY(make_folders(&b->table->arena, gk_path_folder(&b->table->arena, row->output), err));
    return gk_migrate_file(&job, row, false, err);
}

static void run_row(batch *b, gk_migrate_row *row) {
    gk_error err;
    bool adapter = gk_is_adapter(row->input);
    gk_status status = upgrade(b, row, adapter, &err);
    bool lacks_base = adapter && !b->job->options.base && status == GK_ERR_ARGUMENT;
    if (status != GK_OK)
        set_outcome(b, row, lacks_base ? GK_SKIPPED : GK_FAILED, &err);
}

/* The outputs of an earlier run are not listed as models of their own. */
static gk_status drop_outputs(batch *b, gk_error *err) {
    for (gk_migrate_row *row = b->table->rows; row; row = row->next)
        if (!row->detail && descent_of_output(row) != GK_FROM_ANOTHER_SOURCE &&
            !gk_strmap_put(&b->outputs, gk_cstr(row->output), 0))
            return gk_fail_memory(err);
    for (gk_migrate_row **link = &b->table->rows; *link;) {
        if (gk_strmap_get(&b->outputs, gk_cstr((*link)->input)) >= 0)
            *link = (*link)->next, b->table->earlier_outputs++;
        else
            link = &(*link)->next;
    }
    return gk_arena_check(&b->table->arena, err);
}

gk_status gk_migrate_many(const gk_migrate_job *job, gk_texts inputs, const char *folder, gk_migrate_table *out,
                          gk_error *err) {
    *out = (gk_migrate_table){0};
    batch b = {.job = job, .table = out, .last = &out->rows};
    gk_status status = find_all(&b, inputs.items, (int)inputs.count, folder, err);
    if (status == GK_OK)
        status = drop_outputs(&b, err);
    for (gk_migrate_row *row = out->rows; status == GK_OK && row; row = row->next) {
        if (!row->detail)
            run_row(&b, row);
        if (job->on_row)
            job->on_row(job->user, row);
    }
    gk_strmap_free(&b.outputs);
    return status;
}
