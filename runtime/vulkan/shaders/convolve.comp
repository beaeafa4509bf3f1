/* The CONVOLVE step, with a thread for each channel. The constants have the bias and then the taps, newest first, and
 * the state has the last inputs likewise. */
#version 450
#include "interface.h"
#include "numbers.glsl"

layout(push_constant) uniform Args { gk_vk_convolve_args args; };
layout(binding = 0) buffer State { float state[]; };
layout(binding = 1) readonly buffer Tokens { uvec2 tokens[]; };
layout(binding = 2) readonly buffer Constants { float constants[]; };
layout(binding = 3) buffer Rows { float rows[]; };

const uint AT_ONCE = 8; /* Tokens whose loads go out together. */

void main() {
    uint channel = gl_GlobalInvocationID.x, at = args.first + channel;
    if (channel >= args.channels)
        return;
    bool continues = tokens[args.first_token].y != 0;
    vec4 taps = vec4(0), recent = vec4(0);
    [[unroll]] for (uint i = 0; i < GK_VK_MAX_TAPS; i++) {
        if (i < args.taps)
            taps[i] = constants[(i + 1) * args.channels + channel];
        if (i + 1 < args.taps && continues)
            recent[i] = state[i * args.channels + channel];
    }
    float bias = constants[channel];
    for (uint first = 0; first < args.tokens; first += AT_ONCE) {
        float x[AT_ONCE];
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++)
            x[i] = rows[min(first + i, args.tokens - 1) * args.stride + at];
        [[dont_unroll]] for (uint token = first; token < min(first + AT_ONCE, args.tokens); token++) {
            recent = vec4(x[0], recent.xyz);
            rows[token * args.stride + at] = activate(args.activation, bias + dot(taps, recent));
            [[unroll]] for (uint i = 1; i < AT_ONCE; i++)
                x[i - 1] = x[i];
        }
    }
    [[unroll]] for (uint i = 0; i < GK_VK_MAX_TAPS - 1; i++)
        if (i + 1 < args.taps)
            state[i * args.channels + channel] = recent[i];
}
