/* What the files around a vocabulary say of it: added tokens, and which ones start and end a text.
 * Generations of transformers wrote these to different places, and the newer place wins. */
#include <stdlib.h>

#include "convert/tokenizer.h"
#include "format/limits.h"

/* Any may be NULL. */
typedef struct files {
    json_object *tokenizer, *settings, *special, *added, *model, *generation;
    gk_str model_type;
} files;

static gk_status load(gk_draft *draft, const char *name, json_object **out, gk_error *err) {
    return gk_json_load(draft->plan, &draft->scratch, gk_path_join(&draft->plan->arena, draft->folder, name), out, err);
}

/* A token is given as its text, or as an object that holds it. */
static gk_str content(json_object *token) {
    return json_object_is_type(token, json_type_object) ? gk_json_text(token, "content") : gk_json_str(token);
}

/* ---- Added tokens */

static gk_status add_token(gk_draft *draft, int64_t id, gk_str text, bool special, unsigned sets, gk_error *err) {
    gk_draft_token *old = gk_draft_token_at(draft, id);
    if (old && gk_str_equal(old->text, text) && old->type != GK_TOKEN_NORMAL && old->type != GK_TOKEN_USER) {
        old->sets = (uint8_t)sets;
        return GK_OK;
    }
    gk_draft_token token = {.text = text,
                            .score = old ? old->score : 0,
                            .type = special ? GK_TOKEN_CONTROL : GK_TOKEN_USER,
                            .sets = (uint8_t)sets};
    return gk_draft_put(draft, id, token, err);
}

static unsigned sets_of(json_object *token, bool special) {
    return (unsigned)gk_json_flag(token, "lstrip", false) << GK_SET_LSTRIP |
           (unsigned)gk_json_flag(token, "rstrip", false) << GK_SET_RSTRIP |
           (unsigned)gk_json_flag(token, "single_word", false) << GK_SET_SINGLE_WORD |
           (unsigned)gk_json_flag(token, "normalized", !special) << GK_SET_NORMALIZED;
}

static gk_status add_described(gk_draft *draft, int64_t id, json_object *token, gk_error *err) {
    bool special = gk_json_flag(token, "special", false);
    return add_token(draft, id, content(token), special, sets_of(token, special), err);
}

