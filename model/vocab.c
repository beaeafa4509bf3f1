#include "model/vocab.h"

#include <utf8proc.h>

#include "model/pretokenizer.h"

#define KEY(name) "tokenizer.ggml." name
#define OUR_KEY(name) "ggkit.tokenizer." name
#define PREPEND_KEY KEY("metaspace.prepend_scheme")
#define CHARSMAP_KEY KEY("precompiled_charsmap")
#define MAX_WORD_KEY OUR_KEY("max_word_chars")

static const char *const model_names[] = {[GK_VOCAB_SPM] = "llama",
                                          [GK_VOCAB_BPE] = "gpt2",
                                          [GK_VOCAB_UNIGRAM] = "t5",
                                          [GK_VOCAB_CHAR_BPE] = "gemma4",
                                          [GK_VOCAB_WORDPIECE] = "bert"};

enum { USUAL_MAX_WORD_CHARS = 100 };

static const struct {
    const char *key;
    size_t offset;
} special_ids[] = {
    {KEY("bos_token_id"), offsetof(gk_vocab, bos)},         {KEY("eos_token_id"), offsetof(gk_vocab, eos)},
    {KEY("eot_token_id"), offsetof(gk_vocab, eot)},         {KEY("unknown_token_id"), offsetof(gk_vocab, unknown)},
    {KEY("padding_token_id"), offsetof(gk_vocab, padding)},
};

static const struct {
    const char *key;
    unsigned if_true, if_false;
} flag_keys[] = {
    {KEY("normalizer.nfc"), GK_VOCAB_NFC},
    {OUR_KEY("nfd"), GK_VOCAB_NFD},
    {OUR_KEY("nfkc"), GK_VOCAB_NFKC},
    {OUR_KEY("nfkd"), GK_VOCAB_NFKD},
    {OUR_KEY("strip_left"), GK_VOCAB_STRIP_LEFT},
    {OUR_KEY("strip_right"), GK_VOCAB_STRIP_RIGHT},
    {OUR_KEY("words_only"), GK_VOCAB_WORDS_ONLY},
    {OUR_KEY("collapse_spaces"), GK_VOCAB_COLLAPSE_SPACES},
    {OUR_KEY("split_spaces"), GK_VOCAB_SPLIT_SPACES},
    {OUR_KEY("add_prefix_space"), GK_VOCAB_PREFIX_SPACE},
    {OUR_KEY("ignore_merges"), GK_VOCAB_IGNORE_MERGES, GK_VOCAB_APPLY_MERGES},
    {OUR_KEY("emit_unk"), GK_VOCAB_EMIT_UNKNOWN},
    {OUR_KEY("fuse_unk"), GK_VOCAB_FUSE_UNKNOWN},
    {KEY("normalizer.lowercase"), GK_VOCAB_LOWERCASE, GK_VOCAB_KEEP_CASE},
    {KEY("normalizer.strip_accents"), GK_VOCAB_STRIP_ACCENTS, GK_VOCAB_KEEP_ACCENTS},
    {OUR_KEY("join_ideographs"), GK_VOCAB_JOIN_IDEOGRAPHS},
};

static const char *const set_keys[GK_SET_COUNT] = {
    [GK_SET_LSTRIP] = OUR_KEY("lstrip_ids"),
    [GK_SET_RSTRIP] = GK_RSTRIP_KEY,
    [GK_SET_SINGLE_WORD] = OUR_KEY("single_word_ids"),
    [GK_SET_NORMALIZED] = OUR_KEY("normalized_ids"),
    [GK_SET_END] = OUR_KEY("end_ids"),
};

static const char *const prepend_names[] = {
    [GK_PREPEND_NEVER] = "never", [GK_PREPEND_FIRST] = "first", [GK_PREPEND_ALWAYS] = "always"};

gk_prepend gk_prepend_named(gk_str name) {
    for (gk_prepend scheme = GK_PREPEND_NEVER; scheme <= GK_PREPEND_ALWAYS; scheme++)
        if (gk_str_is(name, prepend_names[scheme]))
            return scheme;
    return GK_PREPEND_UNSTATED;
}

