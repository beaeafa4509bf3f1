/* How weights are arranged on the device, in about as many bytes as the file has and with no value changed.
 *
 * A row is cut into units of 64 weights. A unit's words are its codes' low bits, their high bits, and its own scales.
 * Types with a codebook keep the file's fields instead. What a block of 256 shares is in a few more words, its supers.
 *
 * A panel is 16 rows. It has each unit in turn, then the supers, and then any scales and biases of the rows. The rows
 * are interleaved in chunks of four words, and singly in the words that are left over, so that neighbouring threads
 * read neighbouring memory. The padding is zeros. */
#ifndef GK_RUNTIME_VULKAN_PANELS_H
#define GK_RUNTIME_VULKAN_PANELS_H

#include "runtime/backend.h"

enum { GK_VK_CHUNK = 16 };

/* In the order of weights.glsl's specialization constants. */
typedef struct gk_vk_layout {
    uint32_t low_bits, high_bits; /* None for floats and codebooks. */
    uint32_t words, supers;
    uint32_t zero; /* The code that stands for 0. */
} gk_vk_layout;

/* NULL if the shaders cannot decode the type. */
const gk_vk_layout *gk_vk_layout_of(const gk_type *type);

/* Fills `dst` unless it is NULL, and returns its bytes: 0 for a type that needs no lookups. */
size_t gk_vk_codebook(const gk_type *type, uint8_t *dst);

/* Matrices of one type that are multiplied as one: each below the last, or two with their rows taken in turn. In a
 * stack, each choice has whole panels of its own. */
typedef struct gk_vk_bundle {
    const gk_matrix *matrices;
    int count;
    bool alternates;
} gk_vk_bundle;

/* Of one choice. */
uint64_t gk_vk_bundle_rows(const gk_vk_bundle *bundle);
uint64_t gk_vk_bundle_panels(const gk_vk_bundle *bundle);

/* The chunk of a panel at which its scales and biases begin, or 0 if it has none. */
uint64_t gk_vk_affine_at(const gk_vk_bundle *bundle);

uint64_t gk_vk_panel_bytes(const gk_vk_bundle *bundle);

/* `panel` counts through the whole stack. */
void gk_vk_pack_panel(const gk_vk_bundle *bundle, uint64_t panel, uint32_t *dst);

#endif
