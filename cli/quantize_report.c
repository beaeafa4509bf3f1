/* The types that a dry run would write, and the error that a real one has left. */

#include <math.h>

#include "cli/json.h"
#include "cli/quantize.h"
#include "format/gguf.h"

static double bits_per_weight(uint64_t bytes, uint64_t weights) {
    return weights ? 8.0 * (double)bytes / (double)weights : 0;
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
        if (choices[i].wanted != tensor->type)
            printf("  fallback: %s needs rows of a multiple of %u", choices[i].wanted->name,
                   choices[i].wanted->block_len);
        printf("\n");
    }
}

/* The tensors of one kind that met the same fate. */
typedef struct {
    gk_str kind;
    const gk_type *type;
    bool encoded;
    size_t count;
    uint64_t bytes;
    gk_encode_error error;
} family;

/* Fills `families` in order of appearance, and returns their number. Vectors that were copied make one. */
static size_t gather_families(gk_plan *plan, const gk_choice *choices, family *families) {
    gk_strmap index = {0};
    size_t count = 0;
    for (size_t i = 0; i < plan->tensor_count && !plan->arena.failed; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        bool encoded = choices[i].error != NULL;
        gk_str kind =
            encoded || gk_is_weight_matrix(tensor) ? gk_tensor_kind(tensor->name, NULL) : gk_cstr("(vectors)");
        gk_str key = gk_arena_printf(&plan->arena, "%s %d %.*s", tensor->type->name, encoded, GK_STR_ARG(kind));
        int32_t at = gk_strmap_get(&index, key);
        if (at < 0) {
            at = (int32_t)count++;
            families[at] = (family){kind, tensor->type, encoded};
            plan->arena.failed |= !gk_strmap_put(&index, key, at);
        }
        families[at].count++;
        families[at].bytes += gk_tensor_bytes(tensor);
        if (encoded) {
            families[at].error.squared_error += choices[i].error->squared_error;
            families[at].error.squared_weights += choices[i].error->squared_weights;
        }
    }
    gk_strmap_free(&index);
    return count;
}

static int print_families(gk_plan *plan, const gk_choice *choices) {
    gk_error err;
    family *families = GK_NEW(&plan->arena, family, plan->tensor_count);
    size_t count = families ? gather_families(plan, choices, families) : 0;
    if (gk_arena_check(&plan->arena, &err) != GK_OK)
        return cli_fail(&err);
    printf("%-20s %-7s %7s %11s  %s\n", "kind", "type", "tensors", "size", "relative error");
    for (const family *f = families; f < families + count; f++) {
        cli_print_text(stdout, f->kind, 20);
        printf(" %-7s %7zu %11s  ", f->type->name, f->count, gk_format_bytes(f->bytes).text);
        if (f->encoded)
            printf("%7.3f%%\n", 100 * relative_error(f->error));
        else
            printf("%8s\n", "copied");
    }
    return CLI_OK;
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
    cli_json_int(root, "bytes", (int64_t)gk_gguf_size(plan));
    cli_json_real(root, "bits_per_weight", bits_per_weight(gk_plan_tensor_bytes(plan), gk_plan_parameters(plan)));
    if (job->mix)
        cli_json_real(root, "estimated_divergence", job->divergence);
    json_object *tensors = cli_json_array(root, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++)
        add_tensor_json(tensors, &plan->tensors[i], &job->choices[i], job->output != NULL);
    return cli_json_print(root);
}

int cli_quantize_report(const cli_quantize_job *job) {
    gk_plan *plan = job->plan;
    const char *output = job->output;
    cli_progress_clear();
    if (cli_has(job->args, "--json"))
        return print_json(job);
    if (!output)
        print_tensors(plan, job->choices);
    else if (print_families(plan, job->choices) != CLI_OK)
        return CLI_FAILED;
    uint64_t size = gk_gguf_size(plan);
    printf("\n%s", output ? "wrote " : "would write");
    cli_print_text(stdout, gk_cstr(output ? output : ""), 0);
    printf("%s %s (%llu bytes), %.3f bits per weight\n", output ? ":" : "", gk_format_bytes(size).text,
           (unsigned long long)size, bits_per_weight(gk_plan_tensor_bytes(plan), gk_plan_parameters(plan)));
    if (job->mix)
        printf("estimated KL divergence: %.3g\n", job->divergence);
    return CLI_OK;
}
