/* One panel times one token. Neighbouring threads take neighbouring rows, so they read neighbouring chunks and share
 * their inputs; the workgroup's slices take the runs in turn, and so walk through the panel from end to end. */
#version 450
#include "interface.h"
#include "linear.glsl"

shared float partial[GK_VK_MAX_THREADS];

void main() {
    uint thread = gl_LocalInvocationID.x, slices = gl_WorkGroupSize.x / GK_VK_PANEL;
    uint first_row = gl_WorkGroupID.y * GK_VK_PANEL, token = gl_WorkGroupID.x;
    choose_row(first_row + thread % GK_VK_PANEL);

    vec4 sum = vec4(0);
    for (uint run = thread / GK_VK_PANEL; run < run_count(); run += slices) {
        [[unroll]] for (uint side = 0; side < 2; side++) {
            mat4 w = decode(run, side);
            [[unroll]] for (uint i = 0; i < 4; i++)
                sum += w[i] * inputs[token * args.in_stride + 8 * run + 4 * side + i];
        }
    }
    partial[thread] = sum.x + sum.y + sum.z + sum.w;
    barrier();

    if (thread < GK_VK_PANEL / 2) {
        vec2 products = vec2(0);
        [[dont_unroll]] for (uint at = 2 * thread; at < gl_WorkGroupSize.x; at += GK_VK_PANEL)
            products += vec2(partial[at], partial[at + 1]);
        finish(token, first_row + 2 * thread, products);
    }
}
