"""Files that each released format version wrote."""

import json
import shutil

import pytest
from support import ggkit, read_gguf


@pytest.fixture
def samples(shared, tmp_path):
    folders = [
        shutil.copytree(folder, tmp_path / folder.name, copy_function=shutil.copyfile)
        for folder in (shared / "released").iterdir()
    ]
    for folder in folders:
        folder.chmod(0o755)
    assert folders
    return folders


def test_released_files_open_whole(samples):
    for folder in samples:
        for path in sorted(folder.glob("*.gguf")):
            if "-of-" in path.name and "-00001-of-" not in path.name:
                continue
            [report] = json.loads(ggkit("verify", "--json", path).stdout)
            verdicts = {(finding["check"], finding["verdict"]) for finding in report["findings"]}
            assert ("hashes", "ok") in verdicts and not {"warning", "failed"} & {verdict for _, verdict in verdicts}
            ggkit("edit", path, "-o", folder / "copy", "--force")
            copy, original = read_gguf(folder / "copy"), read_gguf(path)
            assert all(copy.tensors[name] == tensor for name, tensor in original.tensors.items())
            assert all(
                copy.values[key] == value
                for key, value in original.values.items()
                if not key.startswith(("split.", "ggkit.padding"))
            )
            if original.values.get("general.type") != "imatrix":
                ggkit("run", path, "-p", "The", "-n", 4)


def test_a_released_recipe_and_matrix_give_their_types(samples):
    for folder in samples:
        options = ["--recipe", folder / "recipe.txt", "--imatrix", folder / "imatrix.gguf", "--allow-requantize"]
        ggkit("quantize", folder / "migrated.gguf", folder / "again.gguf", *options)
        again, mix = (read_gguf(folder / name).tensors for name in ("again.gguf", "mix.gguf"))
        assert {name: tensor.type for name, tensor in again.items()} == {
            name: tensor.type for name, tensor in mix.items()
        }
