/* ggkit: holding a sampler to a grammar or a JSON schema. See docs/grammar.md. */
#ifndef GGKIT_GRAMMAR_H
#define GGKIT_GRAMMAR_H

#include "ggkit_text.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Immutable once made: any number of samplers and threads may use it. The tokenizer must outlive it. */
typedef struct gk_grammar gk_grammar;

GK_API gk_status gk_grammar_parse(gk_str gbnf, const gk_tokenizer *tokenizer, gk_grammar **out, gk_error *err);
GK_API gk_status gk_grammar_from_schema(gk_str json_schema, const gk_tokenizer *tokenizer, gk_grammar **out,
                                        gk_error *err);
GK_API void gk_grammar_free(gk_grammar *grammar);

/* From now on gk_sample chooses only among the tokens that the grammar allows, starting from its beginning, and so
 * must not be called once the grammar is freed. A text that is whole and cannot go on gets an end token, whatever the
 * biases. NULL lifts the constraint. A failure changes nothing. */
GK_API gk_status gk_sampler_constrain(gk_sampler *sampler, const gk_grammar *grammar, gk_error *err);

/* After gk_sample gave -1: fails, with the reason, if the constraint was the cause. */
GK_API gk_status gk_sampler_check(const gk_sampler *sampler, gk_error *err);

#ifdef __cplusplus
}
#endif
#endif
