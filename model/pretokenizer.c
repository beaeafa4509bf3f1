/* The pre-tokenizers that GGUF files name. Each pattern cuts every piece so far, and what it does not match stays as a
 * piece too. Patterns take linear time: an alternative that scans a run and fails is followed by one that takes the
 * whole run, or skips it. Only jais-2 scans a run of spaces again, once for every 512. */
#include "model/pretokenizer.h"

#include "base/error.h"
#include "base/str.h"

#define CONTRACTION "'s|'t|'re|'ve|'m|'ll|'d"
#define CLITICS "(?i:" CONTRACTION ")"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SIGNS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define NOT_HAN(nor) "[^" nor "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}\\p{sc:Han}]" /* The other letters and marks. */
#define HAN_KANA "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
/* Threes, counted from the right. */
#define THOUSANDS "(?<!\\p{N})\\p{N}{1,2}(?=(?:\\p{N}{3})*+(?!\\p{N}))|\\p{N}{3}"

#define GPT2 CONTRACTION "| ?\\p{L}+| ?\\p{N}+|" SIGNS "|\\s+(?!\\S)"
#define WORDS(digits) CLITICS "|" LEAD "\\p{L}+|\\p{N}" digits "|" SIGNS "[\\r\\n]*|" SPACES
#define BY_CASE(upper, lower, tail) LEAD upper "*" lower "+" tail "|" LEAD upper "+" lower "*" tail
#define CASED(tail, number) BY_CASE(UPPER, LOWER, tail) "|" number "|" SIGNS "[\\r\\n/]*|" SPACES
#define GPT4O CASED(CLITICS "?", "\\p{N}{1,3}")
#define BLOOM " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
#define DEEPSEEK_WORDS                                                                                                 \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|"                                                           \
    "[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+"
#define DEEPSEEK_SCRIPTS "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
#define DEEPSEEK_LETTERS /* Those with case, in an old version of Unicode. */                                          \
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"          \
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"     \
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"         \
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d"                 \
    "\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb"                \
    "\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"            \
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4"           \
    "\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"          \
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"                   \
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
#define ASIAN_SCRIPTS                                                                                                  \
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0e7f"         \
    "\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff"

