/* The sampling options of run and chat. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "cli/generate.h"

const cli_option cli_sampling_table[] = {
    {"-s --seed", CLI_INT, "N", "seed; -1 (default) takes a new one", -1, UINT32_MAX},
    {"--temp --temperature", CLI_REAL, "T", "temperature (0.8); 0 takes the best token", -1, 1e6},
    {"--top-k", CLI_INT, "N", "keep the N best tokens (40); 0 keeps all", -1, INT32_MAX},
    {"--tfs", CLI_REAL, "Z", "tail-free sampling (1: off)", 0, 1},
    {"--typical --typical-p", CLI_REAL, "P", "locally typical sampling (1: off)", 0, 1},
    {"--top-p", CLI_REAL, "P", "keep the best tokens that add up to P (0.95)", 0, 1},
    {"--min-p", CLI_REAL, "P", "keep tokens at least P times as likely as the best (0.05)", 0, 1},
    {"--xtc-probability", CLI_REAL, "P", "chance of excluding the top choices (0: off)", 0, 1},
    {"--xtc-threshold", CLI_REAL, "P", "the least probability of a top choice (0.1)", 0, 1},
    {"--repeat-penalty", CLI_REAL, "X", "divide the logits of recent tokens by X (1: off)", 1e-6, 1e6},
    {"--presence-penalty", CLI_REAL, "X", "subtract X from the logits of recent tokens (0)", -1e6, 1e6},
    {"--frequency-penalty", CLI_REAL, "X", "subtract X for each recent use (0)", -1e6, 1e6},
    {"--repeat-last-n", CLI_INT, "N", "tokens that count as recent (64); -1: the whole context", -1, INT32_MAX},
    {"--mirostat", CLI_INT, "N", "use Mirostat 1 or 2 in place of penalties and filters", 0, 2},
    {"--mirostat-ent --mirostat-tau", CLI_REAL, "X", "Mirostat's target surprise, in bits (5)", 0, 1e6},
    {"--mirostat-lr --mirostat-eta", CLI_REAL, "X", "Mirostat's learning rate (0.1)", 0, 1e6},
    {"-l --logit-bias", CLI_TEXT, "ID+X", "add to a token's logit, as 15043+1 or 2-inf; may be repeated"},
    {"--ignore-eos", CLI_FLAG, NULL, "never choose an end token"},
    {0},
};

#define AT(field) offsetof(gk_sampler_options, field)
static const struct field {
    const char *flag;
    size_t offset;
    bool whole;
} fields[] = {{"--repeat-last-n", AT(repeat_last_n), true},
              {"--repeat-penalty", AT(repeat_penalty)},
              {"--frequency-penalty", AT(frequency_penalty)},
              {"--presence-penalty", AT(presence_penalty)},
              {"--top-k", AT(top_k), true},
              {"--tfs", AT(tail_free)},
              {"--typical", AT(typical_p)},
              {"--top-p", AT(top_p)},
              {"--min-p", AT(min_p)},
              {"--xtc-probability", AT(xtc_probability)},
              {"--xtc-threshold", AT(xtc_threshold)},
              {"--temp", AT(temperature)},
              {"--mirostat", AT(mirostat), true},
              {"--mirostat-ent", AT(mirostat_tau)},
              {"--mirostat-lr", AT(mirostat_eta)}};

gk_status cli_read_sampling(const cli_args *args, gk_sampling *s, gk_error *err) {
    *s = (gk_sampling){.options = gk_sampler_defaults(), .ignore_end = cli_has(args, "--ignore-eos")};
    s->options.seed = (uint32_t)cli_int(args, "--seed", -1);
    for (const struct field *f = fields; f < fields + GK_COUNT(fields); f++) {
        void *value = (char *)&s->options + f->offset;
        if (f->whole)
            *(int *)value = (int)cli_int(args, f->flag, *(int *)value);
        else
            *(float *)value = (float)cli_real(args, f->flag, *(float *)value);
        s->given |= cli_has(args, f->flag) ? GK_SAMPLER_FIELD(f->offset) : 0;
    }
    const char *text;
    for (int i = 0; (text = cli_nth(args, "--logit-bias", i)); i++) {
        char *sign, *end;
        long long token = strtoll(text, &sign, 10);
        float bias = strtof(sign, &end);
        if (!isdigit((uint8_t)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-') || *end || isnan(bias))
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "--logit-bias '%s' is not a token id and a signed number; write it as 15043+1 or 2-inf",
                           text);
        gk_buf_append(&s->biases, &(gk_logit_bias){(gk_token)token, bias}, sizeof(gk_logit_bias));
    }
    return GK_OK;
}

void cli_print_sampling(const gk_sampling *s) {
    fputs(s->taken ? "sampler:" : "", stderr);
    for (const struct field *f = fields; f < fields + GK_COUNT(fields); f++) {
        const void *at = (const char *)&s->options + f->offset;
        if (s->taken & GK_SAMPLER_FIELD(f->offset))
            fprintf(stderr, " %s %.*g", f->flag, f->whole ? 10 : 6, f->whole ? (double)*(int *)at : *(float *)at);
    }
    fputs(s->taken ? ", from the file's general.sampling keys\n" : "", stderr);
    if (s->unknown_keys.len > 0)
        cli_note("warning: ggkit does not know these keys, so they have no effect:%s", s->unknown_keys.data);
}
