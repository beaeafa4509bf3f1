/* A plan is a model as metadata and lazy tensors. Every source yields one, tools change it in place, and one writer
 * executes it. The public gk_file is the same object. */
#ifndef GK_FORMAT_PLAN_H
#define GK_FORMAT_PLAN_H

#include "format/meta.h"
#include "format/tensor.h"

/* How the file that a plan was read from is laid out. */
typedef struct gk_origin {
    const char *container; /* "gguf", "ggml", "ggmf", "ggjt", "ggla", "safetensors", ... */
    uint32_t version;      /* 0 if the container has none. */
    const char *family;    /* For an old file, what it holds: "LLaMA", "GPT-J", ... */
    int parts;
    uint64_t bytes; /* Of all parts. */
    /* GGUF only, and of the first part: */
    bool big_endian;  /* Metadata has been swapped, but tensor data is as stored. */
    bool nul_strings; /* Every string ended in a NUL, which has been dropped. */
    bool packed;      /* Tensors follow in table order, with no gaps beyond padding (in every part). */
    uint64_t alignment, header_bytes, data_offset;
    uint64_t tail_bytes;     /* At the file's end, after the last tensor and its padding. */
    uint64_t metadata_drift; /* The stored hash of the metadata, less the true one. */
} gk_origin;

typedef struct gk_file {
    gk_arena arena;
    const char *path;        /* What the user named, for messages. */
    const gk_opener *opener; /* For its inputs; NULL if they are read as they are. */
    gk_origin origin;
    gk_meta meta;
    gk_tensor *tensors;
    size_t tensor_count, tensor_capacity;
    bool tensors_changed;         /* Through the public API, so that they are no longer those of the file at `path`. */
    struct gk_row_lock *row_lock; /* Held while a gk_row_source is called. */
    const gk_source **inputs;     /* The writer refuses to replace any of these. */
    size_t input_count;
    const char **notes; /* What the user should be told: assumptions and warnings, a line each, safe to print. */
    size_t note_count;
    void (*on_note)(const char *note); /* If set, it gets each new note at once. */
} gk_plan;

gk_status gk_plan_create(const char *path, gk_plan **out, gk_error *err);
void gk_plan_free(gk_plan *plan);

/* A plan with the same metadata and tensors, which can be changed apart from `source` but must not outlast it. */
gk_status gk_plan_view(const gk_plan *source, gk_plan **out, gk_error *err);

/* Opens a file for as long as the plan lasts, and counts it among the inputs. */
gk_status gk_plan_open_source(gk_plan *plan, const char *path, const gk_source **out, gk_error *err);

/* Counts the inputs of `other`, which must last as long, among those of `plan`. */
gk_status gk_plan_add_inputs(gk_plan *plan, const gk_plan *other, gk_error *err);

/* Makes `plan` the owner of `other`, even on failure, so that it may use its tensors and values. */
gk_status gk_plan_adopt(gk_plan *plan, gk_plan *other, gk_error *err);

/* Appends a copy. The name must last as long as the plan. Earlier pointers into plan->tensors become invalid. */
gk_status gk_plan_add(gk_plan *plan, const gk_tensor *tensor, gk_error *err);

/* NULL if absent. This is a linear search: to look up many names, fill a map with gk_plan_index. */
gk_tensor *gk_plan_find(const gk_plan *plan, gk_str name);

/* Maps each tensor's name to its index; fails on a duplicate. Free the map either way. */
gk_status gk_plan_index(const gk_plan *plan, gk_strmap *index, gk_error *err);

/* gk_plan_index into a map that `arena` frees. */
gk_status gk_plan_names(const gk_plan *plan, gk_arena *arena, const gk_strmap **out, gk_error *err);

void gk_plan_note(gk_plan *plan, const char *format, ...) GK_PRINTF(2, 3);

/* Repeats the notes of a plan that `plan` takes something from. */
void gk_plan_take_notes(gk_plan *plan, const gk_plan *other);

/* Whoever makes a file from the plan calls this before reading weights. */
void gk_plan_enforce_checksums(const gk_plan *plan);

/* Called before an output gets its name. Fails if something that was read is damaged by its source's own checksums, or
 * has changed meanwhile. */
gk_status gk_plan_check_inputs(const gk_plan *plan, const gk_progress *progress, gk_error *err);

uint64_t gk_plan_parameters(const gk_plan *plan);
uint64_t gk_plan_tensor_bytes(const gk_plan *plan);
double gk_plan_bits_per_weight(const gk_plan *plan); /* NaN if it has none. */

#endif
