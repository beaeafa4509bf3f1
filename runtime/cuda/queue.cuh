/* A stream and the device memory used on it. The first failure sticks: later work is skipped and every report gives
 * that failure, so callers check once, and nothing computed after a failure is ever returned. */
#ifndef GK_CUDA_QUEUE_CUH
#define GK_CUDA_QUEUE_CUH

#include "runtime/cuda/device.cuh"

namespace gk_cuda {

struct Card {
    int index, generation, processors;
    size_t shared_limit; /* For a block. */
    bool may_overlap;    /* A kernel may start before the previous one ends. */
};

struct Shape {
    dim3 grid;
    int threads;
    size_t shared = 0;
    bool fills_processor = false; /* Its blocks want all the shared memory that there is. */
};

/* Until it is opened it only counts the memory asked of it, so that one piece of code both sizes and allocates. */
class Queue {
  public:
    Card card = {};
    cudaStream_t stream = nullptr;
    uint64_t bytes_taken = 0;

    void open();
    void drain(); /* Before freeing anything that the stream uses. */
    void close();

    /* Makes this the calling thread's device. Each use from outside starts with it. */
    bool resume();

    bool is_live() const {
        return stream && !failure;
    }
    bool check(cudaError_t result);
    bool check_allocation(const void *host_memory);
    gk_status report(gk_error *err) const;
    gk_status wait(gk_error *err);

    /* Zeroed device memory; null if only counting, or after a failure. */
    template <class T> T *take(size_t count) {
        return (T *)take_bytes(count * sizeof(T));
    }

    /* The host's side of a copy must stay as it is until the next wait. */
    void upload(void *dst, const void *src, size_t bytes);
    void download(void *dst, const void *src, size_t bytes);
    void copy_rows(void *dst, size_t dst_pitch, const void *src, size_t src_pitch, size_t bytes, int rows,
                   cudaMemcpyKind kind);
    void replay(cudaGraphExec_t graph);

    template <class... Params, class... Args> void launch(void (*kernel)(Params...), Shape shape, Args... args) {
        bool waits = is_live() && set_up((const void *)kernel, !shape.fills_processor);
        if (!is_live())
            return;
        cudaLaunchAttribute overlap = {};
        overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        overlap.val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t config = {};
        config.gridDim = shape.grid;
        config.blockDim = shape.threads;
        config.dynamicSmemBytes = shape.shared;
        config.stream = stream;
        config.attrs = &overlap;
        config.numAttrs = card.may_overlap && waits && follows_kernel;
        follows_kernel = check(cudaLaunchKernelEx(&config, kernel, args...));
    }

  private:
    void *take_bytes(size_t bytes);
    bool note(const char *cause, gk_status kind);

    /* True if the kernel's code waits for the previous one. A new card may be running code built for an old one. */
    bool set_up(const void *kernel, bool shares_processor);

    struct Known {
        const void *kernel;
        bool waits;
    } known[32] = {};
    bool follows_kernel = false; /* Only our own kernels overlap; any other call through check() ends the chain. */
    const char *failure = nullptr;
    gk_status status = GK_OK;
    void **blocks = nullptr;
    size_t block_count = 0;
};

} // namespace gk_cuda
#endif
