/* Encoding a tensor with the error feedback of quantize/band.h. The factors of a whole model would be larger than its
 * importance matrix, so a tensor's are made when its first rows are encoded and dropped after its last. */
#ifndef GK_QUANTIZE_FEEDBACK_H
#define GK_QUANTIZE_FEEDBACK_H

#include "quantize/encode.h"
#include "quantize/imatrix.h"

typedef struct gk_feedback gk_feedback;

/* Gives NULL if feedback cannot help: `type` has no blocks, or `inputs` has no correlations or saw too little text. */
gk_status gk_feedback_create(gk_arena *arena, const gk_tensor *tensor, const gk_type *type,
                             const gk_imatrix_entry *inputs, int64_t band, gk_feedback **out, gk_error *err);

/* Like gk_encode, for some of the tensor's rows, and adds to *error. Any thread may call this. The job may be for any
 * type that the same bands serve. */
gk_status gk_feedback_encode(gk_feedback *feedback, const gk_encode_job *job, gk_encode_error *error, gk_error *err);

#endif
