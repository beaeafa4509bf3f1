/* Finding Vulkan devices, working out their limits, and opening them. */
#include "runtime/vulkan/device.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#ifdef __linux__
#include <link.h>
#endif

#include "base/str.h"
#include "runtime/vulkan/extras.h"
#include "runtime/vulkan/kernels.h"

/* Spelled out, since headers that are old or without beta extensions lack them. */
#define PORTABILITY_ENUMERATION "VK_KHR_portability_enumeration"
#define PORTABILITY_SUBSET "VK_KHR_portability_subset"
enum { ENUMERATE_PORTABILITY = 1 };

enum { MAX_DEVICES = 16, MAX_FAMILIES = 16 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* For all of these, and for each device's users. */
static gk_vk_device devices[MAX_DEVICES];
static int device_count = -1;
static gk_error why_none;
static VkInstance instance;
static VkPhysicalDevice physicals[MAX_DEVICES];
static uint32_t physical_count;
static int instance_users;

static VkDeviceSize heap_size(const gk_vk_device *device, int type) {
    return device->memory.memoryHeaps[device->memory.memoryTypes[type].heapIndex].size;
}

int gk_vk_memory_type(const gk_vk_device *device, gk_vk_place place, uint32_t allowed) {
    const VkFlags local = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, cached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
                  mappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkFlags needed = place == GK_VK_ON_HOST || device->limits.unified ? mappable : local;
    int best = -1;
    uint64_t best_rank = 0;
    for (int type = 0; type < (int)device->memory.memoryTypeCount; type++) {
        VkFlags flags = device->memory.memoryTypes[type].propertyFlags;
        if (!(allowed >> type & 1) || (flags & needed) != needed || flags & ~(local | mappable | cached))
            continue;
        /* Size comes first for the device: the heap that an integrated GPU calls local may be a small carve-out. */
        uint64_t rank = place == GK_VK_ON_HOST ? flags & cached : heap_size(device, type) + (flags & local);
        if (best < 0 || rank > best_rank) {
            best = type;
            best_rank = rank;
        }
    }
    return best;
}

/* "64K" and the like. */
static bool parse_amount(const char *text, const char **end, uint64_t *out) {
    static const char units[] = "KMGkmg";
    char *rest;
    double amount = strtod(text, &rest);
    const char *unit = *rest ? strchr(units, *rest) : NULL;
    if (unit)
        amount *= 1 << 10 * ((unit - units) % 3 + 1);
    *end = rest + (unit != NULL);
    if (rest == text || !(amount >= 0))
        return false;
    *out = (uint64_t)GK_MIN(amount, 0x1p62);
    return true;
}

static gk_status lower_limits(gk_vk_limits *limits, const char *text, gk_error *err) {
    const struct {
        const char *name;
        uint64_t *value, least;
    } known[] = {
        {"buffer=", &limits->buffer, 16 << 10},
        {"shared=", &limits->shared, 16 << 10},
        {"threads=", &limits->threads, 128},
        {"work=", &limits->work, 1 << 10},
        {"memory=", &limits->memory, 1 << 10},
        {"unified=", &limits->unified, 0},
        {"dot=", &limits->dot, 0},
        {"matrices=", &limits->matrices, 0},
    };
    while (*(text += strspn(text, ", \t\r\n"))) {
        const char *item = text;
        size_t i = 0;
        while (i < GK_COUNT(known) && strncasecmp(item, known[i].name, strlen(known[i].name)) != 0)
            i++;
        uint64_t amount;
        if (i == GK_COUNT(known) || !parse_amount(item + strlen(known[i].name), &text, &amount) ||
            amount < known[i].least)
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "GGKIT_VULKAN_LIMITS makes no sense at \"%.40s\"; its lowest settings are "
                           "buffer=16K,shared=16K,threads=128,work=1K,memory=1K,unified=0,dot=0,matrices=0",
                           item);
        *known[i].value = GK_MIN(*known[i].value, amount);
    }
    return GK_OK;
}

