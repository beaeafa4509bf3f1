"""Runs the fuzzers. What they learn stays in FOLDER/corpus, and an input that breaks a target goes to FOLDER/found."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.seeds import make_seeds
from support import ROOT


def fuzz(folder, target, seeds, seconds, seed):
    corpus, found = folder / "corpus" / target, folder / "found" / target
    for path in corpus, found:
        path.mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(content)
    command = [folder / "fuzzer", corpus, f"-max_total_time={seconds}", f"-seed={seed}", f"-artifact_prefix={found}/"]
    command += ["-timeout=25", "-malloc_limit_mb=512", "-print_final_stats=1"]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        env = {**os.environ, "FUZZ_TARGET": target, "FUZZ_FOLDER": scratch}
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, errors="replace")
    if result.returncode:
        report = [line for line in result.stderr.splitlines() if not re.match(r"#\d+\t|INFO|stat::|\s*NEW_FUNC", line)]
        print(f"{target}: FAILED", *[line[:200] for line in report[:30]], sep="\n  ", flush=True)
    else:
        runs, edges = re.findall(r"#(\d+)\tDONE +cov: (\d+)", result.stderr)[-1]
        print(f"{target}: {runs} runs, {edges} edges", flush=True)
    return result.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the build that holds the fuzzer")
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--seed", type=int, default=1, help="0 for a random one")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_intermixed_args()
    folder = args.folder.resolve()
    seeds = make_seeds(folder / "seed.tmp")
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(lambda t: fuzz(folder, t, seeds[t], args.seconds, args.seed), args.targets or seeds))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
