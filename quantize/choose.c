/* Rules first, then the recipe, then whatever fits the rows. */
#include "quantize/choose.h"

#include "quantize/match.h"

/* A rule reaches a matrix that recipes spare only if it is aimed at nothing else: ffn_gate does not mean the router,
 * ffn_gate_inp. So it takes those of its matches that stand highest here. */
typedef enum { VECTOR, SPARED, ORDINARY } standing;

typedef struct {
    gk_arena arena;
    gk_plan *plan;
    gk_choice *choices;
    standing *standings;
    gk_matcher *matcher;
    const gk_tensor *output;
} chooser;

static gk_status apply_rule(const chooser *c, const gk_rule *rule, gk_error *err) {
    const size_t *matches;
    size_t count;
    GK_TRY(gk_error_within(err, gk_matcher_find(c->matcher, rule->pattern, &matches, &count, err), rule->origin));
    standing highest = VECTOR;
    for (size_t i = 0; i < count; i++)
        highest = GK_MAX(highest, c->standings[matches[i]]);
    if (highest == VECTOR)
        return gk_fail(err, GK_ERR_ARGUMENT,
                       "%s: the rule matches no weight matrix of %s (norms and biases keep their type); list the "
                       "tensors to see their names",
                       rule->origin, c->plan->path);
    bool heeded = false, tied = false;
    for (size_t i = 0; i < count; i++) {
        if (c->standings[matches[i]] != highest)
            continue;
        gk_choice *choice = &c->choices[matches[i]];
        const gk_type *type = rule->type ? rule->type : choice->from;
        if (!choice->wanted)
            choice->wanted = type;
        heeded |= choice->wanted == type;
        tied |= &c->plan->tensors[matches[i]] == c->output && gk_str_is(c->output->name, GK_EMBEDDING_NAME);
    }
    if (!heeded)
        gk_plan_note(c->plan, "%s: the rule has no effect, because earlier rules decide every tensor that it matches%s",
                     rule->origin, tied ? "; untying lets the embedding and the output differ" : "");
    return GK_OK;
}

static gk_status apply_rules(chooser *c, const gk_rules *rules, gk_error *err) {
    const char **patterns = GK_NEW(&c->arena, const char *, rules->count);
    if (!patterns)
        return gk_fail_memory(err);
    size_t count = 0;
    for (const gk_rule *rule = rules->first; rule; rule = rule->next)
        patterns[count++] = rule->pattern;
    GK_TRY(gk_matcher_create(&c->arena, c->plan, patterns, count, &c->matcher, err));
    for (const gk_rule *rule = rules->first; rule; rule = rule->next)
        GK_TRY(apply_rule(c, rule, err));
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

/* Some types have too few levels to spend them blindly. An embedding never has importances, and llama.cpp rounds it
 * anyway. */
static const gk_type *type_without_importances(const gk_choose_options *options, const gk_tensor *tensor,
                                               const gk_type *usual) {
    if (gk_str_ends(tensor->name, GK_EMBEDDING_NAME) || gk_str_is(tensor->name, GK_OUTPUT_NAME))
        return usual;
    if (gk_type_is(usual, GK_TYPE_Q2_K) && (!options->pure || options->recipe->needs_imatrix))
        return gk_type_by_id(GK_TYPE_Q3_K);
    return gk_type_needs_importances(usual) ? gk_type_by_id(GK_TYPE_IQ3_S) : usual;
}

static gk_status choose(chooser *c, const gk_choose_options *options, gk_error *err) {
    gk_plan *plan = c->plan;
    c->choices = GK_NEW(&plan->arena, gk_choice, plan->tensor_count);
    c->standings = GK_NEW(&c->arena, standing, plan->tensor_count);
    const gk_type **by_recipe = GK_NEW(&c->arena, const gk_type *, plan->tensor_count);
    const gk_type **unweighted = GK_NEW(&c->arena, const gk_type *, plan->tensor_count);
    if (!c->choices || !c->standings || !by_recipe || !unweighted)
        return gk_fail_memory(err);
    const gk_type *base = options->recipe ? gk_type_by_id(options->recipe->base) : NULL;
    for (size_t i = 0; i < plan->tensor_count; i++)
        by_recipe[i] = unweighted[i] = base;
    if (base && base->block_len > 1 && !options->pure) {
        gk_recipe_apply(options->recipe, plan, options->with_imatrix, by_recipe);
        gk_recipe_apply(options->recipe, plan, false, unweighted);
    }

    for (size_t i = 0; i < plan->tensor_count; i++) {
        const gk_tensor *tensor = &plan->tensors[i];
        c->choices[i].from = tensor->type;
        c->standings[i] = !gk_is_weight_matrix(tensor)               ? VECTOR
                          : gk_is_quantized_by_recipes(plan, tensor) ? ORDINARY
                                                                     : SPARED;
    }
    if (options->rules && options->rules->first)
        GK_TRY(apply_rules(c, options->rules, err));
    for (size_t i = 0; i < plan->tensor_count; i++) {
        gk_choice *choice = &c->choices[i];
        choice->fixed = choice->wanted || c->standings[i] != ORDINARY || (options->spared && options->spared[i]);
        if (!choice->wanted)
            choice->wanted = choice->fixed || !base ? choice->from : by_recipe[i];
        const gk_type *safer = choice->fixed || !base
                                   ? choice->wanted
                                   : type_without_importances(options, &plan->tensors[i], unweighted[i]);
        choice->uncovered = safer != choice->wanted ? safer : NULL;
        choice->type = gk_type_that_fits(choice->wanted, plan->tensors[i].dim[0]);
    }
    note_fallbacks(plan, c->choices);
    return GK_OK;
}

gk_status gk_choose_types(gk_plan *plan, const gk_choose_options *options, gk_choice **out, gk_error *err) {
    chooser c = {.plan = plan, .output = gk_output_tensor(plan)};
    gk_status status = choose(&c, options, err);
    gk_arena_free(&c.arena);
    *out = c.choices;
    return status;
}
