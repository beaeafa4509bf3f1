/* The account of a migration, for the report and for the output's metadata: what the source was, and what was changed
 * or assumed. */
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>

#include "base/escape.h"
#include "format/sniff.h"
#include "migrate/migrate.h"
#include "migrate/passes.h"

#define KEY_SOURCE_FILE "ggkit.migrate.source_file"
#define KEY_SOURCE_SAMPLE "ggkit.migrate.source_sample"
#define KEY_PART_SAMPLES "ggkit.migrate.part_samples"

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

bool gk_migration_has_doubts(const gk_migration *m) {
    bool doubts = m->doubts_parts;
    for (gk_factor f = 0; f < GK_FACTOR_COUNT; f++)
        doubts |= m->doubts.count[f] > 1;
    return doubts;
}

bool gk_was_measured(const gk_migration *m, gk_factor factor) {
    return m->request.tried && m->request.trial.predicts_text && m->request.trial.evidence[factor].is_clear;
}

static const struct {
    const char *name, *values[2]; /* Without `values`, the factor is a number. */
} factors[GK_FACTOR_COUNT] = {
    [GK_FACTOR_ROPE_BASE] = {"RoPE base"},
    [GK_FACTOR_ROPE_SCALE] = {"RoPE scale"},
    [GK_FACTOR_KEY_ROWS] = {"K rows", {"as stored", "unscrambled"}},
    [GK_FACTOR_RESIDUAL] = {"residual", {"parallel", "sequential"}},
    [GK_FACTOR_PARTS] = {"parts", {"as named", "swapped"}},
};

static const char *spell_value(gk_arena *arena, gk_factor factor, float value) {
    return factors[factor].values[0] ? factors[factor].values[value != 0] : gk_arena_printf(arena, "%.7g", value).ptr;
}

static void add_measurement(gk_migration *m, gk_factor factor) {
    gk_arena *arena = &m->plan->arena;
    const gk_evidence *e = &m->request.trial.evidence[factor];
    gk_measurement *out = &m->measurements[m->measurement_count++];
    *out = (gk_measurement){.what = factors[factor].name,
                            .value = spell_value(arena, factor, m->request.trial.choice.value[factor]),
                            .evidence = *e};
    out->text =
        gk_arena_printf(arena, "%s %s: perplexity %.3g on %d tokens", out->what, out->value, e->perplexity, e->tokens)
            .ptr;
    if (e->rival_perplexity > 0) {
        out->rival = spell_value(arena, factor, e->rival);
        out->text =
            gk_arena_printf(arena, "%s, against %.3g %s%s (%.0f standard errors)", out->text, e->rival_perplexity,
                            factors[factor].values[0] ? "" : "with ", out->rival, e->standard_errors)
                .ptr;
    }
}

/* The factors that are numbers have been assumed already, with the reason for their values. */
static void account_for_trial(gk_migration *m) {
    bool tried = m->request.tried;
    for (gk_factor f = 0; f < GK_FACTOR_COUNT; f++)
        if (gk_was_measured(m, f))
            add_measurement(m, f);
        else if (factors[f].values[0] && (m->doubts.count[f] > 1 || (f == GK_FACTOR_PARTS && m->doubts_parts)))
            gk_assumed(m, (gk_assumption){.what = factors[f].name,
                                          .value = factors[f].values[0],
                                          .reason = tried ? "the trial could not tell" : "only a trial can tell",
                                          .flag = ""});
    if (tried && !m->request.trial.predicts_text)
        gk_plan_note(m->plan, GK_PREDICTS_NO_TEXT "; it may be damaged, or need other settings or another vocabulary");
}

static gk_str spell_assumption(gk_arena *arena, const gk_assumption *a) {
    return gk_arena_printf(arena, "%s %s: %s%s%s%s", a->what, a->value, a->reason, *a->flag ? " (" : "", a->flag,
                           *a->flag ? ")" : "");
}

gk_status gk_migration_note_settings(gk_migration *m, gk_error *err) {
    for (size_t i = 0; i < m->measurement_count; i++)
        gk_plan_note(m->plan, "measured %s", m->measurements[i].text);
    for (const gk_assumption *a = m->assumptions; a < m->assumptions + m->assumption_count; a++)
        if (strcmp(a->flag, "--name") != 0)
            gk_plan_note(m->plan, "assumed %s %s: %s%s", a->what, a->value, a->reason,
                         *a->flag ? "; an upgrade can set it" : "");
    return gk_arena_check(&m->plan->arena, err);
}

