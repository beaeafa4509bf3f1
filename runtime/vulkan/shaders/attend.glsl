/* Attention with an online softmax, for some queries of one cache head, over one stretch of the context.
 *
 * For each tile, a thread first scores part of one key against every query. Then 16 threads to a query turn the scores
 * into weights. Last, stripes of threads take four values at a time, with a thread for each quad of a value. So every
 * key and value is read once. If there are several stretches, the workgroup that ends last joins them.
 *
 * With APPENDS there is one token, and the workgroup with the last stretch first puts it in the cache. */
#include "numbers.glsl"

layout(constant_id = 5) const uint QUERIES = 1;
layout(constant_id = 6) const bool APPENDS = false;
layout(constant_id = 7) const uint LOADS = 1; /* That a thread has under way at once: up to 8. */

#define CACHE_ACCESS coherent
const uint MOST_QUERIES = MOST_THREADS / 16;
#include "cache.glsl"
#include "heads.glsl"

layout(binding = 4) writeonly buffer Outputs { float outputs[]; };
layout(binding = 5) coherent buffer Partials { vec4 partials[]; };
layout(binding = 6) coherent buffer Arrivals { uint arrivals[]; };

const uint TILE = GK_VK_KEY_TILE, FOURS = TILE / 4, PARTS = THREADS / TILE;
const uint LANES = VALUE_QUADS < THREADS ? VALUE_QUADS : THREADS, ROUNDS = (VALUE_QUADS + LANES - 1) / LANES;
const uint STRIPES = THREADS / LANES < FOURS ? THREADS / LANES : FOURS;
const uint PARTIAL = VALUE_QUADS + 1; /* A query's sums, and then its peak and total. */

shared vec4 room[GK_VK_ATTEND_ROOM * MOST_THREADS];
shared float board[4 * MOST_THREADS]; /* Scores from each part, for four queries at a time. */
shared vec4 weights[MOST_QUERIES * FOURS];
shared int peaks[MOST_QUERIES];
shared float fades[MOST_QUERIES];
shared bool is_last;
#include "append.glsl"

vec4 sums[2 * MOST_QUERIES];

float peak_of(uint q) {
    return intBitsToFloat(reordered(peaks[q]));
}

/* Thread 16 q + f gets query q's scores for keys 4 f to 4 f + 3. */
vec4 score_keys(uint first_slot) {
    uint thread = gl_LocalInvocationID.x, key = thread % TILE, part = thread / TILE, own = thread / FOURS;
    float dots[MOST_QUERIES];
    [[unroll]] for (uint q = 0; q < QUERIES; q++)
        dots[q] = 0;
    [[dont_unroll]] for (uint first = part; first < KEY_QUADS; first += LOADS * PARTS) {
        vec4 k[8];
        [[unroll]] for (uint i = 0; i < LOADS; i++)
            k[i] = key_quad(first_slot + key, min(first + i * PARTS, KEY_QUADS - 1));
        [[unroll]] for (uint i = 0; i < LOADS; i++) {
            if (KEY_QUADS % (LOADS * PARTS) == 0 || first + i * PARTS < KEY_QUADS) {
                [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                    vec4 x = room[q * KEY_QUADS + first + i * PARTS];
                    dots[q] = dots[q] + k[i].x * x.x + k[i].y * x.y + k[i].z * x.z + k[i].w * x.w;
                }
            }
        }
    }
    vec4 scores = vec4(0);
    [[unroll]] for (uint first = 0; first < QUERIES; first += 4) {
        if (first > 0)
            barrier();
        [[unroll]] for (uint q = first; q < min(first + 4, QUERIES); q++)
            board[(q - first) * THREADS + thread] = dots[q];
        barrier();
        if (own - first < min(4, QUERIES - first)) {
            [[unroll]] for (uint i = 0; i < 4 * PARTS; i++)
                scores[i % 4] += board[(own - first) * THREADS + i / 4 * TILE + thread % FOURS * 4 + i % 4];
        }
    }
    return scores;
}

