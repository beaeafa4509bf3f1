/* ggkit compare without a text: the keys and tensors that differ. */
#include <math.h>

#include "calibrate/difference.h"
#include "cli/json.h"
#include "cli/report.h"
#include "format/gguf.h"

enum { VALUE_WIDTH = 60, NAME_WIDTH = 32 };

static const char *const likeness_names[] = {"identical",   "measured",     "different",
                                             "other shape", "only in base", "only in other"};

/* The first item in which two arrays differ, since their summaries may look alike; -1 if there is none such. */
static int64_t first_different_item(const gk_value *a, const gk_value *b) {
    if (!a || !b || a->type != GK_ARRAY || b->type != GK_ARRAY)
        return -1;
    for (size_t i = 0; i < GK_MIN(a->array.count, b->array.count); i++) {
        gk_value x = gk_value_item(a, i), y = gk_value_item(b, i);
        if (!gk_value_equal(&x, &y))
            return (int64_t)i;
    }
    return -1;
}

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
static gk_status report_key(json_object *json, gk_str key, const gk_value *base, const gk_value *other, gk_error *err) {
    if (json) {
        json_object *entry = cli_json_object(json, NULL);
        cli_json_str(entry, "key", key);
        if (base)
            cli_json_value(entry, "base", base);
        if (other)
            cli_json_value(entry, "other", other);
        return GK_OK;
    }
    gk_buf line = {0};
    int64_t item = first_different_item(base, other);
    bool with_type = base && other && base->type != other->type;
    describe(&line, base, item, with_type);
    gk_buf_printf(&line, " -> ");
    describe(&line, other, item, with_type);
    bool failed = line.failed;
    if (!failed) {
        fputs("  ", stdout);
        cli_print_text(stdout, key, NAME_WIDTH);
        printf(" %s\n", line.data);
    }
    gk_buf_free(&line);
    return failed ? gk_fail_memory(err) : GK_OK;
}

/* Hashes, padding and the like describe a file and not the model, so they are left out. */
static gk_status report_keys(json_object *json, const gk_meta *base, const gk_meta *other, size_t *count,
                             gk_error *err) {
    for (size_t i = 0; i < base->count + other->count; i++) {
        gk_str key = i < base->count ? base->entries[i].key : other->entries[i - base->count].key;
        const gk_value *a = gk_meta_find(base, key), *b = gk_meta_find(other, key);
        if (gk_gguf_is_writer_key(key) || (a && b && (i >= base->count || gk_value_equal(a, b))))
            continue;
        GK_TRY(report_key(json, key, a, b, err));
        ++*count;
    }
    return GK_OK;
}

static double relative_error(const gk_difference *d) {
    return d->squared_error == 0 ? 0 : sqrt(d->squared_error / d->squared_weights);
}

static void report_tensor(json_object *json, const gk_difference *d) {
    gk_str name = (d->base ? d->base : d->other)->name;
    const char *base_type = d->base ? d->base->type->name : NULL, *other_type = d->other ? d->other->type->name : NULL;
    if (json) {
        json_object *entry = cli_json_object(json, NULL);
        cli_json_str(entry, "name", name);
        cli_json_text(entry, "status", likeness_names[d->likeness]);
        cli_json_text(entry, "base_type", base_type);
        cli_json_text(entry, "other_type", other_type);
        if (d->likeness == GK_MEASURED) {
            cli_json_real(entry, "relative_error", (float)relative_error(d));
            cli_json_real(entry, "largest_error", isfinite(d->squared_error) ? d->largest_error : NAN);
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
        printf("RMS error %.4g%%, largest %.3g\n", 100 * relative_error(d), d->largest_error);
}

static gk_status compare_pair(const cli_args *args, const gk_plan *base, gk_plan *other, json_object *json,
                              gk_error *err) {
    gk_progress progress = cli_progress();
    gk_difference *tensors;
    size_t count, keys = 0, different = 0;
    GK_TRY(gk_compare_tensors(base, other, (int)cli_int(args, "-t", 0), &progress, &tensors, &count, err));
    cli_progress_clear();

    json_object *entry = json ? cli_json_object(json, NULL) : NULL;
    if (json) {
        cli_json_text(entry, "base", base->path);
        cli_json_text(entry, "other", other->path);
    } else {
        cli_print_text(stdout, gk_cstr(base->path), 0);
        fputs(" -> ", stdout);
        cli_print_text(stdout, gk_cstr(other->path), 0);
        putchar('\n');
    }
    json_object *key_list = entry ? cli_json_array(entry, "metadata") : NULL;
    json_object *tensor_list = entry ? cli_json_array(entry, "tensors") : NULL;
    if (json && (!key_list || !tensor_list))
        return gk_fail_memory(err);
    GK_TRY(report_keys(key_list, &base->meta, &other->meta, &keys, err));
    for (size_t i = 0; i < count; i++) {
        report_tensor(tensor_list, &tensors[i]);
        different += tensors[i].likeness != GK_IDENTICAL;
    }
    if (!json)
        printf("  differences: %zu key%s, %zu of %zu tensors\n", keys, keys == 1 ? "" : "s", different, count);
    return GK_OK;
}

int cli_compare_files(const cli_args *args, gk_plan *const *plans, int count) {
    json_object *json = NULL;
    if (cli_has(args, "--json") && !(json = cli_json_array(NULL, NULL)))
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
