/* Making pipelines, and keeping the driver's compiled code in the user's cache folder. */
#include "runtime/vulkan/kernels.h"

#include <stdlib.h>
#include <sys/stat.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/source.h"
#include "base/str.h"
#include "format/outfile.h"

#include "ggkit-shaders.h" /* Made by the build: NAME_code[] for each NAME.comp. */

static const struct {
    const uint32_t *code;
    size_t size;
} shaders[] = {
    [GK_VK_EMBED] = {embed_code, sizeof embed_code},       [GK_VK_NORM] = {norm_code, sizeof norm_code},
    [GK_VK_MATVEC] = {matvec_code, sizeof matvec_code},    [GK_VK_MATMUL4] = {matmul4_code, sizeof matmul4_code},
    [GK_VK_MATMUL8] = {matmul8_code, sizeof matmul8_code}, [GK_VK_APPEND] = {append_code, sizeof append_code},
    [GK_VK_ATTEND] = {attend_code, sizeof attend_code},    [GK_VK_MERGE] = {merge_code, sizeof merge_code},
    [GK_VK_SCORE] = {score_code, sizeof score_code},
};

typedef struct gk_vk_made {
    gk_vk_kernel kernel;
    VkPipeline pipeline;
    struct gk_vk_made *next;
} gk_vk_made;

/* The file is the driver's bytes and then their hash, since drivers have been known to crash on damaged ones. */
typedef uint64_t cache_hash;

/* NULL if the user has no home. Makes the folders on the way if `creates`. */
static const char *cache_path(gk_arena *arena, const gk_vk_device *device, bool creates) {
    const char *base = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (!base || *base != '/')
        base = home && *home == '/' ? gk_arena_printf(arena, "%s/.cache", home).ptr : NULL;
    if (!base)
        return NULL;
    const char *folder = gk_arena_printf(arena, "%s/ggkit", base).ptr;
    if (creates) {
        mkdir(base, 0700);
        mkdir(folder, 0700);
    }
    gk_str path =
        gk_arena_printf(arena, "%s/vulkan-%04x-%04x", folder, device->properties.vendorID, device->properties.deviceID);
    return arena->failed ? NULL : path.ptr;
}

/* Empty unless the file is whole and comes from this driver. */
static gk_str read_cache(gk_arena *arena, const gk_vk_device *device) {
    const char *path = cache_path(arena, device, false);
    const gk_source *file;
    VkPipelineCacheHeaderVersionOne header;
    cache_hash hash;
    if (!path || gk_source_open(arena, path, &file, NULL) != GK_OK || file->size < sizeof header + sizeof hash)
        return (gk_str){0};
    gk_str data = {(const char *)file->data, file->size - sizeof hash};
    memcpy(&header, data.ptr, sizeof header);
    memcpy(&hash, data.ptr + data.len, sizeof hash);
    bool ours = memcmp(header.pipelineCacheUUID, device->properties.pipelineCacheUUID, VK_UUID_SIZE) == 0;
    return ours && hash == XXH3_64bits(data.ptr, data.len) ? data : (gk_str){0};
}

static void write_cache(gk_arena *arena, gk_vk_device *device) {
    gk_vk_kernels *kernels = device->kernels;
    size_t size;
    if (vkGetPipelineCacheData(device->handle, kernels->cache, &size, NULL) != VK_SUCCESS)
        return;
    char *data = GK_NEW(arena, char, size + sizeof(cache_hash));
    if (!data || vkGetPipelineCacheData(device->handle, kernels->cache, &size, data) != VK_SUCCESS)
        return;
    cache_hash hash = XXH3_64bits(data, size);
    if (hash == kernels->saved_hash)
        return;
    kernels->saved_hash = hash;
    memcpy(data + size, &hash, sizeof hash);
    const char *path = cache_path(arena, device, true);
    if (path)
        gk_outfile_save(path, NULL, true, (gk_str){data, size + sizeof hash}, NULL);
}

void gk_vk_kernels_save(gk_vk_device *device) {
    gk_arena arena = {0};
    pthread_mutex_lock(&device->lock);
    write_cache(&arena, device);
    pthread_mutex_unlock(&device->lock);
    gk_arena_free(&arena);
}

static VkResult create_cache(const gk_vk_device *device, gk_vk_kernels *kernels) {
    gk_arena arena = {0};
    gk_str saved = read_cache(&arena, device);
    kernels->saved_hash = XXH3_64bits(saved.ptr, saved.len);
    VkPipelineCacheCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO, .initialDataSize = saved.len, .pInitialData = saved.ptr};
    VkResult result = vkCreatePipelineCache(device->handle, &info, NULL, &kernels->cache);
    gk_arena_free(&arena);
    return result;
}

