/* Commands for a device, each of which sees all that earlier ones wrote, in this stream or another. Those that touch
 * different memory may overlap. A stream cuts them into submissions short enough for a watchdog, and sends each off as
 * it fills. A failure is kept for the next call that returns a status, and the stream does nothing from then on. One
 * thread at a time may use it. */
#ifndef GK_RUNTIME_VULKAN_STREAM_H
#define GK_RUNTIME_VULKAN_STREAM_H

#include "runtime/vulkan/kernels.h"
#include "runtime/vulkan/memory.h"

typedef struct gk_vk_stream gk_vk_stream;

typedef struct gk_vk_dispatch {
    gk_vk_kernel kernel;
    gk_vk_view bindings[GK_VK_BINDINGS]; /* Those that the shader lacks stay empty. */
    gk_vk_args args;
    uint64_t work; /* In multiplications, or what else takes as long. */
} gk_vk_dispatch;

/* It has up to `depth` submissions in flight. Freeing the arena of `host` waits for them, so create the stream after
 * the memory that it will use. */
gk_status gk_vk_stream_create(gk_vk_pool *host, int depth, gk_vk_stream **out, gk_error *err);

/* Over x by y by z workgroups. */
void gk_vk_run(gk_vk_stream *stream, const gk_vk_dispatch *dispatch, uint64_t x, uint64_t y, uint64_t z);
void gk_vk_copy(gk_vk_stream *stream, gk_vk_view dst, gk_vk_view src);
void gk_vk_clear(gk_vk_stream *stream, gk_vk_view view);

/* Sends off what is left. That ends a recording, and the next command starts another. */
gk_status gk_vk_submit(gk_vk_stream *stream, gk_error *err);

/* Sends the latest recording again. False, having done nothing, if it had more submissions than the stream keeps. */
bool gk_vk_replay(gk_vk_stream *stream);

/* Submits, and waits until the host can see all that was written. */
gk_status gk_vk_wait(gk_vk_stream *stream, gk_error *err);

#endif
