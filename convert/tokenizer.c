/* Choosing among a folder's tokenizer files, and turning the draft that they give into a checked vocabulary. */
#include "convert/tokenizer.h"

#include <inttypes.h>

#include "format/limits.h"
#include "format/sniff.h"
#include "model/pretokenizer.h"

size_t gk_draft_count(const gk_draft *draft) {
    return draft->tokens.len / sizeof(gk_draft_token);
}

gk_draft_token *gk_draft_token_at(const gk_draft *draft, int64_t id) {
    gk_draft_token *tokens = (gk_draft_token *)draft->tokens.data;
    return id >= 0 && (size_t)id < gk_draft_count(draft) && tokens[id].type ? &tokens[id] : NULL;
}

gk_status gk_draft_put(gk_draft *draft, int64_t id, gk_draft_token token, gk_error *err) {
    if (id >= GK_MAX_TOKENS)
        return gk_fail(err, GK_ERR_LIMIT, "%s: token id %" PRId64 " is past the limit of %d tokens", draft->path, id,
                       GK_MAX_TOKENS);
    if (id < 0)
        return gk_fail(err, GK_ERR_FORMAT, "%s: token \"%.*s\" has no valid id; download the tokenizer again",
                       draft->path, GK_STR_ARG(token.text));
    if (!token.text.len)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: token %" PRId64
                       " is empty, or is a NUL in a JSON key; use another of the model's tokenizer files",
                       draft->path, id);
    size_t count = gk_draft_count(draft);
    token.text = gk_arena_str(&draft->plan->arena, token.text);
    if (((size_t)id >= count && !gk_buf_extend(&draft->tokens, ((size_t)id + 1 - count) * sizeof token)) ||
        !gk_strmap_put(&draft->ids, token.text, (int32_t)id))
        return gk_fail_memory(err);
    ((gk_draft_token *)draft->tokens.data)[id] = token;
    return gk_arena_check(&draft->plan->arena, err);
}

void gk_draft_merge(gk_draft *draft, gk_str left, gk_str right) {
    char *text = GK_NEW(&draft->plan->arena, char, left.len + 1 + right.len);
    if (!text)
        return;
    memcpy(text, left.ptr, left.len);
    text[left.len] = ' ';
    memcpy(text + left.len + 1, right.ptr, right.len);
    gk_buf_append(&draft->merges, &(gk_str){text, left.len + 1 + right.len}, sizeof(gk_str));
}

void gk_draft_key(gk_draft *draft, const char *key, gk_value value) {
    gk_buf_append(&draft->other_keys, &(gk_entry){gk_cstr(key), value}, sizeof(gk_entry));
}

/* ---- Choosing the file */

/* NULL if the folder has none of the names, which end with NULL. */
static const char *find_file(gk_draft *draft, const char *const *names) {
    for (; *names; names++) {
        const char *path = gk_path_join(&draft->plan->arena, draft->folder, *names);
        if (gk_path_exists(path))
            return path;
    }
    return NULL;
}

#define FIND_FILE(draft, ...) find_file(draft, (const char *[]){__VA_ARGS__, NULL})

/* SentencePiece's first field is a piece, with the tag 0x0a. tiktoken's first line is a byte in Base64. */
static gk_status read_model_file(gk_draft *draft, gk_error *err) {
    const gk_source *source;
    GK_TRY(gk_plan_open_source(draft->plan, draft->path, &source, err));
    gk_str start = {(const char *)source->data, GK_MIN(source->size, 16)};
    if (gk_str_contains(start, "== "))
        return gk_draft_tiktoken(draft, err);
    if (gk_str_starts(start, "\n"))
        return gk_draft_sentencepiece(draft, source, err);
    return gk_fail_wrong_file(err, source, "a tokenizer");
}

static gk_status read_named_file(gk_draft *draft, json_object **tokenizer_json, gk_error *err) {
    if (gk_str_ends(gk_cstr(draft->path), "vocab.txt"))
        return gk_draft_vocab_txt(draft, err);
    if (!gk_str_ends(gk_cstr(draft->path), ".json") || !gk_path_exists(draft->path))
        return read_model_file(draft, err);
    json_object *root;
    GK_TRY(gk_json_load(draft->plan, &draft->scratch, draft->path, &root, err));
    if (!gk_json_get(root, "model.vocab"))
        return gk_draft_vocab_json(draft, root, err);
    *tokenizer_json = root;
    return gk_draft_tokenizer_json(draft, root, err);
}

