/* A codebook arranged for searching. A row's distance from a target is that of its front half plus that of its back
 * half, and there are only 81 or 64 different halves, so each half is measured once however many rows share it. */
#ifndef GK_QUANTIZE_HALVES_H
#define GK_QUANTIZE_HALVES_H

#include "format/codebooks.h"

enum { GK_MAX_HALVES = 81, GK_MAX_CODEBOOK = 2048 };

/* The rows that end in one back half. Their front halves are those of an earlier family, and `pairs` more pairs. */
typedef struct gk_family {
    uint8_t back, pairs;
    uint8_t includes; /* That family's number counted from 1, or 0 for none. */
} gk_family;

/* A half is numbered by reading its level numbers as digits, the first one lowest. */
typedef struct gk_halves {
    int width, levels, family_count;
    float level[8], flat; /* `flat` is the highest that some row has throughout. */
    gk_family families[GK_MAX_HALVES];
    uint8_t fronts[GK_MAX_CODEBOOK + GK_MAX_HALVES]; /* Family after family. An odd one out comes twice. */
    uint16_t row[GK_MAX_HALVES][GK_MAX_HALVES];      /* By back and front half. */
    float values[GK_MAX_CODEBOOK][8];
} gk_halves;

/* Any thread may call this. */
const gk_halves *gk_halves_of(const gk_codebook *book);

#endif
