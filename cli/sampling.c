#include "cli/sampling.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "text/sampling_keys.h"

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

gk_status cli_parse_biases(const cli_args *args, gk_buf *biases, gk_error *err) {
    const char *text;
    for (int i = 0; (text = cli_nth(args, "--logit-bias", i)); i++) {
        char *sign, *end;
        long long token = strtoll(text, &sign, 10);
        float bias = strtof(sign, &end);
        if (!isdigit((uint8_t)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-') || *end || isnan(bias))
            return gk_fail(err, GK_ERR_ARGUMENT,
                           "--logit-bias '%s' is not a token id and a signed number; write it as 15043+1 or 2-inf",
                           text);
        gk_buf_append(biases, &(gk_logit_bias){(gk_token)token, bias}, sizeof(gk_logit_bias));
    }
    return GK_OK;
}

uint32_t cli_choose_seed(const cli_args *args) {
    uint32_t seed = (uint32_t)cli_int(args, "--seed", -1);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return seed != UINT32_MAX ? seed : (uint32_t)(now.tv_sec ^ now.tv_nsec ^ getpid()) & INT32_MAX;
}

static bool is_given(const void *args, const char *flag) {
    return cli_has(args, flag);
}

static gk_status read_keys(const cli_args *args, const gk_file *file, gk_sampler_options *options, gk_error *err) {
    gk_buf taken = {0}, unknown = {0};
    gk_status status = gk_sampling_keys_read(file, is_given, args, options, &taken, &unknown, err);
    if (taken.failed || unknown.failed)
        status = gk_fail_memory(err);
    if (status == GK_OK && taken.len > 0)
        cli_note("sampler:%s, from the file's general.sampling keys", taken.data);
    if (status == GK_OK && unknown.len > 0)
        cli_note("warning: ggkit does not know these keys, so they have no effect:%s", unknown.data);
    gk_buf_free(&taken);
    gk_buf_free(&unknown);
    return status;
}

gk_status cli_create_sampler(const cli_args *args, const gk_model *model, gk_buf *biases, uint32_t seed,
                             gk_sampler **out, gk_error *err) {
    int vocab_size = gk_model_vocab_size(model);
    for (gk_token token = cli_has(args, "--ignore-eos") ? 0 : vocab_size; token < vocab_size; token++)
        if (gk_token_is_end(gk_model_tokenizer(model), token))
            gk_buf_append(biases, &(gk_logit_bias){token, -INFINITY}, sizeof(gk_logit_bias));
    if (biases->failed)
        return gk_fail_memory(err);

    gk_sampler_options o = gk_sampler_defaults();
    o.biases = (const gk_logit_bias *)biases->data;
    o.bias_count = biases->len / sizeof(gk_logit_bias);
    o.repeat_last_n = (int)cli_int(args, "--repeat-last-n", o.repeat_last_n);
    o.repeat_penalty = (float)cli_real(args, "--repeat-penalty", o.repeat_penalty);
    o.frequency_penalty = (float)cli_real(args, "--frequency-penalty", o.frequency_penalty);
    o.presence_penalty = (float)cli_real(args, "--presence-penalty", o.presence_penalty);
    o.top_k = (int)cli_int(args, "--top-k", o.top_k);
    o.tail_free = (float)cli_real(args, "--tfs", o.tail_free);
    o.typical_p = (float)cli_real(args, "--typical", o.typical_p);
    o.top_p = (float)cli_real(args, "--top-p", o.top_p);
    o.min_p = (float)cli_real(args, "--min-p", o.min_p);
    o.temperature = (float)cli_real(args, "--temp", o.temperature);
    o.mirostat = (int)cli_int(args, "--mirostat", o.mirostat);
    o.mirostat_tau = (float)cli_real(args, "--mirostat-ent", o.mirostat_tau);
    o.mirostat_eta = (float)cli_real(args, "--mirostat-lr", o.mirostat_eta);
    o.xtc_probability = (float)cli_real(args, "--xtc-probability", o.xtc_probability);
    o.xtc_threshold = (float)cli_real(args, "--xtc-threshold", o.xtc_threshold);
    o.seed = seed;
    GK_TRY(read_keys(args, gk_model_file(model), &o, err));
    return gk_sampler_create(vocab_size, &o, out, err);
}
