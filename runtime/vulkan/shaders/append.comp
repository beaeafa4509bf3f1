/* Norms and rotates one head of one token, two elements to a thread. A query goes, scaled, to the queries; a key or a
 * value goes to the cache. Heads are padded with zeros to whole chunks. */
#version 450
#include "interface.h"
#include "cache.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const bool HAS_NORMS = false;

layout(binding = 0) readonly buffer TokenInfo { uint token_info[]; };
layout(binding = 1) readonly buffer Constants { vec2 constants[]; };
layout(binding = 2) writeonly buffer Cache { uint cache[]; };
layout(binding = 3) writeonly buffer Queries { vec2 queries[]; };
layout(binding = 4) readonly buffer Inputs { vec2 inputs[]; };

shared vec2 head[GK_VK_MAX_HEAD / 2];

vec2 normed(vec2 x, uint kind, float eps, uint constants_at) {
    uint thread = gl_LocalInvocationID.x;
    float mean = workgroup_sum(x.x + x.y) / float(args.head_size);
    if (kind == GK_VK_NORM_LAYER && 2 * thread < args.head_size)
        x -= mean;
    float scale = inversesqrt(workgroup_sum(dot(x, x)) / float(args.head_size) + eps);
    uint at = constants_at / 2 + thread;
    return kind == GK_VK_NORM_NONE ? x : x * scale * constants[at] + constants[at + GK_VK_MAX_HEAD / 2];
}

float rotated(float x, uint element, uint info_at) {
    uint pairs = args.rope_pairs;
    if (element >= 2 * pairs)
        return x;
    bool halves = args.rope_halves != 0, leads = halves ? element < pairs : element % 2 == 0;
    uint apart = halves ? pairs : 1, partner = leads ? element + apart : element - apart;
    uint rotation_at = info_at + GK_VK_INFO_ROTATIONS + 2 * (halves ? min(element, partner) : element / 2);
    float cosine = uintBitsToFloat(token_info[rotation_at]), sine = uintBitsToFloat(token_info[rotation_at + 1]);
    return x * cosine + head[partner / 2][partner % 2] * (leads ? -sine : sine);
}

/* Rounds to nearest first, since packHalf2x16 may truncate. */
uint narrow(vec2 x) {
    uvec2 bits = floatBitsToUint(x);
    return packHalf2x16(mix(uintBitsToFloat(bits + 0xfff + (bits >> 13 & 1) & ~0x1fffu), x, isnan(x)));
}

void main() {
    uint thread = gl_LocalInvocationID.x, token = gl_WorkGroupID.z, info_at = token * args.info_stride;
    uint group = args.heads / args.kv_heads, cache_head = gl_WorkGroupID.y, kv_head = args.first_kv_head + cache_head;
    uint member = gl_WorkGroupID.x; /* One of the group's queries, or its key, or its value. */
    bool is_query = member < group, is_value = member > group;
    uint index = is_query ? kv_head * group + member : args.heads + (is_value ? args.kv_heads : 0) + kv_head;

    vec2 x = vec2(0);
    if (2 * thread < args.head_size)
        x = inputs[token * args.qkv_stride + index * args.head_size / 2 + thread];
    if (HAS_NORMS) {
        uint kind = is_query ? args.q_norm : is_value ? GK_VK_NORM_NONE : args.k_norm;
        x = normed(x, kind, is_query ? args.q_eps : args.k_eps, is_query ? 0 : GK_VK_KEY_NORM_AT);
    }
    head[thread] = x;
    barrier();
    if (thread >= 4 * head_chunks())
        return;
    if (!is_value)
        x = vec2(rotated(x.x, 2 * thread, info_at), rotated(x.y, 2 * thread + 1, info_at));

    if (is_query) {
        queries[2 * token * args.query_stride + 4 * index * head_chunks() + thread] = x * args.scale;
    } else {
        uint position = token_info[info_at + GK_VK_INFO_POSITION];
        uint at = is_value ? value_at(cache_head, position, thread / 4) : key_at(cache_head, position, thread / 4);
        cache[4 * at + thread % 4] = narrow(x);
    }
}
