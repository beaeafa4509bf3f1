/* `ggkit migrate` on a folder or several files: every model, whatever happens to the others. Files are listed before
 * any is written, so the outputs of this run are never taken for inputs. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cli/migrate.h"
#include "format/gguf.h"
#include "format/parts.h"
#include "format/sniff.h"

typedef enum outcome { UPGRADED, PLANNED, DONE, CANONICAL, SKIPPED, FAILED, OUTCOME_COUNT } outcome;
static const char *const outcome_names[] = {"upgraded", "planned", "done", "canonical", "skipped", "failed"};

typedef struct job {
    const char *input, *output;
    const char *detail; /* Why it was skipped or failed. */
    outcome outcome;
    struct job *next;
} job;

typedef struct batch {
    const cli_migrate_settings *settings;
    gk_arena arena;
    job *jobs, **last;
    gk_strmap outputs;
} batch;

/* ---- Finding the models */

/* Sets `first` to the path of the first part, if `path` is a later one. */
static bool find_first_part(const char *path, char first[PATH_MAX]) {
    const char *dot = strrchr(path, '.');
    gk_part_name shard;
    if (gk_shard_name_parse(path, &shard) && shard.number > 1)
        snprintf(first, PATH_MAX, "%.*s-00001-of-%05d.gguf", (int)shard.prefix.len, shard.prefix.ptr, shard.count);
    else if (dot && dot[1] && !dot[1 + strspn(dot + 1, "0123456789")])
        snprintf(first, PATH_MAX, "%.*s", (int)(dot - path), path);
    else
        return false;
    return gk_path_exists(first);
}

bool cli_is_later_part(const char *path) {
    char first[PATH_MAX];
    return find_first_part(path, first);
}

/* By content; a file that only has a model's name, such as a failed download, is listed so that its error shows. */
static bool may_be_model(const char *path) {
    gk_file_kind kind;
    if (gk_sniff_path(path, &kind, NULL) == GK_OK && kind != GK_KIND_OTHER)
        return kind == GK_KIND_LEGACY || kind == GK_KIND_GGUF;
    return gk_model_stem(path).len < strlen(path);
}

static job *add_job(batch *b, const char *input, const char *output_folder) {
    job *j = GK_NEW(&b->arena, job, 1);
    if (!j)
        return NULL;
    *j = (job){input, cli_migrate_output(&b->arena, input, output_folder)};
    *b->last = j;
    b->last = &j->next;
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

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

/* Links to files count, but links to folders are not followed. */
static void find_models(batch *b, const char *folder, const char *output_folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_visible, alphasort);
    if (count < 0) {
        gk_error err;
        gk_error_set_errno(&err, folder, "list it");
        job *j = add_job(b, folder, NULL);
        if (j)
            set_outcome(b, j, FAILED, &err);
        return;
    }
    for (int i = 0; i < count; i++) {
        const char *path = join_path(&b->arena, folder, entries[i]->d_name);
        struct stat info;
        if (lstat(path, &info) == 0 && S_ISDIR(info.st_mode))
            find_models(b, path, join_path(&b->arena, output_folder, entries[i]->d_name));
        else if (stat(path, &info) == 0 && S_ISREG(info.st_mode) && !cli_is_later_part(path) && may_be_model(path))
            add_job(b, path, output_folder);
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
        job **before = b->last;
        bool folder = gk_path_is_folder(inputs[i]);
        /* Several folders may hold files of one name, so each gets a folder of its own. */
        const char *name = gk_path_name(gk_path_folder(&b->arena, join_path(&b->arena, inputs[i], "x")));
        if (folder)
            find_models(b, inputs[i],
                        count > 1 && name[0] != '.' ? join_path(&b->arena, output_folder, name) : output_folder);
        else if (!follows_another_input(inputs[i], inputs, count))
            add_job(b, inputs[i], output_folder);
        GK_TRY(gk_arena_check(&b->arena, err));
        if (folder && b->last == before && (count == 1 || (i == count - 1 && !output_folder)))
            return gk_fail(err, GK_ERR_IO, "%s: there is no old model or GGUF file in it; %s", inputs[i],
                           count == 1 ? "for a checkpoint, use ggkit convert"
                                      : "to put the results there, name it with -o");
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
    j->outcome = DONE;
    if (occupied && !settings.write.overwrite)
        return GK_OK;
    settings.write.overwrite = occupied ? GK_OVERWRITE_OURS : GK_OVERWRITE_NEVER;
    if (!settings.dry_run)
        GK_TRY(make_folders(&b->arena, gk_path_folder(&b->arena, j->output), err));
    bool canonical;
    GK_TRY(cli_migrate_file(&settings, j->input, j->output, false, json, &canonical, err));
    j->outcome = canonical ? CANONICAL : settings.dry_run ? PLANNED : UPGRADED;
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
        if (descent_of_output(j) != GK_FROM_ANOTHER_SOURCE && !gk_strmap_put(&b->outputs, gk_cstr(j->output), 0))
            return gk_fail_memory(err);
    for (job **link = &b->jobs; *link;) {
        if (gk_strmap_get(&b->outputs, gk_cstr((*link)->input)) >= 0)
            *link = (*link)->next;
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
        if (json && (j->detail || j->outcome == DONE)) {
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
        putchar('\n');
    }
    const char *separator = "";
    for (int i = 0; i < OUTCOME_COUNT; i++)
        if (totals[i]) {
            printf("%s%zu %s%s", separator, totals[i], i == DONE ? "already " : "", outcome_names[i]);
            separator = ", ";
        }
    putchar('\n');
}

static int run_batch(batch *b, const char *const *inputs, int count, const char *output_folder) {
    gk_error err;
    if (find_all(b, inputs, count, output_folder, &err) != GK_OK || drop_outputs(b, &err) != GK_OK)
        return cli_fail(&err);
    json_object *list = b->settings->json ? cli_json_array(NULL, NULL) : NULL;
    run_jobs(b, list);
    size_t totals[OUTCOME_COUNT] = {0};
    for (const job *j = b->jobs; j; j = j->next)
        totals[j->outcome]++;
    if (!b->settings->json)
        print_table(b, totals);
    else if (cli_json_print(list) != CLI_OK)
        return CLI_FAILED;
    fflush(stdout);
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
