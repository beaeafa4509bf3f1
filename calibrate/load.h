/* A model with one context, and a text for it to read. */
#ifndef GK_CALIBRATE_LOAD_H
#define GK_CALIBRATE_LOAD_H

#include "calibrate/corpus.h"

typedef struct gk_loading {
    gk_model_options model;
    gk_context_options context;
    bool trained_length;                   /* In place of the context's length. */
    void (*note)(const char *format, ...); /* For a length that does not suit the model; may be NULL. */
} gk_loading;

typedef struct gk_loaded {
    gk_model *model;
    gk_context *context;
    double seconds;
} gk_loaded;

/* From `plan`, or if that is NULL from `path`. Unload it either way. */
gk_status gk_load(const char *path, const gk_plan *plan, const gk_loading *options, gk_loaded *out, gk_error *err);
void gk_unload(gk_loaded *loaded);

typedef struct gk_reading {
    const char *text;
    bool parse_special; /* The names of control tokens in the text are those tokens. */
    int chunks;         /* 0 for all. */
    gk_loading loading; /* The context's length is that of a chunk. */
    /* If set, it is called once the model and the text are loaded. */
    void (*on_start)(const void *user, const gk_context *context, const gk_corpus *corpus);
    const void *user;
} gk_reading;

/* Reads at least `least` chunks for the context. Free the corpus either way. */
gk_status gk_reading_start(const gk_reading *reading, const gk_context *context, int least, gk_corpus *out,
                           gk_error *err);

#endif
