#include "serve/request.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "serve/fields.h"
#include "text/tokenizer.h"

/* These cannot change an answer. There is one model, whatever it is called. */
static const char harmless[] = "model user metadata store service_tier safety_identifier prompt_cache_key "
                               "prompt_cache_retention prediction";

/* Fields that we lack, with the values that do nothing. */
static const struct {
    const char *name;
    double off;
} lacking[] = {{"best_of", 1}, {"dry_multiplier", 0}, {"dynatemp_range", 0}, {"top_n_sigma", -1}, {"min_tokens", 0}};

static const gk_tokenizer *tokenizer_of(const gk_fields *f) {
    return f->served->model->tokenizer;
}

/* ---- Prompts */

void gk_set_prompt(gk_fields *f, size_t index, gk_token *tokens, size_t count) {
    gk_request *r = f->request;
    size_t length = (size_t)f->served->length, reply = r->kind <= GK_REQUEST_COMPLETION && r->max_tokens != 0;
    if (gk_arena_defer(&r->arena, free, tokens) && r->prompts)
        r->prompts[index] = (gk_prompt){tokens, count};
    if (r->kind > GK_REQUEST_EMBEDDING || !gk_fields_ok(f))
        return;
    if (count == 0)
        gk_refuse(f, "the input is empty, and this model has no start token; give it some text");
    else if (count + reply > length)
        gk_error_set(&f->err, GK_ERR_LIMIT, "the input has %zu tokens and the context holds %zu%s; shorten it", count,
                     length, reply ? ", with the reply" : "");
}

static void set_text(gk_fields *f, size_t index, gk_str text, unsigned flags) {
    gk_token *tokens;
    size_t count;
    if (gk_fields_ok(f) && gk_tokenize(tokenizer_of(f), text.ptr, text.len, flags, &tokens, &count, &f->err) == GK_OK)
        gk_set_prompt(f, index, tokens, count);
}

static void set_ids(gk_fields *f, size_t index, json_object *list) {
    size_t count = gk_json_length(list);
    gk_token *tokens = malloc(count * sizeof *tokens + 1);
    f->scratch.failed |= !tokens;
    for (size_t i = 0; tokens && i < count; i++) {
        json_object *id = json_object_array_get_idx(list, i);
        tokens[i] = json_object_get_int(id);
        if (!json_object_is_type(id, json_type_int) || (uint32_t)tokens[i] >= f->served->model->hparams.vocab)
            gk_refuse(f, "a token's id must be an integer from 0 to %u", f->served->model->hparams.vocab - 1);
    }
    gk_set_prompt(f, index, tokens, count);
}

static bool make_prompts(gk_fields *f, size_t count) {
    f->request->prompt_count = count;
    f->request->prompts = GK_NEW(&f->request->arena, gk_prompt, count);
    f->request->texts = GK_NEW(&f->request->arena, gk_str, count);
    return !f->request->arena.failed;
}

/* A text or a list of ids, or a list of either. */
static void read_inputs(gk_fields *f, const char *name, size_t most) {
    gk_request *r = f->request;
    json_object *value = gk_field(f, name);
    bool several = gk_json_length(value) && !json_object_is_type(json_object_array_get_idx(value, 0), json_type_int);
    size_t count = several ? gk_json_length(value) : 1;
    if (count > most)
        gk_refuse(f, "'%s' has %zu items and the limit is %zu; send them in several requests", name, count, most);
    if (!gk_fields_ok(f) || !make_prompts(f, count))
        return;
    for (size_t i = 0; i < count && gk_fields_ok(f); i++) {
        json_object *item = several ? json_object_array_get_idx(value, i) : value;
        if (json_object_is_type(item, json_type_string))
            set_text(f, i, r->texts[i] = gk_arena_str(&r->arena, gk_json_str(item)), GK_TOKENIZE_BOS);
        else if (r->kind == GK_REQUEST_COMPLETION && json_object_is_type(item, json_type_array))
            set_ids(f, i, item);
        else
            gk_refuse(f, "'%s' must be a text%s, or a list of those", name,
                      r->kind == GK_REQUEST_COMPLETION ? " or token ids" : "");
    }
}

/* ---- Sampling */

