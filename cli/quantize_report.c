/* The types that a dry run would write, and the error that a real one has left. */

#include <inttypes.h>
#include <math.h>

#include "cli/json.h"
#include "cli/quantize.h"
#include "format/gguf.h"

static double bits_per_weight(const gk_plan *plan) {
    return 8.0 * (double)gk_plan_tensor_bytes(plan) / (double)GK_MAX(gk_plan_parameters(plan), 1);
}

static double relative_error(gk_encode_error error) {
    return error.squared_weights > 0 ? sqrt(error.squared_error / error.squared_weights) : 0;
}

static int name_width(const gk_plan *plan) {
    size_t width = strlen("tensor");
    for (size_t i = 0; i < plan->tensor_count; i++)
        width = GK_MAX(width, plan->tensors[i].name.len);
    return (int)GK_MIN(width, 64);
}

static void print_tensors(const gk_plan *plan, const gk_choice *choices) {
    int width = name_width(plan);
    printf("%-*s  %-18s %-7s %-7s %11s\n", width, "tensor", "shape", "from", "to", "size");
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        cli_print_text(stdout, tensor->name, width);
        printf("  %-18s %-7s %-7s %11s", gk_tensor_shape(tensor).text, choices[i].from->name, tensor->type->name,
               gk_format_bytes(gk_tensor_bytes(tensor)).text);
        if (choices[i].peak > 0)
            printf("  kept: a weight of %g is out of range", choices[i].peak);
        else if (choices[i].wanted != tensor->type)
            printf("  fallback: %s needs rows of a multiple of %u", choices[i].wanted->name,
                   choices[i].wanted->block_len);
        printf("\n");
    }
}

/* Copied vectors all count as one kind. */
static gk_str kind_of(const gk_tensor *tensor, const gk_choice *choice) {
    return choice->error || gk_is_weight_matrix(tensor) ? gk_tensor_kind(tensor->name, NULL) : gk_cstr("(vectors)");
}

/* A line of the summary is a chain of the tensors of one kind that meet the same fate. The first tensors of a kind's
 * lines are chained too, so that those are printed together. */
struct cli_quantize_link {
    size_t next, next_line; /* 0 at the end. */
    bool follows;
};

gk_status cli_quantize_prepare_report(cli_quantize_job *job, gk_error *err) {
    gk_strmap latest = {0}, latest_lines = {0};
    job->bytes = gk_gguf_size(job->plan);
    job->links = GK_NEW(&job->arena, struct cli_quantize_link, job->plan->tensor_count);
    bool stored = job->links != NULL;
    for (size_t i = 0; stored && i < job->plan->tensor_count; i++) {
        const gk_choice *choice = &job->choices[i];
        gk_str kind = kind_of(&job->plan->tensors[i], choice);
        gk_str key = gk_arena_printf(&job->arena, "%s %d %.*s", choice->type->name, !choice->error, GK_STR_ARG(kind));
        int32_t previous = gk_strmap_get(&latest, key);
        if (previous >= 0)
            job->links[previous].next = i;
        int32_t previous_line = gk_strmap_get(&latest_lines, kind);
        if (previous < 0 && previous_line >= 0)
            job->links[previous_line].next_line = i;
        job->links[i].follows = previous_line >= 0;
        stored = gk_strmap_put(&latest, key, (int32_t)i) &&
                 (previous >= 0 || gk_strmap_put(&latest_lines, kind, (int32_t)i));
    }
    gk_strmap_free(&latest);
    gk_strmap_free(&latest_lines);
    return stored ? gk_arena_check(&job->arena, err) : gk_fail_memory(err);
}

static void print_kind(const cli_quantize_job *job, size_t first) {
    const gk_choice *choice = &job->choices[first];
    gk_encode_error error = {0};
    uint64_t bytes = 0;
    size_t count = 0, i = first;
    do {
        count++;
        bytes += gk_tensor_bytes(&job->plan->tensors[i]);
        if (choice->error)
            gk_add_error(&error, *job->choices[i].error);
    } while ((i = job->links[i].next));
    cli_print_text(stdout, kind_of(&job->plan->tensors[first], choice), 20);
    printf(" %-7s %7zu %11s  ", choice->type->name, count, gk_format_bytes(bytes).text);
    if (choice->error)
        printf("%7.3f%%\n", 100 * relative_error(error));
    else
        printf("%8s\n", "copied");
}