/* Meta's first downloads kept one tokenizer above the folders of all sizes. */
static const char *find_model_file(gk_draft *draft) {
    const char *path = FIND_FILE(draft, "tokenizer.model", "spiece.model", "tokenizer.model.v3");
    if (!path && FIND_FILE(draft, "params.json") && !FIND_FILE(draft, "tokenizer.json", "vocab.json"))
        return FIND_FILE(draft, "../tokenizer.model");
    return path;
}

/* Whether the draft has this token of a tokenizer.json at the same id. Control tokens are often renamed there. */
static bool agrees(const gk_draft *draft, int64_t id, const char *text) {
    const gk_draft_token *token = gk_draft_token_at(draft, id);
    return token && (token->type != GK_TOKEN_NORMAL || strcmp(token->text.ptr, text) == 0);
}

/* BPE's vocabulary is an object of ids, and Unigram's a list of pairs. */
static bool restates_draft(const gk_draft *draft, json_object *vocab) {
    for (gk_json_member m = gk_json_members(vocab); gk_json_next(&m);)
        if (!agrees(draft, gk_json_index(m.value), m.key))
            return false;
    for (size_t id = 0; id < gk_json_length(vocab); id++)
        if (!agrees(draft, (int64_t)id, gk_json_str(gk_json_at(gk_json_at(vocab, id), 0)).ptr))
            return false;
    return true;
}

/* tokenizer.json comes first, as in transformers. But if it was made from a SentencePiece file that is there too, and
 * has not been extended or retrained since, that file is better: it has the scores. */
static gk_status read_folder(gk_draft *draft, json_object **tokenizer_json, gk_error *err) {
    const char *json = gk_path_join(&draft->plan->arena, draft->folder, "tokenizer.json");
    GK_TRY(gk_json_load(draft->plan, &draft->scratch, json, tokenizer_json, err));
    bool has_merges = gk_pipeline_is_byte_level(*tokenizer_json) || (*tokenizer_json && gk_draft_is_gemma4(draft));
    if (!has_merges && (draft->path = find_model_file(draft))) {
        GK_TRY(read_model_file(draft, err));
        if (restates_draft(draft, gk_json_get(*tokenizer_json, "model.vocab"))) {
            if (!*tokenizer_json || draft->tiktoken)
                return GK_OK;
            draft->path = json;
            draft->has_scores = true;
            return gk_draft_pipeline(draft, *tokenizer_json, err);
        }
        gk_buf_free(&draft->tokens);
        gk_buf_free(&draft->merges);
        gk_strmap_free(&draft->ids);
        draft->tiktoken = false;
    }
    if (*tokenizer_json) {
        draft->path = json;
        return gk_draft_tokenizer_json(draft, *tokenizer_json, err);
    }
    if (!(draft->path = FIND_FILE(draft, "vocab.json", "vocab.txt")))
        return gk_fail(
            err, GK_ERR_IO,
            "%s: it has no tokenizer.json, tokenizer.model, spiece.model, vocab.json or vocab.txt; copy the model's "
            "tokenizer into it",
            draft->folder);
    return read_named_file(draft, tokenizer_json, err);
}

/* ---- Finishing */

/* An id without a token, among those of the vocabulary file, means that json-c merged two keys or that one is lost. */
static gk_status check_complete(const gk_draft *draft, size_t base_count, gk_error *err) {
    size_t rows = draft->request->rows;
    if (rows && base_count > rows)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it has %zu tokens, but the model has only %zu; use the model's own tokenizer", draft->path,
                       base_count, rows);
    for (size_t id = 0; id < GK_MAX(base_count, 1); id++)
        if (!gk_draft_token_at(draft, (int64_t)id))
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: no token has id %zu, as when one is listed twice or holds a NUL; use another of the "
                           "model's tokenizer files",
                           draft->path, id);
    return GK_OK;
}

