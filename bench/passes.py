"""Times passes of a few tokens, against the larger of one token's time and their share of a long prompt's."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

import models
from common import GGKIT, processor, run

COUNTS = (2, 3, 4, 6, 8, 16, 32)
PROMPT = 512


def pass_seconds(model: Path, threads: int) -> dict[int, float]:
    flags = ["-m", model, "-t", threads, "-n", 0, "--json"]
    rows = json.loads(run([GGKIT, "bench", *flags, "-p", ",".join(map(str, (1, *COUNTS))), "-r", 12]).stdout)
    rows += json.loads(run([GGKIT, "bench", *flags, "-p", PROMPT, "-r", 1]).stdout)
    return {row["n_prompt"]: row["n_prompt"] / row["avg_ts"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{processor()}\n| Type | 1 token, ms | {PROMPT}, ms each | {' | '.join(map(str, COUNTS))} |")
    print("|---" + "|--:" * (2 + len(COUNTS)) + "|")
    for kind in ("Q4_0", "Q8_0", "Q4_K_M"):
        with tempfile.TemporaryDirectory() as folder:
            models.write_model(model := Path(folder, "model.gguf"), models.SHAPES["1.1b"].cut(args.layers), kind)
            models.evict(model)
            rounds = [pass_seconds(model, args.threads) for _ in range(args.rounds)]
        seconds = {count: median(times[count] for times in rounds) for count in rounds[0]}
        cells = [f"{1e3 * seconds[1]:.1f}", f"{1e3 * seconds[PROMPT] / PROMPT:.2f}"]
        cells += [f"{seconds[n] / max(seconds[1], seconds[PROMPT] * n / PROMPT):.2f}" for n in COUNTS]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
