/* A stream, its memory, and the wording of its failures. */
#include "runtime/cuda/queue.cuh"

#include <stdlib.h>

namespace gk_cuda {

void Queue::open(const Card &card) {
    device = card.index;
    overlaps = card.overlaps;
    cudaStream_t created;
    if (resume() && check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking)))
        stream = created;
}

void Queue::drain() {
    if (!stream)
        return;
    cudaSetDevice(device);
    cudaStreamSynchronize(stream);
}

void Queue::close() {
    drain();
    for (size_t i = 0; i < block_count; i++)
        cudaFree(blocks[i]);
    free(blocks);
    if (stream)
        cudaStreamDestroy(stream);
}

bool Queue::resume() {
    return !failure && check(cudaSetDevice(device));
}

bool Queue::note(const char *cause, gk_status kind) {
    follows_kernel = false;
    if (cause && !failure) {
        failure = cause;
        status = kind;
    }
    return !failure;
}

bool Queue::check(cudaError_t result) {
    return note(result == cudaSuccess ? nullptr : cudaGetErrorString(result),
                result == cudaErrorMemoryAllocation ? GK_ERR_MEMORY : GK_ERR_DEVICE);
}

bool Queue::check(cublasStatus_t result) {
    return note(result == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusString(result),
                result == CUBLAS_STATUS_ALLOC_FAILED ? GK_ERR_MEMORY : GK_ERR_DEVICE);
}

bool Queue::check_allocation(const void *host_memory) {
    return note(host_memory ? nullptr : "the host is out of memory", GK_ERR_MEMORY);
}

gk_status Queue::report(gk_error *err) const {
    if (!failure)
        return GK_OK;
    return gk_fail(err, status, "cuda%d: %s; %s", device, failure,
                   status == GK_ERR_MEMORY ? "close other programs, or use fewer GPU layers or less context"
                                           : "check the card with nvidia-smi, or use the device cpu");
}

gk_status Queue::wait(gk_error *err) {
    if (stream)
        check(cudaStreamSynchronize(stream));
    return report(err);
}

void *Queue::take_bytes(size_t bytes) {
    const size_t page = 2 << 20, unit = bytes > page / 2 ? page : 512; /* As the driver rounds. */
    bytes_taken += (bytes + unit - 1) / unit * unit;
    if (!is_live() || bytes == 0)
        return nullptr;
    void **longer = (void **)realloc(blocks, (block_count + 1) * sizeof *blocks), *block = nullptr;
    if (longer)
        blocks = longer;
    if (!check_allocation(longer) || !check(cudaMalloc(&block, bytes)))
        return nullptr;
    blocks[block_count++] = block;
    return check(cudaMemsetAsync(block, 0, bytes, stream)) ? block : nullptr;
}

void Queue::upload(void *dst, const void *src, size_t bytes) {
    if (is_live())
        check(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyHostToDevice, stream));
}

void Queue::copy_rows(void *dst, size_t dst_pitch, const void *src, size_t src_pitch, size_t bytes, int rows,
                      cudaMemcpyKind kind) {
    if (!is_live() || rows == 0)
        return;
    if (rows == 1 || dst_pitch == src_pitch)
        check(cudaMemcpyAsync(dst, src, (rows - 1) * src_pitch + bytes, kind, stream));
    else
        check(cudaMemcpy2DAsync(dst, dst_pitch, src, src_pitch, bytes, rows, kind, stream));
}

void Queue::replay(cudaGraphExec_t graph) {
    if (is_live())
        check(cudaGraphLaunch(graph, stream));
}

} // namespace gk_cuda
