/* The stand-in's runtime calls: one card, its memory, streams and graphs. */
#include <stdio.h>
#include <stdlib.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "cuda.h"
#include "inside.h"

using Work = std::vector<std::function<void()>>;

struct CUgraph_st {
    Work work;
};
struct CUgraphExec_st {
    Work work;
};
struct CUstream_st {
    Work pending;
    cudaGraph_t recording;
};

namespace cuda_host {
namespace {

constexpr size_t STATIC_SHARED = 128, DEFAULT_SHARED_LIMIT = 48 << 10;

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? atol(text) : otherwise;
}

struct Card {
    const long generation = setting("CUDA_HOST_SM", 90), fail_at = setting("CUDA_HOST_FAIL_AT", 0);
    const long code = setting("CUDA_HOST_CODE", generation), processors = setting("CUDA_HOST_PROCESSORS", 2);
    const size_t memory = (size_t)setting("CUDA_HOST_MEMORY", 256) << 20, shared = setting("CUDA_HOST_SHARED", 65536);
    std::map<uintptr_t, size_t> blocks;
    std::map<const void *, size_t> shared_limits;
    std::set<cudaStream_t> streams;
    uintptr_t recent_start = 0, recent_end = 0; /* The block that was last looked up. */
    size_t used = 0, peak = 0;
    long calls = 0, kernels = 0, overlapped = 0, replays = 0, recordings = 0;
    long context_holders = 0;
    bool runtime_holds_context = false;

    ~Card() {
        if (setting("CUDA_HOST_REPORT", 0))
            fprintf(stderr,
                    "cuda_host: calls=%ld kernels=%ld overlapped=%ld replays=%ld peak=%zu leaked=%zu contexts=%ld\n",
                    calls, kernels, overlapped, replays, peak, blocks.size() + streams.size(),
                    context_holders + runtime_holds_context);
    }
} card;

std::mutex mutex;
thread_local bool has_device, is_recording;

bool is_device(const void *pointer, size_t bytes) {
    uintptr_t start = (uintptr_t)pointer;
    if (start < card.recent_start || start >= card.recent_end) {
        auto after = card.blocks.upper_bound(start);
        if (after == card.blocks.begin())
            return false;
        card.recent_start = std::prev(after)->first;
        card.recent_end = card.recent_start + std::prev(after)->second;
    }
    return start + bytes <= card.recent_end;
}

void require_stream(cudaStream_t stream) {
    require(has_device, "a thread chooses its device before it uses it");
    require(card.streams.count(stream), "work goes to a stream of its own, never the default one");
}

void finish(cudaStream_t stream) {
    require(!stream->recording, "nothing waits for a stream that is being captured");
    for (auto &work : stream->pending)
        work();
    stream->pending.clear();
}

void copy(void *dst, size_t dst_pitch, const void *src, size_t src_pitch, size_t bytes, size_t rows) {
    for (size_t row = 0; row < rows; row++)
        memcpy((char *)dst + row * dst_pitch, (const char *)src + row * src_pitch, bytes);
}

} // namespace

void fail(const char *rule) {
    fprintf(stderr, "cuda_host: broken rule: %s\n", rule);
    abort();
}

void require_device(const void *start, size_t bytes) {
    require(is_device(start, bytes), "the device reads and writes only within its own allocations");
}

Call::Call(Kind kind) : guard(mutex) {
    card.calls++;
    result = card.fail_at && card.calls >= card.fail_at ? cudaErrorLaunchFailure : cudaSuccess;
    if (kind != WAITS_FOR_DEVICE)
        return;
    require(card.recordings == 0, "nothing waits for the whole device while any thread captures a graph");
    for (cudaStream_t stream : card.streams)
        finish(stream);
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
    require_stream(stream);
    (stream->recording ? stream->recording->work : stream->pending).push_back(std::move(work));
}

cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, std::function<void()> thread) {
    Call call;
    dim3 grid = config.gridDim, block = config.blockDim;
    size_t shared = config.dynamicSmemBytes;
    bool overlaps = config.numAttrs && config.attrs->val.programmaticStreamSerializationAllowed;
    require(grid.x > 0 && grid.x <= INT32_MAX && grid.y > 0 && grid.y <= 65535 && grid.z > 0 && grid.z <= 65535,
            "a grid is in range");
    require(block.x > 0 && block.x <= 1024 && block.x % 32 == 0 && block.y * block.z == 1, "a block is whole warps");
    require(shared <= (card.shared_limits.count(kernel) ? card.shared_limits[kernel] : DEFAULT_SHARED_LIMIT),
            "a kernel asks before it uses more than 48 KiB of shared memory");
    require(!overlaps || card.code >= 90, "only code for sm_90 and later starts early");
    if (call.result == cudaSuccess)
        enqueue(config.stream,
                [=] { card.kernels++, card.overlapped += overlaps, run_grid(grid, block, shared, overlaps, thread); });
    return call.result;
}

} // namespace cuda_host

using namespace cuda_host;

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    default: return "unspecified launch failure";
    }
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = (int)setting("CUDA_HOST_DRIVER", CUDART_VERSION);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    Call call;
    if (setting("CUDA_HOST_DRIVER", CUDART_VERSION) < CUDART_VERSION)
        return cudaErrorInsufficientDriver;
    *count = card.generation != 0;
    return *count ? call.result : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    Call call;
    require(device == 0, "the device exists");
    *properties = {"host stand-in",           card.memory,         card.shared, (int)card.generation / 10,
                   (int)card.generation % 10, (int)card.processors};
    return call.result;
}

