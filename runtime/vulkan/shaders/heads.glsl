/* Norming and rotating heads as they are read from QKV, and the rules for scores. A workgroup has one cache head, and
 * QUERIES of the queries that share it, which are numbered token by token. After them come a key and a value. */

layout(binding = 1) readonly buffer Tokens { uvec2 tokens[]; };
layout(binding = 2) readonly buffer Constants { float constants[]; };
layout(binding = 3) readonly buffer Inputs { float inputs[]; };

const uint MEASURERS = 8; /* Threads to a head. */

shared vec2 head_sums[(MOST_QUERIES + 1) * MEASURERS];

uint first_query, first_position;
uint new_token; /* Whose key and value are appended. */

uint kv_head() {
    return args.first_kv_head + gl_WorkGroupID.y;
}

bool query_exists(uint q) {
    return first_query + q < args.tokens * args.group;
}

/* The last query stands in for those past the end. */
uint token_of(uint q) {
    return min((first_query + q) / args.group, args.tokens - 1);
}

uint head_of(uint q) {
    return kv_head() * args.group + (first_query + q) % args.group;
}

uint column_of(uint q) {
    if (q < QUERIES)
        return token_of(q) * args.qkv_stride + head_of(q) * args.query_stride;
    return new_token * args.qkv_stride +
           (q == QUERIES ? args.keys_at + kv_head() * KEY_SIZE : args.values_at + kv_head() * VALUE_SIZE);
}

/* All threads must call together. */
void measure_heads(uint count) {
    if (args.q_norm == GK_VK_NORM_NONE && args.k_norm == GK_VK_NORM_NONE)
        return;
    [[dont_unroll]] for (uint i = gl_LocalInvocationID.x; i < count * MEASURERS; i += THREADS) {
        uint at = column_of(i / MEASURERS);
        vec2 sums = vec2(0);
        for (uint first = 0; first < KEY_SIZE; first += MEASURERS) {
            uint element = first + i % MEASURERS;
            float x = inputs[at + min(element, KEY_SIZE - 1)];
            sums += element < KEY_SIZE ? vec2(x, x * x) : vec2(0);
        }
        head_sums[i] = sums;
    }
    barrier();
}

/* The cosine and sine. Vulkan promises little of its own, and nothing beyond pi. Two pi is taken off in parts that are
 * short enough for their products to be exact. */
vec2 turn(float angle) {
    precise float turns = round(angle * 0.15915494);
    precise float rest =
        angle - turns * 6.25 - turns * 0.033203125 + turns * 1.78813934326171875e-5 - turns * 6.35730188e-8;
    float x = rest / 2, xx = x * x;
    float s = x + x * xx * (-1.0 / 6 + xx * (1.0 / 120 + xx * (-1.0 / 5040 + xx * (1.0 / 362880 - xx / 39916800.0))));
    float c = 1 + xx * (-0.5 + xx * (1.0 / 24 + xx * (-1.0 / 720 + xx * (1.0 / 40320 - xx / 3628800.0))));
    return vec2(1 - 2 * s * s, 2 * s * c);
}

/* Zeros past the head's end. Queries come with their scale. */
vec4 placed_quad(uint q, uint quad) {
    bool is_query = q < QUERIES, is_value = q > QUERIES, halves = args.rope_halves != 0;
    uint at = column_of(q), size = is_value ? VALUE_SIZE : KEY_SIZE, pairs = is_value ? 0 : args.rope_pairs;
    uint position = first_position + (is_query ? token_of(q) : new_token);
    uvec4 wanted = 4 * quad + uvec4(0, 1, 2, 3), own = min(wanted, size - 1);
    bvec4 rotates = lessThan(own, uvec4(2 * pairs));
    bvec4 leads = halves ? lessThan(own, uvec4(pairs)) : equal(own % 2, uvec4(0));
    uvec4 other = mix(own, halves ? mix(own - pairs, own + pairs, leads) : own ^ 1, rotates);
    uvec4 pair = mix(uvec4(0), halves ? min(own, other) : own / 2, rotates);
    vec4 x, y, angles;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        x[i] = inputs[at + own[i]];
        y[i] = inputs[at + other[i]];
        angles[i] = constants[args.rope_at + pair[i]];
    }

    uint kind = is_query ? args.q_norm : is_value ? GK_VK_NORM_NONE : args.k_norm;
    if (kind != GK_VK_NORM_NONE) {
        vec2 means = vec2(0);
        for (uint i = 0; i < MEASURERS; i++)
            means += head_sums[q * MEASURERS + i] / float(KEY_SIZE);
        float mean = kind == GK_VK_NORM_LAYER ? means.x : 0;
        float scale = inversesqrt(max(means.y - mean * mean, 0) + (is_query ? args.q_eps : args.k_eps));
        uint gains = is_query ? 0 : 2 * KEY_SIZE, biases = gains + KEY_SIZE;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            x[i] = (x[i] - mean) * scale * constants[gains + own[i]] + constants[biases + own[i]];
            y[i] = (y[i] - mean) * scale * constants[gains + other[i]] + constants[biases + other[i]];
        }
    }

    [[unroll]] for (uint i = 0; i < 4; i++) {
        precise float angle = float(position) * angles[i]; /* Rounded as on every other back end. */
        vec2 by = turn(angle) * args.rope_gain;
        x[i] = rotates[i] ? x[i] * by.x + y[i] * (leads[i] ? -by.y : by.y) : x[i];
    }
    if (is_query && args.temperature != 0)
        x *= 1 + args.temperature * log(float(1 + position / args.trained_length));
    return mix(vec4(0), is_query ? x * args.scale : x, lessThan(wanted, uvec4(size)));
}

/* The first position that a query sees, and the one past its last. */
uvec2 range_of(uint q) {
    uint next = first_position + token_of(q) + 1;
    return uvec2(args.window == 0 ? 0 : next - min(next, args.window), max(next, first_position + args.tokens_ahead));
}

float slope_of(uint q) {
    return constants[4 * KEY_SIZE + 2 * head_of(q)];
}

uint output_of(uint q) {
    return token_of(q) * args.out_stride + head_of(q) * VALUE_SIZE;
}

/* What multiplies a query's sums in the end, once its sink has had its share. */
float normalizer(uint q, float peak, float total) {
    float sink = constants[4 * KEY_SIZE + 2 * head_of(q) + 1], top = max(peak, sink), fade = exp(peak - top);
    return fade / (total * fade + exp(sink - top));
}

/* For the four keys from `first`, and a query at `position` that sees `range`. */
vec4 adjusted(vec4 scores, uint first, uint position, uvec2 range, float slope) {
    uvec4 keys = first + uvec4(0, 1, 2, 3);
    if (args.softcap > 0) {
        [[unroll]] for (uint i = 0; i < 4; i++)
            scores[i] = capped(scores[i], args.softcap);
    }
    scores -= slope * vec4(ivec4(position - keys));
    return mix(vec4(GK_VK_NO_SCORE), scores, lessThan(keys - range.x, uvec4(range.y - range.x)));
}
