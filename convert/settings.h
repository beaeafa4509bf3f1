/* Typed reads of a config's settings. Only the first failure is kept, and later reads give harmless values, so a run of
 * them needs one check. `keys` is as for gk_json_find. */
#ifndef GK_CONVERT_SETTINGS_H
#define GK_CONVERT_SETTINGS_H

#include "convert/json.h"

typedef struct gk_settings {
    json_object *root;
    gk_status status;
    gk_error *err;
} gk_settings;

#define GK_REFUSE(s, code, ...)                                                                                        \
    ((s)->status = (s)->status != GK_OK ? (s)->status : gk_fail((s)->err, code, __VA_ARGS__))

/* As a fallback: the setting must be there. */
#define GK_REQUIRED (-1.0)

/* A positive number, at most `max`. A `fallback` of 0 lets the file say 0 too. */
double gk_setting_number(gk_settings *s, const char *keys, double fallback, double max);
uint32_t gk_setting_count(gk_settings *s, const char *keys, double fallback, double max);

bool gk_setting_flag(gk_settings *s, const char *keys, bool fallback);

/* NULL if it is absent. Any other type is refused. */
json_object *gk_setting_typed(gk_settings *s, const char *keys, json_type type);

/* Whether the file says null, which elsewhere counts as absent. */
bool gk_setting_is_null(const gk_settings *s, const char *key);

/* Refuses each of the keys whose value is none of `choices`, which are JSON separated by bars. */
void gk_setting_require(gk_settings *s, const char *keys, const char *choices);

#endif
