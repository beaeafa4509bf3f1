/* Draws constrained replies from random logits, for tests/cli/test_grammar.py and bench/grammar.py:
 *     constrain MODEL REPLIES TOP_K check|time
 * Standard input holds grammars, each ended by a NUL; one that begins with { is a schema. Each gives a line: its
 * replies in hex, or ! and a refusal. `check` compares every draw with one from a plain sampler whose logits are
 * masked. The last line is the tokens drawn, and the processor's microseconds for one: with the constraint, and for a
 * plain sampler on the same logits. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "text/constraint.h"
#include "text/tokenizer.h"

enum { MOST_VOCAB = 1 << 19, MOST_TOKENS = 20000, TIMED_TOKENS = 200 };

static gk_tokenizer *tokenizer;
static gk_sampler *sampler, *plain;
static float noise[2 * MOST_VOCAB], lift[MOST_VOCAB], logits[MOST_VOCAB];
static size_t size, drawn;
static double seconds, plain_seconds;
static gk_str mode;
static gk_error err;

static void require(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "%s: %s\n", what, err.message);
        exit(1);
    }
}

static uint32_t next_random(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(state >> 32);
}

static double processor_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Tokens that close something are favored, so that replies end. */
static void prepare_logits(void) {
    for (size_t i = 0; i < 2 * size; i++)
        for (int term = 0; term < 4; term++)
            noise[i] += (float)next_random() * 0x1p-31f - 1;
    for (gk_token token = 0; (size_t)token < size; token++) {
        gk_str text = gk_token_text(tokenizer, token);
        bool closes = text.len == 1 && text.ptr[0] && strchr("\"]}", text.ptr[0]);
        lift[token] = closes || gk_token_is_end(tokenizer, token) ? logf((float)size) / 2 : 0;
    }
}

static void compare(gk_constraint *twin, gk_token token) {
    const uint64_t *mask = gk_constraint_mask(twin);
    require(mask != NULL, "no mask");
    for (size_t i = 0; i < size; i++) {
        bool allowed = mask[i / 64] >> (i % 64) & 1;
        require(i % 16 != drawn % 16 || allowed == gk_constraint_allows(twin, (gk_token)i), "the mask is wrong");
        logits[i] = allowed ? logits[i] : -INFINITY;
    }
    require(gk_sample(plain, logits, NULL, 0) == token, "the draw is wrong");
    gk_constraint_advance(twin, token);
}

static gk_token draw(void) {
    const float *from = noise + next_random() % size;
    for (size_t i = 0; i < size; i++)
        logits[i] = from[i] + lift[i];
    double start = processor_seconds();
    gk_token token = gk_sample(sampler, logits, NULL, 0);
    double middle = processor_seconds();
    if (gk_str_is(mode, "time"))
        gk_sample(plain, logits, NULL, 0);
    seconds += middle - start;
    plain_seconds += processor_seconds() - middle;
    drawn++;
    return token;
}

static gk_status reply(const gk_grammar *grammar) {
    gk_constraint *twin = NULL;
    GK_TRY(gk_sampler_constrain(sampler, grammar, &err));
    if (gk_str_is(mode, "check"))
        GK_TRY(gk_constraint_create(grammar, size, &twin, &err));
    putchar('=');
    gk_token token = 0;
    for (int count = 0; (twin || count < TIMED_TOKENS) && (token = draw()) >= 0; count++) {
        require(count < MOST_TOKENS, "a reply does not end");
        if (twin)
            compare(twin, token);
        if (gk_token_is_end(tokenizer, token))
            break;
        gk_str text = gk_token_text_or_name(tokenizer, token);
        for (size_t i = 0; i < text.len; i++)
            printf("%02x", (uint8_t)text.ptr[i]);
    }
    gk_constraint_free(twin);
    return gk_sampler_check(sampler, &err);
}

int main(int argc, char **argv) {
    gk_file *file;
    require(argc == 5 && gk_file_open(argv[1], &file, &err) == GK_OK, "the model");
    require(gk_tokenizer_create(file, &tokenizer, &err) == GK_OK && tokenizer->vocab.count <= MOST_VOCAB, "its tokens");
    size = tokenizer->vocab.count;
    mode = gk_cstr(argv[4]);
    gk_sampler_options options = gk_sampler_defaults();
    options.temperature = 1.5f;
    options.top_k = (int)strtol(argv[3], NULL, 10);
    options.top_p = 1;
    options.min_p = 0;
    require(gk_sampler_create((int)size, &options, &sampler, &err) == GK_OK &&
                gk_sampler_create((int)size, &options, &plain, &err) == GK_OK,
            "the samplers");
    prepare_logits();
    char *source = NULL;
    for (size_t room = 0; getdelim(&source, &room, 0, stdin) > 0;) {
        gk_grammar *grammar;
        gk_status status =
            (*source == '{' ? gk_grammar_from_schema : gk_grammar_parse)(gk_cstr(source), tokenizer, &grammar, &err);
        for (long left = strtol(argv[2], NULL, 10); left > 0 && status == GK_OK; left--)
            status = reply(grammar);
        printf("%s%s\n", status == GK_OK ? "" : "!", status == GK_OK ? "" : err.message);
        gk_sampler_constrain(sampler, NULL, NULL);
        gk_grammar_free(grammar);
    }
    double scale = 1e6 / (double)GK_MAX(drawn, 1);
    printf("%zu %g %g\n", drawn, seconds * scale, plain_seconds * scale);
    free(source);
    gk_sampler_free(sampler);
    gk_sampler_free(plain);
    gk_tokenizer_free(tokenizer);
    gk_file_close(file);
    return 0;
}