/* Outside `seen` the cache may hold anything, and even a weight of 0 would not hide a NaN. */
void sum_values(uint first_slot, uvec2 seen) {
    uint lane = gl_LocalInvocationID.x % LANES, stripe = gl_LocalInvocationID.x / LANES;
    [[unroll]] for (uint i = 0; i < ROUNDS * QUERIES; i++)
        sums[i] *= fades[i % QUERIES];
    [[dont_unroll]] for (uint four = stripe; stripe < STRIPES && 4 * four <= seen.y; four += STRIPES) {
        [[unroll]] for (uint round = 0; round < ROUNDS; round++) {
            uint quad = min(lane + round * LANES, VALUE_QUADS - 1);
            mat4 v;
            [[unroll]] for (uint i = 0; i < 4; i++)
                v[i] = value_quad(first_slot + clamp(4 * four + i, seen.x, seen.y), quad);
            [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                vec4 w = weights[q * FOURS + four];
                uint i = round * QUERIES + q;
                sums[i] = sums[i] + v[0] * w.x + v[1] * w.y + v[2] * w.z + v[3] * w.w;
            }
        }
    }
}

void store(uint q, uint quad, vec4 sum, float peak, float total) {
    sum *= normalizer(q, peak, total);
    uint at = output_of(q) + 4 * quad;
    [[unroll]] for (uint i = 0; i < 4; i++)
        if (query_exists(q) && 4 * quad + i < VALUE_SIZE)
            outputs[at + i] = sum[i];
}

uint team_index() {
    return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
}

uint partial_at(uint stretch, uint q) {
    return ((team_index() * args.splits + stretch) * QUERIES + q) * PARTIAL;
}

/* The stripes meet in `room`, four queries at a time. The board has each thread's share of its query's total. */
void join_stripes(bool is_whole) {
    uint thread = gl_LocalInvocationID.x, lane = thread % LANES, stripe = thread / LANES;
    [[dont_unroll]] for (uint first = 0; first < QUERIES; first += 4) {
        barrier();
        [[unroll]] for (uint i = 0; i < ROUNDS * QUERIES; i++) {
            uint q = i % QUERIES, quad = lane + i / QUERIES * LANES;
            if (q / 4 == first / 4 && stripe < STRIPES && quad < VALUE_QUADS)
                room[(q % 4 * STRIPES + stripe) * VALUE_QUADS + quad] = sums[i];
        }
        barrier();
        [[dont_unroll]] for (uint i = thread; i < min(4, QUERIES - first) * VALUE_QUADS; i += THREADS) {
            uint q = first + i / VALUE_QUADS, quad = i % VALUE_QUADS;
            vec4 sum = vec4(0);
            float total = 0;
            for (uint s = 0; s < STRIPES; s++)
                sum += room[(q % 4 * STRIPES + s) * VALUE_QUADS + quad];
            for (uint four = 0; four < FOURS; four++)
                total += board[q * FOURS + four];
            if (is_whole) {
                store(q, quad, sum, peak_of(q), total);
                continue;
            }
            partials[partial_at(gl_WorkGroupID.z, q) + quad] = sum;
            if (quad == 0)
                partials[partial_at(gl_WorkGroupID.z, q) + VALUE_QUADS] = vec4(peak_of(q), total, 0, 0);
        }
    }
}

