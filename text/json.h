/* Reading JSON with json-c, into values that an arena owns. Running out of memory marks the arena. */
#ifndef GK_TEXT_JSON_H
#define GK_TEXT_JSON_H

#include <json-c/json.h>

#include "base/arena.h"

typedef struct gk_json_reading {
    json_object *value; /* NULL after a fault, and for null. */
    size_t end;         /* Where the value ends, or the fault is. */
    const char *fault;  /* In a few words, or NULL. */
    bool too_deep;
} gk_json_reading;

/* `flags` are json-c's. Unless they allow trailing characters, the value must be all of the text. */
gk_json_reading gk_json_read(gk_arena *arena, gk_str text, int most_depth, int flags);

/* Gives the value to the arena. NULL stands for one that could not be made. */
json_object *gk_json_keep(gk_arena *arena, json_object *value);

#endif
