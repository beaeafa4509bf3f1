/* The pre-tokenizers that GGUF files name. Each pattern cuts every piece so far, and what it does not match stays as a
 * piece too. Every pattern takes linear time: an alternative that scans a run and fails is followed by one that takes
 * the whole run. */
#include "model/pretokenizer.h"

#include "base/error.h"
#include "base/str.h"

#define CONTRACTION "'s|'t|'re|'ve|'m|'ll|'d"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SIGNS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"

#define GPT2 CONTRACTION "| ?\\p{L}+| ?\\p{N}+|" SIGNS "|\\s+(?!\\S)"
#define WORDS(digits) "(?i:" CONTRACTION ")|" LEAD "\\p{L}+|\\p{N}{1," #digits "}|" SIGNS "[\\r\\n]*|" SPACES
#define CASED(digits, tail)                                                                                            \
    LEAD UPPER "*" LOWER "+" tail "|" LEAD UPPER "+" LOWER "*" tail "|\\p{N}{1," #digits "}|" SIGNS "[\\r\\n/"         \
               "]*|" SPACES

static const gk_pretokenizer table[] = {
    {"gpt-2", {GPT2}},
    {"phi-2", {GPT2}},
    {"mpt", {GPT2}},
    {"olmo", {GPT2}},
    {"llama-bpe", {WORDS(3)}, .add_bos = true, .whole_pieces = true},
    {"llama3", {WORDS(3)}, .add_bos = true, .whole_pieces = true},
    {"llama-v3", {WORDS(3)}, .add_bos = true, .whole_pieces = true},
    {"falcon3", {WORDS(3)}, .add_bos = true, .whole_pieces = true},
    {"dbrx", {WORDS(3)}},
    {"smaug-bpe", {WORDS(3)}},
    {"glm4", {WORDS(3)}, .whole_pieces = true},
    {"qwen2", {WORDS(1)}},
    {"deepseek-r1-qwen", {WORDS(1)}},
    {"stablelm2", {WORDS(1)}},
    {"starcoder", {"\\p{N}", GPT2}},
    {"smollm", {"\\p{N}", GPT2}},
    {"refact", {"\\p{N}", GPT2}},
    {"command-r", {"\\p{N}", GPT2}},
    {"falcon", {"[\\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"}},
    {"tekken", {CASED(1, "")}, .add_bos = true, .whole_pieces = true},
    {"pixtral", {CASED(1, "")}, .add_bos = true, .whole_pieces = true},
    {"gpt-4o", {CASED(3, "(?i:" CONTRACTION ")?")}},
    {"llama4", {CASED(3, "(?i:" CONTRACTION ")?")}},
    {"default", {"[\\p{P}$+<=>^~|]+", GPT2, "\\p{N}+", "[0-9]{3}"}},
};

const gk_pretokenizer *gk_pretokenizer_by_name(gk_str name) {
    if (name.len == 0)
        name = gk_cstr("default");
    for (size_t i = 0; i < GK_COUNT(table); i++)
        if (gk_str_is(name, table[i].name))
            return &table[i];
    return NULL;
}

const gk_pretokenizer *gk_pretokenizer_at(size_t index) {
    return index < GK_COUNT(table) ? &table[index] : NULL;
}