static gk_status choose_pre_tokenizer(gk_draft *draft, gk_error *err) {
    const char *name = draft->request->pre;
    if (name && draft->vocab.kind != GK_VOCAB_BPE)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: %s has no pre-tokenizer; name no pre-tokenizer", draft->path,
                       draft->vocab.kind == GK_VOCAB_WORDPIECE ? "WordPiece" : "SentencePiece");
    const gk_pretokenizer *named = name ? gk_pretokenizer_by_name(gk_cstr(name)) : NULL;
    if (name && (!named || named->on_characters))
        return gk_fail(err, GK_ERR_ARGUMENT, "unknown pre-tokenizer \"%s\"; choose one of " GK_USUAL_PRETOKENIZERS,
                       name);
    if (!name && draft->vocab.kind == GK_VOCAB_BPE && !draft->vocab.pre.len) {
        name = draft->tiktoken ? "llama-bpe" : draft->request->family_pre ? draft->request->family_pre : "gpt-2";
        gk_plan_note(draft->plan, "%s does not define a pre-tokenizer: assumed %s; another can be named",
                     gk_path_name(draft->path), name);
    }
    if (name)
        draft->vocab.pre = gk_arena_str(&draft->plan->arena, gk_cstr(name));
    const gk_pretokenizer *pre = draft->vocab.kind == GK_VOCAB_BPE ? gk_pretokenizer_by_name(draft->vocab.pre) : NULL;
    if (draft->ignore_merges >= 0 && draft->ignore_merges != (pre && pre->whole_pieces))
        draft->vocab.flags |= draft->ignore_merges ? GK_VOCAB_IGNORE_MERGES : GK_VOCAB_APPLY_MERGES;
    return GK_OK;
}

static bool is_one_character(gk_str text) {
    size_t len = 1;
    while (len < text.len && (text.ptr[len] & 0xc0) == 0x80)
        len++;
    return len == text.len;
}

/* GGUF's SentencePiece BPE joins any pair that makes a token. OpenLLaMA's tokenizer.json lacks merges for some. */
static void note_unmerged_tokens(gk_draft *draft) {
    /* Llama's own file gives that score to spaces. */
    bool from_merges = gk_str_ends(gk_cstr(draft->path), ".json") && !draft->has_scores;
    for (size_t id = 0; from_merges && id < gk_draft_count(draft); id++) {
        const gk_draft_token *token = gk_draft_token_at(draft, (int64_t)id);
        if (token && token->type == GK_TOKEN_NORMAL && token->score == GK_SCORE_UNMERGED &&
            !is_one_character(token->text)) {
            gk_plan_note(draft->plan,
                         "no merge makes the token \"%.*s\", so some text may be cut differently; add the model's "
                         "tokenizer.model if it has one",
                         GK_STR_ARG(token->text));
            return;
        }
    }
}

static bool is_in_set(const gk_draft *draft, size_t id, size_t set) {
    const gk_draft_token *token = gk_draft_token_at(draft, (int64_t)id);
    return token && (token->sets >> set & 1);
}

static gk_token_set collect_set(gk_draft *draft, size_t token_count, size_t set) {
    size_t count = 0, filled = 0;
    for (size_t id = 0; id < token_count; id++)
        count += is_in_set(draft, id, set);
    int32_t *ids = GK_NEW(&draft->plan->arena, int32_t, count);
    for (size_t id = 0; ids && filled < count; id++)
        if (is_in_set(draft, id, set))
            ids[filled++] = (int32_t)id;
    return (gk_token_set){ids, filled};
}

