/* Calibration, as `ggkit imatrix` and `ggkit quantize --calibrate` share it. */
#ifndef GK_CLI_CALIBRATE_H
#define GK_CLI_CALIBRATE_H

#include "cli/cli.h"
#include "quantize/imatrix.h"

/* -c, --chunks, --band, --gradient-tokens, -ngl and --device. The command's other tables must have -t. */
extern const cli_option cli_calibrate_table[];

/* Runs `text` through the model that `plan` describes, which need not be a file yet. Sensitivities are needed only
 * to choose a mix. Free *out either way. */
gk_status cli_calibrate(const cli_args *args, const gk_plan *plan, const char *text, bool sensitivities,
                        gk_imatrix **out, gk_error *err);

#endif
