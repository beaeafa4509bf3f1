/* One head's cache, in chunks of eight F16 values: all its keys, then all its values. Each is laid out so that
 * neighbouring threads of attend.comp read neighbouring chunks. There, a thread scores four consecutive keys, and sums
 * one chunk of many values. */

layout(push_constant) uniform Args { gk_vk_attend_args args; };

uint head_chunks() {
    return (args.head_size + 7) / 8;
}

/* `cache_head` counts from the first that is bound. */
uint key_at(uint cache_head, uint position, uint chunk) {
    uint tile = position / GK_VK_KEY_TILE, within = position % 4 * GK_VK_TEAM + position / 4 % GK_VK_TEAM;
    return cache_head * args.cache_stride + (tile * head_chunks() + chunk) * GK_VK_KEY_TILE + within;
}

uint value_at(uint cache_head, uint position, uint chunk) {
    return cache_head * args.cache_stride + args.values_at + position * head_chunks() + chunk;
}
