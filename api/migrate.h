/* The whole job of upgrading a file, or many. gk_migrate is the public part of it. */
#ifndef GK_API_MIGRATE_H
#define GK_API_MIGRATE_H

#include "migrate/migration.h"

typedef enum gk_outcome {
    GK_UPGRADED,
    GK_EDITED,
    GK_PLANNED,
    GK_DONE,
    GK_CANONICAL,
    GK_SKIPPED,
    GK_FAILED,
    GK_OUTCOME_COUNT
} gk_outcome;

/* What became of one file among many. */
typedef struct gk_migrate_row {
    const char *input, *output;
    gk_outcome outcome;
    const char *detail;  /* Why it was skipped or failed. */
    const char *warning; /* Or NULL. */
    bool reported;       /* Through on_result. */
    struct gk_migrate_row *next;
} gk_migrate_row;

typedef struct gk_migrate_job {
    gk_migrate_options options; /* Its threads and progress serve the trial. */
    int gqa;
    gk_writing write;
    bool dry_run;
    const gk_plan *earlier; /* An output that is being made again, or NULL. */
    /* Any callback may be NULL. on_result gets a file that was upgraded, planned or canonical; `output` is NULL if
     * there is none. */
    void (*on_result)(void *user, const gk_migration *migration, const char *output);
    void (*on_row)(void *user, const gk_migrate_row *row); /* For each file among many, after on_result. */
    void (*on_note)(const char *note);                     /* For notes on an edit. */
    void *user;
} gk_migrate_job;

/* Upgrades row->input to row->output. A canonical file is left alone unless `copy_canonical`. */
gk_status gk_migrate_file(const gk_migrate_job *job, gk_migrate_row *row, bool copy_canonical, gk_error *err);

typedef struct gk_migrate_table {
    gk_arena arena; /* For the caller to free, also after a failure. */
    gk_migrate_row *rows;
    size_t models;                                    /* Among the rows. */
    size_t later_parts, earlier_outputs, other_files; /* These have no row. */
} gk_migrate_table;

/* Upgrades files and the models below folders; one that fails gets a row like any other. `folder` may be NULL. */
gk_status gk_migrate_many(const gk_migrate_job *job, gk_texts inputs, const char *folder, gk_migrate_table *out,
                          gk_error *err);

/* Where `input` goes unless the user says: in `folder`, or beside it if that is NULL. */
const char *gk_migrate_output(gk_arena *arena, const char *input, const char *folder);

/* Whether the file is something to upgrade, and so can be no output. */
bool gk_awaits_migration(const char *path);

/* Like gk_migration_open, with checkpoints' tokenizers at hand. */
gk_status gk_migration_prepare(const char *path, const gk_migrate_options *options, int gqa, const char *scratch_folder,
                               gk_migration *out, gk_error *err);

typedef enum gk_revision { GK_REVISION_NONE, GK_REVISION_EDIT, GK_REVISION_REMAKE } gk_revision;

/* What it takes for `output`, made earlier from `source`, to follow the options. Its metadata is changed, and for an
 * edit only has to be saved; whatever the options do not touch stays as it is. */
gk_status gk_migration_revise(gk_plan *output, const char *source, const gk_migrate_options *options, int gqa,
                              gk_revision *revision, gk_error *err);

/* The options, with the output's RoPE base and scale where they give none. */
gk_migrate_options gk_with_stored_rope(gk_plan *output, gk_migrate_options options);

/* Gives a migration the settings of an earlier output of the same source, and the keys that were added to that. */
gk_status gk_migration_inherit(gk_migration *migration, const gk_plan *earlier, gk_error *err);

#endif
