"""A writer and reader of GGML-era files that share nothing with the program, and small random models to feed them."""

import copy
import hashlib
import json
import struct
from dataclasses import dataclass, field

import numpy as np
from support import DATA, Tensor, ggkit, read_gguf

LEGACY = DATA / "legacy"
EXPECTED = json.loads((LEGACY / "expected.json").read_text())

# Name: first bytes, whether tokens have scores, whether tensor data is padded.
CONTAINERS = {
    "ggml": (b"lmgg", False, False),
    "ggmf": (b"fmgg\1\0\0\0", True, False),
    "ggmf-padded": (b"fmgg\1\0\0\0", True, True),
    "ggjt1": (b"tjgg\1\0\0\0", True, True),
    "ggjt2": (b"tjgg\2\0\0\0", True, True),
    "ggjt3": (b"tjgg\3\0\0\0", True, True),
    "ggmf-unscored": (b"fmgg\1\0\0\0", False, False),
    "ggjt1-unscored": (b"tjgg\1\0\0\0", False, True),
    "ggla": (b"algg\1\0\0\0", False, True),
    "ggmm": (b"mmgg", False, False),
    "repl": (b"lper", True, False),
}
TYPE_IDS = {"F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q4_2": 4, "Q4_3": 5, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8}
FTYPES = TYPE_IDS | {"Q4_2": 5, "Q4_3": 6, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9}
BYTE_TOKENS = [" \u2047 ".encode(), b"", b"", *(bytes([byte]) for byte in range(256))]


@dataclass
class Record:
    type: int
    shape: tuple
    data: bytes | int  # A number: that many zero bytes, which take no room on the disk.


@dataclass
class OldFile:
    container: str
    header: list
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    records: dict = field(default_factory=dict)

    def write(self, path):
        magic, scored, padded = CONTAINERS[self.container]
        scores = self.scores or [0] * len(self.tokens)
        with open(path, "wb") as file:
            file.write(magic + b"".join(struct.pack("<f" if isinstance(n, float) else "<I", n) for n in self.header))
            for text, score in zip(self.tokens, scores, strict=True):
                file.write(struct.pack("<I", len(text)) + text + struct.pack("<f", score) * scored)
            for name, record in self.records.items():
                words = [len(record.shape), len(name), record.type, *record.shape]
                file.write(np.array(words, "<u4").tobytes() + name.encode())
                file.write(bytes(-file.tell() % 32 * padded))
                file.seek(record.data, 1) if isinstance(record.data, int) else file.write(record.data)
            file.truncate()
        return path


def read_ggml(name, header_words, vocab_word, block_bytes, scored=False):
    """One of the bundled unversioned files, whose matrices have `block_bytes` to 32 weights."""
    with open(LEGACY / name, "rb") as file:

        def words(count):
            return list(struct.unpack(f"<{count}I", file.read(4 * count)))

        model = OldFile("ggml", words(1 + header_words)[1:])
        for _ in range(model.header[vocab_word]):
            model.tokens.append(file.read(*words(1)))
            model.scores += struct.unpack("<f", file.read(4)) if scored else [0]
        while file.peek():
            rank, name_length, type_id = words(3)
            shape, record_name = words(rank), file.read(name_length).decode()
            size = np.prod(shape) * (block_bytes if type_id else 128) // 32
            model.records[record_name] = Record(type_id, tuple(shape), file.read(size))
    return model


