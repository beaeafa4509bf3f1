/* The course of a migration: read the source, put its metadata right, give its tensors current types. */
#include "convert/cache.h"
#include "format/gguf.h"
#include "format/sniff.h"
#include "migrate/gunzip.h"
#include "migrate/migrate.h"
#include "migrate/passes.h"
#include "model/adapter.h"

static gk_status open_old(gk_migration *m, const char *path, const gk_plan *base, gk_error *err) {
    gk_legacy legacy;
    GK_TRY(gk_plan_create(path, &m->plan, err));
    bool swapped = m->request.tried && m->request.trial.choice.value[GK_FACTOR_PARTS] != 0;
    GK_TRY(gk_legacy_read(path, m->request.opener, swapped, &legacy, err));
    if (swapped)
        gk_repaired(m, "the two parts, which had each other's names, joined the other way round");
    GK_TRY(gk_plan_adopt(m->plan, legacy.plan, err));
    m->plan->origin = legacy.plan->origin;
    GK_TRY(gk_cache_declare(legacy.plan, err));
    m->source = gk_describe_source(m->plan, m->plan->origin.family, legacy.planar);
    if (legacy.family >= GK_FAMILY_WHISPER)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it is a %s model (%s), a family that ggkit can name but not upgrade; convert it again from "
                       "its checkpoint",
                       path, m->plan->origin.family, m->plan->origin.container);
    if (legacy.family != GK_FAMILY_LORA)
        return gk_plan_old_model(m, &legacy, err);
    if (!base)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: it is a LoRA adapter, which does not describe its model; upgrade it with its base model",
                       path);
    return gk_plan_old_adapter(m, &legacy, base, err);
}

static gk_status open_gguf(gk_migration *m, const char *path, gk_error *err) {
    GK_TRY(gk_gguf_open_stored(path, m->request.opener, &m->plan, err));
    GK_TRY(gk_cache_declare(m->plan, err));
    gk_str arch = gk_arena_str(&m->plan->arena, gk_arch_name(&m->plan->meta));
    m->source = gk_describe_source(m->plan, arch.len ? arch.ptr : "no architecture", false);
    return gk_plan_stale(m, err);
}

static gk_status open_source(gk_migration *m, const char *path, const gk_plan *base, gk_file_kind *kind,
                             gk_error *err) {
    gk_arena arena = {0};
    bool packed = gk_sniff_gzip(path, kind, NULL);
    gk_status status = packed ? GK_OK : gk_sniff_path(path, kind, err);
    if (status == GK_OK && *kind == GK_KIND_OTHER && gk_is_gzip(path))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: this gzip archive is not of one model file; unpack it with tar or gunzip first", path);
    if (packed && !m->request.opener)
        status =
            gk_gunzip_opener(&arena, m->request.scratch_folder, m->request.options.progress, &m->request.opener, err);
    if (status == GK_OK)
        status = *kind == GK_KIND_LEGACY ? open_old(m, path, base, err) : open_gguf(m, path, err);
    gk_arena_free(&arena);
    if (status == GK_OK && packed)
        gk_repaired(m, "unpacked from gzip");
    return status;
}

static gk_status plan_migration(gk_migration *m, const char *path, const gk_plan *base, gk_error *err) {
    gk_file_kind kind;
    GK_TRY(open_source(m, path, base, &kind, err));
    if (base && !gk_holds_adapter(m->plan))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: it is a model, not a LoRA adapter; name an adapter, or no base",
                       path);
    GK_TRY(gk_apply_settings(m, err));
    GK_TRY(gk_reblock(m, err));
    if (base)
        GK_TRY(gk_check_adapter(m->plan, base, err));
    m->canonical = kind == GK_KIND_GGUF && m->repair_count == 0;
    for (size_t i = 0; i < m->change_count; i++)
        m->canonical &= m->changes[i].treatment == GK_COPIED;
    GK_TRY(gk_arena_check(&m->plan->arena, err));
    return gk_migration_record(m, err);
}

static gk_status open_with_base(const char *path, const gk_migration_request *request, const gk_plan *base,
                                gk_migration *out, gk_error *err) {
    *out = (gk_migration){.request = *request};
    gk_status status = plan_migration(out, path, base, err);
    /* A pass that ran short of memory may have drawn a wrong conclusion from what it could not store. */
    if (status != GK_OK && out->plan && out->plan->arena.failed)
        status = gk_fail_memory(err);
    if (status != GK_OK) {
        gk_plan_free(out->plan);
        out->plan = NULL;
    }
    return status;
}

gk_status gk_migration_open(const char *path, const gk_migration_request *request, gk_migration *out, gk_error *err) {
    if (!request->options.base)
        return open_with_base(path, request, NULL, out, err);
    gk_plan *base;
    GK_TRY(gk_migrate_open(request->options.base, NULL, &base, err));
    gk_status status = open_with_base(path, request, base, out, err);
    if (status != GK_OK) {
        gk_plan_free(base);
        return status;
    }
    status = gk_plan_adopt(out->plan, base, err); /* So that the writer will not replace it. */
    if (status != GK_OK)
        gk_plan_free(out->plan);
    return status;
}

bool gk_is_adapter(const char *path) {
    gk_legacy legacy;
    gk_file_kind kind;
    bool is_ggla;
    if (gk_sniff_gzip(path, &kind, &is_ggla))
        return is_ggla;
    bool old = gk_legacy_read(path, NULL, false, &legacy, NULL) == GK_OK;
    gk_plan *plan = legacy.plan;
    bool adapter = old ? legacy.family == GK_FAMILY_LORA
                       : gk_gguf_open(path, NULL, &plan, NULL) == GK_OK && gk_holds_adapter(plan);
    gk_plan_free(plan);
    return adapter;
}

/* ---- Plans for other tools */

gk_status gk_migrate_open(const char *path, const gk_plan *base, gk_plan **out, gk_error *err) {
    gk_migration m;
    GK_TRY(open_with_base(path, &(gk_migration_request){.options.widen = "F32"}, base, &m, err));
    gk_status status = gk_migration_note_settings(&m, err);
    if (status == GK_OK)
        *out = m.plan;
    else
        gk_plan_free(m.plan);
    return status;
}
