/* Any model, whatever its container, in either form. */
#include "calibrate/trial.h"
#include "convert/cache.h"
#include "convert/convert.h"
#include "format/sniff.h"

static gk_status open_as_stored(const char *path, const gk_open_options *options, gk_plan **out, gk_error *err) {
    GK_TRY(options->form == GK_FORM_GGUF ? gk_file_open(path, out, err) : gk_file_open_stored(path, out, err));
    return gk_cache_declare(*out, err);
}

static gk_status open_as_canonical(const char *path, const gk_open_options *options, gk_plan **out, gk_error *err) {
    gk_migration_request request = {
        .options = {
            .widen = "F32", .threads = options->threads, .progress = options->progress, .no_trial = options->no_trial}};
    gk_migration m;
    GK_TRY(gk_migration_open(path, &request, &m, err));
    gk_status status = gk_migration_try(&m, 0, err);
    *out = m.plan;
    m.plan->tensors_changed = !m.canonical;
    return status == GK_OK ? gk_migration_note_settings(&m, err) : status;
}

gk_status gk_file_open_with(const char *path, const gk_open_options *options, gk_file **out, gk_error *err) {
    GK_REQUIRE(path);
    static const gk_open_options defaults;
    options = options ? options : &defaults;
    if ((unsigned)options->form > GK_FORM_GGUF)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: %u is no gk_form; correct it", path, (unsigned)options->form);
    gk_file_kind kind;
    GK_TRY(gk_sniff_path(path, &kind, err));
    bool is_checkpoint = kind == GK_KIND_FOLDER || kind == GK_KIND_SAFETENSORS || kind == GK_KIND_PYTORCH;
    if (is_checkpoint && options->form != GK_FORM_GGUF)
        return gk_convert_open(path, &(gk_convert_options){.as_stored = options->form == GK_FORM_STORED}, out, err);
    gk_plan *plan = NULL;
    gk_status status = options->form == GK_FORM_CANONICAL ? open_as_canonical(path, options, &plan, err)
                                                          : open_as_stored(path, options, &plan, err);
    if (status == GK_OK)
        *out = plan;
    else
        gk_plan_free(plan);
    return status;
}
