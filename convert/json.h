/* The JSON files of a checkpoint, through json-c. Every getter takes NULL, and a value of the wrong type, as absent. */
#ifndef GK_CONVERT_JSON_H
#define GK_CONVERT_JSON_H

#include "format/plan.h"
#include "text/json.h"

/* A text file, counted among the plan's inputs. It lasts as long as `scratch`. */
gk_status gk_input_text(gk_plan *plan, gk_arena *scratch, const char *path, uint64_t limit, gk_str *out, gk_error *err);

/* Text that holds one object, which lasts as long as `scratch`. `path` is for messages. */
gk_status gk_json_parse(gk_arena *scratch, const char *path, gk_str text, json_object **out, gk_error *err);

/* A file that holds one object, which lasts as long as `scratch`; NULL if there is no such file. */
gk_status gk_json_load(gk_plan *plan, gk_arena *scratch, const char *path, json_object **out, gk_error *err);

/* `keys` lists alternatives, each a path into nested objects: "rope_parameters.rope_theta|rope_theta". Gives the
 * first that is present and not null, and its key if `found` is set. */
json_object *gk_json_find(json_object *root, const char *keys, gk_str *found);
json_object *gk_json_get(json_object *root, const char *keys);
bool gk_json_flag(json_object *root, const char *keys, bool fallback);
gk_str gk_json_text(json_object *root, const char *keys);

gk_str gk_json_str(json_object *value);
int64_t gk_json_index(json_object *value); /* A non-negative integer, or else -1. */
size_t gk_json_length(json_object *array);
size_t gk_json_size(json_object *value); /* Of an array or an object. */
json_object *gk_json_at(json_object *array, size_t index);

/* for (gk_json_member m = gk_json_members(object); gk_json_next(&m);) */
typedef struct gk_json_member {
    const char *key;
    json_object *value;
    struct lh_entry *next;
} gk_json_member;
gk_json_member gk_json_members(json_object *object);
bool gk_json_next(gk_json_member *member);

#endif
