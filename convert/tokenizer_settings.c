/* What the files around a vocabulary say of it: added tokens, which ones start and end a text, and the chat template.
 * Generations of transformers wrote these to different places, and the newer place wins. */
#include <stdlib.h>

#include "convert/tokenizer.h"
#include "format/limits.h"

/* Any may be NULL. */
typedef struct files {
    json_object *tokenizer, *settings, *special, *added, *model, *generation;
} files;

static gk_status load(gk_draft *draft, const char *name, json_object **out, gk_error *err) {
    return gk_json_load(draft->plan, &draft->scratch, gk_path_join(&draft->plan->arena, draft->folder, name), out, err);
}

/* A token is given as its text, or as an object that holds it. */
static gk_str content(json_object *token) {
    return json_object_is_type(token, json_type_object) ? gk_json_text(token, "content") : gk_json_str(token);
}

/* ---- Added tokens */

static gk_status add_token(gk_draft *draft, int64_t id, gk_str text, bool special, gk_error *err) {
    const gk_draft_token *old = gk_draft_token_at(draft, id);
    if (old && gk_str_equal(old->text, text) && old->type != GK_TOKEN_NORMAL && old->type != GK_TOKEN_USER)
        return GK_OK;
    gk_draft_token token = {text, old ? old->score : 0, special ? GK_TOKEN_CONTROL : GK_TOKEN_USER};
    return gk_draft_put(draft, id, token, err);
}

static gk_status add_described(gk_draft *draft, int64_t id, json_object *token, gk_error *err) {
    if (!draft->strips && (gk_json_flag(token, "lstrip", false) || gk_json_flag(token, "rstrip", false))) {
        draft->strips = true;
        gk_plan_note(draft->plan, "added tokens such as %.*s no longer swallow the spaces beside them",
                     GK_STR_ARG(content(token)));
    }
    return add_token(draft, id, content(token), gk_json_flag(token, "special", false), err);
}

static gk_status add_tokens(gk_draft *draft, const files *f, gk_error *err) {
    size_t base_count = gk_draft_count(draft);
    for (gk_json_member m = gk_json_members(f->added); gk_json_next(&m);)
        GK_TRY(add_token(draft, gk_json_index(m.value), gk_cstr(m.key), false, err));
    json_object *listed = gk_json_get(f->tokenizer, "added_tokens");
    for (size_t i = 0; i < gk_json_length(listed); i++) {
        json_object *token = gk_json_at(listed, i);
        GK_TRY(add_described(draft, gk_json_index(gk_json_get(token, "id")), token, err));
    }
    for (gk_json_member m = gk_json_members(gk_json_get(f->settings, "added_tokens_decoder")); gk_json_next(&m);) {
        char *end;
        int64_t id = strtoll(m.key, &end, 10);
        GK_TRY(add_described(draft, end == m.key || *end ? -1 : id, m.value, err));
    }
    return draft->tiktoken && gk_draft_count(draft) == base_count ? gk_draft_llama3_controls(draft, err) : GK_OK;
}

/* ---- Special tokens */

/* Older files list a special token without saying that it is one. An ordinary word that is used for padding stays. */
static void make_control(gk_draft *draft, int32_t id) {
    gk_draft_token *token = gk_draft_token_at(draft, id);
    if (token && (token->type == GK_TOKEN_USER ||
                  (token->type == GK_TOKEN_NORMAL && token->text.len > 2 && token->text.ptr[0] == '<')))
        token->type = GK_TOKEN_CONTROL;
}

static int32_t id_in_range(json_object *id) {
    return (int32_t)GK_MIN(gk_json_index(id), GK_MAX_TOKENS);
}

/* As in transformers, special_tokens_map.json wins unless tokenizer_config.json is new enough to list added tokens. */
static json_object *special_setting(const files *f, const char *key) {
    json_object *newer = gk_json_get(f->settings, key), *older = gk_json_get(f->special, key);
    return older && !(newer && gk_json_get(f->settings, "added_tokens_decoder")) ? older : newer;
}

/* By the tokenizer's name for it; or else as the vocabulary file has it; or else by the model's id for it. */
static void find_special(gk_draft *draft, const files *f, const char *name_key, const char *id_key, int32_t *id) {
    gk_str name = content(special_setting(f, name_key));
    int32_t named = gk_strmap_get(&draft->ids, name);
    if (name.len && named < 0)
        gk_plan_note(draft->plan, "the %s %.*s is not in the vocabulary; is added_tokens.json missing?", name_key,
                     GK_STR_ARG(name));
    json_object *numbered = gk_json_get(f->model, id_key);
    if (named >= 0)
        *id = named;
    else if (*id < 0)
        *id = id_in_range(gk_json_length(numbered) ? gk_json_at(numbered, 0) : numbered);
    make_control(draft, *id);
}

/* A chat model has further tokens that end a reply, and GGUF has room for one. Stale configs name BOS or a word. */
static void find_second_end(gk_draft *draft, json_object *ends) {
    for (size_t i = 0; i < GK_MAX(gk_json_length(ends), 1); i++) {
        int32_t id = id_in_range(gk_json_length(ends) ? gk_json_at(ends, i) : ends);
        const gk_draft_token *token = gk_draft_token_at(draft, id);
        make_control(draft, id);
        if (token && token->type == GK_TOKEN_CONTROL && id != draft->vocab.eos && id != draft->vocab.bos)
            draft->vocab.eot = id;
    }
}

