/* Taking tensors from another file, untying the output, and dropping layers. */
#include "quantize/surgery.h"

#include <stdlib.h>

#include "format/limits.h"
#include "model/arch.h"
#include "quantize/match.h"

/* Notes it if a few rows of the two tensors are too unlike to be the same weights at two precisions. Vectors are never
 * quantized, so they tell even close relatives apart. */
static gk_status check_likeness(gk_plan *plan, const gk_tensor *own, const gk_plan *donor, const gk_tensor *other,
                                gk_error *err) {
    int64_t rows = GK_MIN(gk_tensor_rows(own), 8), row = (gk_tensor_rows(own) - rows) / 2, count = rows * own->dim[0];
    float *a = GK_NEW(&plan->arena, float, 2 * (size_t)count);
    if (!a)
        return gk_fail_memory(err);
    float *b = a + count;
    /* This glance is no use of the tensor, which may be on its way out because it is damaged. */
    gk_tensor glance = *own;
    gk_source unchecked = own->source ? *own->source : (gk_source){0};
    unchecked.checksums = NULL;
    glance.source = own->source ? &unchecked : NULL;
    GK_TRY(gk_tensor_read_f32(&glance, row, rows, a, err));
    GK_TRY(gk_tensor_read_f32(other, row, rows, b, err));
    double difference = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        difference += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
        size += (double)b[i] * b[i];
    }
    if (difference > size * (gk_is_weight_matrix(own) ? 0.5 : 1e-4))
        gk_plan_note(plan, "%.*s in %s is unlike that in %s: are the two files the same model?", GK_STR_ARG(own->name),
                     donor->path, plan->path);
    return GK_OK;
}

static gk_status take_matches(gk_plan *plan, const gk_plan *donor, const size_t *matches, size_t count, bool *taken,
                              gk_error *err) {
    const gk_strmap *index;
    GK_TRY(gk_plan_names(donor, &plan->arena, &index, err));
    bool checked = false;
    for (size_t i = 0; i < count; i++) {
        gk_tensor *own = &plan->tensors[matches[i]];
        int32_t at = gk_strmap_get(index, own->name);
        if (at < 0 && gk_str_is(own->name, GK_OUTPUT_NAME))
            at = gk_strmap_get(index, gk_cstr(GK_EMBEDDING_NAME));
        if (at < 0)
            return gk_fail(err, GK_ERR_FORMAT, "%s: has no tensor %.*s; take from a file of the same model",
                           donor->path, GK_STR_ARG(own->name));
        gk_tensor other = donor->tensors[at];
        if (!gk_tensor_same_shape(own, &other))
            return gk_fail(err, GK_ERR_FORMAT,
                           "%s: tensor %.*s is %s, but %s in %s; take from a file of the same model", donor->path,
                           GK_STR_ARG(own->name), gk_tensor_shape(&other).text, gk_tensor_shape(own).text, plan->path);
        if (!checked && gk_is_weight_matrix(own) && own->type->decode && other.type->decode) {
            GK_TRY(check_likeness(plan, own, donor, &other, err));
            checked = true;
        }
        other.name = own->name;
        *own = other;
        taken[matches[i]] = true;
    }
    return GK_OK;
}

gk_status gk_take_tensors(gk_plan *plan, const char *pattern, gk_plan *donor, bool *taken, gk_error *err) {
    GK_TRY(gk_plan_adopt(plan, donor, err));
    gk_str arch = gk_arch_name(&plan->meta);
    gk_str donor_arch = gk_arch_name(&donor->meta);
    if (!gk_str_equal(arch, donor_arch))
        return gk_fail(err, GK_ERR_FORMAT, "%s: is a %.*s model, but %s is %.*s; take from a file of the same model",
                       donor->path, GK_STR_ARG(donor_arch), plan->path, GK_STR_ARG(arch));
    gk_str norm_name = gk_cstr("output_norm.weight");
    const gk_tensor *norm = gk_plan_find(plan, norm_name), *donor_norm = gk_plan_find(donor, norm_name);
    if (norm && donor_norm && gk_tensor_same_shape(norm, donor_norm))
        GK_TRY(check_likeness(plan, norm, donor, donor_norm, err));
    gk_matcher *matcher;
    const size_t *matches;
    size_t count;
    GK_TRY(gk_matcher_create(&plan->arena, plan, &pattern, 1, &matcher, err));
    GK_TRY(gk_matcher_find(matcher, pattern, &matches, &count, err));
    if (count == 0)
        return gk_fail(err, GK_ERR_ARGUMENT, "%s: no tensor matches '%s'; list the tensors to see their names",
                       plan->path, pattern);
    return take_matches(plan, donor, matches, count, taken, err);
}

