/* A tile of rows times a tile of jobs, in F16 with F32 sums. Shared memory has two stages of 32 columns: while the
 * subgroups multiply one, they decode into the other, and the next unit is on its way to their registers. */
#version 450
#include "cooperative.glsl"
#include "interface.h"
#define LOADS_AHEAD
#include "numbers.glsl"
#include "weights.glsl"
#include "linear.glsl"
#include "tile.glsl"

layout(constant_id = 7) const uint ROWS = 128; /* At most one for each thread. */
layout(constant_id = 8) const uint JOBS = 128;
layout(constant_id = 9) const uint ROW_TEAMS = 2; /* The subgroups form a grid, with this many along the rows. */

const uint JOB_TEAMS = THREADS / SUBGROUP / ROW_TEAMS;
const uint TEAM_ROWS = ROWS / ROW_TEAMS, TEAM_JOBS = JOBS / JOB_TEAMS;
const uint ACROSS = TEAM_ROWS / SIDE, DOWN = TEAM_JOBS / SIDE;
const uint PITCH = 5, STAGE = (ROWS + JOBS) * PITCH; /* A chunk of padding spreads the rows over the banks. */
const uint COPIES = (4 * JOBS + THREADS - 1) / THREADS;
const uint SUMS_PITCH = ROWS / 4 + 1, SUMS_SIZE = JOB_TEAMS * SIDE * SUMS_PITCH;

shared uvec4 room[2 * STAGE > SUMS_SIZE ? 2 * STAGE : SUMS_SIZE];
shared uvec2 endings[JOBS]; /* Each job's output, and its input's factor. */

Sums sums[DOWN * ACROSS];
uint sources[COPIES];
uvec4 copies[2][COPIES];
uint team_row, team_job;

/* F16 counts in ones from 1024, so a byte becomes a number with one mask. */
uvec2 to_halves(uint codes, f16vec2 scale, f16vec2 offset) {
    const f16vec2 middle = f16vec2(float(1024 + (IS_SIGNED ? 128 : ZERO)));
    uvec2 pairs = uvec2(codes, codes >> 8) & 0x00ff00ff ^ (IS_SIGNED ? 0x64806480 : 0x64006400);
    precise f16vec2 a = unpackFloat2x16(pairs.x) - middle, b = unpackFloat2x16(pairs.y) - middle;
    return uvec2(packFloat2x16(fma(a, scale, offset)), packFloat2x16(fma(b, scale, offset)));
}

void put_group(uint g, uint at) {
    if (TYPE == F16) {
        room[at] = chunk(2 * g);
        room[at + 1] = chunk(2 * g + 1);
    } else if (IS_FLOAT) {
        mat4 w = decode(g);
        room[at] = uvec4(narrow(w[0]), narrow(w[1]));
        room[at + 1] = uvec4(narrow(w[2]), narrow(w[3]));
    } else {
        uvec4 codes = codes_of(g);
        f16vec2 affine = f16vec2(affine_of(g));
        room[at] = uvec4(to_halves(codes.x, affine.xx, affine.yy), to_halves(codes.y, affine.xx, affine.yy));
        room[at + 1] = uvec4(to_halves(codes.z, affine.xx, affine.yy), to_halves(codes.w, affine.xx, affine.yy));
    }
}

void fetch_inputs(uint unit, uint stage) {
    [[unroll]] for (uint i = 0; i < COPIES; i++)
        copies[stage][i] = inputs[sources[i] + 8 * unit + 4 * stage];
}

void fill(uint stage) {
    uint thread = gl_LocalInvocationID.x;
    if (ROWS == THREADS || thread < ROWS) {
        put_group(2 * stage, stage * STAGE + thread * PITCH);
        put_group(2 * stage + 1, stage * STAGE + thread * PITCH + 2);
    }
    [[unroll]] for (uint i = 0; i < COPIES; i++) {
        uint at = thread + i * THREADS;
        if (4 * JOBS >= THREADS || at < 4 * JOBS)
            room[stage * STAGE + (ROWS + at / 4) * PITCH + at % 4] = copies[stage][i];
    }
}

