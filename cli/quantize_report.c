/* The types that a dry run would write, and the error that a real one has left. */

#include <inttypes.h>
#include <math.h>

#include "cli/report.h"
#include "model/arch.h"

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

static void print_groups(const gk_quantized *result) {
    printf("%-20s %-7s %7s %11s  %s\n", "kind", "type", "tensors", "size", "relative error");
    for (const gk_tensor_group *group = result->groups; group < result->groups + result->group_count; group++) {
        cli_print_text(stdout, group->kind, 20);
        printf(" %-7s %7zu %11s  ", group->type->name, group->count, gk_format_bytes(group->bytes).text);
        printf(group->copied ? "  copied\n" : "%7.3f%%\n", 100 * relative_error(group->error));
    }
}

/* Threads add up an error in any order, which shows in its last digits only. */
static double seven_digits(double value) {
    return (float)value;
}

static void add_tensor_json(json_object *list, const gk_tensor *tensor, const gk_choice *choice, bool written) {
    json_object *item = gk_json_put_object(list, NULL);
    gk_json_put_str(item, "name", tensor->name);
    json_object *shape = gk_json_put_array(item, "shape");
    for (int d = 0; d < tensor->rank; d++)
        gk_json_put_int(shape, NULL, tensor->dim[d]);
    gk_json_put_text(item, "from", choice->from->name);
    gk_json_put_text(item, "wanted", choice->wanted->name);
    gk_json_put_text(item, "type", tensor->type->name);
    gk_json_put_int(item, "bytes", (int64_t)gk_tensor_bytes(tensor));
    gk_json_put_bool(item, "copied", !choice->error);
    if (choice->peak > 0)
        gk_json_put_real(item, "out_of_range", choice->peak);
    if (written) {
        gk_encode_error error = choice->error ? *choice->error : (gk_encode_error){0};
        double weights = (double)GK_MAX(gk_tensor_elements(tensor), 1);
        gk_json_put_real(item, "rms_error", seven_digits(sqrt(error.squared_error / weights)));
        gk_json_put_real(item, "relative_error", seven_digits(relative_error(error)));
    }
}

static json_object *fill_json(json_object *root, const gk_plan *plan, const gk_quantize_job *job,
                              const gk_quantized *result) {
    gk_json_put_text(root, "input", plan->path);
    gk_json_put_text(root, "output", job->output);
    gk_json_put_text(root, "file_type", gk_file_type_name((uint32_t)gk_meta_int(&plan->meta, "general.file_type", -1)));
    gk_json_put_int(root, "bytes", (int64_t)result->bytes);
    gk_json_put_real(root, "bits_per_weight", gk_plan_bits_per_weight(plan));
    if (job->mix)
        gk_json_put_real(root, "estimated_divergence", result->divergence);
    json_object *tensors = gk_json_put_array(root, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++)
        add_tensor_json(tensors, &plan->tensors[i], &result->choices[i], job->output != NULL);
    return root;
}

static void print_size(const gk_plan *plan, const gk_quantized *result) {
    printf("%s (%" PRIu64 " bytes), %.3f bits per weight\n", gk_format_bytes(result->bytes).text, result->bytes,
           gk_plan_bits_per_weight(plan));
}

void cli_report_member(void *list, const gk_set_member *member, const gk_plan *plan, const gk_quantize_job *job,
                       const gk_quantized *result) {
    cli_progress_clear();
    if (list) {
        fill_json(gk_json_put_object(list, NULL), plan, job, result);
        return;
    }
    printf("%s %s: ", job->output ? "wrote" : "would write", cli_escaped(member->output).text);
    print_size(plan, result);
    fflush(stdout);
}

/* Below 6 bits, calibration is worth its time. It takes a model that runs here. */
static void suggest_calibration(const gk_plan *plan, const gk_choice *choices) {
    const gk_arch *arch = gk_arch_by_name(gk_arch_name(&plan->meta));
    bool coarse = false;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_type *type = plan->tensors[i].type;
        coarse |= choices[i].error && type->block_bytes * 8 < type->block_len * 6;
    }
    if (arch && coarse)
        cli_note("note: %s would give a better model of about this size",
                 arch->encoder ? "--calibrate TEXT" : "--self-calibrate");
}

int cli_report_quantized(const gk_plan *plan, const gk_quantize_job *job, const gk_quantized *result, bool json) {
    cli_progress_clear();
    if (!job->imatrix && !job->calibration)
        suggest_calibration(plan, result->choices);
    if (json)
        return cli_json_print(fill_json(json_object_new_object(), plan, job, result));
    if (job->output) {
        print_groups(result);
        printf("\nwrote %s: ", cli_escaped(job->output).text);
    } else {
        print_tensors(plan, result->choices);
        printf("\nwould write ");
    }
    print_size(plan, result);
    if (job->mix)
        printf("estimated KL divergence: %.3g\n", result->divergence);
    return CLI_OK;
}
