"""Compares ggkit quantize with a natively built llama-quantize: speed on the 1.1B shape, or error on a real model."""

import argparse
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from common import GGKIT, alternate, processor, ratio, run, summary
from models import SHAPES, write_model

TIMED = ["Q4_K_M", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"]
BLOCK_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
CODEBOOK_TYPES = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def programs(args: argparse.Namespace) -> dict[str, list[object]]:
    return {"ggkit": [GGKIT, "quantize"], "llama": [args.llama / "llama-quantize"]}


def compare_speed(args: argparse.Namespace, folder: Path) -> None:
    source, out = args.model or folder / "f16.gguf", folder / "out.gguf"
    if not args.model:
        write_model(source, replace(SHAPES["1.1b"], layers=args.layers), "F16")
    peaks: dict[str, float] = {}

    def seconds(name: str, recipe: str) -> float:
        os.sync()
        timing = run([*programs(args)[name], source, out, recipe, args.threads])
        out.unlink()
        peaks[name] = timing.peak_mib
        return timing.seconds

    print(f"{processor()}, {args.threads} threads, median of {args.rounds}. Only ggkit waits for the disk.")
    print("| Recipe | ggkit, s | llama-quantize, s | Times as fast | ggkit, MiB | llama-quantize, MiB |")
    print("|---" * 6 + "|")
    for recipe in args.types or TIMED:
        times = alternate({name: partial(seconds, name, recipe) for name in programs(args)}, args.rounds)
        ours, theirs = times["ggkit"], times["llama"]
        print(f"| {recipe} | {summary(ours)} | {summary(theirs)} | {ratio(theirs, ours):.2f} |", end="")
        print(f" {peaks['ggkit']:.0f} | {peaks['llama']:.0f} |", flush=True)


def compare_calibrated_speed(args: argparse.Namespace, folder: Path) -> None:
    """One run each, in processor time. Given llama-imatrix's file, ggkit has no correlations to feed errors back by."""
    ours, theirs = programs(args).values()
    runs = [(theirs, args.imatrix), (ours, args.imatrix), (ours, args.feedback)]
    print("| Recipe | llama-quantize | ggkit | ggkit with feedback |\n|---|---|---|---|")
    for recipe in args.types or ["IQ2_M", "IQ3_XXS"]:
        cells = []
        for program, imatrix in runs:
            timing = run([*program, "--imatrix", imatrix, args.model, folder / "out.gguf", recipe, args.threads])
            (folder / "out.gguf").unlink()
            cells.append(f"{timing.processor_seconds:.1f} s, {timing.peak_mib:.0f} MiB")
        print(f"| {recipe} | {' | '.join(cells)} |", flush=True)


def compare_error(args: argparse.Namespace, folder: Path) -> None:
    """The gguf package reads and decodes both programs' files."""
    import gguf

    def matrices(path: Path) -> dict[str, np.ndarray]:
        return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}

    # Rows are encoded one by one, so a sample of each matrix's rows gives the same answer sooner.
    model, source, out = gguf.GGUFReader(args.model), folder / "sample.gguf", folder / "out.gguf"
    arch = model.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(source, arch)
    for key, field in model.fields.items():
        if key.startswith(f"{arch}."):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in model.tensors:
        if tensor.data.ndim == 2 and tensor.shape[0] % 256 == 0 and "position" not in tensor.name:
            writer.add_tensor(tensor.name, gguf.dequantize(tensor.data[:: args.every], tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    weights, sums = matrices(source), {t.name: t.data for t in gguf.GGUFReader(args.imatrix).tensors}

    def errors(program: list[object], kind: str, weighted: bool) -> np.ndarray:
        # llama-quantize takes a codebook type only with importances, which the embedding and the output lack.
        prefix = "blk" if kind in CODEBOOK_TYPES else ""
        options = ["--tensor-type", f"^{prefix}={kind}", *(["--imatrix", args.imatrix] if weighted else [])]
        run([*program, *options, source, out, "Q8_0", args.threads])
        found = matrices(out)
        out.unlink()
        costs = {name: sums.get(f"{name}.in_sum2", 1) if weighted else 1 for name in weights if name.startswith(prefix)}
        return np.array([((found[name] - weights[name]) ** 2 * costs[name]).sum() for name in costs])

    print(f"Squared error as a share of llama-quantize's: the mean and the worst of {len(weights)} matrices.")
    print("| Type | Plain | Weighted by the importance matrix |\n|---|---|---|")
    for kind in args.types or [*BLOCK_TYPES, "MXFP4", *CODEBOOK_TYPES]:
        cells = [""] if kind in CODEBOOK_TYPES else []
        for weighted in [True] if cells else [False, True]:
            ours, theirs = (errors(program, kind, weighted) for program in programs(args).values())
            cells.append(f"{(ours / theirs).mean():.3f}, {(ours / theirs).max():.3f}")
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="the folder that holds llama-quantize")
    parser.add_argument("--model", type=Path, help="an F16 GGUF (default: the 1.1B shape with random weights)")
    parser.add_argument("--imatrix", type=Path, help="llama-imatrix's file for --model: compare error, not speed")
    parser.add_argument("--feedback", type=Path, help="ggkit's file too: compare speed with the two")
    parser.add_argument("--every", type=int, default=32, help="for error, use one row in so many")
    parser.add_argument("--layers", type=int, default=SHAPES["1.1b"].layers, help="fewer make a quick measurement")
    parser.add_argument("--types", nargs="+", type=str.upper)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    if args.imatrix and not args.model:
        parser.error("--imatrix needs --model")
    if args.feedback and not args.imatrix:
        parser.error("--feedback needs --imatrix")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        (compare_calibrated_speed if args.feedback else compare_error if args.imatrix else compare_speed)(
            args, Path(folder)
        )


if __name__ == "__main__":
    main()
