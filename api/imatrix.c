#include "api/imatrix.h"

#include "calibrate/combine.h"
#include "format/replace.h"

typedef struct maker {
    const gk_imatrix_job *job;
    gk_plan *inputs; /* Stands for every file that is read, and owns the list of parts. */
    gk_imatrix **parts, *sum;
    size_t count;
} maker;

static gk_status open_files(maker *m, gk_error *err) {
    const gk_imatrix_job *job = m->job;
    for (size_t i = 0; i < job->files.count; i++) {
        for (size_t earlier = 0; earlier < i; earlier++)
            if (gk_same_place(job->files.items[earlier], job->files.items[i]))
                return gk_fail(err, GK_ERR_ARGUMENT, "%s: is named twice; name it once", job->files.items[i]);
        GK_TRY(gk_imatrix_open(job->files.items[i], &m->parts[m->count++], err));
        GK_TRY(gk_plan_add_inputs(m->inputs, m->parts[i]->file, err));
        if (job->model)
            GK_TRY(gk_imatrix_check_model(m->parts[i], job->model, err));
    }
    return job->model ? gk_plan_add_inputs(m->inputs, job->model, err) : GK_OK;
}

/* `band` is that of the files, or 0. */
static gk_status collect(maker *m, int64_t band, gk_error *err) {
    gk_calibration calibration = *m->job->calibration;
    if (m->job->small)
        calibration.band = calibration.gradient_tokens = 0;
    else if (band && m->job->band_is_default)
        calibration.band = (int)band;
    else if (band && calibration.band && calibration.band != band)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "the files to merge have bands of %d, not %d; ask for that band or for none", (int)band,
                       calibration.band);
    return gk_calibrate(m->job->model, &calibration, &m->parts[m->count++], err);
}

static gk_status make(maker *m, gk_imatrix_summary *out, gk_error *err) {
    const gk_imatrix_job *job = m->job;
    int64_t band = 0;
    m->parts = GK_NEW(&m->inputs->arena, gk_imatrix *, job->files.count + 1);
    GK_TRY(m->parts ? open_files(m, err) : gk_fail_memory(err));
    const gk_imatrix *const *parts = (const gk_imatrix *const *)m->parts;
    GK_TRY(gk_imatrix_check_parts(parts, m->count, job->small ? NULL : &band, err));
    GK_TRY(gk_check_output(job->output, GK_KIND_GGUF, m->inputs, &job->write, err));
    if (job->calibration)
        GK_TRY(collect(m, band, err));
    if (job->files.count || job->small)
        GK_TRY(gk_imatrix_combine(parts, m->count, job->small, &m->sum, err));
    gk_imatrix *result = m->sum ? m->sum : m->parts[0];
    for (size_t i = 0; job->on_note && i < result->file->note_count; i++)
        job->on_note(result->file->notes[i]);
    *out = (gk_imatrix_summary){.matrices = result->count, .tokens = gk_imatrix_tokens(result)};
    return gk_imatrix_write(result, job->output, &job->write, err);
}

gk_status gk_make_imatrix(const gk_imatrix_job *job, gk_imatrix_summary *out, gk_error *err) {
    maker m = {.job = job};
    GK_TRY(gk_plan_create(job->output, &m.inputs, err));
    gk_status status = make(&m, out, err);
    gk_imatrix_free(m.sum);
    for (size_t i = 0; i < m.count; i++)
        gk_imatrix_free(m.parts[i]);
    gk_plan_free(m.inputs);
    return status;
}
