/* What is BERT's own in a checkpoint's tokenizer: vocab.txt, its normalizer, and how GGUF spells its tokens. */
#include "convert/tokenizer.h"
#include "format/limits.h"

static void start(gk_draft *draft) {
    draft->vocab = gk_vocab_defaults(GK_VOCAB_WORDPIECE);
    draft->vocab.pre = gk_cstr("bert-bge"); /* Nothing reads it, but llama.cpp's files have it. */
    draft->vocab.bos = draft->vocab.eos = draft->vocab.unknown = draft->vocab.padding = -1;
}

static void set_either(gk_vocab *vocab, json_object *root, const char *key, unsigned if_true, unsigned if_false) {
    if (gk_json_get(root, key))
        vocab->flags = (vocab->flags & ~(if_true | if_false)) | (gk_json_flag(root, key, true) ? if_true : if_false);
}

/* tokenizer.json and tokenizer_config.json have the same three settings, under other names. */
void gk_draft_bert_normalizer(gk_draft *draft, json_object *root) {
    set_either(&draft->vocab, root, "lowercase|do_lower_case", GK_VOCAB_LOWERCASE, GK_VOCAB_KEEP_CASE);
    set_either(&draft->vocab, root, "strip_accents", GK_VOCAB_STRIP_ACCENTS, GK_VOCAB_KEEP_ACCENTS);
    set_either(&draft->vocab, root, "handle_chinese_chars|tokenize_chinese_chars", 0, GK_VOCAB_JOIN_IDEOGRAPHS);
}

gk_status gk_draft_vocab_txt(gk_draft *draft, gk_error *err) {
    start(draft);
    draft->vocab.flags = GK_VOCAB_LOWERCASE;
    gk_str rest, line;
    GK_TRY(gk_input_text(draft->plan, &draft->scratch, draft->path, GK_MAX_JSON_BYTES, &rest, err));
    for (int64_t id = 0; gk_str_next_line(&rest, &line); id++)
        GK_TRY(gk_draft_put(draft, id, (gk_draft_token){.text = line, .type = GK_TOKEN_NORMAL}, err));
    return GK_OK;
}

gk_status gk_draft_wordpiece_json(gk_draft *draft, json_object *root, gk_error *err) {
    start(draft);
    json_object *model = gk_json_get(root, "model"), *normalizer = gk_json_get(root, "normalizer");
    gk_str prefix = gk_json_text(model, "continuing_subword_prefix");
    const char *unusual =
        !gk_str_is(gk_json_text(normalizer, "type"), "BertNormalizer") || !gk_json_flag(normalizer, "clean_text", true)
            ? "normalizer"
        : !gk_str_is(gk_json_text(root, "pre_tokenizer.type"), "BertPreTokenizer") ? "pre_tokenizer"
        : !gk_str_is(prefix, "##")                                                 ? "continuing_subword_prefix"
                                                                                   : NULL;
    if (unusual)
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its %s is not supported in WordPiece; supported: BertNormalizer with clean_text, "
                       "BertPreTokenizer, and ##",
                       draft->path, unusual);
    gk_draft_bert_normalizer(draft, normalizer);
    int64_t limit = gk_json_index(gk_json_get(model, "max_input_chars_per_word"));
    if (limit >= 0)
        draft->vocab.max_word_chars = (uint32_t)GK_MIN(limit, UINT32_MAX);
    GK_TRY(gk_draft_ids(draft, gk_json_get(model, "vocab"), err));
    draft->vocab.unknown = gk_strmap_get(&draft->ids, gk_json_text(model, "unk_token"));
    return GK_OK;
}

gk_str gk_wordpiece_spelling(gk_arena *arena, gk_str text) {
    if (text.len > 2 && gk_str_starts(text, "##"))
        return (gk_str){text.ptr + 2, text.len - 2};
    return gk_arena_printf(arena, GK_SPACE_MARK "%s", text.ptr);
}
