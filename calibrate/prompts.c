/* An opening only sets a subject and a form, and ends where the model has much to choose from. None ends in a space,
 * which most tokenizers join to the next word. */
#include "calibrate/prompts.h"

#include "base/error.h"
#include "base/random.h"

static const char *const prose[] = {
    "The siege of the city began in the spring of 1644, when",
    "Enzymes speed up reactions in the cell by",
    "She had not opened the letter for three days. When at last",
    "Officials said on Tuesday that the bridge, which carries 40,000 cars a day,",
    "Born in 1921 to a family of weavers, the painter",
    "Theorem 2. Let $f$ be continuous on $[a, b]$. Then",
    "After losing the first two games of the 1998 season, the team",
    "Section 4. Termination. Either party may end this agreement",
    "The band's third album was recorded in six weeks and released in",
    "A 58-year-old man came to the clinic with",
    "Geography and climate\n\nThe island lies about 60 km off the coast, and",
    "ok so i finally tried fixing my bike myself and",
    "Revenue for the third quarter rose 7.4% to",
    "Critics were divided over the film. Writing in",
    "Ingredients\n- 2 onions, chopped\n-",
    "This species of owl was first described in 1837 by",
    "Abstract. We measure the effect of",
    "\"You were never at the harbour that night,\" said the inspector.",
    "Whether we can know anything for certain is a question that",
    "In the election that followed, the governing party",
};

static const char *const code[] = {
    "import os\nimport sys\n\n\nclass",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "    def close(self):\n        if self.",
    "const express = require('express');\n\nasync function",
    "def merge_intervals(intervals, key=None):\n    \"\"\"",
    "package com.example.store;\n\nimport java.util.*;\n\npublic class",
    "        except KeyError:\n            raise",
    "use std::collections::HashMap;\n\npub struct",
    "CREATE TABLE orders (\n    id INTEGER PRIMARY KEY,",
    "import numpy as np\n\n# Fit the",
    "template <typename T>\nclass Queue {\n public:\n  void",
    "#!/bin/bash\n# Back up each project.\nfor",
    "package main\n\nimport (\n\t\"fmt\"\n)\n\nfunc",
    "<!DOCTYPE html>\n<html>\n<head>\n  <title>",
    "{\n  \"name\": \"inventory\",\n  \"items\": [\n    {",
    "export interface Props {\n  id: string;",
};

static const char *const questions[] = {
    "Why does the moon have phases? Explain it for a curious child.",
    "Write a Python function that finds the longest run of equal items in a list, and test it.",
    "A train covers 210 km in 2.5 hours and then 90 km in 45 minutes. Work out its average speed, step by step.",
    "Draft a polite email asking my landlord to repair the heating.",
    "Compare renting and buying a home, in a table.",
    "My C program crashes after it frees a linked list. What could be wrong? Show a correct version.",
    "Tell me a short story about a lighthouse keeper who is afraid of the dark.",
    "Translate into French and German: The museum is closed on Mondays, but the garden stays open.",
    "What led to the fall of the Western Roman Empire?",
    "Solve 3x^2 - 7x + 2 = 0 and check the roots.",
    "I have slept badly for weeks. What can I try?",
    "Plan three days in Kyoto on a small budget, and give the plan as JSON.",
};

static const char *const languages[] = {
    "La historia de la ciudad comienza en el siglo XII, cuando",
    "近年来，随着城市人口不断增加，",
    "Die Forscher untersuchten, wie sich das Klima auf",
    "В начале двадцатого века на берегу реки",
    "Ce matin-là, personne dans le village ne savait que",
    "日本の四季の中で、秋は",
    "O governo anunciou nesta segunda-feira que",
    "تعد اللغة العربية من أكثر اللغات",
    "한국의 전통 음식 가운데",
    "भारत की नदियाँ खेती के लिए",
    "Per preparare un buon risotto bisogna",
    "Para petani di desa itu mulai",
};

static const struct {
    const char *const *texts;
    uint32_t count, sixteenths;
} kinds[] = {
    {prose, GK_COUNT(prose), 8},
    {code, GK_COUNT(code), 3},
    {questions, GK_COUNT(questions), 3},
    {languages, GK_COUNT(languages), 2},
};

/* Multiples of the golden ratio fall evenly, also if only every second or fourth is taken, as sensitivities do. */
static size_t kind_of(int chunk) {
    uint32_t place = (uint32_t)((uint64_t)chunk * 0x9e3779b9) >> 28;
    size_t kind = 0;
    while (place >= kinds[kind].sixteenths)
        place -= kinds[kind++].sixteenths;
    return kind;
}

gk_prompt gk_prompt_for(uint64_t seed, int chunk, int piece) {
    size_t kind = kind_of(chunk);
    uint64_t turn = gk_random(&seed);
    for (int earlier = 0; earlier < chunk; earlier++)
        turn += kind_of(earlier) == kind;
    turn += (uint64_t)piece * 7; /* No list is a multiple of 7 long, so the pieces too go through them all. */
    return (gk_prompt){.text = kinds[kind].texts[turn % kinds[kind].count],
                       .is_question = kinds[kind].texts == questions};
}
