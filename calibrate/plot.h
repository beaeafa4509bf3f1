/* A chart of what models lose against their size. */
#ifndef GK_CALIBRATE_PLOT_H
#define GK_CALIBRATE_PLOT_H

#include "base/buf.h"
#include "base/source.h"

typedef struct gk_point {
    const char *path;
    double bytes, divergence;
} gk_point;

/* Appends SVG, in which the models of each folder make a line. Sorts the points. */
void gk_plot_divergence(gk_buf *svg, const char *base, const char *text, gk_point *points, int count);

#endif
