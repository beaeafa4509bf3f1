/* Size goes across, and divergence up on a logarithmic scale. */
#include <math.h>
#include <stdlib.h>

#include "base/escape.h"
#include "base/str.h"
#include "calibrate/plot.h"

enum { WIDTH = 800, HEIGHT = 500, LEFT = 80, RIGHT = 740, TOP = 50, BOTTOM = 440, LINE_HEIGHT = 18 };

#define LEAST_DIVERGENCE 1e-6 /* Anything lower is rounding, and is drawn here. */

static const char *const colors[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b8860b", "#555555"};

typedef struct axes {
    double unit, left, right, tick; /* Sizes, in MiB or GiB. */
    double low, high;               /* Logarithms of divergence. */
} axes;

static void append_text(gk_buf *svg, gk_str text) {
    gk_buf safe = {0};
    gk_escape_terminal(&safe, text);
    for (size_t i = 0; i < safe.len; i++)
        if (strchr("<>&\"'", safe.data[i]))
            gk_buf_printf(svg, "&#%d;", safe.data[i]);
        else
            gk_buf_append(svg, &safe.data[i], 1);
    svg->failed |= safe.failed;
    gk_buf_free(&safe);
}

static gk_str folder_of(const gk_point *point) {
    return (gk_str){point->path, (size_t)(gk_path_name(point->path) - point->path)};
}

static int by_folder_and_size(const void *a, const void *b) {
    const gk_point *p = a, *q = b;
    int order = gk_str_compare(folder_of(p), folder_of(q));
    return order ? order : (p->bytes > q->bytes) - (p->bytes < q->bytes);
}

static double level_of(double divergence) {
    return log10(fmax(divergence, LEAST_DIVERGENCE));
}

/* The n-th of ..., 0.5, 1, 2, 5, 10, ..., where the 0th is 1. */
static double round_number(int n) {
    int decade = (int)floor(n / 3.0);
    return (const double[]){1, 2, 5}[n - 3 * decade] * pow(10, decade);
}

static axes fit_axes(const gk_point *points, int count) {
    axes a = {.left = INFINITY, .low = INFINITY, .high = -INFINITY};
    for (const gk_point *p = points; p < points + count; p++) {
        a.left = fmin(a.left, p->bytes), a.right = fmax(a.right, p->bytes);
        a.low = fmin(a.low, level_of(p->divergence) - 0.2), a.high = fmax(a.high, level_of(p->divergence) + 0.2);
    }
    a.unit = a.right < 0x1p31 ? 0x1p20 : 0x1p30;
    double margin = fmax(a.right - a.left, a.right / 10) / 20;
    a.left = (a.left - margin) / a.unit, a.right = (a.right + margin) / a.unit;
    a.tick = round_number((int)ceil(3 * log10((a.right - a.left) / 8)));
    return a;
}

static double x_of(const axes *a, double size) {
    return LEFT + (size - a->left) / (a->right - a->left) * (RIGHT - LEFT);
}

static double y_of(const axes *a, double divergence) {
    return BOTTOM - (level_of(divergence) - a->low) / (a->high - a->low) * (BOTTOM - TOP);
}

static void draw_axes(gk_buf *svg, const axes *a) {
    for (int n = (int)ceil(a->left / a->tick); n * a->tick <= a->right; n++) {
        double x = x_of(a, n * a->tick);
        gk_buf_printf(svg,
                      "<path d='M%.1f %dV%d' stroke='#e4e4e4'/><text x='%.1f' y='%d' text-anchor='middle'>%g</text>\n",
                      x, TOP, BOTTOM, x, BOTTOM + LINE_HEIGHT, n * a->tick);
    }
    for (int n = (int)ceil(3 * a->low + 0.1); log10(round_number(n)) <= a->high; n++) {
        double y = y_of(a, round_number(n));
        gk_buf_printf(svg,
                      "<path d='M%d %.1fH%d' stroke='#e4e4e4'/><text x='%d' y='%.1f' text-anchor='end'>%g</text>\n",
                      LEFT, y, RIGHT, LEFT - 6, y + 4, round_number(n));
    }
    gk_buf_printf(svg, "<path d='M%d %dV%dH%d' fill='none' stroke='#333'/>\n", LEFT, TOP, BOTTOM, RIGHT);
    gk_buf_printf(svg, "<text x='%d' y='%d' text-anchor='middle'>File size (%s)</text>\n", (LEFT + RIGHT) / 2,
                  HEIGHT - LINE_HEIGHT, a->unit == 0x1p20 ? "MiB" : "GiB");
    gk_buf_printf(svg,
                  "<text transform='translate(%d %d) rotate(-90)' text-anchor='middle'>Mean KL divergence</text>\n",
                  LINE_HEIGHT + 4, (TOP + BOTTOM) / 2);
}

static void draw_series(gk_buf *svg, const axes *a, const gk_point *points, int count, const char *color) {
    gk_buf_printf(svg, "<polyline fill='none' stroke='%s' stroke-width='1.5' points='", color);
    for (const gk_point *p = points; p < points + count; p++)
        gk_buf_printf(svg, "%.1f,%.1f ", x_of(a, p->bytes / a->unit), y_of(a, p->divergence));
    gk_buf_printf(svg, "'/>\n");
    for (const gk_point *p = points; p < points + count; p++) {
        double x = x_of(a, p->bytes / a->unit), y = y_of(a, p->divergence);
        gk_str name = gk_cstr(gk_path_name(p->path));
        name.len -= gk_str_ends(name, ".gguf") ? strlen(".gguf") : 0;
        bool near_edge = x + 6.0 * (double)name.len > WIDTH - 10;
        gk_buf_printf(svg, "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'/>", x, y, color);
        gk_buf_printf(svg, "<text x='%.1f' y='%.1f' fill='%s' font-size='10' text-anchor='%s'>",
                      x + (near_edge ? -5 : 5), y + (near_edge ? 13 : -5), color, near_edge ? "end" : "start");
        append_text(svg, name);
        gk_buf_printf(svg, "</text>\n");
    }
}

void gk_plot_divergence(gk_buf *svg, const char *base, const char *text, gk_point *points, int count) {
    qsort(points, (size_t)count, sizeof *points, by_folder_and_size);
    axes a = fit_axes(points, count);
    gk_buf_printf(
        svg,
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 %d %d' font-family='sans-serif' font-size='12'>\n"
        "<rect width='100%%' height='100%%' fill='white'/>\n<text x='%d' y='%d' font-size='15'>Divergence from ",
        WIDTH, HEIGHT, LEFT, TOP - LINE_HEIGHT);
    append_text(svg, gk_cstr(gk_path_name(base)));
    gk_buf_printf(svg, " on ");
    append_text(svg, gk_cstr(gk_path_name(text)));
    gk_buf_printf(svg, "</text>\n");
    draw_axes(svg, &a);
    for (int first = 0, end = 0, series = 0; first < count; first = end, series++) {
        gk_str folder = folder_of(&points[first]);
        while (end < count && gk_str_equal(folder_of(&points[end]), folder))
            end++;
        const char *color = colors[series % GK_COUNT(colors)];
        draw_series(svg, &a, points + first, end - first, color);
        if (end - first == count)
            break;
        gk_buf_printf(svg, "<text x='%d' y='%d' fill='%s' text-anchor='end' font-weight='bold'>", RIGHT - 8,
                      TOP + LINE_HEIGHT * (series + 1), color);
        append_text(svg, folder.len > 1 ? (gk_str){folder.ptr, folder.len - 1} : gk_cstr("."));
        gk_buf_printf(svg, "</text>\n");
    }
    gk_buf_printf(svg, "</svg>\n");
}
