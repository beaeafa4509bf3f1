/* Stores a token's row of a matrix and the bias, or adds its position's row. Another dispatch has the rows that are not
 * bound. */
#version 450
#include "interface.h"
#include "numbers.glsl"
#include "weights.glsl"

layout(binding = 1) readonly buffer Tokens { uvec2 tokens[]; };
layout(binding = 2) buffer Outputs { vec4 outputs[]; };
layout(binding = 3) readonly buffer Bias { vec4 bias[]; };

void main() {
    uint token = gl_WorkGroupID.x;
    bool adds = args.finish == GK_VK_ADD;
    uint row = tokens[args.first_token + token][adds ? 1 : 0], panel = row / GK_VK_PANEL - args.first_bound;
    if (panel >= args.bound)
        return;
    choose_row(panel, row);
    for (uint group = gl_LocalInvocationID.x; 16 * group < args.cols; group += THREADS) {
        held.number = group / 4;
        mat4 w = decode(group % 4);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint at = token * args.out_stride / 4 + 4 * group + i;
            outputs[at] = w[i] + (adds ? outputs[at] : bias[4 * group + i]);
        }
    }
}