static VkResult create_layout(VkDevice device, gk_vk_kernels *kernels) {
    VkDescriptorSetLayoutBinding bindings[GK_VK_BINDINGS];
    for (uint32_t i = 0; i < GK_VK_BINDINGS; i++)
        bindings[i] = (VkDescriptorSetLayoutBinding){.binding = i,
                                                     .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                                     .descriptorCount = 1,
                                                     .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
    VkDescriptorSetLayoutCreateInfo set = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                           .bindingCount = GK_VK_BINDINGS,
                                           .pBindings = bindings};
    VkPushConstantRange args = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(gk_vk_args)};
    VkPipelineLayoutCreateInfo layout = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                         .setLayoutCount = 1,
                                         .pSetLayouts = &kernels->bindings,
                                         .pushConstantRangeCount = 1,
                                         .pPushConstantRanges = &args};
    VkResult result = vkCreateDescriptorSetLayout(device, &set, NULL, &kernels->bindings);
    return result != VK_SUCCESS ? result : vkCreatePipelineLayout(device, &layout, NULL, &kernels->layout);
}

static VkResult create_kernels(gk_vk_device *device) {
    gk_vk_kernels *kernels = calloc(1, sizeof *kernels);
    VkResult result = kernels ? create_layout(device->handle, kernels) : VK_ERROR_OUT_OF_HOST_MEMORY;
    if (result == VK_SUCCESS)
        result = create_cache(device, kernels);
    if (result == VK_SUCCESS) {
        device->kernels = kernels;
    } else if (kernels) {
        vkDestroyPipelineLayout(device->handle, kernels->layout, NULL);
        vkDestroyDescriptorSetLayout(device->handle, kernels->bindings, NULL);
        free(kernels);
    }
    return result;
}

gk_status gk_vk_kernels_open(gk_vk_device *device, gk_error *err) {
    uint32_t bindings = device->properties.limits.maxPerStageDescriptorStorageBuffers;
    if (bindings < GK_VK_BINDINGS)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it binds %u storage buffers, and attention needs %d; keep every layer on the CPU",
                       device->name, bindings, GK_VK_BINDINGS);
    pthread_mutex_lock(&device->lock);
    VkResult result = device->kernels ? VK_SUCCESS : create_kernels(device);
    pthread_mutex_unlock(&device->lock);
    return gk_vk_check(device, result, "set up its shaders", err);
}

static VkResult compile(const gk_vk_device *device, const gk_vk_kernel *kernel, VkPipeline *out) {
    VkShaderModuleCreateInfo source = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                       .codeSize = shaders[kernel->shader].size,
                                       .pCode = shaders[kernel->shader].code};
    VkShaderModule module;
    VkResult result = vkCreateShaderModule(device->handle, &source, NULL, &module);
    if (result != VK_SUCCESS)
        return result;
    VkSpecializationMapEntry entries[GK_COUNT(kernel->constants)];
    for (uint32_t i = 0; i < GK_COUNT(entries); i++)
        entries[i] = (VkSpecializationMapEntry){i, i * (uint32_t)sizeof(uint32_t), sizeof(uint32_t)};
    VkSpecializationInfo constants = {.mapEntryCount = GK_COUNT(entries),
                                      .pMapEntries = entries,
                                      .dataSize = sizeof kernel->constants,
                                      .pData = kernel->constants};
    VkComputePipelineCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                  .module = module,
                                                  .pName = "main",
                                                  .pSpecializationInfo = &constants},
                                        .layout = device->kernels->layout};
    result = vkCreateComputePipelines(device->handle, device->kernels->cache, 1, &info, NULL, out);
    vkDestroyShaderModule(device->handle, module, NULL);
    return result;
}

static VkResult find_or_compile(gk_vk_device *device, const gk_vk_kernel *kernel, VkPipeline *out) {
    for (const gk_vk_made *made = device->kernels->made; made; made = made->next) {
        if (memcmp(&made->kernel, kernel, sizeof *kernel) == 0) {
            *out = made->pipeline;
            return VK_SUCCESS;
        }
    }
    gk_vk_made *made = malloc(sizeof *made);
    VkResult result = made ? compile(device, kernel, out) : VK_ERROR_OUT_OF_HOST_MEMORY;
    if (result != VK_SUCCESS) {
        free(made);
        return result;
    }
    *made = (gk_vk_made){*kernel, *out, device->kernels->made};
    device->kernels->made = made;
    return VK_SUCCESS;
}

gk_status gk_vk_pipeline(gk_vk_device *device, gk_vk_kernel kernel, VkPipeline *out, gk_error *err) {
    pthread_mutex_lock(&device->lock);
    VkResult result = find_or_compile(device, &kernel, out);
    pthread_mutex_unlock(&device->lock);
    return gk_vk_check(device, result, "compile a shader", err);
}
