/* Joins what attend.comp found in each stretch of the context, for one head of one token. */
#version 450
#include "interface.h"

layout(push_constant) uniform Args { gk_vk_attend_args args; };
layout(binding = 0) readonly buffer Partials { float partials[]; };
layout(binding = 1) writeonly buffer Outputs { float outputs[]; };

void main() {
    uint head = gl_WorkGroupID.x, token = gl_WorkGroupID.y, size = args.head_size + 2;
    uint begin = token * args.partial_stride + head * args.splits * size, end = begin + args.splits * size;

    float peak = partials[begin + args.head_size];
    for (uint at = begin + size; at < end; at += size)
        peak = max(peak, partials[at + args.head_size]);

    for (uint element = gl_LocalInvocationID.x; element < args.head_size; element += gl_WorkGroupSize.x) {
        float sum = 0, total = 0;
        for (uint at = begin; at < end; at += size) {
            float weight = exp(partials[at + args.head_size] - peak);
            sum += weight * partials[at + element];
            total += weight * partials[at + args.head_size + 1];
        }
        outputs[token * args.out_stride + head * args.head_size + element] = sum / total;
    }
}