static void print_kinds(const cli_quantize_job *job) {
    printf("%-20s %-7s %7s %11s  %s\n", "kind", "type", "tensors", "size", "relative error");
    for (size_t i = 0; i < job->plan->tensor_count; i++) {
        if (job->links[i].follows)
            continue;
        print_kind(job, i);
        for (size_t line = job->links[i].next_line; line; line = job->links[line].next_line)
            print_kind(job, line);
    }
}

/* Threads add up an error in any order, which shows in its last digits only. */
static double seven_digits(double value) {
    return (float)value;
}

static void add_tensor_json(json_object *list, const gk_tensor *tensor, const gk_choice *choice, bool written) {
    json_object *item = cli_json_object(list, NULL);
    cli_json_str(item, "name", tensor->name);
    json_object *shape = cli_json_array(item, "shape");
    for (int d = 0; d < tensor->rank; d++)
        cli_json_int(shape, NULL, tensor->dim[d]);
    cli_json_text(item, "from", choice->from->name);
    cli_json_text(item, "wanted", choice->wanted->name);
    cli_json_text(item, "type", tensor->type->name);
    cli_json_int(item, "bytes", (int64_t)gk_tensor_bytes(tensor));
    cli_json_bool(item, "copied", !choice->error);
    if (choice->peak > 0)
        cli_json_real(item, "out_of_range", choice->peak);
    if (written) {
        gk_encode_error error = choice->error ? *choice->error : (gk_encode_error){0};
        double weights = (double)GK_MAX(gk_tensor_elements(tensor), 1);
        cli_json_real(item, "rms_error", seven_digits(sqrt(error.squared_error / weights)));
        cli_json_real(item, "relative_error", seven_digits(relative_error(error)));
    }
}

static int print_json(const cli_quantize_job *job) {
    const gk_plan *plan = job->plan;
    json_object *root = cli_json_object(NULL, NULL);
    cli_json_text(root, "input", plan->path);
    cli_json_text(root, "output", job->output);
    cli_json_text(root, "file_type", gk_file_type_name((uint32_t)gk_meta_int(&plan->meta, "general.file_type", -1)));
    cli_json_int(root, "bytes", (int64_t)job->bytes);
    cli_json_real(root, "bits_per_weight", bits_per_weight(plan));
    if (job->mix)
        cli_json_real(root, "estimated_divergence", job->divergence);
    json_object *tensors = cli_json_array(root, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++)
        add_tensor_json(tensors, &plan->tensors[i], &job->choices[i], job->output != NULL);
    return cli_json_print(root);
}

void cli_note_kept_types(const gk_plan *plan, const gk_choice *choices) {
    float widest = gk_type_range(gk_type_by_id(GK_TYPE_BF16));
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (choices[i].peak > 0)
            cli_note("note: %.*s stays %s: it has a weight of size %g, beyond the range of %s",
                     GK_STR_ARG(plan->tensors[i].name), choices[i].type->name, choices[i].peak,
                     choices[i].peak > widest ? "every smaller type" : "F16 and the block types");
}

int cli_quantize_report(const cli_quantize_job *job) {
    cli_progress_clear();
    cli_note_kept_types(job->plan, job->choices);
    if (cli_has(job->args, "--json"))
        return print_json(job);
    if (job->output) {
        print_kinds(job);
        printf("\nwrote ");
        cli_print_text(stdout, gk_cstr(job->output), 0);
        printf(": ");
    } else {
        print_tensors(job->plan, job->choices);
        printf("\nwould write ");
    }
    printf("%s (%" PRIu64 " bytes), %.3f bits per weight\n", gk_format_bytes(job->bytes).text, job->bytes,
           bits_per_weight(job->plan));
    if (job->mix)
        printf("estimated KL divergence: %.3g\n", job->divergence);
    return CLI_OK;
}
