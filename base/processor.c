#include "base/processor.h"

#include <stdatomic.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

/* A bit for each gk_isa beyond the baseline. */
static int detect(void) {
#if defined(__x86_64__)
    /* The compiler's checks include that the operating system saves the registers. Some compilers have no name for F16C
     * or AVX-VNNI, which add no registers to AVX2. */
    unsigned a, b, c, d;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__get_cpuid(1, &a, &b, &c, &d) ||
        !(c & bit_F16C))
        return 0;
    bool vnni =
        __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return 1 << GK_ISA_AVX2 | vnni << GK_ISA_AVX_VNNI | avx512 << GK_ISA_AVX512;
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 1 << GK_ISA_NEON_DOT : 0;
#elif defined(__ARM_FEATURE_DOTPROD) /* Then the system requires it, as macOS does. */
    return 1 << GK_ISA_NEON_DOT;
#else
    return 0;
#endif
}

bool gk_processor_has(gk_isa isa) {
    static atomic_int found;
    if (!found)
        found = 1 << GK_ISA_BASELINE | detect();
    return found >> isa & 1;
}
