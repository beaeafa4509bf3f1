/* Pricing an encoding from stored sensitivities. A sample of rows, drawn in proportion to their gradients, goes
 * through the real encoder, and their errors are measured along the sketched directions. */
#include <math.h>

#include "calibrate/gemm.h"
#include "calibrate/sensitivity.h"
#include "quantize/band.h"
#include "quantize/feedback.h"
#include "quantize/stage.h"

enum { LEAST_DRAWS = 48, MOST_DRAWS = 512, ROWS_PER_DRAW = 64 };

typedef struct estimate {
    gk_arena arena;
    const gk_imatrix *imatrix;
    gk_imatrix *pooled; /* For a stack. */
    const gk_strmap *index;
    int64_t cols, draws, count; /* Rows drawn, over all uses. */
    int64_t rows[GK_USE_COUNT * MOST_DRAWS];
    const float *sketches[GK_USE_COUNT]; /* Of the uses that the tensor has, each with `draws` of the rows. */
    gk_tensor sample;
    float *rounded;
    const float *rounding; /* May be NULL. */
} estimate;

/* Leaves *out NULL if there is no such tensor. */
static gk_status read_stored(estimate *e, gk_str weight, const char *suffix, int64_t cols, int64_t rows, float **out,
                             gk_error *err) {
    const gk_plan *file = e->imatrix->file;
    gk_str name = gk_arena_printf(&e->arena, "%.*s%s", GK_STR_ARG(weight), suffix);
    GK_TRY(gk_arena_check(&e->arena, err));
    int32_t at = gk_strmap_get(e->index, name);
    *out = NULL;
    if (at < 0)
        return GK_OK;
    const gk_tensor *stored = &file->tensors[at];
    bool valid = stored->dim[0] == cols && gk_tensor_rows(stored) == rows;
    if (valid && !(*out = GK_NEW(&e->arena, float, (size_t)(cols * rows))))
        return gk_fail_memory(err);
    if (valid)
        GK_TRY(gk_tensor_read_f32(stored, 0, rows, *out, err));
    for (int64_t i = 0; valid && i < cols * rows; i++)
        valid = isfinite((*out)[i]);
    if (!valid)
        return gk_fail(err, GK_ERR_FORMAT, "%s: %s is damaged or is for another model; collect it again", file->path,
                       name.ptr);
    return GK_OK;
}

/* At even intervals along the running total, which has less variance than independent draws. */
static void draw_rows(estimate *e, const float *weights, int64_t rows) {
    double total = 0;
    for (int64_t row = 0; row < rows; row++)
        total += weights[row];
    double passed = weights[0];
    for (int64_t i = 0, row = 0; i < e->draws; i++) {
        while (row + 1 < rows && passed < total * ((double)i + 0.5) / (double)e->draws)
            passed += weights[++row];
        e->rows[e->count++] = row;
    }
}

static gk_status add_use(estimate *e, gk_str name, gk_use use, int64_t rows, gk_error *err) {
    float *weights, *sketch;
    GK_TRY(read_stored(e, name, GK_ROWS_SUFFIX(use), rows, 1, &weights, err));
    GK_TRY(read_stored(e, name, GK_SKETCH_SUFFIX(use), e->cols, GK_SKETCH_ROWS, &sketch, err));
    if (weights && sketch) {
        e->sketches[e->count / e->draws] = sketch;
        draw_rows(e, weights, rows);
    }
    return GK_OK;
}

static double divergence_of(const estimate *e, const float *errors) {
    double sum = 0;
    for (int64_t first = 0; first < e->count; first += e->draws) {
        float along[MOST_DRAWS * GK_SKETCH_ROWS] = {0};
        gk_gemm(e->draws, GK_SKETCH_ROWS, e->cols, (gk_view){errors + first * e->cols, e->cols, 1},
                (gk_view){e->sketches[first / e->draws], 1, e->cols}, along, GK_SKETCH_ROWS);
        for (int64_t i = 0; i < e->draws * GK_SKETCH_ROWS; i++)
            sum += (double)along[i] * along[i];
    }
    return sum / (double)e->draws;
}

static double input_rounding(const estimate *e, const gk_type *type) {
    return e->rounding && type->block_len > 1 ? e->rounding[type->block_len == GK_LONG_BLOCK] : 0;
}

/* Of e->rounded, which becomes the errors. */
static double price(const estimate *e, const gk_type *type) {
    const float *exact = e->sample.state;
    for (int64_t i = 0; i < e->count * e->cols; i++)
        e->rounded[i] -= exact[i];
    return divergence_of(e, e->rounded) + input_rounding(e, type);
}

/* Prices types[0]. Factoring the bands takes longer than encoding the sample, so with feedback it also prices the later
 * types that the same bands serve. */
