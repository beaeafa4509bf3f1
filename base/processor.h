/* Which instruction sets this processor and its operating system support. */
#ifndef GK_BASE_PROCESSOR_H
#define GK_BASE_PROCESSOR_H

#include <stdbool.h>

typedef enum gk_isa {
    GK_ISA_BASELINE,
    GK_ISA_AVX2,     /* With FMA and F16C. */
    GK_ISA_AVX_VNNI, /* With all of GK_ISA_AVX2. */
    GK_ISA_AVX512,   /* F, BW, VL and VNNI, with all of GK_ISA_AVX2. */
    GK_ISA_NEON_DOT,
} gk_isa;

/* Only the first call asks the processor, which is slow in a virtual machine. */
bool gk_processor_has(gk_isa isa);

#endif