static bool is_mobile(uint32_t vendor) {
    enum { IMAGINATION = 0x1010, ARM = 0x13b5, BROADCOM = 0x14e4, QUALCOMM = 0x5143 };
    return vendor == IMAGINATION || vendor == ARM || vendor == BROADCOM || vendor == QUALCOMM;
}

static gk_status find_limits(gk_vk_device *device, gk_error *err) {
    VkPhysicalDeviceMaintenance3Properties more = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES};
    VkPhysicalDeviceProperties2 query = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &more};
    vkGetPhysicalDeviceProperties2(physicals[device->index], &query);
    const VkPhysicalDeviceLimits *own = &device->properties.limits;
    bool discrete = device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    device->is_mobile = is_mobile(device->properties.vendorID);
    device->limits = (gk_vk_limits){
        .buffer = GK_MIN(GK_MIN(own->maxStorageBufferRange, more.maxMemoryAllocationSize), 1u << 30),
        .shared = own->maxComputeSharedMemorySize,
        .threads = GK_MIN(own->maxComputeWorkGroupInvocations, own->maxComputeWorkGroupSize[0]),
        /* Meant to take a tenth of a second on a slow device of each kind. Watchdogs allow a second or two. */
        .work = (discrete            ? 32ull
                 : device->is_mobile ? 2ull
                                     : 8ull)
                << 30,
        .memory = UINT64_MAX,
        .unified = device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU || gk_vk_is_software(device),
    };
    gk_vk_find_extras(instance, physicals[device->index], device);
    const char *lower = getenv("GGKIT_VULKAN_LIMITS");
    GK_TRY(lower_limits(&device->limits, lower ? lower : "", err));
    if (device->limits.shared < 32 << 10 || device->limits.threads < 256)
        device->limits.dot = device->limits.matrices = 0;
    return GK_OK;
}

/* Prefers a queue that the display does not wait in. */
static bool find_queue_family(gk_vk_device *device) {
    VkQueueFamilyProperties families[MAX_FAMILIES];
    uint32_t count;
    vkGetPhysicalDeviceQueueFamilyProperties(physicals[device->index], &count, NULL);
    count = GK_MIN(count, MAX_FAMILIES);
    vkGetPhysicalDeviceQueueFamilyProperties(physicals[device->index], &count, families);
    bool found = false;
    for (uint32_t i = 0; i < count; i++) {
        VkQueueFlags flags = families[i].queueFlags;
        if (flags & VK_QUEUE_COMPUTE_BIT && (!found || !(flags & VK_QUEUE_GRAPHICS_BIT))) {
            device->queue_family = i;
            found = true;
        }
    }
    return found;
}

static gk_status add_device(uint32_t index, gk_error *err) {
    VkPhysicalDevice physical = physicals[index];
    gk_vk_device *device = &devices[device_count];
    device->index = index;
    vkGetPhysicalDeviceProperties(physical, &device->properties);
    vkGetPhysicalDeviceMemoryProperties(physical, &device->memory);
    if (device->properties.apiVersion < VK_API_VERSION_1_1 || !find_queue_family(device))
        return gk_fail(err, GK_ERR_DEVICE, "%s lacks Vulkan 1.1 compute", device->properties.deviceName);
    GK_TRY(find_limits(device, err));
    if (pthread_mutex_init(&device->lock, NULL) != 0)
        return gk_fail_memory(err);
    snprintf(device->name, sizeof device->name, "vulkan%d", device_count++);
    return GK_OK;
}

#ifdef __linux__
typedef struct {
    size_t count, wanted;
    const char *name;
} library_search;

static int visit_library(struct dl_phdr_info *library, size_t size, void *state) {
    library_search *search = state;
    (void)size;
    if (search->count++ == search->wanted)
        search->name = library->dlpi_name;
    return 0;
}

/* Keeps the libraries from number `first` on loaded for good, and returns how many the process has. The loader would
 * unload the drivers with each instance, which is slow to undo, and Mesa's leaks when it goes. */