static const gk_pretokenizer table[] = {
    {"gpt-2 phi-2 mpt olmo jais trillion granite-docling jina-es jina-de jina-v2-es jina-v2-de gigachat a.x-4.0 mellum "
     "modern-bert jina-v1-en jina-v2-code roberta-bpe exaone4",
     {GPT2}},
    {"llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2",
     {WORDS("{1,3}")},
     .add_bos = true,
     .whole_pieces = true},
    {"smaug-bpe dbrx chatglm-bpe", {WORDS("{1,3}")}},
    {"glm4 glm5", {WORDS("{1,3}")}, .whole_pieces = true},
    {"qwen2 deepseek-r1-qwen stablelm2 kormo f2llmv2 domyn-edge megrez hunyuan solar-open grok-2 bailingmoe "
     "bailingmoe2 llada-moe",
     {WORDS("")}},
    {"qwen35", {CLITICS "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES}},
    {"laguna", {"[^\\n]+|\\n+", WORDS("")}},
    {"minicpm5", {"\\p{N}{1,3}", WORDS("+")}, .whole_pieces = true},
    {"seed-coder", {CLITICS "|" LEAD "\\p{L}+|\\p{N}|" SIGNS "|" SPACES}},
    {"ufakzeka", {LEAD "\\p{L}+|\\p{N}|" SIGNS "[\\r\\n]*|" SPACES}},
    {"exaone-moe", {CLITICS "|" LEAD "\\p{L}(?:[\\p{L}\\p{M}]| \\p{L})*+|\\p{N}|" SIGNS "[\\r\\n/]?|" SPACES}},
    {"k2-horizon", {CLITICS "|" LEAD "[\\p{L}\\p{M}\u200c\u200d]+|\\p{N}{1,3}|" SIGNS "[\\r\\n]*|" SPACES}},
    {"jais-2",
     {CLITICS "|" LEAD "\\p{L}+|\\p{N}{1,3}|" SIGNS "[\\r\\n]*|\\s*[\\r\\n]+|"
              "(?:\\s{512}|\\s{256}|\\s{128}|\\s{64}|\\s{32}|\\s{16}|\\s{8}|\\s{4}|\\s{1,2})(?!\\S)|\\s"}},
    {"smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", {"\\p{N}", GPT2}},
    {"falcon", {"[\\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"}},
    {"chameleon",
     {"<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", "[\\t\\n]| {4}| {2}", "\\p{N}", "[\\p{P}!-/:-@\\[-`{-~]", (GPT2)},
     .add_bos = true},
    {"tekken pixtral", {CASED("", "\\p{N}")}, .add_bos = true, .whole_pieces = true},
    {"tekken-num3", {CASED("", THOUSANDS)}, .add_bos = true, .whole_pieces = true},
    {"gpt-4o llama4 kanana2 talkie minimax-m2", {GPT4O}},
    {"inkling2 granite-embed-multi-97m", {GPT4O}, .whole_pieces = true},
    {"tiny_aya cohere2moe", {"(?<!\\d)(?:\\d++\\B(*SKIP)(*F)|\\d{1,2}(?=(?:\\d{3})*+\\b))|\\d{3}", GPT4O}},
    {"youtu",
     {"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-"
      "\ufe4f]+|"
      "[\u3105-\u312f]+|" HAN_KANA,
      CASED(CLITICS "?", "\\p{N}")},
     .whole_pieces = true},
    {"kimi-k2",
     {"\\p{sc:Han}+|" BY_CASE(NOT_HAN("\\p{Ll}"), NOT_HAN("\\p{Lu}\\p{Lt}"), CLITICS "?") "|\\p{N}{1,3}|" SIGNS
                                                                                          "[\\r\\n]*|" SPACES}},
    {"flint", {"\\p{N}{1,3}", HAN_KANA, BY_CASE(UPPER, LOWER, CLITICS "?") "| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES}},
    {"deepseek-v3 hunyuan-dense hy_v4 joyai-llm", {"\\p{N}{1,3}", HAN_KANA, DEEPSEEK_WORDS "[\\r\\n]*|" SPACES}},
    {"spark2_5", {"\\p{N}{1,3}", HAN_KANA, DEEPSEEK_WORDS "|[\\r\\n]|\\s+(?!\\S)|\\s+", "\\p{N}"}},
    {"afmoe", {THOUSANDS, "[" ASIAN_SCRIPTS "]+", DEEPSEEK_WORDS "[\\r\\n]*|" SPACES}},
    {"deepseek-coder", {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_SCRIPTS, "\\p{N}"}},
    {"deepseek-llm",
     {"[\\r\\n]", "\\s?[" DEEPSEEK_LETTERS "]+", "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
      "\\s++(*SKIP)\\z", DEEPSEEK_SCRIPTS, "\\p{N}+"}},
    {"bloom poro-chat gpt3-finnish", {BLOOM}},
    {"viking", {BLOOM, "\\p{N}"}},
    {"superbpe", {"\\p{N}+", THOUSANDS}},
    {"zonos3", {"\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]{2,}[\\r\\n/]*| +(?!\\S)"}},
    {"gemma4 granite-embed-multi-311m sarvam-moe domyn-small", .on_characters = true},
    {"default", {"[\\p{P}$+<=>^~|]+", GPT2, "\\p{N}+", "[0-9]{3}"}},
};

gk_str gk_pretokenizer_next_name(gk_str *names) {
    const char *space = memchr(names->ptr, ' ', names->len);
    gk_str name = {names->ptr, space ? (size_t)(space - names->ptr) : names->len};
    *names = (gk_str){name.ptr + name.len + !!space, names->len - name.len - !!space};
    return name;
}

const gk_pretokenizer *gk_pretokenizer_by_name(gk_str name) {
    if (name.len == 0)
        name = gk_cstr("default");
    for (size_t i = 0; i < GK_COUNT(table); i++)
        for (gk_str names = gk_cstr(table[i].names); names.len;)
            if (gk_str_equal(name, gk_pretokenizer_next_name(&names)))
                return &table[i];
    return NULL;
}

const gk_pretokenizer *gk_pretokenizer_at(size_t index) {
    return index < GK_COUNT(table) ? &table[index] : NULL;
}
