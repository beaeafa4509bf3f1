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

/* Cuts off the plain characters that begin it, and counts them. */
static size_t cut_plain(gk_str *text) {
    size_t chars = 0;
    for (; text->len > 0 && chars < GK_MAX_PLAIN_CHARS; chars++) {
        uint32_t code = 0;
        size_t len = gk_utf8_decode(*text, &code);
        if (len == 0 || code < ' ' || code == '"' || code == '\\')
            break;
        *text = (gk_str){text->ptr + len, text->len - len};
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

static void fill(gk_trie_node *nodes, const entry *entries, size_t count) {
    uint32_t path[GK_MAX_PREFIX_BYTES + 1] = {0}, used = 0;
    size_t depth = 0;
    for (const entry *e = entries; e < entries + count; e++) {
        while (depth > e->shared)
            nodes[path[--depth]].skip = used;
        for (; depth < e->text.len; depth++) {
            path[depth] = used;
            nodes[used++] = (gk_trie_node){depth + 1 == e->text.len ? e->token : -1, .depth = (uint16_t)depth,
                                           .byte = (uint8_t)e->text.ptr[depth]};
        }
    }
    while (depth > 0)
        nodes[path[--depth]].skip = used;
}

static void mark_tokens(gk_token_trie *trie, const gk_tokenizer *tokenizer) {
    for (gk_token token = 0; (size_t)token < tokenizer->vocab.count; token++) {
        gk_str rest = gk_token_trie_text(tokenizer, token);
        size_t chars = cut_plain(&rest);
        if (chars > 0 && rest.len == 0)
            trie->plain[chars * trie->words + (size_t)token / 64] |= (uint64_t)1 << (token % 64);
        if (gk_token_is_end(tokenizer, token))
            trie->ends[trie->end_count++] = token;
    }
    for (size_t i = 0; i < GK_MAX_PLAIN_CHARS * trie->words; i++)
        trie->plain[i + trie->words] |= trie->plain[i];
}

static gk_token_trie *build(gk_arena *scratch, const gk_tokenizer *tokenizer) {
    entry *entries = GK_NEW(scratch, entry, tokenizer->vocab.count),
          *tails = GK_NEW(scratch, entry, tokenizer->vocab.count);
    size_t count = 0, tail_count = 0, ends = 0;
    for (gk_token token = 0; (size_t)token < tokenizer->vocab.count && !scratch->failed; token++) {
        gk_str text = gk_token_trie_text(tokenizer, token), rest = text;
        size_t chars = cut_plain(&rest);
        char *tail = rest.len > 0 ? GK_NEW(scratch, char, 1 + rest.len) : NULL;
        if (tail) {
            *tail = (char)chars;
            memcpy(tail + 1, rest.ptr, rest.len);
            tails[tail_count++] = (entry){{tail, 1 + rest.len}, token};
        }
        if (text.len > 0)
            entries[count++] = (entry){text, token};
        ends += gk_token_is_end(tokenizer, token);
    }
    if (scratch->failed)
        return NULL;
    size_t nodes = sort_entries(entries, count), tail_nodes = sort_entries(tails, tail_count);
    size_t words = (tokenizer->vocab.count + 63) / 64, plain = (GK_MAX_PLAIN_CHARS + 1) * words;
    gk_token_trie *trie = calloc(1, sizeof *trie + plain * sizeof *trie->plain +
                                        (nodes + tail_nodes) * sizeof *trie->nodes + ends * sizeof *trie->ends);
    if (!trie)
        return NULL;
    *trie = (gk_token_trie){nodes, tail_nodes, .words = words, .nodes = (gk_trie_node *)(trie->plain + plain)};
    trie->tails = trie->nodes + nodes;
    trie->ends = (gk_token *)(trie->tails + tail_nodes);
    fill(trie->nodes, entries, count);
    fill(trie->tails, tails, tail_count);
    mark_tokens(trie, tokenizer);
    return trie;
}

const gk_token_trie *gk_token_trie_of(const gk_tokenizer *tokenizer) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    gk_arena scratch = {0};
    pthread_mutex_lock(&lock);
    if (!tokenizer->trie)
        ((gk_tokenizer *)tokenizer)->trie = build(&scratch, tokenizer);
    const gk_token_trie *trie = tokenizer->trie;
    pthread_mutex_unlock(&lock);
    gk_arena_free(&scratch);
    return trie;
}
