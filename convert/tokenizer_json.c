/* The vocabulary and merges of a tokenizer.json, or of the older vocab.json and merges.txt. */
#include "convert/tokenizer.h"
#include "format/limits.h"

static void start(gk_draft *draft, gk_vocab_kind kind) {
    draft->vocab = (gk_vocab){
        .kind = kind, .bos = -1, .eos = -1, .eot = -1, .unknown = -1, .padding = -1, .add_bos = kind == GK_VOCAB_SPM};
}

static gk_status put(gk_draft *draft, int64_t id, gk_str text, float score, gk_error *err) {
    if (gk_draft_token_at(draft, id))
        return gk_fail(err, GK_ERR_FORMAT, "%s: token \"%.*s\" has the id of another; download it again", draft->path,
                       GK_STR_ARG(text));
    bool byte = draft->vocab.kind != GK_VOCAB_BPE && draft->vocab.kind != GK_VOCAB_WORDPIECE && text.len == 6 &&
                gk_str_starts(text, "<0x") && strspn(text.ptr + 3, "0123456789ABCDEF") == 2 && gk_str_ends(text, ">");
    return gk_draft_put(
        draft, id, (gk_draft_token){.text = text, .score = score, .type = byte ? GK_TOKEN_BYTE : GK_TOKEN_NORMAL}, err);
}

gk_status gk_draft_ids(gk_draft *draft, json_object *ids, gk_error *err) {
    if (!gk_strmap_reserve(&draft->ids, gk_json_size(ids)))
        return gk_fail_memory(err);
    for (gk_json_member m = gk_json_members(ids); gk_json_next(&m);)
        GK_TRY(put(draft, gk_json_index(m.value), gk_cstr(m.key), GK_SCORE_UNMERGED, err));
    return GK_OK;
}

/* Byte-level BPE and Gemma 4's keep their merges. SentencePiece's form has scores instead: a token's first merge gives
 * it one. */
static gk_status add_merge(gk_draft *draft, const char *path, size_t rank, gk_str left, gk_str right, gk_error *err) {
    draft->joined.len = 0;
    gk_buf_append(&draft->joined, left.ptr, left.len);
    gk_buf_append(&draft->joined, right.ptr, right.len);
    gk_str both = gk_buf_str(&draft->joined);
    gk_draft_token *token = gk_draft_token_at(draft, gk_strmap_get(&draft->ids, both));
    if (!token || !left.len || !right.len || memchr(both.ptr, ' ', both.len))
        return gk_fail(
            err, GK_ERR_FORMAT,
            "%s: the merge \"%.*s %.*s\" does not join two parts into a token; use the files of one tokenizer", path,
            GK_STR_ARG(left), GK_STR_ARG(right));
    if (gk_vocab_has_merges(&draft->vocab))
        gk_draft_merge(draft, left, right);
    else if (token->score == GK_SCORE_UNMERGED)
        token->score = -(float)rank;
    return GK_OK;
}

static gk_status add_merge_line(gk_draft *draft, const char *path, size_t rank, gk_str line, gk_error *err) {
    const char *space = memchr(line.ptr, ' ', line.len), *end = line.ptr + line.len;
    gk_str left = {line.ptr, (size_t)((space ? space : end) - line.ptr)};
    return add_merge(draft, path, rank, left, space ? (gk_str){space + 1, (size_t)(end - space - 1)} : gk_cstr(""),
                     err);
}

static gk_status check_merges(const gk_draft *draft, const char *path, size_t count, gk_error *err) {
    if (count == 0 && gk_vocab_has_merges(&draft->vocab))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it has no merges; download it again", path);
    return GK_OK;
}

/* Whether some byte that UTF-8 uses has no token. */
static bool lacks_bytes(gk_draft *draft) {
    for (int byte = 0; byte <= 0xf4; byte++) {
        gk_str name = draft->vocab.kind == GK_VOCAB_BPE
                          ? gk_spell_bytes(&draft->scratch, (gk_str){&(char){(char)byte}, 1})
                          : gk_arena_printf(&draft->scratch, "<0x%02X>", byte);
        if (byte != 0xc0 && byte != 0xc1 && gk_strmap_get(&draft->ids, name) < 0)
            return true;
    }
    return false;
}

static gk_status read_unknown_rules(gk_draft *draft, json_object *model, gk_error *err) {
    bool byte_level = draft->vocab.kind == GK_VOCAB_BPE;
    if (!lacks_bytes(draft))
        return GK_OK;
    if (byte_level && gk_json_flag(model, "byte_fallback", false) && gk_strmap_get(&draft->ids, gk_cstr("<0xC4>")) >= 0)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: byte_fallback is not supported after a ByteLevel component; set it to false to do without",
                       draft->path);
    if (draft->vocab.unknown >= 0)
        draft->vocab.flags |= (byte_level ? GK_VOCAB_EMIT_UNKNOWN : 0) |
                              (gk_json_flag(model, "fuse_unk", false) ? GK_VOCAB_FUSE_UNKNOWN : 0);
    return GK_OK;
}

