/* One panel times one job's input. Neighbouring threads take neighbouring rows, and the workgroup's slices of 16
 * threads take the units in turn. Each thread keeps DEPTH units on their way from memory. The inputs are normed into
 * shared memory, a window at a time. A plain RMS norm only scales the result, so it needs no pass of its own. */
#define LOADS_AHEAD
#include "numbers.glsl"
#include "reduce.glsl"
#include "weights.glsl"
#include "inputs.glsl"
#include "linear.glsl"

layout(constant_id = 9) const uint DEPTH = 1;
layout(constant_id = 10) const bool MEASURES_FIRST = false; /* The norm has a mean or a bias. */

layout(binding = 4) readonly buffer Routes { float routes[]; };

const uint SLICES = THREADS / GK_VK_PANEL;

shared uvec4 staged[ROOM];
shared vec2 partial[GK_VK_MAX_THREADS];

#ifdef HAS_DOT
/* Inputs become 16-bit numbers with a scale for each group, and are multiplied a byte at a time. */
const uint WINDOW = IS_FLOAT ? ROOM / 4 : ROOM / 2; /* In groups. */

shared vec2 scales_and_sums[ROOM / 2];

void stage_bytes(uint at, mat4 x) {
    uint peak = max(max(peak_bits(x[0]), peak_bits(x[1])), max(peak_bits(x[2]), peak_bits(x[3])));
    float scale = uintBitsToFloat(max(peak, 16u << 23)) * (1.0 / 32512), inverse = 1 / scale;
    uvec4 high, low;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 bits = floatBitsToUint(x[i] * inverse + (12582912.0 + 128));
        uvec2 pairs = bits.xz & 0xffff | bits.yw << 16;
        low[i] = (pairs.x & 0x00ff00ff | pairs.y << 8 & 0xff00ff00) ^ 0x80808080;
        high[i] = pairs.x >> 8 & 0x00ff00ff | pairs.y & 0xff00ff00;
    }
    staged[at] = high;
    staged[WINDOW + at] = low;
    scales_and_sums[at] = vec2(scale, sum_of(x[0] + x[1] + x[2] + x[3]));
}

int dot_bytes(uvec4 a, uvec4 b) {
    return dot_words(a.x, b.x, 0) + dot_words(a.y, b.y, 0) + dot_words(a.z, b.z, 0) + dot_words(a.w, b.w, 0);
}

float multiply_bytes(uint g, uint at) {
    uvec4 codes = codes_of(g);
    vec2 affine = affine_of(g), x = scales_and_sums[at];
    float product = x.x * float(dot_bytes(codes, staged[at]) * 256 + dot_bytes(codes, staged[WINDOW + at]));
    return affine.x * (product - float(ZERO) * x.y) + affine.y * x.y;
}
#else
const uint WINDOW = ROOM / 4;
#endif

float squares = 0;

mat4 fetch(uint group) {
    mat4 x;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint quad = 4 * group + i, within = min(quad, padded_quads() - 1);
        x[i] = input_quad(quad);
        squares += dot(x[i], x[i]);
        if (NORMED)
            x[i] *= norm[within];
        if (MEASURES_FIRST)
            x[i] = x[i] * norm_scale + norm[padded_quads() + within];
    }
    return x;
}

void stage(uint at, mat4 x) {
#ifdef HAS_DOT
    if (!IS_FLOAT) {
        stage_bytes(at, x);
        return;
    }
#endif
    [[unroll]] for (uint i = 0; i < 4; i++)
        staged[i * WINDOW + at] = floatBitsToUint(x[i]);
}

float multiply(uint g, uint at) {
#ifdef HAS_DOT
    if (!IS_FLOAT)
        return multiply_bytes(g, at);
#endif
    mat4 w = decode(g);
    float sum = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        vec4 x = uintBitsToFloat(staged[i * WINDOW + at]);
        sum = sum + w[i].x * x.x + w[i].y * x.y + w[i].z * x.z + w[i].w * x.w;
    }
    return sum;
}

void main() {
    uint thread = gl_LocalInvocationID.x, slice = thread / GK_VK_PANEL, units = unit_count();
    uint token = gl_WorkGroupID.x, use = gl_WorkGroupID.z, own_panel = args.first_panel + gl_WorkGroupID.y;
    uint matrix = args.stack == GK_VK_ROUTED ? uint(routes[token * args.routes_stride + 2 * use]) : use;
    uint panel = matrix * args.matrix_panels + own_panel - args.first_bound;
    if (panel >= args.bound)
        return;
    choose_row(panel, thread);
    input_at = token * args.in_stride + use * args.in_use_stride;

    Unit ahead[4];
    [[unroll]] for (uint d = 0; d < DEPTH; d++)
        ahead[d] = load_unit(min(slice + d * SLICES, units - 1));
    Pair pair = find_pair(matrix, own_panel * GK_VK_PANEL + 2 * thread);
    pair.exists = pair.exists && thread < GK_VK_PANEL / 2;
    vec2 prior = load_prior(pair, output_of(token, use));
    if (MEASURES_FIRST)
        measure_inputs();

    float sum = 0;
    [[dont_unroll]] for (uint first = 0; first < units; first += DEPTH * SLICES) {
        if (first % (WINDOW / 4) == 0) {
            if (first > 0)
                barrier();
            [[dont_unroll]] for (uint at = thread; at < min(WINDOW, 4 * (units - first)); at += THREADS)
                stage(at, fetch(4 * first + at));
            barrier();
        }
        [[unroll]] for (uint d = 0; d < DEPTH; d++) {
            uint unit = first + d * SLICES + slice;
            held = ahead[d];
            if (unit < units) {
                [[unroll]] for (uint g = 0; g < 4; g++)
                    sum += multiply(g, 4 * unit % WINDOW + g);
            }
            if (unit + DEPTH * SLICES < units)
                ahead[d] = load_unit(unit + DEPTH * SLICES);
        }
    }

    partial[thread] = vec2(sum, squares);
    barrier();
    if (thread < GK_VK_PANEL) {
        vec2 sums = vec2(0);
        for (uint i = 0; i < THREADS; i += GK_VK_PANEL)
            sums += partial[thread + i];
        partial[thread] = sums;
    }
    barrier();
    if (pair.exists) {
        vec2 products = vec2(partial[2 * thread].x, partial[2 * thread + 1].x);
        if (NORMED && !MEASURES_FIRST) {
            squares = 0;
            for (uint i = 0; i < GK_VK_PANEL; i++)
                squares += partial[i].y;
            products *= scale_for(squares);
        }
        finish(pair, output_of(token, use), prior, products);
    }
}
