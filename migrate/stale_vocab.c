/* The tokenizer of a stale GGUF file. Ids never move. */
#include "format/limits.h"
#include "migrate/steps.h"

#define TOKENS "tokenizer.ggml.tokens"
#define TYPES "tokenizer.ggml.token_type"

static const gk_value *array_of(const gk_plan *plan, const char *key, gk_value_type type) {
    const gk_value *value = gk_meta_get(&plan->meta, key);
    return value && value->type == GK_ARRAY && value->array.type == type ? value : NULL;
}

static void identify_pre_tokenizer(gk_migration *m) {
    const gk_value *merges = array_of(m->plan, "tokenizer.ggml.merges", GK_STRING);
    const char *pre = merges ? gk_pre_tokenizer_of(merges->array.items, merges->array.count) : NULL;
    if (pre) {
        gk_meta_set_string(&m->plan->meta, "tokenizer.ggml.pre", gk_cstr(pre));
        gk_repaired(m, "missing tokenizer.ggml.pre set to %s, whose merges it has", pre);
        return;
    }
    gk_plan_note(m->plan, "it has no tokenizer.ggml.pre and its vocabulary is not a known one, so text may be split "
                          "wrongly; set it with ggkit edit --pre-tokenizer");
}

static void add_special_ids(gk_migration *m) {
    static const char *const keys[] = {"tokenizer.ggml.unknown_token_id", "tokenizer.ggml.bos_token_id",
                                       "tokenizer.ggml.eos_token_id"};
    for (uint32_t id = 0; id < GK_COUNT(keys); id++)
        if (!gk_meta_get(&m->plan->meta, keys[id]))
            gk_meta_set_u32(&m->plan->meta, keys[id], id);
}

/* The first converter from ggjt wrote <0xA> for <0x0A>. */
static size_t pad_byte_tokens(gk_arena *arena, gk_str *tokens, const int32_t *types, size_t count) {
    size_t padded = 0;
    for (size_t id = 0; id < count; id++)
        if (types[id] == GK_TOKEN_BYTE && tokens[id].len == strlen("<0xA>") && gk_str_starts(tokens[id], "<0x")) {
            tokens[id] = gk_arena_printf(arena, "<0x0%c>", tokens[id].ptr[3]);
            padded++;
        }
    return padded;
}

/* The first BPE converters stored raw bytes. A lone byte A1 shows it, as spelled tokens are valid UTF-8. */
static bool spell_raw_tokens(gk_plan *plan, gk_str *tokens, const int32_t *types, size_t count) {
    bool raw = false;
    for (size_t id = 0; id < count; id++)
        raw |= gk_str_is(tokens[id], "\xa1");
    raw &= gk_str_is(gk_meta_string(&plan->meta, "tokenizer.ggml.model"), "gpt2");
    for (size_t id = 0; raw && id < count; id++)
        if (types[id] == GK_TOKEN_NORMAL)
            tokens[id] = gk_spell_bytes(&plan->arena, tokens[id]);
    return raw;
}

static gk_status repair_tokens(gk_migration *m, const gk_value *stored, gk_error *err) {
    gk_plan *plan = m->plan;
    const gk_value *stored_types = array_of(plan, TYPES, GK_I32);
    size_t count = stored->array.count, renamed;
    if (count > GK_MAX_TOKENS)
        return gk_fail(err, GK_ERR_LIMIT, "%s: it has %zu tokens, past the limit of %d", plan->path, count,
                       GK_MAX_TOKENS);
    if (stored_types && stored_types->array.count != count)
        return gk_fail(err, GK_ERR_FORMAT,
                       "%s: it has %zu tokens but %zu token types; give its tokenizer with --vocab-dir", plan->path,
                       count, stored_types->array.count);
    gk_str *tokens = gk_arena_copy(&plan->arena, stored->array.items, count * sizeof *tokens);
    int32_t *types = GK_NEW(&plan->arena, int32_t, count);
    GK_TRY(gk_arena_check(&plan->arena, err));
    for (size_t id = 0; id < count; id++)
        types[id] = stored_types ? (int32_t)gk_value_item(stored_types, id).i : GK_TOKEN_NORMAL;
    size_t padded = pad_byte_tokens(&plan->arena, tokens, types, count);
    bool spelled = spell_raw_tokens(plan, tokens, types, count);
    GK_TRY(gk_rename_duplicates(m, tokens, types, count, &renamed, err));
    if (spelled)
        gk_repaired(m, "tokens of raw bytes spelled as their merges are");
    if (padded)
        gk_repaired(m, "%zu byte tokens spelled with two digits", padded);
    if (renamed)
        gk_repaired(m, "%zu repeated tokens renamed and marked unused", renamed);
    if (padded || spelled || renamed) {
        gk_meta_set_array(&plan->meta, TOKENS, GK_STRING, tokens, count);
        gk_meta_set_array(&plan->meta, TYPES, GK_I32, types, count);
    }
    return GK_OK;
}

static gk_status replace_tokenizer(gk_migration *m, const gk_value *stored, gk_error *err) {
    gk_meta *meta = &m->plan->meta;
    gk_vocab vocab;
    GK_TRY(gk_read_given_vocab(m, stored ? stored->array.items : NULL, stored ? stored->array.count : 0, &vocab, err));
    for (size_t i = meta->count; i-- > 0;)
        if (gk_str_starts(meta->entries[i].key, "tokenizer.ggml."))
            gk_meta_remove(meta, meta->entries[i].key);
    gk_vocab_write(meta, &vocab);
    return GK_OK;
}

gk_status gk_repair_tokenizer(gk_migration *m, gk_error *err) {
    gk_plan *plan = m->plan;
    const gk_value *tokens = array_of(plan, TOKENS, GK_STRING);
    if (m->request.options.vocab_path)
        return replace_tokenizer(m, tokens, err);
    if (!tokens || tokens->array.count == 0)
        return GK_OK;
    GK_TRY(repair_tokens(m, tokens, err));
    gk_str model = gk_meta_string(&plan->meta, "tokenizer.ggml.model");
    if (gk_str_is(model, "gpt2") && !gk_meta_get(&plan->meta, "tokenizer.ggml.pre"))
        identify_pre_tokenizer(m);
    if (gk_str_is(model, "llama") && plan->origin.version < 3)
        add_special_ids(m);
    return GK_OK;
}
