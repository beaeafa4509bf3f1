/* ggkit selftest: a device against the scalar back end. */
#include "runtime/selftest/selftest.h"
#include "base/system.h"
#include "cli/model.h"

static const cli_option options[] = {
    CLI_MODEL_OPTIONS("also test every step of this model: " CLI_MODEL_FORMS),
    {"-dev --device", CLI_TEXT, "NAME", "test this device (default: the CPU and every GPU)"},
    {"--list-devices", CLI_FLAG, NULL, "list the devices and exit"},
    {"-ngl --gpu-layers --n-gpu-layers", CLI_INT, "N", "layers of the model to put on a GPU; all (default), or auto", 1,
     1 << 30},
    CLI_THREADS_OPTION,
    {"--only", CLI_TEXT, "TEXT", "run only the cases with TEXT in their name, such as Q4_K, attention or model:"},
    {"-v --verbose", CLI_FLAG, NULL, "list every case, with its largest error"},
    {0},
};

enum { MOST_FAILURES = 10 };

typedef struct tally {
    bool verbose;
    int passed, failed;
    float worst;
} tally;

static bool report(void *user, const char *name, float worst, const gk_error *failure) {
    tally *t = user;
    if (failure)
        printf("  FAILED  %s: %s\n", name, failure->message);
    else if (t->verbose)
        printf("  ok      %-48s %3.0f%% of the tolerance\n", name, 100 * worst);
    fflush(stdout);
    ++*(failure ? &t->failed : &t->passed);
    t->worst = GK_MAX(t->worst, worst);
    return t->failed < MOST_FAILURES;
}

static int test_model(const cli_args *args, const gk_selftest *test, const gk_target *target) {
    gk_context_options context = {.length = 128};
    gk_model_options load = cli_model_options(args, (int)cli_int(args, "-ngl", 0));
    load.device = target->device.name;
    load.context = &context;
    load.fit_contexts *= 2; /* One runs step by step, and one whole batches. */
    gk_model *model;
    gk_error err;
    const char *path;
    if (cli_find(args, cli_text(args, "-m", NULL), GK_NEED_RUNNABLE, &path, &err) != GK_OK ||
        gk_model_load(path, &load, &model, &err) != GK_OK)
        return cli_fail(&err);
    cli_print_notes(model->plan);
    gk_selftest_model(test, model);
    gk_model_free(model);
    return CLI_OK;
}

static int test_device(const cli_args *args, const gk_target *target) {
    printf("%s (%s)\n", target->device.name, cli_escaped(target->device.description).text);
    fflush(stdout);

    tally t = {cli_has(args, "--verbose")};
    gk_selftest test = {gk_thread_count((int)cli_int(args, "-t", 0)), cli_text(args, "--only", NULL), report, &t};
    if (cli_has(args, "-m") && test_model(args, &test, target) != CLI_OK)
        return CLI_FAILED;
    gk_selftest_kernels(&test, target);
    if (t.failed > 0)
        return cli_failf("%s does not agree with the scalar back end; use another --device, and please report this",
                         target->device.name);
    if (t.passed == 0)
        return cli_usage(args, "no case has \"%s\" in its name; --verbose lists them", test.only);
    printf("  %d case%s passed; the largest error was %.0f%% of its tolerance\n", t.passed, t.passed == 1 ? "" : "s",
           100 * t.worst);
    return CLI_OK;
}

static int run(const cli_args *args) {
    gk_target targets[GK_MAX_DEVICES];
    gk_error err;
    if (cli_has(args, "--device"))
        return gk_find_device(cli_text(args, "--device", NULL), targets, &err) == GK_OK ? test_device(args, targets)
                                                                                        : cli_fail(&err);
    int status = CLI_OK;
    for (gk_backend_id id = 0; id < GK_BACKEND_COUNT; id++) {
        int count = gk_list_devices(id, targets, &err);
        if (count == 0 && err.status != GK_ERR_DEVICE)
            status = cli_fail(&err);
        else if (count == 0 && gk_backend_is_installed(id))
            cli_note("no %s device to test: %s", gk_backend_name(id), err.message);
        for (int i = 0; i < count; i++) {
            int result = targets[i].device.is_software ? CLI_OK : test_device(args, &targets[i]);
            status = GK_MAX(status, result);
        }
    }
    return status;
}

const cli_command cli_selftest = {
    .name = "selftest",
    .operands = "",
    .summary = "check a device's arithmetic against the scalar back end",
    .details = "Runs every kernel on made-up weights, and with -m every step of a model, on the device and on the\n"
               "scalar back end from the same inputs. It names the first step of each case that disagrees.\n"
               "\n"
               "  ggkit selftest\n"
               "  ggkit selftest --device vulkan0 -m phi-2.Q4_K_M.gguf\n",
    .options = {options},
    .run = run,
};