static void read_biases(gk_fields *f, gk_sampler_options *o) {
    json_object *map = gk_field_of(f, "logit_bias", json_type_object);
    gk_buf list = {0};
    gk_buf_append(&list, o->biases, o->bias_count * sizeof *o->biases);
    int vocab = gk_model_vocab_size(f->served->model);
    if (map) {
        json_object_iter item;
        json_object_object_foreachC(map, item) {
            char *end;
            long token = strtol(item.key, &end, 10);
            double bias = json_object_get_double(item.val);
            bool numeric =
                json_object_is_type(item.val, json_type_int) || json_object_is_type(item.val, json_type_double);
            if (end == item.key || *end || token < 0 || token >= vocab || !numeric || !(fabs(bias) <= 100))
                gk_refuse(f, "'logit_bias' must map token ids below %d to numbers from minus 100 to 100", vocab);
            else
                gk_buf_append(&list, &(gk_logit_bias){(gk_token)token, bias == -100 ? -INFINITY : (float)bias},
                              sizeof(gk_logit_bias));
        }
    }
    for (gk_token token = gk_field_flag(f, "ignore_eos", false) ? 0 : vocab; token < vocab; token++)
        if (gk_token_is_end(tokenizer_of(f), token))
            gk_buf_append(&list, &(gk_logit_bias){token, -INFINITY}, sizeof(gk_logit_bias));
    o->biases = gk_arena_copy(&f->request->arena, list.data, list.len);
    o->bias_count = list.len / sizeof *o->biases;
    f->scratch.failed |= list.failed;
    gk_buf_free(&list);
}

