/* A file may give each stage's setting, and the sequence of stages. Ours run in one order, so a sequence can only
 * switch some off. */
#include "text/sampling_keys.h"

#include <ctype.h>
#include <float.h>
#include <math.h>

#include "format/plan.h"

#define PREFIX "general.sampling."
#define AT(field) offsetof(gk_sampler_options, field)

/* In the order in which they run. */
typedef enum { NO_STAGE, PENALTIES, TOP_K, TYPICAL, TOP_P, MIN_P, XTC, TEMPERATURE, STAGE_END } stage;

static const struct setting {
    const char *key, *flag;
    size_t offset;
    bool whole;
    double least, most;
    stage stage; /* The one that the value `off` switches off. */
    double off;
} settings[] = {
    {"penalty_last_n", "--repeat-last-n", AT(repeat_last_n), true, -1, INT32_MAX},
    {"penalty_repeat", "--repeat-penalty", AT(repeat_penalty), false, FLT_MIN, FLT_MAX, PENALTIES, 1},
    {"top_k", "--top-k", AT(top_k), true, -1, INT32_MAX, TOP_K, 0},
    {"top_p", "--top-p", AT(top_p), false, 0, 1, TOP_P, 1},
    {"min_p", "--min-p", AT(min_p), false, 0, 1, MIN_P, 0},
    {"xtc_probability", "--xtc-probability", AT(xtc_probability), false, 0, 1, XTC, 0},
    {"xtc_threshold", "--xtc-threshold", AT(xtc_threshold), false, 0, 1},
    {"temp", "--temp", AT(temperature), false, -1, FLT_MAX, TEMPERATURE, 1},
    {"mirostat", "--mirostat", AT(mirostat), true, 0, 2},
    {"mirostat_tau", "--mirostat-ent", AT(mirostat_tau), false, 0, FLT_MAX},
    {"mirostat_eta", "--mirostat-lr", AT(mirostat_eta), false, 0, FLT_MAX},
};

/* Without their dashes and underscores. The last three do nothing until a flag asks for it. */
static const struct {
    const char *name;
    stage stage;
} stage_names[] = {
    {"penalties", PENALTIES},
    {"topk", TOP_K},
    {"typp", TYPICAL},
    {"typ", TYPICAL},
    {"typicalp", TYPICAL},
    {"topp", TOP_P},
    {"nucleus", TOP_P},
    {"minp", MIN_P},
    {"xtc", XTC},
    {"temperature", TEMPERATURE},
    {"temp", TEMPERATURE},
    {"dry", NO_STAGE},
    {"topnsigma", NO_STAGE},
    {"tfsz", NO_STAGE},
};

typedef struct reader {
    const gk_file *file;
    gk_flag_test *is_given;
    const void *state;
    gk_sampler_options *options;
    bool taken[GK_COUNT(settings)];
} reader;

static bool is_open(const reader *r, const struct setting *s) {
    return !r->is_given || !r->is_given(r->state, s->flag);
}

static double value_of(const reader *r, const struct setting *s) {
    const void *field = (const char *)r->options + s->offset;
    return s->whole ? (double)*(const int *)field : *(const float *)field;
}

static void take(reader *r, const struct setting *s, double value) {
    void *field = (char *)r->options + s->offset;
    if (s->whole)
        *(int *)field = (int)value;
    else
        *(float *)field = (float)value;
    r->taken[s - settings] = true;
}

static gk_status read_setting(reader *r, const struct setting *s, const gk_value *value, gk_error *err) {
    double number;
    if (!gk_value_float(value, &number) || !(number >= s->least && number <= s->most) ||
        (s->whole && number != floor(number)))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: " PREFIX "%s is out of its range; override it, or remove the key " PREFIX "%s",
                       r->file->path, s->key, s->key);
    take(r, s, number);
    return GK_OK;
}

