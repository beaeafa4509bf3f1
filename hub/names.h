/* Telling names from paths. */
#ifndef GK_HUB_NAMES_H
#define GK_HUB_NAMES_H

#include "hub/hub.h"

/* Whether `name` starts with `scheme` and is no existing path. */
bool gk_has_scheme(const char *name, const char *scheme);

#endif
