/* The steps that time a device. Each figure is the median of five runs after an untimed one. The targets are those for
 * an H100, and a miss is reported but is no failure. */
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "bench/gpu/check.h"
#include "runtime/context.h"

enum { RUNS = 5, PROMPT = 512, GENERATED = 128, DEPTH = 16384, SEQUENCES = 8, CHUNKS = 655, PERPLEXITY_SECONDS = 20 };

static int sized(const job *j, int tokens) {
    return j->rehearses ? GK_MIN(tokens / 128 + 1, 10) : tokens;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Tokens a second, over `passes` that each give every context `count` more. */
static gk_status measure(gk_context **contexts, int sequences, int passes, int count, double *rate, gk_error *err) {
    const gk_token *tokens = some_tokens(gk_context_model(contexts[0]));
    size_t depth;
    gk_context_tokens(contexts[0], &depth);
    double seconds[1 + RUNS];
    for (int run = 0; run <= RUNS; run++) {
        double start = gk_seconds();
        for (int pass = 0; pass < passes; pass++) {
            gk_sequence batch[SEQUENCES];
            for (int i = 0; i < sequences; i++)
                batch[i] = (gk_sequence){
                    .context = contexts[i], .tokens = tokens + pass * sequences + i, .count = (size_t)count};
            GK_TRY(gk_context_eval_many(batch, (size_t)sequences, err));
        }
        seconds[run] = gk_seconds() - start;
        for (int i = 0; i < sequences; i++)
            gk_context_truncate(contexts[i], depth);
    }
    qsort(seconds + 1, RUNS, sizeof *seconds, by_value);
    *rate = (double)sequences * passes * count / seconds[1 + RUNS / 2];
    return GK_OK;
}

static void print_verdict(const job *j, bool met) {
    j->figures->misses += !met;
    printf(": %s)", met ? "met" : "MISSED");
}

static void print_share(const job *j, double value, double whole, const char *name, double target) {
    if (whole == 0)
        return;
    printf(", %.0f%% of %s", 100 * value / whole, name);
    if (target == 0)
        return;
    printf(" (target %.0f%%", 100 * target);
    print_verdict(j, value >= target * whole);
}

/* For one token of a prompt, which needs the output matrix for its last token only. */
static double prompt_flops(const gk_program *program) {
    double flops = 0;
    for (const gk_step *step = program->steps; step < program->steps + program->step_count; step++)
        for (int i = 0; step->kind == GK_STEP_LINEAR && !step->outputs_only && i < step->linear.matrix_count; i++)
            flops += 2 * (double)step->linear.matrix[i].rows * GK_MAX(step->linear.stack.uses, 1) *
                     (double)step->linear.matrix[i].cols;
    return flops;
}

static gk_status open_contexts(const gk_model *model, gk_context_options options, int count, gk_context **out,
                               gk_error *err) {
    for (int i = 0; i < count; i++)
        GK_TRY(gk_context_create(model, &options, &out[i], err));
    return GK_OK;
}

gk_status time_shape(const job *j, gk_error *err) {
    gk_model *model;
    gk_context *context;
    speeds found;
    double seconds;
    GK_TRY(load_shape(j, &model, &seconds, err));
    GK_TRY(open_contexts(model, (gk_context_options){.length = PROMPT}, 1, &context, err));
    GK_TRY(measure(&context, 1, 1, sized(j, PROMPT), &found.prefill, err));
    GK_TRY(measure(&context, 1, sized(j, GENERATED), 1, &found.decode, err));
    double flops = prompt_flops(&model->program), bytes = gk_model_bytes_per_token(model);

    figures *known = j->figures;
    bool is_cuda = strncmp(j->device, "cuda", 4) == 0, is_f16 = strcmp(j->shape.type, "F16") == 0;
    printf("prefill %.0f tokens/s, %.0f TFLOP/s", found.prefill, found.prefill * flops / 1e12);
    if (!is_cuda)
        print_share(j, found.prefill, known->cuda[j->place].prefill, "CUDA", 0.5);
    else if (is_f16 || j->shape.id != DENSE_7B)
        print_share(j, found.prefill * flops, known->flops, "cuBLAS", is_f16 ? 0.6 : 0);
    else
        print_share(j, found.prefill, known->cuda[0].prefill, "F16", 1);
    printf("\n%38sdecode %.1f tokens/s, %.0f GB/s", "", found.decode, found.decode * bytes / 1e9);
    if (is_cuda)
        print_share(j, found.decode * bytes, known->bytes_per_second, "copy", is_f16 ? 0.8 : 0.65);
    else
        print_share(j, found.decode, known->cuda[j->place].decode, "CUDA", 0.7);
    putchar('\n');
    if (is_cuda)
        known->cuda[j->place] = found;
    return GK_OK;
}

gk_status time_depth(const job *j, gk_error *err) {
    gk_model *model;
    double seconds, rate;
    GK_TRY(load_shape(j, &model, &seconds, err));
    for (int i = 0; i < 2; i++) {
        const char *type = i ? "q8_0" : "f16";
        gk_context *context;
        gk_context_options options = {.length = sized(j, DEPTH) + GENERATED, .key_type = type, .value_type = type};
        GK_TRY(open_contexts(model, options, 1, &context, err));
        seconds = gk_seconds();
        GK_TRY(gk_context_eval(context, some_tokens(model), (size_t)sized(j, DEPTH), NULL, err));
        seconds = gk_seconds() - seconds;
        GK_TRY(measure(&context, 1, sized(j, GENERATED / 4), 1, &rate, err));
        printf("%s%s cache: prefill %.0f, decode %.1f", i ? "; " : "", type, sized(j, DEPTH) / seconds, rate);
        gk_context_free(context);
    }
    puts(" tokens/s");
    return GK_OK;
}

gk_status time_sequences(const job *j, gk_error *err) {
    gk_model *model;
    gk_context *contexts[SEQUENCES];
    double seconds, together, fours;
    GK_TRY(load_shape(j, &model, &seconds, err));
    GK_TRY(open_contexts(model, (gk_context_options){.length = GENERATED}, SEQUENCES, contexts, err));
    GK_TRY(measure(contexts, SEQUENCES, sized(j, GENERATED / 4), 1, &together, err));
    GK_TRY(measure(contexts, 1, sized(j, GENERATED / 4), 4, &fours, err));
    printf("%d sequences together %.0f, passes of 4 tokens %.0f tokens/s\n", SEQUENCES, together, fours);
    return GK_OK;
}

/* As `ggkit perplexity` does it, with the second half of each chunk scored. */
gk_status time_perplexity(const job *j, gk_error *err) {
    gk_model *model;
    gk_context *context;
    double loading;
    GK_TRY(load_shape(j, &model, &loading, err));
    double start = gk_seconds();
    GK_TRY(open_contexts(model, (gk_context_options){.length = PROMPT}, 1, &context, err));
    const gk_token *tokens = some_tokens(model);
    for (int chunk = 0, length = sized(j, PROMPT), first = length / 2; chunk < sized(j, CHUNKS); chunk++, tokens++) {
        float losses[PROMPT];
        gk_context_truncate(context, 0);
        GK_TRY(gk_context_advance(context, tokens, length, first, NULL, err));
        GK_TRY(gk_context_losses(context, first, length - 1 - first, tokens + first + 1, losses, err));
    }
    double seconds = gk_seconds() - start + loading;
    printf("%.1f s, of which %.1f to load (target %d s", seconds, loading, PERPLEXITY_SECONDS);
    print_verdict(j, seconds < PERPLEXITY_SECONDS);
    putchar('\n');
    return GK_OK;
}
