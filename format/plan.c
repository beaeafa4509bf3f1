#include "format/plan.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/checksum.h"
#include "base/escape.h"
#include "format/limits.h"

gk_status gk_plan_create(const char *path, gk_plan **out, gk_error *err) {
    gk_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return gk_fail_memory(err);
    plan->meta.arena = &plan->arena;
    plan->path = gk_arena_str(&plan->arena, gk_cstr(path)).ptr;
    /* Never NULL, so that a loop may add a count of 0 to them. */
    plan->tensors = GK_NEW(&plan->arena, gk_tensor, 0);
    plan->meta.entries = GK_NEW(&plan->arena, gk_entry, 0);
    plan->origin = (gk_origin){.container = "", .parts = 1};
    if (plan->arena.failed) {
        gk_plan_free(plan);
        return gk_fail_memory(err);
    }
    *out = plan;
    return GK_OK;
}

void gk_plan_free(gk_plan *plan) {
    if (!plan)
        return;
    gk_strmap_free(&plan->meta.index);
    gk_arena_free(&plan->arena);
    free(plan);
}

gk_status gk_plan_view(const gk_plan *source, gk_plan **out, gk_error *err) {
    gk_plan *plan;
    GK_TRY(gk_plan_create(source->path, &plan, err));
    gk_status status = GK_OK;
    for (size_t i = 0; i < source->meta.count; i++)
        gk_meta_set(&plan->meta, source->meta.entries[i].key, source->meta.entries[i].value);
    for (size_t i = 0; status == GK_OK && i < source->tensor_count; i++)
        status = gk_plan_add(plan, &source->tensors[i], err);
    if (status == GK_OK && (status = gk_arena_check(&plan->arena, err)) == GK_OK)
        *out = plan;
    else
        gk_plan_free(plan);
    return status;
}

/* Room for one more in an array of pointers, which doubles whenever its count reaches a power of two. */
static void *with_room(gk_arena *arena, void *pointers, size_t count) {
    if (count & (count - 1))
        return pointers;
    void *grown = GK_NEW(arena, void *, GK_MAX(2 * count, 1));
    return grown && count ? memcpy(grown, pointers, count * sizeof(void *)) : grown;
}

static gk_status add_input(gk_plan *plan, const gk_source *source, gk_error *err) {
    const gk_source **inputs = with_room(&plan->arena, plan->inputs, plan->input_count);
    if (!inputs)
        return gk_fail_memory(err);
    plan->inputs = inputs;
    inputs[plan->input_count++] = source;
    return GK_OK;
}

gk_status gk_plan_open_source(gk_plan *plan, const char *path, const gk_source **out, gk_error *err) {
    GK_TRY(plan->opener ? plan->opener->open(plan->opener, &plan->arena, path, out, err)
                        : gk_source_open(&plan->arena, path, out, err));
    return add_input(plan, *out, err);
}

static void free_plan(void *plan) {
    gk_plan_free(plan);
}

gk_status gk_plan_add_inputs(gk_plan *plan, const gk_plan *other, gk_error *err) {
    for (size_t i = 0; i < other->input_count; i++)
        GK_TRY(add_input(plan, other->inputs[i], err));
    return GK_OK;
}

gk_status gk_plan_adopt(gk_plan *plan, gk_plan *other, gk_error *err) {
    if (!gk_arena_defer(&plan->arena, free_plan, other))
        return gk_fail_memory(err);
    GK_TRY(gk_plan_add_inputs(plan, other, err));
    return gk_arena_check(&other->arena, err);
}

gk_status gk_plan_add(gk_plan *plan, const gk_tensor *tensor, gk_error *err) {
    if (plan->tensor_count == GK_MAX_TENSORS)
        return gk_fail(err, GK_ERR_LIMIT, "%s: it has more than the limit of %d tensors; check that it is a model",
                       plan->path, GK_MAX_TENSORS);
    gk_tensor *tensors =
        gk_arena_grow(&plan->arena, plan->tensors, plan->tensor_count, &plan->tensor_capacity, 64, sizeof *tensors);
    if (!tensors)
        return gk_fail_memory(err);
    plan->tensors = tensors;
    plan->tensors[plan->tensor_count++] = *tensor;
    return GK_OK;
}

gk_tensor *gk_plan_find(const gk_plan *plan, gk_str name) {
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (gk_str_equal(plan->tensors[i].name, name))
            return &plan->tensors[i];
    return NULL;
}

gk_status gk_plan_index(const gk_plan *plan, gk_strmap *index, gk_error *err) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_str name = plan->tensors[i].name;
        if (gk_strmap_get(index, name) >= 0)
            return gk_fail(err, GK_ERR_FORMAT, "%s: two tensors are named %.*s; the file is damaged, so get it again",
                           plan->path, GK_STR_ARG(name));
        if (!gk_strmap_put(index, name, (int32_t)i))
            return gk_fail_memory(err);
    }
    return GK_OK;
}

static void free_index(void *index) {
    gk_strmap_free(index);
}

gk_status gk_plan_names(const gk_plan *plan, gk_arena *arena, const gk_strmap **out, gk_error *err) {
    gk_strmap *index = GK_NEW(arena, gk_strmap, 1);
    *out = index;
    return index && gk_arena_defer(arena, free_index, index) ? gk_plan_index(plan, index, err) : gk_fail_memory(err);
}

void gk_plan_note(gk_plan *plan, const char *format, ...) {
    char raw[1024], note[sizeof raw];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    gk_escape_terminal_into(note, sizeof note, gk_cstr(raw));
    if (plan->on_note)
        plan->on_note(note);
    const char **notes = with_room(&plan->arena, plan->notes, plan->note_count);
    if (notes) {
        plan->notes = notes;
        notes[plan->note_count++] = gk_arena_str(&plan->arena, gk_cstr(note)).ptr;
    }
}

void gk_plan_enforce_checksums(const gk_plan *plan) {
    for (size_t i = 0; i < plan->input_count; i++)
        gk_checksums_enforce(plan->inputs[i]);
}

gk_status gk_plan_check_inputs(const gk_plan *plan, const gk_progress *progress, gk_error *err) {
    for (size_t i = 0; i < plan->input_count; i++) {
        GK_TRY(gk_checksums_settle(plan->inputs[i], progress, err));
        GK_TRY(gk_source_check_unchanged(gk_source_file(plan->inputs[i]), err));
    }
    return GK_OK;
}

uint64_t gk_plan_parameters(const gk_plan *plan) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        total += (uint64_t)gk_tensor_elements(&plan->tensors[i]);
    return total;
}

uint64_t gk_plan_tensor_bytes(const gk_plan *plan) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        total += gk_tensor_bytes(&plan->tensors[i]);
    return total;
}

double gk_plan_bits_per_weight(const gk_plan *plan) {
    uint64_t weights = gk_plan_parameters(plan);
    return weights ? 8.0 * (double)gk_plan_tensor_bytes(plan) / (double)weights : NAN;
}

void gk_plan_take_notes(gk_plan *plan, const gk_plan *other) {
    for (size_t i = 0; i < other->note_count; i++)
        gk_plan_note(plan, "%s", other->notes[i]);
}
