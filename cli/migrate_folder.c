/* `ggkit migrate FOLDER`: every model below it, whatever happens to the others. Files are listed before any is
 * written, so the outputs of this run are never taken for inputs. */
#include <dirent.h>
#include <errno.h>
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

/* NAME.bin.1 beside NAME.bin, or NAME-00002-of-00003.gguf. */
static bool is_later_part(gk_arena *arena, const char *path) {
    const char *dot = strrchr(path, '.');
    if (dot && dot[1] && !dot[1 + strspn(dot + 1, "0123456789")])
        return gk_path_exists(gk_arena_str(arena, (gk_str){path, dot - path}).ptr);
    gk_part_name shard;
    return gk_shard_name_parse(path, &shard) && shard.number > 1;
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
        else if (stat(path, &info) == 0 && S_ISREG(info.st_mode) && !is_later_part(&b->arena, path) &&
                 may_be_model(path))
            add_job(b, path, output_folder);
        free(entries[i]);
    }
    free((void *)entries);
}

/* ---- Upgrading them */

typedef enum occupant { NO_MODEL, EARLIER_OUTPUT, OTHER_MODEL } occupant;

static occupant find_occupant(const job *j) {
    gk_plan *plan;
    if (gk_gguf_open(j->output, NULL, &plan, NULL) != GK_OK)
        return NO_MODEL;
    bool ours = gk_was_migrated_from(plan, j->input);
    gk_plan_free(plan);
    return ours ? EARLIER_OUTPUT : OTHER_MODEL;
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
    occupant there = find_occupant(j);
    if (there == OTHER_MODEL) /* Not even with --force: it may be one of the inputs. */
        return gk_fail(err, GK_ERR_IO, "%s is another model; rename it, or upgrade this file by itself", j->output);
    j->outcome = DONE;
    if (there == EARLIER_OUTPUT && !settings.write.overwrite)
        return GK_OK;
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
        if (!gk_strmap_put(&b->outputs, gk_cstr(j->output), find_occupant(j)))
            return gk_fail_memory(err);
    for (job **link = &b->jobs; *link;) {
        occupant there = gk_strmap_get(&b->outputs, gk_cstr((*link)->input));
        if (there == EARLIER_OUTPUT || (there == NO_MODEL && b->settings->write.overwrite))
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

static int run_batch(batch *b, const char *folder, const char *output_folder) {
    gk_error err;
    find_models(b, folder, output_folder);
    if (drop_outputs(b, &err) != GK_OK)
        return cli_fail(&err);
    if (!b->jobs)
        return cli_failf("%s: there is no old model or GGUF file in it; for a checkpoint, use ggkit convert", folder);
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
    return totals[FAILED] ? cli_failf("%s: %zu of its files could not be upgraded", folder, totals[FAILED]) : CLI_OK;
}

int cli_migrate_folder(const cli_migrate_settings *settings, const char *folder, const char *output_folder) {
    batch b = {settings, .last = &b.jobs};
    int status = run_batch(&b, folder, output_folder);
    gk_strmap_free(&b.outputs);
    gk_arena_free(&b.arena);
    return status;
}