cudaError_t cudaSetDevice(int device) {
    Call call;
    require(device == 0, "the device exists");
    has_device = card.runtime_holds_context = true;
    return call.result;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    Call call;
    *attributes = {STATIC_SHARED, (int)card.code};
    return card.code ? call.result : cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    Call call;
    bool is_limit = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize;
    require(value >= 0 && (size_t)value <= (is_limit ? card.shared - STATIC_SHARED : 100), "an attribute is in range");
    if (is_limit)
        card.shared_limits[kernel] = value;
    return call.result;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned) {
    static thread_local int pushed;
    const std::map<std::string, void *> functions = {
        {"cuDeviceGet", (void *)+[](CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }},
        {"cuDevicePrimaryCtxRetain",
         (void *)+[](CUcontext *context, CUdevice) {
             return *context = nullptr, card.context_holders++, CUDA_SUCCESS;
         }},
        {"cuDevicePrimaryCtxRelease", (void *)+[](CUdevice) { return card.context_holders--, CUDA_SUCCESS; }},
        {"cuCtxPushCurrent", (void *)+[](CUcontext) { return pushed++, CUDA_SUCCESS; }},
        {"cuCtxPopCurrent", (void *)+[](CUcontext *) { return pushed--, CUDA_SUCCESS; }},
        {"cuMemGetInfo", (void *)+[](size_t *available, size_t *total) {
             require(pushed == 1, "the driver has a current context");
             return cudaMemGetInfo(available, total), CUDA_SUCCESS;
         }}};
    *function = functions.at(name);
    return Call().result;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    Call call;
    *available = card.memory - card.used;
    *total = card.memory;
    return call.result;
}

cudaError_t cudaMalloc(void **block, size_t bytes) {
    Call call;
    require(has_device && !is_recording, "memory is allocated on a chosen device, outside a capture");
    if (call.result != cudaSuccess)
        return call.result;
    if (bytes > card.memory - card.used || posix_memalign(block, 256, bytes) != 0)
        return cudaErrorMemoryAllocation;
    memset(*block, 0xff, bytes); /* NaN, at any width. */
    card.blocks[(uintptr_t)*block] = bytes;
    card.used += bytes;
    card.peak = std::max(card.peak, card.used);
    return cudaSuccess;
}

cudaError_t cudaFree(void *block) {
    Call call(Call::WAITS_FOR_DEVICE);
    auto found = card.blocks.find((uintptr_t)block);
    require(found != card.blocks.end(), "only an allocation is freed, and once");
    card.used -= found->second;
    card.blocks.erase(found);
    card.recent_start = card.recent_end = 0;
    free(block);
    return call.result;
}

cudaError_t cudaMemsetAsync(void *dst, int value, size_t bytes, cudaStream_t stream) {
    Call call;
    require_device(dst, bytes);
    if (call.result == cudaSuccess)
        enqueue(stream, [=] { memset(dst, value, bytes); });
    return call.result;
}

/* Drivers usually copy pageable memory before they return, but do not promise to. */
cudaError_t cudaMemcpy2DAsync(void *dst, size_t dst_pitch, const void *src, size_t src_pitch, size_t bytes, size_t rows,
                              cudaMemcpyKind kind, cudaStream_t stream) {
    Call call;
    require_stream(stream);
    require(rows > 0 && bytes <= dst_pitch && bytes <= src_pitch, "a copy's rows fit their pitch");
    size_t dst_bytes = (rows - 1) * dst_pitch + bytes, src_bytes = (rows - 1) * src_pitch + bytes;
    require(kind == cudaMemcpyDeviceToHost ? !is_device(dst, 1) : is_device(dst, dst_bytes),
            "a copy goes where it says");
    require(kind == cudaMemcpyHostToDevice ? !is_device(src, 1) : is_device(src, src_bytes),
            "a copy is from where it says");
    require(!stream->recording, "a graph holds no copy of pageable memory");
    if (call.result == cudaSuccess)
        enqueue(stream, [=] { copy(dst, dst_pitch, src, src_pitch, bytes, rows); });
    return call.result;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy2DAsync(dst, bytes, src, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    Call call;
    require(has_device && flags == cudaStreamNonBlocking, "a stream does not wait for the default one");
    if (call.result == cudaSuccess)
        card.streams.insert(*stream = new CUstream_st());
    return call.result;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Call call;
    require_stream(stream);
    if (call.result != cudaSuccess)
        stream->pending.clear();
    finish(stream);
    return call.result;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    Call call;
    require_stream(stream);
    finish(stream);
    card.streams.erase(stream);
    delete stream;
    return call.result;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    Call call;
    require_stream(stream);
    require(!stream->recording, "captures do not nest");
    if (call.result != cudaSuccess)
        return call.result;
    stream->recording = new CUgraph_st();
    is_recording = true;
    card.recordings++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    Call call;
    require(stream->recording && is_recording, "a capture ends in the thread that began it");
    *graph = call.result == cudaSuccess ? new CUgraph_st(*stream->recording) : nullptr;
    delete stream->recording;
    stream->recording = nullptr;
    is_recording = false;
    card.recordings--;
    return call.result;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long) {
    Call call;
    if (call.result == cudaSuccess)
        *ready = new CUgraphExec_st{graph->work};
    return call.result;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
    Call call;
    card.replays++;
    for (size_t i = 0; call.result == cudaSuccess && i < ready->work.size(); i++)
        enqueue(stream, ready->work[i]);
    return call.result;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return Call().result;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
    delete ready;
    return Call().result;
}
