/* Loading a model for a command: its options, and the summary of what was loaded where. */
#include "cli/model.h"

#include <limits.h>
#include <strings.h>

const cli_option cli_model_table[] = {
    CLI_MODEL_OPTIONS("the model: " CLI_MODEL_FORMS),
    {"-c --ctx-size", CLI_INT, "N", "tokens of context; 0 for the length the model was trained on", 0, INT_MAX},
    CLI_THREADS_OPTION,
    {"-b --batch-size", CLI_INT, "N", "tokens evaluated at once (default: what suits the device)", 1, 1 << 16},
    {"-ngl --gpu-layers --n-gpu-layers", CLI_INT, "N", "layers to run on the GPU; all, or auto for what fits", -1,
     INT_MAX},
    {0},
};

const cli_option cli_load_table[] = {
    {"-dev --device", CLI_TEXT, "NAME", "run on this device: cpu, cuda0, vulkan0, scalar, ..."},
    {"--list-devices", CLI_FLAG, NULL, "list the devices and exit"},
    CLI_EXPERT_OPTIONS,
    {"-ctk --cache-type-k", CLI_TEXT, "TYPE", "cache keys as f16 (default), or as q8_0 in about half the memory"},
    {"-ctv --cache-type-v", CLI_TEXT, "TYPE", "the same for values"},
    {"--no-mmap", CLI_FLAG, NULL, "read the weights into memory instead of mapping the file"},
    {"--mlock", CLI_FLAG, NULL, "keep the weights from being paged out"},
    {"--rope-freq-base", CLI_REAL, "X", "replace the model's RoPE base", 0, 1e30},
    {"--rope-freq-scale", CLI_REAL, "X", "multiply positions by X, in place of the model's own linear scaling", 0, 1e6},
    {"-v --verbose", CLI_FLAG, NULL, "also print all of the model's metadata"},
    {0},
};

const cli_option cli_text_table[] = {
    {"-f --file", CLI_PATH, "FILE", "the text; - for standard input"},
    {"--chunks", CLI_INT, "N", "use at most N chunks of the text (default: all)", -1, INT_MAX},
    {0},
};

const char *cli_model_path(const cli_args *args) {
    return cli_text(args, "-m", cli_operand(args, 0));
}

int cli_model_operands(const cli_args *args) {
    return cli_operand(args, 0) && cli_model_path(args) == cli_operand(args, 0);
}

gk_model_options cli_model_options(const cli_args *args, int gpu_layers) {
    gk_model_options options = {.device = cli_text(args, "--device", NULL),
                                .gpu_layers = gpu_layers,
                                .no_mmap = cli_has(args, "--no-mmap"),
                                .mlock = cli_has(args, "--mlock"),
                                .rope_freq_base = (float)cli_real(args, "--rope-freq-base", 0),
                                .rope_freq_scale = (float)cli_real(args, "--rope-freq-scale", 0)};
    options.cpu_expert_layers = cli_has(args, "--cpu-moe") ? -1 : (int)cli_int(args, "--n-cpu-moe", 0);
    if (strcasecmp(cli_text(args, "-ngl", ""), "auto") == 0)
        options.fit_contexts = 1;
    if (options.cpu_expert_layers && !cli_has(args, "-ngl"))
        options.gpu_layers = -1;
    /* To the library, a named GPU and no count mean every layer. */
    if (gpu_layers == 0 && cli_has(args, "-ngl") && options.device && strcasecmp(options.device, "scalar") != 0)
        options.device = NULL;
    return options;
}

const char *cli_cache_type(const cli_args *args, const char *option) {
    static const char *const nearest[][2] = {{"f32", "f16"},   {"bf16", "f16"},  {"q4_0", "q8_0"},  {"q4_1", "q8_0"},
                                             {"q5_0", "q8_0"}, {"q5_1", "q8_0"}, {"iq4_nl", "q8_0"}};
    const char *name = cli_text(args, option, NULL);
    for (size_t i = 0; name && i < GK_COUNT(nearest); i++)
        if (strcasecmp(name, nearest[i][0]) == 0)
            return nearest[i][1];
    return name;
}

static void note_cache_types(const cli_args *args) {
    for (int i = 0; i < 2; i++) {
        const char *option = i ? "-ctv" : "-ctk", *given = cli_text(args, option, NULL);
        if (given != cli_cache_type(args, option))
            cli_note("%s: ggkit has no %s cache, so it uses %s", option, given, cli_cache_type(args, option));
    }
}

gk_context_options cli_context_options(const cli_args *args, int length) {
    return (gk_context_options){.length = (int)cli_int(args, "-c", length),
                                .batch = (int)cli_int(args, "-b", 0),
                                .threads = (int)cli_int(args, "-t", 0),
                                .key_type = cli_cache_type(args, "-ctk"),
                                .value_type = cli_cache_type(args, "-ctv")};
}

static void print_metadata(const gk_plan *plan) {
    for (size_t i = 0; i < gk_file_key_count(plan); i++) {
        char value[160];
        gk_file_describe_value(plan, i, value, sizeof value);
        cli_print_text(stderr, gk_file_key(plan, i), 44);
        fprintf(stderr, " %s\n", value);
    }
}

