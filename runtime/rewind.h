/* Going back in a sequence whose states cannot be rewound. A ring has lost its oldest positions and a recurrent state
 * only stands where it stopped, so a few snapshots are kept, and what follows the nearest is evaluated again. */
#ifndef GK_RUNTIME_REWIND_H
#define GK_RUNTIME_REWIND_H

#include "runtime/model.h"

typedef struct gk_snapshot {
    int position; /* 0 if it is unused. */
    int oldest;
    char *data;
} gk_snapshot;

typedef struct gk_rewind {
    const gk_model *model;
    void *const *sessions; /* By piece. */
    bool recurrent;
    int ring, window; /* Of the ring with the least to spare; 0 without one. */
    int position;     /* Where the states stand, or -1 if they hold tokens that have been dropped. */
    int oldest;       /* The first position that the rings hold. */
    gk_snapshot snapshots[GK_SNAPSHOTS];
} gk_rewind;

gk_rewind gk_rewind_create(const gk_model *model, void *const *sessions, const gk_capacity *capacity);
void gk_rewind_free(gk_rewind *rewind);

/* To be told when the states have taken in the tokens before `end`, and when those from `count` on are dropped. */
void gk_rewind_advance(gk_rewind *rewind, int end);
void gk_rewind_truncate(gk_rewind *rewind, int count);

/* Brings the states as near to the end of the sequence as it can, and returns that position. */
int gk_rewind_resume(gk_rewind *rewind);

/* Whether a snapshot at this position could spare much work. */
bool gk_rewind_wants(const gk_rewind *rewind, int position);

/* Takes one where the states stand, in place of the oldest. Without memory for it, going back is only slower. */
void gk_rewind_save(gk_rewind *rewind);

/* The same before a draft, without displacing those. A ring needs none: it has room to take a batch back. */
void gk_rewind_save_for_draft(gk_rewind *rewind);

#endif
