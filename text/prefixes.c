/* A walk keeps the range of items that share the text's first `depth` bytes and are longer than that. */
#include "text/prefixes.h"

#include <stdlib.h>

#include "base/str.h"

static int compare_items(const void *a, const void *b) {
    return gk_str_compare(((const gk_prefix *)a)->text, ((const gk_prefix *)b)->text);
}

/* The first item of the range whose byte at `depth` is at least `byte`. */
static size_t first_from(const gk_prefix *items, size_t low, size_t high, size_t depth, int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uint8_t)items[middle].text.ptr[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void gk_prefixes_sort(gk_prefixes *set) {
    qsort(set->items, set->count, sizeof *set->items, compare_items);
    for (int byte = 0; byte <= 256; byte++)
        set->starts[byte] = (uint32_t)first_from(set->items, 0, set->count, 0, byte);
}

const gk_prefix *gk_prefix_next(gk_prefix_walk *walk) {
    const gk_prefix *items = walk->set->items;
    while (walk->depth < walk->text.len) {
        int byte = (uint8_t)walk->text.ptr[walk->depth];
        if (walk->depth == 0) {
            walk->low = walk->set->starts[byte];
            walk->high = walk->set->starts[byte + 1];
        } else {
            walk->low = first_from(items, walk->low, walk->high, walk->depth, byte);
            walk->high = first_from(items, walk->low, walk->high, walk->depth, byte + 1);
        }
        if (walk->low == walk->high)
            return NULL;
        if (items[walk->low].text.len == ++walk->depth)
            return &items[walk->low++];
    }
    return NULL;
}
