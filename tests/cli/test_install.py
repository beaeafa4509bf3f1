"""The installed program and library, used from outside the checkout."""

import os
import shutil
import subprocess

import pytest
from support import BUILD, DATA, GGKIT, ROOT

pytestmark = pytest.mark.skipif(b"san_" in GGKIT.read_bytes(), reason="a sanitized build is not for installing")


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, errors="replace", stdin=subprocess.DEVNULL, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make(*words):
    """Installs what has been built as it is: other tests may be using it."""
    built = [f"--old-file={name}" for name in ["all", *(f"{BUILD}/libggkit.{kind}" for kind in ["a", "so"])]]
    output("make", "-C", ROOT, f"BUILD={BUILD}", *built, *words, env={**os.environ, "MAKEFLAGS": ""})


def test_install_use_and_uninstall(tmp_path):
    prefix = tmp_path / "prefix"
    make("install", f"PREFIX={prefix}")
    ggkit = prefix / "bin" / "ggkit"
    assert output(ggkit, "--version") == output(GGKIT, "--version")
    output(ggkit, "migrate", DATA / "legacy" / "small-ggjt1-q4_0.bin", "model.gguf", cwd=tmp_path)
    assert len(output(ggkit, "run", "model.gguf", "The", "-n", "8", "--ignore-eos", cwd=tmp_path)) > 8

    symbols = output("nm", "-D", "--defined-only", "--format=just-symbols", prefix / "lib" / "libggkit.so.0").split()
    assert "gk_model_load" in symbols and all(name.startswith("gk_") for name in symbols)
    symbols = output("nm", "-g", "--defined-only", "--format=just-symbols", prefix / "lib" / "libggkit.a").split()
    assert [name for name in symbols if not name.startswith(("gk_", "__"))] == []

    env = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib" / "pkgconfig")}
    flags = output("pkg-config", "--cflags", "--libs", "ggkit", env=env).split()
    output("cc", shutil.copy(ROOT / "examples" / "simple.c", tmp_path), *flags, "-o", "simple", cwd=tmp_path)
    assert output("./simple", "model.gguf", "The king", cwd=tmp_path).startswith("The king")

    includes = "".join(f"#include <{header.name}>\n" for header in (prefix / "include").iterdir())
    (tmp_path / "user.cpp").write_text(includes + "int main() { return gk_version()[0] != GK_VERSION[0]; }\n")
    output("c++", "-Wall", "-Wpedantic", "-Werror", "user.cpp", *flags, "-o", "user", cwd=tmp_path)
    output("./user", cwd=tmp_path)

    make("uninstall", f"PREFIX={prefix}")
    assert [path for path in prefix.rglob("*") if not path.is_dir()] == []


def test_destdir_stays_out_of_the_installed_files(tmp_path):
    make("install", "PREFIX=/usr", f"DESTDIR={tmp_path}/a stage")
    package = (tmp_path / "a stage/usr/lib/pkgconfig/ggkit.pc").read_text()
    assert package.startswith("prefix=/usr\n") and "stage" not in package and "rpath" not in package
    assert (tmp_path / "a stage/usr/share/man/man1/ggkit.1").read_text().startswith(".TH GGKIT 1")
