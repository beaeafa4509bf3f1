/* An adapter's adapter_config.json. */
#ifndef GK_CONVERT_PEFT_CONFIG_H
#define GK_CONVERT_PEFT_CONFIG_H

#include "format/plan.h"

/* A number that modules may have their own values of. */
typedef struct gk_peft_setting {
    double usual;
    struct gk_peft_pattern *patterns;
    size_t pattern_count;
} gk_peft_setting;

typedef struct gk_peft_config {
    const char *path;
    gk_peft_setting rank, alpha;
    bool stabilized; /* rsLoRA, which divides alpha by the root of the rank. */
} gk_peft_config;

/* Refuses by name whatever is more than a plain LoRA. The plan owns the result. */
gk_status gk_peft_config_read(gk_plan *plan, const char *folder, gk_peft_config *out, gk_error *err);

/* The value for a module such as "model.layers.0.self_attn.q_proj". */
gk_status gk_peft_value(const gk_peft_config *config, const gk_peft_setting *setting, gk_str module, double *out,
                        gk_error *err);

#endif