static gk_status finish(gk_draft *draft, gk_vocab *out, gk_error *err) {
    gk_arena *arena = &draft->plan->arena;
    size_t known = gk_draft_count(draft), count = draft->request->rows ? draft->request->rows : known;
    gk_str *texts = GK_NEW(arena, gk_str, count);
    float *scores = GK_NEW(arena, float, count);
    int32_t *types = GK_NEW(arena, int32_t, count);
    if (!texts || !scores || !types || draft->merges.failed || draft->other_keys.failed)
        return gk_fail_memory(err);
    for (size_t id = 0; id < count; id++) {
        const gk_draft_token *token = gk_draft_token_at(draft, (int64_t)id);
        texts[id] = token ? token->text : gk_arena_printf(arena, "[PAD%zu]", id);
        if (token && token->type == GK_TOKEN_NORMAL && draft->vocab.kind == GK_VOCAB_WORDPIECE)
            texts[id] = gk_wordpiece_spelling(arena, token->text);
        scores[id] = draft->vocab.kind == GK_VOCAB_CHAR_BPE ? GK_ADDED_TOKEN_SCORE : token ? token->score : -10000;
        types[id] = token ? token->type : GK_TOKEN_UNUSED;
    }
    if (known > count)
        gk_plan_note(draft->plan, "added tokens with ids from %zu to %zu are left out: the model has no rows for them",
                     count, known - 1);
    else if (count - known > count / 8 + 256)
        gk_plan_note(draft->plan,
                     "the tokenizer has only %zu tokens for the model's %zu rows; check that it is the model's own",
                     known, count);

    *out = draft->vocab;
    out->count = count;
    out->tokens = texts;
    out->scores = out->kind == GK_VOCAB_BPE || out->kind == GK_VOCAB_WORDPIECE ? NULL : scores;
    out->types = types;
    out->merge_count = draft->merges.len / sizeof(gk_str);
    out->merges = out->merge_count ? gk_arena_copy(arena, draft->merges.data, draft->merges.len) : NULL;
    out->other_key_count = draft->other_keys.len / sizeof(gk_entry);
    out->other_keys = out->other_key_count ? gk_arena_copy(arena, draft->other_keys.data, draft->other_keys.len) : NULL;
    for (size_t set = 0; set < GK_SET_COUNT; set++)
        out->sets[set] = collect_set(draft, count, set);
    int32_t *ids[] = {&out->bos, &out->eos, &out->eot, &out->unknown, &out->padding};
    for (size_t i = 0; i < GK_COUNT(ids); i++)
        if (*ids[i] < 0 || (size_t)*ids[i] >= count)
            *ids[i] = -1;
    out->add_bos &= out->bos >= 0;
    out->add_eos &= out->eos >= 0;
    GK_TRY(gk_arena_check(arena, err));
    return gk_vocab_check_unique(out, draft->path, err);
}

static gk_status read_all(gk_draft *draft, const char *path, gk_vocab *out, gk_error *err) {
    json_object *tokenizer_json = NULL;
    bool folder = gk_path_is_folder(path);
    draft->path = path;
    draft->folder = folder ? path : gk_path_folder(&draft->plan->arena, path);
    const char *config = gk_path_join(&draft->plan->arena, draft->folder, "config.json");
    GK_TRY(gk_json_load(draft->plan, &draft->scratch, config, &draft->config, err));
    draft->model_type =
        draft->request->model_type ? gk_cstr(draft->request->model_type) : gk_json_text(draft->config, "model_type");
    GK_TRY(folder ? read_folder(draft, &tokenizer_json, err) : read_named_file(draft, &tokenizer_json, err));
    size_t base_count = gk_draft_count(draft);
    GK_TRY(gk_draft_settings(draft, tokenizer_json, err));
    GK_TRY(check_complete(draft, base_count, err));
    GK_TRY(choose_pre_tokenizer(draft, err));
    if (draft->vocab.kind == GK_VOCAB_SPM)
        note_unmerged_tokens(draft);
    return finish(draft, out, err);
}

gk_status gk_tokenizer_files_read(gk_plan *plan, const char *path, const gk_tokenizer_request *request, gk_vocab *out,
                                  gk_error *err) {
    gk_draft draft = {.plan = plan, .request = request, .ignore_merges = -1};
    gk_status status = read_all(&draft, path, out, err);
    if (draft.scratch.failed || draft.joined.failed || plan->arena.failed) /* Whatever it seemed to cause. */
        status = gk_fail_memory(err);
    gk_strmap_free(&draft.ids);
    gk_buf_free(&draft.tokens);
    gk_buf_free(&draft.merges);
    gk_buf_free(&draft.joined);
    gk_buf_free(&draft.other_keys);
    gk_arena_free(&draft.scratch);
    return status;
}
