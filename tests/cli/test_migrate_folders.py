"""ggkit migrate on folders and on files in gzip."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from old_files import EXPECTED, LEGACY, migrate, small_llama, tensors_sha256
from support import DATA, ggkit, read_gguf, refusal

TWO_PARTS = "small-ggml-q4_0-2parts.bin"
GQA = "gqa-ggjt3-q4_0.bin"


def statuses(*args, status):
    return {Path(item["input"]).name: item["status"] for item in json.loads(ggkit(*args, status=status).stdout)}


def test_folder(tmp_path):
    (tmp_path / "7B").mkdir()
    for name in (TWO_PARTS, TWO_PARTS + ".1", "small-ggla.bin", "eval.txt"):
        shutil.copy(LEGACY / name, tmp_path / "7B")
    whole = small_llama()[0].write(tmp_path / "whole.bin")
    (tmp_path / "cut.bin").write_bytes(whole.read_bytes()[:-1])
    before = sorted(tmp_path.rglob("*"))

    def expected(status):
        return {TWO_PARTS: status, "small-ggla.bin": "skipped", "cut.bin": "failed", "whole.bin": status}

    assert statuses("migrate", tmp_path, "--json", "--dry-run", status=1) == expected("planned")
    assert sorted(tmp_path.rglob("*")) == before
    assert ggkit("migrate", tmp_path, status=1).stdout.endswith(
        "2 upgraded, 1 skipped, 1 failed\nnot listed: 1 later part of a model, 1 file that is no model\n"
    )
    assert statuses("migrate", tmp_path, "--json", status=1) == expected("done")
    assert statuses("migrate", tmp_path, "--json", "--force", status=1) == expected("upgraded")
    ggkit("migrate", tmp_path / "7B", tmp_path / "new" / "place")
    assert [path.name for path in (tmp_path / "new" / "place").iterdir()] == ["small-ggml-q4_0-2parts.gguf"]


def test_folder_never_replaces_another_model(tmp_path):
    small_llama()[0].write(tmp_path / "model.bin")
    other = Path(shutil.copy(LEGACY / "gqa-q4_0_4_8.gguf", tmp_path / "model.gguf"))
    found = statuses("migrate", tmp_path, "--json", "--force", status=1)
    assert found == {"model.bin": "failed", "model.gguf": "upgraded"}
    assert other.read_bytes() == (LEGACY / "gqa-q4_0_4_8.gguf").read_bytes()


def test_folder_tells_fine_tunes_of_one_name_and_size_apart(tmp_path):
    old, _ = small_llama()
    source = old.write(tmp_path / "model.bin")
    ggkit("migrate", tmp_path)
    first = (tmp_path / "model.gguf").read_bytes()
    old.records["layers.0.attention.wv.weight"] = old.records["layers.0.attention.wk.weight"]
    old.write(source)
    for flags in ([], ["--force"]):
        assert statuses("migrate", tmp_path, "--json", *flags, status=1)["model.bin"] == "failed"
    assert (tmp_path / "model.gguf").read_bytes() == first


def pack(name, folder):
    (folder / f"{name}.gz").write_bytes(gzip.compress((LEGACY / name).read_bytes(), 1))
    return folder / f"{name}.gz"


def test_every_file_gets_a_row_or_a_count(tmp_path):
    folder, elsewhere = tmp_path / "models", tmp_path / "elsewhere"
    for place in (folder / ".hidden", elsewhere):
        place.mkdir(parents=True)
        shutil.copy(LEGACY / GQA, place)
    (folder / "linked").symlink_to(elsewhere)
    (folder / "dangling").symlink_to("nowhere")
    shutil.copy(LEGACY / GQA, folder / ".quiet.bin")
    shutil.copy(DATA / "convert/models/llama/model.safetensors", folder)
    shutil.make_archive(folder / "old", "gztar", elsewhere)
    shutil.make_archive(folder / "old", "zip", elsewhere)
    (folder / "._model.bin").write_bytes(b"\0\5\26\7")
    pack(GQA, folder)
    result = ggkit("migrate", folder, "--json")
    rows = {Path(row["input"]).name: row.get("error", row["status"]) for row in json.loads(result.stdout)}
    reasons = {
        ".hidden": "hidden folder",
        ".quiet.bin": "hidden file",
        "linked": "link to a folder",
        "dangling": "link",
    }
    reasons |= {"model.safetensors": "convert", "old.tar.gz": "gzip", "old.zip": "zip", f"{GQA}.gz": "upgraded"}
    assert rows.keys() == reasons.keys() and all(reasons[name] in rows[name] for name in rows)
    assert "1 file that is no model" in result.stderr
    assert "1 earlier output" in ggkit("migrate", folder).stdout
    assert statuses("migrate", folder / ".hidden", folder / "linked", "--json", status=0) == {GQA: "upgraded"}
    (folder / f"{GQA}.gz").unlink()
    (folder / GQA).with_suffix(".gguf").unlink()
    assert "old.zip" in ggkit("migrate", folder, status=1).stdout


@pytest.mark.parametrize("name", [GQA, TWO_PARTS, "gqa-q4_0_4_8.gguf"])
def test_gzip(name, tmp_path):
    sources = [pack(part.name, tmp_path) for part in sorted(LEGACY.glob(f"{name}*"))]
    ggkit("migrate", *sources)
    output = (tmp_path / name).with_suffix(".gguf")
    assert tensors_sha256(read_gguf(output)) == EXPECTED[name]["tensors_sha256"]
    assert sorted(tmp_path.iterdir()) == sorted([*sources, output])
    assert statuses("migrate", tmp_path, "--json", status=0) == {sources[0].name: "done"}
    assert "input" in refusal("migrate", sources[0], "-o", sources[-1], "--force", status=None)


@pytest.mark.parametrize("damage, cause", [(lambda b: b[:-20], "cut short"), (lambda b: b[:-8] + bytes(8), "damaged")])
def test_damaged_gzip(damage, cause, tmp_path):
    source = pack(GQA, tmp_path)
    source.write_bytes(damage(source.read_bytes()))
    assert cause in refusal("migrate", source) and list(tmp_path.iterdir()) == [source]


def test_an_archive_of_several_files_gets_advice_that_works(tmp_path):
    message = refusal("migrate", shutil.make_archive(tmp_path / "old", "gztar", DATA / "text"))
    assert "unpack it with tar" in message and "ggkit migrate" not in message


def test_no_room_for_a_scratch_file(tmp_path):
    message = refusal("migrate", pack(GQA, tmp_path), tmp_path / "absent/out.gguf")
    assert f"a scratch file in {tmp_path}/absent: " in message


def test_a_second_download_is_no_later_part(tmp_path):
    sources = [shutil.copy(LEGACY / GQA, tmp_path / "m.bin"), small_llama()[0].write(tmp_path / "m.bin.1")]
    for inputs, status in (sources, "upgraded"), ([tmp_path], "done"):
        assert statuses("migrate", *inputs, "--json", status=0) == {"m.bin": status, "m.bin.1": status}


def test_new_flags_edit_a_finished_folder(tmp_path):
    output = Path(shutil.copy(LEGACY / GQA, tmp_path)).with_suffix(".gguf")
    ggkit("migrate", tmp_path)
    ggkit("edit", output, "--set", "general.name=Mine")
    before, inode = output.read_bytes(), output.stat().st_ino
    flags = ["--rope-freq-scale", 0.25, "--chat-template", "alpaca", "--json"]
    assert statuses("migrate", tmp_path, *flags, "--dry-run", status=0) == {GQA: "planned"}
    assert output.read_bytes() == before
    assert statuses("migrate", tmp_path, *flags, status=0) == {GQA: "edited"}
    assert statuses("migrate", tmp_path, *flags, status=0) == {GQA: "done"}
    values = read_gguf(output).values
    assert (values["llama.rope.scaling.factor"], values["llama.context_length"]) == (4, 8192)
    assert values["general.name"] == "Mine" and "### Instruction" in values["tokenizer.chat_template"]
    assert not any("RoPE scale" in line for line in values["ggkit.migrate.measurements"])
    ggkit("migrate", tmp_path, "-c", 3000)
    ggkit("migrate", tmp_path, "--rope-freq-scale", 0.5)
    values = read_gguf(output).values
    assert (values["llama.rope.scaling.factor"], values["llama.context_length"]) == (2, 3000)
    assert output.stat().st_ino == inode
    ggkit("verify", output)


def test_another_width_keeps_the_settings(tmp_path):
    output = small_llama("ggjt1", "Q4_2", 1)[0].write(tmp_path / "model.bin").with_suffix(".gguf")
    ggkit("migrate", tmp_path, "--rope-freq-scale", 0.5, "--eps", 1e-3, "--chat-template", "vicuna")
    ggkit("edit", output, "--set", "general.name=Mine", "--set", "general.license=string:mit")
    before = read_gguf(output).values
    assert statuses("migrate", tmp_path, "--widen", "f32", "-c", 999, "--json", status=0) == {"model.bin": "upgraded"}
    after = read_gguf(output).values
    changed = {key for key in before | after if before.get(key) != after.get(key) and not key.startswith("ggkit.")}
    assert changed == {"llama.context_length", "general.file_type"} and after["llama.context_length"] == 999
    assert not any(line.startswith(("eps", "RoPE scale", "context")) for line in after["ggkit.migrate.assumptions"])
    ggkit("verify", output)


def test_another_width_makes_it_again(tmp_path):
    source = small_llama("ggjt1", "Q4_2", 1)[0].write(tmp_path / "model.bin")
    assert "warning: it predicts no English text" in ggkit("migrate", tmp_path).stdout.splitlines()[-2]
    for expected in ("upgraded", "done"):
        assert statuses("migrate", tmp_path, "--widen", "f32", "--json", status=0) == {"model.bin": expected}
    assert read_gguf(tmp_path / "model.gguf").tensors == migrate(source, tmp_path, "--widen", "f32")[0].tensors
