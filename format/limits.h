/* The limits of spec/limits.md. Input past one is refused with GK_ERR_LIMIT before anything is allocated for it. */
#ifndef GK_FORMAT_LIMITS_H
#define GK_FORMAT_LIMITS_H

enum {
    GK_MAX_KEYS = 1 << 16,
    GK_MAX_TENSORS = 1 << 20,
    GK_MAX_ARRAY_ITEMS = 1 << 26,
    GK_MAX_TOKENS = 1 << 22,
    GK_MAX_STRING_BYTES = 64 << 20,
    GK_MAX_METADATA_BYTES = 1 << 30,
    GK_MAX_ARRAY_DEPTH = 8,
    GK_MAX_LAYERS = 4096,
    GK_MAX_HEAD_SIZE = 640,
    GK_MAX_JSON_BYTES = 256 << 20,
    GK_MAX_JSON_DEPTH = 128,
    GK_MAX_PICKLE_BYTES = 100 * 1000 * 1000,
    GK_MAX_TEMPLATE_BYTES = 1 << 20,
    GK_MAX_TENSOR_NAME = 63, /* In a file that we write. */
};

#endif