gk_status gk_untie_output(gk_plan *plan, gk_error *err) {
    const gk_tensor *output = gk_output_tensor(plan);
    if (!output || gk_str_is(output->name, GK_OUTPUT_NAME)) {
        gk_plan_note(plan, "%s does not tie its output to its embedding, so there is nothing to untie", plan->path);
        return GK_OK;
    }
    gk_str name = gk_arch_name(&plan->meta);
    const gk_arch *arch = gk_arch_by_name(name);
    if ((arch && arch->encoder) || gk_is_listed("gemma gemma2", name))
        return gk_fail(err, GK_ERR_UNSUPPORTED, "%s: llama.cpp loads no output tensor for a %.*s model; leave it tied",
                       plan->path, GK_STR_ARG(name));
    gk_tensor copy = *output;
    copy.name = gk_cstr(GK_OUTPUT_NAME);
    return gk_plan_add(plan, &copy, err);
}

/* Sets renumbered[i] to layer i's new number, or -1, and *kept to how many remain. */
static gk_status renumber(const char *list, int64_t layers, int *renumbered, int *kept, gk_error *err) {
    for (const char *at = list;; at++) {
        char *end;
        long layer = strtol(at, &end, 10);
        if (end == at || (*end && *end != ',') || layer < 0 || layer >= layers)
            return gk_fail(err, GK_ERR_ARGUMENT, "cannot prune layers '%s'; list numbers below %d, with commas between",
                           list, (int)layers);
        renumbered[layer] = -1;
        if (!*(at = end))
            break;
    }
    for (int i = 0; i < layers; i++)
        if (renumbered[i] == 0)
            renumbered[i] = (*kept)++;
    return *kept ? GK_OK : gk_fail(err, GK_ERR_ARGUMENT, "cannot prune every layer; leave at least one");
}

static bool are_alike(gk_layer a, gk_layer b) {
    return a.mixer == b.mixer && a.head_size == b.head_size && a.rope_dims == b.rope_dims && a.window == b.window &&
           a.rope_base == b.rope_base && a.experts == b.experts;
}

/* In many families a layer's number decides its kind, and nothing in its tensors need show that. */
static bool keeps_kinds(const gk_plan *plan, const gk_hparams *before, const int *renumbered) {
    gk_hparams after;
    if (gk_hparams_read(plan, &after, NULL) != GK_OK || gk_arch_check_tensors(plan, &after, NULL) != GK_OK)
        return false;
    for (int i = 0; i < (int)before->layers; i++) {
        if (renumbered[i] < 0)
            continue;
        if (renumbered[i] >= (int)after.layers)
            return false;
        gk_layer was = gk_layer_at(before, i), is = gk_layer_at(&after, renumbered[i]);
        if (!are_alike(was, is) || renumbered[was.cache_layer] != is.cache_layer)
            return false;
    }
    return after.score_scale == before->score_scale;
}

gk_status gk_prune_layers(gk_plan *plan, const char *list, gk_choice *choices, gk_error *err) {
    gk_key_text prefix = gk_arch_key(&plan->meta, "."), key = gk_arch_key(&plan->meta, ".block_count");
    int64_t layers = GK_MIN(gk_meta_int(&plan->meta, key.text, 0), GK_MAX_LAYERS);
    int renumbered[GK_MAX_LAYERS] = {0}, kept = 0;
    GK_TRY(renumber(list, layers, renumbered, &kept, err));
    for (const gk_entry *entry = plan->meta.entries; entry < plan->meta.entries + plan->meta.count; entry++)
        if (gk_str_starts(entry->key, prefix.text) && entry->value.type == GK_ARRAY &&
            entry->value.array.count == (size_t)layers)
            return gk_fail(err, GK_ERR_UNSUPPORTED,
                           "%s: %.*s differs by layer, so layers cannot be pruned; keep them all", plan->path,
                           GK_STR_ARG(entry->key));
    gk_hparams before;
    bool known = gk_hparams_read(plan, &before, NULL) == GK_OK && gk_arch_check_tensors(plan, &before, NULL) == GK_OK;
    gk_meta_set_u32(&plan->meta, key.text, (uint32_t)kept);

    size_t count = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_tensor tensor = plan->tensors[i];
        int layer;
        const char *rest = gk_tensor_kind(tensor.name, &layer).ptr;
        if (layer >= 0 && layer < layers) {
            if (renumbered[layer] < 0)
                continue;
            gk_str tail = {rest, (size_t)(tensor.name.ptr + tensor.name.len - rest)};
            tensor.name = gk_arena_printf(&plan->arena, "blk.%d.%.*s", renumbered[layer], GK_STR_ARG(tail));
        }
        choices[count] = choices[i];
        plan->tensors[count++] = tensor;
    }
    plan->tensor_count = count;
    GK_TRY(gk_arena_check(&plan->arena, err));
    if (known && !keeps_kinds(plan, &before, renumbered))
        return gk_fail(
            err, GK_ERR_UNSUPPORTED,
            "%s: in a %s model a layer's place decides how it runs, so layers '%s' cannot be pruned; keep them",
            plan->path, before.arch->name, list);
    return GK_OK;
}
