/* Encoding as a stage of a plan. */
#ifndef GK_QUANTIZE_STAGE_H
#define GK_QUANTIZE_STAGE_H

#include "quantize/encode.h"
#include "quantize/imatrix.h"

/* Turns *tensor into a view of itself in `type`, which must fit its rows. If it has that type already, its bytes stay
 * as they are. Either way, reading fails at a NaN or infinite weight; and encoding fails with GK_ERR_LIMIT at one
 * beyond the type's range. `imatrix` may be NULL, and must outlast the view. Unless `error` is NULL, each read that
 * encodes adds to it. `path` is for messages. */
gk_status gk_tensor_encode(gk_arena *arena, gk_tensor *tensor, const gk_type *type, const gk_imatrix *imatrix,
                           const char *path, gk_encode_error *error, gk_error *err);

/* What was encoded, under the view's present name; or the tensor itself, if it is no such view. */
gk_tensor gk_tensor_unencoded(const gk_tensor *tensor);

/* Turns *tensor into a view that raises *peak to the size of each weight read that is beyond the range of `type`. It
 * too fails at a NaN or an infinity. */
gk_status gk_tensor_watch(gk_arena *arena, gk_tensor *tensor, const gk_type *type, const char *path, float *peak,
                          gk_error *err);

#endif
