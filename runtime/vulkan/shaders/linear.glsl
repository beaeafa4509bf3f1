/* What matvec and matmul share: their buffers, and what becomes of a product. */
#include "weights.glsl"

layout(binding = 1) readonly buffer Inputs { vec4 inputs[]; };
layout(binding = 2) buffer Outputs { float outputs[]; };
layout(binding = 3) readonly buffer Biases { vec2 biases[]; };

/* x * sigmoid(t), without the infinities that devices need not handle. */
float gated(float x, float t) {
    return x / (1 + exp(min(-t, 80)));
}

void store(uint at, float x) {
    if (args.finish == GK_VK_ADD)
        x += outputs[at];
    else if (args.finish == GK_VK_GATE_STORED)
        x *= gated(outputs[at], outputs[at]);
    else if (args.finish == GK_VK_GELU)
        x = gated(x, 1.5957691216 * (x + 0.044715 * x * x * x));
    else if (args.limit > 0 && abs(x) > args.limit)
        x = sign(x) * args.limit;
    outputs[at] = x;
}

/* Takes the products of an even row and the next. */
void finish(uint token, uint row, vec2 products) {
    if (token >= args.tokens || row >= args.rows)
        return;
    uint at = token * args.out_stride + args.out_at, index = args.first_row + row;
    products += biases[index / 2];
    if (args.finish == GK_VK_GATE_PAIRS) {
        outputs[at + index / 2] = gated(products.x, products.x) * products.y;
        return;
    }
    [[dont_unroll]] for (uint i = 0; i < min(2, args.rows - row); i++)
        store(at + index + i, products[i]);
}
