/* Several quantizations of one model, which share a calibration. */
#include "api/quantize.h"

static gk_status quantize_copy(const gk_plan *source, const gk_quantize_job *job, gk_plan **copy, gk_quantized *out,
                               gk_error *err) {
    GK_TRY(gk_plan_view(source, copy, err));
    (*copy)->origin = source->origin;
    (*copy)->on_note = job->only_check ? NULL : source->on_note;
    GK_TRY(gk_plan_add_inputs(*copy, source, err));
    return gk_quantize(*copy, job, out, err);
}

static gk_status make_members(const gk_plan *source, gk_quantize_job job, const gk_quantize_set *set, gk_error *err) {
    gk_plan *calibrated = NULL; /* It owns job.collected. */
    gk_status status = GK_OK;
    for (const gk_set_member *m = set->members; status == GK_OK && m < set->members + set->count; m++) {
        gk_plan *copy = NULL;
        gk_quantized result;
        job.recipe = m->recipe;
        job.output = set->dry_run ? NULL : m->output;
        status = quantize_copy(source, &job, &copy, &result, err);
        if (status == GK_OK && !job.only_check)
            set->report(set->state, m, copy, &job, &result);
        if (status == GK_OK && job.calibration && !job.collected && result.imatrix) {
            job.collected = result.imatrix;
            calibrated = copy;
        } else {
            gk_plan_free(copy);
        }
    }
    gk_plan_free(calibrated);
    return status;
}

gk_status gk_quantize_each(const gk_plan *source, const gk_quantize_job *job, const gk_quantize_set *set,
                           gk_error *err) {
    gk_quantize_job check = *job;
    check.only_check = true;
    GK_TRY(make_members(source, check, set, err));
    return make_members(source, *job, set, err);
}
