/* Sorts a stack's jobs by their matrix and cuts them into tiles, so that matmul reads an expert's weights once for many
 * tokens. The schedule has each tile's matrix, first job and count of jobs, and then the jobs. Their order within a
 * matrix is left to chance, since no result depends on it. */
#version 450
#include "interface.h"

layout(push_constant) uniform Args { gk_vk_matrix_args args; };
layout(binding = 0) readonly buffer Routes { float routes[]; };
layout(binding = 1) writeonly buffer Schedule { uint schedule[]; };

shared uint counts[GK_VK_MAX_EXPERTS], next[GK_VK_MAX_EXPERTS];

uint matrix_of(uint token, uint use) {
    if (args.stack != GK_VK_ROUTED)
        return use;
    return min(uint(routes[token * args.routes_stride + 2 * use]), args.matrices - 1);
}

void main() {
    uint thread = gl_LocalInvocationID.x, jobs = args.tokens * args.uses;
    for (uint matrix = thread; matrix < args.matrices; matrix += THREADS)
        counts[matrix] = 0;
    barrier();
    for (uint job = thread; job < jobs; job += THREADS)
        atomicAdd(counts[matrix_of(job / args.uses, job % args.uses)], 1);
    barrier();

    uint first = 0, tile = 0, shift = findLSB(args.tile_jobs);
    for (uint matrix = thread, passed = 0; passed < args.matrices; matrix += THREADS) {
        for (; passed < min(matrix, args.matrices); passed++) {
            first += counts[passed];
            tile += counts[passed] + args.tile_jobs - 1 >> shift;
        }
        if (matrix >= args.matrices)
            break;
        next[matrix] = first;
        for (uint done = 0, at = 3 * tile; done < counts[matrix]; done += args.tile_jobs, at += 3) {
            schedule[at] = matrix;
            schedule[at + 1] = first + done;
            schedule[at + 2] = min(args.tile_jobs, counts[matrix] - done);
        }
    }
    for (tile += thread; tile < args.tiles; tile += THREADS)
        schedule[3 * tile + 2] = 0;
    barrier();

    for (uint job = thread; job < jobs; job += THREADS) {
        uint token = job / args.uses, use = job % args.uses;
        schedule[3 * args.tiles + atomicAdd(next[matrix_of(token, use)], 1)] = token | use << 16;
    }
}
