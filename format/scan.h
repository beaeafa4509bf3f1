/* One pass over a plan's stored bytes, at the speed of reading them. */
#ifndef GK_FORMAT_SCAN_H
#define GK_FORMAT_SCAN_H

#include "format/stream.h"

typedef struct gk_scanned {
    uint64_t hash;   /* XXH3. */
    int64_t bad_row; /* The first that decodes to a NaN or an infinity, or -1. */
    int64_t zero_rows;
} gk_scanned;

/* Fills one entry of `results` for each tensor. */
gk_status gk_scan(const gk_plan *plan, int threads, gk_progress progress, gk_scanned *results, gk_error *err);

/* The hashes of llama-gguf-hash: one for each tensor, and then one of them all. */
gk_status gk_scan_xxh64(const gk_plan *plan, gk_progress progress, uint64_t *hashes, gk_error *err);

#endif