static gk_status price_alike(const estimate *e, gk_arena *arena, const char *path, const gk_type *const *types,
                             int count, double *divergence, gk_error *err) {
    const gk_imatrix *imatrix = e->pooled ? e->pooled : e->imatrix;
    const gk_imatrix_entry *inputs = gk_imatrix_find(imatrix, e->sample.name);
    gk_tensor view = e->sample, repeated = e->sample;
    repeated.dim[1] *= count; /* So that the bands are kept to the end. */
    gk_feedback *feedback = NULL;
    GK_TRY(gk_tensor_encode(arena, &view, types[0], imatrix, path, NULL, err));
    if (inputs)
        GK_TRY(gk_feedback_create(arena, &repeated, types[0], inputs, imatrix->band, &feedback, err));
    if (!feedback) {
        GK_TRY(gk_tensor_read_f32(&view, 0, e->count, e->rounded, err));
        divergence[0] = price(e, types[0]);
        return GK_OK;
    }
    gk_encode_job job = {.src = e->sample.state, .rows = e->count, .columns = e->cols, .importance = inputs->sums};
    if (!(job.dst = GK_NEW(arena, uint16_t, (size_t)(e->count * e->cols))))
        return gk_fail_memory(err);
    for (int i = 0; i < count; i++) {
        if (!gk_bands_serve_both(gk_scheme_of(types[0]), gk_scheme_of(types[i])))
            continue;
        job.type = types[i];
        GK_TRY(gk_feedback_encode(feedback, &job, &(gk_encode_error){0}, err));
        types[i]->decode(job.dst, e->rounded, e->count * e->cols);
        divergence[i] = price(e, types[i]);
    }
    return GK_OK;
}

/* A stack has one sketch for all its matrices, so its sample is encoded with their importances added up. */
static gk_status pool_importances(estimate *e, const gk_tensor *stack, gk_error *err) {
    static const float one_token = 1;
    const gk_imatrix_entry *entry = gk_imatrix_find(e->imatrix, stack->name);
    float *sums = GK_NEW(&e->arena, float, (size_t)e->cols);
    GK_TRY(gk_arena_check(&e->arena, err));
    for (int64_t i = 0; entry && i < entry->columns * entry->experts; i++)
        sums[i % e->cols] += entry->sums[i];
    GK_TRY(gk_imatrix_create(e->imatrix->file->path, 0, &e->pooled, err));
    gk_imatrix_entry all = {.name = stack->name, .columns = e->cols, .experts = 1, .sums = sums, .counts = &one_token};
    return entry ? gk_imatrix_add(e->pooled, &all, err) : GK_OK;
}

static gk_status run(estimate *e, const gk_tensor *tensor, const char *path, const gk_type *const *types, int count,
                     double *divergence, gk_error *err) {
    for (gk_use use = 0; use < GK_USE_COUNT; use++)
        GK_TRY(add_use(e, tensor->name, use, gk_tensor_rows(tensor), err));
    if (e->count == 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no sensitivities for %.*s; calibrate with sensitivities",
                       e->imatrix->file->path, GK_STR_ARG(tensor->name));
    float *rounding;
    GK_TRY(read_stored(e, tensor->name, GK_ROUNDING_SUFFIX, 2, 1, &rounding, err));
    e->rounding = rounding;
    float *exact = GK_NEW(&e->arena, float, (size_t)(e->count * e->cols));
    e->rounded = GK_NEW(&e->arena, float, (size_t)(e->count * e->cols));
    GK_TRY(gk_arena_check(&e->arena, err));
    if (tensor->dim[2] > 1)
        GK_TRY(pool_importances(e, tensor, err));
    for (int64_t i = 0; i < e->count; i++)
        GK_TRY(gk_tensor_read_f32(tensor, e->rows[i], 1, exact + i * e->cols, err));
    e->sample = (gk_tensor){.name = tensor->name,
                            .type = gk_type_by_id(GK_TYPE_F32),
                            .rank = 2,
                            .dim = {e->cols, e->count, 1, 1},
                            .state = exact};
    for (int i = 0; i < count; i++)
        divergence[i] = -1;
    for (int i = 0; i < count; i++) {
        gk_arena arena = {0}; /* One for each, since an encoder's state is large. */
        gk_status status = GK_OK;
        if (types[i] == tensor->type) { /* It holds the weights exactly, and may be one that we cannot encode. */
            status = price_alike(e, &arena, path, &e->sample.type, 1, divergence + i, err);
            divergence[i] += input_rounding(e, types[i]);
        } else if (divergence[i] < 0) {
            status = price_alike(e, &arena, path, types + i, count - i, divergence + i, err);
        }
        gk_arena_free(&arena);
        GK_TRY(status);
    }
    return GK_OK;
}

gk_status gk_estimate_divergence(const gk_tensor *tensor, const char *path, const gk_imatrix *imatrix,
                                 const gk_strmap *index, const gk_type *const *types, int count, double *divergence,
                                 gk_error *err) {
    estimate e = {.imatrix = imatrix, .index = index, .cols = tensor->dim[0]};
    e.draws = GK_MIN(GK_MAX(gk_tensor_rows(tensor) / ROWS_PER_DRAW, LEAST_DRAWS), MOST_DRAWS);
    gk_status status = run(&e, tensor, path, types, count, divergence, err);
    gk_imatrix_free(e.pooled);
    gk_arena_free(&e.arena);
    return status;
}
