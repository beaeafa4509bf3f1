/* One row of a product's inputs, and its norm. */

layout(constant_id = 7) const bool RAGGED = false; /* Rows may begin or end within a quad. */
layout(constant_id = 8) const bool NORMED = false;

layout(binding = 1) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 3) readonly buffer GainsThenBiases { vec4 norm[]; }; /* Each is padded to whole units with zeros. */

uint input_at;
float mean = 0, norm_scale = 1;

uint padded_quads() {
    return (args.cols + GK_VK_UNIT - 1) / GK_VK_UNIT * (GK_VK_UNIT / 4);
}

/* Less the mean, and 0 past the end. It does not branch, so that the loads of several calls go out together. */
vec4 input_quad(uint quad) {
    if (!RAGGED)
        return mix(vec4(0), inputs[input_at / 4 + min(quad, args.cols / 4 - 1)] - mean, bvec4(quad < args.cols / 4));
    uvec4 cols = 4 * quad + uvec4(0, 1, 2, 3), at = input_at + min(cols, args.cols - 1);
    vec4 x;
    [[unroll]] for (uint i = 0; i < 4; i++)
        x[i] = inputs[at[i] / 4][at[i] % 4];
    return mix(vec4(0), x - mean, lessThan(cols, uvec4(args.cols)));
}

float scale_for(float squares) {
    return inversesqrt(squares / float(args.cols) + args.eps);
}

/* The first pass finds the mean, and the second the scale. All threads must call together. */
void measure_inputs() {
    [[dont_unroll]] for (uint pass = args.norm == GK_VK_NORM_LAYER ? 0 : 1; pass < 2; pass++) {
        float sum = 0;
        for (uint quad = gl_LocalInvocationID.x; quad < padded_quads(); quad += THREADS) {
            vec4 x = input_quad(quad);
            sum += dot(x, pass == 0 ? vec4(1) : x);
        }
        sum = workgroup_sum(sum);
        if (pass == 0)
            mean = sum / float(args.cols);
        else
            norm_scale = scale_for(sum);
    }
}
