/* Norms one token's row. The padding comes out as zeros, since its gains and biases are. */
#version 450
#include "interface.h"
#include "reduce.glsl"

layout(push_constant) uniform Args { gk_vk_norm_args args; };
layout(binding = 0) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 1) writeonly buffer Outputs { vec4 outputs[]; };
layout(binding = 2) readonly buffer GainsThenBiases { vec4 constants[]; };

void main() {
    uint thread = gl_LocalInvocationID.x, threads = gl_WorkGroupSize.x, at = gl_WorkGroupID.x * args.in_stride;
    uint quads = (args.width + GK_VK_RUN - 1) / GK_VK_RUN * (GK_VK_RUN / 4);

    float mean = 0;
    if (args.kind == GK_VK_NORM_LAYER) {
        for (uint i = thread; i < quads; i += threads)
            mean += dot(inputs[at + i], vec4(1));
        mean = workgroup_sum(mean) / float(args.width);
    }

    float squares = 0;
    for (uint i = thread; i < quads; i += threads) {
        vec4 x = mix(vec4(0), inputs[at + i] - mean, lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(args.width)));
        squares += dot(x, x);
    }
    float scale = inversesqrt(workgroup_sum(squares) / float(args.width) + args.eps);

    for (uint i = thread; i < quads; i += threads)
        outputs[gl_WorkGroupID.x * args.out_stride + i] =
            (inputs[at + i] - mean) * scale * constants[i] + constants[quads + i];
}