static gk_status add_tokens(gk_draft *draft, const files *f, gk_error *err) {
    size_t base_count = gk_draft_count(draft);
    for (gk_json_member m = gk_json_members(f->added); gk_json_next(&m);)
        GK_TRY(add_token(draft, gk_json_index(m.value), gk_cstr(m.key), false, sets_of(NULL, false), err));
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

static bool has_row(const gk_draft *draft, int32_t id) {
    return gk_draft_token_at(draft, id) && (!draft->request->rows || (size_t)id < draft->request->rows);
}

/* Templates may ask for these. */
static void find_lesser_special(gk_draft *draft, const files *f, const char *name_key, const char *key) {
    int32_t id = gk_strmap_get(&draft->ids, content(special_setting(f, name_key)));
    make_control(draft, id);
    if (has_row(draft, id))
        gk_draft_key(draft, key, (gk_value){.type = GK_U32, .u = (uint64_t)id});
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

    find_lesser_special(draft, f, "sep_token", "tokenizer.ggml.seperator_token_id");
    find_lesser_special(draft, f, "cls_token", "tokenizer.ggml.cls_token_id");
    find_lesser_special(draft, f, "mask_token", "tokenizer.ggml.mask_token_id");

    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (size_t list = 0; list < GK_COUNT(lists); list++) {
        json_object *others = special_setting(f, lists[list]);
        for (size_t i = 0; i < gk_json_length(others); i++)
            make_control(draft, gk_strmap_get(&draft->ids, content(gk_json_at(others, i))));
        for (gk_json_member m = gk_json_members(others); gk_json_next(&m);)
            make_control(draft, gk_strmap_get(&draft->ids, content(m.value)));
    }
}

/* ---- What is put around a text */

typedef struct wrapping {
    size_t counts[2]; /* Of the tokens before the text, and after it. */
    int32_t ids[2];
    gk_str refused;
} wrapping;

static void wrap(wrapping *w, bool after, json_object *id) {
    w->counts[after]++;
    w->ids[after] = id_in_range(id);
}

static void read_template_component(wrapping *w, json_object *component) {
    json_object *items = gk_json_get(component, "single"), *tokens = gk_json_get(component, "special_tokens");
    size_t texts = 0;
    for (size_t i = 0; i < gk_json_length(items); i++) {
        gk_str name = gk_json_text(gk_json_at(items, i), "SpecialToken.id");
        json_object *ids = gk_json_get(json_object_object_get(tokens, name.ptr), "ids");
        texts += !name.len;
        for (size_t at = 0; name.len && at < GK_MIN(gk_json_length(ids), 2); at++)
            wrap(w, texts > 0, gk_json_at(ids, at));
        if (name.len && !ids)
            wrap(w, texts > 0, NULL);
    }
    if (texts != 1)
        w->refused = gk_cstr("TemplateProcessing");
}

static void read_post_processor(wrapping *w, json_object *component) {
    gk_str type = gk_json_text(component, "type");
    json_object *components = gk_json_get(component, "processors");
    for (size_t i = 0; i < gk_json_length(components); i++)
        read_post_processor(w, gk_json_at(components, i));
    if (gk_json_get(component, "single")) {
        read_template_component(w, component);
    } else if (gk_json_get(component, "cls")) { /* BERT's and RoBERTa's. */
        wrap(w, false, gk_json_at(gk_json_get(component, "cls"), 1));
        wrap(w, true, gk_json_at(gk_json_get(component, "sep"), 1));
    } else if (!components && !gk_str_is(type, "ByteLevel")) {
        w->refused = type;
    }
}

/* As in transformers, add_bos_token and add_eos_token count only where there is no tokenizer.json. */
static gk_status read_wrapping(gk_draft *draft, const files *f, gk_error *err) {
    gk_vocab *vocab = &draft->vocab;
    if (!f->tokenizer) {
        vocab->add_bos = gk_json_flag(f->settings, "add_bos_token", vocab->add_bos);
        vocab->add_eos = gk_json_flag(f->settings, "add_eos_token", vocab->add_eos);
        return GK_OK;
    }
    wrapping w = {0};
    read_post_processor(&w, gk_json_get(f->tokenizer, "post_processor"));
    if (w.refused.len || w.counts[0] > 1 || w.counts[1] > 1)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its post_processor (%.*s) does more than GGUF can, which is one token before the text and "
                       "one after; move the rest to the chat template",
                       draft->path, GK_STR_ARG(w.refused.len ? w.refused : gk_cstr("several tokens")));
    if ((w.counts[0] && !has_row(draft, w.ids[0])) || (w.counts[1] && !has_row(draft, w.ids[1])))
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: its post_processor adds a token that the model lacks; use the model's own tokenizer",
                       draft->path);
    if ((vocab->add_bos = w.counts[0]))
        vocab->bos = w.ids[0];
    if ((vocab->add_eos = w.counts[1]))
        vocab->eos = w.ids[1];
    return GK_OK;
}

/* ---- What ends a reply */

/* Other runtimes know two keys beside eos_token_id. Those go to control tokens, and the rest to our set. */
static void add_end(gk_draft *draft, int32_t id, int32_t *eom) {
    gk_vocab *vocab = &draft->vocab;
    if (!has_row(draft, id) || id == vocab->eos || id == vocab->eot || id == *eom)
        return;
    make_control(draft, id);
    gk_draft_token *token = gk_draft_token_at(draft, id);
    bool suits_key = token->type == GK_TOKEN_CONTROL && id != vocab->bos;
    if (suits_key && vocab->eot < 0)
        vocab->eot = id;
    else if (suits_key && *eom < 0)
        *eom = id;
    else
        token->sets |= 1 << GK_SET_END;
}

