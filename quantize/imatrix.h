/* Importance matrices: what calibration text has shown of each weight matrix's inputs. spec/imatrix.md defines the
 * files. */
#ifndef GK_QUANTIZE_IMATRIX_H
#define GK_QUANTIZE_IMATRIX_H

#include "format/stream.h"

/* Correlations are kept within bands of columns. A band is whole blocks of every type. */
enum { GK_BAND_MULTIPLE = 256, GK_BAND_DEFAULT = 1024, GK_BAND_MAX = 8192 };

#define GK_IMATRIX_BAND "ggkit.imatrix.band"
#define GK_IMATRIX_OWN_SHARE "ggkit.imatrix.own_share"
#define GK_IMATRIX_SAME_INPUT "ggkit.imatrix.same_input." /* And the weight's name. */

typedef struct gk_imatrix_entry {
    gk_str name;         /* The weight's: "blk.0.attn_q.weight". A tied output goes by "token_embd.weight". */
    int64_t columns;     /* The weight's row length. */
    int64_t experts;     /* 1, except for a stack of experts. */
    const float *sums;   /* [experts][columns]: each input squared, summed over the tokens. */
    const float *counts; /* [experts]: the tokens. */
    /* One matrix may have the sums of x[i] * x[k], for k <= i in the same band, in either form: read them with
     * gk_band_products. Weights that read the same input share the pointer, and the file holds it once. */
    const void *correlations; /* From gk_pack_band. */
    const float *products;    /* As they are, in a file of version 0.1.0. */
    const float *first;       /* NULL, or for a weight that feeds attention the mean input of a chunk's first token. */
    float own_share;          /* Of the tokens, the share that the model wrote itself. */
} gk_imatrix_entry;

typedef struct gk_imatrix {
    /* Owns all the memory. Its metadata holds imatrix.datasets, .chunk_count and .chunk_size; other keys and tensors
     * put here are saved and read back as they are. */
    gk_plan *file;
    int64_t band;       /* 0 if no entry has products. */
    bool counts_chunks; /* It is in the older form, whose counts are not of tokens. */
    gk_imatrix_entry *entries;
    size_t count, capacity;
    gk_strmap index;
} gk_imatrix;

/* Where the products of column `i` start: with the first column of its band, and on up to `i` itself. For
 * i = columns, the number of products in all. */
static inline int64_t gk_products_row(int64_t band, int64_t i) {
    return i / band * (band * (band + 1) / 2) + i % band * (i % band + 1) / 2;
}

static inline const void *gk_stored_products(const gk_imatrix_entry *entry) {
    return entry->correlations ? entry->correlations : entry->products;
}

static inline bool gk_has_products(const gk_imatrix_entry *entry) {
    return gk_stored_products(entry) != NULL;
}

enum { GK_CORRELATION_BLOCK = 32 };

/* The values and bytes in the correlations of so many columns. Only a last, narrower band needs padding. */
static inline int64_t gk_correlation_count(int64_t band, int64_t columns) {
    return (int64_t)gk_align_up((uint64_t)gk_products_row(band, columns), GK_CORRELATION_BLOCK);
}
size_t gk_correlation_bytes(int64_t band, int64_t columns);

/* Makes correlations of one band's products and sums. */
void gk_pack_band(const float *products, const float *sums, int64_t width, void *dst);

/* The products of the band that starts at column `first`, to free(); NULL if memory runs out. */
float *gk_band_products(const gk_imatrix_entry *entry, int64_t band, int64_t first);

/* An empty one. `name` is for messages. */
gk_status gk_imatrix_create(const char *name, int64_t band, gk_imatrix **out, gk_error *err);

/* An empty one that owns `file`, even on failure. */
gk_status gk_imatrix_adopt(gk_plan *file, gk_imatrix **out, gk_error *err);
void gk_imatrix_free(gk_imatrix *imatrix);

/* Copies the entry but not what it points to, which may still be filled in: allocate that in file->arena. */
gk_status gk_imatrix_add(gk_imatrix *imatrix, const gk_imatrix_entry *entry, gk_error *err);

/* Records the calibration text's name and how it was cut. */
void gk_imatrix_describe(gk_imatrix *imatrix, const char *dataset, uint32_t chunk_count, uint32_t chunk_size);

/* Records it in the file and in every entry so far, unless it is 0 or there are no correlations for it to bear on. */
void gk_imatrix_set_own_share(gk_imatrix *imatrix, float share);

/* The most tokens that any matrix has seen. */
double gk_imatrix_tokens(const gk_imatrix *imatrix);

/* NULL if absent. */
const gk_imatrix_entry *gk_imatrix_find(const gk_imatrix *imatrix, gk_str name);

/* Keeps only the entries whose names contain one of `parts` or, unless `include`, only the others. */
gk_status gk_imatrix_select(gk_imatrix *imatrix, const char *const *parts, size_t count, bool include, gk_error *err);

/* Reads the GGUF form or llama.cpp's older one. Sums and counts are checked to be finite and not negative. */
gk_status gk_imatrix_open(const char *path, gk_imatrix **out, gk_error *err);

/* Writes the GGUF form of one that was collected or combined. It will not replace an input of imatrix->file. */
gk_status gk_imatrix_write(gk_imatrix *imatrix, const char *path, const gk_writing *options, gk_error *err);

/* Adds to a matrix's file the F32 tensor named `weight` and `suffix`. `values` must last as long as the file. */
gk_status gk_imatrix_add_tensor(gk_plan *file, gk_str weight, const char *suffix, const float *values, int64_t columns,
                                int64_t rows, gk_error *err);

#endif
