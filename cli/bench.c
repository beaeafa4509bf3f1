/* ggkit bench: tokens per second for prompts and for generation, measured as llama-bench measures them. */
#include <math.h>
#include <stdlib.h>

#include "calibrate/speed.h"
#include "cli/model.h"

static const cli_option options[] = {
    CLI_MODEL_OPTIONS("a model (repeatable): " CLI_MODEL_FORMS),
    {"-p --n-prompt", CLI_TEXT, "LIST", "tokens of prompt (default 512; 0 for no such test)"},
    {"-n --n-gen", CLI_TEXT, "LIST", "tokens to generate (default 128; 0 for no such test)"},
    {"-d --n-depth", CLI_TEXT, "LIST", "tokens already in the cache (default 0)"},
    {"-np -npl --parallel", CLI_TEXT, "LIST", "sequences that generate together (default 1)"},
    {"-t --threads", CLI_TEXT, "LIST", "threads (default: one for each physical core)"},
    {"-b --batch-size", CLI_TEXT, "LIST", "tokens evaluated at once (default: what suits the device)"},
    {"-ngl --gpu-layers --n-gpu-layers", CLI_TEXT, "LIST", "layers to run on the GPU; or all, or auto for what fits"},
    {"-r --repetitions", CLI_INT, "N", "timed runs of each test (default 5)", 1, 10000},
    {"--no-warmup", CLI_FLAG, NULL, "leave out the untimed first run"},
    {"--json", CLI_FLAG, NULL, "print the results as JSON"},
    {0},
};

typedef struct bench {
    const cli_args *args;
    json_object *json; /* NULL for a table. */
} bench;

/* Reads "8", "1-4", "16-64+16" or "1-512*2" up to a comma or the end. */
static bool parse_range(const char **text, long most, gk_counts *out) {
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
        if (out->count == GK_MAX_COUNTS)
            return false;
        out->values[out->count++] = (int)value;
    }
    *text = end;
    return *end == ',' || *end == '\0';
}

static bool parse_list(const cli_args *args, const char *name, int fallback, long most, gk_counts *out) {
    const char *whole;
    for (int i = 0; (whole = cli_nth(args, name, i)); i++) {
        const char *text = whole;
        do {
            if (!parse_range(&text, most, out)) {
                cli_usage(args, "%s takes up to %d numbers from 0 to %ld, such as 128,512 or 1-64*2, not \"%s\"", name,
                          GK_MAX_COUNTS, most, whole);
                return false;
            }
        } while (*text++ == ',');
    }
    if (out->count == 0)
        out->values[out->count++] = fallback;
    return true;
}

static void print_result(void *user, const gk_context *context, const gk_speed *t) {
    const bench *b = user;
    const gk_model *model = gk_context_model(context);
    const gk_capacity *capacity = gk_context_capacity(context);
    const gk_device *device = &gk_model_target(model)->device;
    if (!b->json) {
        printf("%-8s %7d %6d %7d %6d %11.2f +/- %-8.2f", t->prompt ? "prompt" : "generate", t->prompt + t->generation,
               t->depth, capacity->threads, t->prompt ? GK_MIN(capacity->batch, t->prompt) : t->sequences, t->rate,
               t->deviation);
        printf(!isnan(t->bandwidth) ? " %7.1f\n" : "\n", t->bandwidth);
        fflush(stdout);
        return;
    }
    json_object *row = gk_json_put_object(b->json, NULL);
    gk_json_put_text(row, "model_filename", model->plan->path);
    gk_json_put_int(row, "model_size", (int64_t)gk_plan_tensor_bytes(model->plan));
    gk_json_put_int(row, "model_n_params", (int64_t)gk_plan_parameters(model->plan));
    gk_json_put_text(row, "device", device->name);
    gk_json_put_text(row, "device_description", device->description);
    gk_json_put_int(row, "n_gpu_layers", model->gpu_layers);
    gk_json_put_int(row, "n_threads", capacity->threads);
    gk_json_put_int(row, "n_batch", capacity->batch);
    gk_json_put_int(row, "n_prompt", t->prompt);
    gk_json_put_int(row, "n_gen", t->generation);
    gk_json_put_int(row, "n_depth", t->depth);
    gk_json_put_int(row, "n_parallel", t->sequences);
    gk_json_put_text(row, "type_k", capacity->q8_keys ? "q8_0" : "f16");
    gk_json_put_text(row, "type_v", capacity->q8_values ? "q8_0" : "f16");
    gk_json_put_real(row, "avg_ts", t->rate);
    gk_json_put_real(row, "stddev_ts", t->deviation);
    gk_json_put_real(row, "gb_per_s", t->bandwidth);
}

static void describe(void *user, const gk_context *context) {
    const bench *b = user;
    cli_print_model(b->args, context);
    if (!b->json)
        printf("%-8s %7s %6s %7s %6s %11s %20s\n", "test", "tokens", "depth", "threads", "batch", "tokens/s", "GB/s");
}

static const char *nth_model(const cli_args *args, int index) {
    int operands = cli_operand_count(args);
    return index < operands ? cli_operand(args, index) : cli_nth(args, "-m", index - operands);
}

static int run(const cli_args *args) {
    bench b = {args};
    gk_counts layers = {.count = cli_int(args, "-ngl", 0) < 0, .values = {-1}}; /* For "all" and "auto". */
    gk_speed_job job = {.repetitions = (int)cli_int(args, "-r", 5),
                        .no_warmup = cli_has(args, "--no-warmup"),
                        .key_type = cli_cache_type(args, "-ctk"),
                        .value_type = cli_cache_type(args, "-ctv"),
                        .on_start = describe,
                        .on_result = print_result,
                        .user = &b};
    if (!parse_list(args, "-p", 512, 1 << 24, &job.prompts) ||
        !parse_list(args, "-n", 128, 1 << 24, &job.generations) || !parse_list(args, "-d", 0, 1 << 24, &job.depths) ||
        !parse_list(args, "-t", 0, 1024, &job.threads) || !parse_list(args, "-b", 0, 1 << 16, &job.batches) ||
        !parse_list(args, "-np", 1, GK_MOST_SEQUENCES, &job.sequences) ||
        (layers.count == 0 && !parse_list(args, "-ngl", 0, 1 << 24, &layers)))
        return CLI_USAGE;
    if (!nth_model(args, 0))
        return cli_usage(args, "name a model with -m FILE");
    if (gk_counts_largest(&job.prompts) + gk_counts_largest(&job.generations) == 0)
        return cli_usage(args, "-p 0 and -n 0 leave nothing to measure");
    if (cli_has(args, "--json") && !(b.json = json_object_new_array()))
        return cli_json_print(NULL);

    const char *path;
    for (int i = 0; (path = nth_model(args, i / layers.count)); i++) {
        gk_error err;
        job.loading = cli_model_options(args, layers.values[i % layers.count]);
        job.loading.fit_contexts *= gk_counts_largest(&job.sequences);
        if (cli_find(args, path, GK_NEED_RUNNABLE, &path, &err) != GK_OK ||
            gk_measure_speed(path, &job, &err) != GK_OK) {
            json_object_put(b.json);
            return cli_fail(&err);
        }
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
