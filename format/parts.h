/* The names of a model's pieces: shards, each a GGUF file, and byte parts, which are a file simply cut up. */
#ifndef GK_FORMAT_PARTS_H
#define GK_FORMAT_PARTS_H

#include "base/arena.h"

/* `number` counts from 1 throughout. */
typedef struct gk_part_name {
    gk_str prefix;
    int number, count;
} gk_part_name;

/* PREFIX-00001-of-00003.gguf */
bool gk_shard_name_parse(const char *path, gk_part_name *out);
const char *gk_shard_name(gk_arena *arena, gk_part_name name);

/* PREFIX.part1of2 */
bool gk_byte_part_name_parse(const char *path, gk_part_name *out);

#endif
