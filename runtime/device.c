/* Finding back ends and devices. A plug-in is loaded only when its devices are asked for, so a run on the CPU starts
 * no driver; and it is never unloaded, since drivers leave threads and exit handlers behind. */
#include "runtime/device.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static const char *const names[GK_BACKEND_COUNT] = {"cpu", "scalar", "cuda", "vulkan"};

const char *gk_backend_name(gk_backend_id id) {
    return names[id];
}

/* The absolute path of the program or shared library that holds this code. */
static bool own_path(char path[PATH_MAX]) {
#ifdef __linux__
    /* Here dladdr gives the name as it was typed, which may be relative to the working directory. */
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    bool found = false;
    while (!found && fgets(path, PATH_MAX, maps)) {
        char *rest, *file = strchr(path, '/');
        uintptr_t start = strtoumax(path, &rest, 16), here = (uintptr_t)names[0];
        found = file && *rest == '-' && start <= here && here < strtoumax(rest + 1, NULL, 16);
        if (found)
            memmove(path, file, strlen(file) + 1);
    }
    fclose(maps);
    return found;
#else
    Dl_info info;
    return dladdr(names, &info) && realpath(info.dli_fname, path);
#endif
}

static bool find_plugin(gk_backend_id id, char path[PATH_MAX]) {
    static const char *const places[] = {"", "/../lib/ggkit"};
    char folder[PATH_MAX];
    if (!own_path(folder))
        return false;
    *strrchr(folder, '/') = '\0';
    for (size_t i = 0; i < GK_COUNT(places); i++)
        if (snprintf(path, PATH_MAX, "%s%s/ggkit-%s.so", folder, places[i], names[id]) < PATH_MAX &&
            access(path, F_OK) == 0)
            return true;
    return false;
}

static gk_status load_plugin(gk_backend_id id, const gk_backend **out, gk_error *err) {
    char path[PATH_MAX];
    if (!find_plugin(id, path))
        return gk_fail(err, GK_ERR_DEVICE, "ggkit-%s.so is not installed", names[id]);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "ggkit-%s.so does not load: %s", names[id], dlerror());
    const gk_backend *(*entry)(void) = (const gk_backend *(*)(void))dlsym(library, "gk_plugin_backend");
    *out = entry ? entry() : NULL;
    if (!*out || (*out)->abi != GK_BACKEND_ABI)
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s is not from this version of ggkit; rebuild it", path);
    return GK_OK;
}

bool gk_backend_is_installed(gk_backend_id id) {
    char path[PATH_MAX];
    return id < GK_BACKEND_CUDA || find_plugin(id, path);
}

static int find_targets(gk_backend_id id, gk_target targets[GK_MAX_DEVICES], gk_error *err) {
    const gk_backend *backend = id == GK_BACKEND_CPU ? &gk_cpu_backend : &gk_scalar_backend;
    if (id >= GK_BACKEND_CUDA && load_plugin(id, &backend, err) != GK_OK)
        return 0;
    gk_device devices[GK_MAX_DEVICES] = {0};
    int count = backend->list_devices(devices, GK_MAX_DEVICES, err);
    for (int i = 0; i < count; i++)
        targets[i] = (gk_target){backend, i, devices[i]};
    return count;
}

static gk_target measured(gk_target target, bool wanted) {
    if (target.backend->free_memory)
        target.device.free_memory = target.backend->free_memory(target.index, wanted);
    return target;
}

int gk_list_devices(gk_backend_id id, gk_target targets[GK_MAX_DEVICES], gk_error *err) {
    int count = find_targets(id, targets, err);
    for (int i = 0; i < count; i++)
        targets[i] = measured(targets[i], false);
    return count;
}

/* Back ends list their better devices first. */
static int first_hardware(const gk_target *targets, int count) {
    for (int i = 0; i < count; i++)
        if (!targets[i].device.is_software)
            return i;
    return -1;
}

gk_status gk_find_device(const char *name, gk_target *out, gk_error *err) {
    if (strcasecmp(name, "none") == 0) /* llama.cpp's word for it. */
        name = names[GK_BACKEND_CPU];
    for (gk_backend_id id = 0; id < GK_BACKEND_COUNT; id++) {
        if (strncasecmp(name, names[id], strlen(names[id])) != 0)
            continue;
        gk_target targets[GK_MAX_DEVICES];
        gk_error why = {0};
        int count = find_targets(id, targets, &why);
        if (count == 0)
            return gk_fail(err, GK_ERR_DEVICE, "cannot use device %s: %s; list the devices", name, why.message);
        int chosen = strcasecmp(name, names[id]) == 0 ? GK_MAX(first_hardware(targets, count), 0) : -1;
        for (int i = 0; i < count; i++)
            if (strcasecmp(name, targets[i].device.name) == 0)
                chosen = i;
        if (chosen >= 0) {
            *out = measured(targets[chosen], true);
            return GK_OK;
        }
    }
    return gk_fail(err, GK_ERR_ARGUMENT, "there is no device called %s; list the devices", name);
}

gk_status gk_find_gpu(gk_target *out, gk_error *err) {
    gk_error reasons = {0};
    for (gk_backend_id id = GK_BACKEND_CUDA; id < GK_BACKEND_COUNT; id++) {
        gk_target targets[GK_MAX_DEVICES];
        gk_error why = {0};
        int count = find_targets(id, targets, &why), chosen = first_hardware(targets, count);
        if (chosen >= 0) {
            *out = measured(targets[chosen], true);
            return GK_OK;
        }
        if (count > 0)
            gk_error_set(&why, GK_ERR_DEVICE, "%s is software, used only when named", targets[0].device.name);
        gk_error_set(&reasons, GK_ERR_DEVICE, "%s%s%s", reasons.message, reasons.message[0] ? "; " : "", why.message);
    }
    return gk_fail(err, GK_ERR_DEVICE, "no usable GPU (%s)", reasons.message);
}

size_t gk_devices(gk_device *devices, size_t capacity) {
    size_t count = 0;
    for (gk_backend_id id = 0; id < GK_BACKEND_COUNT; id++) {
        gk_target targets[GK_MAX_DEVICES];
        gk_error why;
        for (int i = 0, found = gk_list_devices(id, targets, &why); i < found; i++, count++)
            if (count < capacity)
                devices[count] = targets[i].device;
    }
    return count;
}
