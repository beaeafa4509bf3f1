"""Seeded blocks with finite scales: enough to use nearly every row of a codebook, and every 8-bit scale."""

import numpy as np
from support import TENSOR_TYPES

TYPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S MXFP4 NVFP4 TQ1_0 TQ2_0 Q1_0 Q2_0 F8_E4M3".split()


def random_blocks(type):
    id, block_len, block_bytes = TENSOR_TYPES[type]
    blocks = np.random.RandomState(id).randint(0, 256, (512 * 256 // block_len, block_bytes)).astype(np.uint8)
    if type == "F8_E4M3":
        blocks[blocks & 127 == 127] = 0
    elif type == "MXFP4":
        blocks[:, 0] %= 253
    elif type != "NVFP4":  # Clears the top bit of an F16's exponent.
        blocks[:, -1 if type in ("IQ1_M", "TQ1_0", "TQ2_0") else 1] &= 0xBF
    return blocks.tobytes()
