/* Moving weights to the device: straight into its memory if that is unified, or else through a staging buffer. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/parallel.h"
#include "base/system.h"
#include "runtime/vulkan/stream.h"
#include "runtime/vulkan/weights.h"

enum { STAGING_BYTES = 32 << 20, MOST_THREADS = 8, BYTES_FOR_A_THREAD = 256 << 10 };

typedef struct {
    gk_arena arena;
    uint8_t *scratch; /* For each thread, the longest row of any table. Mapped memory may be slow to read back. */
    uint64_t longest;
    int threads;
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

static gk_status send_scratch(uploader *up, gk_vk_view view, gk_error *err) {
    uint8_t *dst;
    GK_TRY(reserve(up, view, &dst, err));
    /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): host memory is always mapped. */
    memcpy(dst, up->scratch, view.size);
    return GK_OK;
}

/* On unified memory, the host's copy of the weights would compete with the device's. This hands back its whole pages,
 * which stay readable whether they come from a file or not. */
static void page_out(const gk_matrix *matrix, int64_t choices) {
#ifdef MADV_PAGEOUT
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)matrix->data % page;
    size_t size = gk_row_bytes(matrix->type, matrix->cols) * (size_t)((choices - 1) * matrix->stride + matrix->rows);
    if (size >= 1 << 20)
        madvise((char *)matrix->data + skipped, (size - skipped) / page * page, MADV_PAGEOUT);
#else
    (void)matrix, (void)choices;
#endif
}

typedef struct {
    const uploader *up;
    const gk_vk_product *product;
    uint64_t first;
    uint8_t *dst;
} packing;

static void pack(void *state, int64_t index, int worker) {
    const packing *job = state;
    uint8_t *scratch = job->up->scratch + (uint64_t)worker * job->up->longest;
    gk_vk_pack_panel(&job->product->bundle, job->first + (uint64_t)index, (uint32_t *)scratch);
    memcpy(job->dst + (uint64_t)index * job->product->panels.stride, scratch, gk_vk_panel_bytes(&job->product->bundle));
}

static gk_status send_panels(uploader *up, const gk_vk_product *product, gk_error *err) {
    const gk_vk_table *panels = &product->panels;
    packing job = {up, product};
    for (uint64_t count; job.first < panels->rows; job.first += count) {
        count = gk_vk_together(panels, job.first, panels->rows);
        if (up->stream)
            count = GK_MIN(count, up->staging.size / panels->stride);
        GK_TRY(reserve(up, gk_vk_rows(panels, job.first, count), &job.dst, err));
        gk_parallel_for((int)GK_MIN((uint64_t)up->threads, count * panels->stride / BYTES_FOR_A_THREAD + 1),
                        (int64_t)count, pack, &job);
    }
    for (int i = 0; i < product->bundle.count && !up->stream; i++)
        page_out(&product->bundle.matrices[i], (int64_t)(panels->rows / gk_vk_bundle_panels(&product->bundle)));
    return GK_OK;
}

static uint64_t longest_row(const gk_vk_weights *weights) {
    uint64_t longest = GK_VK_ALIGNMENT;
    for (int id = 0; id < GK_TYPE_ID_END; id++)
        longest = GK_MAX(longest, weights->codebooks[id].size);
    for (const gk_vk_step *step = weights->steps; step < weights->steps + weights->program->step_count; step++) {
        longest = GK_MAX(longest, step->constants.size);
        for (int i = 0; i < step->product_count; i++)
            longest = GK_MAX(longest, step->products[i].panels.stride);
    }
    return longest;
}

static gk_status start(uploader *up, const gk_vk_weights *weights, gk_error *err) {
    gk_vk_device *device = weights->pool.device;
    up->longest = longest_row(weights);
    up->threads = GK_MIN(gk_thread_count(0), MOST_THREADS);
    up->scratch = gk_arena_alloc(&up->arena, (size_t)up->threads, up->longest);
    if (!up->scratch)
        return gk_fail_memory(err);
    if (device->limits.unified)
        return GK_OK;
    gk_vk_pool host = {.device = device, .arena = &up->arena, .place = GK_VK_ON_HOST};
    GK_TRY(gk_vk_staging_create(&host, GK_MIN(STAGING_BYTES, weights->pool.bytes), up->longest, &up->staging, err));
    return gk_vk_stream_create(&host, 1, &up->stream, err);
}

static gk_status send_all(uploader *up, const gk_vk_weights *weights, gk_error *err) {
    GK_TRY(start(up, weights, err));
    for (uint32_t id = 0; id < GK_TYPE_ID_END; id++)
        if (weights->codebooks[id].size && gk_vk_codebook(gk_type_by_id(id), up->scratch))
            GK_TRY(send_scratch(up, weights->codebooks[id], err));
    for (int i = 0; i < weights->program->step_count; i++) {
        const gk_vk_step *step = &weights->steps[i];
        if (gk_vk_constants(&weights->program->steps[i], memset(up->scratch, 0, step->constants.size)))
            GK_TRY(send_scratch(up, step->constants, err));
        for (const gk_vk_product *product = step->products; product < step->products + step->product_count; product++)
            if (!product->borrowed)
                GK_TRY(send_panels(up, product, err));
    }
    return up->stream ? gk_vk_wait(up->stream, err) : GK_OK;
}

gk_status gk_vk_upload(const gk_vk_weights *weights, gk_error *err) {
    uploader up = {0};
    gk_status status = send_all(&up, weights, err);
    gk_arena_free(&up.arena);
    return status;
}
