/* One head's cache: its keys, their scales, its values, and theirs. An element is four F16 numbers, or eight codes, or
 * four scales. Values lie position by position. Keys are transposed within each tile, since a thread scores a key. */

layout(constant_id = 1) const uint KEY_SIZE = 8;
layout(constant_id = 2) const uint VALUE_SIZE = 8;
layout(constant_id = 3) const bool Q8_KEYS = false;
layout(constant_id = 4) const bool Q8_VALUES = false;

const uint KEY_QUADS = (KEY_SIZE + 7) / 8 * 2, VALUE_QUADS = (VALUE_SIZE + 7) / 8 * 2;
const uint KEY_ELEMENTS = Q8_KEYS ? KEY_QUADS / 2 : KEY_QUADS, KEY_SCALES = Q8_KEYS ? (KEY_SIZE + 127) / 128 : 0;
const uint VALUE_ELEMENTS = Q8_VALUES ? VALUE_QUADS / 2 : VALUE_QUADS;
const uint VALUE_SCALES = Q8_VALUES ? (VALUE_SIZE + 127) / 128 : 0;

layout(push_constant) uniform Args { gk_vk_attend_args args; };
layout(binding = 0) CACHE_ACCESS buffer Cache { uvec2 cache[]; };

/* A slot is a position's place in the cache, which may be a ring. */
uint slot_of(uint position) {
    return position % args.slots;
}

uint area_at(uint elements_before) {
    return gl_WorkGroupID.y * args.cache_stride + elements_before * args.slots;
}

uint key_at(uint slot, uint element) {
    return area_at(0) + (slot / GK_VK_KEY_TILE * KEY_ELEMENTS + element) * GK_VK_KEY_TILE + slot % GK_VK_KEY_TILE;
}

uint key_scales_at(uint slot) {
    return area_at(KEY_ELEMENTS) + slot * KEY_SCALES;
}

uint value_at(uint slot, uint element) {
    return area_at(KEY_ELEMENTS + KEY_SCALES) + slot * VALUE_ELEMENTS + element;
}

uint value_scales_at(uint slot) {
    return area_at(KEY_ELEMENTS + KEY_SCALES + VALUE_ELEMENTS) + slot * VALUE_SCALES;
}

vec4 from_codes(uint at, uint scales_at, uint quad) {
    uint scale = cache[scales_at + quad / 32][quad / 16 % 2] >> quad / 8 % 2 * 16;
    return signed_bytes(cache[at][quad % 2]) * scale_of(scale);
}

vec4 key_quad(uint slot, uint quad) {
    return Q8_KEYS ? from_codes(key_at(slot, quad / 2), key_scales_at(slot), quad) : widen(cache[key_at(slot, quad)]);
}

vec4 value_quad(uint slot, uint quad) {
    return Q8_VALUES ? from_codes(value_at(slot, quad / 2), value_scales_at(slot), quad)
                     : widen(cache[value_at(slot, quad)]);
}
