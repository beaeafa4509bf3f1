"""Times ggkit run against llama-completion, from the start of the process to its first token, on a cached model.
Or counts the instructions with which commands start, beside those of an earlier build. That needs Valgrind."""

import argparse
import re
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from common import GGKIT, alternate, processor, ratio, run, summary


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


def instructions(command: list[object]) -> int:
    """They include the dynamic linker's."""
    with tempfile.NamedTemporaryFile() as profile:
        log = run(["valgrind", "--tool=callgrind", f"--callgrind-out-file={profile.name}", *command]).stderr
    return int(re.findall(r"Collected : (\d+)", log)[-1])


def compare_builds(earlier: Path, model: Path) -> None:
    print("Instructions: the earlier build's, this one's, and their ratio")
    commands: list[list[object]] = [
        ["--version"],
        ["inspect", model, "--summary"],
        ["run", model, "The", "-n", 1, "-t", 1, "-s", 1],
    ]
    for words in commands:
        before, now = (instructions([program, *words]) for program in (earlier, GGKIT))
        print(f"{words[0]!s:10} {before:12,} {now:12,} {now / before:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    peer.add_argument("--earlier", type=Path, help="another build of ggkit")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.earlier:
        compare_builds(args.earlier, args.model)
        return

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
