/* Checks and times the GPU back ends on the cards of this machine, and prints one report. See docs/gpu.md. */
#include <getopt.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/system.h"
#include "bench/gpu/check.h"

enum { TIME_LIMIT = 510, STEP_LIMIT = 100, BACKENDS = 2, SKIPPED = 77 };

static const shape timed[] = {{DENSE_7B, "F16"}, {DENSE_7B, "Q4_0"}, {DENSE_7B, "Q4_K_M"}, {EXPERTS_30B, "Q4_K_M"}};

static struct {
    figures figures;
    gk_device devices[BACKENDS]; /* With no name for a back end that has none. */
} * shared;

static const char *named_device, *only;
static double deadline;
static int passed, failed, skipped;

static void run_step(const char *name, step_fn *step, job j) {
    char label[64];
    snprintf(label, sizeof label, "%s%s%s", j.device, *j.device ? " " : "", name);
    if (only && *j.device && !strcasestr(label, only))
        return;
    printf("%-38s", label);
    fflush(stdout);
    int left = (int)(deadline - gk_seconds()), status = 0;
    pid_t child = left > 0 ? fork() : -1;
    if (child == 0) {
        gk_error err;
        alarm((unsigned)GK_MIN(left, STEP_LIMIT));
        gk_status result = step(&j, &err);
        bool lacks_room = result == GK_ERR_MEMORY && j.shape.type && !j.shape.layers; /* A small card is no fault. */
        if (result != GK_OK)
            printf("\n    %s: %s\n", lacks_room ? "skipped" : "FAILED", err.message);
        fflush(stdout);
        _exit(result == GK_OK ? 0 : lacks_room ? SKIPPED : 1);
    }
    if (child < 0 || waitpid(child, &status, 0) != child)
        printf("FAILED: %s\n", left > 0 ? "cannot start a process" : "no time was left");
    else if (WIFSIGNALED(status))
        printf("\n    FAILED: %s\n", WTERMSIG(status) == SIGALRM ? "out of time" : strsignal(WTERMSIG(status)));
    int code = child > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    ++*(code == 0 ? &passed : code == SKIPPED ? &skipped : &failed);
}

/* Every NVIDIA card has Vulkan too, so where CUDA finds one and Vulkan does not, Vulkan has failed to load it. */
static gk_status find_devices(const job *j, gk_error *err) {
    gk_status status = GK_OK;
    (void)j;
    for (int i = 0; i < BACKENDS; i++) {
        gk_backend_id id = (gk_backend_id)(GK_BACKEND_CUDA + i);
        gk_target targets[GK_MAX_DEVICES];
        gk_error why = {GK_ERR_DEVICE, "it has only software devices"};
        if (named_device && strncmp(named_device, gk_backend_name(id), 4) != 0)
            continue;
        for (int at = gk_list_devices(id, targets, &why) - 1; at >= 0; at--)
            if (named_device ? strcmp(named_device, targets[at].device.name) == 0 : !targets[at].device.is_software)
                shared->devices[i] = targets[at].device;
        const gk_device *device = &shared->devices[i];
        if (*device->name)
            printf("\n    %s: %s, %s free of %s", device->name, device->description,
                   gk_format_bytes(device->free_memory).text, gk_format_bytes(device->memory).text);
        else
            printf("\n    no %s device: %s", gk_backend_name(id), why.message);
        if (!*device->name &&
            (why.status != GK_ERR_DEVICE || (*shared->devices[0].name && gk_backend_is_installed(id))))
            status = gk_fail(err, GK_ERR_DEVICE, "%s is there, but does not load", gk_backend_name(id));
    }
    if (status == GK_OK && !*shared->devices[0].name && !*shared->devices[1].name)
        return gk_fail(err, GK_ERR_DEVICE, "no %s GPU is here, so nothing was checked", named_device ? "such" : "real");
    if (status == GK_OK)
        putchar('\n');
    return status;
}

/* Runs a program in what is left of the step's time, and returns what it printed. A status of 127 means that it is not
 * installed. */
static const char *output_of(const char *const *words, int *status) {
    static char text[4096];
    FILE *file = tmpfile();
    unsigned left = alarm(0);
    pid_t child = file ? fork() : -1;
    if (child == 0) {
        setpgid(0, 0);
        alarm(left);
        dup2(fileno(file), STDOUT_FILENO);
        dup2(fileno(file), STDERR_FILENO);
        execvp(words[0], (char *const *)words);
        _exit(127);
    }
    *status = child > 0 && waitpid(child, status, 0) == child && WIFEXITED(*status) ? WEXITSTATUS(*status) : 1;
    if (child > 0)
        kill(-child, SIGKILL); /* What it started may have outlived it. */
    ssize_t length = file ? pread(fileno(file), text, sizeof text - 1, 0) : 0;
    text[GK_MAX(length, 0)] = '\0';
    return text;
}

