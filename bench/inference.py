"""Times ggkit against llama.cpp and ik_llama.cpp, on models that it generates, and prints a table."""

import argparse
import json
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import models
from common import GGKIT, alternate, processor, run
from inference_report import chart, table

DEPTH = 16384
SEQUENCES = 8
CHUNKS = 2
MAIN_TYPES = ("Q4_0", "Q8_0", "Q4_K_M")
TRIAL_LAYERS = 3


@dataclass(frozen=True)
class Work:
    task: str  # prefill, decode or perplexity
    shape: str  # A generated shape, or "real"
    type: str
    target: float
    depth: int = 0
    tokens: int = 512  # Of a prompt; a quarter as many are generated.
    sequences: int = 1

    @property
    def name(self) -> str:
        name = f"{self.task} {self.shape} {self.type}" + (f" after {self.depth}" if self.depth else "")
        return name + (f", {self.sequences} sequences" if self.sequences > 1 else "")


@dataclass(frozen=True)
class Contender:
    program: str
    folder: Path
    flags: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " ".join((self.program, *self.flags))


def all_work(args: argparse.Namespace) -> Iterator[Work]:
    types = [*MAIN_TYPES, *(kind for kind in models.TYPES if kind not in (*MAIN_TYPES, "Q4_K"))]
    yield from (Work("prefill", "1.1b", kind, 1.25) for kind in types)
    yield from (Work("decode", "1.1b", kind, 1.1) for kind in types)
    yield Work("decode", "7b", "Q4_0", 1.1)
    yield from (Work("decode", "1.1b", kind, 1.5, sequences=SEQUENCES) for kind in MAIN_TYPES)
    yield Work("decode", "1.1b", "Q4_0", 1.5, DEPTH)
    if args.real:
        yield from (Work("decode", "real", kind, 1.3) for kind in MAIN_TYPES)
    if args.real and args.text:
        yield Work("perplexity", "real", "Q8_0", 1.3)


def peers(args: argparse.Namespace) -> Iterator[Contender]:
    for attention in ("on", "off") if args.llama else ():
        yield Contender("llama.cpp", args.llama, ("-fa", attention))
    for attention in "10" if args.ik else ():
        yield Contender("ik_llama.cpp", args.ik, ("-fa", attention))
        yield Contender("ik_llama.cpp", args.ik, ("-fa", attention, "-rtr"))


def make_model(args: argparse.Namespace, work: Work, shape: models.Shape | None) -> Path:
    path: Path = args.scratch / f"bench-{shape.layers if shape else 'real'}.gguf"
    if shape:
        models.write_model(path, shape, work.type)
    else:
        run([GGKIT, "quantize", args.real, path, work.type, "--force"])
    return path


def batched_tokens_per_second(work: Work, who: Contender, flags: list[object]) -> float:
    prompt, count = max(work.depth, 1), work.tokens // 4
    flags += ["-c", (prompt + count + 256) * work.sequences, "-npp", prompt, "-ntg", count, "-npl", work.sequences]
    result = run([who.folder / "llama-batched-bench", *flags])
    rows = [line.split("|") for line in (result.stdout + result.stderr).splitlines() if re.match(r"\| +\d+ \|", line)]
    return float(rows[-1][8])