/* `ids` is one or a list. With `stale`, an ordinary word among them is passed over. */
static void add_ends(gk_draft *draft, json_object *ids, bool stale, int32_t *eom) {
    for (size_t i = 0; i < GK_MAX(gk_json_length(ids), 1); i++) {
        int32_t id = id_in_range(gk_json_length(ids) ? gk_json_at(ids, i) : ids);
        make_control(draft, id);
        const gk_draft_token *token = gk_draft_token_at(draft, id);
        if (token && !(stale && token->type != GK_TOKEN_CONTROL))
            add_end(draft, id, eom);
    }
}

/* Passing over one would let replies run on. */
static gk_status check_ends(const gk_draft *draft, json_object *root, const char *file, gk_error *err) {
    static const char *const keys[] = {"eos_token_id", "eom_token_id"};
    for (size_t key = 0; key < GK_COUNT(keys); key++) {
        json_object *ids = gk_json_get(root, keys[key]);
        bool is_list = json_object_is_type(ids, json_type_array);
        for (size_t i = 0; i < (is_list ? gk_json_length(ids) : 1); i++) {
            json_object *id = is_list ? gk_json_at(ids, i) : ids;
            if (id && !json_object_is_type(id, json_type_int))
                return gk_fail(err, GK_ERR_FORMAT, "%s: its %s is no whole number, nor a list of them; correct it",
                               gk_path_join(&draft->plan->arena, draft->folder, file), keys[key]);
        }
    }
    return GK_OK;
}

/* `named_eos` is the tokenizer's own, whose key the post-processor may have taken. */
static void find_ends(gk_draft *draft, const files *f, int32_t named_eos) {
    int32_t eom = -1;
    json_object *generation = gk_json_get(f->generation, "eos_token_id");
    add_end(draft, gk_strmap_get(&draft->ids, content(special_setting(f, "eot_token"))), &eom);
    add_end(draft, named_eos, &eom);
    add_ends(draft, generation, false, &eom);
    /* transformers takes config.json's only for want of the other, so it often holds a default that nobody meant. */
    add_ends(draft, gk_json_get(f->model, "eos_token_id|text_config.eos_token_id"), generation != NULL, &eom);
    add_end(draft, gk_strmap_get(&draft->ids, content(special_setting(f, "eom_token"))), &eom);
    add_ends(draft, gk_json_get(f->generation, "eom_token_id"), false, &eom);
    add_ends(draft, gk_json_get(f->model, "eom_token_id"), false, &eom);
    if (gk_str_starts(f->model_type, "glm4")) { /* A reply ends where the next turn begins. */
        add_end(draft, gk_strmap_get(&draft->ids, gk_cstr("<|user|>")), &eom);
        add_end(draft, gk_strmap_get(&draft->ids, gk_cstr("<|observation|>")), &eom);
    }
    if (eom >= 0)
        gk_draft_key(draft, "tokenizer.ggml.eom_token_id", (gk_value){.type = GK_U32, .u = (uint64_t)eom});
}

/* ---- What the tokenizer's class does */

/* The class that transformers would load. For three families it passes over the class that is named. */
static gk_str tokenizer_class(const files *f) {
    gk_str family = f->model_type, named = gk_json_text(f->settings, "tokenizer_class");
    if (f->tokenizer && (gk_str_is(family, "mistral") || gk_str_is(family, "gpt_bigcode")))
        return gk_cstr("");
    if (gk_str_starts(family, "qwen3_5"))
        return gk_cstr("Qwen3_5Tokenizer");
    if (named.len || (named = gk_json_text(f->model, "tokenizer_class")).len)
        return named;
    if (gk_str_starts(family, "qwen2") || gk_str_starts(family, "qwen3"))
        return gk_cstr("Qwen2Tokenizer");
    if (gk_str_is(family, "gpt2") || gk_str_is(family, "gptj") || gk_str_is(family, "phi"))
        return gk_cstr("GPT2Tokenizer");
    return gk_cstr(gk_str_is(family, "gpt_neox") || gk_str_is(family, "mpt") ? "GPTNeoXTokenizer" : "");
}

