/* The openings from which a model writes its own calibration text. */
#ifndef GK_CALIBRATE_PROMPTS_H
#define GK_CALIBRATE_PROMPTS_H

#include <stdbool.h>
#include <stdint.h>

typedef struct gk_prompt {
    const char *text;
    bool is_question; /* A user's message. Any other is the start of a document. */
} gk_prompt;

/* The opening for one piece of a chunk. All pieces of a chunk are of one kind: prose, code, chat or another language.
 * Any run of chunks has the kinds in about the same shares, and a kind uses all its openings before it repeats one. */
gk_prompt gk_prompt_for(uint64_t seed, int chunk, int piece);

#endif