def tokens_per_second(args: argparse.Namespace, work: Work, model: Path, who: Contender) -> float:
    flags: list[object] = ["-m", model, "-t", args.threads, *who.flags]
    if work.task == "perplexity":
        program = [GGKIT, "perplexity"] if who.program == "ggkit" else [who.folder / "llama-perplexity"]
        return 512 * CHUNKS / run([*program, *flags, "-f", args.text, "-c", 512, "--chunks", CHUNKS]).seconds
    prefill = work.task == "prefill"
    if (work.depth and who.program == "ik_llama.cpp") or (work.sequences > 1 and who.program != "ggkit"):
        return batched_tokens_per_second(work, who, flags)  # llama-bench has neither, or in ik_llama.cpp no depth.
    flags += ["1"] if "-rtr" in who.flags else []
    flags += ["-r", 1, "-p", work.tokens if prefill else 0, "-n", 0 if prefill else work.tokens // 4]
    flags += ["-d", work.depth] if work.depth else []
    flags += ["-np", work.sequences] if work.sequences > 1 else []
    program = [GGKIT, "bench", "--json"] if who.program == "ggkit" else [who.folder / "llama-bench", "-o", "json"]
    return float(json.loads(run([*program, *flags]).stdout)[0]["avg_ts"])


def finalists(args: argparse.Namespace, work: Work, model: Path) -> list[Contender]:
    """The fastest peer and setting in a short trial, and the runner-up if the trial was too close to tell."""
    short = replace(work, tokens=128, depth=work.depth // 8)
    speeds = {who: tokens_per_second(args, short, model, who) for who in peers(args)}
    ranked = sorted(speeds, key=lambda who: -speeds[who])
    return [who for who in ranked[:2] if speeds[who] > 0.9 * speeds[ranked[0]]]


def measure_ceilings(threads: int) -> dict[str, Any]:
    return dict(json.loads(run([GGKIT.parent / "ceiling", threads]).stdout))


def ceiling_share(work: Work, shape: models.Shape | None, ceilings: dict[str, Any]) -> float | None:
    """The share of the machine's ceiling that one token a second takes."""
    if not shape or work.depth or work.sequences > 1:
        return None
    matrices = [(name, dims[0] * dims[1], kind) for name, dims, kind in models.tensors(shape, work.type) if dims[1:]]
    if work.task == "decode":
        size = sum(n // models.TYPES[kind].length * models.TYPES[kind].size for _, n, kind in matrices[1:])
        return float(size / 1e9 / ceilings["read_gb_s"])
    if models.TYPES[work.type].length == 1 or not ceilings["int8_gmac_s"]:
        return None
    # Past the last layer's attention, only a prompt's last token is computed.
    skipped = re.compile(rf"token_embd|output|blk\.{shape.layers - 1}\.(attn_output|ffn)")
    return float(sum(n for name, n, _ in matrices if not skipped.match(name)) / 1e9 / ceilings["int8_gmac_s"])


def measure(args: argparse.Namespace, work: Work, ceilings: dict[str, Any]) -> dict[str, Any]:
    shape = models.SHAPES.get(work.shape)
    shape = shape.cut(args.layers) if shape and args.layers else shape
    trial = make_model(args, work, shape.cut(TRIAL_LAYERS) if shape else None)
    contenders = [Contender("ggkit", GGKIT.parent), *finalists(args, work, trial)]
    model = make_model(args, work, shape) if shape else trial
    models.evict(model)
    samples = alternate({c.name: partial(tokens_per_second, args, work, model, c) for c in contenders}, args.rounds)
    for path in {trial, model}:
        path.unlink()
    share = ceiling_share(work, shape, ceilings)
    return {"layers": shape and shape.layers, "target": work.target, "samples": samples, "share": share, **ceilings}


def private_mib(args: argparse.Namespace, shape_name: str) -> float:
    """The peak of anonymous memory over a prompt and some generation, less the cache. Linux only."""
    shape = replace(models.SHAPES[shape_name], layers=TRIAL_LAYERS)  # Only the cache grows with the layers.
    model = make_model(args, Work("prefill", shape_name, "Q4_0", 0), shape)
    command = [GGKIT, "bench", "-m", model, "-t", args.threads, "-p", 512, "-n", 16, "-r", 1]
    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) * 1024 if found else 0)
            time.sleep(0.01)
    model.unlink()
    if process.returncode != 0:
        raise SystemExit("ggkit bench failed")
    return (peak - 512 * shape.layers * 4 * shape.width // shape.heads * shape.kv_heads) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="the folder of a native llama.cpp's programs")
    parser.add_argument("--ik", type=Path, help="the folder of a native ik_llama.cpp's programs")
    parser.add_argument("--real", type=Path, help="a real F16 model of about 130M parameters")
    parser.add_argument("--text", type=Path, help="a text for its perplexity")
    parser.add_argument("--only", default="", metavar="REGEX", help="measure only the rows that match, or 'memory'")
    parser.add_argument("--layers", type=int, help="cut the generated models to this many layers, to save time")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, default=GGKIT.parent, help="where models are kept while in use (5 GB)")
    parser.add_argument("--results", type=Path, help="a JSON file that collects the rows of several runs")
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    args = parser.parse_args()

    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    for work in all_work(args):
        if re.search(args.only, work.name, re.IGNORECASE):
            print(f"{work.name}...", flush=True)
            results[work.name] = measure(args, work, measure_ceilings(args.threads))
            if args.results:
                args.results.write_text(json.dumps(results, indent=1))
    rows = {work.name: results[work.name] for work in all_work(args) if work.name in results}
    if rows:
        print(f"\n{processor()}\n{table(rows)}")
    if args.chart:
        args.chart.write_text(chart(rows))
    for shape in models.SHAPES if re.search(args.only, "memory") and Path("/proc/self/status").exists() else ():
        print(f"private memory beyond the cache, {shape}: {private_mib(args, shape):.0f} MiB")


if __name__ == "__main__":
    main()