static bool is_class(const files *f, const char *name) {
    return gk_str_starts(tokenizer_class(f), name);
}

/* transformers' LlamaTokenizer takes only the vocabulary from the files, and builds its components from two settings.
 */
static void use_llama_components(gk_draft *draft, const files *f) {
    gk_vocab *vocab = &draft->vocab;
    vocab->add_space_prefix = gk_json_flag(f->settings, "add_prefix_space", true);
    vocab->prepend = !vocab->add_space_prefix                     ? GK_PREPEND_NEVER
                     : gk_json_flag(f->settings, "legacy", false) ? GK_PREPEND_ALWAYS
                                                                  : GK_PREPEND_FIRST;
    vocab->flags &= GK_VOCAB_FUSE_UNKNOWN;
    vocab->remove_extra_whitespaces = false;
    vocab->charsmap.len = 0;
    draft->ignore_merges = -1;
}

static gk_status read_byte_level_class(gk_draft *draft, const files *f, gk_error *err) {
    gk_vocab *vocab = &draft->vocab;
    bool qwen35 = is_class(f, "Qwen3_5Tokenizer"), qwen = qwen35 || is_class(f, "Qwen2Tokenizer");
    bool composes = qwen || is_class(f, "GPTNeoXTokenizer");
    if (!f->tokenizer && qwen && !vocab->pre.len)
        vocab->pre = gk_cstr(qwen35 ? "qwen35" : "qwen2");
    if (composes && !(vocab->flags & GK_VOCAB_UNICODE_FORMS))
        vocab->flags |= GK_VOCAB_NFC;
    bool reads_setting = !f->tokenizer || composes || is_class(f, "GPT2Tokenizer");
    if (!reads_setting || !gk_json_flag(f->settings, "add_prefix_space", false))
        return GK_OK;
    vocab->flags |= GK_VOCAB_PREFIX_SPACE;
    return !qwen ? GK_OK
                 : gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: add_prefix_space in tokenizer_config.json would put a space before each of Qwen's "
                           "pieces; set it to false",
                           draft->folder);
}

static gk_status read_class(gk_draft *draft, const files *f, gk_error *err) {
    if (gk_json_flag(f->settings, "split_special_tokens", false))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: split_special_tokens in tokenizer_config.json is not supported; set it to false",
                       draft->folder);
    if (draft->vocab.kind == GK_VOCAB_BPE)
        return read_byte_level_class(draft, f, err);
    if (draft->vocab.kind == GK_VOCAB_SPM && is_class(f, "LlamaTokenizer")) {
        use_llama_components(draft, f);
    } else if (!f->tokenizer) { /* SentencePiece alone: added tokens are cut out before it sees the text. */
        draft->vocab.add_space_prefix &= gk_json_flag(f->settings, "add_prefix_space", true);
        for (size_t id = 0; id < gk_draft_count(draft); id++)
            ((gk_draft_token *)draft->tokens.data)[id].sets &= (uint8_t) ~(1u << GK_SET_NORMALIZED);
    }
    return GK_OK;
}

/* ---- Families */

/* BERT's classes have a default name for each special token. */
static int32_t find_bert_special(gk_draft *draft, const files *f, const char *name_key, const char *usual,
                                 const char *key) {
    gk_str name = content(special_setting(f, name_key));
    int32_t id = gk_strmap_get(&draft->ids, name.len ? name : gk_cstr(usual));
    if (!has_row(draft, id))
        return -1;
    gk_draft_token_at(draft, id)->type = GK_TOKEN_CONTROL;
    if (key)
        gk_draft_key(draft, key, (gk_value){.type = GK_U32, .u = (uint64_t)id});
    return id;
}