static size_t keep_libraries(size_t first) {
    for (;; first++) {
        library_search search = {.wanted = first};
        dl_iterate_phdr(visit_library, &search);
        if (!search.name)
            return search.count;
        dlopen(search.name, RTLD_LAZY | RTLD_NOLOAD);
    }
}
#else
static size_t keep_libraries(size_t first) {
    return first;
}
#endif

static void release_instance(void) {
    if (--instance_users == 0) {
        vkDestroyInstance(instance, NULL);
        instance = VK_NULL_HANDLE;
    }
}

/* Release it whatever the result. */
static VkResult hold_instance(void) {
    if (instance_users++ > 0)
        return VK_SUCCESS;
    size_t libraries = keep_libraries(SIZE_MAX);
    const char *portability = PORTABILITY_ENUMERATION; /* Without it, the loader hides MoltenVK. */
    bool portable = gk_vk_has_extension(NULL, portability);
    VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "ggkit", .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .flags = portable ? ENUMERATE_PORTABILITY : 0,
                                 .pApplicationInfo = &application,
                                 .enabledExtensionCount = portable,
                                 .ppEnabledExtensionNames = &portability};
    VkInstance created;
    VkResult result = vkCreateInstance(&info, NULL, &created);
    if (result != VK_SUCCESS)
        return result;
    instance = created;
    physical_count = MAX_DEVICES;
    result = vkEnumeratePhysicalDevices(instance, &physical_count, physicals);
    keep_libraries(libraries);
    return result == VK_INCOMPLETE ? VK_SUCCESS : result;
}

/* Whether the instance has the device where the first one did. */
static bool is_still_there(const gk_vk_device *device) {
    VkPhysicalDeviceProperties now;
    if (device->index >= physical_count)
        return false;
    vkGetPhysicalDeviceProperties(physicals[device->index], &now);
    return now.deviceID == device->properties.deviceID && now.driverVersion == device->properties.driverVersion;
}

static void find_devices(VkResult result) {
    device_count = 0;
    gk_error_set(&why_none, GK_ERR_DEVICE, "no Vulkan driver offers a device (result %d)", result);
    static const VkPhysicalDeviceType best_first[] = {
        VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
        VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER, VK_PHYSICAL_DEVICE_TYPE_CPU};
    for (size_t kind = 0; kind < GK_COUNT(best_first) && result == VK_SUCCESS; kind++) {
        for (uint32_t i = 0; i < physical_count; i++) {
            VkPhysicalDeviceProperties properties;
            vkGetPhysicalDeviceProperties(physicals[i], &properties);
            if (properties.deviceType == best_first[kind])
                add_device(i, &why_none);
        }
    }
}

static uint64_t free_memory(const gk_vk_device *device, int type) {
    if (!gk_vk_has_extension(physicals[device->index], VK_EXT_MEMORY_BUDGET_EXTENSION_NAME))
        return heap_size(device, type);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 query = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                               .pNext = &budget};
    vkGetPhysicalDeviceMemoryProperties2(physicals[device->index], &query);
    uint32_t heap = device->memory.memoryTypes[type].heapIndex;
    return budget.heapBudget[heap] - GK_MIN(budget.heapUsage[heap], budget.heapBudget[heap]);
}

int gk_vk_list_devices(gk_device *list, int capacity, gk_error *err) {
    pthread_mutex_lock(&lock);
    VkResult result = hold_instance();
    if (device_count < 0)
        find_devices(result);
    if (device_count == 0)
        gk_error_set(err, why_none.status, "%s", why_none.message);
    int count = GK_MIN(device_count, capacity);
    for (int i = 0; i < count; i++) {
        const gk_vk_device *device = &devices[i];
        int type = gk_vk_memory_type(device, GK_VK_ON_DEVICE, UINT32_MAX); /* Vulkan promises one. */
        uint64_t available = result == VK_SUCCESS && is_still_there(device) ? free_memory(device, type) : 0;
        list[i] = (gk_device){.memory = GK_MIN(heap_size(device, type), device->limits.memory),
                              .free_memory = GK_MIN(available, device->limits.memory),
                              .is_gpu = true,
                              .is_software = gk_vk_is_software(device)};
        memcpy(list[i].name, device->name, sizeof list[i].name);
        snprintf(list[i].description, sizeof list[i].description, "%s", device->properties.deviceName);
    }
    release_instance();
    pthread_mutex_unlock(&lock);
    return count;
}

