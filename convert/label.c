#include "convert/label.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "model/adapter.h"

enum { LONGEST_PART = 48 }; /* Four of them and an encoding fit any file system's limit on a name. */

static const char units[] = "KMBT";

static gk_str count_label(gk_arena *arena, double count) {
    int unit = 0;
    for (count /= 1000; count > 1000 && units[unit + 1]; count /= 1000)
        unit++;
    return gk_arena_printf(arena, "%.*f%c", count < 0.5 ? 2 : count < 9.5 ? 1 : 0, count, units[unit]);
}

/* With experts it is their number times the size of a model that has one of them. */
static gk_str size_of_weights(gk_arena *arena, const gk_plan *model) {
    int64_t experts = gk_meta_int(&model->meta, gk_arch_key(&model->meta, ".expert_count").text, 0);
    double count = 0;
    for (const gk_tensor *t = model->tensors; t < model->tensors + model->tensor_count; t++)
        count +=
            (double)gk_tensor_elements(t) / (experts > 0 && gk_str_contains(t->name, "_exps.") ? (double)experts : 1);
    gk_str label = count_label(arena, count);
    return experts > 0 ? gk_arena_printf(arena, "%lldx%s", (long long)experts, label.ptr) : label;
}

/* "7b", "1.5B", "1_6b", "8x7B" and BLOOM's "7b1" as labels; empty for any other word. A number far below the model's
 * parameters is a context's length, and one far above them counts the tokens that it was trained on. */
static gk_str size_in_word(gk_arena *arena, const char *word, double parameters) {
    static const char digits[] = "0123456789";
    size_t times = strspn(word, digits);
    times = times && word[times] == 'x' ? times + 1 : 0;
    const char *whole = word + times, *point = whole + strspn(whole, digits);
    const char *fraction = point + (*point == '.' || *point == '_'), *letter = fraction + strspn(fraction, digits);
    const char *unit = *letter ? strchr(units, toupper((uint8_t)*letter)) : NULL, *end = letter;
    if (point == whole || !unit)
        return gk_cstr("");
    if (letter == point && isdigit((uint8_t)letter[1]))
        fraction = letter + 1, end = letter + 2;
    if (*(end == letter ? end + 1 : end))
        return gk_cstr("");
    double count = (times ? strtod(word, NULL) : 1) * ((double)strtol(whole, NULL, 10) + 0.5) *
                   pow(1000, (double)(unit - units + 1));
    if (parameters > 0 ? count < parameters / 8 || count > parameters * 8 : *unit == 'K')
        return gk_cstr("");
    return gk_arena_printf(arena, "%.*s%s%.*s%c", (int)(point - word), word, end > fraction ? "." : "",
                           (int)(end - fraction), fraction, *unit);
}

static bool is_one_of(const char *list, const char *word) {
    for (gk_str listed; (listed = gk_take_word(&list, " ")).len;)
        if (strlen(word) == listed.len && strncasecmp(word, listed.ptr, listed.len) == 0)
            return true;
    return false;
}

static bool is_version(const char *word) {
    return tolower((uint8_t)*word) == 'v' && isdigit((uint8_t)word[1]) && !word[1 + strspn(word + 1, "0123456789.")];
}

static void append_word(gk_arena *arena, gk_str *part, const char *word) {
    *part = gk_arena_printf(arena, "%.*s%s%s", GK_STR_ARG(*part), part->len ? "-" : "", word);
}

static void set_if_absent(gk_plan *plan, const char *key, gk_str text) {
    if (text.len && !gk_meta_get(&plan->meta, key))
        gk_meta_set_string(&plan->meta, key, text);
}

void gk_label_model(gk_plan *plan, const gk_plan *model) {
    gk_arena *arena = &plan->arena;
    gk_str name = gk_meta_string(&plan->meta, "general.name"), base = {0}, size = {0}, tune = {0}, version = {0};
    bool in_base = true, after_size = false;
    for (const char *rest = gk_arena_printf(arena, "%.*s", GK_STR_ARG(name)).ptr; *(rest += strspn(rest, "- "));) {
        const char *word = gk_arena_str(arena, gk_take_word(&rest, "- ")).ptr;
        /* A3B after the size counts the parameters that are active. */
        bool active = after_size && *word == 'A' && size_in_word(arena, word + 1, 0).len;
        gk_str label =
            base.len && !size.len ? size_in_word(arena, word, (double)gk_plan_parameters(model)) : (gk_str){0};
        after_size = label.len > 0;
        if (base.len && (is_one_of("f16 fp16 bf16 f32 fp32", word) || (plan != model && is_one_of("lora", word))))
            continue;
        in_base &= !base.len || !(label.len || is_one_of("chat instruct it", word));
        append_word(arena,
                    label.len || active ? &size
                    : in_base           ? &base
                    : is_version(word)  ? &version
                                        : &tune,
                    label.len ? label.ptr : word);
    }
    if (!size.len && plan != model)
        size = gk_meta_string(&model->meta, "general.size_label");
    set_if_absent(plan, "general.basename", base);
    set_if_absent(plan, "general.size_label", size.len || !model->tensor_count ? size : size_of_weights(arena, model));
    set_if_absent(plan, "general.finetune", tune);
    set_if_absent(plan, "general.version", version);
}

/* The text may come from a model card, so nothing of it is left that a shell or a path would read. */
static void append_part(gk_arena *arena, gk_str *name, gk_str text) {
    char part[LONGEST_PART + 1];
    size_t len = 0;
    for (size_t i = 0; i < text.len && len < LONGEST_PART; i++) {
        uint8_t c = (uint8_t)text.ptr[i];
        if ((c < 128 && isalnum(c)) || (len && (c == '.' || c == '_')))
            part[len++] = (char)c;
        else if (len && part[len - 1] != '-')
            part[len++] = '-';
    }
    part[len - (len && part[len - 1] == '-')] = '\0';
    if (*part)
        append_word(arena, name, part);
}

const char *gk_conventional_name(gk_plan *plan, const char *encoding) {
    static const char *const keys[] = {"general.size_label", "general.finetune", "general.version"};
    gk_str name = {0};
    append_part(&plan->arena, &name, gk_meta_string(&plan->meta, "general.basename"));
    if (!name.len)
        append_part(&plan->arena, &name, gk_arch_name(&plan->meta));
    for (size_t i = 0; i < GK_COUNT(keys); i++)
        append_part(&plan->arena, &name, gk_meta_string(&plan->meta, keys[i]));
    return gk_arena_printf(&plan->arena, "%.*s-%s%s.gguf", GK_STR_ARG(name), plan->tensor_count ? encoding : "vocab",
                           gk_holds_adapter(plan) ? "-LoRA" : "")
        .ptr;
}
