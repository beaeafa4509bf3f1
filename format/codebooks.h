/* The codebooks of the IQ1, IQ2 and IQ3 types: rows of four or eight values, each one of a few levels. */
#ifndef GK_FORMAT_CODEBOOKS_H
#define GK_FORMAT_CODEBOOKS_H

#include "format/types.h"

#define GK_IQ1_LEVELS -1, 0, 1
#define GK_IQ2_LEVELS 8, 25, 43
#define GK_IQ3_XXS_LEVELS 4, 12, 20, 28, 36, 44, 52, 62
#define GK_IQ3_S_LEVELS 1, 3, 5, 7, 9, 11, 13, 15

/* A row is one word of level numbers, so that a kernel fetches it with one load. Values 0 to 3 are in the low nibbles
 * of its bytes, and values 4 to 7 in the high ones. */
extern const uint32_t gk_iq1_rows[2048], gk_iq2_xxs_rows[256], gk_iq2_xs_rows[512], gk_iq2_s_rows[1024],
    gk_iq3_xxs_rows[256], gk_iq3_s_rows[512];

typedef struct gk_codebook {
    const uint32_t *rows;
    int count, width;
    int8_t levels[8];
} gk_codebook;

extern const gk_codebook gk_iq1_codebook, gk_iq2_xxs_codebook, gk_iq2_xs_codebook, gk_iq2_s_codebook,
    gk_iq3_xxs_codebook, gk_iq3_s_codebook;

enum { GK_LARGEST_CODEBOOK = 2048 * 8 }; /* In values. */

/* NULL for a type that has none. */
const gk_codebook *gk_codebook_of(const gk_type *type);

static inline int gk_codebook_level_number(const gk_codebook *book, unsigned row, int place) {
    return (int)(book->rows[row] >> (place % 4 * 8 + place / 4 * 4) & 7);
}

static inline int gk_codebook_value(const gk_codebook *book, unsigned row, int place) {
    return book->levels[gk_codebook_level_number(book, row, place)];
}

#endif
