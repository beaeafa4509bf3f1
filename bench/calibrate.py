#!/usr/bin/env python3
"""Quality per byte against llama-quantize, with the same calibration text and llama-perplexity as the judge.

For each recipe it makes three files: llama-quantize's, ours with the same types, and our mix of the same size.
With --self-calibrate, ours are calibrated on the model's own text instead. With --autoround, Intel's AutoRound
exports the same recipe too. Whatever is already in the working folder is kept, so an interrupted run resumes.
"""

import argparse
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from common import GGKIT, run

PEER = "llama-quantize"


def timed(path: Path, command: Sequence[object]) -> None:
    """Keeps the processor time of the command beside the file that it is for."""
    path.with_suffix(".seconds").write_text(f"{run(command).processor_seconds:.1f}")


def seconds(*paths: Path) -> float:
    return sum(float(path.with_suffix(".seconds").read_text()) for path in paths)


def make(path: Path, command: Sequence[object]) -> Path:
    """Runs the command unless its output exists. None in the command stands for the output."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part.gguf")
        unfinished.unlink(missing_ok=True)
        timed(path, [unfinished if word is None else word for word in command])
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


def calibrate(args: argparse.Namespace) -> tuple[Path, Path]:
    """llama-imatrix's file, and ours."""
    collect = ["-m", args.model, "-c", 512, "--chunks", args.calibration_chunks, "-t", args.threads, "-o", None]
    text = ["-f", args.calibration]
    theirs = [args.llama / "llama-imatrix", "-b", 512, "--no-ppl", *text, *collect]
    ours = [GGKIT, "imatrix", *collect, *(["--self-calibrate"] if args.self_calibrate else text)]
    ours += ["--gradient-tokens", 0] if args.no_mix else []
    name = f"ggkit{'-self' if args.self_calibrate else ''}{'-no-mix' if args.no_mix else ''}.imatrix.gguf"
    return make(args.work / "llama.imatrix.gguf", theirs), make(args.work / name, ours)


def autoround(args: argparse.Namespace, recipe: str) -> Path:
    """It takes the calibration text as samples of at least 512 tokens, and names its output itself."""
    path: Path = args.work / f"autoround-{args.autoround_iters}" / f"{recipe}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        program, checkpoint = args.autoround
        text, samples, folder = args.calibration.read_text(), path.parent / "samples.json", path.parent / "export"
        samples.write_text(json.dumps([text[i * 3000 : (i + 1) * 3000] for i in range(args.calibration_chunks)]))
        os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS=str(args.threads))
        command = [program, "--model", checkpoint, "--format", f"gguf:{recipe.lower()}", "--output_dir", folder]
        command += ["--iters", args.autoround_iters, "--dataset", samples, "--nsamples", args.calibration_chunks]
        command += ["--seqlen", 512, "--batch_size", 1, "--device", "cpu", "--model_dtype", "fp32", "--disable_amp"]
        timed(path, [*command, "--disable_torch_compile"])
        next(folder.rglob("*.gguf")).rename(path)
        shutil.rmtree(folder)
    return path


def quantize(args: argparse.Namespace, recipe: str) -> dict[str, tuple[Path, float]]:
    """Each maker's file, and the processor time from the model to that file."""
    theirs, ours = calibrate(args)
    suffix = "-self" if args.self_calibrate else ""
    peer, same, mix = (args.work / maker / f"{recipe}.gguf" for maker in (PEER, f"same-types{suffix}", f"mix{suffix}"))
    make(peer, [args.llama / "llama-quantize", "--imatrix", theirs, args.model, None, recipe, args.threads])
    files = {PEER: (peer, seconds(theirs, peer))}
    if args.autoround:
        other = autoround(args, recipe)
        files["AutoRound"] = other, seconds(other)
    command = [GGKIT, "quantize", "--imatrix", ours, "-t", args.threads, args.model, None]
    files["Same types"] = make(same, [*command, recipe]), seconds(ours, same)
    if not args.no_mix:
        files["Mix"] = make(mix, [*command, "--target-size", peer.stat().st_size]), seconds(ours, mix)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an F16 GGUF")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+", help="other texts, to evaluate on")
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--recipes", nargs="+", default=["Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_M"])
    parser.add_argument("--no-mix", action="store_true", help="compare only files of the same types")
    parser.add_argument("--self-calibrate", action="store_true", help="give the calibration text only to the peers")
    parser.add_argument("--autoround", type=Path, nargs=2, metavar=("PROGRAM", "CHECKPOINT"))
    parser.add_argument("--autoround-iters", type=int, default=0, help="its authors advise 0 for GGUF, but at 3 bits")
    parser.add_argument("--calibration-chunks", type=int, default=32)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    columns = ["Recipe", "Made by", "MiB", "CPU s", *(text.stem for text in args.texts)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for recipe in args.recipes:
        files = quantize(args, recipe)
        for maker, (file, time) in files.items():
            cells = [recipe, maker, f"{file.stat().st_size / 2**20:.2f}", f"{time:.0f}"]
            for text in args.texts:
                value, peer = divergence(args, file, text), divergence(args, files[PEER][0], text)
                cells.append(f"{value:.4f}" + ("" if maker == PEER else f" ({value / peer - 1:+.1%})"))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
