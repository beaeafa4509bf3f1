"""The fuzzers' seeds, and the inputs with which they once broke something, in whatever build is being tested."""

import subprocess

from fuzz.seeds import make_seeds, models, old_files
from support import BUILD, DATA, ROOT, ggkit


def replay(target, scratch, inputs):
    command = [BUILD / "tests" / "fuzz-replay", target, scratch, *inputs]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, errors="replace", timeout=120)
    assert result.returncode == 0, f"{target}: {result.stderr}"


def test_seeds_and_past_findings_do_no_harm(tmp_path):
    for target, seeds in make_seeds(tmp_path / "scratch").items():
        inputs = [tmp_path / f"{target}-{number}" for number in range(len(seeds))]
        for path, content in zip(inputs, seeds, strict=True):
            path.write_bytes(content)
        replay(target, tmp_path / "scratch", inputs + sorted((DATA / "fuzz" / target).glob("*")))


def test_seeds_are_valid_so_that_fuzzing_gets_past_the_header(tmp_path):
    for content in models():
        (tmp_path / "model").write_bytes(content)
        ggkit("bench", "-m", tmp_path / "model", "-p", 1, "-n", 0, "-r", 1)
    for content in old_files():
        (tmp_path / "old").write_bytes(content)
        ggkit("migrate", tmp_path / "old", tmp_path / "new", "--force")
