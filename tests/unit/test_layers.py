"""The layout that docs/development.md describes."""

import re

from support import ROOT

LAYERS = "base format model text quantize convert migrate runtime calibrate api hub serve cli".split()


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


def literals(path):
    code = re.sub(r'"\s*\n\s*"', "", re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.S))
    return re.findall(r'"((?:[^"\\\n]|\\.)*)"', code)


def test_only_the_program_names_its_commands_and_flags():
    texts = [text for path in sources(*LAYERS[:-1]) for text in literals(path)]
    commands = "|".join(path.stem for path in sources("cli"))
    messages = [text for text in texts if " " in text and not text.startswith(("# ", "GGJT cannot carry"))]
    own = [re.sub(r"(ulimit|jq|iconv) -.*", "", text) for text in messages]
    assert [text for text in own if re.search(rf"ggkit ({commands})\b|(^|[ (`])--?[a-z]+\b", text)] == []
    advice = re.findall(r'\{"([^"]+)",\s+"', (ROOT / "cli/advice.c").read_text())
    assert len(advice) > 50 and [words for words in advice if not any(words in text for text in texts)] == []