static gk_status measure_ceilings(const job *j, gk_error *err) {
    char program[PATH_MAX], *end;
    int status;
    snprintf(program, sizeof program, "%s/cuda-ceilings", j->folder);
    const char *text = output_of((const char *[]){program, j->device + 4, j->rehearses ? "64" : "8192", NULL}, &status);
    if (status != 0)
        return gk_fail(err, GK_ERR_DEVICE, "%s: %s", program, text);
    j->figures->bytes_per_second = strtod(text, &end);
    j->figures->flops = strtod(end, NULL);
    printf("copy %.0f GB/s, ", j->figures->bytes_per_second / 1e9);
    if (j->figures->flops > 0)
        printf("cuBLAS %.0f TFLOP/s\n", j->figures->flops / 1e12);
    else
        puts("no cuBLAS to compare with");
    return GK_OK;
}

static const char *const sanitizers[][2] = {
    {"memcheck", "steps of a model"}, {"racecheck", "several sequences"}, {"synccheck", "experts"}};

static gk_status sanitize(const job *j, gk_error *err) {
    char program[PATH_MAX];
    int status;
    snprintf(program, sizeof program, "%s/ggkit", j->folder);
    const char *text =
        output_of((const char *[]){"compute-sanitizer", "--error-exitcode", "1", "--tool", sanitizers[j->place][0],
                                   program, "selftest", "--device", j->device, "--only", sanitizers[j->place][1], NULL},
                  &status);
    if (status == 127) {
        puts("skipped: compute-sanitizer is not installed");
        fflush(stdout);
        _exit(SKIPPED);
    }
    if (status != 0) {
        printf("\n%s", text);
        return gk_fail(err, GK_ERR_DEVICE, "it found errors, or ran out of time");
    }
    puts("no errors");
    return GK_OK;
}

static void run_on_shape(const char *what, step_fn *step, job j, shape model) {
    char name[48];
    snprintf(name, sizeof name, "%s, %s %s", what, shape_name(model.id), model.type);
    j.shape = model;
    run_step(name, step, j);
}

static void check_answers(job j) {
    run_step("answers, self-test", check_kernels, j);
    run_step("answers, mean loss", check_losses, j);
    run_step("answers, several threads", check_threads, j);
    run_on_shape("answers", check_shape, j, (shape){GROUPED_8B, "Q4_K_M", 2});
    run_on_shape("answers", check_shape, j, (shape){EXPERTS_30B, "Q4_K_M", 1});
}

static void check_speed(job j, bool is_cuda) {
    if (is_cuda)
        run_step("speed, ceilings", measure_ceilings, j);
    for (j.place = 0; j.place < (int)GK_COUNT(timed); j.place++)
        run_on_shape("speed", time_shape, j, timed[j.place]);
    run_on_shape("speed at depth", time_depth, j, (shape){GROUPED_8B, "Q4_K_M"});
    run_on_shape("speed of passes", time_sequences, j, timed[2]);
    if (is_cuda)
        run_on_shape("speed of perplexity", time_perplexity, j, timed[0]);
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"device", required_argument, NULL, 'd'},
                                            {"only", required_argument, NULL, 'o'},
                                            {"rehearse", no_argument, NULL, 'r'},
                                            {0}};
    static char program[PATH_MAX];
    snprintf(program, sizeof program, "%s", argv[0]);
    job j = {.folder = dirname(program), .device = ""};
    int option;
    while ((option = getopt_long(argc, argv, "", options, NULL)) > 0 && option != '?') {
        named_device = option == 'd' ? optarg : named_device;
        only = option == 'o' ? optarg : only;
        j.rehearses |= option == 'r';
    }
    if (option == '?' || optind < argc) {
        fputs("usage: gpu-check [--device NAME] [--only TEXT] [--rehearse]\n", stderr);
        return 2;
    }
    struct utsname system;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED || uname(&system) != 0) {
        perror("gpu-check");
        return 1;
    }
    j.figures = &shared->figures;
    deadline = gk_seconds() + TIME_LIMIT;
    printf("ggkit %s on %s %s, %s%s\n", GK_VERSION, system.sysname, system.release, system.machine,
           j.rehearses ? "; a rehearsal on toy sizes, whose figures show nothing" : "");
    run_step("devices", find_devices, j);
    for (int i = 0; i < 2 * BACKENDS; i++) {
        j.device = shared->devices[i % BACKENDS].name;
        if (*j.device && i < BACKENDS)
            check_answers(j);
        else if (*j.device)
            check_speed(j, i == BACKENDS);
    }
    /* Last, since their time is the least certain. */
    j.device = shared->devices[0].name;
    for (j.place = 0; *j.device && j.place < (int)GK_COUNT(sanitizers); j.place++)
        run_step(sanitizers[j.place][0], sanitize, j);
    if (only && passed == 1 && failed + skipped == 0) {
        fprintf(stderr, "gpu-check: no step has \"%s\" in its name\n", only);
        return 2;
    }
    printf("%d steps passed, %d failed, %d skipped, in %.0f s; %d speed targets were missed\n", passed, failed, skipped,
           gk_seconds() - deadline + TIME_LIMIT, shared->figures.misses);
    return failed > 0;
}
