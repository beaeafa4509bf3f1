/* Rules first, then the recipe, then whatever fits the rows. */
#include "quantize/choose.h"

/* Narrows `matches` to the tensors that `admits`, unless that leaves none. Returns whether it did. */
static bool narrow(const gk_plan *plan, bool *matches, bool (*admits)(const gk_tensor *)) {
    bool any = false;
    for (size_t i = 0; i < plan->tensor_count; i++)
        any = any || (matches[i] && admits(&plan->tensors[i]));
    for (size_t i = 0; any && i < plan->tensor_count; i++)
        matches[i] = matches[i] && admits(&plan->tensors[i]);
    return any;
}

/* A rule reaches a matrix that recipes spare only if it is aimed at nothing else: ffn_gate does not mean the router,
 * ffn_gate_inp. */
static gk_status apply_rule(gk_plan *plan, const gk_rule *rule, bool *matches, gk_choice *choices, gk_error *err) {
    GK_TRY(gk_error_within(err, gk_match_tensors(plan, rule->pattern, matches, err), rule->origin));
    if (!narrow(plan, matches, gk_is_quantized_by_recipes) && !narrow(plan, matches, gk_is_weight_matrix))
        return gk_fail(
            err, GK_ERR_ARGUMENT,
            "%s: the rule matches no weight matrix of %s (norms and biases keep their type); --dry-run without "
            "this rule lists the tensors",
            rule->origin, plan->path);
    const gk_tensor *output = gk_output_tensor(plan);
    bool heeded = false, tied = output && gk_str_is(output->name, GK_EMBEDDING_NAME) && matches[output - plan->tensors];
    for (size_t i = 0; i < plan->tensor_count; i++) {
        if (!matches[i])
            continue;
        const gk_type *type = rule->type ? rule->type : choices[i].from;
        if (!choices[i].wanted)
            choices[i].wanted = type;
        heeded = heeded || choices[i].wanted == type;
    }
    if (!heeded)
        gk_plan_note(plan, "%s: the rule has no effect, because earlier rules decide every tensor that it matches%s",
                     rule->origin, tied ? "; --untie lets the embedding and the output differ" : "");
    return GK_OK;
}

static void note_fallbacks(gk_plan *plan, const gk_choice *choices) {
    size_t count = 0, first = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (choices[i].type != choices[i].wanted && count++ == 0)
            first = i;
    if (count)
        gk_plan_note(plan, "%zu tensor%s rows that are not whole blocks of the type wanted: %.*s gets %s for %s", count,
                     count == 1 ? " has" : "s have", GK_STR_ARG(plan->tensors[first].name), choices[first].type->name,
                     choices[first].wanted->name);
}

gk_status gk_choose_types(gk_plan *plan, const gk_choose_options *options, gk_choice **out, gk_error *err) {
    gk_choice *choices = GK_NEW(&plan->arena, gk_choice, plan->tensor_count);
    const gk_type **by_recipe = GK_NEW(&plan->arena, const gk_type *, plan->tensor_count);
    bool *matches = GK_NEW(&plan->arena, bool, plan->tensor_count);
    if (!choices || !by_recipe || !matches)
        return gk_fail_memory(err);
    const gk_type *base = options->recipe ? gk_type_by_id(options->recipe->base) : NULL;
    if (base && base->block_len > 1 && !options->pure)
        gk_recipe_apply(options->recipe, plan, options->with_imatrix, by_recipe);

    for (size_t i = 0; i < plan->tensor_count; i++)
        choices[i].from = plan->tensors[i].type;
    for (const gk_rule *rule = options->rules ? options->rules->first : NULL; rule; rule = rule->next)
        GK_TRY(apply_rule(plan, rule, matches, choices, err));
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_choice *choice = &choices[i];
        choice->fixed =
            choice->wanted || !gk_is_quantized_by_recipes(&plan->tensors[i]) || (options->spared && options->spared[i]);
        if (!choice->wanted)
            choice->wanted = choice->fixed || !base ? choice->from : by_recipe[i] ? by_recipe[i] : base;
        choice->type = gk_type_that_fits(choice->wanted, plan->tensors[i].dim[0]);
    }
    note_fallbacks(plan, choices);
    *out = choices;
    return GK_OK;
}
