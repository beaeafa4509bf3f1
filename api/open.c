#include "api/open.h"

#include "calibrate/trial.h"
#include "convert/convert.h"
#include "format/sniff.h"
#include "migrate/migrate.h"

gk_status gk_open_model(const char *path, const gk_progress *trial, gk_plan **out, gk_error *err) {
    gk_file_kind kind;
    GK_TRY(gk_sniff_path(path, &kind, err));
    if (kind == GK_KIND_FOLDER || kind == GK_KIND_SAFETENSORS || kind == GK_KIND_PYTORCH)
        return gk_convert_open(path, NULL, out, err);
    gk_migration m;
    gk_migrate_options options = {.widen = "F32", .no_trial = !trial, .progress = trial ? *trial : (gk_progress){0}};
    GK_TRY(gk_migration_open(path, &(gk_migration_request){.options = options}, &m, err));
    gk_status status = gk_migration_try(&m, 0, err);
    if (status == GK_OK && (status = gk_migration_note_settings(&m, err)) == GK_OK)
        *out = m.plan;
    else
        gk_plan_free(m.plan);
    return status;
}
