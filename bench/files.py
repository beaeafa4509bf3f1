"""Speed of inspect, edit and verify, and how reading grows with the number of keys, tensors and tokens."""

import argparse
import os
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import GGKIT, alternate, processor, ratio, run, summary

Q4_0, BLOCK_LEN, BLOCK_BYTES = 2, 32, 18


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def generate(path: Path, keys: int, tensors: int, tokens: int, tensor_rows: int) -> Path:
    """A file as ggkit writes it, with a BPE vocabulary and Q4_0 tensors of 4096 columns."""
    lists = {"tokens": [f"t{i}" for i in range(tokens)], "merges": [f"t t{i}" for i in range(tokens)]}
    header = [b"GGUF", struct.pack("<IQQ", 3, tensors, keys + len(lists) + 2)]
    header += [string("general.architecture"), struct.pack("<I", 8), string("generated")]
    header += [string("tokenizer.ggml.model"), struct.pack("<I", 8), string("gpt2")]
    header += [string(f"key.{i}") + struct.pack("<II", 4, i) for i in range(keys)]
    for name, items in lists.items():
        header += [string(f"tokenizer.ggml.{name}"), struct.pack("<IIQ", 9, 8, tokens), *map(string, items)]
    data = bytes(range(1, BLOCK_BYTES + 1)) * (4096 // BLOCK_LEN * tensor_rows)
    header += [
        string(f"w{i}") + struct.pack("<I2QIQ", 2, 4096, tensor_rows, Q4_0, i * len(data)) for i in range(tensors)
    ]
    plain = path.with_suffix(".plain")
    with plain.open("wb") as file:
        file.write(b"".join(header))
        file.write(bytes(-file.tell() % 32))
        for _ in range(tensors):
            file.write(data)
    run([GGKIT, "edit", plain, "-o", path])
    plain.unlink()
    return path


def milliseconds(*command: object) -> Callable[[], float]:
    def measure() -> float:
        words = [str(word).replace("{now}", str(time.time())) for word in command]
        start = time.perf_counter()
        subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
        return 1000 * (time.perf_counter() - start)

    return measure


def uncached(path: Path, measure: Callable[[], float]) -> Callable[[], float]:
    def drop_and_measure() -> float:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return measure()

    return drop_and_measure


def begin(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", type=Path, help="where to put about 8 GB of temporary files")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(processor())
    return args


def main() -> None:
    args = begin(__doc__)
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        for scale in 1, 10:
            path = generate(folder / f"{scale}.gguf", 50 * scale, 1000 * scale, 150_000 * scale, 1)
            samples = alternate({"inspect": milliseconds(GGKIT, "inspect", path)}, 3 * args.rounds)["inspect"]
            print(f"inspect, {50 * scale} keys, {1000 * scale} tensors, {150_000 * scale} tokens and merges: ", end="")
            print(f"{summary(samples)} ms, {run([GGKIT, 'inspect', path]).peak_mib:.0f} MiB")

        path = generate(folder / "large.gguf", 50, 425, 150_000, 4096)
        edit = milliseconds(GGKIT, "edit", path, "--set", "general.name=string:{now}")
        print(f"edit in place, {path.stat().st_size / 1e9:.1f} GB: {summary([edit() for _ in range(args.rounds)])} ms")
        readers = {"verify": milliseconds(GGKIT, "verify", path), "cat": milliseconds("cat", path)}
        for state, each in ("cached", readers), ("from disk", {k: uncached(path, v) for k, v in readers.items()}):
            times = alternate(each, args.rounds)
            print(f"{state}: verify {summary(times['verify'])} ms, cat {summary(times['cat'])} ms, ", end="")
            print(f"{ratio(times['cat'], times['verify']):.2f} times cat's speed")


if __name__ == "__main__":
    main()
