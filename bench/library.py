"""The library against the gguf package at listing a model, and against cp and sync at copying one."""

import os
import sys
import tempfile
from pathlib import Path

from common import GGKIT, alternate, copy_and_sync, ratio, run, summary
from files import begin, generate, milliseconds

# The package's time is taken inside the process, so that starting Python does not count against it.
LIST_WITH_GGUF = """
import gguf, sys, time
start = time.perf_counter()
reader = gguf.GGUFReader(sys.argv[1])
listing = [(key, field.types) for key, field in reader.fields.items()] + [(t.name, t.shape) for t in reader.tensors]
print(time.perf_counter() - start)
"""


def main() -> None:
    args = begin(__doc__)
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        model, copy = generate(Path(name) / "model.gguf", 50, 425, 150_000, 4096), Path(name) / "copy.gguf"
        listers = {
            "examples/metadata": milliseconds(GGKIT.parent / "examples" / "metadata", model),
            "inspect": milliseconds(GGKIT, "inspect", model),
            "gguf": lambda: 1000 * float(run([sys.executable, "-c", LIST_WITH_GGUF, model]).stdout),
        }
        times = alternate(listers, args.rounds)
        for lister, samples in times.items():
            print(f"listing with {lister}: {summary(samples)} ms, {ratio(times['gguf'], samples):.0f} times as fast")

        peaks = []

        def rewrite() -> float:
            os.sync()
            timing = run([GGKIT.parent / "rekey", model, copy])
            peaks.append(timing.peak_mib)
            copy.unlink()
            return timing.seconds

        times = alternate({"ours": rewrite, "cp": lambda: copy_and_sync(model, copy).seconds}, args.rounds)
        print(
            f"copying {model.stat().st_size / 1e9:.1f} GB: {summary(times['ours'])} s in {max(peaks):.0f} MiB, ", end=""
        )
        print(f"cp and sync {summary(times['cp'])} s, ratio {ratio(times['ours'], times['cp']):.2f}")


if __name__ == "__main__":
    main()