static gk_status read_bert_settings(gk_draft *draft, const files *f, gk_error *err) {
    gk_vocab *vocab = &draft->vocab;
    const gk_draft_token *unknown = gk_draft_token_at(draft, vocab->unknown);
    vocab->unknown = find_bert_special(draft, f, "unk_token", unknown ? unknown->text.ptr : "[UNK]", NULL);
    vocab->padding = find_bert_special(draft, f, "pad_token", "[PAD]", NULL);
    vocab->bos = find_bert_special(draft, f, "cls_token", "[CLS]", NULL);
    vocab->eos = find_bert_special(draft, f, "sep_token", "[SEP]", NULL);
    find_bert_special(draft, f, "mask_token", "[MASK]", "tokenizer.ggml.mask_token_id");
    if (f->tokenizer && gk_json_get(f->tokenizer, "post_processor"))
        GK_TRY(read_wrapping(draft, f, err));
    if (vocab->unknown < 0 || vocab->bos < 0 || vocab->eos < 0 || !vocab->add_bos || !vocab->add_eos)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: GGUF's WordPiece needs an unknown token, and one before and one after each text; check "
                       "unk_token, cls_token and sep_token, and the post_processor",
                       draft->path);
    int64_t segments = gk_json_index(gk_json_get(f->model, "type_vocab_size"));
    gk_draft_key(draft, "tokenizer.ggml.seperator_token_id", (gk_value){.type = GK_U32, .u = (uint64_t)vocab->eos});
    gk_draft_key(draft, "tokenizer.ggml.token_type_count",
                 (gk_value){.type = GK_U32, .u = segments < 0 ? 2 : (uint32_t)segments});
    if (!f->tokenizer || is_class(f, "BertTokenizer"))
        gk_draft_bert_normalizer(draft, f->settings);
    return read_class(draft, f, err);
}

static void suit_family(gk_draft *draft) {
    /* Gemma 4 needs its start token. Programs find its thoughts and tool calls by these tags, so they must print. */
    static const char *const tags[] = {"<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
                                       "<|tool_response>", "<tool_response|>", "<|\"|>"};
    bool gemma4 = draft->vocab.kind == GK_VOCAB_CHAR_BPE;
    draft->vocab.add_bos |= gemma4;
    if (gemma4 && gk_draft_token_at(draft, draft->vocab.unknown))
        gk_draft_token_at(draft, draft->vocab.unknown)->type = GK_TOKEN_CONTROL;
    for (size_t i = 0; gemma4 && i < GK_COUNT(tags); i++) {
        gk_draft_token *tag = gk_draft_token_at(draft, gk_strmap_get(&draft->ids, gk_cstr(tags[i])));
        if (tag)
            tag->type = GK_TOKEN_USER;
    }
    /* Without the key, a Phi-3 would be taken to strip white space after its special tokens. */
    bool strips = false;
    for (size_t id = 0; id < gk_draft_count(draft); id++)
        strips |= ((gk_draft_token *)draft->tokens.data)[id].sets >> GK_SET_RSTRIP & 1;
    if (!strips && gk_str_is(draft->model_type, "phi3"))
        gk_draft_key(draft, GK_RSTRIP_KEY, (gk_value){.type = GK_ARRAY, .array = {.type = GK_I32}});
}

gk_status gk_draft_settings(gk_draft *draft, json_object *tokenizer_json, gk_error *err) {
    files f = {.tokenizer = tokenizer_json, .model = draft->config, .model_type = draft->model_type};
    GK_TRY(load(draft, "tokenizer_config.json", &f.settings, err));
    GK_TRY(load(draft, "special_tokens_map.json", &f.special, err));
    GK_TRY(load(draft, "added_tokens.json", &f.added, err));
    GK_TRY(load(draft, "generation_config.json", &f.generation, err));
    GK_TRY(check_ends(draft, f.model, "config.json", err));
    GK_TRY(check_ends(draft, f.generation, "generation_config.json", err));
    GK_TRY(add_tokens(draft, &f, err));
    if (draft->vocab.kind == GK_VOCAB_WORDPIECE)
        return read_bert_settings(draft, &f, err);
    find_specials(draft, &f);
    int32_t named_eos = draft->vocab.eos;
    GK_TRY(read_wrapping(draft, &f, err));
    find_ends(draft, &f, named_eos);
    GK_TRY(read_class(draft, &f, err));
    suit_family(draft);
    return gk_draft_templates(draft, f.settings, err);
}
