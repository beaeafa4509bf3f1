/* Norms one row of inputs for matmul, and pads it to whole units. With HALVES it becomes F16, times a power of two that
 * makes it fit, and after the last unit comes the factor that undoes that. */
#version 450
#include "interface.h"
#include "numbers.glsl"
#include "reduce.glsl"

layout(constant_id = 9) const bool HALVES = false;

layout(push_constant) uniform Args { gk_vk_matrix_args args; };
layout(binding = 2) writeonly buffer Outputs { uvec2 outputs[]; };
#include "inputs.glsl"

vec4 normed_quad(uint quad) {
    vec4 x = input_quad(quad);
    if (NORMED)
        x *= norm_scale * norm[quad];
    return NORMED && args.norm_has_bias != 0 ? x + norm[padded_quads() + quad] : x;
}

void main() {
    uint thread = gl_LocalInvocationID.x, token = gl_WorkGroupID.x, use = gl_WorkGroupID.y;
    uint at = 2 * (token * args.prepared_stride + use * args.prepared_use_stride);
    input_at = token * args.in_stride + use * args.in_use_stride;
    if (NORMED)
        measure_inputs();
    if (!HALVES) {
        for (uint quad = thread; quad < padded_quads(); quad += THREADS) {
            uvec4 bits = floatBitsToUint(normed_quad(quad));
            outputs[at + 2 * quad] = bits.xy;
            outputs[at + 2 * quad + 1] = bits.zw;
        }
        return;
    }
    float peak = 0;
    for (uint quad = thread; quad < padded_quads(); quad += THREADS)
        peak = max(peak, max_of(abs(normed_quad(quad))));
    uint exponent = clamp(floatBitsToUint(workgroup_max(peak)) >> 23, 15, 254);
    for (uint quad = thread; quad < padded_quads(); quad += THREADS)
        outputs[at + quad] = narrow(normed_quad(quad) * uintBitsToFloat(268 - exponent << 23));
    if (thread == 0)
        outputs[at + padded_quads()] = uvec2(exponent - 14 << 23);
}