void join_stretches(uint stretches) {
    memoryBarrierBuffer();
    barrier();
    if (gl_LocalInvocationID.x == 0) {
        is_last = atomicAdd(arrivals[team_index()], 1) == stretches - 1;
        if (is_last)
            arrivals[team_index()] = 0;
    }
    barrier();
    if (!is_last)
        return;
    memoryBarrierBuffer();
    [[dont_unroll]] for (uint i = gl_LocalInvocationID.x; i < QUERIES * VALUE_QUADS; i += THREADS) {
        uint q = i / VALUE_QUADS, quad = i % VALUE_QUADS;
        vec4 sum = vec4(0);
        float peak = GK_VK_NO_SCORE, total = 0;
        [[dont_unroll]] for (uint first = 0; first < stretches; first += LOADS) {
            vec4 parts[8];
            vec2 ends[8];
            [[unroll]] for (uint s = 0; s < LOADS; s++) {
                uint at = partial_at(min(first + s, stretches - 1), q);
                parts[s] = partials[at + quad];
                ends[s] = partials[at + VALUE_QUADS].xy;
            }
            [[unroll]] for (uint s = 0; s < LOADS; s++) {
                float top = max(peak, ends[s].x), fade = exp(peak - top);
                float weight = first + s < stretches ? exp(ends[s].x - top) : 0;
                sum = sum * fade + parts[s] * weight;
                total = total * fade + ends[s].y * weight;
                peak = top;
            }
        }
        store(q, quad, sum, peak, total);
    }
}

void main() {
    uint thread = gl_LocalInvocationID.x, own = thread / FOURS;
    first_query = (gl_NumWorkGroups.x - 1 - gl_WorkGroupID.x) * QUERIES; /* The longest start first. */
    first_position = tokens[args.first_token].y;
    new_token = 0;
    uvec2 whole = uvec2(range_of(0).x, range_of(QUERIES - 1).y), range = range_of(own);
    uint first_tile = whole.x / TILE, tiles = (whole.y + TILE - 1) / TILE - first_tile;
    uint span = (tiles + args.splits - 1) / args.splits, stretches = (tiles + span - 1) / span;
    if (gl_WorkGroupID.z >= stretches)
        return;
    bool appends = APPENDS && gl_WorkGroupID.z == stretches - 1;
    float slope = slope_of(own), peak = GK_VK_NO_SCORE, total = 0;

    measure_heads(QUERIES + uint(appends));
    const uint KEY_AT = QUERIES * KEY_QUADS, VALUE_AT = KEY_AT + KEY_QUADS;
    [[dont_unroll]] for (uint i = thread; i < (appends ? VALUE_AT + VALUE_QUADS : KEY_AT); i += THREADS)
        room[i] = placed_quad(i / KEY_QUADS, i < VALUE_AT ? i % KEY_QUADS : i - VALUE_AT);
    if (thread < QUERIES)
        peaks[thread] = reordered(floatBitsToInt(peak));
    [[unroll]] for (uint i = 0; i < ROUNDS * QUERIES; i++)
        sums[i] = vec4(0);
    barrier();
    if (appends) { /* If a group takes several workgroups, they all write the same. */
        append(KEY_AT, slot_of(first_position));
        groupMemoryBarrier();
        barrier();
    }

    uint begin = (first_tile + gl_WorkGroupID.z * span) * TILE, end = min(begin + span * TILE, whole.y);
    [[dont_unroll]] for (uint tile = begin; tile < end; tile += TILE) {
        vec4 scores = score_keys(slot_of(tile));
        if (own < QUERIES) {
            scores = adjusted(scores, tile + thread % FOURS * 4, first_position + token_of(own), range, slope);
            atomicMax(peaks[own], reordered(floatBitsToInt(max_of(scores))));
        }
        barrier();
        if (own < QUERIES) { /* What a row of masked scores lets in is wiped out by the first real one. */
            float top = peak_of(own), fade = exp(peak - top);
            vec4 w = exp(scores - top);
            weights[thread] = w;
            total = total * fade + sum_of(w);
            peak = top;
            if (thread % FOURS == 0)
                fades[own] = fade;
        }
        barrier();
        sum_values(slot_of(tile), uvec2(max(whole.x, tile), min(end, tile + TILE) - 1) - tile);
    }
    board[thread] = total;
    join_stripes(stretches == 1);
    if (stretches > 1)
        join_stretches(stretches);
}