/* STAGE_END for one that we lack. */
static stage stage_named(gk_str name) {
    char plain[16];
    size_t len = 0;
    for (size_t i = 0; i < name.len && len < sizeof plain; i++)
        if (name.ptr[i] != '-' && name.ptr[i] != '_')
            plain[len++] = (char)tolower((uint8_t)name.ptr[i]);
    for (size_t i = 0; i < GK_COUNT(stage_names); i++)
        if (gk_str_is((gk_str){plain, len}, stage_names[i].name))
            return stage_names[i].stage;
    return len ? STAGE_END : NO_STAGE;
}

static bool has_effect(const gk_sampler_options *o, stage which) {
    switch (which) {
    case PENALTIES: return o->repeat_last_n && (o->repeat_penalty != 1 || o->frequency_penalty || o->presence_penalty);
    case TOP_K: return o->top_k > 0;
    case TYPICAL: return o->typical_p < 1;
    case TOP_P: return o->top_p < 1;
    case MIN_P: return o->min_p > 0;
    case XTC: return o->xtc_probability > 0;
    case TEMPERATURE: return o->temperature != 1;
    default: return which == STAGE_END;
    }
}

static gk_status read_sequence(reader *r, const gk_value *value, gk_error *err) {
    if (value->type != GK_STRING)
        return gk_fail(err, GK_ERR_FORMAT, "%s: " PREFIX "sequence is no string; remove the key " PREFIX "sequence",
                       r->file->path);
    bool listed[STAGE_END + 1] = {false};
    stage latest = NO_STAGE;
    for (size_t start = 0, end = 0; start < value->s.len; start = ++end) {
        while (end < value->s.len && value->s.ptr[end] != ';')
            end++;
        gk_str name = gk_str_trim((gk_str){value->s.ptr + start, end - start});
        stage next = stage_named(name);
        listed[next] = true;
        if (!has_effect(r->options, next))
            continue;
        if (next <= latest || next == STAGE_END)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: " PREFIX
                           "sequence has '%.*s', which ggkit %s; to sample in ggkit's order, remove the key " PREFIX
                           "sequence",
                           r->file->path, GK_STR_ARG(name), next == STAGE_END ? "lacks" : "cannot run at that place");
        latest = next;
    }
    for (const struct setting *s = settings; value->s.len > 0 && s < settings + GK_COUNT(settings); s++)
        if (!listed[s->stage] && has_effect(r->options, s->stage) && is_open(r, s))
            take(r, s, s->off);
    return GK_OK;
}

static const struct setting *setting_named(gk_str key) {
    for (const struct setting *s = settings; s < settings + GK_COUNT(settings); s++)
        if (key.len == strlen(PREFIX) + strlen(s->key) && gk_str_ends(key, s->key))
            return s;
    return NULL;
}

gk_status gk_sampling_keys_read(const gk_file *file, gk_flag_test *is_given, const void *state,
                                gk_sampler_options *options, gk_buf *taken, gk_buf *unknown, gk_error *err) {
    gk_sampler_options result = *options;
    reader r = {file, is_given, state, &result};
    const gk_value *sequence = gk_meta_get(&file->meta, PREFIX "sequence");
    for (const gk_entry *entry = file->meta.entries; entry < file->meta.entries + file->meta.count; entry++) {
        if (!gk_str_starts(entry->key, PREFIX) || &entry->value == sequence)
            continue;
        const struct setting *s = setting_named(entry->key);
        if (s && is_open(&r, s))
            GK_TRY(read_setting(&r, s, &entry->value, err));
        else if (!s && unknown)
            gk_buf_printf(unknown, " %.*s", GK_STR_ARG(entry->key));
    }
    if (sequence && !result.mirostat)
        GK_TRY(read_sequence(&r, sequence, err));
    for (size_t i = 0; taken && i < GK_COUNT(settings); i++)
        if (r.taken[i])
            gk_buf_printf(taken, " %s %.*g", settings[i].flag, settings[i].whole ? 10 : 6, value_of(&r, &settings[i]));
    *options = result;
    return GK_OK;
}

gk_status gk_sampler_options_read(const gk_file *file, gk_sampler_options *options, gk_error *err) {
    return gk_sampling_keys_read(file, NULL, NULL, options, NULL, NULL, err);
}
