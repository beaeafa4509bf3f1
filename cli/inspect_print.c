/* ggkit inspect: the page for people and the object for programs. */
#include <inttypes.h>
#include <math.h>

#include "cli/report.h"
#include "format/gguf.h"
#include "format/hashes.h"

enum { WIDEST_NAME = 56 };

typedef struct {
    char text[GK_QUOTED_PATH + 32];
} command_text;

static command_text upgrade_command(const gk_inspection *found) {
    command_text command = {""};
    if (found->can_upgrade)
        snprintf(command.text, sizeof command.text, "ggkit migrate %s%s",
                 gk_quote_path(gk_cstr(found->plan->path)).text,
                 strcmp(found->plan->origin.container, "ggla") == 0 ? " --base MODEL" : "");
    return command;
}

/* "u32", or "string[32000]". */
typedef struct {
    char text[32];
} type_text;

static type_text value_type(const gk_value *value) {
    type_text type;
    if (value->type == GK_ARRAY)
        snprintf(type.text, sizeof type.text, "%s[%zu]", gk_value_type_name(value->array.type), value->array.count);
    else
        snprintf(type.text, sizeof type.text, "%s", gk_value_type_name(value->type));
    return type;
}

static void print_field(const char *label, gk_str text) {
    if (text.len == 0)
        return;
    printf("%-14s", label);
    cli_print_text(stdout, text, 0);
    putchar('\n');
}

static void print_types(const gk_plan *plan) {
    struct {
        const char *name;
        size_t count;
    } types[GK_TYPE_ID_END + 1] = {{0}};
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_type *type = plan->tensors[i].type;
        size_t slot = GK_MIN(type->id, GK_TYPE_ID_END);
        types[slot].name = slot < GK_TYPE_ID_END || type->retired ? type->name : "of unknown types";
        types[slot].count++;
    }
    printf("%-14s%zu", "tensors", plan->tensor_count);
    for (size_t slot = 0, shown = 0; slot < GK_COUNT(types); slot++)
        if (types[slot].count)
            printf("%s %zu %s", shown++ ? "," : ":", types[slot].count, types[slot].name);
    putchar('\n');
}

static void print_summary(const gk_inspection *found) {
    const gk_plan *plan = found->plan;
    const gk_origin *origin = &plan->origin;
    print_field("file", gk_cstr(plan->path));
    printf("%-14s%s", "format", strcmp(origin->container, "gguf") == 0 ? "GGUF" : origin->container);
    if (origin->version)
        printf(" v%" PRIu32, origin->version);
    if (origin->parts > 1)
        printf(" in %d parts", origin->parts);
    printf(", %s\n", gk_format_bytes(origin->bytes).text);
    print_field("name", gk_meta_string(&plan->meta, "general.name"));
    print_field("architecture", found->architecture);
    if (found->parameters) {
        double count = (double)found->parameters;
        printf("%-14s%.3g %s (%" PRIu64 ")\n", "parameters", count / (count < 999.5e6 ? 1e6 : 1e9),
               count < 999.5e6 ? "M" : "B", found->parameters);
        printf("%-14s%s%s%.2f bits per weight\n", "weights", found->file_type ? found->file_type : "",
               found->file_type ? ", " : "", gk_plan_bits_per_weight(found->plan));
    }
    print_types(plan);
    if (found->context) {
        printf("%-14sabout %s for %" PRIu64 " tokens: ", "memory",
               gk_format_bytes(found->weight_bytes + found->cache_bytes + found->work_bytes).text, found->context);
        printf("%s of weights, %s of cache, %s to work in\n", gk_format_bytes(found->weight_bytes).text,
               gk_format_bytes(found->cache_bytes).text, gk_format_bytes(found->work_bytes).text);
    }
    print_field("not canonical", gk_cstr(found->why_stale ? found->why_stale : ""));
    print_field("upgrade with", gk_cstr(upgrade_command(found).text));
    print_field("does not run", gk_cstr(found->obstacle ? cli_advise(found->obstacle).text : ""));
}

static void print_keys(const gk_inspection *found, size_t width, gk_buf *text) {
    const gk_meta *meta = &found->plan->meta;
    size_t widest = 0;
    for (size_t i = 0; i < meta->count; i++)
        if (found->show_key[i])
            widest = GK_MAX(widest, GK_MIN(meta->entries[i].key.len, WIDEST_NAME));
    if (widest)
        printf("\n%-*s  %-14s %s\n", (int)widest, "key", "type", "value");
    for (size_t i = 0; i < meta->count; i++) {
        if (!found->show_key[i])
            continue;
        const gk_entry *entry = &meta->entries[i];
        text->len = 0;
        if (width && entry->value.type == GK_STRING && gk_str_is(entry->key, GK_KEY_PADDING))
            gk_buf_printf(text, "(%zu bytes of room for edits)", entry->value.s.len);
        else
            gk_value_describe(text, &entry->value, width);
        cli_print_text(stdout, entry->key, (int)widest);
        printf("  %-14s %s\n", value_type(&entry->value).text, gk_buf_str(text).ptr);
    }
}

static void print_stats(const gk_tensor_stats *stats) {
    if (stats->known && stats->finite)
        printf(" %11.4g %11.4g %11.4g", stats->min, stats->max, stats->sum / (double)stats->finite);
    else
        printf(" %11s %11s %11s", "-", "-", "-");
    if (stats->known)
        printf(" %6" PRIu64 " %6" PRIu64, stats->nans, stats->infinities);
}

