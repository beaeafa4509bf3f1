/* The ROUTE step, for one token. Each expert counts those that beat it, which gives its place with no rounds of
 * choosing. Ties go to the lower number, so every place is taken once, even if the scores are not numbers. */
#version 450
#include "interface.h"
#include "numbers.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Args { gk_vk_route_args args; };
layout(binding = 0) readonly buffer Scores { float logits[]; };
layout(binding = 1) readonly buffer Bias { float bias[]; };
layout(binding = 2) writeonly buffer Routes { float routes[]; };

const int LOWEST = -0x7fffffff;

shared float scores[GK_VK_MAX_EXPERTS];
shared int ranks[GK_VK_MAX_EXPERTS + GK_VK_MAX_EXPERTS / 2]; /* The experts', and then the groups'. */
shared uint chosen[GK_VK_MAX_EXPERTS];

uint place_of(uint first, uint count, uint index) {
    int own = ranks[first + index];
    uint place = 0;
    for (uint i = 0; i < count; i += 8) {
        [[unroll]] for (uint j = i; j < i + 8; j++) {
            int other = ranks[first + min(j, count - 1)];
            place += uint(j < count && (j < index ? other >= own : other > own));
        }
    }
    return place;
}

void keep_best_groups() {
    uint thread = gl_LocalInvocationID.x, size = args.experts / args.groups;
    for (uint group = thread; group < args.groups; group += THREADS) {
        int best = LOWEST, second = LOWEST;
        for (uint i = 0; i < size; i++) {
            second = max(second, min(best, ranks[group * size + i]));
            best = max(best, ranks[group * size + i]);
        }
        float worth = intBitsToFloat(reordered(best)) + intBitsToFloat(reordered(second));
        ranks[args.experts + group] = reordered(floatBitsToInt(worth));
    }
    barrier();
    for (uint expert = thread; expert < args.experts; expert += THREADS)
        if (place_of(args.experts, args.groups, expert / size) >= args.groups_used)
            ranks[expert] = LOWEST;
    barrier();
}

void main() {
    uint thread = gl_LocalInvocationID.x, from = gl_WorkGroupID.x * args.in_stride;
    float peak = logits[from], total = 1;
    if (args.sigmoid == 0) {
        for (uint expert = thread; expert < args.experts; expert += THREADS)
            peak = max(peak, logits[from + expert]);
        peak = workgroup_max(peak);
        total = 0;
        for (uint expert = thread; expert < args.experts; expert += THREADS)
            total += exp(logits[from + expert] - peak);
        total = workgroup_sum(total);
    }
    for (uint expert = thread; expert < args.experts; expert += THREADS) {
        float x = logits[from + expert];
        scores[expert] = args.sigmoid != 0 ? activate(GK_VK_SIGMOID, x) : exp(x - peak) / total;
        ranks[expert] = reordered(floatBitsToInt(scores[expert] + bias[expert]));
    }
    barrier();
    if (args.groups > 1)
        keep_best_groups();
    for (uint expert = thread; expert < args.experts; expert += THREADS)
        chosen[place_of(0, args.experts, expert)] = expert;
    barrier();
    for (uint use = thread; use < args.used; use += THREADS) {
        total = 0;
        for (uint i = 0; i < args.used; i++)
            total += scores[chosen[i]];
        uint to = gl_WorkGroupID.x * args.out_stride + 2 * use;
        routes[to] = float(chosen[use]);
        routes[to + 1] = scores[chosen[use]] * args.scale / (args.normed != 0 ? max(total, 1.0 / 16384) : 1);
    }
}
