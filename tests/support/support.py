"""Running the program, and a GGUF reader and writer that share nothing with it."""

import os
import re
import struct
import subprocess
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("GGKIT_BUILD", "build")
GGKIT = BUILD / "ggkit"
DATA = ROOT / "tests" / "data"
TINY_MODEL = DATA / "models" / "gqa-q4_0.gguf"


def ggkit(*args, status=0, env=None, text=True, timeout=240, **options):
    """Runs the program and checks its exit status, unless `status` is None. `env` adds to the environment."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(
        [GGKIT, *map(str, args)],
        capture_output=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        errors="replace" if text else None,
        **options,
    )
    assert status is None or result.returncode == status, f"exit {result.returncode}: {result.stderr}"
    return result


def refusal(*args, status=1, **options):
    """Runs a command that must fail with one message and print no result. Returns that message."""
    result = ggkit(*args, status=status, **options)
    messages = [line for line in result.stderr.splitlines() if line.startswith("ggkit: ")]
    assert len(messages) == 1 and not result.stdout, result.stdout + result.stderr
    return messages[0]


def llama_perplexity(llama, *args):
    """The peer's figure after its last chunk. It sometimes exits before its last lines are out."""
    for _ in range(20):
        result = subprocess.run([llama / "llama-perplexity", *map(str, args)], capture_output=True, errors="replace")
        assert result.returncode == 0, result.stderr
        if found := re.search(r"PPL = ([\d.]+)", result.stdout + result.stderr):
            return float(found[1])
    raise AssertionError(result.stderr)


VALUE_TYPES = ["u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "string", "array", "u64", "i64", "f64"]
CODES = dict(zip(VALUE_TYPES, "BbHhIif?  Qqd", strict=True))

# Name: id, weights in a block, bytes in a block.
TENSOR_TYPES = {
    "F32": (0, 1, 4),
    "F16": (1, 1, 2),
    "Q4_0": (2, 32, 18),
    "Q4_1": (3, 32, 20),
    "Q5_0": (6, 32, 22),
    "Q5_1": (7, 32, 24),
    "Q8_0": (8, 32, 34),
    "Q2_K": (10, 256, 84),
    "Q3_K": (11, 256, 110),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "IQ4_NL": (20, 32, 18),
    "IQ4_XS": (23, 256, 136),
    "I32": (26, 1, 4),
    "IQ2_XXS": (16, 256, 66),
    "IQ2_XS": (17, 256, 74),
    "IQ3_XXS": (18, 256, 98),
    "IQ1_S": (19, 256, 50),
    "IQ3_S": (21, 256, 110),
    "IQ2_S": (22, 256, 82),
    "IQ1_M": (29, 256, 56),
    "TQ1_0": (34, 256, 54),
    "TQ2_0": (35, 256, 66),
    "MXFP4": (39, 32, 17),
    "NVFP4": (40, 64, 36),
    "Q1_0": (41, 128, 18),
    "Q2_0": (42, 64, 18),
    "F8_E4M3": (43, 1, 1),
    "BF16": (30, 1, 2),
}


@dataclass
class Tensor:
    type: str
    shape: tuple  # Row length first.
    data: bytes
    offset: int = field(default=0, compare=False)  # In the file that it was read from.


@dataclass
class Gguf:
    """`types` holds "u32", "string", ..., and for arrays "u32[]", "string[]", "u32[][]"."""

    values: dict = field(default_factory=dict)
    types: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def set(self, key, value, type=None):
        self.values[key] = value
        self.types[key] = type or self.types[key]
        return self

    def to_bytes(self, version=3, order="<", alignment=32):
        width = "I" if version == 1 else "Q"

        def pack(code, *numbers):
            return struct.pack(order + code, *numbers)

        def tag(type):
            return pack("I", VALUE_TYPES.index("array" if type.endswith("[]") else type))

        def encode(type, value):
            if type.endswith("[]"):
                return tag(type[:-2]) + pack(width, len(value)) + b"".join(encode(type[:-2], item) for item in value)
            if type == "string":
                raw = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
                return pack(width, len(raw)) + raw
            return pack(CODES[type], value)

        out = bytearray(b"GGUF" + pack("I" + 2 * width, version, len(self.tensors), len(self.values)))
        for key, value in self.values.items():
            out += encode("string", key) + tag(self.types[key]) + encode(self.types[key], value)
        data = bytearray()
        for name, tensor in self.tensors.items():
            out += encode("string", name) + pack("I" + len(tensor.shape) * width, len(tensor.shape), *tensor.shape)
            out += pack("IQ", TENSOR_TYPES[tensor.type][0], len(data))
            data += tensor.data + bytes(-len(tensor.data) % alignment)
        return bytes(out + bytes(-len(out) % alignment) + data)

    def write(self, path, **options):
        Path(path).write_bytes(self.to_bytes(**options))
        return path


def read_gguf(path):
    """Reads a canonical file, and asserts that it is one."""
    raw = Path(path).read_bytes()
    at = 0

    def take(code):
        nonlocal at
        numbers = struct.unpack_from("<" + code, raw, at)
        at += struct.calcsize("<" + code)
        return numbers

    def decode(type):
        if type == "string":
            return type, take(f"{take('Q')[0]}s")[0].decode(errors="surrogateescape")
        if type != "array":
            return type, take(CODES[type])[0]
        item_type, count = take("IQ")
        items = [decode(VALUE_TYPES[item_type]) for _ in range(count)]
        return (items[0][0] if items else VALUE_TYPES[item_type]) + "[]", [item for _, item in items]

    magic, version, tensor_count, key_count = take("4sIQQ")
    assert (magic, version) == (b"GGUF", 3)
    model = Gguf()
    for _ in range(key_count):
        key = decode("string")[1]
        model.types[key], model.values[key] = decode(VALUE_TYPES[take("I")[0]])
    table = [(decode("string")[1], take(f"{take('I')[0]}Q"), *take("IQ")) for _ in range(tensor_count)]
    start = at = at + -at % 32
    for name, shape, type_id, offset in table:
        type, (_, block_len, block_bytes) = next(entry for entry in TENSOR_TYPES.items() if entry[1][0] == type_id)
        size = prod(shape) // block_len * block_bytes
        assert start + offset == at
        model.tensors[name] = Tensor(type, shape, raw[at : at + size], at)
        at += size + -size % 32
    assert at == len(raw)
    return model