static gk_status read_bpe(gk_draft *draft, json_object *model, gk_error *err) {
    if (gk_json_text(model, "continuing_subword_prefix").len || gk_json_text(model, "end_of_word_suffix").len)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its BPE marks the parts of words; supported: byte-level and SentencePiece BPE",
                       draft->path);
    GK_TRY(gk_draft_ids(draft, gk_json_get(model, "vocab"), err));
    json_object *merges = gk_json_get(model, "merges");
    for (size_t rank = 0; rank < gk_json_length(merges); rank++) {
        json_object *merge = gk_json_at(merges, rank);
        gk_str left = gk_json_str(gk_json_at(merge, 0)), right = gk_json_str(gk_json_at(merge, 1));
        GK_TRY(gk_json_length(merge) ? add_merge(draft, draft->path, rank, left, right, err)
                                     : add_merge_line(draft, draft->path, rank, gk_json_str(merge), err));
    }
    draft->vocab.unknown = gk_strmap_get(&draft->ids, gk_json_text(model, "unk_token"));
    if (draft->vocab.unknown < 0 && draft->vocab.kind != GK_VOCAB_BPE)
        draft->vocab.unknown = gk_strmap_get(&draft->ids, gk_cstr("<unk>"));
    GK_TRY(read_unknown_rules(draft, model, err));
    return check_merges(draft, draft->path, gk_json_length(merges), err);
}

static gk_status read_unigram(gk_draft *draft, json_object *model, gk_error *err) {
    json_object *pieces = gk_json_get(model, "vocab");
    for (size_t id = 0; id < gk_json_length(pieces); id++) {
        json_object *piece = gk_json_at(pieces, id);
        float score = (float)json_object_get_double(gk_json_at(piece, 1));
        GK_TRY(put(draft, (int64_t)id, gk_json_str(gk_json_at(piece, 0)), score, err));
    }
    draft->vocab.unknown = (int32_t)GK_MIN(gk_json_index(gk_json_get(model, "unk_id")), GK_MAX_TOKENS);
    if (!gk_json_flag(model, "byte_fallback", false) && !lacks_bytes(draft))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: it has byte tokens but no byte_fallback, and GGUF always uses them; set that to true",
                       draft->path);
    return GK_OK;
}

gk_status gk_draft_tokenizer_json(gk_draft *draft, json_object *root, gk_error *err) {
    json_object *model = gk_json_get(root, "model");
    gk_str type = gk_json_text(model, "type");
    if (type.len ? gk_str_is(type, "WordPiece") : gk_json_get(model, "max_input_chars_per_word") != NULL)
        return gk_draft_wordpiece_json(draft, root, err);
    bool bpe = type.len ? gk_str_is(type, "BPE") : gk_json_get(model, "merges") != NULL;
    if (bpe && gk_pipeline_is_byte_level(root))
        start(draft, GK_VOCAB_BPE);
    else if (bpe && gk_json_flag(model, "byte_fallback", false))
        start(draft, gk_draft_is_gemma4(draft) ? GK_VOCAB_CHAR_BPE : GK_VOCAB_SPM);
    else if (gk_str_is(type, "Unigram") && !gk_pipeline_is_byte_level(root))
        start(draft, GK_VOCAB_UNIGRAM);
    else
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its \"%.*s\" tokenizer is not supported; supported: BPE with a ByteLevel component or with "
                       "byte_fallback, Unigram and WordPiece",
                       draft->path, GK_STR_ARG(type));
    GK_TRY(bpe ? read_bpe(draft, model, err) : read_unigram(draft, model, err));
    gk_draft_token *unknown = gk_draft_token_at(draft, draft->vocab.unknown);
    if (unknown && draft->vocab.kind != GK_VOCAB_BPE)
        unknown->type = GK_TOKEN_UNKNOWN;
    return gk_draft_pipeline(draft, root, err);
}

gk_status gk_draft_vocab_json(gk_draft *draft, json_object *root, gk_error *err) {
    start(draft, GK_VOCAB_BPE);
    GK_TRY(gk_draft_ids(draft, root, err));
    const char *path = gk_path_join(&draft->plan->arena, draft->folder, "merges.txt");
    gk_str rest, line;
    size_t count = 0;
    GK_TRY(gk_input_text(draft->plan, &draft->scratch, path, GK_MAX_JSON_BYTES, &rest, err));
    while (gk_str_next_line(&rest, &line))
        if ((line = gk_str_trim(line)).len && (count || !gk_str_starts(line, "#version")))
            GK_TRY(add_merge_line(draft, path, count++, line, err));
    return check_merges(draft, path, count, err);
}
