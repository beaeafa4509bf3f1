/* ggkit bench: tokens per second for prompts and for generation, measured as llama-bench measures them. */
#include <math.h>
#include <stdlib.h>

#include "calibrate/speed.h"
#include "cli/json.h"
#include "cli/model.h"

static const cli_option options[] = {
    CLI_MODEL_OPTIONS("a model (repeatable): " CLI_MODEL_FORMS),
    {"-p --n-prompt", CLI_TEXT, "LIST", "tokens of prompt (default 512; 0 for no such test)"},
    {"-n --n-gen", CLI_TEXT, "LIST", "tokens to generate (default 128; 0 for no such test)"},
    {"-d --n-depth", CLI_TEXT, "LIST", "tokens already in the cache (default 0)"},
    {"-t --threads", CLI_TEXT, "LIST", "threads (default: one for each physical core)"},
    {"-b --batch-size", CLI_TEXT, "LIST", "tokens evaluated at once (default: what suits the device)"},
    {"-ngl --gpu-layers --n-gpu-layers", CLI_TEXT, "LIST", "layers to run on the GPU"},
    {"-r --repetitions", CLI_INT, "N", "timed runs of each test (default 5)", 1, 10000},
    {"--no-warmup", CLI_FLAG, NULL, "leave out the untimed first run"},
    {"--json", CLI_FLAG, NULL, "print the results as JSON"},
    {0},
};

enum { MOST_VALUES = 64 };

typedef struct list {
    int values[MOST_VALUES], count;
} list;

typedef struct bench {
    const cli_args *args;
    list prompts, generations, depths, threads, batches, gpu_layers;
    json_object *json; /* NULL for a table. */
    bool described;    /* Whether the current model's summary has been printed. */
} bench;

/* Reads "8", "1-4", "16-64+16" or "1-512*2" up to a comma or the end. */
static bool parse_range(const char **text, long most, list *out) {
    char *end;
    long first = strtol(*text, &end, 10), last = first, step = 1;
    bool valid = end != *text, geometric = false;
    if (*end == '-') {
        last = strtol(end + 1, &end, 10);
        geometric = *end == '*';
        if (*end == '+' || geometric)
            step = strtol(end + 1, &end, 10);
    }
    if (!valid || first < geometric || last < first || last > most || step < 1 + geometric || step > most)
        return false;
    for (int64_t value = first; value <= last; value = geometric ? value * step : value + step) {
        if (out->count == MOST_VALUES)
            return false;
        out->values[out->count++] = (int)value;
    }
    *text = end;
    return *end == ',' || *end == '\0';
}

static bool parse_list(const cli_args *args, const char *name, int fallback, long most, list *out) {
    const char *whole;
    for (int i = 0; (whole = cli_nth(args, name, i)); i++) {
        const char *text = whole;
        do {
            if (!parse_range(&text, most, out)) {
                cli_usage(args, "%s takes up to %d numbers from 0 to %ld, such as 128,512 or 1-64*2, not \"%s\"", name,
                          MOST_VALUES, most, whole);
                return false;
            }
        } while (*text++ == ',');
    }
    if (out->count == 0)
        out->values[out->count++] = fallback;
    return true;
}

static void print_result(const bench *b, const gk_context *context, gk_speed_test t, const gk_mean *speed) {
    const gk_model *model = gk_context_model(context);
    const gk_capacity *capacity = gk_context_capacity(context);
    const gk_device *device = &gk_last_piece(model)->target.device;
    double deviation = gk_mean_error(speed) * sqrt(speed->count);
    double bandwidth = t.generation ? speed->value * gk_weight_bytes_per_token(&model->program) / 1e9 : NAN;
    if (!b->json) {
        printf("%-8s %7d %6d %7d %6d %11.2f +/- %-8.2f", t.prompt ? "prompt" : "generate", t.prompt + t.generation,
               t.depth, capacity->threads, t.prompt ? GK_MIN(capacity->batch, t.prompt) : 1, speed->value, deviation);
        printf(t.generation ? " %7.1f\n" : "\n", bandwidth);
        fflush(stdout);
        return;
    }
    json_object *row = cli_json_object(b->json, NULL);
    cli_json_text(row, "model_filename", model->plan->path);
    cli_json_int(row, "model_size", (int64_t)gk_plan_tensor_bytes(model->plan));
    cli_json_int(row, "model_n_params", (int64_t)gk_plan_parameters(model->plan));
    cli_json_text(row, "device", device->name);
    cli_json_text(row, "device_description", device->description);
    cli_json_int(row, "n_gpu_layers", model->gpu_layers);
    cli_json_int(row, "n_threads", capacity->threads);
    cli_json_int(row, "n_batch", capacity->batch);
    cli_json_int(row, "n_prompt", t.prompt);
    cli_json_int(row, "n_gen", t.generation);
    cli_json_int(row, "n_depth", t.depth);
    cli_json_real(row, "avg_ts", speed->value);
    cli_json_real(row, "stddev_ts", deviation);
    cli_json_real(row, "gb_per_s", bandwidth);
}

