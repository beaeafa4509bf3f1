"""Records the answers of other programs: `python make.py LLAMA_BIN`, with the gguf package installed.

blocks.npz    random blocks of each type, and their values according to the gguf package
recipes.json  the types that llama-quantize (b9222) chooses for each made-up model
errors.json   its squared error on made-up weights, without and with an importance matrix
imatrix.*     llama-imatrix's two formats, for the tiny model on the project's licence
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent.parent / "support"))
import quantize_models as models  # noqa: E402
from support import ROOT, TENSOR_TYPES, TINY_MODEL, read_gguf  # noqa: E402


def llama(program, *args):
    command = [Path(sys.argv[1]) / f"llama-{program}", *map(str, args)]
    return subprocess.run(command, capture_output=True, errors="replace", check=True).stderr


def decode(type, data):
    return gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[type])


def blocks():
    random, arrays = np.random.RandomState(3), {}
    for type in [*models.BLOCK_TYPES, "BF16"]:
        _, block_len, block_bytes = TENSOR_TYPES[type]
        candidates = (random.bytes(block_bytes) for _ in range(10**6))
        finite = (block for block in candidates if np.isfinite(decode(type, block)).all())
        data = b"".join(next(finite) for _ in range(512 // block_len))
        arrays |= {type: np.frombuffer(data, np.uint8), f"{type} values": decode(type, data)}
    np.savez_compressed(HERE / "blocks.npz", **arrays)


def choices(*args):
    lines = re.findall(
        r"\] (\S+\.weight) .*type = *(\w+),.*?(?:\((\w+)\))?$", llama("quantize", "--dry-run", *args), re.M
    )
    return models.summarize({name: (new or old).upper() for name, old, new in lines})


def recipes(folder):
    lines = []
    for name, shape in models.OUTLINES.items():
        model = models.outline(**shape)
        path, imatrix = model.write(folder / "model.gguf"), models.even_importance(model).write(folder / "imatrix.gguf")
        for recipe in models.RECIPES:
            weighted = choices("--imatrix", imatrix, path, recipe)
            plain = None if recipe in models.CALIBRATED_RECIPES else choices(path, recipe)
            if plain:
                lines.append([name, recipe, False, plain])
            if weighted != plain:
                lines.append([name, recipe, True, weighted])
    (HERE / "recipes.json").write_text("[\n" + ",\n".join(map(json.dumps, lines)) + "\n]\n")


def errors(folder):
    model, sums = models.error_trial()
    path, imatrix = model.write(folder / "model.gguf"), models.importance_matrix(sums).write(folder / "imatrix.gguf")
    found = {}
    even = models.even_importance(model).write(folder / "even.gguf")
    for type in models.WRITTEN_TYPES:
        plain = ["--imatrix", even] if type in models.CODEBOOK_TYPES else []
        for key, options in [(type, plain), (f"{type} weighted", ["--imatrix", imatrix])]:
            rules = ["--tensor-type", f"blk={type}"]
            llama("quantize", *rules, *options, path, folder / "out.gguf", "Q8_0", 1)
            out = read_gguf(folder / "out.gguf").tensors
            found[key] = []
            for name, importance in sums.items():
                weights = models.floats(model.tensors[name])
                squares = (decode(type, out[name].data).reshape(weights.shape) - weights) ** 2
                found[key].append(float(f"{(squares * (importance if key != type else 1)).sum():.5g}"))
    (HERE / "errors.json").write_text("{\n" + ",\n".join(f'"{key}": {found[key]}' for key in found) + "\n}\n")


def importance_matrices():
    for format in ["gguf", "dat"]:
        output = HERE / f"imatrix.{format}"
        command = [Path(sys.argv[1]) / "llama-imatrix", "-m", TINY_MODEL, "-f", "LICENSE", "-c", "128", "-t", "1"]
        subprocess.run([*command, "--output-format", format, "-o", output], cwd=ROOT, capture_output=True, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, np.errstate(invalid="ignore"):
        blocks()
        errors(Path(scratch))
        importance_matrices()
        recipes(Path(scratch))
