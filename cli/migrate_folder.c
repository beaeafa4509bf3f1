/* `ggkit migrate` on a folder or several files: every model, whatever happens to the others. Files are listed before
 * any is written, so the outputs of this run are never taken for inputs. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cli/migrate.h"
#include "format/edit.h"
#include "format/gguf.h"
#include "format/parts.h"
#include "format/sniff.h"
#include "migrate/gunzip.h"
#include "migrate/migrate.h"

#define NO_MODELS "%s: there is no old model or GGUF file in it; for a checkpoint, use ggkit convert"

typedef enum outcome { UPGRADED, EDITED, PLANNED, DONE, CANONICAL, SKIPPED, FAILED, OUTCOME_COUNT } outcome;
static const char *const outcome_names[] = {"upgraded", "edited", "planned", "done", "canonical", "skipped", "failed"};

typedef struct job {
    const char *input, *output;
    const char *detail; /* Why it was skipped or failed. */
    const char *warning;
    outcome outcome;
    struct job *next;
} job;

typedef struct batch {
    const cli_migrate_settings *settings;
    gk_arena arena;
    job *jobs, **last;
    gk_strmap outputs;
    size_t models, later_parts, earlier_outputs, other_files;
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

bool cli_is_later_part(const char *path) {
    char first[PATH_MAX];
    return find_first_part(path, first);
}

static job *add_job(batch *b, const char *input, const char *output_folder) {
    job *j = GK_NEW(&b->arena, job, 1);
    if (!j)
        return NULL;
    *j = (job){input, cli_migrate_output(&b->arena, input, output_folder)};
    *b->last = j;
    b->last = &j->next;
    b->models++;
    return j;
}

static void set_outcome(batch *b, job *j, outcome result, const gk_error *err) {
    j->outcome = result;
    j->detail = gk_arena_str(&b->arena, gk_cstr(gk_error_cause(err, j->input))).ptr;
}

static const char *join_path(gk_arena *arena, const char *folder, const char *name) {
    if (!folder)
        return NULL;
    return gk_arena_printf(arena, "%s%s%s", folder, gk_str_ends(gk_cstr(folder), "/") ? "" : "/", name).ptr;
}

static void skip(batch *b, const char *path, const char *what) {
    job *j = add_job(b, path, NULL);
    if (!j)
        return;
    j->outcome = SKIPPED;
    j->detail = gk_arena_printf(&b->arena, "it is %s", what).ptr;
    b->models--;
}

/* By content; a file that only has a model's name, such as a failed download, is tried so that its error shows. */
static void sort_file(batch *b, const char *path, const char *output_folder) {
    gk_arena arena = {0};
    const gk_source *source;
    gk_file_kind kind;
    const char *archive = NULL;
    if (!gk_sniff_gzip(path, &kind, NULL) && gk_source_open(&arena, path, &source, NULL) == GK_OK) {
        kind = gk_sniff(source);
        archive = gk_describe_archive((gk_str){(const char *)source->data, source->size});
    }
    gk_arena_free(&arena);
    bool is_model = kind == GK_KIND_LEGACY || kind == GK_KIND_GGUF, hidden = gk_path_name(path)[0] == '.';
    if (kind == GK_KIND_SAFETENSORS || kind == GK_KIND_PYTORCH)
        skip(b, path, "a checkpoint; run `ggkit convert` on its folder");
    else if (archive)
        skip(b, path, archive);
    else if (!is_model && (hidden || gk_model_stem(path).len == strlen(path)))
        b->other_files++;
    else if (cli_is_later_part(path))
        b->later_parts++;
    else if (hidden)
        skip(b, path, "a hidden file; name it to upgrade it");
    else
        add_job(b, path, output_folder);
}

/* Links to files count, but links to folders are not followed. */
static void find_models(batch *b, const char *folder, const char *output_folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, alphasort);
    if (count < 0) {
        gk_error err;
        gk_error_set_errno(&err, folder, "list it");
        job *j = add_job(b, folder, NULL);
        if (j)
            set_outcome(b, j, FAILED, &err);
        return;
    }
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name, *path = join_path(&b->arena, folder, name);
        struct stat link, info;
        if (lstat(path, &link) != 0 || stat(path, &info) != 0)
            skip(b, path, "a link to nothing, or out of reach");
        else if (S_ISREG(info.st_mode))
            sort_file(b, path, output_folder);
        else if (!S_ISDIR(info.st_mode))
            b->other_files++;
        else if (S_ISLNK(link.st_mode))
            skip(b, path, "a link to a folder; name it to upgrade what it holds");
        else if (name[0] != '.')
            find_models(b, path, join_path(&b->arena, output_folder, name));
        else if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            skip(b, path, "a hidden folder; name it to upgrade what it holds");
        free(entries[i]);
    }
    free((void *)entries);
}

