"""Timing for the benchmarks: contenders alternate, and only medians and ratios from one run count."""

import os
import platform
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GGKIT = ROOT / os.environ.get("GGKIT_BUILD", "build") / "ggkit"


@dataclass
class Run:
    seconds: float
    peak_mib: float
    stdout: str = ""
    stderr: str = ""
    processor_seconds: float = 0


def run(command: Sequence[object]) -> Run:
    """Runs a command to its end. Memory comes from GNU time: a child of Python would inherit Python's own peak."""
    with tempfile.NamedTemporaryFile("r") as usage:
        words = ["/usr/bin/time", "-f", "%M %U %S", "-o", usage.name, *map(str, command)]
        start = time.perf_counter()
        result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        seconds = time.perf_counter() - start
        if result.returncode != 0:
            raise SystemExit(f"{' '.join(words[5:])} failed:\n{result.stderr[-2000:]}")
        peak, user, system = map(float, usage.read().split())
        return Run(seconds, peak / 1024, result.stdout, result.stderr, user + system)


def copy_and_sync(source: Path, target: Path) -> Run:
    """What any program that rewrites a file has to do at least."""
    target.unlink(missing_ok=True)
    os.sync()
    timing = run(["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', source, target])
    target.unlink()
    return timing


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Measures each in turn, `rounds` times, so that a drifting machine treats all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return samples


def summary(samples: Sequence[float]) -> str:
    """The median, with half the range as its spread."""
    median = statistics.median(samples)
    return f"{median:.4g} ±{(max(samples) - min(samples)) / 2 / median:.0%}"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()
