"""What must never happen to a user's files: an original replaced, damage hashed anew, parts of two models joined."""

import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from support import BUILD, DATA, GGKIT, TINY_MODEL, Tensor, ggkit, read_gguf, refusal

LEGACY = DATA / "legacy"
OLD = LEGACY / "small-ggjt1-q4_0.bin"
FAULTS = BUILD / "tests" / "faults.so"
needs_faults = pytest.mark.skipif(not FAULTS.exists(), reason="this build cannot have faults preloaded")
LONG_NAME = "general.name=" + "x" * 9000  # More than the room for edits, so the file is rewritten.


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def findings(path, check, status):
    [report] = json.loads(ggkit("verify", "--json", path, status=status).stdout)
    return [(finding["verdict"], finding["text"]) for finding in report["findings"] if finding["check"] == check]


@pytest.fixture
def model(tmp_path):
    ggkit("edit", TINY_MODEL, "-o", tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


@pytest.fixture
def twin(tmp_path):
    """A fine-tune of the model: the same table, and other weights in every matrix."""
    tuned = read_gguf(TINY_MODEL)
    for tensor in tuned.tensors.values():
        if len(tensor.shape) == 2:
            tensor.data = tensor.data[:5] + bytes([tensor.data[5] ^ 1]) + tensor.data[6:]
    ggkit("edit", tuned.write(tmp_path / "plain"), "-o", tmp_path / "twin.gguf")
    (tmp_path / "plain").unlink()
    return tmp_path / "twin.gguf"


# ---- Only an earlier output is replaced


def stale(path):
    return read_gguf(TINY_MODEL).write(path, version=2)


@pytest.mark.parametrize("force", [[], ["--force"]])
@pytest.mark.parametrize("name", ["b.bin", "b.gguf", "b"])
def test_a_second_operand_that_needs_upgrading_is_an_input(name, force, tmp_path):
    shutil.copy(OLD, tmp_path / "a.bin")
    second = stale(tmp_path / name) if name == "b.gguf" else shutil.copy(OLD, tmp_path / name)
    before = second.read_bytes()
    ggkit("migrate", "a.bin", name, *force, cwd=tmp_path)
    assert second.read_bytes() == before
    ggkit("verify", "a.gguf", "b.migrated.gguf" if name == "b.gguf" else "b.gguf", cwd=tmp_path)


def test_several_inputs_go_to_a_folder(tmp_path):
    [two_parts] = LEGACY.glob("*2parts.bin")
    (tmp_path / "broken.bin").write_text("<!DOCTYPE html>")
    report = ggkit(
        "migrate", OLD, two_parts, f"{two_parts}.1", "broken.bin", "-o", "new", "--json", cwd=tmp_path, status=1
    )
    assert [row["status"] for row in json.loads(report.stdout)] == ["upgraded", "upgraded", "failed"]
    assert set(contents(tmp_path / "new")) == {f"{OLD.stem}.gguf", f"{two_parts.stem}.gguf"}
    assert "is a folder" in refusal("migrate", OLD, two_parts, "-o", tmp_path / "one.gguf", status=2)
    assert "-o" in refusal("migrate", OLD, two_parts, (tmp_path / "empty").mkdir() or tmp_path / "empty")
    ggkit("migrate", shutil.copy(OLD, tmp_path / "a.bin"), "broken.bin", "--force", cwd=tmp_path, status=1)
    assert (tmp_path / "broken.bin").read_text() == "<!DOCTYPE html>"


ORIGINALS = {
    "old.bin": lambda path: shutil.copy(OLD, path),
    "old.gguf": lambda path: shutil.copy(OLD, path),
    "early.gguf": stale,
    "foreign.gguf": lambda path: shutil.copy(TINY_MODEL, path),
    "checkpoint.gguf": lambda path: shutil.copy(DATA / "convert/models/qwen2/model.safetensors", path),
    "README.md": lambda path: path.write_text("Notes"),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_force_spares_what_is_no_earlier_output(name, model, tmp_path):
    ORIGINALS[name](tmp_path / name)
    before = contents(tmp_path)
    commands = [
        ["quantize", model, name, "COPY"],
        ["convert", DATA / "convert/models/llama", name],
        ["export", "--format", "ggjt3", model, name],
    ]
    if name != "README.md":
        commands.append(["quantize", model, "COPY", "--dry-run", "--save-recipe", name])
    if name not in ["README.md", "foreign.gguf"]:
        commands += [["edit", model, "-o", name], ["migrate", OLD, "-o", name]]
    for command in commands:
        for force in [], ["--force"]:
            message = refusal(*command, *force, cwd=tmp_path)
            assert "not an earlier output" in message and "--force" not in message
    assert contents(tmp_path) == before


def test_force_replaces_earlier_outputs_and_a_gguf_named_with_o(model, tmp_path):
    for command in ["quantize", model, "q.gguf", "COPY"], ["export", "--format", "ggjt3", model, "q.bin"]:
        ggkit(*command, cwd=tmp_path)
        assert "--force" in refusal(*command, cwd=tmp_path)
        ggkit(*command, "--force", cwd=tmp_path)
    ggkit("migrate", OLD, "-o", shutil.copy(TINY_MODEL, tmp_path / "foreign.gguf"), "--force")
    assert "ggkit.migrate.source_file" in read_gguf(tmp_path / "foreign.gguf").values


@pytest.mark.parametrize("occupant", ["old.gguf", "foreign.gguf", "README.md", "another output"])
def test_a_folder_run_replaces_only_its_own_output(occupant, model, tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    shutil.copy(OLD, folder / "x.bin")
    ORIGINALS.get(occupant, lambda path: shutil.copy(model, path))(folder / "x.gguf")
    before = (folder / "x.gguf").read_bytes()
    assert "in the way" in ggkit("migrate", folder, "--force", status=1).stdout
    assert (folder / "x.gguf").read_bytes() == before


def test_already_done_looks_at_every_part(tmp_path):
    for part in LEGACY.glob("*2parts.bin*"):
        shutil.copy(part, tmp_path)
    ggkit("migrate", tmp_path)
    assert "1 already done" in ggkit("migrate", tmp_path).stdout
    [second] = tmp_path.glob("*.1")
    content = second.read_bytes()
    at = content.index(b"tok_embeddings.weight") + len("tok_embeddings.weight")
    patch(second, at, content[at + 40 : at + 20_040])  # Moves the rows up by one.
    assert "other later parts" in ggkit("migrate", tmp_path, status=1).stdout
    assert "1 upgraded" in ggkit("migrate", tmp_path, "--force").stdout
    assert "1 already done" in ggkit("migrate", tmp_path).stdout


def test_an_output_is_a_regular_file_or_absent(model, tmp_path):
    (tmp_path / "elsewhere.gguf").write_text("old")
    (tmp_path / "link.gguf").symlink_to("elsewhere.gguf")
    (tmp_path / "dangling.gguf").symlink_to("nowhere.gguf")
    os.mkfifo(tmp_path / "pipe.gguf")
    for name, kind in {"link.gguf": "symbolic link", "dangling.gguf": "symbolic link", "pipe.gguf": "pipe"}.items():
        assert kind in refusal("edit", model, "-o", tmp_path / name, "--force")
    assert (tmp_path / "link.gguf").is_symlink() and (tmp_path / "elsewhere.gguf").read_text() == "old"


def test_no_text_that_a_command_reads_is_replaced(model, tmp_path):
    texts = {"template": "{{ messages[0].content }}", "recipe": "ffn_up=q4_0\n", "text": "The king said so. " * 40}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    for command in [
        ["edit", model, "--chat-template-file", "template", "-o", "./template"],
        ["quantize", model, "./recipe", "COPY", "--recipe", "recipe"],
        ["quantize", model, "COPY", "--recipe", "recipe", "--save-recipe", "./recipe"],
        ["imatrix", model, "-f", "text", "-c", 16, "-o", "./text"],
        ["compare", model, model, "-f", "text", "-c", 16, "--plot", "./text"],
    ]:
        assert "same file" in refusal(*command, "--force", cwd=tmp_path)
    with open(tmp_path / "text") as text:
        assert "same file" in refusal("imatrix", model, "-f", "-", "-o", "text", "--force", cwd=tmp_path, stdin=text)
    assert "both" in refusal("quantize", model, "q.gguf", "COPY", "--save-recipe", "./Q.gguf", cwd=tmp_path, status=2)
    assert contents(tmp_path) == before


def test_a_name_in_another_letter_case_with_an_inode_of_its_own(model, tmp_path):
    """A copy with the same size and time is all that exFAT through FUSE shows of a second spelling."""
    source = model.rename(tmp_path / "Modèle.gguf")
    assert "same file" in refusal("edit", source, "-o", shutil.copy2(source, tmp_path / "MODÈLE.GGUF"), "--force")
    ggkit("edit", source, "-o", shutil.copy2(source, tmp_path / "other.gguf"), "--force")


@pytest.mark.parametrize("command", [["edit", "{}", "--set", LONG_NAME], ["migrate", OLD, "{}", "--force"]])
def test_a_rewrite_keeps_owner_mode_and_attributes(command, model):
    try:
        os.setxattr(model, "user.origin", b"kept")
    except (AttributeError, OSError):
        pytest.skip("no extended attributes here")
    if os.geteuid() == 0:
        os.chown(model, 1234, 4321)
    model.chmod(0o2640)
    before = model.stat()
    ggkit(*[model if word == "{}" else word for word in command])
    after = model.stat()
    assert after.st_ino != before.st_ino and os.getxattr(model, "user.origin") == b"kept"
    assert (after.st_uid, after.st_gid, after.st_mode) == (before.st_uid, before.st_gid, before.st_mode)


@pytest.mark.parametrize("tail", [b"s", b"signature" * 1000])
def test_trailing_bytes_are_kept_by_an_edit_and_announced_by_a_copy(tail, model, tmp_path):
    model.write_bytes(model.read_bytes() + tail)
    for change in "general.name=short", LONG_NAME:
        ggkit("edit", model, "--set", change)
        assert model.read_bytes().endswith(tail) and findings(model, "hashes", 0)[0][0] == "ok"
    for command in (
        ["edit", model, "-o", "a"],
        ["split", model, "b"],
        ["quantize", model, "c", "COPY"],
        ["migrate", model, "d"],
    ):
        result = ggkit(*command, cwd=tmp_path)
        assert f"{len(tail)} bytes follow" in result.stdout + result.stderr


@pytest.mark.parametrize("sizes", [(1, 1), (1, 20_000), (20_000, 20_000)])
def test_two_edits_at_once_both_apply_or_one_is_refused(sizes, model):
    original = model.read_bytes()
    for _ in range(15):
        model.write_bytes(original)
        edits = {
            key: subprocess.Popen(
                [GGKIT, "edit", model, "--set", f"{key}=string:{'x' * size}"],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            for key, size in zip("ab", sizes, strict=True)
        }
        applied = {key for key, edit in edits.items() if edit.wait() == 0}
        assert applied and applied == {"a", "b"} & set(read_gguf(model).values)


def test_a_reader_waits_for_its_lock(model):
    original = model.read_bytes()
    with open(model, "r+b", buffering=0) as editor:
        fcntl.flock(editor, fcntl.LOCK_EX)
        patch(model, 4, bytes(100))
        reader = subprocess.Popen([GGKIT, "inspect", model, "--get", "general.architecture"], stdout=subprocess.PIPE)
        time.sleep(0.3)
        assert reader.poll() is None
        editor.write(original)
    assert reader.communicate()[0] == b"llama\n"


# ---- Shards change as one


def split(source, folder, **options):
    return ggkit("split", source, folder / "o", "--split-max-tensors", 8, "--force", "-t", 1, **options)


@needs_faults
@pytest.mark.parametrize("mender", ["verify", "another output"])
@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("fault", ["kill", "write"])
def test_after_any_fault_the_shards_are_the_old_set_or_the_new(fault, nameless, mender, model, twin, tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    first = folder / "o-00001-of-00003.gguf"
    new = split(twin, folder) and contents(folder)
    old = split(model, folder) and contents(folder)
    env = {"LD_PRELOAD": str(FAULTS), "FAULT_MARK": str(tmp_path / "mark")} | (
        {} if nameless else {"FAULT_NO_TMPFILE": "1"}
    )
    magics = set()
    for number in itertools.count(22):  # The earlier calls write tensors.
        for name, content in old.items():
            (folder / name).write_bytes(content)
        (tmp_path / "mark").unlink(missing_ok=True)
        result = split(twin, folder, env=env | {"FAULT": f"{fault}:{number}"}, status=None)
        if not (tmp_path / "mark").exists():
            break
        assert result.returncode in [0, 1, -signal.SIGKILL]
        magics.add(first.read_bytes()[:4])
        # Other programs must never find a mix behind a first shard that they accept.
        assert first.read_bytes()[:4] != b"GGUF" or {name: contents(folder)[name] for name in old} in [old, new]
        if mender == "another output":
            ggkit("edit", model, "-o", folder / "other.gguf")
            (folder / "other.gguf").unlink()
            assert set(contents(folder)) == set(old)
        ggkit("verify", first)
        assert {name: contents(folder)[name] for name in old} in ([new] if result.returncode == 0 else [old, new])
    assert magics == {b"GGUF", b"GGUS"} and contents(folder) == new


def test_writers_and_readers_of_one_set_at_once(model, twin, tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    sets = [split(source, folder) and contents(folder) for source in (model, twin)]
    for _ in range(15):
        writers = [
            subprocess.Popen(
                [GGKIT, "split", source, folder / "o", "--split-max-tensors", "8", "--force"], stderr=subprocess.DEVNULL
            )
            for source in (model, twin)
        ]
        ggkit("verify", folder / "o-00001-of-00003.gguf")
        assert 0 in [writer.wait() for writer in writers] and contents(folder) in sets


def test_leftovers_go_but_not_the_file_of_a_live_writer(model, tmp_path):
    dead, live = tmp_path / ".ggkit-0123456789abcdef.partial", tmp_path / ".ggkit-fedcba9876543210.partial"
    dead.write_text("dead")
    with open(live, "w") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        ggkit("edit", model, "-o", tmp_path / "out.gguf")
    assert live.exists() and not dead.exists()


# ---- Damage gets no fresh hash


def damage(path, name="blk.1.ffn_up.weight"):
    patch(path, read_gguf(path).tensors[name].offset + 4, b"\x12\x34\x56")


MAKERS = {
    "copy": "quantize {} out COPY",
    "quantize": "quantize {} out Q8_0 --allow-requantize",
    "widen": "quantize {} out F16",
    "take": f"quantize {TINY_MODEL} out COPY --take ffn_up={{}}",
    "export": "export --format ggjt3 {} out",
    "migrate": "migrate {} out --eps 0.001",
    "edit": "edit {} -o out",
    "split": "split {} out",
    "imatrix": "imatrix {} -f text -c 16 -o out",
}


@pytest.mark.parametrize("maker", MAKERS)
def test_every_command_checks_stored_hashes(maker, model, tmp_path):
    (tmp_path / "text").write_text("The king said so. " * 40)
    damage(model)
    message = refusal(*[word.replace("{}", str(model)) for word in MAKERS[maker].split()], cwd=tmp_path)
    assert "model.gguf: tensor blk.1.ffn_up.weight does not match" in message
    assert not list(tmp_path.glob("out*"))


def test_a_damaged_importance_matrix_is_refused(model, tmp_path):
    (tmp_path / "text").write_text("The king said so. " * 40)
    ggkit("imatrix", model, "-f", "text", "-c", 16, cwd=tmp_path)
    damage(tmp_path / "imatrix.gguf", "blk.0.ffn_up.weight.in_sum2")
    assert "does not match" in refusal("quantize", model, "out", "COPY", "--imatrix", "imatrix.gguf", cwd=tmp_path)


def test_a_damaged_tensor_can_be_replaced_or_accepted(model, tmp_path):
    damage(model)
    ggkit("quantize", model, tmp_path / "mended", "--take", f"blk.1.ffn_up={TINY_MODEL}")
    assert read_gguf(tmp_path / "mended").tensors == read_gguf(TINY_MODEL).tensors
    ggkit("edit", model, "--remove", "ggkit.hash.xxh3", "-o", tmp_path / "accepted")
    assert read_gguf(tmp_path / "accepted").tensors == read_gguf(model).tensors


def test_changed_metadata_stays_visible_until_it_is_accepted(model, tmp_path):
    read_gguf(model).set("llama.context_length", 2049).write(model)
    for command in ["quantize", model, "new", "COPY"], ["edit", "new", "--set", "general.name=x"], ["split", "new"]:
        assert "metadata has changed" in ggkit(*command, cwd=tmp_path).stderr
    ggkit("merge", "new-00001-of-00001.gguf", "merged", cwd=tmp_path)
    assert [verdict for verdict, _ in findings(tmp_path / "merged", "hashes", 0)] == ["ok", "warning"]
    ggkit("edit", "merged", "--remove", "ggkit.hash.metadata", "-o", "accepted", cwd=tmp_path)
    assert [verdict for verdict, _ in findings(tmp_path / "accepted", "hashes", 0)] == ["ok"]


def test_a_changed_table_is_not_hashed_anew_in_silence(model, tmp_path):
    changed = read_gguf(model)
    changed.tensors["output.weight"].type = "IQ4_NL"
    assert "unchecked" in ggkit("edit", changed.write(model), "-o", tmp_path / "out").stderr


@pytest.mark.parametrize("maker", ["copy", "quantize", "widen", "export", "migrate"])
@pytest.mark.parametrize("value", [b"\x00\x7e", b"\x00\x7c"], ids=["NaN", "infinity"])
def test_no_model_is_made_from_a_weight_that_is_no_number(maker, value, tmp_path):
    source = shutil.copy(TINY_MODEL, tmp_path / "source.gguf")
    patch(source, read_gguf(source).tensors["blk.1.ffn_up.weight"].offset + 18 * 4 * 7, value)
    message = refusal(*[word.replace("{}", str(source)) for word in MAKERS[maker].split()], cwd=tmp_path)
    assert "row 7" in message and ("NaN" in message or "infinit" in message) and not (tmp_path / "out").exists()


def test_verify_reports_zeros(tmp_path):
    spoiled = read_gguf(TINY_MODEL)
    up, down = spoiled.tensors["blk.0.ffn_up.weight"], spoiled.tensors["blk.1.ffn_down.weight"]
    up.data = (bytes(2) + b"\x88" * 16) * (len(up.data) // 18)  # As a quantizer writes zeros.
    down.data = down.data[: len(down.data) // 2] + bytes(len(down.data) // 2)
    found = findings(spoiled.write(tmp_path / "zeros"), "values", 1)
    assert [(verdict, text.split(";")[0]) for verdict, text in found] == [
        ("failed", "tensor blk.0.ffn_up.weight is all zeros"),
        ("warning", "tensor blk.1.ffn_down.weight has only zeros in 64 of its 128 rows"),
    ]
    assert [verdict for verdict, _ in findings(TINY_MODEL, "values", 0)] == ["ok"]


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("llama.context_length=0", "out of its range"),
        ("llama.rope.freq_base=f32:-1", "out of its range"),
        ("llama.attention.layer_norm_rms_epsilon=-1e-5", "out of its range"),
        ("llama.context_length=u64:4096", "only as u32"),
        ("general.name=u32:7", "only as string"),
        ("tokenizer.ggml.eos_token_id=u32:768", "no token"),
        ("tokenizer.ggml.tokens=string:a", "a list"),
        ("general.name=caf\udce9", "UTF-8"),
        ("a b=u32:1", "without spaces"),
        ("llama.block_count=3", "would not load"),
        ("llama.attention.head_count=3", "would not load"),
        ("general.sampling.top_p=f32:7", "out of its range"),
        ("general.sampling.temp=string:hot", "general.sampling.temp"),
        ("general.architecture=lama", "no keys for"),
    ],
)
def test_edit_checks_the_values_that_it_sets(assignment, cause, model):
    before = model.read_bytes()
    assert cause in refusal("edit", model, "--set", assignment, status=2)
    assert model.read_bytes() == before
    output = model.with_name("out.gguf")
    assert cause in refusal("quantize", model, output, "copy", "--override-kv", assignment, status=2)
    assert not output.exists()


# ---- Parts belong together


def without_ids(shards):
    """As format version 1 wrote them."""
    for shard in shards:
        content = read_gguf(shard)
        del content.values["ggkit.hash.set"]
        content.write(shard)


@pytest.fixture
def two_sets(model, twin, tmp_path):
    for source in model, twin:
        ggkit("split", source, "--split-max-tensors", 8)
    return [sorted(tmp_path.glob(f"{name}-0*")) for name in ("model", "twin")]


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("index", range(3))
def test_loading_names_a_foreign_shard(index, marked, two_sets, tmp_path):
    ours, theirs = two_sets
    if not marked:
        without_ids(theirs)
    theirs[index].replace(ours[index])
    for command in ["run", ours[0], "-p", "a"], ["inspect", ours[0]], ["merge", ours[0], tmp_path / "out"]:
        assert f"{ours[index].name}: this shard is of another model" in refusal(*command)
    (tmp_path / "all").write_bytes(b"".join(path.read_bytes() for path in ours))
    assert "of another model" in refusal("merge", tmp_path / "all", tmp_path / "out")


def test_sets_without_ids_are_checked_as_far_as_they_can_be(two_sets, tmp_path):
    ours, theirs = two_sets
    without_ids(ours + theirs)
    ggkit("verify", ours[0])
    theirs[1].replace(ours[1])
    assert f"{ours[1].name}: tensor" in refusal("merge", ours[0], tmp_path / "out")
    widened = read_gguf(ours[2])
    name, tensor = next((name, tensor) for name, tensor in widened.tensors.items() if tensor.type == "Q4_0")
    widened.tensors[name] = Tensor("Q8_0", tensor.shape, bytes(len(tensor.data) // 18 * 34))
    widened.write(ours[2])
    assert "do not hold the tensors" in refusal("run", ours[0], "-p", "a")


def test_our_shards_split_again_by_llama_cpp_still_load(llama, two_sets, tmp_path):
    def peer(program, *args):
        subprocess.run([llama / program, *args], capture_output=True, check=True, cwd=tmp_path)

    first = two_sets[0][0]
    peer("llama-gguf-split", "--merge", first, "whole.gguf")
    peer("llama-gguf-split", "--split-max-tensors", "9", "whole.gguf", "again")
    peer("llama-quantize", "--allow-requantize", "--keep-split", first, "wider.gguf", "Q8_0", "1")
    ggkit("verify", "again-00001-of-00003.gguf", "wider-00001-of-00003.gguf", cwd=tmp_path)


def test_an_old_part_saved_twice(tmp_path):
    [first] = LEGACY.glob("*2parts.bin")
    shutil.copy(first, tmp_path / "x.bin")
    shutil.copy(first, tmp_path / "x.bin.1")
    assert "x.bin.1: it holds the same weights as x.bin" in refusal("migrate", tmp_path / "x.bin")


def test_byte_parts_of_two_models_or_saved_twice(model, twin, tmp_path):
    ours, theirs = model.read_bytes(), twin.read_bytes()
    half = len(ours) // 2
    (tmp_path / "m.gguf.part1of2").write_bytes(ours[:half])
    for second, cause in (theirs[half:], "of another model"), (ours[:half], "saved twice"):
        (tmp_path / "m.gguf.part2of2").write_bytes(second)
        message = refusal("merge", tmp_path / "m.gguf.part1of2")
        assert "part2of2: " in message and cause in message and not (tmp_path / "m.gguf").exists()
