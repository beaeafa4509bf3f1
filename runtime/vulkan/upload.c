/* Moving weights to the device: straight into its memory if that is unified, or else through a staging buffer. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/vulkan/stream.h"
#include "runtime/vulkan/weights.h"

enum { STAGING_BYTES = 32 << 20 };

typedef struct {
    gk_arena arena;
    uint8_t *scratch; /* Holds the longest row of any table. */
    gk_vk_stream *stream;
    gk_vk_view staging;
    uint64_t staged;
} uploader;

/* Where to write what `dst` should hold. It is good until the next call. */
static gk_status reserve(uploader *up, gk_vk_view dst, uint8_t **out, gk_error *err) {
    *out = dst.mapped;
    if (dst.mapped)
        return GK_OK;
    if (up->staged + dst.size > up->staging.size) {
        GK_TRY(gk_vk_wait(up->stream, err));
        up->staged = 0;
    }
    gk_vk_view src = gk_vk_part(up->staging, up->staged, dst.size);
    up->staged += dst.size;
    *out = src.mapped;
    gk_vk_copy(up->stream, dst, src); /* The stream keeps its latest command back until the next, or a wait. */
    return GK_OK;
}

/* Zeros, to fill in and send with send_vector. */
static float *new_vector(const uploader *up, const gk_vk_table *table) {
    return memset(up->scratch, 0, table->stride);
}

static gk_status send_vector(uploader *up, const gk_vk_table *table, gk_error *err) {
    uint8_t *dst;
    GK_TRY(reserve(up, gk_vk_rows(table, 0, 1), &dst, err));
    /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): host memory is always mapped. */
    memcpy(dst, up->scratch, table->stride);
    return GK_OK;
}

/* On unified memory, the host's copy of the weights would compete with the device's. This hands back its whole pages,
 * which stay readable whether they come from a file or not. */
static void page_out(const gk_matrix *matrix) {
#ifdef MADV_PAGEOUT
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)matrix->data % page;
    size_t size = gk_row_bytes(matrix->type, matrix->cols) * (size_t)matrix->rows;
    if (size >= 1 << 20)
        madvise((char *)matrix->data + skipped, (size - skipped) / page * page, MADV_PAGEOUT);
#else
    (void)matrix;
#endif
}

static gk_status send_panels(uploader *up, const gk_vk_product *product, gk_error *err) {
    const gk_vk_table *panels = &product->panels;
    for (uint64_t first = 0, count; first < panels->rows; first += count) {
        count = gk_vk_together(panels, first, panels->rows);
        if (up->stream)
            count = GK_MIN(count, up->staging.size / panels->stride);
        uint8_t *dst;
        GK_TRY(reserve(up, gk_vk_rows(panels, first, count), &dst, err));
        for (uint64_t i = 0; i < count; i++)
            gk_vk_pack_panel(&product->stack, first + i, up->scratch, dst + i * panels->stride);
    }
    for (int i = 0; i < product->stack.count && !up->stream; i++)
        page_out(&product->stack.matrices[i]);
    return GK_OK;
}

static gk_status send_biases(uploader *up, const gk_vk_product *product, gk_error *err) {
    float *biases = new_vector(up, &product->biases);
    for (uint64_t i = 0, rows = gk_vk_stack_rows(&product->stack); i < rows; i++) {
        uint64_t row = i;
        const gk_matrix *matrix = gk_vk_stack_find(&product->stack, &row);
        if (matrix->bias)
            biases[i] = matrix->bias[row];
    }
    return send_vector(up, &product->biases, err);
}

static void put_floats(float *dst, const float *src, int64_t count) {
    if (src)
        memcpy(dst, src, (size_t)count * sizeof *dst);
}

static void put_norm(float *dst, const gk_norm *norm, int64_t width, uint64_t bias_at) {
    if (norm->kind == GK_NORM_NONE)
        return;
    put_floats(dst, norm->gain, width);
    put_floats(dst + bias_at, norm->bias, width);
}

static gk_status send_constants(uploader *up, const gk_step *source, const gk_vk_table *table, gk_error *err) {
    float *constants = new_vector(up, table);
    if (source->kind == GK_STEP_LINEAR) {
        int64_t width = source->linear.matrix[0].cols;
        put_norm(constants, &source->linear.norm, width, gk_vk_round_up((uint64_t)width, GK_VK_RUN));
    } else {
        const gk_attend_step *attend = &source->attend;
        put_norm(constants, &attend->q_norm, attend->head_size, GK_VK_MAX_HEAD);
        put_norm(constants + GK_VK_KEY_NORM_AT, &attend->k_norm, attend->head_size, GK_VK_MAX_HEAD);
        put_floats(constants + GK_VK_SLOPES_AT, attend->alibi, attend->heads);
    }
    return send_vector(up, table, err);
}

static uint64_t longest_row(const gk_vk_weights *weights) {
    uint64_t longest = 0;
    for (const gk_vk_step *step = weights->steps; step < weights->steps + weights->program->step_count; step++) {
        longest = GK_MAX(longest, step->constants.stride);
        for (int i = 0; i < step->product_count; i++)
            longest = GK_MAX(longest, GK_MAX(step->products[i].panels.stride, step->products[i].biases.stride));
    }
    return longest;
}

static gk_status start(uploader *up, const gk_vk_weights *weights, gk_error *err) {
    gk_vk_device *device = weights->pool.device;
    uint64_t longest = longest_row(weights);
    up->scratch = GK_NEW(&up->arena, uint8_t, longest);
    if (!up->scratch)
        return gk_fail_memory(err);
    if (device->limits.unified)
        return GK_OK;
    gk_vk_pool host = {.device = device, .arena = &up->arena, .place = GK_VK_ON_HOST};
    GK_TRY(gk_vk_staging_create(&host, GK_MIN(STAGING_BYTES, weights->pool.bytes), longest, &up->staging, err));
    return gk_vk_stream_create(&host, 1, &up->stream, err);
}

static gk_status send_all(uploader *up, const gk_vk_weights *weights, gk_error *err) {
    GK_TRY(start(up, weights, err));
    for (int i = 0; i < weights->program->step_count; i++) {
        const gk_vk_step *step = &weights->steps[i];
        if (step->constants.rows)
            GK_TRY(send_constants(up, &weights->program->steps[i], &step->constants, err));
        for (const gk_vk_product *product = step->products; product < step->products + step->product_count; product++) {
            GK_TRY(send_biases(up, product, err));
            if (!product->borrowed)
                GK_TRY(send_panels(up, product, err));
        }
    }
    return up->stream ? gk_vk_wait(up->stream, err) : GK_OK;
}

gk_status gk_vk_upload(const gk_vk_weights *weights, gk_error *err) {
    uploader up = {0};
    gk_status status = send_all(&up, weights, err);
    gk_arena_free(&up.arena);
    return status;
}