/* The types that hold a hundredth of the weights or more, commonest first. */
static void print_types(const gk_plan *plan) {
    double share[GK_TYPE_ID_END] = {0}, all = (double)gk_plan_parameters(plan);
    for (size_t i = 0; i < plan->tensor_count; i++)
        share[plan->tensors[i].type->id] += (double)gk_tensor_elements(&plan->tensors[i]) / all;
    for (const char *separator = "";; separator = " + ") {
        uint32_t top = 0;
        for (uint32_t id = 1; id < GK_TYPE_ID_END; id++)
            top = share[id] > share[top] ? id : top;
        if (share[top] < 0.01)
            return;
        fprintf(stderr, "%s%s", separator, gk_type_by_id(top)->name);
        share[top] = 0;
    }
}

void cli_print_model(const cli_args *args, const gk_context *context) {
    const gk_model *model = gk_context_model(context);
    gk_plan *plan = model->plan;
    const gk_capacity *capacity = gk_context_capacity(context);
    if (cli_has(args, "--verbose"))
        print_metadata(plan);
    cli_print_notes(plan);
    note_cache_types(args);

    double parameters = (double)gk_plan_parameters(plan), unit = parameters < 1e9 ? 1e6 : 1e9;
    fprintf(stderr, "model:   %s: %s, %.3g%c parameters, ", cli_escaped(gk_path_name(plan->path)).text,
            model->hparams.arch->name, parameters / unit, unit == 1e6 ? 'M' : 'B');
    print_types(plan);
    if (model->updates.count)
        fprintf(stderr, ", with %zu LoRA update%s", model->updates.count, model->updates.count == 1 ? "" : "s");

    const gk_device *device = &gk_model_target(model)->device;
    fprintf(stderr, "\ndevice:  %s (", device->name);
    cli_print_text(stderr, gk_cstr(device->description), 0);
    fputs(")", stderr);
    if (model->gpu_layers > 0)
        fprintf(stderr, ", %d of %u layers", model->gpu_layers, model->hparams.layers);
    if (model->cpu_expert_layers > 0)
        fprintf(stderr, ", %d of them without their experts", model->cpu_expert_layers);
    if ((uint32_t)model->gpu_layers < model->hparams.layers || model->cpu_expert_layers > 0)
        fprintf(stderr, "%s %d thread%s", model->gpu_layers ? "; the rest on the CPU with" : ",", capacity->threads,
                capacity->threads == 1 ? "" : "s");
    fprintf(stderr, "\nmemory:  %s of weights, %s of cache for %d tokens\n",
            gk_format_bytes(gk_plan_tensor_bytes(plan)).text,
            gk_format_bytes(gk_model_cache_bytes(model, capacity)).text, capacity->context);
}

static gk_loading read_loading(const cli_args *args, int length) {
    return (gk_loading){.model = cli_model_options(args, (int)cli_int(args, "-ngl", 0)),
                        .context = cli_context_options(args, length),
                        .trained_length = cli_int(args, "-c", -1) == 0,
                        .note = cli_note};
}

int cli_model_open(const cli_args *args, const char *path, int contexts, gk_loaded *out) {
    *out = (gk_loaded){0};
    gk_error err;
    if (!path)
        return cli_usage(args, "name a model with -m FILE");
    gk_loading loading = read_loading(args, 0);
    loading.model.fit_contexts *= contexts;
    if (cli_find(args, path, GK_NEED_RUNNABLE, &path, &err) != GK_OK ||
        cli_add_adapters(args, &loading.model, &err) != GK_OK || gk_load(path, NULL, &loading, out, &err) != GK_OK)
        return cli_fail(&err);
    cli_print_model(args, out->context);
    return CLI_OK;
}

void cli_announce(const void *args, const gk_context *context, const gk_corpus *corpus) {
    if (corpus->stray_bytes)
        cli_note("note: %s is not all UTF-8: %zu stray bytes, the first in line %zu, are tokenized as they are",
                 corpus->path, corpus->stray_bytes, corpus->first_stray_line);
    cli_print_model(args, context);
}

gk_reading cli_reading(const cli_args *args, const char *text) {
    return (gk_reading){.text = text,
                        .chunks = (int)cli_int(args, "--chunks", 0),
                        .loading = read_loading(args, GK_DEFAULT_CHUNK),
                        .on_start = cli_announce,
                        .user = args};
}

int cli_list_devices(void) {
    for (gk_backend_id id = 0; id < GK_BACKEND_COUNT; id++) {
        gk_target targets[GK_MAX_DEVICES];
        gk_error why = {0};
        int count = gk_list_devices(id, targets, &why);
        if (count == 0)
            cli_note("no %s device: %s", gk_backend_name(id), why.message);
        for (int i = 0; i < count; i++) {
            const gk_device *device = &targets[i].device;
            printf("%-9s %s", device->name, cli_escaped(device->description).text);
            if (device->memory > 0)
                printf(", %s free of %s", gk_format_bytes(device->free_memory).text,
                       gk_format_bytes(device->memory).text);
            puts(device->is_software ? "; used only when named" : "");
        }
    }
    return CLI_OK;
}

void cli_print_backends(void) {
    fputs("back ends:", stdout);
    for (gk_backend_id id = 0; id < GK_BACKEND_COUNT; id++)
        if (gk_backend_is_installed(id))
            printf(" %s", gk_backend_name(id));
    putchar('\n');
}
