/* A file may give each stage's setting, and the sequence of stages. Ours run in one order, so a sequence can only
 * switch some off. */
#include "text/sampling_keys.h"

#include <ctype.h>
#include <float.h>
#include <math.h>
#include <time.h>
#include <unistd.h>

#include "format/plan.h"

#define PREFIX "general.sampling."
#define AT(field) offsetof(gk_sampler_options, field)

/* In the order in which they run. */
typedef enum { NO_STAGE, PENALTIES, TOP_K, TYPICAL, TOP_P, MIN_P, XTC, TEMPERATURE, STAGE_END } stage;

static const struct setting {
    const char *key;
    size_t offset;
    bool whole;
    double least, most;
    stage stage; /* The one that the value `off` switches off. */
    double off;
} settings[] = {
    {"penalty_last_n", AT(repeat_last_n), true, -1, INT32_MAX},
    {"penalty_repeat", AT(repeat_penalty), false, FLT_MIN, FLT_MAX, PENALTIES, 1},
    {"top_k", AT(top_k), true, -1, INT32_MAX, TOP_K, 0},
    {"top_p", AT(top_p), false, 0, 1, TOP_P, 1},
    {"min_p", AT(min_p), false, 0, 1, MIN_P, 0},
    {"xtc_probability", AT(xtc_probability), false, 0, 1, XTC, 0},
    {"xtc_threshold", AT(xtc_threshold), false, 0, 1},
    {"temp", AT(temperature), false, -1, FLT_MAX, TEMPERATURE, 1},
    {"mirostat", AT(mirostat), true, 0, 2},
    {"mirostat_tau", AT(mirostat_tau), false, 0, FLT_MAX},
    {"mirostat_eta", AT(mirostat_eta), false, 0, FLT_MAX},
};

/* Without their dashes and underscores. The last three do nothing until the caller asks for it. */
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

static bool is_open(const gk_sampling *sampling, const struct setting *s) {
    return !(sampling->given & GK_SAMPLER_FIELD(s->offset));
}

static void take(gk_sampling *sampling, const struct setting *s, double value) {
    void *field = (char *)&sampling->options + s->offset;
    if (s->whole)
        *(int *)field = (int)value;
    else
        *(float *)field = (float)value;
    sampling->taken |= GK_SAMPLER_FIELD(s->offset);
}

static gk_status read_setting(const gk_file *file, gk_sampling *sampling, const struct setting *s,
                              const gk_value *value, gk_error *err) {
    double number;
    if (!gk_value_float(value, &number) || !(number >= s->least && number <= s->most) ||
        (s->whole && number != floor(number)))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: " PREFIX "%s is out of its range; override it, or remove the key " PREFIX "%s", file->path,
                       s->key, s->key);
    take(sampling, s, number);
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

static gk_status read_sequence(const gk_file *file, gk_sampling *sampling, const gk_value *value, gk_error *err) {
    if (value->type != GK_STRING)
        return gk_fail(err, GK_ERR_FORMAT, "%s: " PREFIX "sequence is no string; remove the key " PREFIX "sequence",
                       file->path);
    bool listed[STAGE_END + 1] = {false};
    stage latest = NO_STAGE;
    for (size_t start = 0, end = 0; start < value->s.len; start = ++end) {
        while (end < value->s.len && value->s.ptr[end] != ';')
            end++;
        gk_str name = gk_str_trim((gk_str){value->s.ptr + start, end - start});
        stage next = stage_named(name);
        listed[next] = true;
        if (!has_effect(&sampling->options, next))
            continue;
        if (next <= latest || next == STAGE_END)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: " PREFIX
                           "sequence has '%.*s', which ggkit %s; to sample in ggkit's order, remove the key " PREFIX
                           "sequence",
                           file->path, GK_STR_ARG(name), next == STAGE_END ? "lacks" : "cannot run at that place");
        latest = next;
    }
    for (const struct setting *s = settings; value->s.len > 0 && s < settings + GK_COUNT(settings); s++)
        if (!listed[s->stage] && has_effect(&sampling->options, s->stage) && is_open(sampling, s))
            take(sampling, s, s->off);
    return GK_OK;
}

static const struct setting *setting_named(gk_str key) {
    for (const struct setting *s = settings; s < settings + GK_COUNT(settings); s++)
        if (key.len == strlen(PREFIX) + strlen(s->key) && gk_str_ends(key, s->key))
            return s;
    return NULL;
}

static gk_status read_keys(const gk_file *file, gk_sampling *sampling, gk_error *err) {
    const gk_meta *meta = &file->meta;
    const gk_value *sequence = gk_meta_get(meta, PREFIX "sequence");
    for (const gk_entry *entry = meta->entries; entry < meta->entries + meta->count; entry++) {
        if (!gk_str_starts(entry->key, PREFIX) || &entry->value == sequence)
            continue;
        const struct setting *s = setting_named(entry->key);
        if (s && is_open(sampling, s))
            GK_TRY(read_setting(file, sampling, s, &entry->value, err));
        else if (!s)
            gk_buf_printf(&sampling->unknown_keys, " %.*s", GK_STR_ARG(entry->key));
    }
    return sequence && !sampling->options.mirostat ? read_sequence(file, sampling, sequence, err) : GK_OK;
}

gk_status gk_sampler_options_read(const gk_file *file, gk_sampler_options *options, gk_error *err) {
    gk_sampling sampling = {.options = *options};
    gk_status status = read_keys(file, &sampling, err);
    if (status == GK_OK)
        *options = sampling.options;
    gk_buf_free(&sampling.unknown_keys);
    return status;
}

gk_status gk_sampling_create(gk_sampling *s, const gk_file *file, const gk_tokenizer *tokenizer, int vocab_size,
                             gk_sampler **out, gk_error *err) {
    GK_TRY(read_keys(file, s, err));
    for (gk_token token = 0; s->ignore_end && token < vocab_size; token++)
        if (gk_token_is_end(tokenizer, token))
            gk_buf_append(&s->biases, &(gk_logit_bias){token, -INFINITY}, sizeof(gk_logit_bias));
    if (s->biases.failed || s->unknown_keys.failed)
        return gk_fail_memory(err);
    s->options.biases = (const gk_logit_bias *)s->biases.data;
    s->options.bias_count = s->biases.len / sizeof(gk_logit_bias);
    struct timespec now;
    if (s->options.seed == UINT32_MAX && clock_gettime(CLOCK_REALTIME, &now) == 0)
        s->options.seed = (uint32_t)(now.tv_sec ^ now.tv_nsec ^ getpid()) & INT32_MAX;
    return gk_sampler_create(vocab_size, &s->options, out, err);
}