gk_vocab gk_vocab_defaults(gk_vocab_kind kind) {
    gk_vocab vocab = {.kind = kind,
                      .pre = gk_cstr(""),
                      .bos = -1,
                      .eos = -1,
                      .eot = -1,
                      .unknown = -1,
                      .padding = -1,
                      .chat_template = gk_cstr("")};
    if (kind == GK_VOCAB_SPM) {
        vocab.unknown = 0, vocab.bos = 1, vocab.eos = 2;
        vocab.add_bos = vocab.add_space_prefix = true;
    } else if (kind == GK_VOCAB_UNIGRAM) {
        vocab.padding = 0, vocab.eos = 1, vocab.unknown = 2;
        vocab.add_eos = true;
    } else if (kind == GK_VOCAB_CHAR_BPE) {
        vocab.add_bos = true;
    } else if (kind == GK_VOCAB_WORDPIECE) {
        vocab.padding = 0, vocab.unknown = 100, vocab.bos = 101, vocab.eos = 102;
        vocab.add_bos = vocab.add_eos = true;
        vocab.max_word_chars = USUAL_MAX_WORD_CHARS;
    }
    return vocab;
}

static gk_status fail_key(const gk_plan *plan, const char *key, const char *problem, gk_error *err) {
    return gk_fail(err, GK_ERR_FORMAT, "%s: %s %s; try an upgrade, or take another file's tokenizer", plan->path, key,
                   problem);
}

/* If *count is set, the array must have that many items; otherwise it is set. An absent key leaves *items NULL. */
static gk_status read_list(const gk_plan *plan, const char *key, gk_value_type type, const void **items, size_t *count,
                           gk_error *err) {
    const gk_value *value = gk_meta_get(&plan->meta, key);
    *items = NULL;
    if (!value)
        return GK_OK;
    if (value->type != GK_ARRAY || (value->array.type != type && value->array.count > 0))
        return fail_key(plan, key, "has the wrong type", err);
    if (*count && value->array.count != *count)
        return fail_key(plan, key, "does not have one entry for each token", err);
    *items = value->array.items;
    *count = value->array.count;
    return GK_OK;
}

static gk_status read_lists(const gk_plan *plan, gk_vocab *vocab, gk_error *err) {
    const void *tokens, *scores, *types, *merges;
    GK_TRY(read_list(plan, KEY("tokens"), GK_STRING, &tokens, &vocab->count, err));
    if (vocab->count == 0)
        return fail_key(plan, KEY("tokens"), "is missing or empty", err);
    GK_TRY(read_list(plan, KEY("scores"), GK_F32, &scores, &vocab->count, err));
    GK_TRY(read_list(plan, KEY("token_type"), GK_I32, &types, &vocab->count, err));
    GK_TRY(read_list(plan, KEY("merges"), GK_STRING, &merges, &vocab->merge_count, err));
    if (gk_vocab_has_merges(vocab) && !merges)
        return fail_key(plan, KEY("merges"), "is missing", err);
    vocab->tokens = tokens, vocab->scores = scores, vocab->types = types, vocab->merges = merges;
    return GK_OK;
}

/* An id that is out of range counts as absent, as it does for llama.cpp. */
static gk_status read_id(const gk_plan *plan, const char *key, size_t count, int32_t *id, gk_error *err) {
    const gk_value *value = gk_meta_get(&plan->meta, key);
    if (value && value->type != GK_U32)
        return fail_key(plan, key, "is not a u32", err);
    if (value && value->u < count)
        *id = (int32_t)value->u;
    else if (*id >= (int64_t)count)
        *id = -1;
    return GK_OK;
}

