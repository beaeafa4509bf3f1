/* A stream, its memory, and the wording of its failures. */
#include "runtime/cuda/queue.cuh"

#include <stdlib.h>

namespace gk_cuda {

void Queue::open() {
    cudaStream_t created;
    if (resume() && check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking)))
        stream = created;
}

void Queue::drain() {
    if (!stream)
        return;
    cudaSetDevice(card.index);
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
    return !failure && check(cudaSetDevice(card.index));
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
    if (result == cudaErrorNoKernelImageForDevice || result == cudaErrorUnsupportedPtxVersion)
        return note("the plug-in has no code for this card that its driver takes", GK_ERR_UNSUPPORTED);
    return note(result == cudaSuccess ? nullptr : cudaGetErrorString(result),
                result == cudaErrorMemoryAllocation ? GK_ERR_MEMORY : GK_ERR_DEVICE);
}

bool Queue::check_allocation(const void *host_memory) {
    return note(host_memory ? nullptr : "the host is out of memory", GK_ERR_MEMORY);
}

gk_status Queue::report(gk_error *err) const {
    if (!failure)
        return GK_OK;
    if (status == GK_ERR_UNSUPPORTED)
        return gk_fail(err, status, "cuda%d: %s; build it with CUDA_ARCHS=%d", card.index, failure, card.generation);
    return gk_fail(err, status, "cuda%d: %s; %s", card.index, failure,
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

void Queue::download(void *dst, const void *src, size_t bytes) {
    if (is_live())
        check(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToHost, stream));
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

bool Queue::set_up(const void *kernel, bool shares_processor) {
    Known *entry = known;
    while (entry->kernel && entry->kernel != kernel && entry < known + GK_COUNT(known) - 1)
        entry++;
    if (entry->kernel == kernel)
        return entry->waits;
    cudaFuncAttributes built;
    cudaError_t result = cudaFuncGetAttributes(&built, kernel);
    if (result == cudaSuccess)
        result = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      (int)(card.shared_limit - built.sharedSizeBytes));
    /* Kernels share a processor only if they divide its memory between L1 and shared alike. */
    if (result == cudaSuccess && card.may_overlap && shares_processor)
        result = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 50);
    if (result != cudaSuccess)
        return check(result);
    *entry = {kernel, built.ptxVersion >= 90};
    return entry->waits;
}

void Queue::replay(cudaGraphExec_t graph) {
    if (is_live())
        check(cudaGraphLaunch(graph, stream));
}

} // namespace gk_cuda
