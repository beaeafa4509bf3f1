/* Continues a prompt and reports the speed.  cc simple.c $(pkg-config --cflags --libs ggkit) */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <ggkit_run.h>

int main(int argc, char **argv) {
    if (argc < 2) {
        fputs("usage: simple MODEL [PROMPT]\n", stderr);
        return 2;
    }
    const char *prompt = argc > 2 ? argv[2] : "Once upon a time";
    gk_error err = {0};
    gk_model *model = NULL;
    gk_context *context = NULL;
    gk_sampler *sampler = NULL;
    gk_sampler_options sampling = gk_sampler_defaults();
    gk_token *tokens = NULL;
    size_t count, made = 0;
    const float *logits;
    struct timespec start, end;
    if (!gk_model_load(argv[1], NULL, &model, &err) && !gk_context_create(model, NULL, &context, &err) &&
        !gk_sampler_options_read(gk_model_file(model), &sampling, &err) &&
        !gk_sampler_create(gk_model_vocab_size(model), &sampling, &sampler, &err) &&
        !gk_tokenize(gk_model_tokenizer(model), prompt, strlen(prompt), GK_TOKENIZE_BOS, &tokens, &count, &err) &&
        !gk_context_eval(context, tokens, count, &logits, &err)) {
        fputs(prompt, stdout);
        timespec_get(&start, TIME_UTC);
        for (; made < 64 && count + made < (size_t)gk_context_length(context); made++) {
            size_t held;
            const gk_token *history = gk_context_tokens(context, &held);
            gk_token next = gk_sample(sampler, logits, history, held);
            if (gk_token_is_end(gk_model_tokenizer(model), next) || gk_context_eval(context, &next, 1, &logits, &err))
                break;
            gk_str text = gk_token_text(gk_model_tokenizer(model), next);
            fwrite(text.ptr, 1, text.len, stdout);
            fflush(stdout);
        }
        timespec_get(&end, TIME_UTC);
        double seconds = difftime(end.tv_sec, start.tv_sec) + (end.tv_nsec - start.tv_nsec) / 1e9;
        fprintf(stderr, "\n%zu tokens, %.1f tokens/s\n", made, made / seconds);
    }
    if (err.status)
        fprintf(stderr, "%s\n", err.message);
    free(tokens);
    gk_sampler_free(sampler);
    gk_context_free(context);
    gk_model_free(model);
    return err.status != GK_OK;
}
