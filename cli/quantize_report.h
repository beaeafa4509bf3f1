/* What `ggkit quantize` prints. */
#ifndef GK_CLI_QUANTIZE_REPORT_H
#define GK_CLI_QUANTIZE_REPORT_H

#include "quantize/choose.h"

/* `output` is the file written, or NULL after a dry run. Returns the exit status. */
int cli_quantize_report(gk_plan *plan, const gk_choice *choices, const char *output, bool json);

#endif
