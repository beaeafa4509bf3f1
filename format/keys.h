/* The types that readers expect of standard keys, and the values that make sense for them. */
#ifndef GK_FORMAT_KEYS_H
#define GK_FORMAT_KEYS_H

#include "format/meta.h"

/* The type of a standard key's value, or of its items; GK_VALUE_TYPE_END for any other key. */
gk_value_type gk_standard_type(const gk_meta *meta, gk_str key);

/* Whether readers take the value for one of that type. */
bool gk_value_has_type(const gk_value *value, gk_value_type type);

/* Fails with GK_ERR_ARGUMENT unless the value could be right for the key, in a model of any architecture. */
gk_status gk_key_check(const gk_meta *meta, gk_str key, const gk_value *value, gk_error *err);

#endif