gk_str gk_model_stem(const char *path) {
    static const char *const endings[] = {".bin", ".gguf"};
    gk_str stem = gk_path_unpacked(path);
    for (size_t i = 0; i < GK_COUNT(endings); i++) {
        size_t len = strlen(endings[i]);
        if (stem.len >= len && strncasecmp(path + stem.len - len, endings[i], len) == 0)
            return (gk_str){path, stem.len - len};
    }
    return stem;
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
    account_for_trial(m);
    size_t parts = (size_t)plan->origin.parts;
    uint64_t *samples = GK_NEW(&plan->arena, uint64_t, parts);
    gk_str *lines = GK_NEW(&plan->arena, gk_str, m->assumption_count + m->measurement_count + 1);
    if (!samples || !lines)
        return gk_fail_memory(err);
    for (size_t i = 0; i < parts; i++)
        GK_TRY(hash_samples(gk_source_file(plan->inputs[i]), &samples[i], err));
    gk_str *measured = lines + m->assumption_count;
    for (size_t i = 0; i < m->assumption_count; i++)
        lines[i] = spell_assumption(&plan->arena, &m->assumptions[i]);
    for (size_t i = 0; i < m->measurement_count; i++)
        measured[i] = gk_cstr(m->measurements[i].text);
    size_t measured_count = m->measurement_count;
    if (m->request.tried && !m->request.trial.predicts_text)
        measured[measured_count++] = gk_cstr(GK_PREDICTS_NO_TEXT);
    gk_meta_set_string(&plan->meta, "ggkit.migrate.source_format", gk_cstr(m->source));
    gk_meta_set_string(&plan->meta, KEY_SOURCE_FILE, gk_cstr(gk_path_name(plan->path)));
    gk_meta_set(&plan->meta, gk_cstr(KEY_SOURCE_SAMPLE), (gk_value){GK_U64, .u = samples[0]});
    gk_meta_remove(&plan->meta, gk_cstr(KEY_PART_SAMPLES));
    if (parts > 1)
        gk_meta_set_array(&plan->meta, KEY_PART_SAMPLES, GK_U64, samples + 1, parts - 1);
    gk_meta_remove(&plan->meta, gk_cstr(GK_KEY_ASSUMPTIONS)); /* Those of an earlier migration may no longer hold. */
    if (m->assumption_count)
        gk_meta_set_array(&plan->meta, GK_KEY_ASSUMPTIONS, GK_STRING, lines, m->assumption_count);
    if (measured_count)
        gk_meta_set_array(&plan->meta, GK_KEY_MEASUREMENTS, GK_STRING, measured, measured_count);
    return gk_arena_check(&plan->arena, err);
}

static bool has_sample(const gk_source *source, const gk_value *recorded) {
    uint64_t sample;
    return recorded && recorded->type == GK_U64 && hash_samples(source, &sample, NULL) == GK_OK &&
           sample == recorded->u;
}

/* By name, since it takes unpacking them to learn the parts from their content. */
static bool has_packed_parts(gk_plan *model, const char *first, const gk_value *samples, size_t count) {
    gk_str name = gk_path_unpacked(first);
    for (size_t i = 0; i < count; i++) {
        const gk_source *part;
        gk_value sample = gk_value_item(samples, i);
        const char *path =
            gk_arena_printf(&model->arena, "%.*s.%zu%s", (int)name.len, first, i + 1, first + name.len).ptr;
        if (gk_source_open(&model->arena, path, &part, NULL) != GK_OK || !has_sample(part, &sample))
            return false;
    }
    return true;
}

static bool has_later_parts(gk_plan *model, const gk_source *first) {
    const gk_value *samples = gk_meta_get(&model->meta, KEY_PART_SAMPLES);
    size_t count = samples && samples->type == GK_ARRAY ? samples->array.count : 0;
    if (gk_sniff(first) == GK_KIND_OTHER)
        return has_packed_parts(model, first->path, samples, count);
    gk_plan *source = NULL;
    gk_status status = gk_file_open_stored(first->path, &source, NULL);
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
