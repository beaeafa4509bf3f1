/* A tile of rows times a tile of tokens. Each run of both is expanded once into shared memory, and each thread sums
 * SQUARE rows by SQUARE tokens in registers. */
#include "linear.glsl"

const uint ROWS = GK_VK_ROW_LANES * SQUARE, TOKENS = GK_VK_TOKEN_LANES * SQUARE, QUADS = GK_VK_RUN / 4;
const uint THREADS = GK_VK_ROW_LANES * GK_VK_TOKEN_LANES;

/* A thread owns pairs of adjacent rows. Even rows come first here, so that neighbouring threads read neighbours. */
shared vec4 row_tile[QUADS * ROWS];
shared vec4 token_tile[TOKENS * QUADS];

uint slot_of(uint row) {
    return row % 2 * (ROWS / 2) + row / 2;
}

/* The `i`th of a thread's rows or tokens, within the tile. */
uint own_row(uint i) {
    return 2 * (i / 2 * GK_VK_ROW_LANES + gl_LocalInvocationID.x % GK_VK_ROW_LANES) + i % 2;
}

uint own_token(uint i) {
    return gl_LocalInvocationID.x / GK_VK_ROW_LANES * SQUARE + i;
}

/* Past the last row or token, a tile repeats it. */
void fill_tiles(uint run) {
    uint thread = gl_LocalInvocationID.x;
    choose_row(min(gl_WorkGroupID.y * ROWS + thread % ROWS, args.rows - 1));
    for (uint side = thread / ROWS; side < 2; side += THREADS / ROWS) {
        mat4 w = decode(run, side);
        [[unroll]] for (uint i = 0; i < 4; i++)
            row_tile[(4 * side + i) * ROWS + slot_of(thread % ROWS)] = w[i];
    }
    for (uint at = thread; at < TOKENS * QUADS; at += THREADS) {
        uint token = min(gl_WorkGroupID.x * TOKENS + at / QUADS, args.tokens - 1);
        token_tile[at] = inputs[token * args.in_stride + run * QUADS + at % QUADS];
    }
}

void main() {
    float sums[SQUARE * SQUARE];
    [[unroll]] for (uint i = 0; i < SQUARE * SQUARE; i++)
        sums[i] = 0;

    uint first_token = gl_WorkGroupID.x * TOKENS, first_row = gl_WorkGroupID.y * ROWS;
    bool idle = first_token + own_token(0) >= args.tokens || first_row + own_row(0) >= args.rows;
    for (uint run = 0; run < run_count(); run++) {
        fill_tiles(run);
        barrier();
        [[dont_unroll]] for (uint quad = idle ? QUADS : 0; quad < QUADS; quad++) {
            vec4 w[SQUARE];
            [[unroll]] for (uint r = 0; r < SQUARE; r++)
                w[r] = row_tile[quad * ROWS + slot_of(own_row(r))];
            [[unroll]] for (uint t = 0; t < SQUARE; t++) {
                vec4 x = token_tile[own_token(t) * QUADS + quad];
                [[unroll]] for (uint r = 0; r < SQUARE; r++) {
                    uint i = t * SQUARE + r;
                    sums[i] = sums[i] + w[r].x * x.x + w[r].y * x.y + w[r].z * x.z + w[r].w * x.w;
                }
            }
        }
        barrier();
    }

    /* Registers cannot be indexed, so the sums pass through this thread's own part of the row tile. That way the code
     * holds one copy of finish(), and not one for each pair. */
    uint thread = gl_LocalInvocationID.x;
    [[dont_unroll]] for (uint t = 0; t < SQUARE; t++) {
        [[unroll]] for (uint r = 0; r < SQUARE; r += 2)
            row_tile[r / 2 * THREADS + thread].xy = vec2(sums[r], sums[r + 1]);
        [[unroll]] for (uint i = SQUARE; i < SQUARE * SQUARE; i++)
            sums[i - SQUARE] = sums[i];
        [[dont_unroll]] for (uint r = 0; r < SQUARE; r += 2)
            finish(first_token + own_token(t), first_row + own_row(r), row_tile[r / 2 * THREADS + thread].xy);
    }
}
