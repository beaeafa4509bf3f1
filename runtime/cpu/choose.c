/* Which kernels this processor can run. */
#include "runtime/cpu/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/processor.h"

static const struct {
    const char *name;
    gk_isa isa;
    const gk_cpu_kernels *kernels;
} choices[] = {
#if defined(__x86_64__)
    {"avx512", GK_ISA_AVX512, &gk_cpu_avx512},
    {"avxvnni", GK_ISA_AVX_VNNI, &gk_cpu_avxvnni},
    {"avx2", GK_ISA_AVX2, &gk_cpu_avx2},
#elif defined(__aarch64__)
    {"neon", GK_ISA_NEON_DOT, &gk_cpu_neon},
#endif
    {"portable", GK_ISA_BASELINE, &gk_cpu_portable},
};

gk_status gk_cpu_choose(const gk_cpu_kernels **kernels, const char **name, gk_error *err) {
    const char *wanted = getenv("GGKIT_CPU");
    char supported[64] = "";
    for (size_t i = 0, used = 0; i < GK_COUNT(choices); i++) {
        if (!gk_processor_has(choices[i].isa))
            continue;
        if (!wanted || !*wanted || strcasecmp(wanted, choices[i].name) == 0) {
            *kernels = choices[i].kernels;
            *name = choices[i].name;
            return GK_OK;
        }
        used += (size_t)snprintf(supported + used, sizeof supported - used, "%s%s", used ? ", " : "", choices[i].name);
    }
    return gk_fail(err, GK_ERR_UNSUPPORTED,
                   "GGKIT_CPU: this processor has no '%s' kernels; unset it, or use one of: %s", wanted, supported);
}