static uint64_t new_seed(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

#define READ_REAL(field, name, least, most) o->field = (float)gk_field_real(f, name, least, most, o->field)

static void read_sampling(gk_fields *f) {
    gk_sampler_options *o = &f->request->sampling;
    *o = f->served->sampling;
    READ_REAL(temperature, "temperature", 0, 100);
    READ_REAL(top_p, "top_p", 0, 1);
    READ_REAL(min_p, "min_p", 0, 1);
    READ_REAL(typical_p, "typical_p", 0, 1);
    READ_REAL(xtc_probability, "xtc_probability", 0, 1);
    READ_REAL(xtc_threshold, "xtc_threshold", 0, 1);
    READ_REAL(repeat_penalty, "repetition_penalty", 1e-6, 1e6);
    READ_REAL(repeat_penalty, "repeat_penalty", 1e-6, 1e6);
    READ_REAL(presence_penalty, "presence_penalty", -2, 2);
    READ_REAL(frequency_penalty, "frequency_penalty", -2, 2);
    READ_REAL(mirostat_tau, "mirostat_tau", 0, 1e6);
    READ_REAL(mirostat_eta, "mirostat_eta", 0, 1e6);
    o->mirostat = (int)gk_field_int(f, "mirostat", 0, 2, o->mirostat);
    o->top_k = (int)gk_field_int(f, "top_k", -1, INT32_MAX, o->top_k);
    /* OpenAI's two penalties count the whole reply, and nothing else. */
    f->request->penalizes_prompt = o->presence_penalty == 0 && o->frequency_penalty == 0;
    o->repeat_last_n =
        (int)gk_field_int(f, "repeat_last_n", -1, INT32_MAX, f->request->penalizes_prompt ? o->repeat_last_n : -1);
    int64_t seed = gk_field_int(f, "seed", INT64_MIN, INT64_MAX, (int64_t)o->seed);
    o->seed = seed == -1 || seed == UINT32_MAX ? new_seed() : (uint64_t)seed;
    read_biases(f, o);
}

static void read_stops(gk_fields *f) {
    gk_request *r = f->request;
    json_object *value = gk_field(f, "stop");
    bool several = json_object_is_type(value, json_type_array);
    for (size_t i = 0; i < (several ? gk_json_length(value) : value != NULL); i++) {
        json_object *item = several ? json_object_array_get_idx(value, i) : value;
        if (i == GK_MOST_STOPS || !json_object_is_type(item, json_type_string) ||
            gk_json_str(item).len > GK_MOST_STOP_BYTES) {
            gk_refuse(f, "'stop' must be up to %d texts of up to %d bytes", GK_MOST_STOPS, GK_MOST_STOP_BYTES);
            return;
        }
        if (gk_json_str(item).len > 0)
            r->stops[r->stop_count++] = gk_arena_str(&r->arena, gk_json_str(item));
    }
}

/* ---- Constraints */

static void release_grammar(void *grammar) {
    gk_grammar_free(grammar);
}

static void constrain(gk_fields *f, gk_str text, bool is_schema, gk_grammar **out) {
    if (*out)
        gk_refuse(f, "give only one of 'response_format', 'json_schema', 'grammar' and a forced 'tool_choice'");
    if (!gk_fields_ok(f))
        return;
    if ((is_schema ? gk_grammar_from_schema : gk_grammar_parse)(text, tokenizer_of(f), out, &f->err) == GK_OK)
        gk_arena_defer(&f->request->arena, release_grammar, *out);
    else if (f->err.status != GK_ERR_MEMORY)
        f->err.status = GK_ERR_ARGUMENT;
}

void gk_constrain_to(gk_fields *f, json_object *schema, gk_grammar **out) {
    const char *text = gk_json_render(schema, false);
    f->scratch.failed |= !text;
    if (text)
        constrain(f, gk_cstr(text), true, out);
}

static void read_constraint(gk_fields *f) {
    gk_grammar **out = &f->request->grammar;
    json_object *format = gk_field_of(f, "response_format", json_type_object);
    json_object *schema =
        gk_member(f, gk_member(f, format, "json_schema", json_type_object), "schema", json_type_object);
    schema = schema ? schema : gk_member(f, format, "schema", json_type_object);
    gk_str type = gk_json_str(gk_member(f, format, "type", json_type_string));
    if (schema && gk_is_listed("json_schema json_object", type))
        gk_constrain_to(f, schema, out);
    else if (gk_str_is(type, "json_object"))
        constrain(f, gk_cstr("{\"type\": \"object\"}"), true, out);
    else if (format && !gk_str_is(type, "text"))
        gk_refuse(f, "the type of 'response_format' must be text, json_object, or json_schema with a schema");
    if ((schema = gk_field_of(f, "json_schema", json_type_object)))
        gk_constrain_to(f, schema, out);
    gk_str grammar = gk_json_str(gk_field_of(f, "grammar", json_type_string));
    if (grammar.len > 0)
        constrain(f, grammar, false, out);
}

/* ---- Whole requests */

static void read_generation(gk_fields *f) {
    gk_request *r = f->request;
    if (gk_check_predicts(f->served->model, NULL) != GK_OK)
        gk_refuse(f, "this model is an encoder, which writes no text; use /v1/embeddings");
    r->max_tokens = gk_field_int(f, "n_predict", -1, INT32_MAX, f->served->max_tokens);
    r->max_tokens = gk_field_int(f, "max_tokens", -1, INT32_MAX, r->max_tokens);
    r->max_tokens = gk_field_int(f, "max_completion_tokens", -1, INT32_MAX, r->max_tokens);
    r->copies = (int)gk_field_int(f, "n", 1, GK_MOST_CHOICES, 1);
    r->no_reuse = !gk_field_flag(f, "cache_prompt", true);
    r->stream = gk_field_flag(f, "stream", false);
    r->stream_usage = json_object_get_boolean(
        gk_member(f, gk_field_of(f, "stream_options", json_type_object), "include_usage", json_type_boolean));
    for (size_t i = 0; i < GK_COUNT(lacking); i++)
        if (gk_field_real(f, lacking[i].name, -1e9, 1e9, lacking[i].off) != lacking[i].off)
            gk_refuse(f, "'%s' is not supported; leave it out", lacking[i].name);
    read_sampling(f);
    read_stops(f);
    read_constraint(f);
    if (r->kind == GK_REQUEST_COMPLETION) {
        r->echo = gk_field_flag(f, "echo", false);
        r->top_logprobs = (int)gk_field_int(f, "logprobs", 0, GK_MOST_TOP_LOGPROBS, -1);
        if (gk_json_str(gk_field_of(f, "suffix", json_type_string)).len > 0)
            gk_refuse(f, "'suffix' is not supported; leave it out");
        read_inputs(f, "prompt", (size_t)(GK_MOST_CHOICES / r->copies));
        return;
    }
    json_object *modalities = gk_field_of(f, "modalities", json_type_array);
    for (size_t i = 0; i < gk_json_length(modalities); i++)
        if (!gk_str_is(gk_json_str(gk_json_at(modalities, i)), "text"))
            gk_refuse(f, "'modalities' may list only text");
    int top = (int)gk_field_int(f, "top_logprobs", 0, GK_MOST_TOP_LOGPROBS, 0);
    r->top_logprobs = gk_field_flag(f, "logprobs", top > 0) ? top : -1;
    if (make_prompts(f, 1))
        gk_read_chat(f);
}

static void read_embedding(gk_fields *f) {
    int size = gk_model_embedding_size(f->served->model);
    gk_str format = gk_json_str(gk_field_of(f, "encoding_format", json_type_string));
    f->request->base64 = gk_str_is(format, "base64");
    if (format.len > 0 && !gk_is_listed("float base64", format))
        gk_refuse(f, "'encoding_format' must be float or base64");
    gk_field_int(f, "dimensions", size, size, size);
    read_inputs(f, "input", GK_MOST_INPUTS);
}

static void read_conversion(gk_fields *f) {
    bool to_text = f->request->kind == GK_REQUEST_DETOKENIZE;
    const char *name = to_text ? "tokens" : "content";
    json_object *value = gk_field_of(f, name, to_text ? json_type_array : json_type_string);
    if (!value)
        gk_refuse(f, "'%s' is missing", name);
    if (!make_prompts(f, 1))
        return;
    if (to_text)
        set_ids(f, 0, value);
    else
        set_text(f, 0, gk_json_str(value),
                 (gk_field_flag(f, "add_special", false) ? GK_TOKENIZE_BOS : 0) |
                     (gk_field_flag(f, "parse_special", false) ? GK_TOKENIZE_SPECIAL : 0));
}

static void refuse_unread(gk_fields *f) {
    json_object_iter item;
    json_object_object_foreachC(f->body, item) {
        gk_str name = gk_cstr(item.key);
        if (item.val && !gk_is_listed(harmless, name) && !gk_is_listed(gk_buf_str(&f->read).ptr, name))
            gk_refuse(f, "'%.*s' is not supported; leave it out", GK_STR_ARG(name));
    }
}

/* An object takes json-c hundreds of bytes, so they are counted first. */
static bool parse(gk_fields *f, gk_str body) {
    size_t braces = 0;
    for (size_t i = 0; i < body.len; i++)
        braces += body.ptr[i] == '{';
    size_t bom = gk_str_starts(body, "\xef\xbb\xbf") ? 3 : 0;
    if (braces > GK_MOST_BODY_OBJECTS) {
        gk_refuse(f, "the body has %zu opening braces and the limit is %d", braces, GK_MOST_BODY_OBJECTS);
        return false;
    }
    gk_json_reading read = gk_json_take(&f->scratch, (gk_str){body.ptr + bom, body.len - bom}, 0);
    if (!json_object_is_type(f->body = read.value, json_type_object))
        gk_refuse(f, "the body must be a JSON object in UTF-8, at most %d levels deep; mend it near byte %zu (%s)",
                  GK_MOST_BODY_DEPTH, read.fault ? bom + read.end : 0, read.fault ? read.fault : "it is another value");
    return gk_fields_ok(f);
}

gk_status gk_request_read(const gk_served *served, gk_request_kind kind, gk_str body, gk_request *out, gk_error *err) {
    *out = (gk_request){.kind = kind, .copies = 1, .top_logprobs = -1};
    gk_fields f = {served, out};
    if (parse(&f, body)) {
        (kind <= GK_REQUEST_COMPLETION  ? read_generation
         : kind == GK_REQUEST_EMBEDDING ? read_embedding
                                        : read_conversion)(&f);
        refuse_unread(&f);
    }
    if (f.scratch.failed || f.read.failed || out->arena.failed)
        (void)gk_fail_memory(&f.err);
    gk_buf_free(&f.read);
    gk_arena_free(&f.scratch);
    if (err)
        *err = f.err;
    return f.err.status;
}
