/* Moving tensors through memory in chunks. Memory stays flat, and results do not depend on the thread count. */
#ifndef GK_FORMAT_STREAM_H
#define GK_FORMAT_STREAM_H

#include "format/outfile.h"

/* Some whole rows of one tensor, as stored. */
typedef struct gk_chunk {
    const gk_tensor *tensor;
    size_t index; /* Of the tensor, in the array being walked. */
    int64_t row, count;
    void *data;
    size_t size;
    uint64_t hash; /* In the ordered stage of a walk that hashes: the XXH3 of the tensor up to the end of the chunk. */
} gk_chunk;

/* The XXH3 of no bytes. */
#define GK_EMPTY_HASH 0x2d06800538d394c2u

typedef gk_status gk_chunk_fn(void *state, const gk_chunk *chunk, gk_error *err);

typedef struct gk_walk {
    gk_chunk_fn *parallel; /* Called in any order, from several threads at once. May be NULL. */
    gk_chunk_fn *ordered;  /* Called next by the same thread, for one chunk at a time, in order. May be NULL. */
    void *state;
    int threads;
    const char *stage;
    gk_progress progress;
    bool hash;
} gk_walk;

/* Reads every row once. The failure reported is that of the earliest chunk. An empty tensor has no chunks. */
gk_status gk_tensors_walk(const gk_tensor *tensors, size_t count, const gk_walk *walk, gk_error *err);

typedef struct gk_writing {
    int threads;
    gk_overwrite overwrite;
    const char *const *inputs;   /* Files besides the plan's that the output must not replace. Ends with NULL. */
    gk_place_check *check_place; /* May be NULL. */
    bool keep_non_finite;        /* A NaN or an infinity is an error unless this is set, as it is for plain copies. */
    bool plain;                  /* No ggkit.* key is written. */
    uint64_t split_max_bytes;    /* Unless all three are 0, the path is a prefix for PREFIX-00001-of-0000N.gguf. */
    size_t split_max_tensors, split_parts;
    gk_progress progress;
    /* If set, it gets every chunk as read back from the output, from several threads at once, before the output has
     * its name. chunk->index counts in the plan. */
    gk_chunk_fn *check;
    void *check_state;
} gk_writing;

static inline gk_output gk_output_for(const char *path, gk_file_kind kind, const gk_plan *plan,
                                      const gk_writing *options) {
    return (gk_output){.path = path,
                       .kind = kind,
                       .overwrite = options->overwrite,
                       .plan = plan,
                       .inputs = options->inputs,
                       .check_place = options->check_place};
}

/* Refuses, before long work, what the writer would refuse after it. The names of shards are not known yet. */
static inline gk_status gk_check_output(const char *path, gk_file_kind kind, const gk_plan *plan,
                                        const gk_writing *options, gk_error *err) {
    gk_output output = gk_output_for(path, kind, plan, options);
    return options->split_max_bytes || options->split_max_tensors || options->split_parts
               ? GK_OK
               : gk_output_check(&output, err);
}

/* Writes `count` of the plan's tensors, from `first`; the i-th of them goes to offsets[i]. Unless `hashes` is NULL,
 * hashes[i] gets the XXH3 of its bytes. */
gk_status gk_tensors_write(gk_outfile *file, const gk_plan *plan, size_t first, size_t count, const uint64_t *offsets,
                           const gk_writing *options, uint64_t *hashes, gk_error *err);

#endif
