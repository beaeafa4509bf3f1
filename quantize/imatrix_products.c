/* Products are stored as correlations in Q8_0. Dividing by the inputs' sizes takes out their whole range, which is a
 * factor of millions, and what rounding then adds is far less than the chance in any measured correlation. */
#include <math.h>
#include <stdlib.h>

#include "base/half.h"
#include "format/blocks.h"
#include "quantize/imatrix.h"

static void pack_block(const float *values, gk_block_q8_0 *block) {
    float peak = 0;
    for (int i = 0; i < GK_CORRELATION_BLOCK; i++)
        peak = GK_MAX(peak, fabsf(values[i]));
    /* The scale is rounded up, so that no code passes 127 even where F16 is coarse. */
    block->d = gk_f32_to_f16(peak / 127);
    block->d += gk_f16_to_f32(block->d) * 127 < peak;
    float inverse = peak > 0 ? 1 / gk_f16_to_f32(block->d) : 0;
    for (int i = 0; i < GK_CORRELATION_BLOCK; i++)
        block->qs[i] = (int8_t)(values[i] * inverse + copysignf(0.5f, values[i]));
}

/* A value that no correlation can have comes from a damaged file, and counts as none. */
static float correlation(float product, float inverse, float other_inverse) {
    float value = product * inverse * other_inverse;
    return fabsf(value) < 1.01f ? value : 0;
}

void gk_pack_band(const float *products, const float *sums, int64_t width, void *dst) {
    gk_block_q8_0 *block = dst;
    float inverses[GK_BAND_MAX], values[GK_CORRELATION_BLOCK];
    int filled = 0;
    for (int64_t i = 0; i < width; i++) {
        inverses[i] = sums[i] > 0 ? 1 / sqrtf(sums[i]) : 0;
        for (int64_t k = 0; k <= i; k++, products++) {
            values[filled++] = k < i ? correlation(*products, inverses[i], inverses[k]) : 0;
            if (filled == GK_CORRELATION_BLOCK) {
                pack_block(values, block++);
                filled = 0;
            }
        }
    }
    memset(values + filled, 0, (size_t)(GK_CORRELATION_BLOCK - filled) * sizeof *values);
    if (filled)
        pack_block(values, block);
}

static void unpack_band(const void *src, const float *sums, int64_t width, int64_t count, float *products) {
    float sizes[GK_BAND_MAX];
    gk_type_by_id(GK_TYPE_Q8_0)->decode(src, products, count);
    for (int64_t i = 0; i < width; products += ++i) {
        sizes[i] = sqrtf(sums[i]);
        for (int64_t k = 0; k < i; k++)
            products[k] *= sizes[i] * sizes[k];
        products[i] = sums[i];
    }
}

size_t gk_correlation_bytes(int64_t band, int64_t columns) {
    return (size_t)(gk_correlation_count(band, columns) / GK_CORRELATION_BLOCK) * sizeof(gk_block_q8_0);
}

float *gk_band_products(const gk_imatrix_entry *entry, int64_t band, int64_t first) {
    int64_t width = GK_MIN(band, entry->columns - first), count = gk_correlation_count(band, width);
    float *products = malloc((size_t)count * sizeof *products);
    if (products && entry->correlations)
        unpack_band((const char *)entry->correlations + gk_correlation_bytes(band, first), entry->sums + first, width,
                    count, products);
    else if (products)
        memcpy(products, entry->products + gk_products_row(band, first),
               (size_t)gk_products_row(band, width) * sizeof *products);
    return products;
}
