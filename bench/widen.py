"""Rounds a real GPT-2 or GPT-NeoX model to each retired type, and measures what widening it again changes."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import GGKIT, ROOT, run

sys.path.append(str(ROOT / "tests" / "support"))
from old_files import FTYPES, TYPE_IDS, OldFile, Record
from support import Gguf, Tensor, read_gguf

# A name with a T is a GPT-2 file whose matrices were left transposed.
TYPES = ["Q4_2", "Q4_3", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0T", "Q8_0T"]
OLD_NAMES = {
    "token_embd": ("wte", "gpt_neox.embed_in"),
    "position_embd": ("wpe", ""),
    "output_norm": ("ln_f", "gpt_neox.final_layer_norm"),
    "output": ("lm_head", "embed_out"),
    "attn_norm": ("ln_1", "input_layernorm"),
    "attn_qkv": ("attn/c_attn", "attention.query_key_value"),
    "attn_output": ("attn/c_proj", "attention.dense"),
    "ffn_norm": ("ln_2", "post_attention_layernorm"),
    "ffn_up": ("mlp/c_fc", "mlp.dense_h_to_4h"),
    "ffn_down": ("mlp/c_proj", "mlp.dense_4h_to_h"),
}


def levels(x: np.ndarray, step: np.ndarray, low: int, high: int) -> np.ndarray:
    return np.asarray(np.divide(x, step, np.zeros_like(x), where=step != 0).round().clip(low, high))


def peak(x: np.ndarray) -> np.ndarray:
    return np.take_along_axis(x, np.abs(x).argmax(-1)[..., None], -1)


def half(x: np.ndarray) -> np.ndarray:
    return x.astype("<f2").astype("<f4")


def join(*fields: np.ndarray) -> bytes:
    """Whole numbers become bytes, and F16 numbers their two."""
    flat = [field.reshape(len(field), -1) for field in fields]
    return np.hstack([f.view("u1") if f.dtype == "<f2" else f.astype("i2").astype("u1") for f in flat]).tobytes()


def plane(codes: np.ndarray, bits: int) -> np.ndarray:
    runs = codes.reshape(len(codes), 8 // bits, -1).astype("u1") & (1 << bits) - 1
    return np.asarray(np.bitwise_or.reduce([runs[:, i] << bits * i for i in range(8 // bits)]))


def pairs(codes: np.ndarray) -> np.ndarray:
    return np.asarray(codes[:, 0::2] + 16 * codes[:, 1::2])


def plain_blocks(weights: np.ndarray, kind: str) -> bytes:
    x = weights.reshape(-1, 16 if kind in ("Q4_2", "Q4_3") else 32)
    if kind == "Q4_3":
        least = x.min(1, keepdims=True)
        d = (x.max(1, keepdims=True) - least) / 15
        return join(d.astype("<f2"), least.astype("<f2"), pairs(levels(x - least, d, 0, 15)))
    if kind == "Q8_0":
        d = np.abs(peak(x)) / 127
        return join(d.astype("<f2"), levels(x, d, -127, 127))
    d = peak(x) / -8
    codes = levels(x, d, -8, 7) + 8
    return join(d.astype("<f2"), pairs(codes) if kind == "Q4_2" else plane(codes, 4))


def small_k_blocks(weights: np.ndarray, kind: str) -> bytes:
    """Each group's grid spans its weights; there is no search."""
    x, top = weights.reshape(-1, *((2, 32) if kind == "Q4_K" else (4, 16))), 2 ** int(kind[1]) - 1
    if kind in ("Q2_K", "Q4_K"):
        depth = -np.minimum(x.min(2, keepdims=True), 0)
        step = np.maximum(x.max(2, keepdims=True) + depth, 0) / top
        d, m = (half(part.max(1, keepdims=True) / 15) for part in (step, depth))
        scales, mins = levels(step, d, 0, 15), levels(depth, m, 0, 15)
        codes, units = levels(x + m * mins, d * scales, 0, top), (d.astype("<f2"), m.astype("<f2"))
        if kind == "Q2_K":
            return join(scales + 16 * mins, plane(codes, 2), *units)
        return join(*units, scales + 16 * mins, plane(codes, 4))
    middle, reach = (top + 1) // 2, 8 if kind == "Q3_K" else 128
    step = peak(x) / -middle
    d = half(peak(step[..., 0])[..., None] / -reach)
    scales = levels(step, d, -reach, reach - 1)
    codes, unit = (levels(x, d * scales, -middle, middle - 1) + middle).astype("u1"), d.astype("<f2")
    if kind == "Q3_K":
        return join(plane(codes >> 2, 1), plane(codes, 2), pairs(scales[..., 0] + 8), unit)
    if kind == "Q5_K":
        return join(unit, scales, plane(codes >> 4, 1), plane(codes, 4))
    return join(plane(codes, 4), plane(codes >> 4, 2), scales, unit)


