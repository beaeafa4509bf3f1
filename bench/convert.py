"""Times ggkit convert against cp and sync, on a checkpoint with the proportions and the vocabulary of Llama 3.2 1B."""

import argparse
import hashlib
import itertools
import json
import os
import pickle
import string
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import IO

from common import GGKIT, alternate, copy_and_sync, processor, ratio, run, summary

WIDTH, HIDDEN, HEADS, KV_HEADS, VOCAB = 2048, 8192, 32, 8, 128256


def shapes(layers: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    kv_width = WIDTH // HEADS * KV_HEADS
    yield "embed_tokens", (VOCAB, WIDTH)
    yield "norm", (WIDTH,)
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (kv_width, WIDTH),
        "self_attn.v_proj": (kv_width, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    for i, (name, shape) in itertools.product(range(layers), layer.items()):
        yield f"layers.{i}.{name}", shape


def write_values(file: IO[bytes], size: int) -> None:
    """Random values of either sign, from 0.008 to 0.03."""
    block = bytearray(os.urandom(1 << 22))
    block[1::2] = block[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    for at in range(0, size, len(block)):
        file.write(block[: size - at])


def write_safetensors(path: Path, layers: int) -> None:
    """In the order of their names, as the safetensors library stores them."""
    table, size = {}, 0
    for name, shape in sorted(shapes(layers)):
        end = size + 2 * prod(shape)
        table[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    header = json.dumps(table).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        write_values(file, size)


def write_pytorch(path: Path, layers: int) -> None:
    def push(*values: object) -> bytes:
        return b"".join(pickle.dumps(value, protocol=2)[2:-1] for value in values)

    program = b"\x80\x02}("
    for name, shape in shapes(layers):
        program += push(f"model.{name}.weight") + b"ctorch._utils\n_rebuild_tensor_v2\n((" + push("storage")
        program += b"ctorch\nBFloat16Storage\n" + push(name) + b"tQ" + push(0, shape, (*shape[1:], 1)) + b"tR"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", program + b"u.")
        for name, shape in shapes(layers):
            with archive.open(f"archive/data/{name}", "w") as member:
                write_values(member, 2 * prod(shape))


def move_to_cache(weights: Path) -> None:
    """Makes the file a link to a blob that is named by its hash."""
    with weights.open("rb") as file:
        blob = weights.parents[2] / "blobs" / hashlib.file_digest(file, "sha256").hexdigest()
    blob.parent.mkdir()
    weights.symlink_to(weights.rename(blob))


def write_tokenizer(path: Path) -> None:
    """Every word of up to three letters from 50: 127,550 tokens and 252,500 merges."""
    tokens = ["".join(word) for n in (1, 2, 3) for word in itertools.product(string.ascii_letters[:50], repeat=n)]
    merges = [[token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token))]
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}
    path.write_text(json.dumps({"pre_tokenizer": {"type": "ByteLevel"}, "model": model}, indent=2))


def write_checkpoint(folder: Path, layers: int, source: str) -> Path:
    """Gives the file of weights."""
    folder.mkdir(parents=True)
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder / "tokenizer.json")
    weights = folder / ("pytorch_model.bin" if source == "pytorch" else "model.safetensors")
    (write_pytorch if source == "pytorch" else write_safetensors)(weights, layers)
    if source == "cached":
        move_to_cache(weights)
    return weights


def measure(weights: Path, out: Path, outtype: str, rounds: int) -> None:
    checkpoint, peaks = weights.parent, []

    def convert() -> float:
        os.sync()
        result = run([GGKIT, "convert", checkpoint, out, "--outtype", outtype])
        out.unlink()
        peaks.append(result.peak_mib)
        return result.seconds

    convert()  # Untimed: the first large write also pays for growing the page cache.
    times = alternate({"convert": convert, "cp and sync": lambda: copy_and_sync(weights, out).seconds}, rounds)
    print(f"{processor()}: {weights.stat().st_size / 1e9:.2f} GB of BF16 to {outtype}, median of {rounds}")
    for name, samples in times.items():
        print(f"{name:12} {summary(samples)} s")
    print(f"ratio {ratio(*times.values()):.2f}, peak resident memory {max(peaks):.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="12 make 2 GB")
    parser.add_argument("--source", choices=["safetensors", "pytorch", "cached"], default="safetensors")
    parser.add_argument("--outtype", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where to put the temporary files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        weights = write_checkpoint(Path(name) / "snapshots" / "main", args.layers, args.source)
        measure(weights, Path(name) / "out", args.outtype, args.rounds)


if __name__ == "__main__":
    main()
