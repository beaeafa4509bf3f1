/* tiktoken's file, as Meta ships it with Llama 3: a line for each token, with its bytes in Base64 and its rank. */
#include <stdlib.h>

#include "convert/tokenizer.h"
#include "format/limits.h"

/* Bounds the search for merges, which is quadratic in it. Llama 3's longest token has 128 bytes. */
enum { MAX_TOKEN_BYTES = 1024 };

static bool parse_line(gk_str line, char bytes[MAX_TOKEN_BYTES], size_t *len, int64_t *rank) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const char *at = line.ptr, *end = at + line.len;
    uint32_t bits = 0, held = 0;
    *len = 0;
    for (const char *digit; at < end && *len < MAX_TOKEN_BYTES && *at && (digit = strchr(digits, *at)); at++) {
        bits = bits << 6 | (uint32_t)(digit - digits);
        if ((held += 6) >= 8)
            bytes[(*len)++] = (char)(bits >> (held -= 8));
    }
    at += strspn(at, "=");
    char *stop;
    *rank = strtoll(at, &stop, 10);
    return at < end && (*at == ' ' || *at == '\t') && stop == end;
}

/* tiktoken joins any two neighbours that make a token, lowest rank first. So every way to cut a token in two is a
 * merge. A cut within a spelled byte gives no tokens. */
static void derive_merges(gk_draft *draft) {
    for (size_t id = 0; id < gk_draft_count(draft); id++) {
        const gk_draft_token *token = gk_draft_token_at(draft, (int64_t)id);
        for (size_t cut = 1; token && cut < token->text.len; cut++) {
            gk_str left = {token->text.ptr, cut}, right = {token->text.ptr + cut, token->text.len - cut};
            if (gk_strmap_get(&draft->ids, left) >= 0 && gk_strmap_get(&draft->ids, right) >= 0)
                gk_draft_merge(draft, left, right);
        }
    }
}

gk_status gk_draft_tiktoken(gk_draft *draft, gk_error *err) {
    draft->vocab = gk_vocab_defaults(GK_VOCAB_BPE);
    draft->tiktoken = true;
    gk_str rest, line;
    GK_TRY(gk_read_text(&draft->scratch, draft->path, GK_MAX_JSON_BYTES, &rest, err));
    for (size_t number = 1; gk_str_next_line(&rest, &line); number++) {
        char bytes[MAX_TOKEN_BYTES];
        size_t len;
        int64_t rank;
        if (!(line = gk_str_trim(line)).len)
            continue;
        if (!parse_line(line, bytes, &len, &rank))
            return gk_fail(err, GK_ERR_FORMAT, "%s: line %zu is not a token in Base64 and its rank; download it again",
                           draft->path, number);
        gk_str text = gk_spell_bytes(&draft->scratch, (gk_str){bytes, len});
        GK_TRY(gk_draft_put(draft, rank, (gk_draft_token){.text = text, .type = GK_TOKEN_NORMAL}, err));
    }
    derive_merges(draft);
    return GK_OK;
}

gk_status gk_draft_llama3_controls(gk_draft *draft, gk_error *err) {
    enum { BOS = 0, EOS = 1, EOT = 9 };
    static const char *const names[256] = {
        [BOS] = "begin_of_text", [EOS] = "end_of_text", [4] = "finetune_right_pad_id",
        [6] = "start_header_id", [7] = "end_header_id", [8] = "eom_id",
        [EOT] = "eot_id",        [10] = "python_tag"};
    int32_t first = (int32_t)gk_draft_count(draft);
    for (int32_t i = 0, reserved = 0; i < (int32_t)GK_COUNT(names); i++) {
        gk_str text = names[i] ? gk_arena_printf(&draft->scratch, "<|%s|>", names[i])
                               : gk_arena_printf(&draft->scratch, "<|reserved_special_token_%d|>", reserved++);
        GK_TRY(gk_draft_put(draft, first + i, (gk_draft_token){.text = text, .type = GK_TOKEN_CONTROL}, err));
    }
    draft->vocab.bos = first + BOS;
    draft->vocab.eos = first + EOS;
    draft->vocab.eot = first + EOT;
    draft->vocab.add_bos = true;
    return GK_OK;
}
