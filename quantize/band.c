/* From a band's summed products to the order and factors that error feedback needs. */
#include "quantize/band.h"

#include <stdlib.h>

#define LANES 4
#include "quantize/lanes.h"

/* A model also meets text unlike its calibration text. So correlations are never trusted in full, and every input gets
 * some energy on top of its own, as a fraction of a typical one's. With a codebook's large errors, more trust gains a
 * tenth on like text and changes little on other. */
typedef struct {
    float most_trust, damping;
} caution;

static const caution for_levels = {0.7f, 0.5f}, for_codebooks = {0.98f, 0.4f};

/* The model's own text is of every kind, so less is unlike it. */
static const caution for_levels_on_own_text = {0.9f, 0.1f};

static caution caution_for(const gk_imatrix_entry *inputs, const gk_scheme *scheme) {
    caution usual = for_levels, own = for_levels_on_own_text;
    if (scheme->codebook.book)
        return for_codebooks;
    return (caution){usual.most_trust + (own.most_trust - usual.most_trust) * inputs->own_share,
                     usual.damping + (own.damping - usual.damping) * inputs->own_share};
}

/* How much of the measured correlations is real. On few tokens they are mostly chance. */
static float evidence(const gk_imatrix_entry *inputs, int64_t band) {
    return inputs->counts[0] / (inputs->counts[0] + 3 * (float)GK_MIN(band, inputs->columns));
}

bool gk_bands_help(const gk_imatrix_entry *inputs, int64_t band) {
    return gk_has_products(inputs) && evidence(inputs, band) > 0.1f;
}

bool gk_bands_serve_both(const gk_scheme *a, const gk_scheme *b) {
    return a && b && a->groups == b->groups && a->group_len == b->group_len && !a->codebook.book == !b->codebook.book;
}

/* Orders `count` runs of `len` columns, the run with the strongest inputs first. Ties keep their order. */
static void sort_runs(int *order, int count, int len, const float *sums) {
    float strength[GK_BAND_MAX / GK_MAX_GROUP];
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
    int block_len = scheme->groups * scheme->group_len, together = scheme->codebook.book ? 8 : 1;
    for (int i = 0; i < band->width; i++)
        band->order[i] = i;
    for (int i = 0; i < band->width; i += scheme->group_len)
        sort_runs(band->order + i, scheme->group_len / together, together, sums);
    for (int i = 0; i < band->width; i += block_len)
        sort_runs(band->order + i, scheme->groups, scheme->group_len, sums);
    sort_runs(band->order, band->width / block_len, block_len, sums);
}

static int compare_floats(const void *a, const void *b) {
    float x = *(const float *)a, y = *(const float *)b;
    return (x > y) - (x < y);
}

/* The energy of an ordinary input. The mean would not do: a few inputs can be thousands of times the rest. */
static float typical_sum(const float *sums, int count, float *scratch) {
    memcpy(scratch, sums, (size_t)count * sizeof *sums);
    qsort(scratch, (size_t)count, sizeof *scratch, compare_floats);
    return GK_MAX(scratch[count / 2], scratch[count - 1] * 0x1p-24f);
}

/* Fills the lower triangle of `lower` with H, in rounding order and times `unit`. */
static void load_products(gk_band *band, const float *products, const float *sums, float unit, float trust,
                          float damping) {
    for (int i = 0; i < band->width; i++) {
        float *row = band->lower + i * band->stride;
        for (int k = 0; k < i; k++) {
            int later = GK_MAX(band->order[i], band->order[k]), earlier = GK_MIN(band->order[i], band->order[k]);
            row[k] = products[later * (later + 1) / 2 + earlier] * unit * trust;
        }
        band->cost[i] = row[i] = sums[band->order[i]] * unit + damping;
    }
}

/* Most heads rest much of their attention on the first token, so an error in its key or value reaches every later one.
 * Its input therefore counts as much as all the others together. Past the first layers it hardly depends on the text,
 * so it is trusted in full. */
static void add_first_token(gk_band *band, const float *input, float weight) {
    for (int i = 0; i < band->width; i++) {
        float *row = band->lower + i * band->stride, times = weight * input[band->order[i]];
        for (int k = 0; k <= i; k++)
            row[k] += times * input[band->order[k]];
        /* This term cancels in factoring, so it raises the least believable pivot only as far as its rounding does. */
        band->cost[i] += times * input[band->order[i]] * 0x1p-8f;
    }
}

/* Takes from the four rows of H at `top` what the finished rows of L below them account for. */
static void subtract_finished(gk_band *band, int top) {
    const int stride = band->stride / LANES;
    lanes *all = (lanes *)band->lower;
    for (int column = 0; column <= top / LANES; column += 2) {
        lanes sums[4][2] = {0};
        for (int m = top + 4; m < band->width; m++) {
            const lanes *finished = all + m * stride;
            lanes times = finished[top / LANES] * band->cost[m];
#pragma GCC unroll 4
            for (int r = 0; r < 4; r++) {
                sums[r][0] += times[r] * finished[column];
                sums[r][1] += times[r] * finished[column + 1];
            }
        }
#pragma GCC unroll 4
        for (int r = 0; r < 4; r++) {
            all[(top + r) * stride + column] -= sums[r][0];
            all[(top + r) * stride + column + 1] -= sums[r][1];
        }
    }
}

/* Turns H into L and D in place, from the last row back. False if H is not positive definite, as every real one is
 * once it is damped. */
static bool factor(gk_band *band) {
    for (int i = band->width - 1; i >= 0; i--) {
        float *row = band->lower + i * band->stride;
        if (i % 4 == 3)
            subtract_finished(band, i - 3);
        for (int m = i + 1; m % 4; m++) {
            const float *finished = band->lower + m * band->stride, times = finished[i] * band->cost[m];
            for (int k = 0; k <= i; k++)
                row[k] -= times * finished[k];
        }
        if (!(row[i] > band->cost[i] * 0x1p-12f))
            return false;
        band->cost[i] = row[i];
        for (int k = 0; k < i; k++)
            row[k] /= band->cost[i];
    }
    return true;
}

gk_band *gk_band_create(const gk_imatrix_entry *inputs, int64_t band_width, int64_t first, const gk_scheme *scheme) {
    size_t width = (size_t)GK_MIN(band_width, inputs->columns - first);
    size_t stride = width + 16; /* Rows a power of two apart would evict one another from the cache. */
    size_t header = gk_align_up(sizeof(gk_band), sizeof(lanes));
    gk_band *band = calloc(1, header + width * ((stride + 1) * sizeof(float) + sizeof(int)));
    float *products = gk_band_products(inputs, band_width, first);
    if (!band || !products) {
        free(band);
        free(products);
        return NULL;
    }
    float *lower = (float *)((char *)band + header), *cost = lower + width * stride;
    *band = (gk_band){.first = first,
                      .width = (int)width,
                      .stride = (int)stride,
                      .order = (int *)(cost + width),
                      .cost = cost,
                      .lower = lower};
    const float *sums = inputs->sums + first;
    choose_order(band, scheme, sums);
    float unit = 1 / GK_MAX(typical_sum(sums, band->width, band->cost), 1e-30f);
    caution care = caution_for(inputs, scheme);
    load_products(band, products, sums, unit, care.most_trust * evidence(inputs, band_width), care.damping);
    free(products);
    if (inputs->first)
        add_first_token(band, inputs->first + first, inputs->counts[0] * unit);
    if (!factor(band)) {
        band->lower = NULL;
        for (int i = 0; i < band->width; i++)
            band->order[i] = i;
    }
    return band;
}
