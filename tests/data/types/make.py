"""Records the hash of each type's decoded random blocks: `python make.py libggml-base.so`, with the gguf package.

The package (0.19) gives the values, and ggml those of the three types that the package lacks.
"""

import ctypes
import hashlib
import json
import sys
from pathlib import Path

import gguf
import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent.parent / "support"))
from random_blocks import TYPES, random_blocks  # noqa: E402


def decode(type, data):
    if type not in ("Q1_0", "Q2_0", "F8_E4M3"):
        return gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[type]).tobytes()
    values = (ctypes.c_float * (512 * 256))()
    ctypes.CDLL(sys.argv[1])[f"dequantize_row_{type.lower()}"](data, values, ctypes.c_int64(len(values)))
    return bytes(values)


hashes = {type: hashlib.sha256(decode(type, random_blocks(type))).hexdigest() for type in TYPES}
(HERE / "sha256.json").write_text(json.dumps(hashes, indent=1) + "\n")
