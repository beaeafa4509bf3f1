/* Replaces one row's target with its loss, so that four bytes come back to the host in place of the row. */
#version 450
#include "interface.h"
#include "reduce.glsl"

layout(push_constant) uniform Args { gk_vk_score_args args; };
layout(binding = 0) readonly buffer Logits { float logits[]; };
layout(binding = 1) buffer TargetsThenLosses { uint words[]; };

void main() {
    uint thread = gl_LocalInvocationID.x, row = gl_WorkGroupID.x, at = row * args.stride;

    float peak = logits[at];
    for (uint i = thread; i < args.width; i += THREADS)
        peak = max(peak, logits[at + i]);
    peak = workgroup_max(peak);

    float total = 0;
    for (uint i = thread; i < args.width; i += THREADS)
        total += exp(logits[at + i] - peak);
    total = workgroup_sum(total);

    if (thread == 0)
        words[row] = floatBitsToUint(log(total) + (peak - logits[at + words[row]]));
}