static void describe(bench *b, const gk_context *context) {
    if (b->described)
        return;
    b->described = true;
    cli_print_model(b->args, context);
    if (!b->json)
        printf("%-8s %7s %6s %7s %6s %11s %20s\n", "test", "tokens", "depth", "threads", "batch", "tokens/s", "GB/s");
}

static gk_status run_test(bench *b, const gk_model *model, gk_context_options wanted, gk_speed_test t, gk_error *err) {
    wanted.length = t.depth + t.prompt + t.generation;
    if (wanted.length == t.depth)
        return GK_OK;
    if ((uint32_t)wanted.length > gk_model_positions(model))
        return gk_fail(err, GK_ERR_LIMIT, "%s: it has only %u positions; use a smaller -p, -n or -d", model->plan->path,
                       gk_model_positions(model));
    gk_context *context;
    GK_TRY(gk_context_create(model, &wanted, &context, err));
    describe(b, context);
    t.repetitions = (int)cli_int(b->args, "-r", 5);
    t.no_warmup = cli_has(b->args, "--no-warmup");
    gk_mean speed = {0};
    gk_status status = gk_measure_speed(context, &t, &speed, err);
    if (status == GK_OK)
        print_result(b, context, t, &speed);
    gk_context_free(context);
    return status;
}

static gk_status run_tests(bench *b, const gk_model *model, gk_context_options wanted, gk_error *err) {
    for (const int *depth = b->depths.values; depth < b->depths.values + b->depths.count; depth++) {
        for (int i = 0; i < b->prompts.count; i++)
            GK_TRY(run_test(b, model, wanted, (gk_speed_test){.prompt = b->prompts.values[i], .depth = *depth}, err));
        for (int i = 0; i < b->generations.count; i++)
            GK_TRY(run_test(b, model, wanted, (gk_speed_test){.generation = b->generations.values[i], .depth = *depth},
                            err));
    }
    return GK_OK;
}

static int largest(const list *values) {
    int most = 0;
    for (int i = 0; i < values->count; i++)
        most = GK_MAX(most, values->values[i]);
    return most;
}

static gk_status run_model(bench *b, const char *path, int gpu_layers, gk_error *err) {
    gk_context_options longest = {largest(&b->depths) + GK_MAX(largest(&b->prompts), largest(&b->generations)),
                                  largest(&b->batches)};
    gk_model_options load = cli_model_options(b->args, gpu_layers);
    load.context = &longest;
    gk_model *model;
    GK_TRY(cli_find(b->args, path, GK_NEED_RUNNABLE, &path, err));
    GK_TRY(gk_model_load(path, &load, &model, err));
    b->described = false;
    gk_status status = GK_OK;
    for (int i = 0; status == GK_OK && i < b->batches.count * b->threads.count; i++) {
        gk_context_options wanted = {.batch = b->batches.values[i / b->threads.count],
                                     .threads = b->threads.values[i % b->threads.count]};
        status = run_tests(b, model, wanted, err);
    }
    gk_model_free(model);
    return status;
}

static const char *nth_model(const cli_args *args, int index) {
    int operands = cli_operand_count(args);
    return index < operands ? cli_operand(args, index) : cli_nth(args, "-m", index - operands);
}

static int run(const cli_args *args) {
    if (cli_has(args, "--list-devices"))
        return cli_list_devices();
    bench b = {args};
    if (!parse_list(args, "-p", 512, 1 << 24, &b.prompts) || !parse_list(args, "-n", 128, 1 << 24, &b.generations) ||
        !parse_list(args, "-d", 0, 1 << 24, &b.depths) || !parse_list(args, "-t", 0, 1024, &b.threads) ||
        !parse_list(args, "-b", 0, 1 << 16, &b.batches) || !parse_list(args, "-ngl", 0, 1 << 24, &b.gpu_layers))
        return CLI_USAGE;
    if (!nth_model(args, 0))
        return cli_usage(args, "name a model with -m FILE");
    if (largest(&b.prompts) + largest(&b.generations) == 0)
        return cli_usage(args, "-p 0 and -n 0 leave nothing to measure");
    if (cli_has(args, "--json") && !(b.json = cli_json_array(NULL, NULL)))
        return cli_json_print(NULL);

    gk_error err;
    for (int i = 0; nth_model(args, i / b.gpu_layers.count); i++)
        if (run_model(&b, nth_model(args, i / b.gpu_layers.count), b.gpu_layers.values[i % b.gpu_layers.count], &err) !=
            GK_OK) {
            json_object_put(b.json);
            return cli_fail(&err);
        }
    return b.json ? cli_json_print(b.json) : CLI_OK;
}

const cli_command cli_bench = {
    .name = "bench",
    .operands = "[MODEL...]",
    .summary = "measure the speed of prompts and of generation",
    .details = "Runs every combination of the values given. A LIST is numbers and ranges between commas: 128,512 or\n"
               "1-4 or 16-64+16 or 1-512*2. GB/s is the rate at which generation reads weights.\n"
               "\n"
               "  ggkit bench -m model.gguf -p 512 -n 128 -t 4,8\n"
               "  ggkit bench -m model.gguf -p 0 -d 0,4096 --json\n",
    .options = {options, cli_load_table},
    .max_operands = -1,
    .run = run,
};
