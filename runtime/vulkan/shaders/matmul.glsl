/* A tile of rows times a tile of jobs, in F32. Both pass through shared memory, 32 columns at a time. */
#include "numbers.glsl"
#include "weights.glsl"
#include "linear.glsl"
#include "tile.glsl"

const uint ROWS = SQUARE * GK_VK_ROW_LANES, JOBS = SQUARE * GK_VK_TOKEN_LANES, QUADS = 8;

shared vec4 row_tile[QUADS * ROWS], job_tile[JOBS * QUADS];
shared uvec2 places[JOBS];

/* A thread has pairs of rows, and neighbouring threads read neighbouring slots. */
uint own_row(uint r) {
    return r / 2 * 2 * GK_VK_ROW_LANES + gl_LocalInvocationID.x % GK_VK_ROW_LANES * 2 + r % 2;
}

uint slot_of(uint row) {
    return row % 2 * (ROWS / 2) + row / 2;
}

uint own_job(uint j) {
    return gl_LocalInvocationID.x / GK_VK_ROW_LANES * SQUARE + j;
}

void fill_tiles(uint run) {
    uint thread = gl_LocalInvocationID.x;
    held.number = run / 2;
    [[dont_unroll]] for (uint side = thread / ROWS; side < 2; side += THREADS / ROWS) {
        mat4 w = decode(run % 2 * 2 + side);
        [[unroll]] for (uint i = 0; i < 4; i++)
            row_tile[(4 * side + i) * ROWS + slot_of(thread % ROWS)] = w[i];
    }
    for (uint i = 0; i < JOBS * QUADS; i += THREADS)
        job_tile[i + thread] = uintBitsToFloat(inputs[places[(i + thread) / QUADS].x + run * QUADS + thread % QUADS]);
}

void main() {
    uint thread = gl_LocalInvocationID.x;
    if (!find_tile(ROWS, thread % ROWS))
        return;
    if (thread < JOBS)
        places[thread] = places_of(thread);
    barrier();
    float sums[SQUARE * SQUARE];
    [[unroll]] for (uint i = 0; i < SQUARE * SQUARE; i++)
        sums[i] = 0;

    bool idle = own_job(0) >= job_count || first_row + own_row(0) >= args.rows;
    for (uint run = 0; 32 * run < args.cols; run++) {
        fill_tiles(run);
        barrier();
        [[dont_unroll]] for (uint quad = idle ? QUADS : 0; quad < QUADS; quad++) {
            vec4 w[SQUARE];
            [[unroll]] for (uint r = 0; r < SQUARE; r++)
                w[r] = row_tile[quad * ROWS + slot_of(own_row(r))];
            [[unroll]] for (uint j = 0; j < SQUARE; j++) {
                vec4 x = job_tile[own_job(j) * QUADS + quad];
                [[unroll]] for (uint r = 0; r < SQUARE; r++) {
                    uint i = j * SQUARE + r;
                    sums[i] = sums[i] + w[r].x * x.x + w[r].y * x.y + w[r].z * x.z + w[r].w * x.w;
                }
            }
        }
        barrier();
    }

    /* Registers cannot be indexed, so the sums pass through this thread's own part of the row tile. That way the code
     * holds one copy of finish(), and not one for each pair. */
    [[dont_unroll]] for (uint j = 0; j < SQUARE && own_job(j) < job_count; j++) {
        [[unroll]] for (uint r = 0; r < SQUARE; r += 2)
            row_tile[r / 2 * THREADS + thread].xy = vec2(sums[r], sums[r + 1]);
        [[unroll]] for (uint i = SQUARE; i < SQUARE * SQUARE; i++)
            sums[i - SQUARE] = sums[i];
        uint at = places[own_job(j)].y;
        [[dont_unroll]] for (uint r = 0; r < SQUARE; r += 2) {
            Pair pair = find_pair(matrix, first_row + own_row(r));
            finish(pair, at, load_prior(pair, at), row_tile[r / 2 * THREADS + thread].xy);
        }
    }
}
