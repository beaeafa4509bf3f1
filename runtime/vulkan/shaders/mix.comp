/* The MIX step, with a thread for each number of the result. */
#version 450
#include "interface.h"

layout(constant_id = 1) const uint USED = 1;

layout(push_constant) uniform Args { gk_vk_mix_args args; };
layout(binding = 0) readonly buffer Routes { float routes[]; };
layout(binding = 1) readonly buffer Parts { float parts[]; };
layout(binding = 2) buffer Outputs { float outputs[]; };

void main() {
    uint column = gl_GlobalInvocationID.x, token = gl_WorkGroupID.y, to = token * args.out_stride + column;
    if (column >= args.width)
        return;
    float prior = args.adds != 0 ? outputs[to] : 0, sum = 0;
    uint from = token * args.in_stride + column;
    for (uint use = 0; use < USED; use++)
        sum += routes[token * args.routes_stride + 2 * use + 1] * parts[from + use * args.width];
    outputs[to] = prior + sum * args.scale;
}
