/* The SCAN step, for some columns of one head's state. PARTS threads keep each column in their registers. The result is
 * worked out from the old state, so that they need to meet only once for a token. The constants have each head's decay,
 * time bias and skip. */
#version 450
#include "interface.h"
#include "numbers.glsl"

layout(constant_id = 1) const uint PARTS = 1;

layout(push_constant) uniform Args { gk_vk_scan_args args; };
layout(binding = 0) buffer State { vec4 state[]; };
layout(binding = 1) readonly buffer Tokens { uvec2 tokens[]; };
layout(binding = 2) readonly buffer Constants { float constants[]; };
layout(binding = 3) readonly buffer Inputs { float inputs[]; };
layout(binding = 4) writeonly buffer Outputs { float outputs[]; };

const uint SHARE = GK_VK_SCAN_SHARE / 4, QUADS = PARTS * SHARE, COLUMNS = THREADS / PARTS;
const uint AT_ONCE = 4; /* Tokens in shared memory. */

shared vec4 keys_then_queries[AT_ONCE * 2 * GK_VK_MAX_SCAN_KEY / 4];
shared float values[AT_ONCE * GK_VK_SCAN_THREADS];
shared vec2 rates[AT_ONCE];
shared vec4 dots[2 * GK_VK_SCAN_THREADS];

uint head;

uint row_of(uint token) {
    return min(token, args.tokens - 1) * args.in_stride;
}

void stage(uint first) {
    uint thread = gl_LocalInvocationID.x;
    uint key_head = args.grouped != 0 ? head / (args.heads / args.key_heads) : head % args.key_heads;
    for (uint i = thread; i < AT_ONCE * 2 * QUADS; i += THREADS) {
        uint at = row_of(first + i / (2 * QUADS)) + (i / QUADS % 2 == 0 ? args.keys : args.queries);
        uvec4 wanted = i % QUADS * 4 + uvec4(0, 1, 2, 3);
        uvec4 from = at + key_head * args.key_size + min(wanted, args.key_size - 1);
        vec4 x = vec4(inputs[from.x], inputs[from.y], inputs[from.z], inputs[from.w]);
        keys_then_queries[i] = mix(vec4(0), x, lessThan(wanted, uvec4(args.key_size)));
    }
    for (uint i = thread; i < AT_ONCE * COLUMNS; i += THREADS) {
        uint column = min(gl_WorkGroupID.x * COLUMNS + i % COLUMNS, args.value_size - 1);
        values[i] = inputs[row_of(first + i / COLUMNS) + args.values + head * args.value_size + column];
    }
    if (thread < AT_ONCE) {
        uint at = row_of(first + thread) + head;
        float time = activate(GK_VK_SOFTPLUS, inputs[at + args.times] + constants[3 * head + 1]);
        rates[thread] = vec2(exp(max(constants[3 * head] * time, -30)),
                             args.is_delta != 0 ? activate(GK_VK_SIGMOID, inputs[at + args.betas]) : time);
    }
}

void main() {
    uint thread = gl_LocalInvocationID.x, part = thread / COLUMNS, lane = thread % COLUMNS;
    uint column = gl_WorkGroupID.x * COLUMNS + lane, state_at = gl_WorkGroupID.y * args.state_stride + column;
    head = args.first_head + gl_WorkGroupID.y;
    bool exists = column < args.value_size, continues = tokens[args.first_token].y != 0;
    float skip = constants[3 * head + 2];
    vec4 own[SHARE];
    [[unroll]] for (uint i = 0; i < SHARE; i++) {
        uint quad = part * SHARE + i;
        own[i] = exists && continues && 4 * quad < args.key_size ? state[state_at + quad * args.value_size] : vec4(0);
    }

    [[dont_unroll]] for (uint token = 0; token < args.tokens; token++) {
        uint t = token % AT_ONCE, at = 2 * t * QUADS + part * SHARE, board = token % 2 * THREADS;
        if (t == 0) {
            barrier();
            stage(token);
            barrier();
        }
        vec4 keys[SHARE];
        vec3 sums = vec3(0);
        [[unroll]] for (uint i = 0; i < SHARE; i++) {
            vec4 query = keys_then_queries[at + QUADS + i];
            keys[i] = keys_then_queries[at + i];
            sums += vec3(dot(own[i], keys[i]), dot(own[i], query), dot(keys[i], query));
        }
        dots[board + thread] = vec4(sums, 0);
        barrier();
        sums = vec3(0);
        for (uint i = 0; i < PARTS; i++)
            sums += dots[board + i * COLUMNS + lane].xyz;
        float decay = rates[t].x, value = values[t * COLUMNS + lane];
        float change = rates[t].y * (args.is_delta != 0 ? value - decay * sums.x : value);
        [[unroll]] for (uint i = 0; i < SHARE; i++)
            own[i] = decay * own[i] + keys[i] * change;
        if (exists && part == 0)
            outputs[token * args.out_stride + head * args.value_size + column] =
                (decay * sums.y + change * sums.z) * args.scale + skip * value;
    }

    [[unroll]] for (uint i = 0; i < SHARE; i++)
        if (exists && 4 * (part * SHARE + i) < args.key_size)
            state[state_at + (part * SHARE + i) * args.value_size] = own[i];
}