gk_vk_device *gk_vk_device_at(int index) {
    return &devices[index];
}

static VkResult create_device(gk_vk_device *device) {
    VkResult result = hold_instance();
    if (result != VK_SUCCESS || !is_still_there(device))
        return result != VK_SUCCESS ? result : VK_ERROR_INITIALIZATION_FAILED;
    gk_vk_extras extras;
    gk_vk_enable_extras(device, &extras);
    if (gk_vk_has_extension(physicals[device->index], PORTABILITY_SUBSET)) /* A device that offers it demands it. */
        extras.names[extras.count++] = PORTABILITY_SUBSET;
    VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = device->queue_family,
                                     .queueCount = 1,
                                     .pQueuePriorities = &(float){0.5f}};
    VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = extras.features,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = extras.count,
                               .ppEnabledExtensionNames = extras.names};
    VkDevice handle;
    result = vkCreateDevice(physicals[device->index], &info, NULL, &handle);
    if (result != VK_SUCCESS)
        return result;
    device->handle = handle;
    vkGetDeviceQueue(handle, device->queue_family, 0, &device->queue);
    return gk_vk_kernels_create(device);
}

static void destroy_device(gk_vk_device *device) {
    gk_vk_kernels_destroy(device);
    if (device->handle)
        vkDestroyDevice(device->handle, NULL);
    device->handle = VK_NULL_HANDLE;
    device->lost = false;
    release_instance();
}

static void close_device(void *object) {
    gk_vk_device *device = object;
    pthread_mutex_lock(&lock);
    if (--device->users == 0)
        destroy_device(device);
    pthread_mutex_unlock(&lock);
}

gk_status gk_vk_open(gk_vk_device *device, gk_arena *arena, gk_error *err) {
    uint32_t bindings = device->properties.limits.maxPerStageDescriptorStorageBuffers;
    if (bindings < GK_VK_BINDINGS)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it binds %u storage buffers, and attention needs %d; keep every layer on the CPU",
                       device->name, bindings, GK_VK_BINDINGS);
    pthread_mutex_lock(&lock);
    VkResult result = device->users > 0 ? VK_SUCCESS : create_device(device);
    gk_status status = gk_vk_check(device, result, "open the device", err);
    if (status == GK_OK)
        device->users++;
    else if (device->users == 0)
        destroy_device(device);
    pthread_mutex_unlock(&lock);
    return status != GK_OK || gk_arena_defer(arena, close_device, device) ? status : gk_fail_memory(err);
}

gk_status gk_vk_check(gk_vk_device *device, VkResult result, const char *action, gk_error *err) {
    if (result == VK_ERROR_DEVICE_LOST)
        device->lost = true;
    if (device->lost)
        return gk_fail(err, GK_ERR_DEVICE,
                       "%s: the device was lost; run again, and if it recurs, shorten its tasks with "
                       "GGKIT_VULKAN_LIMITS=work=256M or keep every layer on the CPU",
                       device->name);
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY)
        return gk_fail(err, GK_ERR_MEMORY, "%s: cannot %s: out of memory; use fewer GPU layers or less context",
                       device->name, action);
    if (result != VK_SUCCESS)
        return gk_fail(err, GK_ERR_DEVICE,
                       "%s: cannot %s: Vulkan result %d; update the driver or keep every layer on the CPU",
                       device->name, action, result);
    return GK_OK;
}
