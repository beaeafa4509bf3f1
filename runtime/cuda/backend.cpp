/* The plug-in's table: finding cards, and the lives of weights and sessions. */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/cuda/session.cuh"

namespace gk_cuda {
namespace {

/* What the kernels' code and the graph take beyond our own allocations. */
constexpr uint64_t DRIVER_BYTES = 64 << 20;

/* Freeing memory waits for the whole device, which is illegal while any thread records a graph.
 * So setting up and tearing down take turns. Running takes no lock. */
class SetupLock {
  public:
    SetupLock() {
        pthread_mutex_lock(&mutex);
    }
    ~SetupLock() {
        pthread_mutex_unlock(&mutex);
    }

  private:
    static inline pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
};

cudaError_t describe(int index, gk_device *device) {
    cudaDeviceProp properties;
    cudaError_t result = cudaGetDeviceProperties(&properties, index);
    if (result != cudaSuccess)
        return result;
    *device = {};
    snprintf(device->name, sizeof device->name, "cuda%d", index);
    snprintf(device->description, sizeof device->description, "%.200s (sm_%d%d)", properties.name, properties.major,
             properties.minor);
    device->is_gpu = true;
    device->memory = properties.totalGlobalMem;
    return cudaSuccess;
}

/* Through the runtime, so that the plug-in loads, and can say what is missing, where there is no driver. */
template <class... Params, class... Args> bool call_driver(const char *name, Args... args) {
    void *function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
    return function && ((CUresult(*)(Params...))function)(args...) == CUDA_SUCCESS;
}

/* A card that is full, or reserved by another program, has nothing free. Asking takes a context of some hundred MiB;
 * the runtime would keep that for good, but the driver's own calls give it up unless something else holds it. */
uint64_t free_memory(int index, bool wanted) {
    SetupLock lock;
    size_t available = 0, total;
    CUdevice device;
    CUcontext context;
    if (wanted)
        return cudaSetDevice(index) == cudaSuccess && cudaMemGetInfo(&available, &total) == cudaSuccess ? available : 0;
    if (!call_driver<CUdevice *, int>("cuDeviceGet", &device, index) ||
        !call_driver<CUcontext *, CUdevice>("cuDevicePrimaryCtxRetain", &context, device))
        return 0;
    if (call_driver<CUcontext>("cuCtxPushCurrent", context)) {
        call_driver<size_t *, size_t *>("cuMemGetInfo", &available, &total);
        call_driver<CUcontext *>("cuCtxPopCurrent", &context);
    }
    call_driver<CUdevice>("cuDevicePrimaryCtxRelease", device);
    return available;
}

int processors(int index) {
    cudaDeviceProp properties;
    return cudaGetDeviceProperties(&properties, index) == cudaSuccess ? properties.multiProcessorCount : 0;
}

int list_devices(gk_device *devices, int capacity, gk_error *err) {
    SetupLock lock;
    int count = 0, listed = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    while (result == cudaSuccess && listed < GK_MIN(count, capacity)) {
        result = describe(listed, &devices[listed]);
        listed += result == cudaSuccess;
    }
    if (listed > 0)
        return listed;
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0)
        gk_error_set(err, GK_ERR_DEVICE, "no NVIDIA driver is installed");
    else if (result == cudaErrorInsufficientDriver)
        gk_error_set(err, GK_ERR_UNSUPPORTED,
                     "the NVIDIA driver is for CUDA %d, and the plug-in for %d; update the driver", driver / 1000,
                     CUDART_VERSION / 1000);
    else
        gk_error_set(err, result == cudaErrorNoDevice ? GK_ERR_DEVICE : GK_ERR_UNSUPPORTED, "CUDA finds no card: %s",
                     cudaGetErrorString(result));
    return 0;
}

/* Everything about the weights that needs no memory on the card. */
gk_status plan(int device, const gk_program *program, Weights *weights, gk_error *err) {
    GK_TRY(check_program(*program, err));
    cudaDeviceProp properties;
    cudaError_t result = cudaGetDeviceProperties(&properties, device);
    if (result != cudaSuccess)
        return gk_fail(err, GK_ERR_DEVICE, "cuda%d: %s; list the devices", device, cudaGetErrorString(result));
    int generation = 10 * properties.major + properties.minor;
    if (generation < 75)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "cuda%d: %s is older than sm_75; use the device vulkan", device,
                       properties.name);
    const char *overlap = getenv("GGKIT_CUDA_OVERLAP");
    if (overlap && *overlap && strcmp(overlap, "0") != 0 && strcmp(overlap, "1") != 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "GGKIT_CUDA_OVERLAP is \"%.40s\"; set it to 0 or 1", overlap);
    /* Graphs record overlap since 12.3. */
    bool may_overlap = generation >= 90 && CUDART_VERSION >= 12030 && !(overlap && *overlap == '0');
    weights->program = program;
    weights->queue.card = {device, generation, properties.multiProcessorCount, properties.sharedMemPerBlockOptin,
                           may_overlap};
    weights->steps = (Step *)calloc(program->step_count, sizeof(Step));
    return weights->steps ? GK_OK : gk_fail_memory(err);
}

