/* How weights are arranged on the device. Blocks of 18 or 210 bytes cannot be read in aligned 16-byte chunks, which is
 * what a GPU reads best. So each is parted into a body of whole chunks and a rest, and a row is all its bodies and then
 * all its rests. A panel is GK_VK_PANEL rows, interleaved chunk by chunk. No byte changes, and only padding is added.
 */
#ifndef GK_RUNTIME_VULKAN_PANELS_H
#define GK_RUNTIME_VULKAN_PANELS_H

#include "runtime/backend.h"

enum { GK_VK_CHUNK = 16 };

/* Matrices of one type that are multiplied as one: each below the last, or two with their rows taken in turn. */
typedef struct gk_vk_stack {
    const gk_matrix *matrices;
    int count;
    bool alternates;
} gk_vk_stack;

bool gk_vk_has_decoder(const gk_type *type);

uint64_t gk_vk_stack_rows(const gk_vk_stack *stack);

/* The matrix that holds a row of the stack, and in *row which of its own that is. NULL past the end. */
const gk_matrix *gk_vk_stack_find(const gk_vk_stack *stack, uint64_t *row);

/* The chunks that the bodies of a row take, and the bytes of a whole panel. */
uint64_t gk_vk_body_chunks(const gk_matrix *matrix);
uint64_t gk_vk_panel_bytes(const gk_matrix *matrix);

/* `scratch` is as large as a panel. `dst` is written in order and never read, which suits uncached memory. */
void gk_vk_pack_panel(const gk_vk_stack *stack, uint64_t panel, uint8_t *scratch, uint8_t *dst);

#endif
