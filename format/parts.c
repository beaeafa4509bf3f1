#include "format/parts.h"

#include <stdio.h>
#include <stdlib.h>

static bool parse_ending(const char *path, bool shard, gk_part_name *out) {
    for (const char *at = path; *at; at++) {
        char number[6], count[6];
        int end = 0;
        if (shard)
            sscanf(at, "-%5[0-9]-of-%5[0-9].gguf%n", number, count, &end);
        else
            sscanf(at, ".part%5[0-9]of%5[0-9]%n", number, count, &end);
        if (end > 0 && at[end] == '\0') {
            *out = (gk_part_name){
                {path, (size_t)(at - path)}, (int)strtol(number, NULL, 10), (int)strtol(count, NULL, 10)};
            return out->number >= 1 && out->number <= out->count;
        }
    }
    return false;
}

bool gk_shard_name_parse(const char *path, gk_part_name *out) {
    return parse_ending(path, true, out);
}

const char *gk_shard_name(gk_arena *arena, gk_part_name name) {
    return gk_arena_printf(arena, "%.*s-%05d-of-%05d.gguf", (int)name.prefix.len, name.prefix.ptr, name.number,
                           name.count)
        .ptr;
}

bool gk_byte_part_name_parse(const char *path, gk_part_name *out) {
    return parse_ending(path, false, out);
}