static void find_specials(gk_draft *draft, const files *f) {
    gk_vocab *vocab = &draft->vocab;
    find_special(draft, f, "bos_token", "bos_token_id", &vocab->bos);
    find_special(draft, f, "eos_token", "eos_token_id", &vocab->eos);
    find_special(draft, f, "unk_token", "unk_token_id", &vocab->unknown);
    find_special(draft, f, "pad_token", "pad_token_id", &vocab->padding);
    if (vocab->eos < 0)
        make_control(draft, vocab->eos = gk_strmap_get(&draft->ids, gk_cstr("<|endoftext|>")));
    if (vocab->bos < 0 && vocab->kind == GK_VOCAB_BPE)
        vocab->bos = vocab->eos; /* Without the key, llama.cpp would take token 11. */

    find_second_end(draft, gk_json_get(f->model, "eos_token_id"));
    find_second_end(draft, gk_json_get(f->generation, "eos_token_id"));

    json_object *others = special_setting(f, "additional_special_tokens");
    for (size_t i = 0; i < gk_json_length(others); i++)
        make_control(draft, gk_strmap_get(&draft->ids, content(gk_json_at(others, i))));
}

/* ---- What is put around a text */

static bool take_wrapper(const gk_draft *draft, json_object *item, int32_t *id) {
    int32_t found = gk_strmap_get(&draft->ids, gk_json_text(item, "SpecialToken.id"));
    if (found >= 0)
        *id = found;
    return found >= 0;
}

static void read_post_processor(gk_draft *draft, json_object *step) {
    json_object *steps = gk_json_get(step, "processors"), *items = gk_json_get(step, "single");
    for (size_t i = 0; i < gk_json_length(steps); i++)
        read_post_processor(draft, gk_json_at(steps, i));
    if (gk_json_length(items)) {
        draft->vocab.add_bos = take_wrapper(draft, gk_json_at(items, 0), &draft->vocab.bos);
        draft->vocab.add_eos = take_wrapper(draft, gk_json_at(items, gk_json_length(items) - 1), &draft->vocab.eos);
    }
}

static void read_flags(gk_draft *draft, const files *f) {
    gk_vocab *vocab = &draft->vocab;
    read_post_processor(draft, gk_json_get(f->tokenizer, "post_processor"));
    vocab->add_bos = gk_json_flag(f->settings, "add_bos_token", vocab->add_bos);
    vocab->add_eos = gk_json_flag(f->settings, "add_eos_token", vocab->add_eos);
    if (vocab->kind != GK_VOCAB_BPE)
        vocab->add_space_prefix &= gk_json_flag(f->settings, "add_prefix_space", true);
    else if (!vocab->pre.len && gk_str_starts(gk_json_text(f->settings, "tokenizer_class"), "Qwen2"))
        vocab->pre = gk_cstr("qwen2");
    if (vocab->kind == GK_VOCAB_BPE && gk_json_flag(f->settings, "add_prefix_space", false))
        gk_plan_note(draft->plan, "add_prefix_space is left out: start a prompt with a space to get the same tokens");
}

/* ---- The chat template */

/* The setting is one template, or a list of named ones. */
static gk_str default_template(json_object *setting) {
    for (size_t i = 0; i < gk_json_length(setting); i++)
        if (gk_str_is(gk_json_text(gk_json_at(setting, i), "name"), "default"))
            return gk_json_text(gk_json_at(setting, i), "template");
    return gk_json_str(setting);
}

/* Python reads a text file's CRLF as LF. */
static gk_str with_unix_line_ends(gk_arena *arena, gk_str text) {
    char *copy = GK_NEW(arena, char, text.len);
    size_t len = 0;
    for (size_t i = 0; copy && i < text.len; i++)
        if (text.ptr[i] != '\r' || text.ptr[i + 1] != '\n')
            copy[len++] = text.ptr[i];
    return (gk_str){copy, len};
}

static gk_status read_template(gk_draft *draft, const files *f, gk_error *err) {
    gk_arena *arena = &draft->plan->arena;
    const char *path = gk_path_join(arena, draft->folder, "chat_template.jinja");
    gk_str text = default_template(gk_json_get(f->settings, "chat_template"));
    if (gk_path_exists(path)) {
        GK_TRY(gk_input_text(draft->plan, &draft->scratch, path, GK_MAX_TEMPLATE_BYTES, &text, err));
        text = with_unix_line_ends(&draft->scratch, text);
    }
    if (text.len > GK_MAX_TEMPLATE_BYTES)
        return gk_fail(err, GK_ERR_LIMIT, "%s: the chat template in tokenizer_config.json is past the limit of %s",
                       draft->folder, gk_format_bytes(GK_MAX_TEMPLATE_BYTES).text);
    draft->vocab.chat_template = gk_arena_str(arena, text);
    return GK_OK;
}

gk_status gk_draft_settings(gk_draft *draft, json_object *tokenizer_json, gk_error *err) {
    files f = {.tokenizer = tokenizer_json};
    GK_TRY(load(draft, "tokenizer_config.json", &f.settings, err));
    GK_TRY(load(draft, "special_tokens_map.json", &f.special, err));
    GK_TRY(load(draft, "added_tokens.json", &f.added, err));
    GK_TRY(load(draft, "config.json", &f.model, err));
    GK_TRY(load(draft, "generation_config.json", &f.generation, err));
    GK_TRY(add_tokens(draft, &f, err));
    find_specials(draft, &f);
    read_flags(draft, &f);
    return read_template(draft, &f, err);
}
