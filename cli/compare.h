/* The parts of ggkit compare. */
#ifndef GK_CLI_COMPARE_H
#define GK_CLI_COMPARE_H

#include "cli/cli.h"

/* Lists how the metadata and tensors of each later plan differ from the first's. Returns the exit status. */
int cli_compare_files(const cli_args *args, gk_plan *const *plans, int count);

typedef struct cli_point {
    const char *path;
    double bytes, divergence;
} cli_point;

/* An SVG chart of divergence against size, in which the models of each folder make a line. Sorts the points. */
void cli_compare_plot(gk_buf *svg, const char *base, const char *text, cli_point *points, int count);

#endif
