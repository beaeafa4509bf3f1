/* Stores a token's row of a matrix, or adds its position's. Another dispatch has the rows that are not bound. */
#version 450
#include "interface.h"
#include "weights.glsl"

layout(binding = 1) readonly buffer TokenInfo { uint token_info[]; };
layout(binding = 2) buffer Outputs { vec4 outputs[]; };

void main() {
    uint token = gl_WorkGroupID.x;
    bool adds = args.finish == GK_VK_ADD;
    uint row = token_info[token * args.in_stride + (adds ? GK_VK_INFO_POSITION : GK_VK_INFO_TOKEN)] - args.first_row;
    if (row >= args.rows)
        return;
    choose_row(row);
    for (uint group = gl_LocalInvocationID.x; group < 2 * run_count(); group += gl_WorkGroupSize.x) {
        mat4 w = decode(group / 2, group % 2);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint at = token * args.out_stride + 4 * group + i;
            outputs[at] = adds ? outputs[at] + w[i] : w[i];
        }
    }
}
