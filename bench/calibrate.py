#!/usr/bin/env python3
"""Quality per byte against llama-quantize, with the same calibration text and llama-perplexity as the judge.

For each recipe it makes three files: llama-quantize's, ours with the same types, and our mix of the same size.
Whatever is already in the working folder is kept, so an interrupted run resumes.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from common import GGKIT, run

MAKERS = ("llama-quantize", "same-types", "mix")


def make(path: Path, command: Sequence[object]) -> Path:
    """Runs the command unless its output exists. None in the command stands for the output."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part.gguf")
        unfinished.unlink(missing_ok=True)
        run([unfinished if word is None else word for word in command])
        unfinished.rename(path)
    return path


def divergence(args: argparse.Namespace, model: Path, text: Path) -> float:
    judge = [args.llama / "llama-perplexity", "-c", 512, "-b", 512, "-t", args.threads, "--kl-divergence-base"]
    base = make(args.work / f"{text.stem}.kld", [*judge, None, "-m", args.model, "-f", text, "--chunks", args.chunks])
    saved = model.with_suffix(f".{text.stem}.txt")
    for _ in range(5):  # It sometimes loses its last lines.
        if saved.exists():
            break
        if found := re.search(r"Mean +KLD: +([\d.]+)", run([*judge, base, "--kl-divergence", "-m", model]).stdout):
            saved.write_text(found[1])
    return float(saved.read_text())


def quantize(args: argparse.Namespace, recipe: str) -> list[Path]:
    collect = ["-m", args.model, "-f", args.calibration, "-c", 512, "--chunks", args.calibration_chunks]
    collect += ["-t", args.threads, "-o", None]
    theirs = make(args.work / "llama.imatrix.gguf", [args.llama / "llama-imatrix", "-b", 512, "--no-ppl", *collect])
    ours = make(args.work / "ggkit.imatrix.gguf", [GGKIT, "imatrix", *collect])
    peer, same, mix = (args.work / maker / f"{recipe}.gguf" for maker in MAKERS)
    make(peer, [args.llama / "llama-quantize", "--imatrix", theirs, args.model, None, recipe, args.threads])
    command = [GGKIT, "quantize", "--imatrix", ours, "-t", args.threads, args.model, None]
    files = [peer, make(same, [*command, recipe])]
    return files if args.no_mix else [*files, make(mix, [*command, "--target-size", peer.stat().st_size])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an F16 GGUF")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+", help="other texts, to evaluate on")
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--recipes", nargs="+", default=["Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M"])
    parser.add_argument("--no-mix", action="store_true", help="compare only files of the same types")
    parser.add_argument("--calibration-chunks", type=int, default=32)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    columns = ["Recipe", "Text", "MiB", "llama-quantize", "Same types", *([] if args.no_mix else ["Mix"]), "Our size"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for recipe in args.recipes:
        files = quantize(args, recipe)
        size, our_size = files[0].stat().st_size, files[-1].stat().st_size
        for text in args.texts:
            peer, *ours = (divergence(args, file, text) for file in files)
            cells = " | ".join(f"{value:.4f} ({value / peer - 1:+.1%})" for value in ours)
            start = f"| {recipe} | {text.stem} | {size / 2**20:.1f} | {peer:.4f}"
            print(f"{start} | {cells} | {our_size / size - 1:+.3%} |", flush=True)


if __name__ == "__main__":
    main()