static void print_tensors(const gk_inspection *found) {
    const gk_plan *plan = found->plan;
    int name_width = 0, type_width = (int)strlen("type");
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (found->show_tensor[i]) {
            name_width =
                GK_MAX(name_width, (int)GK_MIN(GK_MAX(plan->tensors[i].name.len, strlen("tensor")), WIDEST_NAME));
            type_width = GK_MAX(type_width, (int)strlen(plan->tensors[i].type->name));
        }
    if (name_width == 0)
        return;
    printf("\n%-*s  %-*s  %-20s %10s", name_width, "tensor", type_width, "type", "shape", "size");
    if (found->stats)
        printf(" %11s %11s %11s %6s %6s", "min", "max", "mean", "NaN", "inf");
    putchar('\n');
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        if (!found->show_tensor[i])
            continue;
        cli_print_text(stdout, tensor->name, name_width);
        printf("  %-*s  %-20s %10s", type_width, tensor->type->name, gk_tensor_shape(tensor).text,
               gk_format_bytes(gk_tensor_bytes(tensor)).text);
        if (found->stats)
            print_stats(&found->stats[i]);
        putchar('\n');
    }
}

int cli_inspect_print_text(const gk_inspection *found, size_t width) {
    gk_buf text = {0};
    cli_progress_clear();
    print_summary(found);
    print_keys(found, width, &text);
    print_tensors(found);
    int status = text.failed ? cli_failf("out of memory") : CLI_OK;
    gk_buf_free(&text);
    return status;
}

/* An object's keys cannot hold every byte, so odd ones appear as they do on a terminal. */
static bool add_metadata(json_object *root, const gk_inspection *found) {
    const gk_meta *meta = &found->plan->meta;
    json_object *values = gk_json_put_object(root, "metadata"), *types = gk_json_put_object(root, "metadata_types");
    gk_buf key = {0};
    for (size_t i = 0; i < meta->count; i++) {
        if (!found->show_key[i])
            continue;
        key.len = 0;
        gk_escape_terminal(&key, meta->entries[i].key);
        gk_json_put_value(values, gk_buf_str(&key).ptr, &meta->entries[i].value);
        gk_json_put_text(types, gk_buf_str(&key).ptr, value_type(&meta->entries[i].value).text);
    }
    bool complete = !key.failed;
    gk_buf_free(&key);
    return complete;
}

static void add_tensor(json_object *list, const gk_tensor *tensor, const gk_tensor_stats *stats) {
    json_object *entry = gk_json_put_object(list, NULL);
    gk_json_put_str(entry, "name", tensor->name);
    gk_json_put_text(entry, "type", tensor->type->name);
    json_object *shape = gk_json_put_array(entry, "shape");
    for (int i = 0; i < tensor->rank; i++)
        gk_json_put_int(shape, NULL, tensor->dim[i]);
    gk_json_put_int(entry, "bytes", (int64_t)gk_tensor_bytes(tensor));
    if (tensor->source && !tensor->read)
        gk_json_put_int(entry, "offset", (int64_t)tensor->offset);
    if (!stats || !stats->known)
        return;
    gk_json_put_real(entry, "min", stats->min);
    gk_json_put_real(entry, "max", stats->max);
    gk_json_put_real(entry, "mean", stats->finite ? stats->sum / (double)stats->finite : NAN);
    gk_json_put_int(entry, "nans", (int64_t)stats->nans);
    gk_json_put_int(entry, "infinities", (int64_t)stats->infinities);
}

int cli_inspect_print_json(const gk_inspection *found) {
    const gk_plan *plan = found->plan;
    json_object *root = json_object_new_object();
    gk_json_put_text(root, "file", plan->path);
    gk_json_put_text(root, "format", plan->origin.container);
    gk_json_put_int(root, "version", plan->origin.version);
    gk_json_put_int(root, "parts", plan->origin.parts);
    gk_json_put_int(root, "bytes", (int64_t)plan->origin.bytes);
    gk_json_put_str(root, "architecture", found->architecture);
    gk_json_put_text(root, "file_type", found->file_type);
    gk_json_put_int(root, "parameters", (int64_t)found->parameters);
    gk_json_put_real(root, "bits_per_weight", gk_plan_bits_per_weight(found->plan));
    bool is_gguf = strcmp(plan->origin.container, "gguf") == 0;
    gk_json_put_bool(root, "canonical", is_gguf && !found->why_stale);
    gk_json_put_text(root, "upgrade", found->can_upgrade ? upgrade_command(found).text : NULL);
    gk_json_put_text(root, "obstacle",
                     found->obstacle ? cli_advise(found->obstacle).text
                     : is_gguf       ? gk_gguf_why_stale(plan)
                                     : found->why_stale);
    if (found->context) {
        json_object *memory = gk_json_put_object(root, "memory");
        gk_json_put_int(memory, "context", (int64_t)found->context);
        gk_json_put_int(memory, "weights", (int64_t)found->weight_bytes);
        gk_json_put_int(memory, "cache", (int64_t)found->cache_bytes);
        gk_json_put_int(memory, "work", (int64_t)found->work_bytes);
    }
    if (!add_metadata(root, found)) {
        json_object_put(root);
        return cli_failf("out of memory");
    }
    json_object *tensors = gk_json_put_array(root, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (found->show_tensor[i])
            add_tensor(tensors, &plan->tensors[i], found->stats ? &found->stats[i] : NULL);
    return cli_json_print(root);
}