def floats(tensor: Tensor) -> np.ndarray:
    return (
        np.frombuffer(tensor.data, {"F32": "<f4", "F16": "<f2"}[tensor.type]).astype("<f4").reshape(tensor.shape[::-1])
    )


def is_rounded(name: str, tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and name != "position_embd.weight"


def raw_tokens(model: Gguf) -> list[bytes]:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    typed = zip(model.values["tokenizer.ggml.tokens"], model.values["tokenizer.ggml.token_type"], strict=True)
    return [bytes(byte_of.get(letter, 32) for letter in text) if kind != 5 else b"" for text, kind in typed]


def old_name(name: str, neox: bool) -> str:
    *layer, role, part = name.split(".")
    old = OLD_NAMES[role][neox]
    if neox:
        return f"gpt_neox.layers.{layer[1]}.{old}.{part}" if layer else f"{old}.{part}"
    suffix = "/b" if part == "bias" else "/g" if "norm" in role else "/w" if layer else ""
    return f"model/h{layer[1]}/{old}{suffix}" if layer else f"model/{old}{suffix}"


def write_old(model: Gguf, kind: str, path: Path) -> None:
    if kind.endswith("_K"):  # No old container of these families had K-quants of 64 weights, but GGUF did.
        stale = Gguf({key: value for key, value in model.values.items() if not key.startswith("ggkit.")}, model.types)
        output = "output.weight" if "output.weight" in model.tensors else "token_embd.weight"
        for name, tensor in model.tensors.items():
            stale.tensors[name], own = tensor, "Q6_K" if name == output else kind  # As every K recipe had it.
            if is_rounded(name, tensor):
                stale.tensors[name] = Tensor(own, tensor.shape, small_k_blocks(floats(tensor), own))
        stale.write(path)
        return
    kind, transposed, arch = kind.removesuffix("T"), kind.endswith("T"), model.values["general.architecture"]
    keys = ["context_length", "embedding_length", "attention.head_count", "block_count"]
    neox, tokens = arch == "gptneox", raw_tokens(model)
    keys += ["rope.dimension_count", "use_parallel_residual"] * neox
    header = [len(tokens), *(int(model.values[f"{arch}.{key}"]) for key in keys), FTYPES[kind] + 2000 * transposed]
    old = OldFile("ggml", header + [len(tokens)] * (not neox), tokens)
    for name, tensor in model.tensors.items():
        x = floats(tensor)
        if neox and "attn_qkv" in name:
            x = x.reshape(3, header[3], -1).swapaxes(0, 1).reshape(x.shape)
        if transposed and name.startswith("blk.") and "ffn_down" not in name:
            x = x.T
        stored = (TYPE_IDS[kind], plain_blocks(x, kind)) if is_rounded(name, tensor) else (0, x.tobytes())
        old.records[old_name(name, neox)] = Record(stored[0], x.shape[::-1], stored[1])
    old.write(path)


def perplexity(program: list[object], model: Path, args: argparse.Namespace) -> float:
    for _ in range(5):  # llama-perplexity sometimes ends without its last line.
        result = run([*program, "-m", model, "-f", args.text, "-c", 256, "--chunks", args.chunks, "-t", args.threads])
        if found := re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr):
            return float(found[1])
    raise SystemExit(f"{program[0]} printed no perplexity")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="the folder of llama-perplexity")
    parser.add_argument("model", type=Path, help="a GGUF file in F32 or F16")
    parser.add_argument("text", type=Path)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--widen", help="a type to measure in place of the default")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    model = read_gguf(args.model)
    print("| From | Old, MiB | New, MiB | Exact perplexity | ggkit | llama.cpp |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        old, exact, new = (Path(scratch) / name for name in ("old.bin", "exact.gguf", "new.gguf"))
        for kind in args.types:
            if kind.endswith("T") and model.values["general.architecture"] != "gpt2":
                continue
            write_old(model, kind, old)
            run([GGKIT, "migrate", old, exact, "--force", "--widen", "F32"])
            run([GGKIT, "migrate", old, new, "--force", *(["--widen", args.widen] if args.widen else [])])
            base = perplexity([GGKIT, "perplexity"], exact, args)
            programs = [GGKIT, "perplexity"], [args.llama / "llama-perplexity"]
            changes = " | ".join(f"{perplexity(program, new, args) / base - 1:+.2%}" for program in programs)
            sizes = " | ".join(f"{path.stat().st_size / 2**20:.0f}" for path in (old, new))
            print(f"| {kind} | {sizes} | {base:.2f} | {changes} |", flush=True)


if __name__ == "__main__":
    main()
