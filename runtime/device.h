/* Back ends, built in or plugged in, and the devices that they offer. */
#ifndef GK_RUNTIME_DEVICE_H
#define GK_RUNTIME_DEVICE_H

#include "runtime/backend.h"

/* The plug-ins come last, in order of preference. */
typedef enum gk_backend_id {
    GK_BACKEND_CPU,
    GK_BACKEND_SCALAR,
    GK_BACKEND_CUDA,
    GK_BACKEND_VULKAN,
    GK_BACKEND_COUNT
} gk_backend_id;

enum { GK_MAX_DEVICES = 16 }; /* Of one back end. */

/* A device, and the way to reach it. */
typedef struct gk_target {
    const gk_backend *backend;
    int index;
    gk_device device;
} gk_target;

const char *gk_backend_name(gk_backend_id id);

/* Whether it is built in or its plug-in's file is there. This loads nothing. */
bool gk_backend_is_installed(gk_backend_id id);

/* Returns how many devices it has; with none, `err` says why. That is GK_ERR_DEVICE if there simply are none, and
 * another status if something is there but does not work. */
int gk_list_devices(gk_backend_id id, gk_target targets[GK_MAX_DEVICES], gk_error *err);

/* By a device's name in any letter case, or by a back end's name for its best device. */
gk_status gk_find_device(const char *name, gk_target *out, gk_error *err);

/* The best real GPU. If there is none, `err` says why for each back end. */
gk_status gk_find_gpu(gk_target *out, gk_error *err);

#endif
