"""Times the sampler on 150,000 normally distributed logits. Needs `make test-programs`."""

import argparse
import subprocess
from functools import partial

import numpy as np
from common import GGKIT, alternate, processor, summary

SETTINGS = {
    "default": [],
    "with a repeat penalty": ["repeat_penalty=1.1", *(f"history={token * 99}" for token in range(64))],
    "no top-k": ["top_k=0"],
    "Mirostat 2": ["mirostat=2"],
}


def microseconds(logits: bytes, options: list[str]) -> float:
    command = [str(GGKIT.parent / "tests" / "support" / "sample"), "200", *options]
    return float(subprocess.run(command, input=logits, capture_output=True, check=True).stderr)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logits = np.random.default_rng(0).normal(0, 3, 150_000).astype(np.float32).tobytes()
    times = alternate({name: partial(microseconds, logits, options) for name, options in SETTINGS.items()}, 5)
    print(f"{processor()}; microseconds a token")
    for name, samples in times.items():
        print(f"{name:24} {summary(samples)}")


if __name__ == "__main__":
    main()