/* 0 if it cannot be worked out; loading then says why. */
uint64_t memory_needed(int device, const gk_program *program, const gk_capacity *capacity) {
    Weights weights = {};
    Session session = {};
    if (plan(device, program, &weights, nullptr) != GK_OK)
        return 0;
    upload_program(weights.queue, *program, weights.steps);
    session.queue.card = weights.queue.card;
    session.allocate(weights, *capacity);
    session.close();
    free(weights.steps);
    return weights.queue.bytes_taken + session.queue.bytes_taken + DRIVER_BYTES;
}

void unload(void *state) {
    SetupLock lock;
    Weights *weights = (Weights *)state;
    weights->queue.close();
    free(weights->steps);
    free(weights);
}

gk_status upload(Weights &weights, gk_error *err) {
    SetupLock lock;
    weights.queue.open();
    upload_program(weights.queue, *weights.program, weights.steps);
    return weights.queue.wait(err);
}

gk_status load(int device, const gk_program *program, void **out, gk_error *err) {
    Weights *weights = (Weights *)calloc(1, sizeof *weights);
    if (!weights)
        return gk_fail_memory(err);
    gk_status status = plan(device, program, weights, err);
    if (status == GK_OK)
        status = upload(*weights, err);
    if (status == GK_OK)
        *out = weights;
    else
        unload(weights);
    return status;
}

void release(void *session) {
    SetupLock lock;
    ((Session *)session)->close();
    free(session);
}

gk_status open(Session &session, const Weights &weights, const gk_capacity &capacity, gk_error *err) {
    SetupLock lock;
    session.queue.card = weights.queue.card;
    session.queue.open();
    session.allocate(weights, capacity);
    session.record_decode();
    return session.queue.wait(err);
}

gk_status prepare(void *weights, const gk_capacity *capacity, void **out, gk_error *err) {
    Session *session = (Session *)calloc(1, sizeof *session);
    if (!session)
        return gk_fail_memory(err);
    gk_status status = open(*session, *(const Weights *)weights, *capacity, err);
    if (status == GK_OK)
        *out = session;
    else
        release(session);
    return status;
}

gk_status run(void *session, const gk_batch *batch, gk_error *err) {
    return ((Session *)session)->run(*batch, err);
}

gk_status read(void *session, gk_buffer buffer, int first_row, int count, float *dst, gk_error *err) {
    return ((Session *)session)->read(buffer, first_row, count, dst, err);
}

gk_status write(void *session, gk_buffer buffer, int first_row, int count, const float *src, gk_error *err) {
    return ((Session *)session)->write(buffer, first_row, count, src, err);
}

gk_status score(void *session, const int32_t *targets, int count, float *loss, gk_error *err) {
    return ((Session *)session)->score(targets, count, loss, err);
}

size_t save(void *session, void *dst) {
    return ((Session *)session)->save(dst);
}

void restore(void *session, const void *src) {
    ((Session *)session)->restore(src);
}

constexpr gk_backend table() {
    gk_backend made = {GK_BACKEND_ABI, "cuda", 512};
    made.features = GK_ALL_FEATURES & ~(GK_FEATURE_SAME_BITS | GK_FEATURE_RARE_SHAPES);
    made.list_devices = list_devices, made.free_memory = free_memory, made.processors = processors;
    made.memory_needed = memory_needed, made.load = load, made.unload = unload;
    made.prepare = prepare, made.release = release, made.run = run;
    made.read = read, made.write = write, made.score = score;
    made.save = save, made.restore = restore;
    return made;
}

constexpr gk_backend backend = table();

} // namespace
} // namespace gk_cuda

const gk_backend *gk_plugin_backend(void) {
    return &gk_cuda::backend;
}
