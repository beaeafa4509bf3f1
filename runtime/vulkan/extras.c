/* Asking a device about its extensions. Headers older than cooperative matrices build a plug-in without them. */
#include "runtime/vulkan/extras.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/vulkan/kernels.h"

enum { MAX_EXTENSIONS = 512, MAX_SHAPES = 128 };

bool gk_vk_has_extension(VkPhysicalDevice physical, const char *name) {
    uint32_t count = MAX_EXTENSIONS;
    VkExtensionProperties *list = malloc(count * sizeof *list);
    bool found = false;
    if (list && (physical ? vkEnumerateDeviceExtensionProperties(physical, NULL, &count, list)
                          : vkEnumerateInstanceExtensionProperties(NULL, &count, list)) >= VK_SUCCESS)
        for (uint32_t i = 0; i < count; i++)
            found |= strcmp(list[i].extensionName, name) == 0;
    free(list);
    return found;
}

static void add(gk_vk_extras *extras, const char *name, void *features, VkStructureType type) {
    VkBaseOutStructure link = {type, extras->features};
    extras->names[extras->count++] = name;
    extras->features = memcpy(features, &link, sizeof link);
}

static void ask_for(gk_vk_extras *extras, bool dot, bool matrices) {
    *extras = (gk_vk_extras){.dot.shaderIntegerDotProduct = VK_TRUE};
    if (dot)
        add(extras, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME, &extras->dot,
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES_KHR);
    if (!matrices)
        return;
#ifdef VK_KHR_cooperative_matrix
    extras->matrices.cooperativeMatrix = extras->memory_model.vulkanMemoryModel = extras->halves.shaderFloat16 =
        extras->subgroups.subgroupSizeControl = extras->subgroups.computeFullSubgroups = VK_TRUE;
    add(extras, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME, &extras->matrices,
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR);
    add(extras, VK_KHR_VULKAN_MEMORY_MODEL_EXTENSION_NAME, &extras->memory_model,
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES);
    add(extras, VK_KHR_SHADER_FLOAT16_INT8_EXTENSION_NAME, &extras->halves,
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES);
    add(extras, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME, &extras->subgroups,
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES);
#endif
}

void gk_vk_enable_extras(const gk_vk_device *device, gk_vk_extras *extras) {
    ask_for(extras, device->limits.dot, device->limits.matrices);
}

/* False if an extension is missing. Otherwise each feature now says whether the device has it. */
static bool query_features(VkPhysicalDevice physical, gk_vk_extras *extras) {
    for (uint32_t i = 0; i < extras->count; i++)
        if (!gk_vk_has_extension(physical, extras->names[i]))
            return false;
    vkGetPhysicalDeviceFeatures2(
        physical,
        &(VkPhysicalDeviceFeatures2){.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = extras->features});
    return true;
}

static void query_properties(VkPhysicalDevice physical, void *properties) {
    vkGetPhysicalDeviceProperties2(
        physical,
        &(VkPhysicalDeviceProperties2){.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = properties});
}

/* The software device is there to be tested on, so it takes them though they are no faster. */
static bool has_fast_dot(VkPhysicalDevice physical, const gk_vk_device *device) {
    VkPhysicalDeviceShaderIntegerDotProductPropertiesKHR properties = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES_KHR};
    gk_vk_extras extras;
    ask_for(&extras, true, false);
    if (!gk_vk_has_shader(GK_VK_MATVEC_DOT) || !query_features(physical, &extras) ||
        !extras.dot.shaderIntegerDotProduct)
        return false;
    query_properties(physical, &properties);
    return properties.integerDotProduct4x8BitPackedSignedAccelerated || gk_vk_is_software(device);
}

#ifdef VK_KHR_cooperative_matrix
/* The side of the largest square, up to 16, that multiplies F16 into F32. 0 if there is none. */
static uint32_t find_side(VkInstance instance, VkPhysicalDevice physical) {
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)vkGetInstanceProcAddr(
            instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR shapes[MAX_SHAPES];
    uint32_t count = MAX_SHAPES, side = 0;
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    if (!list || list(physical, &count, shapes) < VK_SUCCESS)
        return 0;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++)
        if ((s->MSize == 8 || s->MSize == 16) && s->NSize == s->MSize && s->KSize == s->MSize &&
            s->scope == VK_SCOPE_SUBGROUP_KHR && !s->saturatingAccumulation &&
            s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
            s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == VK_COMPONENT_TYPE_FLOAT32_KHR)
            side = GK_MAX(side, s->MSize);
    return side;
}

static bool find_matrices(VkInstance instance, VkPhysicalDevice physical, gk_vk_device *device) {
    VkPhysicalDeviceSubgroupSizeControlProperties sizes = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
    VkPhysicalDeviceSubgroupProperties subgroups = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES,
                                                    .pNext = &sizes};
    const VkFlags operations = VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    gk_vk_extras extras;
    ask_for(&extras, false, true);
    if (!gk_vk_has_shader(GK_VK_MATMUL_COOPERATIVE) || !query_features(physical, &extras) ||
        !extras.matrices.cooperativeMatrix || !extras.memory_model.vulkanMemoryModel || !extras.halves.shaderFloat16 ||
        !extras.subgroups.subgroupSizeControl || !extras.subgroups.computeFullSubgroups)
        return false;
    query_properties(physical, &subgroups);
    device->subgroup = GK_MIN(GK_MAX(32, sizes.minSubgroupSize), sizes.maxSubgroupSize);
    device->matrix_side = find_side(instance, physical);
    return (subgroups.supportedOperations & operations) == operations &&
           sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT && device->matrix_side > 0 &&
           device->subgroup >= device->matrix_side && device->subgroup <= 4 * device->matrix_side;
}
#else
static bool find_matrices(VkInstance instance, VkPhysicalDevice physical, gk_vk_device *device) {
    (void)instance, (void)physical, (void)device;
    return false;
}
#endif

static uint32_t count_processors(VkPhysicalDevice physical, const gk_vk_device *device) {
    VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
    VkPhysicalDeviceShaderCoreProperties2AMD amd = {.sType =
                                                        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
    if (gk_vk_has_extension(physical, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME))
        query_properties(physical, &nvidia);
    if (gk_vk_has_extension(physical, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME))
        query_properties(physical, &amd);
    uint32_t told = GK_MAX(nvidia.shaderSMCount, amd.activeComputeUnitCount);
    bool discrete = device->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    return told ? told : discrete ? 32 : gk_vk_is_software(device) ? 0 : 8;
}

void gk_vk_find_extras(VkInstance instance, VkPhysicalDevice physical, gk_vk_device *device) {
    device->limits.dot = has_fast_dot(physical, device);
    device->limits.matrices = find_matrices(instance, physical, device);
    device->processors = count_processors(physical, device);
}
