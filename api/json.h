/* Writing JSON with json-c. These add to an object, or to an array if `key` is NULL. They do nothing to a NULL parent,
 * and one that runs out of memory marks its parent, so that only gk_json_render needs checking. */
#ifndef GK_API_JSON_H
#define GK_API_JSON_H

#include <json-c/json.h>

#include "format/meta.h"

json_object *gk_json_put_object(json_object *parent, const char *key);
json_object *gk_json_put_array(json_object *parent, const char *key);
void gk_json_put_str(json_object *parent, const char *key, gk_str value);       /* Invalid UTF-8 becomes U+FFFD. */
void gk_json_put_text(json_object *parent, const char *key, const char *value); /* NULL is null. */
void gk_json_put_int(json_object *parent, const char *key, int64_t value);
void gk_json_put_real(json_object *parent, const char *key, double value); /* null unless finite. */
void gk_json_put_bool(json_object *parent, const char *key, bool value);
void gk_json_put_value(json_object *parent, const char *key, const gk_value *value);

/* The text, which lasts as long as `root`; NULL if memory has run out at any point. */
const char *gk_json_render(json_object *root, bool indented);

#endif
