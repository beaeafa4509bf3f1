/* The whole job of making an importance matrix: from a model, from earlier files, or from both. */
#ifndef GK_API_IMATRIX_H
#define GK_API_IMATRIX_H

#include "calibrate/calibrate.h"

typedef struct gk_imatrix_job {
    const gk_plan *model;              /* May be NULL if there is no calibration. The files must fit it. */
    const gk_calibration *calibration; /* NULL only adds up the files. */
    bool band_is_default;              /* Then the files' band replaces the calibration's. */
    gk_texts files;
    bool small; /* Keep only what llama.cpp reads. */
    const char *output;
    gk_writing write;
    void (*on_note)(const char *note);
} gk_imatrix_job;

typedef struct gk_imatrix_summary {
    size_t matrices;
    double tokens;
} gk_imatrix_summary;

/* Files that do not fit the model or each other are refused before the long work. */
gk_status gk_make_imatrix(const gk_imatrix_job *job, gk_imatrix_summary *out, gk_error *err);

#endif