/* A wildcard names a model's later parts too. */
static bool follows_another_input(const char *path, const char *const *inputs, int count) {
    char first[PATH_MAX];
    bool later = find_first_part(path, first);
    for (int i = 0; later && i < count; i++)
        if (strcmp(inputs[i], first) == 0)
            return true;
    return false;
}

static gk_status find_all(batch *b, const char *const *inputs, int count, const char *output_folder, gk_error *err) {
    for (int i = 0; i < count; i++) {
        size_t before = b->models;
        bool folder = gk_path_is_folder(inputs[i]);
        /* Several folders may hold files of one name, so each gets a folder of its own. */
        const char *name = gk_path_name(gk_path_folder(&b->arena, join_path(&b->arena, inputs[i], "x")));
        if (folder)
            find_models(b, inputs[i],
                        count > 1 && name[0] != '.' ? join_path(&b->arena, output_folder, name) : output_folder);
        else if (!follows_another_input(inputs[i], inputs, count))
            add_job(b, inputs[i], output_folder);
        else
            b->later_parts++;
        GK_TRY(gk_arena_check(&b->arena, err));
        if (folder && b->models == before && count > 1 && i == count - 1 && !output_folder)
            return gk_fail(err, GK_ERR_IO,
                           "%s: there is no old model or GGUF file in it; to put the results there, name it with -o",
                           inputs[i]);
    }
    return GK_OK;
}

/* ---- Upgrading them */

