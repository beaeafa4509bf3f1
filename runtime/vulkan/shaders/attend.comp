/* Causal attention with an online softmax, over one stretch of one cache head.
 *
 * The queries that share the cache head are numbered token by token, and a team takes four of them: every vec4 of
 * scores or sums has one component for each. For each tile, every thread first scores four keys. The team then
 * regroups into stripes, which take those fours in turn with a thread for each chunk of the values. Each stripe keeps
 * its own maximum, so that they need to meet only at the end.
 *
 * With several stretches, the output is each one's sums, maximum and total, for merge.comp. */
#version 450
#include "interface.h"
#include "cache.glsl"

layout(binding = 0) readonly buffer TokenInfo { uint token_info[]; };
layout(binding = 1) readonly buffer Constants { float constants[]; };
layout(binding = 2) readonly buffer Cache { uvec4 cache[]; };
layout(binding = 3) readonly buffer Queries { vec4 queries[]; };
layout(binding = 4) writeonly buffer Outputs { float outputs[]; };

/* Finite, so that the difference of two is 0. What it lets in is wiped out by the first real score. */
const float MASKED = -1e30;

shared vec4 board[GK_VK_TEAMS * GK_VK_KEY_TILE];

uint lane, board_at, stripes;
uint first_query, query_count;
uvec4 tokens, heads, positions;
vec4 slopes;
vec4 peak = vec4(MASKED), total = vec4(0), sums[8];

mat2x4 widen(uvec4 chunk) {
    return mat2x4(unpackHalf2x16(chunk.x), unpackHalf2x16(chunk.y), unpackHalf2x16(chunk.z), unpackHalf2x16(chunk.w));
}

mat4 query_quads(uvec4 at) {
    return mat4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
}

void score_keys(uint tile, uint end) {
    uint key = tile + 4 * lane, chunks = key < end ? head_chunks() : 0;
    uvec4 query_at = tokens * args.query_stride + heads * 2 * head_chunks();
    mat4 scores = mat4(0);
    for (uint chunk = 0; chunk < chunks; chunk++) {
        mat4 low = query_quads(query_at + 2 * chunk), high = query_quads(query_at + 2 * chunk + 1);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            mat2x4 k = widen(cache[key_at(gl_WorkGroupID.y, key + i, chunk)]);
            scores[i] += k[0] * low + k[1] * high;
        }
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        vec4 score = scores[i] - slopes * vec4(positions - (key + i));
        board[board_at + i * GK_VK_TEAM + lane] = mix(score, vec4(MASKED), lessThan(positions, uvec4(key + i)));
    }
}

void sum_values(uint tile, uint end) {
    uint stripe = lane / head_chunks(), chunk = lane % head_chunks();
    for (uint four = stripe; stripe < stripes && four < GK_VK_TEAM && tile + 4 * four < end; four += stripes) {
        mat4 scores;
        [[unroll]] for (uint i = 0; i < 4; i++)
            scores[i] = board[board_at + i * GK_VK_TEAM + four];
        vec4 new_peak = max(max(max(scores[0], scores[1]), max(scores[2], scores[3])), peak);
        vec4 fade = exp(peak - new_peak);
        peak = new_peak;
        total *= fade;
        [[unroll]] for (uint j = 0; j < 8; j++)
            sums[j] *= fade;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            /* Past the end, the cache may hold anything, and even a weight of 0 would not hide a NaN. */
            mat2x4 v = widen(cache[value_at(gl_WorkGroupID.y, min(tile + 4 * four + i, end - 1), chunk)]);
            vec4 weight = exp(scores[i] - peak);
            total += weight;
            [[unroll]] for (uint j = 0; j < 8; j++)
                sums[j] += weight * v[j / 4][j % 4];
        }
    }
}

/* Gives every thread the team's peak and total, and returns what its own sums must be scaled by. */
vec4 join_stripes() {
    board[board_at + lane] = peak;
    board[board_at + GK_VK_TEAM + lane] = total;
    barrier();
    vec4 own_peak = peak;
    for (uint stripe = 0; stripe < stripes; stripe++)
        peak = max(peak, board[board_at + stripe * head_chunks()]);
    total = vec4(0);
    for (uint stripe = 0; stripe < stripes; stripe++) {
        uint at = board_at + stripe * head_chunks();
        total += board[at + GK_VK_TEAM] * exp(board[at] - peak);
    }
    barrier();
    return exp(own_peak - peak);
}

void store(uint element, vec4 value) {
    uint size = args.splits > 1 ? args.head_size + 2 : args.head_size;
    uint stride = args.splits > 1 ? args.partial_stride : args.out_stride;
    uvec4 at = tokens * stride + (heads * args.splits + gl_WorkGroupID.z) * size + element;
    [[unroll]] for (uint i = 0; i < GK_VK_TEAM_QUERIES; i++)
        if (first_query + i < query_count)
            outputs[at[i]] = value[i];
}

/* The board holds half of each thread's sums at a time. */
void store_sums(vec4 scale) {
    [[dont_unroll]] for (uint side = 0; side < 2; side++) {
        [[unroll]] for (uint j = 0; j < 4; j++)
            board[board_at + 4 * lane + j] = (side == 0 ? sums[j] : sums[4 + j]) * scale;
        barrier();
        for (uint i = lane; i < 4 * head_chunks(); i += GK_VK_TEAM) {
            uint element = i / 4 * 8 + 4 * side + i % 4;
            vec4 sum = vec4(0);
            for (uint stripe = 0; stripe < stripes; stripe++)
                sum += board[board_at + 4 * stripe * head_chunks() + i];
            if (element < args.head_size)
                store(element, sum);
        }
        barrier();
    }
}

void main() {
    uint team = gl_LocalInvocationID.x / GK_VK_TEAM, teams = gl_WorkGroupSize.x / GK_VK_TEAM;
    uint group = args.heads / args.kv_heads, first_position = token_info[GK_VK_INFO_POSITION];
    lane = gl_LocalInvocationID.x % GK_VK_TEAM;
    board_at = team * GK_VK_KEY_TILE;
    stripes = GK_VK_TEAM / head_chunks();
    first_query = (gl_WorkGroupID.x * teams + team) * GK_VK_TEAM_QUERIES;
    query_count = args.tokens * group;

    uvec4 query = min(first_query + uvec4(0, 1, 2, 3), query_count - 1);
    tokens = query / group;
    heads = (args.first_kv_head + gl_WorkGroupID.y) * group + query % group;
    positions = first_position + tokens;
    [[unroll]] for (uint i = 0; i < GK_VK_TEAM_QUERIES; i++)
        slopes[i] = constants[GK_VK_SLOPES_AT + heads[i]];
    [[unroll]] for (uint j = 0; j < 8; j++)
        sums[j] = vec4(0);

    /* The barriers need every team to go round as often as the last. */
    uint last_query = min((gl_WorkGroupID.x + 1) * teams * GK_VK_TEAM_QUERIES, query_count) - 1;
    uint begin = gl_WorkGroupID.z * args.span, end = min(begin + args.span, first_position + last_query / group + 1);
    for (uint tile = begin; tile < end; tile += GK_VK_KEY_TILE) {
        score_keys(tile, positions.w + 1);
        barrier();
        sum_values(tile, positions.w + 1);
        barrier();
    }

    vec4 scale = join_stripes();
    store_sums(args.splits > 1 ? scale : scale / total);
    if (args.splits > 1 && lane < 2)
        store(args.head_size + lane, lane == 0 ? peak : total);
}
