/* The MAP step, for one piece of one token. */
#version 450
#include "interface.h"
#include "numbers.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Args { gk_vk_map_args args; };
layout(binding = 0) readonly buffer Inputs { float inputs[]; };
layout(binding = 1) readonly buffer Gates { float gates[]; };
layout(binding = 2) buffer Outputs { float outputs[]; };
layout(binding = 3) readonly buffer GainsThenBiases { float norm[]; };

uint start_of(gk_vk_span span) {
    return span.first + gl_WorkGroupID.x * span.piece_stride + gl_WorkGroupID.y * span.row_stride;
}

void main() {
    uint thread = gl_LocalInvocationID.x;
    uint from = start_of(args.from), gate = start_of(args.gate), to = start_of(args.to);
    float mean = 0, scale = 1;
    [[dont_unroll]] for (uint pass = GK_VK_NORM_LAYER - args.norm; pass < 2; pass++) {
        float sum = 0;
        for (uint i = thread; i < args.width; i += THREADS) {
            float x = inputs[from + i] - mean;
            sum += pass == 0 ? x : x * x;
        }
        sum = workgroup_sum(sum) / float(args.width);
        if (pass == 0)
            mean = sum;
        else
            scale = inversesqrt(sum + args.eps);
    }
    for (uint i = thread; i < args.width; i += THREADS) {
        float x = inputs[from + i];
        if (args.norm != GK_VK_NORM_NONE)
            x = (x - mean) * scale * norm[gl_WorkGroupID.x * args.gain_stride + i] + norm[args.bias_at + i];
        x *= args.scale;
        if (args.gate_width != 0)
            x *= activate(args.activation, gates[gate + i % args.gate_width]);
        outputs[to + i] = args.adds != 0 ? outputs[to + i] + x : x;
    }
}
