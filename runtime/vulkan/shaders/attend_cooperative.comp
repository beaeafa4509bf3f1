/* Attention for a prompt, with an online softmax. Each of four subgroups has SIDE queries, and they share tiles of keys
 * and values in shared memory. Which thread holds which part of a matrix is the device's secret, so scores pass through
 * shared memory too, and sums are rescaled only when a peak has grown by more than F16 weights can absorb. */
#version 450
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#include "cooperative.glsl"
#include "interface.h"
#include "numbers.glsl"

#define CACHE_ACCESS readonly
const uint QUERIES = 4 * SIDE, MOST_QUERIES = QUERIES;
#include "cache.glsl"
#include "heads.glsl"

layout(binding = 4) writeonly buffer Outputs { float outputs[]; };

const uint TILE = GK_VK_COOPERATIVE_KEYS;
const float LEEWAY = 8;
const uint KEY_STEPS = (KEY_SIZE + SIDE - 1) / SIDE, VALUE_STEPS = (VALUE_SIZE + SIDE - 1) / SIDE;
const uint KEY_CHUNKS = KEY_STEPS * SIDE / 8, VALUE_CHUNKS = VALUE_STEPS * SIDE / 8;
const uint PITCH = KEY_CHUNKS | 1, BOARD_PITCH = TILE / 4 + 1; /* Odd, to spread the rows over the banks. */
const uint KEY_COPIES = (TILE * KEY_CHUNKS + THREADS - 1) / THREADS;
const uint VALUE_COPIES = (TILE * VALUE_CHUNKS + THREADS - 1) / THREADS;
const uint QUADS = TILE / 4 / (SUBGROUP / SIDE); /* Of scores, for each thread. */
const bool LOADS_AHEAD = KEY_SIZE <= 128;        /* Larger heads leave no registers for it. */

shared uvec4 room[2 * TILE * PITCH]; /* At first the queries, and then keys and values. */
shared uvec4 board[QUERIES * BOARD_PITCH];

Left queries[KEY_STEPS];
Sums sums[VALUE_STEPS];
uvec4 keys[KEY_COPIES], values[VALUE_COPIES];
uint board_at;

/* Outside `whole` the cache may hold anything, and even a weight of 0 would not hide a NaN. */
void fetch(uint tile, uvec2 whole) {
    uint first_slot = slot_of(tile), low = max(whole.x, tile) - tile, high = whole.y - 1 - tile;
    [[unroll]] for (uint n = 0; n < KEY_COPIES; n++) {
        uint i = gl_LocalInvocationID.x + n * THREADS, slot = first_slot + i % TILE;
        uint quad = min(i / TILE * 2, KEY_QUADS - 2); /* The padding of the queries is zeros. */
        keys[n] = Q8_KEYS ? uvec4(narrow(key_quad(slot, quad)), narrow(key_quad(slot, quad + 1)))
                          : uvec4(cache[key_at(slot, quad)], cache[key_at(slot, quad + 1)]);
    }
    [[unroll]] for (uint n = 0; n < VALUE_COPIES; n++) {
        uint i = gl_LocalInvocationID.x + n * THREADS, slot = first_slot + clamp(i / VALUE_CHUNKS % TILE, low, high);
        uint quad = min(i % VALUE_CHUNKS * 2, VALUE_QUADS - 2);
        values[n] = Q8_VALUES ? uvec4(narrow(value_quad(slot, quad)), narrow(value_quad(slot, quad + 1)))
                              : uvec4(cache[value_at(slot, quad)], cache[value_at(slot, quad + 1)]);
    }
}

void share() {
    [[unroll]] for (uint n = 0; n < KEY_COPIES; n++) {
        uint i = gl_LocalInvocationID.x + n * THREADS;
        if (TILE * KEY_CHUNKS % THREADS == 0 || i < TILE * KEY_CHUNKS)
            room[i % TILE * PITCH + i / TILE] = keys[n];
    }
    [[unroll]] for (uint n = 0; n < VALUE_COPIES; n++) {
        uint i = gl_LocalInvocationID.x + n * THREADS;
        if (TILE * VALUE_CHUNKS % THREADS == 0 || i < TILE * VALUE_CHUNKS)
            room[(TILE + i / VALUE_CHUNKS) * PITCH + i % VALUE_CHUNKS] = values[n];
    }
}

void score_keys() {
    [[unroll]] for (uint first = 0; first < TILE; first += SIDE) {
        Sums scores = Sums(0);
        [[unroll]] for (uint step = 0; step < KEY_STEPS; step++) {
            Right k;
            coopMatLoad(k, room, first * PITCH + step * SIDE / 8, PITCH, BY_COLUMNS);
            scores = coopMatMulAdd(queries[step], k, scores);
        }
        coopMatStore(scores, board, board_at + first / 4, BOARD_PITCH, BY_ROWS);
    }
}

void sum_values() {
    [[unroll]] for (uint first = 0; first < TILE; first += SIDE) {
        Left weights;
        coopMatLoad(weights, board, board_at + first / 8, BOARD_PITCH, BY_ROWS);
        [[unroll]] for (uint step = 0; step < VALUE_STEPS; step++) {
            Right v;
            coopMatLoad(v, room, (TILE + first) * PITCH + step * SIDE / 8, PITCH, BY_ROWS);
            sums[step] = coopMatMulAdd(weights, v, sums[step]);
        }
    }
}

