/* Which kernels this processor can run. */
#include "runtime/cpu/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>

/* The compiler's checks include that the operating system saves the registers. Some compilers have no name for F16C
 * or AVX-VNNI, which add no registers to AVX2. */
static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & bit_F16C);
}

static bool has_avxvnni(void) {
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) &&
           (a & 1 << 4);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_dot_product(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#elif defined(__aarch64__)
static bool has_dot_product(void) {
#ifdef __ARM_FEATURE_DOTPROD /* Then the system requires it, as macOS does. */
    return true;
#else
    return false;
#endif
}
#endif

static bool always(void) {
    return true;
}

static const struct {
    const char *name;
    bool (*is_supported)(void);
    const gk_cpu_kernels *kernels;
} choices[] = {
#if defined(__x86_64__)
    {"avx512", has_avx512, &gk_cpu_avx512},
    {"avxvnni", has_avxvnni, &gk_cpu_avxvnni},
    {"avx2", has_avx2, &gk_cpu_avx2},
#elif defined(__aarch64__)
    {"neon", has_dot_product, &gk_cpu_neon},
#endif
    {"portable", always, &gk_cpu_portable},
};

gk_status gk_cpu_choose(const gk_cpu_kernels **kernels, const char **name, gk_error *err) {
    const char *wanted = getenv("GGKIT_CPU");
    char supported[64] = "";
    for (size_t i = 0, used = 0; i < GK_COUNT(choices); i++) {
        if (!choices[i].is_supported())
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
