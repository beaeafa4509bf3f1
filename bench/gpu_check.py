"""Everything that needs a real card, for CUDA and Vulkan: `make gpu-check`. See docs/cuda.md."""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import models
from common import ROOT

TINY_MODEL = ROOT / "tests/data/models/gqa-q4_0.gguf"
TEXT = ROOT / "tests/data/measure/text.txt"
TIME_LIMIT = 420  # Seconds. The build takes the rest of eight minutes.
PERPLEXITY_TOLERANCE = 0.005  # A back end may round activations to 8 bits.

# The targets are those for an H100. Decode is a share of the copy bandwidth, and prefill of cuBLAS's rate.
DECODE_TARGETS = {"F16": 0.80, "Q4_0": 0.65, "Q4_K_M": 0.65}
PREFILL_TARGET, VULKAN_TARGET, PERPLEXITY_SECONDS = 0.60, 0.70, 20


@dataclass(frozen=True)
class Scale:
    shape: models.Shape
    prompt: int
    generated: int
    depth: int
    chunks: int
    side: int  # Of the matrices that measure cuBLAS.
    repetitions: int


FULL = Scale(models.SHAPES["7b"], prompt=512, generated=128, depth=3968, chunks=655, side=8192, repetitions=3)
REHEARSAL = Scale(models.Shape(256, 256, 1, 2, 2), prompt=12, generated=1, depth=6, chunks=2, side=64, repetitions=1)


class Failed(Exception):
    pass


