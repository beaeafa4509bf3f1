"""Upgrades a 7B ggjt v1 Q4_0 file, verification included, beside a `cp` plus `sync` of it.

The target is at most 1.5 times the copy, in under 128 MiB whatever the size. It needs 9 GB of disk; with
--layers 80 the file is 10 GB.
"""

import argparse
import os
import struct
import tempfile
from pathlib import Path

import numpy as np
from common import GGKIT, alternate, copy_and_sync, processor, ratio, run, summary

WIDTH, HEADS, FFN, VOCAB = 4096, 32, 11008, 32000
F32, Q4_0 = 0, 2


def tensor_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    shapes = {"tok_embeddings": (WIDTH, VOCAB), "norm": (WIDTH,), "output": (WIDTH, VOCAB)}
    per_layer: dict[str, tuple[int, ...]] = {"attention_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    per_layer |= {f"attention.w{part}": (WIDTH, WIDTH) for part in "qkvo"}
    per_layer |= {"feed_forward.w1": (WIDTH, FFN), "feed_forward.w2": (FFN, WIDTH), "feed_forward.w3": (WIDTH, FFN)}
    return shapes | {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in per_layer.items()}


def write_model(path: Path, layers: int) -> None:
    """Random codes, under scales that F16 cannot hold exactly: the case that takes longest to verify."""
    rng = np.random.default_rng(2023)
    words = rng.integers(0, 2**32, (WIDTH * VOCAB // 32, 5), np.uint32)
    words[:, 0] = rng.normal(0, 0.006, len(words)).astype(np.float32).view(np.uint32)
    tokens = [" \u2047 ".encode(), b"", b"", *(bytes([byte]) for byte in range(256))]
    tokens += [f" word{number}".encode() for number in range(len(tokens), VOCAB)]
    with path.open("wb") as file:
        file.write(b"tjgg" + struct.pack("<8I", 1, VOCAB, WIDTH, 256, HEADS, layers, WIDTH // HEADS, Q4_0))
        file.writelines(struct.pack(f"<I{len(text)}sf", len(text), text, -rank) for rank, text in enumerate(tokens))
        for stem, shape in tensor_shapes(layers).items():
            name, matrix = f"{stem}.weight".encode(), len(shape) == 2
            file.write(np.array([len(shape), len(name), Q4_0 if matrix else F32, *shape], "<u4").tobytes() + name)
            file.write(bytes(-file.tell() % 32))
            file.write(words[: shape[0] * shape[1] // 32].data if matrix else np.ones(shape, "<f4").data)


def measure(source: Path, output: Path, rounds: int) -> None:
    peaks = []

    def migrate() -> float:
        os.sync()
        timing = run([GGKIT, "migrate", source, output])
        output.unlink()
        peaks.append(timing.peak_mib)
        return timing.seconds

    seconds = alternate({"cp + sync": lambda: copy_and_sync(source, output).seconds, "migrate": migrate}, rounds)
    print(f"{processor()}, {source.stat().st_size / 1e9:.1f} GB")
    for name, samples in seconds.items():
        print(f"  {name:10} {summary(samples)} s")
    print(f"  ratio {ratio(seconds['migrate'], seconds['cp + sync']):.2f}, at most {max(peaks):.0f} MiB resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=GGKIT.parent, help="on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        source = Path(folder) / "model.bin"
        write_model(source, args.layers)
        measure(source, source.with_suffix(".gguf"), args.rounds)


if __name__ == "__main__":
    main()