static gk_status read_special_ids(const gk_plan *plan, gk_vocab *vocab, gk_error *err) {
    for (size_t i = 0; i < GK_COUNT(special_ids); i++)
        GK_TRY(
            read_id(plan, special_ids[i].key, vocab->count, (int32_t *)((char *)vocab + special_ids[i].offset), err));
    return GK_OK;
}

/* WordPiece puts [CLS] before every text and [SEP] after it, whatever the keys that ask for start and end tokens say.
 */
static gk_status read_wordpiece(const gk_plan *plan, gk_vocab *vocab, gk_error *err) {
    const gk_value *limit = gk_meta_get(&plan->meta, MAX_WORD_KEY);
    if (limit && limit->type != GK_U32)
        return fail_key(plan, MAX_WORD_KEY, "is not a u32", err);
    if (limit)
        vocab->max_word_chars = (uint32_t)limit->u;
    vocab->add_bos = vocab->add_eos = true;
    vocab->add_space_prefix = false;
    GK_TRY(read_id(plan, KEY("cls_token_id"), vocab->count, &vocab->bos, err));
    return read_id(plan, KEY("seperator_token_id"), vocab->count, &vocab->eos, err);
}

static gk_status read_flag(const gk_plan *plan, const char *key, bool *flag, gk_error *err) {
    const gk_value *value = gk_meta_get(&plan->meta, key);
    if (value && value->type != GK_BOOL)
        return fail_key(plan, key, "is not a bool", err);
    if (value)
        *flag = value->u != 0;
    return GK_OK;
}

static gk_status read_flags(const gk_plan *plan, gk_vocab *vocab, gk_error *err) {
    for (size_t i = 0; i < GK_COUNT(flag_keys); i++) {
        bool flag = false;
        GK_TRY(read_flag(plan, flag_keys[i].key, &flag, err));
        if (gk_meta_get(&plan->meta, flag_keys[i].key))
            vocab->flags |= flag ? flag_keys[i].if_true : flag_keys[i].if_false;
    }
    vocab->prepend = gk_prepend_named(gk_meta_string(&plan->meta, PREPEND_KEY));
    if (!vocab->prepend && gk_meta_get(&plan->meta, PREPEND_KEY))
        return fail_key(plan, PREPEND_KEY, "is none of never, first and always", err);
    const gk_value *rules = gk_meta_get(&plan->meta, CHARSMAP_KEY);
    bool is_signed = rules && rules->type == GK_ARRAY && rules->array.type == GK_I8;
    const void *bytes;
    GK_TRY(read_list(plan, CHARSMAP_KEY, is_signed ? GK_I8 : GK_U8, &bytes, &vocab->charsmap.len, err));
    vocab->charsmap.ptr = bytes;
    return GK_OK;
}

static gk_status read_sets(const gk_plan *plan, gk_vocab *vocab, gk_error *err) {
    for (size_t i = 0; i < GK_SET_COUNT; i++) {
        gk_token_set *set = &vocab->sets[i];
        const void *ids;
        GK_TRY(read_list(plan, set_keys[i], GK_I32, &ids, &set->count, err));
        set->ids = ids;
        for (size_t at = 0; ids && at < set->count; at++)
            if ((size_t)set->ids[at] >= vocab->count)
                return fail_key(plan, set_keys[i], "has an id that no token has", err);
    }
    return GK_OK;
}

