/* Today's block layouts, as spec/blocks.md defines them. `d`, `m` and `dmin` are F16. */
#ifndef GK_FORMAT_BLOCKS_H
#define GK_FORMAT_BLOCKS_H

#include <stdint.h>

typedef struct {
    uint16_t d;
    uint8_t qs[16];
} gk_block_q4_0, gk_block_iq4_nl, gk_block_q1_0, gk_block_q2_0;

typedef struct {
    uint16_t d, m;
    uint8_t qs[16];
} gk_block_q4_1;

typedef struct {
    uint16_t d;
    uint8_t qh[4], qs[16];
} gk_block_q5_0;

typedef struct {
    uint16_t d, m;
    uint8_t qh[4], qs[16];
} gk_block_q5_1;

typedef struct {
    uint16_t d;
    int8_t qs[32];
} gk_block_q8_0;

typedef struct {
    uint8_t scales[16], qs[64];
    uint16_t d, dmin;
} gk_block_q2_k;

typedef struct {
    uint8_t qh[32], qs[64], scales[12];
    uint16_t d;
} gk_block_q3_k;

typedef struct {
    uint16_t d, dmin;
    uint8_t scales[12], qs[128];
} gk_block_q4_k;

typedef struct {
    uint16_t d, dmin;
    uint8_t scales[12], qh[32], qs[128];
} gk_block_q5_k;

typedef struct {
    uint8_t ql[128], qh[64];
    int8_t scales[16];
    uint16_t d;
} gk_block_q6_k;

typedef struct {
    uint16_t d, scales_high;
    uint8_t scales_low[4], qs[128];
} gk_block_iq4_xs;

/* Blocks are only aligned to two bytes, so their 32-bit words are pairs of halves, the low one first. */

typedef struct {
    uint16_t d;
    struct {
        uint8_t qs[4];
        uint16_t word[2];
    } runs[8];
} gk_block_iq2_xxs;

typedef struct {
    uint16_t d, qs[32];
    uint8_t scales[8];
} gk_block_iq2_xs;

typedef struct {
    uint16_t d;
    uint8_t qs[32], signs[32], qh[8], scales[8];
} gk_block_iq2_s;

typedef struct {
    uint16_t d;
    uint8_t qs[64];
    uint16_t words[8][2];
} gk_block_iq3_xxs;

typedef struct {
    uint16_t d;
    uint8_t qs[64], qh[8], signs[32], scales[4];
} gk_block_iq3_s;

typedef struct {
    uint16_t d;
    uint8_t qs[32];
    uint16_t words[8];
} gk_block_iq1_s;

typedef struct {
    uint8_t qs[32], qh[16];
    uint16_t words[4];
} gk_block_iq1_m;

typedef struct {
    uint8_t qs[32], more[16], last[4];
    uint16_t d;
} gk_block_tq1_0;

typedef struct {
    uint8_t qs[64];
    uint16_t d;
} gk_block_tq2_0;

typedef struct {
    uint8_t exponent, qs[16];
} gk_block_mxfp4;

typedef struct {
    uint8_t scales[4], qs[32];
} gk_block_nvfp4;

/* Twice what the sixteen codes of MXFP4 and NVFP4 stand for. */
#define GK_FP4_LEVELS 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

/* What the sixteen codes of IQ4_NL and IQ4_XS stand for. */
#define GK_IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

#ifdef __CUDACC__
#define GK_BLOCK_FN static inline __host__ __device__
#else
#define GK_BLOCK_FN static inline
#endif

/* The 6-bit scale and minimum of run `run` (0 to 7) in a Q4_K or Q5_K block. */
GK_BLOCK_FN int gk_k4_scale(const uint8_t *scales, int run) {
    return run < 4 ? scales[run] & 63 : (scales[run + 4] & 15) | (scales[run - 4] >> 6) << 4;
}

GK_BLOCK_FN int gk_k4_min(const uint8_t *scales, int run) {
    return run < 4 ? scales[run + 4] & 63 : scales[run + 4] >> 4 | (scales[run] >> 6) << 4;
}

/* The signed scale of group `group` (0 to 15) in a Q3_K block. */
GK_BLOCK_FN int gk_q3_k_scale(const uint8_t *scales, int group) {
    return ((scales[group % 8] >> 4 * (group / 8) & 15) | (scales[8 + group % 4] >> 2 * (group / 4) & 3) << 4) - 32;
}

GK_BLOCK_FN int gk_iq4_xs_scale(const gk_block_iq4_xs *block, int run) {
    return ((block->scales_low[run / 2] >> 4 * (run % 2) & 15) | (block->scales_high >> 2 * run & 3) << 4) - 32;
}

#endif
