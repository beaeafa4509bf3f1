/* Finding the tokens that a text starts with. A sorted list serves as a trie, and costs only a sort to build. */
#ifndef GK_TEXT_PREFIXES_H
#define GK_TEXT_PREFIXES_H

#include "ggkit_text.h"

typedef struct gk_prefix {
    gk_str text; /* Not empty, and unlike every other. */
    gk_token token;
} gk_prefix;

typedef struct gk_prefixes {
    gk_prefix *items;
    size_t count;
    uint32_t starts[257]; /* The items that begin with byte b are starts[b] to starts[b + 1]. */
} gk_prefixes;

/* Call once `items` and `count` are filled. */
void gk_prefixes_sort(gk_prefixes *set);

/* Start one as {set, text}, with a text that is not empty. */
typedef struct gk_prefix_walk {
    const gk_prefixes *set;
    gk_str text;
    size_t depth, low, high;
} gk_prefix_walk;

/* The next item that the text starts with, shortest first; NULL after the last. */
const gk_prefix *gk_prefix_next(gk_prefix_walk *walk);

#endif
