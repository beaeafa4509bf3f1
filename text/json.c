#include "text/json.h"

#include <errno.h>

static void release(void *value) {
    json_object_put(value);
}

json_object *gk_json_keep(gk_arena *arena, json_object *value) {
    arena->failed |= !value;
    return value && gk_arena_defer(arena, release, value) ? value : NULL;
}

gk_json_reading gk_json_read(gk_arena *arena, gk_str text, int most_depth, int flags) {
    json_tokener *tokener = json_tokener_new_ex(most_depth);
    arena->failed |= !tokener;
    if (!tokener)
        return (gk_json_reading){.fault = "out of memory"};
    json_tokener_set_flags(tokener, flags);
    errno = 0;
    json_object *value = json_tokener_parse_ex(tokener, text.ptr, (int)text.len);
    gk_json_reading r = {.end = json_tokener_get_parse_end(tokener)};
    if (json_tokener_get_error(tokener) == json_tokener_continue) /* A number or a word ends only with what follows. */
        value = json_tokener_parse_ex(tokener, " ", 1);
    arena->failed |= errno == ENOMEM; /* json-c may drop what it has no memory for. */
    enum json_tokener_error error = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    value = value ? gk_json_keep(arena, value) : NULL;
    r.too_deep = error == json_tokener_error_depth;
    r.fault = arena->failed                                                      ? "out of memory"
              : error == json_tokener_continue                                   ? "it ends too soon"
              : error != json_tokener_success                                    ? json_tokener_error_desc(error)
              : r.end < text.len && !(flags & JSON_TOKENER_ALLOW_TRAILING_CHARS) ? "text follows the value"
                                                                                 : NULL;
    r.value = r.fault ? NULL : value;
    return r;
}
