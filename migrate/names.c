#include "migrate/names.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/source.h"
#include "base/str.h"

/* A row applies if the name has all of its terms, each in one of the spellings between bars. A term is one or more
 * whole words of the name run together, so "llama2" is in Llama-2-7B and llama2_13b, but not in llama-20b. A long
 * term may also be part of a word, as in medalpaca, and a dot stands for any separator. For each field, the first row
 * that applies and has a value wins. */
// clang-format off
#define LLAMA_2 "llama2|llamav2|llama27b|llama213b|llama270b|l2|llongma2"
static const struct {
    const char *terms;
    gk_name_hints hints;
} rows[] = {
    {"8k|8192",                                   {.context = 8192}},
    {"16k|16384",                                 {.context = 16384}},
    {"32k|32768",                                 {.context = 32768}},
    {"yarn",                                      {GK_LINEAGE_LLAMA_2, .uses_yarn = true}},

    {"codellama|phind|wizardcoderpython",         {GK_LINEAGE_CODE_LLAMA}},
    {"wizardcoder 34b",                           {GK_LINEAGE_CODE_LLAMA}},
    {"openllama",                                 {GK_LINEAGE_LLAMA_1}},
    {"llongma2",                                  {GK_LINEAGE_LLAMA_2, .context = 8192}},
    {"chinese alpaca2",                           {GK_LINEAGE_LLAMA_2, .chat_template = "llama2"}},
    {LLAMA_2,                                     {GK_LINEAGE_LLAMA_2}},
    {"vicuna|longchat v15|1.5",                   {GK_LINEAGE_LLAMA_2}},
    {"wizardlm 13b v12|1.2",                      {GK_LINEAGE_LLAMA_2}},
    {"platypus2|stablebeluga|wizardmath|mythomax", {GK_LINEAGE_LLAMA_2}},
    {"superhot",                                  {GK_LINEAGE_LLAMA_1, .context = 8192}},
    {"llama1|llamav1|longchat|llongma",           {GK_LINEAGE_LLAMA_1}},
    {"vicuna v0|v11|v13|1.1|1.3",                 {GK_LINEAGE_LLAMA_1}},

    {"zephyr",                                    {.chat_template = "zephyr"}},
    {"hermes2",                                   {.chat_template = "chatml"}},
    {"mistral openorca|dolphin",                  {.chat_template = "chatml"}},
    {"mpt chat",                                  {.chat_template = "chatml"}},
    {"alpaca|hermes|wizardcoder|wizardmath|mythomax|chronos|platypus|platypus2|dolly",
                                                  {.chat_template = "alpaca"}},
    {"mpt instruct",                              {.chat_template = "alpaca"}},
    {"vicuna|longchat|samantha|airoboros",        {.chat_template = "vicuna"}},
    {"wizardlm v10|v11|v12|1.0|1.1|1.2",          {.chat_template = "vicuna"}},
    {"codellama|mistral instruct",                {.chat_template = "llama2"}},
    {LLAMA_2 " chat|instruct",                    {.chat_template = "llama2"}},
};
// clang-format on

typedef struct {
    char letters[2 * NAME_MAX + 1];  /* In lower case, without separators. */
    bool boundary[2 * NAME_MAX + 1]; /* Whether a word starts or ends before this letter. */
    size_t len;
} words;

/* The letters after a number belong to it in sizes and types: 2b, 8k, 2bit, 7B in 7BChat. */
static bool starts_unit(const char *text) {
    size_t len = strncasecmp(text, "bit", 3) == 0 ? 3 : strchr("bkmBKM", text[0]) ? 1 : 0;
    return len && !islower((uint8_t)text[len]) && !(isupper((uint8_t)text[len]) && isupper((uint8_t)text[len + 1]));
}

static bool starts_word(const char *start, const char *at) {
    uint8_t before = at > start ? (uint8_t)at[-1] : ' ', here = (uint8_t)at[0];
    if (!isalnum(before))
        return true;
    if (at - start > 1 && isdigit((uint8_t)at[-2]) && strchr("bkBK", before) && strncasecmp(at - 1, "bit", 3) != 0)
        return true; /* After a size: 7bchat. */
    if (isdigit(here))
        return !isdigit(before) && !(tolower(before) == 'q' && (at == start + 1 || !isalpha((uint8_t)at[-2])));
    if (isdigit(before))
        return !starts_unit(at);
    return isupper(here) && (islower(before) || islower((uint8_t)at[1]));
}

static void add_words(words *w, gk_str name) {
    for (size_t i = 0; i < GK_MIN(name.len, NAME_MAX); i++)
        if ((uint8_t)name.ptr[i] < 128 && isalnum((uint8_t)name.ptr[i])) {
            w->boundary[w->len] = starts_word(name.ptr, name.ptr + i);
            w->letters[w->len++] = (char)tolower((uint8_t)name.ptr[i]);
        }
    w->boundary[w->len] = true;
}

static bool is_spelled_at(const words *w, size_t at, gk_str spelling) {
    enum { LONG_TERM = 6 };
    bool is_long = spelling.len >= LONG_TERM;
    if (!w->boundary[at] && !is_long)
        return false;
    for (size_t i = 0; i < spelling.len; i++)
        if (spelling.ptr[i] == '.' ? !w->boundary[at] : at == w->len || w->letters[at++] != spelling.ptr[i])
            return false;
    return w->boundary[at] || (is_long && isalpha((uint8_t)spelling.ptr[spelling.len - 1]));
}

static bool has_spelling(const words *w, gk_str spelling) {
    for (size_t at = 0; at < w->len; at++)
        if (is_spelled_at(w, at, spelling))
            return true;
    return false;
}

static bool has_terms(const words *w, const char *terms) {
    for (bool found = false;; terms++) {
        gk_str spelling = {terms, strcspn(terms, "| ")};
        found |= has_spelling(w, spelling);
        terms += spelling.len;
        if (*terms != '|' && (!found || !*terms))
            return found;
        found &= *terms == '|';
    }
}

/* The tools' own names for their output: ggml-model-q4_0.bin, model.bin, ggml-model-f16.gguf. */
static bool is_generic(const char *name) {
    return strncasecmp(name, "ggml-model", 10) == 0 || strncasecmp(name, "ggml_model", 10) == 0 ||
           (strncasecmp(name, "model", 5) == 0 && !isalpha((uint8_t)name[5]));
}

gk_name_hints gk_read_name(const char *path) {
    words w = {0};
    char folder[PATH_MAX], real[PATH_MAX];
    const char *name = gk_path_name(path);
    snprintf(folder, sizeof folder, "%.*s.", (int)(name - path), path);
    if (is_generic(name) && realpath(folder, real))
        add_words(&w, gk_cstr(gk_path_name(real)));
    add_words(&w, gk_cstr(name));

    gk_name_hints hints = {.is_chat = has_terms(&w, "chat")};
    for (size_t i = 0; i < GK_COUNT(rows); i++) {
        const gk_name_hints *row = &rows[i].hints;
        if (!has_terms(&w, rows[i].terms))
            continue;
        hints.lineage = hints.lineage ? hints.lineage : row->lineage;
        hints.context = hints.context ? hints.context : row->context;
        hints.chat_template = hints.chat_template ? hints.chat_template : row->chat_template;
        hints.uses_yarn |= row->uses_yarn;
    }
    return hints;
}