gk_status gk_vocab_read(const gk_plan *plan, gk_vocab *out, gk_error *err) {
    gk_str model = gk_meta_string(&plan->meta, KEY("model"));
    if (model.len == 0)
        return fail_key(plan, KEY("model"), "is missing", err);
    size_t kind = 0;
    while (kind < GK_COUNT(model_names) && !gk_str_is(model, model_names[kind]))
        kind++;
    if (kind == GK_COUNT(model_names))
        return gk_fail(err, GK_ERR_UNSUPPORTED,
                       "%s: its tokenizer is '%.*s', and ggkit has llama (SentencePiece), gpt2 and gemma4 (BPE), t5 "
                       "(unigram) and bert (WordPiece)",
                       plan->path, GK_STR_ARG(model));

    *out = gk_vocab_defaults((gk_vocab_kind)kind);
    out->pre = gk_meta_string(&plan->meta, KEY("pre"));
    out->chat_template = gk_meta_string(&plan->meta, "tokenizer.chat_template");
    const gk_pretokenizer *pre = out->kind == GK_VOCAB_BPE ? gk_pretokenizer_by_name(out->pre) : NULL;
    if (pre)
        out->add_bos = pre->add_bos;
    if (pre && pre->on_characters)
        out->kind = GK_VOCAB_CHAR_BPE;
    GK_TRY(read_lists(plan, out, err));
    GK_TRY(read_special_ids(plan, out, err));
    GK_TRY(read_flags(plan, out, err));
    GK_TRY(read_sets(plan, out, err));
    GK_TRY(read_flag(plan, KEY("add_bos_token"), &out->add_bos, err));
    GK_TRY(read_flag(plan, KEY("add_eos_token"), &out->add_eos, err));
    GK_TRY(read_flag(plan, KEY("add_space_prefix"), &out->add_space_prefix, err));
    GK_TRY(read_flag(plan, KEY("remove_extra_whitespaces"), &out->remove_extra_whitespaces, err));
    return out->kind == GK_VOCAB_WORDPIECE ? read_wordpiece(plan, out, err) : GK_OK;
}

gk_status gk_vocab_check_unique(const gk_vocab *vocab, const char *path, gk_error *err) {
    gk_strmap seen = {0};
    gk_status status = gk_strmap_reserve(&seen, vocab->count) ? GK_OK : gk_fail_memory(err);
    for (size_t id = 0; status == GK_OK && id < vocab->count; id++) {
        int32_t earlier = gk_strmap_get(&seen, vocab->tokens[id]);
        if (earlier >= 0)
            status = gk_fail(err, GK_ERR_FORMAT, "%s: tokens %d and %zu are both '%.*s'; upgrade it first", path,
                             earlier, id, GK_STR_ARG(vocab->tokens[id]));
        gk_strmap_put(&seen, vocab->tokens[id], (int32_t)id);
    }
    gk_strmap_free(&seen);
    return status;
}

/* The count of token types is the size of one of the model's tensors, whatever its name says. */
bool gk_is_tokenizer_key(gk_str key) {
    return (gk_str_starts(key, "tokenizer.") && !gk_str_is(key, KEY("token_type_count"))) ||
           gk_str_starts(key, OUR_KEY(""));
}

bool gk_is_template_key(gk_str key) {
    return gk_str_starts(key, "tokenizer.chat_template");
}

static bool is_vocabulary_key(gk_str key) {
    return gk_is_tokenizer_key(key) && !gk_is_template_key(key);
}

void gk_vocab_remove(gk_meta *meta, bool with_templates) {
    gk_meta_remove_all(meta, with_templates ? gk_is_tokenizer_key : is_vocabulary_key);
}

static void write_flags_and_sets(gk_meta *meta, const gk_vocab *vocab) {
    for (size_t i = 0; i < GK_COUNT(flag_keys); i++)
        if (vocab->flags & (flag_keys[i].if_true | flag_keys[i].if_false))
            gk_meta_set_bool(meta, flag_keys[i].key, vocab->flags & flag_keys[i].if_true);
    if (vocab->prepend)
        gk_meta_set_string(meta, PREPEND_KEY, gk_cstr(prepend_names[vocab->prepend]));
    if (vocab->charsmap.len)
        gk_meta_set_array(meta, CHARSMAP_KEY, GK_U8, vocab->charsmap.ptr, vocab->charsmap.len);
    for (size_t i = 0; i < GK_SET_COUNT; i++)
        if (vocab->sets[i].count)
            gk_meta_set_array(meta, set_keys[i], GK_I32, vocab->sets[i].ids, vocab->sets[i].count);
}

