#include "text/stops.h"

#include "base/error.h"

bool gk_find_stop(gk_str text, const gk_str *stops, size_t count, size_t *at) {
    size_t settled = text.len;
    for (; *at < text.len; ++*at)
        for (size_t i = 0; i < count; i++) {
            if (memcmp(text.ptr + *at, stops[i].ptr, GK_MIN(stops[i].len, text.len - *at)) != 0)
                continue;
            if (stops[i].len <= text.len - *at)
                return true;
            settled = GK_MIN(settled, *at);
        }
    *at = settled;
    return false;
}
