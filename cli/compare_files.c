/* ggkit compare without a text: the keys and tensors that differ. */
#include <math.h>

#include "calibrate/difference.h"
#include "cli/report.h"

enum { VALUE_WIDTH = 60, NAME_WIDTH = 32 };

static const char *const likeness_names[] = {"identical",   "measured",     "different",
                                             "other shape", "only in base", "only in other"};

static void describe(gk_buf *line, const gk_value *value, int64_t item, bool with_type) {
    if (!value) {
        gk_buf_printf(line, "(absent)");
        return;
    }
    gk_value shown = item < 0 ? *value : gk_value_item(value, (size_t)item);
    if (item >= 0)
        gk_buf_printf(line, "item %lld of %zu: ", (long long)item, value->array.count);
    gk_value_describe(line, &shown, VALUE_WIDTH);
    if (with_type)
        gk_buf_printf(line, " (%s)", gk_value_type_name(shown.type));
}

/* Adds to `json` if that is set, and otherwise prints. */
static gk_status report_key(json_object *json, const gk_key_difference *d, gk_error *err) {
    const gk_value *base = d->base, *other = d->other;
    if (json) {
        json_object *entry = gk_json_put_object(json, NULL);
        gk_json_put_str(entry, "key", d->key);
        if (base)
            gk_json_put_value(entry, "base", base);
        if (other)
            gk_json_put_value(entry, "other", other);
        return GK_OK;
    }
    gk_buf line = {0};
    bool with_type = base && other && base->type != other->type;
    describe(&line, base, d->item, with_type);
    gk_buf_printf(&line, " -> ");
    describe(&line, other, d->item, with_type);
    bool failed = line.failed;
    if (!failed) {
        fputs("  ", stdout);
        cli_print_text(stdout, d->key, NAME_WIDTH);
        printf(" %s\n", line.data);
    }
    gk_buf_free(&line);
    return failed ? gk_fail_memory(err) : GK_OK;
}

static void report_tensor(json_object *json, const gk_difference *d) {
    gk_str name = (d->base ? d->base : d->other)->name;
    const char *base_type = d->base ? d->base->type->name : NULL, *other_type = d->other ? d->other->type->name : NULL;
    if (json) {
        json_object *entry = gk_json_put_object(json, NULL);
        gk_json_put_str(entry, "name", name);
        gk_json_put_text(entry, "status", likeness_names[d->likeness]);
        gk_json_put_text(entry, "base_type", base_type);
        gk_json_put_text(entry, "other_type", other_type);
        if (d->likeness == GK_MEASURED) {
            gk_json_put_real(entry, "relative_error", (float)d->relative_error);
            gk_json_put_real(entry, "largest_error", isfinite(d->squared_error) ? d->largest_error : NAN);
        }
        return;
    }
    if (d->likeness == GK_IDENTICAL)
        return;
    fputs("  ", stdout);
    cli_print_text(stdout, name, NAME_WIDTH);
    printf(" %6s -> %-6s  ", base_type ? base_type : "", other_type ? other_type : "");
    if (d->likeness == GK_OTHER_SHAPE && d->base && d->other)
        printf("shape %s -> %s\n", gk_tensor_shape(d->base).text, gk_tensor_shape(d->other).text);
    else if (d->likeness != GK_MEASURED)
        puts(likeness_names[d->likeness]);
    else if (!isfinite(d->squared_error))
        puts("one of them holds a NaN or an infinity");
    else if (d->squared_error == 0)
        puts("same values");
    else
        printf("RMS error %.4g%%, largest %.3g\n", 100 * d->relative_error, d->largest_error);
}

static gk_status compare_pair(const cli_args *args, const gk_plan *base, gk_plan *other, json_object *json,
                              gk_error *err) {
    gk_progress progress = cli_progress();
    gk_differences found;
    GK_TRY(gk_compare_files(base, other, (int)cli_int(args, "-t", 0), &progress, &found, err));
    cli_progress_clear();

    json_object *entry = gk_json_put_object(json, NULL);
    gk_json_put_text(entry, "base", base->path);
    gk_json_put_text(entry, "other", other->path);
    json_object *keys = gk_json_put_array(entry, "metadata"), *tensors = gk_json_put_array(entry, "tensors");
    if (json && (!keys || !tensors))
        return gk_fail_memory(err);
    if (!json)
        printf("%s -> %s\n", cli_escaped(base->path).text, cli_escaped(other->path).text);
    for (size_t i = 0; i < found.key_count; i++)
        GK_TRY(report_key(keys, &found.keys[i], err));
    for (size_t i = 0; i < found.tensor_count; i++)
        report_tensor(tensors, &found.tensors[i]);
    if (!json)
        printf("  differences: %zu key%s, %zu of %zu tensors\n", found.key_count, found.key_count == 1 ? "" : "s",
               found.different_tensors, found.tensor_count);
    return GK_OK;
}

int cli_compare_files(const cli_args *args, gk_plan *const *plans, int count) {
    json_object *json = NULL;
    if (cli_has(args, "--json") && !(json = json_object_new_array()))
        return cli_json_print(NULL);
    for (int i = 1; i < count; i++) {
        gk_error err;
        if (compare_pair(args, plans[0], plans[i], json, &err) != GK_OK) {
            json_object_put(json);
            return cli_fail(&err);
        }
    }
    return json ? cli_json_print(json) : CLI_OK;
}