class Weights:
    """Random codes and scales, which can be laid out as any generation had them."""

    def __init__(self, rng, type, shape):
        self.type, self.shape = type, shape
        length = 16 if type in ("Q4_2", "Q4_3") else 32
        blocks = int(np.prod(shape)) // length
        self.codes = rng.integers(0, {"Q5": 32, "Q8": 256}.get(type[:2], 16), (blocks, length), np.uint8)
        self.scales = rng.uniform(0.001, 0.02, (blocks, 1)).astype("<f4")
        if type in ("Q4_1", "Q4_3", "Q5_1"):
            self.scales = np.hstack([self.scales, -rng.uniform(0.01, 0.2, (blocks, 1)).astype("<f4")])
        if type not in ("Q4_0", "Q4_1", "Q8_0"):
            self.scales = self.scales.astype("<f2").astype("<f4")

    def values(self):
        codes = self.codes.view(np.int8).astype("<f4") - {"Q4_0": 8, "Q4_2": 8, "Q5_0": 16}.get(self.type, 0)
        return (self.scales[:, :1] * codes + self.scales[:, 1:].sum(1, keepdims=True)).ravel()

    def bytes(self, generation):
        if self.type in ("F32", "F16"):
            return self.values().astype("<f4" if self.type == "F32" else "<f2").tobytes()
        wide = generation < 3 and self.type in ("Q4_0", "Q4_1", "Q8_0")
        fields = [self.scales.astype("<f4" if wide else "<f2").view(np.uint8)]
        if self.type.startswith("Q5"):
            fields.append(np.packbits(self.codes >> 4, axis=1, bitorder="little"))
        low = self.codes & 15
        first, second = (low[:, 0::2], low[:, 1::2]) if generation < 2 else np.hsplit(low, 2)
        fields.append(self.codes if self.type == "Q8_0" else first | second << 4)
        if generation == 0:
            fields[:1] = reversed(np.hsplit(fields[0], self.scales.shape[1]))
            fields = [part.reshape(self.shape[1], -1) for part in fields]
        return np.hstack(fields).tobytes()

    def slice(self, index, count, by_column):
        part, (columns, rows) = copy.copy(self), self.shape
        part.shape = (columns // count, rows) if by_column else (columns, rows // count)
        part.codes, part.scales = (
            np.split(blocks.reshape(rows, -1), count, int(by_column))[index].reshape(-1, blocks.shape[1])
            for blocks in (self.codes, self.scales)
        )
        return part

    def record(self, generation):
        return Record(TYPE_IDS[self.type], self.shape, self.bytes(generation))

    def tensor(self):
        return Tensor(self.type, self.shape, self.bytes(3))


def llama_tensors(vocab, width, layers, ffn, kv_width):
    """Old name, GGUF name and shape of each."""
    yield "tok_embeddings.weight", "token_embd.weight", (width, vocab)
    yield "norm.weight", "output_norm.weight", (width,)
    yield "output.weight", "output.weight", (width, vocab)
    for layer in range(layers):
        for old, new, *shape in [
            ("attention_norm", "attn_norm", width),
            ("attention.wq", "attn_q", width, width),
            ("attention.wk", "attn_k", width, kv_width),
            ("attention.wv", "attn_v", width, kv_width),
            ("attention.wo", "attn_output", width, width),
            ("ffn_norm", "ffn_norm", width),
            ("feed_forward.w1", "ffn_gate", width, ffn),
            ("feed_forward.w2", "ffn_down", ffn, width),
            ("feed_forward.w3", "ffn_up", width, ffn),
        ]:
            yield f"layers.{layer}.{old}.weight", f"blk.{layer}.{new}.weight", tuple(shape)


def small_llama(container="ggjt3", type="Q4_0", generation=3, pieces=(b" a", b"b", b" a b"), width=64, ffn=192):
    """A model of 4 heads and 2 KV heads, and its weights by GGUF name."""
    rng, tokens = np.random.default_rng(1), [*BYTE_TOKENS, *pieces]
    model = OldFile(container, [len(tokens), width, 32, 4, 1, 64, FTYPES[type]], tokens)
    model.scores = [-max(0.0, rank - 259) for rank in range(len(tokens))]
    weights = {}
    for old, new, shape in llama_tensors(len(tokens), width, 1, ffn, width // 2):
        weights[new] = Weights(rng, type if len(shape) == 2 else "F32", shape)
        model.records[old] = weights[new].record(generation)
    return model, weights


def hollow_llama(container, tokens, width, layers, heads, kv_heads, ffn, n_mult=256):
    """A Q4_0 model of any size, with holes for weights."""
    model = OldFile(container, [len(tokens), width, n_mult, heads, layers, width // heads, 2], tokens)
    for old, _, shape in llama_tensors(len(tokens), width, layers, ffn, width // heads * kv_heads):
        size = shape[0] * shape[-1] // 32 * (18 if container == "ggjt3" else 20)
        model.records[old] = Record(2, shape, size) if len(shape) == 2 else Record(0, shape, 4 * width)
    return model


def migrate(source, folder, *flags):
    """Upgrades a path, or anything with a write method. Returns the result and the report."""
    if hasattr(source, "write"):
        source = source.write(folder / "in.bin")
    report = json.loads(ggkit("migrate", source, folder / "out.gguf", "--force", "--json", *flags).stdout)
    return read_gguf(folder / "out.gguf"), report


def tensors_sha256(model):
    return hashlib.sha256(b"".join(tensor.data for _, tensor in sorted(model.tensors.items()))).hexdigest()


def public_vocabulary(shared, name, folder):
    """A real vocabulary-only file. These end unpadded, which read_gguf does not allow."""
    content = (shared / "vectors" / f"ggml-vocab-{name}.gguf").read_bytes()
    (folder / "vocabulary.gguf").write_bytes(content + bytes(-len(content) % 32))
    return read_gguf(folder / "vocabulary.gguf")
