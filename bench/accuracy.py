"""What the CPU's rounding adds to the divergence of quantized weights. The reference is the file itself on `scalar`."""

import argparse
import ctypes as c
import json
import tempfile
from pathlib import Path

import numpy as np
from common import GGKIT, run
from numpy.typing import NDArray

LENGTH = 128
Floats = NDArray[np.float32]


class ModelOptions(c.Structure):
    _fields_ = (("device", c.c_char_p), ("others", c.c_uint64 * 16))


class ContextOptions(c.Structure):
    _fields_ = (("counts", c.c_int * 3), ("cache_types", c.c_char_p * 2), ("others", c.c_uint64 * 16))


def log_probabilities(path: Path, passages: NDArray[np.int32], device: bytes, cache: bytes = b"f16") -> Floats:
    """After each token in the second half of each passage."""
    lib, model, context = c.CDLL(str(GGKIT.parent / "libggkit.so")), c.c_void_p(), c.c_void_p()
    failed = lib.gk_model_load(bytes(path), c.byref(ModelOptions(device)), c.byref(model), None)
    options = ContextOptions((LENGTH, 0, 0), (cache, cache))
    if failed or lib.gk_context_create(model, c.byref(options), c.byref(context), None):
        raise SystemExit(f"{path} does not load")
    logits = np.empty((len(passages), LENGTH, lib.gk_model_vocab_size(model)), np.float32)
    for tokens, rows in zip(passages, logits, strict=True):
        lib.gk_context_truncate(context, c.c_size_t(0))
        if lib.gk_context_eval_all(context, tokens.ctypes, c.c_size_t(LENGTH), rows.ctypes, None):
            raise SystemExit(f"{path} does not run")
    lib.gk_context_free(context)
    lib.gk_model_free(model)
    scores: Floats = logits[:, LENGTH // 2 :] - logits[:, LENGTH // 2 :].max(-1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(-1, keepdims=True, dtype=np.float64))
    return scores


def divergence(reference: Floats, other: Floats) -> float:
    return float((np.exp(reference) * (reference - other)).sum(-1, dtype=np.float64).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="unquantized GGUF files")
    parser.add_argument("--passages", type=int, default=6)
    args = parser.parse_args()
    print("| Model | Type | `scalar` | `cpu` | Added | `cpu`, `q8_0` cache |\n|---|---|--:|--:|--:|--:|")
    for source in args.models:
        ids = json.loads(run([GGKIT, "tokenize", source, "-f", args.text, "--ids"]).stdout)
        passages = np.array(ids[: args.passages * LENGTH], np.int32).reshape(-1, LENGTH)
        reference = log_probabilities(source, passages, b"scalar")
        for kind in ("Q8_0", "Q4_K_M"):
            with tempfile.TemporaryDirectory() as folder:
                run([GGKIT, "quantize", source, model := Path(folder, "model.gguf"), kind])
                scalar, cpu, cached = (
                    divergence(reference, log_probabilities(model, passages, *how))
                    for how in ((b"scalar", b"f16"), (b"cpu", b"f16"), (b"cpu", b"q8_0"))
                )
            cells = " | ".join(f"{value:.4f}" for value in (scalar, cpu, cpu - scalar, cached))
            print(f"| {source.stem} | {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
