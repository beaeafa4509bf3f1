"""Runs each C test program, so that one command gives one count."""

import subprocess

import pytest
from support import BUILD, ROOT


@pytest.mark.parametrize("name", sorted(source.stem for source in (ROOT / "tests" / "unit").glob("*.c")))
def test_c_program(name):
    result = subprocess.run([BUILD / "tests" / name], cwd=ROOT, capture_output=True, errors="replace", timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
