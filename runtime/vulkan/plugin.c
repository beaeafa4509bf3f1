/* The Vulkan back end's table. */
#include <stdlib.h>

#include "runtime/vulkan/session.h"

static uint64_t memory_needed(int device, const gk_program *program, const gk_capacity *capacity) {
    gk_vk_weights weights = {0};
    gk_vk_session session = {0};
    /* If counting fails, so will loading, which can say why. */
    if (gk_vk_weights_count(&weights, gk_vk_device_at(device), program, NULL) == GK_OK)
        gk_vk_session_create(&session, &weights, capacity, NULL);
    gk_arena_free(&session.arena);
    gk_arena_free(&weights.arena);
    return weights.pool.bytes + session.pool.bytes;
}

static void unload(void *opaque) {
    gk_vk_weights *weights = opaque;
    gk_arena_free(&weights->arena);
    free(weights);
}

static gk_status load(int device, const gk_program *program, void **out, gk_error *err) {
    gk_vk_weights *weights = calloc(1, sizeof *weights);
    if (!weights)
        return gk_fail_memory(err);
    gk_status status = gk_vk_weights_load(weights, gk_vk_device_at(device), program, err);
    if (status == GK_OK)
        *out = weights;
    else
        unload(weights);
    return status;
}

static void release(void *opaque) {
    gk_vk_session *session = opaque;
    gk_vk_kernels_save(session->pool.device);
    gk_arena_free(&session->arena);
    free(session);
}

static gk_status prepare(void *weights, const gk_capacity *capacity, void **out, gk_error *err) {
    gk_vk_session *session = calloc(1, sizeof *session);
    if (!session)
        return gk_fail_memory(err);
    gk_status status = gk_vk_session_create(session, weights, capacity, err);
    if (status == GK_OK)
        *out = session;
    else
        release(session);
    return status;
}

static int processors(int device) {
    return (int)gk_vk_device_at(device)->processors;
}

const gk_backend *gk_plugin_backend(void) {
    static const gk_backend backend = {
        .abi = GK_BACKEND_ABI,
        .name = "vulkan",
        .batch = 512,
        .list_devices = gk_vk_list_devices,
        .memory_needed = memory_needed,
        .load = load,
        .unload = unload,
        .prepare = prepare,
        .release = release,
        .run = gk_vk_session_run,
        .read = gk_vk_session_read,
        .write = gk_vk_session_write,
        .score = gk_vk_session_score,
        .features = GK_ALL_FEATURES & ~(GK_FEATURE_SAME_BITS | GK_FEATURE_RARE_SHAPES),
        .save = gk_vk_session_save,
        .restore = gk_vk_session_restore,
        .processors = processors,
    };
    return &backend;
}
