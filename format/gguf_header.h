/* The header of one GGUF file, from bytes and to bytes. */
#ifndef GK_FORMAT_GGUF_HEADER_H
#define GK_FORMAT_GGUF_HEADER_H

#include "format/gguf.h"

/* Fills an empty plan from a file with the GGUF magic. Tensor offsets count from the start of the file; whether the
 * data is all there is not checked. */
gk_status gk_gguf_parse_header(gk_plan *plan, const gk_source *source, const gk_gguf_options *options, gk_error *err);

void gk_gguf_put_entry(gk_buf *out, const gk_entry *entry);

/* Version 3, with the tensors packed in order, and without the padding that follows it. */
void gk_gguf_put_header(gk_buf *out, const gk_entry *entries, size_t entry_count, const gk_tensor *tensors,
                        size_t tensor_count);

#endif
