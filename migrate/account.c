/* The account of a migration, for the report and for the output's metadata: what the source was, and what was changed
 * or assumed. */
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "base/escape.h"
#include "format/sniff.h"
#include "migrate/migrate.h"
#include "migrate/steps.h"

#define KEY_SOURCE_FILE "ggkit.migrate.source_file"
#define KEY_SOURCE_SAMPLE "ggkit.migrate.source_sample"
#define KEY_PART_SAMPLES "ggkit.migrate.part_samples"
#define KEY_ASSUMPTIONS "ggkit.migrate.assumptions"

static const char *escaped(gk_arena *arena, const char *text) {
    char line[512];
    gk_escape_terminal_into(line, sizeof line, gk_cstr(text));
    return gk_arena_str(arena, gk_cstr(line)).ptr;
}

void gk_repaired(gk_migration *m, const char *format, ...) {
    char text[400];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (m->repair_count < GK_COUNT(m->repairs))
        m->repairs[m->repair_count++] = escaped(&m->plan->arena, text);
}

void gk_assumed(gk_migration *m, gk_assumption assumption) {
    assumption.value = escaped(&m->plan->arena, assumption.value);
    if (m->assumption_count < GK_COUNT(m->assumptions))
        m->assumptions[m->assumption_count++] = assumption;
}

gk_str gk_model_stem(const char *path) {
    const char *dot = strrchr(path, '.');
    bool usual = dot && (strcasecmp(dot, ".bin") == 0 || strcasecmp(dot, ".gguf") == 0);
    return (gk_str){path, usual ? (size_t)(dot - path) : strlen(path)};
}

const char *gk_describe_source(gk_plan *plan, const char *family, bool planar) {
    const gk_origin *origin = &plan->origin;
    gk_arena *arena = &plan->arena;
    const char *version = origin->version ? gk_arena_printf(arena, " v%u", origin->version).ptr : " (unversioned)";
    const char *parts = origin->parts > 1 ? gk_arena_printf(arena, ", %d parts", origin->parts).ptr : "";
    const char *container = strcmp(origin->container, "gguf") ? origin->container : "GGUF";
    return escaped(arena, gk_arena_printf(arena, "%.60s, %s%s%s%s", family, container, version, parts,
                                          planar ? ", planar blocks" : "")
                              .ptr);
}

/* Fine-tunes of one model share their size and often their name, but not evenly spaced samples of their bytes. */
static gk_status hash_samples(const gk_source *source, uint64_t *hash, gk_error *err) {
    enum { SAMPLES = 64 };
    char bytes[4096];
    gk_str sample = {bytes, GK_MIN(source->size, sizeof bytes)};
    *hash = source->size;
    for (int i = 0; i < SAMPLES; i++) {
        GK_TRY(
            gk_source_read_unchecked(source, (source->size - sample.len) * i / (SAMPLES - 1), sample.len, bytes, err));
        *hash = gk_fingerprint(*hash, &sample, 1);
    }
    return GK_OK;
}

gk_status gk_migration_record(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    if (m->canonical)
        return GK_OK;
    size_t parts = (size_t)plan->origin.parts;
    uint64_t *samples = GK_NEW(&plan->arena, uint64_t, parts);
    gk_str *lines = GK_NEW(&plan->arena, gk_str, m->assumption_count);
    if (!samples || !lines)
        return gk_fail_memory(err);
    for (size_t i = 0; i < parts; i++)
        GK_TRY(hash_samples(plan->inputs[i], &samples[i], err));
    for (size_t i = 0; i < m->assumption_count; i++) {
        const gk_assumption *a = &m->assumptions[i];
        lines[i] = gk_arena_printf(&plan->arena, "%s %s: %s (%s)", a->what, a->value, a->reason, a->flag);
    }
    gk_meta_set_string(&plan->meta, "ggkit.migrate.source_format", gk_cstr(m->source));
    gk_meta_set_string(&plan->meta, KEY_SOURCE_FILE, gk_cstr(gk_path_name(plan->path)));
    gk_meta_set(&plan->meta, gk_cstr(KEY_SOURCE_SAMPLE), (gk_value){GK_U64, .u = samples[0]});
    gk_meta_remove(&plan->meta, gk_cstr(KEY_PART_SAMPLES));
    if (parts > 1)
        gk_meta_set_array(&plan->meta, KEY_PART_SAMPLES, GK_U64, samples + 1, parts - 1);
    gk_meta_remove(&plan->meta, gk_cstr(KEY_ASSUMPTIONS)); /* Those of an earlier migration may no longer hold. */
    if (m->assumption_count)
        gk_meta_set_array(&plan->meta, KEY_ASSUMPTIONS, GK_STRING, lines, m->assumption_count);
    return gk_arena_check(&plan->arena, err);
}

static bool has_sample(const gk_source *source, const gk_value *recorded) {
    uint64_t sample;
    return recorded && recorded->type == GK_U64 && hash_samples(source, &sample, NULL) == GK_OK &&
           sample == recorded->u;
}

static bool has_later_parts(const gk_plan *model, const gk_source *first) {
    const gk_value *samples = gk_meta_get(&model->meta, KEY_PART_SAMPLES);
    size_t count = samples && samples->type == GK_ARRAY ? samples->array.count : 0;
    gk_plan *source = NULL;
    gk_status status = gk_sniff(first) == GK_KIND_LEGACY ? gk_legacy_list(first->path, &source, NULL)
                                                         : gk_open_stale(first->path, &source, NULL);
    bool same = status == GK_OK && (size_t)source->origin.parts == count + 1;
    for (size_t i = 0; same && i < count; i++) {
        gk_value sample = gk_value_item(samples, i);
        same = has_sample(source->inputs[i + 1], &sample);
    }
    gk_plan_free(source);
    return same;
}

gk_descent gk_migrated_from(gk_plan *model, const char *path) {
    const gk_source *first;
    if (!gk_str_is(gk_meta_string(&model->meta, KEY_SOURCE_FILE), gk_path_name(path)) ||
        gk_source_open(&model->arena, path, &first, NULL) != GK_OK ||
        !has_sample(first, gk_meta_get(&model->meta, KEY_SOURCE_SAMPLE)))
        return GK_FROM_ANOTHER_SOURCE;
    return has_later_parts(model, first) ? GK_FROM_THIS_SOURCE : GK_FROM_THIS_FIRST_PART;
}
