/* The end of a product, for a pair of neighbouring rows. */

layout(binding = 2) buffer Outputs { float outputs[]; };

/* Rows count from the first of the matrix, and panels from the first that is bound. */
struct Pair {
    uint row;
    vec4 affine; /* Each row's scale and bias. */
    bool exists;
};

Pair find_pair(uint matrix, uint row) {
    uint panel = matrix * args.matrix_panels + row / GK_VK_PANEL - args.first_bound;
    Pair pair = Pair(row, vec4(1, 0, 1, 0), row < args.rows && panel < args.bound);
    if (args.affine_at != 0 && pair.exists)
        pair.affine = uintBitsToFloat(chunks[panel * args.panel_stride + args.affine_at + row % GK_VK_PANEL / 2]);
    return pair;
}

uint output_of(uint token, uint use) {
    return token * args.out_stride + use * args.out_use_stride + args.out_at;
}

/* Apart from finish(), so that it can be asked for early. */
vec2 load_prior(Pair pair, uint at) {
    if (!pair.exists || args.finish != GK_VK_ADD && args.finish != GK_VK_GATE_STORED)
        return vec2(0);
    return vec2(outputs[at + pair.row], outputs[at + min(pair.row + 1, args.rows - 1)]);
}

float gated(float product) {
    return args.activation == GK_VK_CLAMPED_SILU ? limited(product, 7) + 1 : product;
}

void finish(Pair pair, uint at, vec2 prior, vec2 y) {
    if (!pair.exists)
        return;
    y = (y * pair.affine.xz + pair.affine.yw) * args.scale;
    if (args.finish == GK_VK_GATE_STORED) {
        y = prior * vec2(gated(y.x), gated(y.y));
    } else if (args.finish >= GK_VK_ACTIVATE) {
        y.x = activate(args.activation, y.x);
        if (args.finish == GK_VK_GATE_PAIRS) {
            outputs[at + pair.row / 2] = y.x * gated(y.y);
            return;
        }
        y.y = activate(args.activation, y.y);
    } else {
        y += prior;
        if (args.softcap > 0)
            y = vec2(capped(y.x, args.softcap), capped(y.y, args.softcap));
        else if (args.clamp > 0)
            y = vec2(limited(y.x, args.clamp), limited(y.y, args.clamp));
    }
    outputs[at + pair.row] = y.x;
    if (pair.row + 1 < args.rows)
        outputs[at + pair.row + 1] = y.y;
}
