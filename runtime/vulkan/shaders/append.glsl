/* Writing a key and a value to the cache. They lie in `room`, one after the other. */

/* The F16 scale of a block of 32, as gk_round_for_cache has it. */
uint block_scale(uint first, uint quads, uint block) {
    uint peak = 0;
    for (uint quad = 8 * block; quad < min(8 * block + 8, quads); quad++)
        peak = max(peak, peak_bits(room[first + quad]));
    float scale = uintBitsToFloat(peak) / 127 + 1.0 / 16777216;
    return scale < 1.0 / 16384 ? uint(roundEven(scale * 16777216)) : narrow(vec4(scale)).x & 0xffff;
}

uint to_codes(vec4 x) {
    uvec4 codes = (uvec4(ivec4(roundEven(x))) & 255) << uvec4(0, 8, 16, 24);
    return codes.x | codes.y | codes.z | codes.w;
}

void append(uint key_in_room, uint slot) {
    [[dont_unroll]] for (uint i = gl_LocalInvocationID.x; i < KEY_ELEMENTS + VALUE_ELEMENTS; i += THREADS) {
        bool is_key = i < KEY_ELEMENTS;
        uint element = is_key ? i : i - KEY_ELEMENTS, first = is_key ? key_in_room : key_in_room + KEY_QUADS;
        uint at = is_key ? key_at(slot, element) : value_at(slot, element), quads = is_key ? KEY_QUADS : VALUE_QUADS;
        if (!(Q8_KEYS || Q8_VALUES) || !(is_key ? Q8_KEYS : Q8_VALUES)) {
            cache[at] = narrow(room[first + element]);
            continue;
        }
        float inverse = 1 / scale_of(block_scale(first, quads, element / 4));
        uint from = first + 2 * element;
        cache[at] = uvec2(to_codes(room[from] * inverse), to_codes(room[from + 1] * inverse));
        if (element % 16 == 0) {
            uvec2 scales = uvec2(0);
            [[dont_unroll]] for (uint block = 0; block < 4; block++)
                scales = scales >> 16 | uvec2(scales.y, block_scale(first, quads, element / 4 + block)) << 16;
            cache[(is_key ? key_scales_at(slot) : value_scales_at(slot)) + element / 16] = scales;
        }
    }
}
