/* Matching names as people type them, where _ and - are the same. */
#ifndef GK_BASE_SPELLING_H
#define GK_BASE_SPELLING_H

#include "base/str.h"

bool gk_same_spelling(gk_str a, gk_str b);

/* Keeps the candidate that is nearest to a mistyped word. `best` stays empty if none is near. */
typedef struct {
    gk_str typed, best;
    size_t distance;
} gk_guess;
void gk_consider(gk_guess *guess, gk_str candidate);

#endif
