/* The block encoder, built once for each instruction set. Define LANES, and KERNEL as the function's name. */
#include "base/error.h"
#include "quantize/codebook_block.h"
#include "quantize/codebook_pack.h"

/* Up to LANES rows, encoded side by side. Spare lanes repeat the last row. */
typedef struct {
    const float *src[LANES];
    uint8_t *dst;
    int count;
} tile;

static tile tile_at(const gk_encode_job *job, int64_t row) {
    tile t = {.dst = (uint8_t *)job->dst + row * gk_row_bytes(job->type, job->columns),
              .count = (int)GK_MIN(LANES, job->rows - row)};
    for (int lane = 0; lane < LANES; lane++)
        t.src[lane] = job->src + (row + GK_MIN(lane, t.count - 1)) * job->columns;
    return t;
}

static void load_block(const tile *t, int64_t column, int len, lanes *x) {
    load_columns(t->src, column, len, x);
    for (int i = 0; i < len; i++)
        x[i] = clamp(x[i], -LARGEST_WEIGHT, LARGEST_WEIGHT);
}

/* Costs count only against each other. None is quite zero: an input that calibration never saw may yet occur. */
static void load_costs(const float *importance, int len, lanes *cost) {
    float most = 1e-30f;
    for (int i = 0; i < len; i++)
        most = GK_MAX(most, importance[i]);

    for (int i = 0; i < len; i++)
        cost[i] = splat(importance[i] / most + 1e-6f);
}

static void add_error(const gk_scheme *scheme, const lanes *x, const block *b, int count, gk_encode_error *total) {
    lanes errors = {0}, weights = {0};
    for (int g = 0, i = 0; g < scheme->groups; g++) {
        grid on = times(b->unit, b->multiples[g]);
        for (int end = i + scheme->group_len; i < end; i++) {
            lanes error = x[i] - (b->levels[i] * on.scale + on.offset);
            errors += error * error;
            weights += x[i] * x[i];
        }
    }
    for (int lane = 0; lane < count; lane++)
        gk_add_error(total, (gk_encode_error){errors[lane], weights[lane]});
}

/* Encodes the job's columns, or those of its band, in the tile's rows. `errors` has room for a band. */
static void encode_tile(const gk_scheme *scheme, const gk_encode_job *job, tile t, lanes *errors,
                        gk_encode_error *total) {
    const gk_band *band = job->band;
    const int len = (int)job->type->block_len, tries = job->importance ? scheme->weighted_tries : scheme->plain_tries;
    const size_t size = job->type->block_bytes, stride = gk_row_bytes(job->type, job->columns);
    lanes x[GK_MAX_BLOCK], cost[GK_MAX_BLOCK];
    block b;
    for (int i = 0; i < len; i++)
        cost[i] = splat(1);
    for (int64_t place = 0, index = 0; place < (band ? band->width : job->columns); place += len, index++) {
        if (band)
            index = (band->first + band->order[place]) / len;
        load_block(&t, index * len, len, x);
        if (band && band->lower) {
            (scheme->codebook.book ? code_block_with_feedback : compensate_block)(scheme, band, (int)place, x, errors,
                                                                                  &b);
        } else {
            if (job->importance)
                load_costs(job->importance + index * len, len, cost);
            (scheme->codebook.book ? code_block : encode_block)(scheme, (group){x, cost}, tries, &b);
        }
        add_error(scheme, x, &b, t.count, total);
        packed bits;
        memset(&bits, 0, (size + 3) / 4 * sizeof *bits.words);
        (scheme->codebook.book ? pack_coded : pack_fields)(scheme, &b, &bits);
        write_blocks(&bits, size, t.count, t.dst + index * size, stride);
    }
}

gk_encode_error KERNEL(const gk_scheme *scheme, const gk_encode_job *job) {
    gk_encode_error total = {0};
    lanes errors[GK_BAND_MAX];
    for (int64_t row = 0; row < job->rows; row += LANES)
        encode_tile(scheme, job, tile_at(job, row), errors, &total);
    return total;
}
