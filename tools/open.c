#include "tools/open.h"

#include "convert/convert.h"
#include "format/sniff.h"
#include "migrate/migrate.h"

gk_status gk_open_model(const char *path, gk_plan **out, gk_error *err) {
    gk_file_kind kind;
    GK_TRY(gk_sniff_path(path, &kind, err));
    if (kind == GK_KIND_FOLDER || kind == GK_KIND_SAFETENSORS || kind == GK_KIND_PYTORCH)
        return gk_convert_open(path, NULL, out, err);
    return gk_migrate_open(path, out, err);
}
