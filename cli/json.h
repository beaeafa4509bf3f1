/* --json output, built with json-c. These add to an object, or to an array if `key` is NULL; running out of memory is
 * remembered and reported by cli_json_print. */
#ifndef GK_CLI_JSON_H
#define GK_CLI_JSON_H

#include <json-c/json.h>

#include "format/meta.h"

/* With a NULL parent, these two make a root. */
json_object *cli_json_object(json_object *parent, const char *key);
json_object *cli_json_array(json_object *parent, const char *key);

void cli_json_str(json_object *parent, const char *key, gk_str value);       /* Invalid UTF-8 becomes U+FFFD. */
void cli_json_text(json_object *parent, const char *key, const char *value); /* NULL is null. */
void cli_json_int(json_object *parent, const char *key, int64_t value);
void cli_json_real(json_object *parent, const char *key, double value); /* null unless finite. */
void cli_json_bool(json_object *parent, const char *key, bool value);
void cli_json_value(json_object *parent, const char *key, const gk_value *value);

/* Prints to stdout and frees. Returns the exit status. */
int cli_json_print(json_object *root);

#endif