/* The barriers are unconditional, since Mesa's software device makes them span the workgroup. */
void rescale(bool needed, uint row_at, float fade) {
    subgroupBarrier();
    for (uint i = gl_SubgroupInvocationID / SIDE; needed && i < SIDE / 4; i += SUBGROUP / SIDE)
        board[row_at + i] = uvec4(floatBitsToUint(fade));
    subgroupBarrier();
    if (needed) {
        Sums fades;
        coopMatLoad(fades, board, board_at, BOARD_PITCH, BY_ROWS);
        [[unroll]] for (uint step = 0; step < VALUE_STEPS; step++)
            sums[step] = sums[step] * fades;
    }
    subgroupBarrier();
}

/* Thread r of the subgroup knows where row r goes, or ~0 for nowhere, and what it is multiplied by. */
void store(uint output_at, float factor) {
    [[unroll]] for (uint first = 0; first < VALUE_STEPS; first += TILE / SIDE) {
        subgroupBarrier();
        [[unroll]] for (uint step = first; step < min(first + TILE / SIDE, VALUE_STEPS); step++)
            coopMatStore(sums[step], board, board_at + (step - first) * SIDE / 4, BOARD_PITCH, BY_ROWS);
        subgroupBarrier();
        [[dont_unroll]] for (uint done = 0; done < SIDE * TILE; done += SUBGROUP) {
            uint row = (done + gl_SubgroupInvocationID) / TILE, column = (done + gl_SubgroupInvocationID) % TILE;
            uint at = subgroupShuffle(output_at, row);
            float x = uintBitsToFloat(board[board_at + row * BOARD_PITCH + column / 4][column % 4]);
            x *= subgroupShuffle(factor, row);
            if (at != ~0u && first * SIDE + column < VALUE_SIZE)
                outputs[at + first * SIDE + column] = x;
        }
    }
}

void main() {
    uint own = gl_SubgroupID * SIDE + gl_SubgroupInvocationID % SIDE;
    uint first_quad = gl_SubgroupInvocationID / SIDE * QUADS;
    first_query = (gl_NumWorkGroups.x - 1 - gl_WorkGroupID.x) * QUERIES; /* The longest start first. */
    first_position = tokens[args.first_token].y;
    new_token = 0;
    board_at = gl_SubgroupID * SIDE * BOARD_PITCH;
    uvec2 whole = uvec2(range_of(0).x, range_of(QUERIES - 1).y), range = range_of(own);
    uint begin = whole.x / TILE * TILE;
    uint position = first_position + token_of(own), row_at = own * BOARD_PITCH;
    float slope = slope_of(own), peak = GK_VK_NO_SCORE, total = 0;
    if (LOADS_AHEAD)
        fetch(begin, whole);

    measure_heads(QUERIES);
    [[dont_unroll]] for (uint i = gl_LocalInvocationID.x; i < QUERIES * KEY_CHUNKS; i += THREADS) {
        uvec4 chunk;
        [[unroll]] for (uint side = 0; side < 2; side++)
            chunk = uvec4(chunk.zw, narrow(placed_quad(i / KEY_CHUNKS, i % KEY_CHUNKS * 2 + side)));
        room[i / KEY_CHUNKS * PITCH + i % KEY_CHUNKS] = chunk;
    }
    barrier();
    [[unroll]] for (uint step = 0; step < KEY_STEPS; step++)
        coopMatLoad(queries[step], room, gl_SubgroupID * SIDE * PITCH + step * SIDE / 8, PITCH, BY_ROWS);
    [[unroll]] for (uint step = 0; step < VALUE_STEPS; step++)
        sums[step] = Sums(0);

    [[dont_unroll]] for (uint tile = begin; tile < whole.y; tile += TILE) {
        if (!LOADS_AHEAD)
            fetch(tile, whole);
        barrier();
        share();
        barrier();
        if (LOADS_AHEAD && tile + TILE < whole.y)
            fetch(tile + TILE, whole);
        score_keys();
        subgroupBarrier();
        vec4 scores[QUADS];
        float top = peak;
        [[unroll]] for (uint i = 0; i < QUADS; i++)
            scores[i] = uintBitsToFloat(board[row_at + first_quad + i]);
        if (subgroupAny(args.softcap > 0 || slope != 0 || tile < range.x || tile + TILE > range.y)) {
            [[unroll]] for (uint i = 0; i < QUADS; i++)
                scores[i] = adjusted(scores[i], tile + 4 * (first_quad + i), position, range, slope);
        }
        [[unroll]] for (uint i = 0; i < QUADS; i++)
            top = max(top, max_of(scores[i]));
        [[unroll]] for (uint apart = SIDE; apart < SUBGROUP; apart *= 2)
            top = max(top, subgroupShuffleXor(top, apart));
        bool grows = subgroupAny(top > peak + LEEWAY);
        float fade = grows ? exp(peak - top) : 1;
        rescale(grows, row_at, fade);
        total *= fade;
        peak = grows ? top : peak;
        [[unroll]] for (uint i = 0; i < QUADS; i += 2) {
            vec4 a = exp(scores[i] - peak), b = exp(scores[i + 1] - peak);
            total += sum_of(a + b);
            board[row_at + (first_quad + i) / 2] = uvec4(packFloat2x16(f16vec2(a.xy)), packFloat2x16(f16vec2(a.zw)),
                                                         packFloat2x16(f16vec2(b.xy)), packFloat2x16(f16vec2(b.zw)));
        }
        subgroupBarrier();
        sum_values();
    }

    [[unroll]] for (uint apart = SIDE; apart < SUBGROUP; apart *= 2)
        total += subgroupShuffleXor(total, apart);
    store(query_exists(own) ? output_of(own) : ~0u, normalizer(own, peak, total));
}
