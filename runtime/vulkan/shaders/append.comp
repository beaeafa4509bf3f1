/* Appends one head of one token to the cache, ahead of attention for several tokens. */
#version 450
#include "interface.h"
#include "numbers.glsl"

#define CACHE_ACCESS
const uint QUERIES = 0, MOST_QUERIES = 0;
#include "cache.glsl"
#include "heads.glsl"

shared vec4 room[GK_VK_MAX_HEAD / 2];
#include "append.glsl"

void main() {
    first_query = 0;
    first_position = tokens[args.first_token].y;
    new_token = gl_WorkGroupID.x;
    measure_heads(1);
    [[dont_unroll]] for (uint i = gl_LocalInvocationID.x; i < KEY_QUADS + VALUE_QUADS; i += THREADS)
        room[i] = placed_quad(i < KEY_QUADS ? 0 : 1, i < KEY_QUADS ? i : i - KEY_QUADS);
    barrier();
    append(0, slot_of(first_position + new_token));
}
