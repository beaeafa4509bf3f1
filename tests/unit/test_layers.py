"""The layout that docs/development.md describes."""

import re

from support import ROOT

LAYERS = "base format model text quantize convert migrate runtime calibrate api hub cli".split()


def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]


def test_a_folder_includes_only_those_before_it():
    includes = [
        (path.relative_to(ROOT), included)
        for path in sources(*LAYERS)
        for included in re.findall(r'#include "(\w+)/', path.read_text())
        if (ROOT / included).is_dir()
    ]
    assert len(includes) > 500
    assert [(path, other) for path, other in includes if other not in LAYERS[: LAYERS.index(path.parts[0]) + 1]] == []


def test_every_folder_of_code_has_its_place():
    assert {path.parent.name for path in ROOT.glob("*/*.c")} - {"bench", "examples"} <= set(LAYERS)
