/* Draws tokens for tests/cli/test_sampling.py and bench/sampling.py: sample DRAWS [NAME=VALUE]... Standard input holds
 * the logits as float32. Prints each token, and on stderr the microseconds that one took. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/str.h"
#include "base/system.h"
#include "ggkit_text.h"

static float logits[1 << 18];
static gk_token history[256];
static gk_logit_bias biases[256];

static void set_option(gk_sampler_options *o, size_t *history_count, const char *word) {
    gk_str name = {word, strcspn(word, "=")};
    char *rest;
    double value = strtod(word + name.len + 1, &rest);
#define OPTION(field) o->field = gk_str_is(name, #field) ? value : o->field
    OPTION(repeat_last_n), OPTION(repeat_penalty), OPTION(frequency_penalty), OPTION(presence_penalty);
    OPTION(top_k), OPTION(tail_free), OPTION(typical_p), OPTION(top_p), OPTION(min_p), OPTION(temperature);
    OPTION(mirostat), OPTION(mirostat_tau), OPTION(mirostat_eta), OPTION(seed);
    OPTION(xtc_probability), OPTION(xtc_threshold);
    if (gk_str_is(name, "history") && *history_count < GK_COUNT(history))
        history[(*history_count)++] = (gk_token)value;
    if (gk_str_is(name, "bias") && o->bias_count < GK_COUNT(biases))
        biases[o->bias_count++] = (gk_logit_bias){(gk_token)value, strtof(rest, NULL)};
}

int main(int argc, char **argv) {
    gk_sampler_options options = gk_sampler_defaults();
    options.biases = biases;
    size_t history_count = 0;
    for (int i = 2; i < argc; i++)
        set_option(&options, &history_count, argv[i]);
    gk_sampler *sampler;
    int vocab_size = (int)fread(logits, sizeof *logits, GK_COUNT(logits), stdin);
    if (argc < 2 || gk_sampler_create(vocab_size, &options, &sampler, NULL) != GK_OK)
        return 1;
    long draws = strtol(argv[1], NULL, 10);
    double start = gk_seconds();
    for (long i = 0; i < draws; i++)
        printf("%d\n", gk_sample(sampler, logits, history, history_count));
    fprintf(stderr, "%g\n", (gk_seconds() - start) * 1e6 / (double)draws);
    gk_sampler_free(sampler);
    return 0;
}