void multiply(uint stage) {
    [[unroll]] for (uint k = 0; k < 4; k += SIDE / 8) {
        Right weights[ACROSS];
        [[unroll]] for (uint r = 0; r < ACROSS; r++)
            coopMatLoad(weights[r], room, stage * STAGE + (team_row + r * SIDE) * PITCH + k, PITCH, BY_COLUMNS);
        [[unroll]] for (uint j = 0; j < DOWN; j++) {
            Left x;
            coopMatLoad(x, room, stage * STAGE + (ROWS + team_job + j * SIDE) * PITCH + k, PITCH, BY_ROWS);
            [[unroll]] for (uint r = 0; r < ACROSS; r++)
                sums[j * ACROSS + r] = coopMatMulAdd(x, weights[r], sums[j * ACROSS + r]);
        }
    }
}

/* Shared memory holds strip `j` of each team's sums. A thread keeps to one pair of rows, and takes four jobs at a time
 * so that their loads overlap. */
void finish_strip(Pair pair, uint j) {
    const uint PAIRS = ROWS / 2, APART = THREADS / PAIRS, LINES = JOB_TEAMS * SIDE;
    uint thread = gl_LocalInvocationID.x, column = thread % PAIRS;
    [[dont_unroll]] for (uint first = thread / PAIRS; first < LINES; first += 4 * APART) {
        Pair pairs[4];
        uvec2 ends[4];
        vec2 priors[4];
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint line = first + i * APART, job = line / SIDE * TEAM_JOBS + j * SIDE + line % SIDE;
            pairs[i] = pair;
            pairs[i].exists = pair.exists && job < job_count;
            ends[i] = endings[job % JOBS];
            priors[i] = load_prior(pairs[i], ends[i].x);
        }
        [[unroll]] for (uint i = 0; i < 4; i++) {
            vec4 four = uintBitsToFloat(room[(first + i * APART) % LINES * SUMS_PITCH + column / 2]);
            finish(pairs[i], ends[i].x, priors[i], (column % 2 == 0 ? four.xy : four.zw) * uintBitsToFloat(ends[i].y));
        }
    }
}

void main() {
    uint thread = gl_LocalInvocationID.x, units = unit_count();
    if (!find_tile(ROWS, thread % ROWS))
        return;
    bool decodes = ROWS == THREADS || thread < ROWS;
    team_row = gl_SubgroupID % ROW_TEAMS * TEAM_ROWS;
    team_job = gl_SubgroupID / ROW_TEAMS * TEAM_JOBS;
    [[unroll]] for (uint i = 0; i < COPIES; i++)
        sources[i] = places_of((thread + i * THREADS) / 4).x + thread % 4;
    held = load_unit(0);
    fetch_inputs(0, 0);
    fetch_inputs(0, 1);
    for (uint job = thread; job < JOBS; job += THREADS) {
        uvec2 place = places_of(job);
        endings[job] = uvec2(place.y, inputs[place.x + 8 * units].x);
    }
    [[unroll]] for (uint i = 0; i < DOWN * ACROSS; i++)
        sums[i] = Sums(0);
    fill(0);
    barrier();

    [[dont_unroll]] for (uint unit = 0; unit < units; unit++) {
        uint next = min(unit + 1, units - 1);
        Unit coming;
        if (decodes)
            coming = load_unit(next);
        fetch_inputs(next, 0);
        multiply(0);
        fill(1);
        barrier();
        fetch_inputs(next, 1);
        multiply(1);
        held = coming;
        fill(0);
        barrier();
    }

    Pair pair = find_pair(matrix, first_row + thread % (ROWS / 2) * 2);
    [[dont_unroll]] for (uint j = 0; j < DOWN && j * SIDE < job_count; j++) {
        uint at = team_job / DOWN * SUMS_PITCH + team_row / 4;
        [[unroll]] for (uint r = 0; r < ACROSS; r++)
            coopMatStore(sums[r], room, at + r * SIDE / 4, SUMS_PITCH, BY_ROWS);
        [[unroll]] for (uint i = ACROSS; i < DOWN * ACROSS; i++)
            sums[i - ACROSS] = sums[i];
        barrier();
        finish_strip(pair, j);
        barrier();
    }
}
