/* The sampling that a model's file asks for, under general.sampling. */
#ifndef GK_TEXT_SAMPLING_KEYS_H
#define GK_TEXT_SAMPLING_KEYS_H

#include "base/buf.h"
#include "ggkit_text.h"

/* Whether the user has set the option that this flag of `ggkit run` stands for. */
typedef bool gk_flag_test(const void *state, const char *flag);

/* As gk_sampler_options_read, but leaves alone the options that `is_given`. The settings that it takes are appended to
 * `taken` as flags, and the keys that it does not know to `unknown`. Those three may be NULL. */
gk_status gk_sampling_keys_read(const gk_file *file, gk_flag_test *is_given, const void *state,
                                gk_sampler_options *options, gk_buf *taken, gk_buf *unknown, gk_error *err);

#endif
