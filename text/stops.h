/* Finding stop strings in a text that is still being written. */
#ifndef GK_TEXT_STOPS_H
#define GK_TEXT_STOPS_H

#include "base/str.h"

/* Moves *at up to the first stop, and is true. Failing that, it moves it to what may yet become one, or to the end. */
bool gk_find_stop(gk_str text, const gk_str *stops, size_t count, size_t *at);

#endif