class Checker:
    def __init__(self, build: Path, scale: Scale) -> None:
        self.build, self.scale = build, scale
        self.deadline = time.monotonic() + TIME_LIMIT
        self.failures = self.misses = 0

    def run(self, *command: object, limit: float = 60) -> str:
        limit = min(limit, self.deadline - time.monotonic())
        if limit <= 0:
            raise Failed("no time was left")
        words = list(map(str, command))
        try:
            done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=limit)
        except subprocess.TimeoutExpired:
            raise Failed(f"stopped after {limit:.0f} s") from None
        if done.returncode != 0:
            raise Failed(f"{' '.join(words)}\n{(done.stdout + done.stderr)[-2000:]}")
        return done.stdout

    def ggkit(self, *args: object) -> str:
        return self.run(self.build / "ggkit", *args)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """One failure does not stop the rest: time on a card is scarce."""
        print(f"  {name:<38}", end="", flush=True)
        try:
            yield
        except Failed as failure:
            self.failures += 1
            print(f"FAILED: {failure}")

    def verdict(self, met: bool, target: str) -> str:
        self.misses += not met
        return f" (target {target}: {'met' if met else 'MISSED'})"

    def share(self, value: float, whole: float | None, name: str, target: float | None) -> str:
        if whole is None:
            return ""
        text = f", {value / whole:.0%} of {name}"
        return text + (self.verdict(value >= target * whole, f"{target:.0%}") if target else "")

    def perplexity(self, *args: object) -> Any:
        return json.loads(self.ggkit("perplexity", "--json", *args))

    def check_answers(self, device: str) -> None:
        with self.step("selftest"):
            print(self.ggkit("selftest", "--device", device, "-m", TINY_MODEL).splitlines()[-1].strip())
        with self.step("contexts in several threads"):
            print(self.run(self.build / "gpu-threads", TINY_MODEL, device).strip())
        common = ["-m", TINY_MODEL, "-f", TEXT, "-c", 256, "--chunks", 2]
        for name, flags in {"in batches": [], "token by token": ["-b", 1], "partly offloaded": ["-ngl", 1]}.items():
            with self.step(f"perplexity {name}"):
                expected = self.perplexity(*common, "--device", "scalar")["perplexity"]
                found = self.perplexity(*common, "--device", device, *flags)["perplexity"]
                if not math.isclose(found, expected, rel_tol=PERPLEXITY_TOLERANCE):
                    raise Failed(f"{found:.4f}, but the scalar back end gives {expected:.4f}")
                print(f"{found:.4f}; the scalar back end gives {expected:.4f}")

    def sanitize(self, device: str) -> None:
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        for tool, cases in {"memcheck": "", "racecheck": "whole models", "synccheck": "attention"}.items():
            with self.step(f"compute-sanitizer {tool}"):
                if not sanitizer:
                    print("skipped: it is not installed")
                    continue
                selftest = [self.build / "ggkit", "selftest", "--device", device, *(["--only", cases] if cases else [])]
                self.run(sanitizer, "--tool", tool, "--error-exitcode", 1, *selftest, limit=90)
                print("no errors")

    def ceilings(self, device: str) -> Any:
        found: dict[str, float] = {}
        with self.step("ceilings"):
            found = json.loads(self.run(self.build / "cuda-ceilings", device.removeprefix("cuda"), self.scale.side))
            print(f"copy {found['bytes_per_second'] / 1e9:.0f} GB/s, cuBLAS {found['flops'] / 1e12:.0f} TFLOP/s")
        return found

    def bench(self, model: Path, device: str, depth: int = 0) -> Any:
        scale = self.scale
        sizes = ["-p", 0 if depth else scale.prompt, "-n", scale.generated, "-d", depth, "-r", scale.repetitions]
        return json.loads(self.ggkit("bench", "--json", "-m", model, "--device", device, *sizes))

    def check_speed(self, model: Path, kind: str, devices: Sequence[str], ceilings: dict[str, float]) -> None:
        # A prompt needs the output matrix for its last token only.
        layers = [dims for name, dims, _ in models.tensors(self.scale.shape, kind) if name.startswith("blk.")]
        flops_per_token = 2 * sum(math.prod(dims) for dims in layers if len(dims) == 2)
        cuda_speed = None
        for device in devices:
            is_cuda = device.startswith("cuda")
            with self.step(f"{kind} on {device}"):
                prompt, decode = self.bench(model, device)
                flops, streamed = prompt["avg_ts"] * flops_per_token, decode["gb_per_s"] * 1e9
                target = PREFILL_TARGET if is_cuda and kind == "F16" else None
                print(f"prefill {prompt['avg_ts']:.0f} tokens/s, {flops / 1e12:.0f} TFLOP/s", end="")
                print(self.share(flops, ceilings.get("flops"), "cuBLAS", target))
                print(f"{'':40}decode {decode['avg_ts']:.1f} tokens/s, {streamed / 1e9:.0f} GB/s", end="")
                if is_cuda:
                    cuda_speed = decode["avg_ts"]
                    print(self.share(streamed, ceilings.get("bytes_per_second"), "copy", DECODE_TARGETS[kind]))
                else:
                    print(self.share(decode["avg_ts"], cuda_speed, "CUDA", VULKAN_TARGET))
            if kind == "Q4_0":
                with self.step(f"{kind} on {device} after {self.scale.depth} tokens"):
                    print(f"decode {self.bench(model, device, self.scale.depth)[0]['avg_ts']:.1f} tokens/s")
            if kind == "F16" and is_cuda:
                self.time_perplexity(model, device)

    def time_perplexity(self, model: Path, device: str) -> None:
        chunks, length = self.scale.chunks, self.scale.prompt
        text = model.with_name("text.txt")
        text.write_text("a chunk of text " * ((chunks + 1) * length // 16 + 1))  # Each letter is a token.
        with self.step(f"perplexity of {chunks} chunks of {length}"):
            start = time.monotonic()
            result = self.perplexity("-m", model, "-f", text, "-c", length, "--chunks", chunks, "--device", device)
            seconds = time.monotonic() - start
            if result["chunks"] != chunks:
                raise Failed(f"only {result['chunks']} chunks were scored")
            print(f"{seconds:.1f} s, {result['seconds']:.1f} without loading", end="")
            print(self.verdict(seconds < PERPLEXITY_SECONDS, f"{PERPLEXITY_SECONDS} s"))

    def benchmark(self, devices: Sequence[str], kinds: Sequence[str]) -> None:
        ceilings = self.ceilings(devices[0]) if devices[0].startswith("cuda") else {}
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.gguf")
            for kind in kinds:
                model.unlink(missing_ok=True)  # One at a time, to spare the disk.
                models.write_model(model, self.scale.shape, kind)
                self.check_speed(model, kind, devices, ceilings)


def find_devices(build: Path, named: Sequence[str]) -> dict[str, str]:
    """Those named, or else the first real card of each back end. CUDA comes first."""
    listing = subprocess.run([build / "ggkit", "selftest", "--list-devices"], capture_output=True, text=True)
    found: dict[str, str] = {}
    for name, backend, description in re.findall(r"^((cuda|vulkan)\d+) +(.*)$", listing.stdout, re.MULTILINE):
        is_first = "only when named" not in description and not any(other.startswith(backend) for other in found)
        if name in named or (is_first and not named):
            found[name] = description
    if not found or set(named) - set(found):
        sys.exit(f"gpu-check: no {'such' if named else 'real'} GPU is here, so nothing was checked\n{listing.stderr}")
    print(listing.stderr, end="")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--device", action="append", default=[], help="default: the first card of each back end")
    parser.add_argument("--type", action="append", choices=DECODE_TARGETS, help="default: all three")
    parser.add_argument("--only", choices=["answers", "speed"])
    parser.add_argument("--rehearse", action="store_true", help="time a toy shape, to try this script without a card")
    args = parser.parse_args()
    devices = find_devices(args.build, args.device)
    checker = Checker(args.build, REHEARSAL if args.rehearse else FULL)
    for device, description in devices.items():
        print(f"{device}: {description}")
        if args.only != "speed":
            checker.check_answers(device)
    if args.only != "answers":
        print("speed, on a toy shape that shows nothing" if args.rehearse else "speed, on a 7B shape")
        checker.benchmark(list(devices), args.type or list(DECODE_TARGETS))
    for device in devices:  # Last, since its time is the least certain.
        if device.startswith("cuda") and args.only != "speed":
            print(f"{device}: sanitizers")
            checker.sanitize(device)
    print(f"{checker.failures} checks failed; {checker.misses} speed targets were missed")
    sys.exit(checker.failures > 0)


if __name__ == "__main__":
    main()
