"""Times ggkit tokenize against llama-tokenize on a text, and alone on ever longer text with no spaces."""

import argparse
import random
import string
import tempfile
from functools import partial
from pathlib import Path

from common import GGKIT, alternate, processor, ratio, run, summary

LITERAL = ["--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"]


def seconds(command: list[object]) -> float:
    return run(command).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF model or vocabulary")
    parser.add_argument("text", type=Path)
    parser.add_argument("--llama", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ours = [GGKIT, "tokenize", "-m", args.model, *LITERAL, "-f"]
    theirs = [args.llama / "llama-tokenize", "-m", args.model, *LITERAL, "-f"]
    commands = {"ggkit": [*ours, args.text], "llama.cpp": [*theirs, args.text]}
    if len({run(command).stdout for command in commands.values()}) > 1:
        raise SystemExit("the two programs give different tokens")
    times = alternate({name: partial(seconds, command) for name, command in commands.items()}, args.rounds)
    print(f"{processor()}; seconds for the whole process")
    for name, samples in times.items():
        print(f"{name:24} {summary(samples)}")
    print(f"ggkit is {ratio(times['llama.cpp'], times['ggkit']):.1f} times as fast")

    with tempfile.NamedTemporaryFile("w") as file:
        for kilobytes in (250, 500, 1000, 2000):
            Path(file.name).write_text("".join(random.Random(0).choices(string.ascii_lowercase, k=kilobytes * 1000)))
            samples = [seconds([*ours, file.name]) for _ in range(args.rounds)]
            print(f"{kilobytes:4} kB with no spaces   {summary(samples)}")


if __name__ == "__main__":
    main()
