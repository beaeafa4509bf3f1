/* Temporary: choices that are being measured. */
#ifndef GK_RUNTIME_VULKAN_TUNE_H
#define GK_RUNTIME_VULKAN_TUNE_H
#include <stdint.h>
#include <stdlib.h>
static inline uint32_t tune(const char *name, uint64_t otherwise) {
    const char *text = getenv(name);
    return (uint32_t)(text ? strtoul(text, NULL, 10) : otherwise);
}
#endif
