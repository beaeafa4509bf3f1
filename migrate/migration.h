/* One upgrade: the canonical plan for a file, with an account of everything that was changed or assumed. */
#ifndef GK_MIGRATE_MIGRATION_H
#define GK_MIGRATE_MIGRATION_H

#include "format/stream.h"
#include "ggkit_tools.h"
#include "migrate/doubts.h"
#include "model/vocab.h"

#define GK_KEY_MEASUREMENTS "ggkit.migrate.measurements"
#define GK_KEY_ASSUMPTIONS "ggkit.migrate.assumptions"
#define GK_PREDICTS_NO_TEXT "it predicts no English text under any settings that were tried"

typedef enum gk_treatment {
    GK_COPIED,
    GK_REPACKED, /* Other bytes for the same values. */
    GK_ROUNDED,  /* The same codes, with scales rounded to F16. */
    GK_WIDENED,
} gk_treatment;

/* All tensors that go from one type to another. */
typedef struct gk_change {
    const gk_type *from, *to;
    gk_treatment treatment;
    size_t tensors;
    _Atomic float largest_error; /* Known once the output has been written. */
} gk_change;

/* What a tensor of the output must agree with: the same weights, reached without the repacking. */
typedef struct gk_reference {
    gk_tensor tensor;
    gk_change *change;
} gk_reference;

typedef struct gk_assumption {
    const char *what, *value, *reason, *flag;
} gk_assumption;

/* A setting that a trial decided. The rival is NULL if none had to be tried. */
typedef struct gk_measurement {
    const char *what, *value, *rival;
    const char *text; /* All of it, as a line for people. */
    gk_evidence evidence;
} gk_measurement;

typedef struct gk_migration_request {
    gk_migrate_options options;
    int gqa; /* Query heads per KV head, to be checked; 0 for no check. */
    /* Reads options.vocab_path. It is passed in, as migrate/ does not depend on convert/. */
    gk_status (*read_vocab)(gk_plan *plan, const char *path, size_t rows, gk_vocab *out, gk_error *err);
    const char *scratch_folder; /* For gk_outfile_scratch. It must last as long as the migration. */
    const gk_opener *opener;    /* Set by gk_migration_open for a compressed source, so that it is unpacked once. */
    bool tried;                 /* If so, `trial` settles the doubts. */
    gk_trial_result trial;
} gk_migration_request;

typedef struct gk_migration {
    gk_migration_request request;
    gk_plan *plan;      /* It owns everything else here. Its notes are warnings. */
    const char *source; /* "LLaMA, ggjt v1, 2 parts". Every text in a migration is safe to print. */
    bool canonical;     /* Nothing had to change. */
    gk_doubts doubts;
    bool doubts_parts; /* Nothing in the parts of an old model shows their order. */
    gk_reference *references;
    /* Each pass adds a fixed few, or one for each type, so these cannot fill up. */
    gk_change *changes;
    const char *repairs[32];
    gk_assumption assumptions[16];
    gk_measurement measurements[GK_FACTOR_COUNT];
    size_t change_count, repair_count, assumption_count, measurement_count;
} gk_migration;

/* Plans the upgrade and checks all that can be checked without reading the weights. On success, free out->plan. */
gk_status gk_migration_open(const char *path, const gk_migration_request *request, gk_migration *out, gk_error *err);

/* Whether a trial would have anything to decide. */
bool gk_migration_has_doubts(const gk_migration *migration);

/* Puts the assumptions and measurements among the plan's notes, for tools that print no report. */
gk_status gk_migration_note_settings(gk_migration *migration, gk_error *err);

/* Fails unless a chunk of the output agrees with its reference. `migration` is a gk_migration. */
gk_chunk_fn gk_migration_check;

/* Writes the plan, with that check on every chunk before the file gets its name. */
gk_status gk_migration_write(gk_migration *migration, const char *path, gk_writing options, gk_error *err);

typedef enum gk_descent {
    GK_FROM_ANOTHER_SOURCE,
    GK_FROM_THIS_FIRST_PART, /* The later parts have changed, or were not recorded. */
    GK_FROM_THIS_SOURCE,
} gk_descent;

/* What the model's metadata says about the file at `path`. */
gk_descent gk_migrated_from(gk_plan *model, const char *path);

/* The path without a final .bin or .gguf and a .gz after it, in any letter case. */
gk_str gk_model_stem(const char *path);

/* Whether the file is a LoRA adapter, ggla or GGUF. */
bool gk_is_adapter(const char *path);

#endif
