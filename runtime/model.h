/* Inside a gk_model: one program, shared out between the host and a GPU. */
#ifndef GK_RUNTIME_MODEL_H
#define GK_RUNTIME_MODEL_H

#include "ggkit_run.h"
#include "runtime/device.h"
#include "runtime/lower.h"

/* Copies that a context keeps of the states that cannot be rewound. The last is for drafts. */
enum { GK_SNAPSHOTS = 3 };

/* All the steps that one device has, as a program of their own. */
typedef struct gk_piece {
    gk_target target;
    gk_program program;
    void *weights;
} gk_piece;

/* Steps of the whole program that run on one piece without a break. */
typedef struct gk_leg {
    int piece, first_step, end_step;
    int first_own;    /* Where they start in the piece. */
    unsigned carried; /* A bit for each buffer that must first come from the other piece. */
} gk_leg;

struct gk_model {
    gk_plan *plan; /* Its notes are for the user. */
    gk_hparams hparams;
    gk_tokenizer *tokenizer;
    gk_updates updates;
    gk_program program;
    gk_piece pieces[2];
    gk_leg *legs;
    int piece_count, leg_count;
    int gpu_layers, cpu_expert_layers; /* The second are among the first. */
    uint64_t pinned_bytes;             /* Weights that the system cannot page out. */
};

/* The one answer to whether a model will run, in two parts. gk_check_weights_run checks its keys, shapes and types
 * without reading a weight, and fills *hparams as soon as the shapes are known to be sound. Both fail as loading would.
 */
gk_status gk_check_weights_run(const gk_plan *plan, gk_hparams *hparams, gk_error *err);
gk_status gk_check_tokenizer_runs(const gk_plan *plan, gk_error *err);

/* As gk_model_load, for a model that need not be a file. `source` must outlast it. Tensors that cannot be used
 * where they lie are read into memory. */
gk_status gk_model_load_plan(const gk_plan *source, const gk_model_options *options, gk_model **out, gk_error *err);

/* Opens an adapter as GGUF would hold it. */
typedef gk_status gk_adapter_opener(const char *path, const gk_plan *base, gk_plan **out, gk_error *err);

/* Loads `source`, or if that is NULL the file at `path`. Without `open`, the adapters must be GGUF files. */
gk_status gk_model_load_with(const char *path, const gk_plan *source, const gk_model_options *options,
                             gk_adapter_opener *open, gk_model **out, gk_error *err);

/* adapters.c: fills in model->updates. */
gk_status gk_model_read_adapters(gk_model *model, const gk_model_options *options, gk_adapter_opener *open,
                                 gk_error *err);

/* placement.c: makes the pieces and legs, or refuses what the GPU has no room for. `gpu` may have no back end. */
gk_status gk_model_place(gk_model *model, const gk_target *host, const gk_target *gpu, const gk_model_options *options,
                         gk_error *err);

/* After the program has been lowered again. */
void gk_model_refresh_pieces(gk_model *model);

/* The one that gives the logits. */
static inline const gk_piece *gk_last_piece(const gk_model *model) {
    return &model->pieces[model->piece_count - 1];
}

static inline const gk_piece *gk_piece_at(const gk_model *model, int step) {
    const gk_leg *leg = model->legs;
    while (leg < model->legs + model->leg_count - 1 && leg->end_step <= step)
        leg++;
    return &model->pieces[leg->piece];
}

/* Whether every back end that it is on has this gk_feature. */
static inline bool gk_model_has(const gk_model *model, unsigned feature) {
    for (int i = 0; i < model->piece_count; i++)
        feature &= model->pieces[i].target.backend->features;
    return feature != 0;
}

/* The device that a user would say it runs on: the GPU, if that has any of it. */
const gk_target *gk_model_target(const gk_model *model);

/* The longest context that it can hold at all. */
static inline uint32_t gk_model_positions(const gk_model *model) {
    return model->hparams.arch->positions == GK_POSITIONS_LEARNED ? model->hparams.context : INT32_MAX;
}

/* The length of a context, given the one asked for, or 0 for the default. */
uint64_t gk_context_length_for(const gk_hparams *hparams, uint64_t wanted);

/* Bytes of F16 caches and of recurrent states in a context of this length, by default. */
uint64_t gk_cache_bytes(const gk_hparams *hparams, uint64_t length);

/* For the length in a context's options, by a caller that has yet to read the model's. */
enum { GK_TRAINED_LENGTH = INT32_MIN };

/* Fills in the defaults of `options`, which may be NULL. */
gk_status gk_model_capacity(const gk_model *model, const gk_context_options *options, gk_capacity *out, gk_error *err);

/* What a device needs for its weights and one context, and whether it has room for that. */
uint64_t gk_model_needs(const gk_model *model, const gk_target *target, const gk_capacity *capacity);
bool gk_model_fits(const gk_model *model, const gk_target *target, const gk_capacity *capacity);

/* Fails, with the length that would fit, if a context of this capacity would not. */
gk_status gk_model_check_room(const gk_model *model, const gk_capacity *capacity, gk_error *err);

/* Of the matrices that one token is multiplied by. An embedding does not count: a token reads one row of it. */
double gk_model_bytes_per_token(const gk_model *model);

/* The size of all caches of one context. */
uint64_t gk_model_cache_bytes(const gk_model *model, const gk_capacity *capacity);

#endif
