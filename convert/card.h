/* A model card's front matter: the YAML between two lines of --- at the top of README.md. */
#ifndef GK_CONVERT_CARD_H
#define GK_CONVERT_CARD_H

#include "convert/json.h"

#define GK_CARD_FILE "README.md"

/* Gives it as JSON that lasts as long as `scratch`, or NULL if there is none. Every scalar but null is a string, so
 * that the language `no` and the version `1.10` stay what they are. */
gk_status gk_card_read(gk_plan *plan, gk_arena *scratch, const char *path, json_object **out, gk_error *err);

#endif
