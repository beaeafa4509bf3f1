"""Times ggkit run against llama-completion, from the start of the process to its first token, on a cached model."""

import argparse
import subprocess
import time
from functools import partial
from pathlib import Path

from common import GGKIT, alternate, processor, ratio, summary


def first_token(command: list[object]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode != 0:
        raise SystemExit(f"{command[0]} failed")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    flags = ["-m", args.model, "-t", args.threads, "-c", 2048, "-p", "Once upon a time", "-n", 1, "--temp", 0]
    flags += ["--ignore-eos", "--no-display-prompt", "-no-cnv"]
    llama = [args.llama / "llama-completion", *flags]
    commands = {
        "ggkit": [GGKIT, "run", *flags],
        "llama.cpp": llama,
        "llama.cpp, tuned to start": [*llama, "--no-warmup", "--no-repack", "--fit", "off"],
    }
    first_token(commands["ggkit"])  # Brings the file into the cache.
    times = alternate({name: partial(first_token, command) for name, command in commands.items()}, args.rounds)
    print(f"{processor()}, {args.threads} threads; seconds to the first token, and ggkit's share of that")
    for name, samples in times.items():
        print(f"{name:26} {summary(samples):14} {ratio(times['ggkit'], samples):.2f}")


if __name__ == "__main__":
    main()
