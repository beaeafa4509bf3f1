/* From a band's summed products to the order and factors that error feedback needs. */
#include "quantize/band.h"

#include <math.h>
#include <stdlib.h>

/* Added to every input's energy, as a share of the mean, for the sake of text unlike the calibration text. The rows of
 * an embedding are also used as they are, where every column counts alike. */
static const float damping = 0.02f, embedding_damping = 0.1f;

enum { RUN = 32 }; /* Every band is a multiple of this wide. */

/* How far correlations are shrunk toward none. Those measured on few tokens are mostly chance. */
static float doubt(const gk_imatrix_entry *inputs, int64_t band) {
    float width = 3 * (float)GK_MIN(band, inputs->columns);
    return GK_MAX(width / (width + inputs->counts[0]), 0.01f);
}

bool gk_bands_help(const gk_imatrix_entry *inputs, int64_t band) {
    return inputs->products && doubt(inputs, band) < 0.9f;
}

/* Orders `count` runs of `len` turns, the run with the strongest inputs first. Ties keep their order. */
static void sort_runs(int *order, int count, int len, const float *sums) {
    float strength[GK_BAND_MAX / RUN];
    for (int r = 0; r < count; r++) {
        int run[GK_MAX_BLOCK], at = r;
        float total = 0;
        memcpy(run, order + r * len, (size_t)len * sizeof *run);
        for (int i = 0; i < len; i++)
            total += sums[run[i]];
        for (; at > 0 && strength[at - 1] < total; at--) {
            strength[at] = strength[at - 1];
            memcpy(order + at * len, order + (at - 1) * len, (size_t)len * sizeof *run);
        }
        strength[at] = total;
        memcpy(order + at * len, run, (size_t)len * sizeof *run);
    }
}

/* The costliest columns go first, while many others can still make up for them. */
static void choose_order(gk_band *band, const gk_scheme *scheme, const float *sums) {
    int block_len = scheme->groups * scheme->group_len;
    for (int i = 0; i < band->width; i++)
        band->order[i] = i;
    for (int i = 0; i < band->width; i += scheme->group_len)
        sort_runs(band->order + i, scheme->group_len, 1, sums);
    for (int i = 0; i < band->width; i += block_len)
        sort_runs(band->order + i, scheme->groups, scheme->group_len, sums);
    sort_runs(band->order, band->width / block_len, block_len, sums);
}

/* Fills `cost` with H's diagonal and `shares` with the rest, in turn order and in units of the mean diagonal. */
static void load_products(gk_band *band, const float *products, const float *sums, float trust, float floor) {
    double total = 0;
    for (int i = 0; i < band->width; i++)
        total += sums[i];
    double unit = total > 0 ? band->width / total : 0;
    for (int i = 0; i < band->width; i++) {
        band->cost[i] = (float)(sums[band->order[i]] * unit) + floor;
        for (int k = 0; k < i; k++) {
            int later = GK_MAX(band->order[i], band->order[k]), earlier = GK_MIN(band->order[i], band->order[k]);
            band->shares[i * band->stride + k] = (float)(products[later * (later + 1) / 2 + earlier] * unit) * trust;
        }
    }
}

/* Takes from `row` a multiple of each of four others, `stride` apart. */
static void subtract_rows(float *restrict row, const float *restrict others, int stride, const float times[4],
                          int len) {
    const float *a = others, *b = a + stride, *c = b + stride, *d = c + stride;
    const float ta = times[0], tb = times[1], tc = times[2], td = times[3];
    for (int at = 0; at < len; at += RUN)
        for (int k = 0; k < RUN; k++) /* A loop of fixed length is vectorized at any optimization level. */
            row[at + k] -= (ta * a[at + k] + tb * b[at + k]) + (tc * c[at + k] + td * d[at + k]);
}

/* Turns H into L and D in place, from the last turn back. False if H is not positive definite, as no real one is. */
static bool factor(gk_band *band, float *row) {
    int width = band->width, stride = band->stride;
    for (int i = width - 1; i >= 0; i--) {
        float *shares = band->shares + i * stride;
        memcpy(row, shares, (size_t)i * sizeof *row);
        row[i] = band->cost[i];
        for (int m = (i + 1) / 4 * 4; m < width; m += 4) {
            float times[4];
            for (int k = 0; k < 4; k++)
                times[k] = m + k > i ? band->shares[(m + k) * stride + i] * band->cost[m + k] : 0;
            subtract_rows(row, band->shares + m * stride, stride, times, i + 1);
        }
        if (!(row[i] > band->cost[i] * 0x1p-12f))
            return false;
        band->cost[i] = row[i];
        for (int k = 0; k < i; k++)
            shares[k] = row[k] / row[i];
    }
    return true;
}

gk_band *gk_band_create(const gk_imatrix_entry *inputs, int64_t band_width, int64_t first, const gk_scheme *scheme,
                        bool embedding) {
    size_t width = (size_t)GK_MIN(band_width, inputs->columns - first);
    size_t stride = width + 16; /* Rows a power of two apart would evict one another from the cache. */
    gk_band *band = calloc(1, sizeof *band + width * ((stride + 2) * sizeof(float) + sizeof(int)));
    if (!band)
        return NULL;
    float *shares = (float *)(band + 1), *cost = shares + width * stride, *row = cost + width;
    *band = (gk_band){first, (int)width, (int)stride, (int *)(row + width), cost, shares};
    const float *sums = inputs->sums + first, *products = inputs->products + gk_products_row(band_width, first);
    float floor = embedding ? embedding_damping : damping;
    choose_order(band, scheme, sums);
    load_products(band, products, sums, 1 - doubt(inputs, band_width), floor);
    if (!factor(band, row)) {
        band->shares = NULL;
        for (int i = 0; i < band->width; i++)
            band->order[i] = i;
    }
    return band;
}
