"""Full-size llama models with random weights, for timing only. usage: models.py SHAPE TYPE OUT [--layers N]"""

import argparse
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

ALIGNMENT = 32
DEVIATION = 0.02  # Of the weights, so that activations are the size of a real model's.


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int = 32000

    def cut(self, layers: int) -> "Shape":
        """A quicker model with the same mix of work: the vocabulary shrinks with the layers."""
        return replace(self, layers=layers, vocab=self.vocab * layers // self.layers // 64 * 64)


@dataclass(frozen=True)
class BlockType:
    id: int
    file_type: int
    length: int
    size: int
    # Where each F16 field is, and the value that gives random codes a mean near 0 and a deviation near 1.
    halves: tuple[tuple[int, float], ...] = ()


SHAPES = {"1.1b": Shape(2048, 5632, 22, 32, 4), "7b": Shape(4096, 11008, 32, 32, 32)}
TYPES = {
    "Q4_0": BlockType(2, 2, 32, 18, ((0, 0.22),)),
    "Q4_1": BlockType(3, 3, 32, 20, ((0, 0.22), (2, -1.65))),
    "Q5_0": BlockType(6, 8, 32, 22, ((0, 0.11),)),
    "Q5_1": BlockType(7, 9, 32, 24, ((0, 0.11), (2, -1.7))),
    "Q8_0": BlockType(8, 7, 32, 34, ((0, 0.0135),)),
    "Q2_K": BlockType(10, 10, 256, 84, ((80, 0.072), (82, 0.108))),
    "Q3_K": BlockType(11, 11, 256, 110, ((108, 0.023),)),
    "Q4_K": BlockType(12, 14, 256, 144, ((0, 0.004), (2, 0.03))),
    "Q5_K": BlockType(13, 16, 256, 176, ((0, 0.002), (2, 0.031))),
    "Q6_K": BlockType(14, 18, 256, 210, ((208, 0.0007),)),
    "IQ4_NL": BlockType(20, 25, 32, 18, ((0, 0.015),)),
    "IQ4_XS": BlockType(23, 30, 256, 136, ((0, 0.0008),)),
    "IQ1_S": BlockType(19, 24, 256, 50, ((0, 0.14),)),
    "IQ2_XXS": BlockType(16, 19, 256, 66, ((0, 0.02),)),
    "IQ2_XS": BlockType(17, 20, 256, 74, ((0, 0.02),)),
    "IQ2_S": BlockType(22, 28, 256, 82, ((0, 0.02),)),
    "IQ3_XXS": BlockType(18, 23, 256, 98, ((0, 0.007),)),
    "IQ3_S": BlockType(21, 26, 256, 110, ((0, 0.007),)),
    "MXFP4": BlockType(39, 38, 32, 17),
    "Q1_0": BlockType(41, 40, 128, 18, ((0, 1),)),
    "Q2_0": BlockType(42, 41, 64, 18, ((0, 0.8),)),
    "F16": BlockType(1, 1, 1, 2),
    "BF16": BlockType(30, 32, 1, 2),
    "F32": BlockType(0, 0, 1, 4),
}
TYPES["Q4_K_M"] = replace(TYPES["Q4_K"], file_type=15)


def tensors(shape: Shape, kind: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Each name, with its dimensions and type. As in real files, the output and part of Q4_K_M get six bits."""
    width, hidden, kv_width = shape.width, shape.hidden, shape.width // shape.heads * shape.kv_heads
    yield "token_embd", (width, shape.vocab), kind
    for i in range(shape.layers):
        eighth = shape.layers // 8
        favoured = i < eighth or i >= 7 * shape.layers // 8 or (i - eighth) % 3 == 2
        better = "Q6_K" if kind == "Q4_K_M" and favoured else kind
        yield f"blk.{i}.attn_norm", (width,), "F32"
        yield f"blk.{i}.attn_q", (width, width), kind
        yield f"blk.{i}.attn_k", (width, kv_width), kind
        yield f"blk.{i}.attn_v", (width, kv_width), better
        yield f"blk.{i}.attn_output", (width, width), kind
        yield f"blk.{i}.ffn_norm", (width,), "F32"
        yield f"blk.{i}.ffn_gate", (width, hidden), kind
        yield f"blk.{i}.ffn_up", (width, hidden), kind
        yield f"blk.{i}.ffn_down", (hidden, width), better
    yield "output_norm", (width,), "F32"
    yield "output", (width, shape.vocab), kind if kind in ("Q8_0", "F16", "BF16", "F32") else "Q6_K"


@lru_cache(maxsize=8)  # Layers repeat one another, which is as good for timing and far quicker to write.
def random_weights(kind: str, count: int) -> bytes:
    block, rng = TYPES[kind], np.random.default_rng(count)
    if block.length == 1:
        values = rng.standard_normal(count, np.float32) * np.float32(DEVIATION)
        if kind == "BF16":
            return bytes(values.view("<u2")[1::2].tobytes())
        return bytes(values.astype(f"<f{block.size}").tobytes())
    if kind == "MXFP4":
        octets = rng.integers(0, 256, (count // block.length, block.size), np.uint8)
        octets[:, 0] = 127 + round(np.log2(DEVIATION / 3))
        return bytes(octets.tobytes())
    blocks = rng.integers(0, 1 << 16, (count // block.length, block.size // 2), np.uint16)
    signs = rng.choice(np.array([-1, 1], np.float16), len(blocks))  # They cancel what is left of the mean.
    for offset, value in block.halves:
        blocks.view("<f2")[:, offset // 2] = signs * np.float16(value * DEVIATION)
    return bytes(blocks.tobytes())


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def metadata(shape: Shape, kind: str) -> dict[str, bytes]:
    counts = {
        "general.file_type": TYPES[kind].file_type,
        "general.quantization_version": 2,
        "llama.context_length": 32768,
        "llama.embedding_length": shape.width,
        "llama.feed_forward_length": shape.hidden,
        "llama.block_count": shape.layers,
        "llama.attention.head_count": shape.heads,
        "llama.attention.head_count_kv": shape.kv_heads,
        "llama.rope.dimension_count": shape.width // shape.heads,
    }
    letters = ["\u2581", *map(chr, range(33, 127))]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *letters]
    tokens += [f"t{i}" for i in range(shape.vocab - len(tokens))]
    token_types = np.array([2, 3, 3] + [6] * 256 + [1] * (shape.vocab - 259), "<i4")
    return {
        "general.architecture": struct.pack("<I", 8) + string("llama"),
        **{key: struct.pack("<II", 4, count) for key, count in counts.items()},
        "llama.attention.layer_norm_rms_epsilon": struct.pack("<If", 6, 1e-5),
        "tokenizer.ggml.model": struct.pack("<I", 8) + string("llama"),
        "tokenizer.ggml.tokens": struct.pack("<IIQ", 9, 8, shape.vocab) + b"".join(map(string, tokens)),
        "tokenizer.ggml.scores": struct.pack("<IIQ", 9, 6, shape.vocab) + bytes(4 * shape.vocab),
        "tokenizer.ggml.token_type": struct.pack("<IIQ", 9, 5, shape.vocab) + token_types.tobytes(),
    }


def write_model(path: Path, shape: Shape, kind: str) -> None:
    write_gguf(path, [(f"{name}.weight", dims, of) for name, dims, of in tensors(shape, kind)], metadata(shape, kind))


def write_gguf(path: Path, table: list[tuple[str, tuple[int, ...], str]], pairs: dict[str, bytes]) -> None:
    header = b"GGUF" + struct.pack("<IQQ", 3, len(table), len(pairs))
    header += b"".join(string(key) + value for key, value in pairs.items())
    offset = 0
    for name, dims, type_name in table:  # Every size is a multiple of the alignment.
        block = TYPES[type_name]
        header += string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, block.id, offset)
        offset += int(np.prod(dims)) // block.length * block.size

    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(header + bytes(-len(header) % ALIGNMENT))
        for name, dims, type_name in table:
            gain = np.full(dims[0], -1 if name.endswith("ssm_a") else 1, "<f4")  # A state must decay.
            file.write(gain.tobytes() if len(dims) == 1 else random_weights(type_name, int(np.prod(dims))))
    partial.replace(path)


def evict(path: Path) -> None:
    """Makes the next program read the file from the disk, as it would a user's model. Writing caches it differently."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", choices=TYPES, type=str.upper)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, help="fewer layers make quick measurements")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    write_model(args.out, shape.cut(args.layers or shape.layers), args.type)


if __name__ == "__main__":
    main()
