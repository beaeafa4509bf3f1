#include "text/token_trie.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct {
    gk_str text;
    gk_token token;
    uint32_t shared; /* Nodes that it has in common with the entry before. */
} entry;

gk_str gk_token_trie_text(const gk_tokenizer *tokenizer, gk_token token) {
    gk_str text = gk_token_text(tokenizer, token);
    bool usable = text.len > 0 && text.len <= GK_MAX_PREFIX_BYTES &&
                  !(tokenizer->traits[token] & (GK_TRAIT_CONTROL | GK_TRAIT_END));
    return usable ? text : gk_cstr("");
}

/* 0 unless the text is that of a plain token. */
static size_t plain_chars(gk_str text) {
    size_t chars = 0;
    for (size_t at = 0, len; at < text.len; at += len) {
        uint32_t code = 0;
        len = gk_utf8_decode((gk_str){text.ptr + at, text.len - at}, &code);
        if (len == 0 || code < ' ' || code == '"' || code == '\\' || ++chars > GK_MAX_PLAIN_CHARS)
            return 0;
    }
    return chars;
}

static int by_text(const void *left, const void *right) {
    return gk_str_compare(((const entry *)left)->text, ((const entry *)right)->text);
}

/* Gives the number of nodes. */
static size_t sort_entries(entry *entries, size_t count) {
    size_t nodes = 0;
    qsort(entries, count, sizeof *entries, by_text);
    for (size_t i = 0; i < count; i++) {
        entry *e = &entries[i];
        size_t most = i ? GK_MIN(e[-1].text.len, e->text.len - 1) : 0;
        while (e->shared < most && e->text.ptr[e->shared] == e[-1].text.ptr[e->shared])
            e->shared++;
        nodes += e->text.len - e->shared;
    }
    return nodes;
}

static void fill(gk_token_trie *trie, const entry *entries, size_t count) {
    gk_trie_node *nodes = trie->nodes;
    uint32_t path[GK_MAX_PREFIX_BYTES] = {0}, used = 0;
    size_t depth = 0;
    for (const entry *e = entries; e < entries + count; e++) {
        while (depth > e->shared)
            nodes[path[--depth]].skip = used;
        for (; depth < e->text.len; depth++) {
            path[depth] = used;
            nodes[used++] = (gk_trie_node){depth + 1 == e->text.len ? e->token : -1, .depth = (uint16_t)depth,
                                           .byte = (uint8_t)e->text.ptr[depth]};
        }
        size_t chars = plain_chars(e->text);
        if (chars > 0)
            trie->plain[chars * trie->words + (size_t)e->token / 64] |= (uint64_t)1 << (e->token % 64);
        for (size_t i = 0; chars == 0 && i < depth; i++)
            nodes[path[i]].mixed = true;
    }
    while (depth > 0)
        nodes[path[--depth]].skip = used;
    for (size_t i = 0; i < GK_MAX_PLAIN_CHARS * trie->words; i++)
        trie->plain[i + trie->words] |= trie->plain[i];
}

static gk_token_trie *build(const gk_tokenizer *tokenizer) {
    entry *entries = calloc(tokenizer->vocab.count + 1, sizeof *entries);
    if (!entries)
        return NULL;
    size_t count = 0, ends = 0;
    for (gk_token token = 0; (size_t)token < tokenizer->vocab.count; token++) {
        entries[count] = (entry){gk_token_trie_text(tokenizer, token), token};
        count += entries[count].text.len > 0;
        ends += gk_token_is_end(tokenizer, token);
    }
    size_t nodes = sort_entries(entries, count);
    size_t words = (tokenizer->vocab.count + 63) / 64, plain = (GK_MAX_PLAIN_CHARS + 1) * words;
    gk_token_trie *trie =
        calloc(1, sizeof *trie + plain * sizeof *trie->plain + nodes * sizeof *trie->nodes + ends * sizeof *trie->ends);
    if (trie) {
        *trie = (gk_token_trie){.count = nodes, .words = words, .nodes = (gk_trie_node *)(trie->plain + plain)};
        trie->ends = (gk_token *)(trie->nodes + nodes);
        fill(trie, entries, count);
        for (gk_token token = 0; trie->end_count < ends; token++)
            if (gk_token_is_end(tokenizer, token))
                trie->ends[trie->end_count++] = token;
    }
    free(entries);
    return trie;
}

const gk_token_trie *gk_token_trie_of(const gk_tokenizer *tokenizer) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!tokenizer->trie)
        ((gk_tokenizer *)tokenizer)->trie = build(tokenizer);
    const gk_token_trie *trie = tokenizer->trie;
    pthread_mutex_unlock(&lock);
    return trie;
}
