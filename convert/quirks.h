/* The steps of reading a config that a family's tables cannot express. */
#ifndef GK_CONVERT_QUIRKS_H
#define GK_CONVERT_QUIRKS_H

#include "convert/family.h"

/* For `prepare`. */
gk_config_step gk_prepare_falcon, gk_prepare_lfm2, gk_prepare_minimax, gk_prepare_nemotron;

/* For `finish`. */
gk_config_step gk_finish_delta_net, gk_finish_gemma, gk_finish_gemma4, gk_finish_glm4moe, gk_finish_granite_hybrid,
    gk_finish_laguna, gk_finish_latent, gk_finish_ministral, gk_finish_muse, gk_finish_nemotron, gk_finish_olmo3,
    gk_finish_sections, gk_finish_smollm3;

#endif
