/* The plug-in's table: finding cards, and the lives of weights and sessions. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/cuda/session.cuh"

namespace gk_cuda {
namespace {

/* What cuBLAS's kernels and the graph take beyond our own allocations. */
constexpr uint64_t LIBRARY_BYTES = 192 << 20;

/* Freeing memory or a cuBLAS handle waits for the whole device, which is illegal while any thread records a graph.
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
    /* A card that is full, or reserved by another program, is listed with nothing free. */
    size_t available, total;
    if (cudaSetDevice(index) == cudaSuccess && cudaMemGetInfo(&available, &total) == cudaSuccess)
        device->free_memory = available;
    return cudaSuccess;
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
    if (result == cudaErrorInsufficientDriver) /* Also the answer when there is no driver at all. */
        gk_error_set(err, GK_ERR_DEVICE, "no NVIDIA driver for CUDA %d is installed", CUDART_VERSION / 1000);
    else
        gk_error_set(err, GK_ERR_DEVICE, "CUDA finds no card: %s", cudaGetErrorString(result));
    return 0;
}

/* Everything about the weights that needs no memory on the card. */
gk_status plan(int device, const gk_program *program, Weights *weights, gk_error *err) {
    GK_TRY(check_program(*program, err));
    cudaDeviceProp properties;
    cudaError_t result = cudaGetDeviceProperties(&properties, device);
    if (result != cudaSuccess)
        return gk_fail(err, GK_ERR_DEVICE, "cuda%d: %s; list the devices", device, cudaGetErrorString(result));
    if (10 * properties.major + properties.minor < 75)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "cuda%d: %s is older than sm_75; use the device vulkan", device,
                       properties.name);
    weights->program = program;
    weights->card = {device, properties.multiProcessorCount, properties.totalGlobalMem,
                     properties.sharedMemPerBlockOptin, false};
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
    session.allocate(weights, *capacity);
    session.close();
    free(weights.steps);
    return weights.queue.bytes_taken + session.queue.bytes_taken + LIBRARY_BYTES;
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
    weights.queue.open(weights.card);
    configure_matvec(weights.queue, weights.card);
    configure_attend_one(weights.queue, weights.card);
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
    session.queue.open(weights.card);
    session.allocate(weights, capacity);
    session.start();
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

const gk_backend backend = {GK_BACKEND_ABI, "cuda",  512, list_devices, memory_needed, load, unload,
                            prepare,        release, run, read,         write,         score};

} // namespace
} // namespace gk_cuda

const gk_backend *gk_plugin_backend(void) {
    return &gk_cuda::backend;
}