static gk_descent descent_of_output(const job *j) {
    gk_plan *plan;
    if (gk_gguf_open(j->output, NULL, &plan, NULL) != GK_OK)
        return GK_FROM_ANOTHER_SOURCE;
    gk_descent descent = gk_migrated_from(plan, j->input);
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

static void announce_rewrite(const gk_plan *plan) {
    cli_note("%s: the new settings do not fit in its header, so it is being rewritten", plan->path);
}

/* Gives an output of an earlier run the settings that are asked for now. */
static gk_status revise(const cli_migrate_settings *settings, job *j, gk_revision *revision, gk_error *err) {
    gk_plan *plan;
    GK_TRY(gk_open_stale(j->output, &plan, err));
    gk_status status = gk_migration_revise(plan, j->input, &settings->options, settings->gqa, revision, err);
    j->outcome = *revision == GK_REVISION_NONE ? DONE : settings->dry_run ? PLANNED : EDITED;
    if (status == GK_OK && *revision == GK_REVISION_EDIT && !settings->dry_run) {
        cli_print_notes(plan);
        status = gk_edit_save(plan, settings->write.progress, announce_rewrite, err);
    }
    gk_plan_free(plan);
    return status;
}

static gk_status upgrade(batch *b, job *j, bool adapter, json_object *json, gk_error *err) {
    cli_migrate_settings settings = *b->settings;
    if (!adapter)
        settings.options.base = NULL;
    if (cli_interrupted())
        return gk_fail_cancelled(err);
    bool occupied = gk_path_exists(j->output);
    gk_descent descent = occupied ? descent_of_output(j) : GK_FROM_ANOTHER_SOURCE;
    if (occupied && descent == GK_FROM_ANOTHER_SOURCE)
        return gk_fail(err, GK_ERR_IO, "%s is in the way, and was not made from this file; rename or delete it",
                       j->output);
    if (descent == GK_FROM_THIS_FIRST_PART && !settings.write.overwrite)
        return gk_fail(err, GK_ERR_IO, "%s may have been made from other later parts; make it again with --force",
                       j->output);
    gk_revision revision = GK_REVISION_REMAKE;
    if (occupied && !settings.write.overwrite)
        GK_TRY(revise(&settings, j, &revision, err));
    if (revision != GK_REVISION_REMAKE)
        return GK_OK;
    settings.write.overwrite = occupied ? GK_OVERWRITE_OURS : GK_OVERWRITE_NEVER;
    if (!settings.dry_run)
        GK_TRY(make_folders(&b->arena, gk_path_folder(&b->arena, j->output), err));
    cli_migrated result;
    GK_TRY(cli_migrate_file(&settings, j->input, j->output, false, json, &result, err));
    j->warning = result.predicts_no_text ? GK_PREDICTS_NO_TEXT : NULL;
    j->outcome = result.canonical ? CANONICAL : settings.dry_run ? PLANNED : UPGRADED;
    return GK_OK;
}

static void run_job(batch *b, job *j, json_object *json) {
    gk_error err;
    bool adapter = gk_is_adapter(j->input);
    gk_status status = upgrade(b, j, adapter, json, &err);
    bool lacks_base = adapter && !b->settings->options.base && status == GK_ERR_ARGUMENT;
    if (status != GK_OK)
        set_outcome(b, j, lacks_base ? SKIPPED : FAILED, &err);
}

/* The outputs of an earlier run are not listed as models of their own. */
static gk_status drop_outputs(batch *b, gk_error *err) {
    for (job *j = b->jobs; j; j = j->next)
        if (!j->detail && descent_of_output(j) != GK_FROM_ANOTHER_SOURCE &&
            !gk_strmap_put(&b->outputs, gk_cstr(j->output), 0))
            return gk_fail_memory(err);
    for (job **link = &b->jobs; *link;) {
        if (gk_strmap_get(&b->outputs, gk_cstr((*link)->input)) >= 0)
            *link = (*link)->next, b->earlier_outputs++;
        else
            link = &(*link)->next;
    }
    return gk_arena_check(&b->arena, err);
}

static void run_jobs(batch *b, json_object *list) {
    for (job *j = b->jobs; j; j = j->next) {
        json_object *json = list ? cli_json_object(list, NULL) : NULL;
        if (!j->detail)
            run_job(b, j, json);
        if (json && json_object_object_length(json) == 0) {
            cli_json_text(json, "input", j->input);
            cli_json_text(json, "status", outcome_names[j->outcome]);
            cli_json_text(json, j->detail ? "error" : "output", j->detail ? j->detail : j->output);
        }
        fflush(stdout);
    }
}

static void print_table(const batch *b, const size_t *totals) {
    int width = 0;
    for (const job *j = b->jobs; j; j = j->next)
        width = GK_MAX(width, (int)strlen(j->input));
    putchar('\n');
    for (const job *j = b->jobs; j; j = j->next) {
        bool more = j->outcome != CANONICAL;
        printf("%-10s ", outcome_names[j->outcome]);
        cli_print_text(stdout, gk_cstr(j->input), more ? width + 2 : 0);
        cli_print_text(stdout, gk_cstr(!more ? "" : j->detail ? j->detail : j->output), 0);
        printf("%s%s\n", j->warning ? "; warning: " : "", j->warning ? j->warning : "");
    }
    const char *separator = "";
    for (int i = 0; i < OUTCOME_COUNT; i++)
        if (totals[i]) {
            printf("%s%zu %s%s", separator, totals[i], i == DONE ? "already " : "", outcome_names[i]);
            separator = ", ";
        }
    fputs(*separator ? "\n" : "", stdout);
}

static void print_unlisted(const batch *b, FILE *stream) {
    const struct {
        size_t count;
        const char *one, *many;
    } kinds[] = {{b->later_parts, "later part of a model", "later parts of models"},
                 {b->earlier_outputs, "earlier output", "earlier outputs"},
                 {b->other_files, "file that is no model", "files that are no models"}};
    bool any = false;
    for (size_t i = 0; i < GK_COUNT(kinds); i++)
        if (kinds[i].count) {
            fprintf(stream, "%s%zu %s", any ? ", " : "not listed: ", kinds[i].count,
                    kinds[i].count == 1 ? kinds[i].one : kinds[i].many);
            any = true;
        }
    fputs(any ? "\n" : "", stream);
}

static int run_batch(batch *b, const char *const *inputs, int count, const char *output_folder) {
    gk_error err;
    if (find_all(b, inputs, count, output_folder, &err) != GK_OK || drop_outputs(b, &err) != GK_OK)
        return cli_fail(&err);
    if (!b->jobs && b->models == 0)
        return cli_failf(NO_MODELS, inputs[0]);
    json_object *list = b->settings->json ? cli_json_array(NULL, NULL) : NULL;
    run_jobs(b, list);
    size_t totals[OUTCOME_COUNT] = {0};
    for (const job *j = b->jobs; j; j = j->next)
        totals[j->outcome]++;
    if (!b->settings->json)
        print_table(b, totals);
    else if (cli_json_print(list) != CLI_OK)
        return CLI_FAILED;
    print_unlisted(b, b->settings->json ? stderr : stdout);
    fflush(stdout);
    if (b->models == 0)
        return cli_failf(NO_MODELS, inputs[0]);
    if (totals[FAILED] && count > 1)
        return cli_failf("%zu of the files could not be upgraded", totals[FAILED]);
    return totals[FAILED] ? cli_failf("%s: %zu of its files could not be upgraded", inputs[0], totals[FAILED]) : CLI_OK;
}

int cli_migrate_many(const cli_migrate_settings *settings, const char *const *inputs, int count,
                     const char *output_folder) {
    batch b = {settings, .last = &b.jobs};
    int status = run_batch(&b, inputs, count, output_folder);
    gk_strmap_free(&b.outputs);
    gk_arena_free(&b.arena);
    return status;
}
