/* Looking for signs of damage in stored weights, at the speed of reading them. */
#ifndef GK_FORMAT_VALUES_H
#define GK_FORMAT_VALUES_H

#include "format/types.h"

typedef enum gk_row_state {
    GK_ROW_SOUND,
    GK_ROW_ZERO,
    GK_ROW_NOT_FINITE,
} gk_row_state;

/* Whether a NaN or an infinity can be found in this type. In others, only a row of zero bytes is noticed. */
bool gk_type_shows_values(const gk_type *type);

/* `row` holds `len` weights, little-endian and aligned to two bytes. */
gk_row_state gk_row_inspect(const gk_type *type, const void *row, int64_t len);

#endif