void gk_vocab_write(gk_meta *meta, const gk_vocab *vocab) {
    bool has_templates = vocab->chat_template.len;
    for (size_t i = 0; i < vocab->other_key_count; i++)
        has_templates |= gk_is_template_key(vocab->other_keys[i].key);
    gk_vocab_remove(meta, has_templates);
    gk_meta_set_string(meta, KEY("model"), gk_cstr(model_names[vocab->kind]));
    if (vocab->pre.len)
        gk_meta_set_string(meta, KEY("pre"), vocab->pre);
    gk_meta_set_array(meta, KEY("tokens"), GK_STRING, vocab->tokens, vocab->count);
    if (vocab->scores)
        gk_meta_set_array(meta, KEY("scores"), GK_F32, vocab->scores, vocab->count);
    if (vocab->types)
        gk_meta_set_array(meta, KEY("token_type"), GK_I32, vocab->types, vocab->count);
    if (gk_vocab_has_merges(vocab))
        gk_meta_set_array(meta, KEY("merges"), GK_STRING, vocab->merges, vocab->merge_count);
    for (size_t i = 0; i < GK_COUNT(special_ids); i++) {
        int32_t id = *(const int32_t *)((const char *)vocab + special_ids[i].offset);
        if (id >= 0)
            gk_meta_set_u32(meta, special_ids[i].key, (uint32_t)id);
    }
    gk_meta_set_bool(meta, KEY("add_bos_token"), vocab->add_bos);
    gk_meta_set_bool(meta, KEY("add_eos_token"), vocab->add_eos);
    if (vocab->kind == GK_VOCAB_WORDPIECE && vocab->eos >= 0)
        gk_meta_set_u32(meta, KEY("seperator_token_id"), (uint32_t)vocab->eos);
    if (vocab->kind == GK_VOCAB_WORDPIECE && vocab->max_word_chars != USUAL_MAX_WORD_CHARS)
        gk_meta_set_u32(meta, MAX_WORD_KEY, vocab->max_word_chars);
    if (vocab->kind != GK_VOCAB_BPE && vocab->kind != GK_VOCAB_WORDPIECE)
        gk_meta_set_bool(meta, KEY("add_space_prefix"), vocab->add_space_prefix);
    if (vocab->kind == GK_VOCAB_UNIGRAM || vocab->remove_extra_whitespaces)
        gk_meta_set_bool(meta, KEY("remove_extra_whitespaces"), vocab->remove_extra_whitespaces);
    write_flags_and_sets(meta, vocab);
    if (vocab->chat_template.len)
        gk_meta_set_string(meta, "tokenizer.chat_template", vocab->chat_template);
    for (size_t i = 0; i < vocab->other_key_count; i++)
        gk_meta_set(meta, vocab->other_keys[i].key, vocab->other_keys[i].value);
}

/* Bytes that Latin-1 can show stand for themselves. The other 68 (0 to 32, 127 to 160, 173) count up from U+0100. */
uint32_t gk_byte_to_char(uint8_t byte) {
    return byte <= 32                   ? 256u + byte
           : byte >= 127 && byte <= 160 ? 256u + 33 + (byte - 127u)
           : byte == 173                ? 256 + 67
                                        : byte;
}

int gk_char_to_byte(uint32_t c) {
    if (c < 256)
        return gk_byte_to_char((uint8_t)c) == c ? (int)c : -1;
    uint32_t rank = c - 256;
    return rank <= 32 ? (int)rank : rank < 67 ? (int)rank - 33 + 127 : rank == 67 ? 173 : -1;
}

gk_str gk_spell_bytes(gk_arena *arena, gk_str bytes) {
    utf8proc_uint8_t *text = GK_NEW(arena, utf8proc_uint8_t, 2 * bytes.len + 1);
    size_t len = 0;
    for (size_t i = 0; text && i < bytes.len; i++)
        len += (size_t)utf8proc_encode_char((utf8proc_int32_t)gk_byte_to_char((uint8_t)bytes.ptr[i]), text + len);
    return (gk_str){text ? (const char *)text : "", len};
}
