/* Python's pickle format, read as inert data: a call is recorded, never made. */
#ifndef GK_CONVERT_PICKLE_H
#define GK_CONVERT_PICKLE_H

#include "base/arena.h"
#include "base/cursor.h"

typedef enum gk_pickle_kind {
    GK_PICKLE_OTHER, /* None, and values whose content a checkpoint does not need. */
    GK_PICKLE_INT,
    GK_PICKLE_STRING,
    GK_PICKLE_LIST,   /* A list or a tuple. */
    GK_PICKLE_DICT,   /* Its items are keys and values in turn. */
    GK_PICKLE_GLOBAL, /* `text` is its name, without the module. */
    GK_PICKLE_CALL,   /* `text` names the function, and the items are its arguments. */
} gk_pickle_kind;

/* Values may be shared and may form cycles, so never walk one to an unbounded depth. */
typedef struct gk_pickle {
    gk_pickle_kind kind;
    int64_t number;
    gk_str text;
    struct gk_pickle **items;
    size_t count, capacity;
} gk_pickle;

typedef bool gk_pickle_allow(gk_str module, gk_str name);

/* Reads the pickle at the cursor, which may name only collections.OrderedDict and the globals that `allow` accepts.
 * A persistent id stands for itself, and is also appended to `ids`. Strings point into the input. */
gk_status gk_pickle_read(gk_arena *arena, gk_cursor *cursor, gk_pickle_allow *allow, gk_pickle *ids,
                         const gk_pickle **out, gk_error *err);

/* A value of kind GK_PICKLE_OTHER if there is no such item. */
const gk_pickle *gk_pickle_item(const gk_pickle *value, size_t index);

#endif
