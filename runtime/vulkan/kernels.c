/* Making pipelines, and keeping the driver's compiled code in the user's cache folder. */
#include "runtime/vulkan/kernels.h"

#include <stdlib.h>
#include <sys/stat.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/source.h"
#include "base/str.h"
#include "format/outfile.h"

#include "ggkit-shaders.h" /* Made by the build: NAME_code[] and HAS_NAME for each NAME.comp that it compiled. */

_Static_assert(sizeof(gk_vk_args) <= 128, "Vulkan promises no more push constants");

#define CODE(name) name##_code, sizeof name##_code

static const struct {
    const uint32_t *code;
    size_t size;
    unsigned written;
    bool is_cooperative;
} shaders[] = {
    [GK_VK_EMBED] = {CODE(embed), 1 << 2},
    [GK_VK_MATVEC] = {CODE(matvec), 1 << 2},
    [GK_VK_PREPARE] = {CODE(prepare), 1 << 2},
    [GK_VK_SORT] = {CODE(sort), 1 << 1},
    [GK_VK_MATMUL4] = {CODE(matmul4), 1 << 2},
    [GK_VK_MATMUL8] = {CODE(matmul8), 1 << 2},
    [GK_VK_MAP] = {CODE(map), 1 << 2},
    [GK_VK_ROUTE] = {CODE(route), 1 << 2},
    [GK_VK_MIX] = {CODE(mix), 1 << 2},
    [GK_VK_APPEND] = {CODE(append), 1 << 0},
    [GK_VK_ATTEND] = {CODE(attend), 1 << 0 | 7 << 4},
    [GK_VK_ATTEND_SMALL] = {CODE(attend_small), 1 << 0 | 7 << 4},
    [GK_VK_CONVOLVE] = {CODE(convolve), 1 << 0 | 1 << 3},
    [GK_VK_SCAN] = {CODE(scan), 1 << 0 | 1 << 4},
    [GK_VK_SCORE] = {CODE(score), 1 << 1},
#ifdef HAS_matvec_dot
    [GK_VK_MATVEC_DOT] = {CODE(matvec_dot), 1 << 2},
#endif
#ifdef HAS_matmul_cooperative
    [GK_VK_MATMUL_COOPERATIVE] = {CODE(matmul_cooperative), 1 << 2, true},
    [GK_VK_ATTEND_COOPERATIVE] = {CODE(attend_cooperative), 1 << 4, true},
#endif
};

bool gk_vk_has_shader(gk_vk_shader shader) {
    return shaders[shader].code != NULL;
}

unsigned gk_vk_written(gk_vk_shader shader) {
    return shaders[shader].written;
}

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
    if (device->kernels->has_news)
        write_cache(&arena, device);
    device->kernels->has_news = false;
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

VkResult gk_vk_kernels_create(gk_vk_device *device) {
    device->kernels = calloc(1, sizeof *device->kernels);
    VkResult result = device->kernels ? create_layout(device->handle, device->kernels) : VK_ERROR_OUT_OF_HOST_MEMORY;
    return result != VK_SUCCESS ? result : create_cache(device, device->kernels);
}

void gk_vk_kernels_destroy(gk_vk_device *device) {
    gk_vk_kernels *kernels = device->kernels;
    if (!kernels)
        return;
    for (gk_vk_made *made = kernels->made, *next; made; made = next) {
        next = made->next;
        vkDestroyPipeline(device->handle, made->pipeline, NULL);
        free(made);
    }
    vkDestroyPipelineCache(device->handle, kernels->cache, NULL);
    vkDestroyPipelineLayout(device->handle, kernels->layout, NULL);
    vkDestroyDescriptorSetLayout(device->handle, kernels->bindings, NULL);
    free(kernels);
    device->kernels = NULL;
}

/* The software device takes far longer to compile a load than to run it, so it is told to unroll only those loops that
 * ask for it. */
static void keep_loops_rolled(uint32_t *code, size_t words) {
    enum { HEADER = 5, OP_LOOP_MERGE = 246, CONTROL = 3, DONT_UNROLL = 2 };
    for (size_t at = HEADER; at < words; at += code[at] >> 16)
        if ((code[at] & 0xffff) == OP_LOOP_MERGE && code[at + CONTROL] == 0)
            code[at + CONTROL] = DONT_UNROLL;
}

static VkResult create_module(const gk_vk_device *device, gk_vk_shader shader, VkShaderModule *out) {
    size_t size = shaders[shader].size;
    uint32_t *code = malloc(size);
    if (!code)
        return VK_ERROR_OUT_OF_HOST_MEMORY;
    memcpy(code, shaders[shader].code, size);
    if (gk_vk_is_software(device))
        keep_loops_rolled(code, size / sizeof *code);
    VkShaderModuleCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = size, .pCode = code};
    VkResult result = vkCreateShaderModule(device->handle, &info, NULL, out);
    free(code);
    return result;
}

static VkResult compile(const gk_vk_device *device, const gk_vk_kernel *kernel, VkPipeline *out) {
    VkShaderModule module;
    VkResult result = create_module(device, kernel->shader, &module);
    if (result != VK_SUCCESS)
        return result;
    uint32_t values[16] = {[13] = device->matrix_side, device->subgroup, kernel->constants[0]};
    memcpy(values, kernel->constants, sizeof kernel->constants);
    VkSpecializationMapEntry entries[GK_COUNT(values)];
    for (uint32_t i = 0; i < GK_COUNT(entries); i++)
        entries[i] = (VkSpecializationMapEntry){i, i * (uint32_t)sizeof(uint32_t), sizeof(uint32_t)};
    VkSpecializationInfo constants = {
        .mapEntryCount = GK_COUNT(entries), .pMapEntries = entries, .dataSize = sizeof values, .pData = values};
    VkComputePipelineCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                  .module = module,
                                                  .pName = "main",
                                                  .pSpecializationInfo = &constants},
                                        .layout = device->kernels->layout};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfoEXT subgroup = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO_EXT,
        .requiredSubgroupSize = device->subgroup};
    if (shaders[kernel->shader].is_cooperative) {
        info.stage.pNext = &subgroup;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT;
    }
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
    device->kernels->has_news = true;
    return VK_SUCCESS;
}

VkResult gk_vk_pipeline(gk_vk_device *device, const gk_vk_kernel *kernel, VkPipeline *out) {
    pthread_mutex_lock(&device->lock);
    VkResult result = find_or_compile(device, kernel, out);
    pthread_mutex_unlock(&device->lock);
    return result;
}
