/* The block encoder for any processor: 128-bit vectors are SSE2 on x86-64 and NEON on aarch64. */
#define LANES 4
#define KERNEL gk_encode_baseline
#include "quantize/kernel.h"
