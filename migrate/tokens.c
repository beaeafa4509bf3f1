/* What all vocabularies share: telling known ones apart, keeping tokens unique, and taking the user's instead. */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "migrate/passes.h"

uint64_t gk_fingerprint(uint64_t hash, const gk_str *strings, size_t count) {
    for (size_t i = 0; i < count; i++)
        hash = XXH3_64bits_withSeed(strings[i].ptr, strings[i].len, hash);
    return hash;
}

/* By their merges, which fine-tunes keep even when they add tokens. */
static const struct {
    size_t merges;
    uint64_t fingerprint;
    const char *pre;
} known_vocabularies[] = {
    {50000, 0x336d25121b71904e, "gpt-2"},
    {50009, 0xfdab2f94542cdec8, "olmo"},
    {64784, 0x6e8732356bed58ea, "falcon"},
    {48872, 0x7cfc6d2fc6cf3c80, "starcoder"},
    {48891, 0xb8121b91f2980cfe, "refact"},
    {280147, 0x148c29c51e9cdc56, "llama-bpe"},
    {151387, 0xca068fbc7b4b666a, "qwen2"},
    {253333, 0x54d356028666ea13, "command-r"},
    {31757, 0x61ce7a16e5493e19, "deepseek-coder"},
    {99757, 0xdebbcddc68dd93a0, "deepseek-llm"},
    {99743, 0xfa8d78ec379fee3f, "gpt-2"}, /* Aquila */
    {48900, 0xdd7b055ab02e344b, "smollm"},
    {127049, 0x779d27e3d0e844ca, "llama-bpe"}, /* As rebuilt from the tokens. */
};

const char *gk_pre_tokenizer_of(const gk_str *merges, size_t count) {
    for (size_t i = 0; i < GK_COUNT(known_vocabularies); i++)
        if (count == known_vocabularies[i].merges &&
            gk_fingerprint(0, merges, count) == known_vocabularies[i].fingerprint)
            return known_vocabularies[i].pre;
    return NULL;
}

bool gk_is_markup(gk_str text) {
    return text.len > 2 && ((gk_str_starts(text, "<") && gk_str_ends(text, ">")) ||
                            (gk_str_starts(text, "[") && gk_str_ends(text, "]")) ||
                            (gk_str_starts(text, ">>") && gk_str_ends(text, "<<")));
}

gk_str gk_padding_token(gk_arena *arena, size_t id) {
    return gk_arena_printf(arena, "[PAD%zu]", id);
}

gk_status gk_rename_duplicates(gk_migration *m, gk_str *tokens, int32_t *types, size_t count, size_t *renamed,
                               gk_error *err) {
    gk_arena *arena = &m->plan->arena;
    gk_strmap first = {0};
    bool enough_memory = gk_strmap_reserve(&first, count);
    for (size_t id = count; enough_memory && id-- > 0;)
        enough_memory = gk_strmap_put(&first, tokens[id], (int32_t)id);
    *renamed = 0;
    for (size_t id = 0; enough_memory && id < count; id++) {
        if (gk_strmap_get(&first, tokens[id]) == (int32_t)id)
            continue;
        tokens[id] = gk_padding_token(arena, id);
        for (size_t n = 2; gk_strmap_get(&first, tokens[id]) >= 0 && !arena->failed; n++)
            tokens[id] = gk_arena_printf(arena, "[PAD%zu.%zu]", id, n);
        types[id] = GK_TOKEN_UNUSED;
        ++*renamed;
    }
    gk_strmap_free(&first);
    return enough_memory ? gk_arena_check(arena, err) : gk_fail_memory(err);
}

/* Words of plain letters are spelled alike in every encoding, but for the space before them. */
static bool take_word(gk_str *text) {
    *text = gk_str_trim(*text);
    for (size_t i = 0; i < text->len; i++)
        if (text->ptr[i] < 'a' || text->ptr[i] > 'z')
            return false;
    return text->len > 1;
}

gk_status gk_read_given_vocab(gk_migration *m, const gk_str *stored, size_t count, gk_vocab *out, gk_error *err) {
    gk_plan *plan = m->plan;
    const char *path = m->request.options.vocab_path;
    const gk_tensor *embedding = gk_plan_find(plan, gk_cstr(GK_EMBEDDING_NAME));
    GK_TRY(m->request.read_vocab(plan, path, embedding ? embedding->dim[1] : 0, out, err));
    size_t words = 0, same = 0;
    for (size_t id = 0; id < GK_MIN(count, out->count); id++) {
        gk_str word = stored[id], given = out->tokens[id];
        if (take_word(&word)) {
            words++;
            same += given.len >= word.len && memcmp(given.ptr + given.len - word.len, word.ptr, word.len) == 0;
        }
    }
    if (same < words / 2)
        return gk_fail(
            err, GK_ERR_FORMAT,
            "%s: it is another model's tokenizer, as only %zu of %zu words have the id that they have in %s; "
            "give the one that the model was trained with",
            path, same, words, plan->path);
    gk_repaired(m, "vocabulary taken from %s", path);
    return GK_OK;
}
