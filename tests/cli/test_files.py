"""verify, hash, edit, split and merge."""

import json
import os
import random
import subprocess

import numpy as np
import pytest
from support import DATA, GGKIT, TENSOR_TYPES, TINY_MODEL, Gguf, Tensor, ggkit, read_gguf, refusal


@pytest.fixture
def model(tmp_path):
    """The tiny model as ggkit writes it, with hashes and room for edits."""
    ggkit("edit", TINY_MODEL, "-o", tmp_path / "my model.gguf")
    return tmp_path / "my model.gguf"


def findings(path, check, status=None):
    [report] = json.loads(ggkit("verify", "--json", path, status=status).stdout)
    return [finding for finding in report["findings"] if finding["check"] == check]


def verdicts(path, check, status=None):
    return [finding["verdict"] for finding in findings(path, check, status)]


def flip(path, offset, bit=0):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << bit
    path.write_bytes(content)


def test_verify_names_the_tensor_of_each_of_1000_flipped_bits(tmp_path):
    rng = random.Random(1)
    tensors = {f"t{i}": Tensor("Q8_0", (32, rows), rng.randbytes(34 * rows)) for i, rows in enumerate([1, 7, 40, 300])}
    ggkit("edit", Gguf(tensors=tensors).write(tmp_path / "plain"), "-o", tmp_path / "good")
    tensors, good = read_gguf(tmp_path / "good").tensors, (tmp_path / "good").read_bytes()
    damaged = {tmp_path / str(number): rng.choice(list(tensors)) for number in range(1000)}
    for path, name in damaged.items():
        path.write_bytes(good)
        flip(path, tensors[name].offset + rng.randrange(len(tensors[name].data)), rng.randrange(8))
    reports = json.loads(ggkit("verify", "--json", "-t", 1, *damaged, status=1).stdout)
    named = [[f.get("tensor") for f in report["findings"] if f["check"] == "hashes"] for report in reports]
    assert named == [[name] for name in damaged.values()]


def test_stale_hashes_are_not_damage(model):
    assert verdicts(model, "hashes", 0) == ["ok"]
    changed = read_gguf(model)
    changed.set("general.name", "edited elsewhere").write(model)
    assert verdicts(model, "hashes", 0) == ["ok", "warning"]
    changed.tensors["output.weight"] = Tensor("F16", (128, 768), b"\x11" * (2 * 128 * 768))
    assert "stale" in findings(changed.write(model), "hashes", 0)[0]["text"]


def test_damage_never_gets_a_fresh_hash(model, tmp_path):
    flip(model, read_gguf(model).tensors["output.weight"].offset + 5)
    assert "output.weight does not match" in refusal("split", model)
    ggkit("edit", model, "--set", "general.name=" + "long" * 3000)
    assert verdicts(model, "hashes", 1) == ["failed"]
    ggkit("edit", model, "--remove", "ggkit.hash.xxh3")
    ggkit("split", model)


# Where a block of each type has its last float field, from the format's definition.
FLOAT_OFFSETS = {"F32": 2, "F16": 0, "BF16": 0, "Q4_0": 0, "Q4_1": 2, "Q5_0": 0, "Q5_1": 2, "Q8_0": 0, "Q2_K": 82}
FLOAT_OFFSETS |= {"Q3_K": 108, "Q4_K": 2, "Q5_K": 2, "Q6_K": 208, "IQ4_NL": 0, "IQ4_XS": 0}


def test_non_finite_weights_are_found_in_every_type(tmp_path):
    file = Gguf()
    for type, offset in FLOAT_OFFSETS.items():
        _, block_len, block_bytes = TENSOR_TYPES[type]
        data = bytearray(b"\x7b" * (3 * 512 // block_len * block_bytes))
        file.tensors[f"good {type}"] = Tensor(type, (512, 3), bytes(data))
        data[len(data) - block_bytes + offset : len(data) - block_bytes + offset + 2] = b"\xff\xff"
        file.tensors[type] = Tensor(type, (512, 3), bytes(data))
    found = findings(file.write(tmp_path / "file"), "values", 1)
    assert [finding["tensor"] for finding in found] == list(FLOAT_OFFSETS)
    assert all("row 2" in finding["text"] for finding in found)


def duplicate_token(model):
    model.values["tokenizer.ggml.tokens"][500] = model.values["tokenizer.ggml.tokens"][400]


FAULTS = {
    "blk.1.ffn_up.weight is missing": ("model", lambda m: m.tensors.pop("blk.1.ffn_up.weight")),
    "call for [128, 400]": ("model", lambda m: m.set("llama.feed_forward_length", 400)),
    "u64 instead of u32": ("model", lambda m: m.set("llama.block_count", 2, "u64")),
    "has no place": ("model", lambda m: m.set("llama.block_count", 1)),
    "tokens 400 and 500": ("tokenizer", duplicate_token),
    "one entry for each token": ("tokenizer", lambda m: m.set("tokenizer.ggml.scores", [0.0])),
    "array of arrays": ("llama.cpp", lambda m: m.set("extra", [[1]], "u8[][]")),
    "general.alignment": ("llama.cpp", lambda m: m.set("general.alignment", 32, "u64")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_names_faults(fault, tmp_path):
    check, spoil = FAULTS[fault]
    spoiled = read_gguf(TINY_MODEL)
    spoil(spoiled)
    [finding] = findings(spoiled.write(tmp_path / "file"), check, 1)
    assert finding["verdict"] == "failed" and fault in finding["text"]


@pytest.mark.parametrize("fault", FAULTS)
def test_llama_cpp_refuses_those_faults_too(fault, llama, tmp_path):
    spoiled = read_gguf(TINY_MODEL)
    FAULTS[fault][1](spoiled)
    command = [
        llama / "llama-bench",
        "-m",
        spoiled.write(tmp_path / "file"),
        "-p",
        "1",
        "-n",
        "0",
        "-r",
        "1",
        "-t",
        "1",
    ]
    assert subprocess.run(command, capture_output=True).returncode != 0


def test_hash_gives_the_known_answers_of_llama_gguf_hash(tmp_path):
    rows = {"a": [0, 1, 2], "b": [1] * 5}
    tensors = {name: Tensor("F32", (len(row),), np.array(row, "f4").tobytes()) for name, row in rows.items()}
    Gguf(tensors=tensors).write(tmp_path / "f")
    assert ggkit("hash", "f", cwd=tmp_path).stdout.splitlines() == [
        "xxh64     bf1734dcdd8b808d  f:a",
        "xxh64     7081a5a34fc20dfd  f:b",
        "xxh64     fa4cf7a5ed2b4d4f  f",
    ]


def test_edit_in_place_keeps_types_and_data(model):
    before, stat = read_gguf(model), model.stat()
    changes = ["--set", "llama.context_length=512", "--set", "new=I8:-3", "--set", "general.name=a=b:c"]
    result = ggkit("edit", model, *changes, "--remove", "general.file_type")
    assert "llama.context_length\n  before: 2048 (u32)\n  after:  512 (u32)\n" in result.stdout and not result.stderr
    after = read_gguf(model)
    assert [(after.values[key], after.types[key]) for key in ["llama.context_length", "new", "general.name"]] == [
        (512, "u32"),
        (-3, "i8"),
        ("a=b:c", "string"),
    ]
    assert "general.file_type" not in after.values and after.tensors == before.tensors
    assert (model.stat().st_ino, model.stat().st_size) == (stat.st_ino, stat.st_size)
    assert verdicts(model, "hashes", 0) == ["ok"]


def test_edit_at_every_size_around_the_end_of_the_room(model):
    original, tensors = model.read_bytes(), read_gguf(model).tensors
    rewritten = []
    for size in range(8180, 8280, 7):
        model.write_bytes(original)
        rewritten.append("rewritten" in ggkit("edit", model, "--set", "general.name=" + "x" * size).stderr)
        after = read_gguf(model)
        assert len(after.values["general.name"]) == size and after.tensors == tensors
    assert not rewritten[0] and rewritten[-1]


def test_a_rewrite_goes_through_a_link_and_keeps_the_mode(model, tmp_path):
    model.chmod(0o640)
    (tmp_path / "link").symlink_to(model)
    ggkit("edit", tmp_path / "link", "--set", "general.name=" + "x" * 9000)
    assert (tmp_path / "link").is_symlink() and model.stat().st_mode & 0o777 == 0o640
    assert len(read_gguf(model).values["general.name"]) == 9000


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--set", "llama.context_length=-1", "not a value of type u32"),
        ("--set", "llama.context_length=4294967296", "not a value of type u32"),
        ("--set", "a=i64:9223372036854775808", "not a value of type i64"),
        ("--set", "a=f32:1e39", "not a value of type f32"),
        ("--set", "llama.contxt_length=1", "KEY=TYPE:VALUE"),
        ("--set", "tokenizer.ggml.tokens=a", "array"),
        ("--set", "general.alignment=u32:64", "layout"),
        ("--pre-tokenizer", "nonesuch", "llama-bpe"),
    ],
)
def test_a_bad_edit_changes_nothing(option, value, cause, model):
    before = model.read_bytes()
    assert cause in refusal("edit", model, "--set", "general.name=x", option, value, status=2)
    assert model.read_bytes() == before


def test_edit_warns_when_a_removal_breaks_the_model(model):
    assert "does not load" in ggkit("edit", model, "--remove", "llama.block_count").stderr


def test_a_template_saved_on_windows(model, tmp_path):
    (tmp_path / "template").write_bytes(b"\xef\xbb\xbf{{ a }}\r\n{{ b }}\r\n")
    ggkit("edit", model, "--chat-template-file", tmp_path / "template", "--pre-tokenizer", "Qwen2")
    values = read_gguf(model).values
    assert (values["tokenizer.chat_template"], values["tokenizer.ggml.pre"]) == ("{{ a }}\n{{ b }}\n", "qwen2")


def test_edit_checks_a_template(model, tmp_path):
    def edit(text, **options):
        (tmp_path / "template").write_text(text)
        return ggkit("edit", model, "--chat-template-file", tmp_path / "template", **options).stderr

    assert "JSON" in edit('{\n "chat_template": "{{ messages }}"\n}', status=1)
    assert "no {{" in edit("Not found", status=1)
    assert "note: " in edit("{% if messages %}") and edit("{{ messages[0].content }}") == ""
    ggkit("edit", model, "--chat-template", "chatml")
    assert "<|im_start|>" in read_gguf(model).values["tokenizer.chat_template"]


def test_a_model_in_use_is_not_edited_under_its_reader(model):
    command, before = [GGKIT, "run", model, "-if", "-t", "1"], model.read_bytes()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as reader:
        assert reader.stderr.readline().startswith(b"model:")
        assert "using it" in refusal("edit", model, "--set", "general.name=longer")
        assert model.read_bytes() == before
        reader.communicate()
    assert not ggkit("edit", model, "--set", "general.name=longer", "--tokenizer-from", model).stderr


@pytest.mark.parametrize("version", [1, 2])
def test_an_edit_leaves_an_early_file_for_migrate_to_complete(version, tmp_path):
    path = read_gguf(TINY_MODEL).write(tmp_path / "early", version=version)
    assert "no key" in refusal("inspect", path, "--get", "tokenizer.ggml.bos_token_id")
    for name in ["rewritten" * 9, "in place"]:
        ggkit("edit", path, "--set", f"general.name={name}")
    ggkit("migrate", path, tmp_path / "new")
    values = read_gguf(tmp_path / "new").values
    assert (values["general.name"], values["tokenizer.ggml.bos_token_id"]) == ("in place", 1)


@pytest.mark.parametrize("width", [64, 256])
def test_k_quants_of_64_weights_are_not_taken_for_todays(width, tmp_path):
    data = random.Random(1).randbytes(width // 64 * 8 * 24)
    path = Gguf(tensors={name: Tensor("Q2_K", (width, 8), data) for name in "ab"}).write(tmp_path / "old")
    found = json.loads(ggkit("inspect", "--json", path).stdout)
    assert found["upgrade"] and [tensor["bytes"] for tensor in found["tensors"]] == [len(data)] * 2
    assert verdicts(path, "llama.cpp") == ["failed"]
    assert "ggkit migrate" in refusal("split", path) and "ggkit migrate" in refusal(
        "edit", path, "-o", tmp_path / "new"
    )
    ggkit("edit", path, "--set", "general.name=string:" + "long" * 99)
    assert path.read_bytes().endswith(data + data)


def test_verify_notices_bytes_after_the_last_tensor(model):
    model.write_bytes(model.read_bytes() + bytes(1000))
    assert findings(model, "structure", 0)[-1]["text"].startswith("1000 bytes follow")


def test_tokenizer_from(model, tmp_path):
    folder = DATA / "convert" / "tokenizers" / "byte-level"
    ggkit("edit", model, "--tokenizer-from", folder)
    values = read_gguf(model).values
    vocab = json.loads((folder / "vocab.json").read_text())
    assert values["tokenizer.ggml.model"] == "gpt2" and "tokenizer.ggml.scores" not in values
    assert [values["tokenizer.ggml.tokens"][id] for id in vocab.values()] == list(vocab)
    assert len(values["tokenizer.ggml.tokens"]) == 768

    ggkit("edit", model, "--tokenizer-from", TINY_MODEL)
    assert read_gguf(model).values["tokenizer.ggml.tokens"] == read_gguf(TINY_MODEL).values["tokenizer.ggml.tokens"]
    short = Gguf().set("tokenizer.ggml.model", "llama", "string").set("tokenizer.ggml.tokens", ["a"], "string[]")
    assert "has 1 tokens" in refusal("edit", model, "--tokenizer-from", short.write(tmp_path / "short"))


def tokenizer_keys(path):
    return {key: value for key, value in read_gguf(path).values.items() if "tokenizer." in key}


def test_tokenizer_from_carries_every_key_and_drops_the_stale(model, tmp_path):
    stale = read_gguf(TINY_MODEL).set("ggkit.tokenizer.nfkc", True, "bool")
    stale.set("tokenizer.huggingface.json", "{}", "string").set("tokenizer.chat_template.rag", "old", "string")
    stale.write(model)
    donor = read_gguf(TINY_MODEL).set("ggkit.tokenizer.rstrip_ids", [1], "i32[]")
    donor.set("tokenizer.ggml.fim_pre_token_id", 5, "u32").set("tokenizer.chat_template.tool_use", "new", "string")
    ggkit("edit", model, "--tokenizer-from", donor.write(tmp_path / "donor"))
    assert tokenizer_keys(model) == tokenizer_keys(tmp_path / "donor")

    ggkit("edit", model, "--tokenizer-from", DATA / "convert" / "tokenizers" / "byte-level")  # It has no template.
    keys = tokenizer_keys(model)
    assert "ggkit.tokenizer.rstrip_ids" not in keys and keys["tokenizer.chat_template.tool_use"] == "new"


@pytest.mark.parametrize("hashed", [True, False])
def test_a_damaged_tokenizer_gets_no_fresh_hash(model, tmp_path, hashed):
    donor, out = tmp_path / "donor", tmp_path / "out"
    donor.write_bytes(model.read_bytes().replace(b"<unk>", b"<unK>", 1))
    result = ggkit("edit", model if hashed else TINY_MODEL, "--tokenizer-from", donor, "-o", out)
    assert "donor: its metadata has changed" in result.stderr
    assert "its metadata has changed" in ggkit("edit", out, "-o", tmp_path / "copy").stderr


def test_replacing_many_tokenizer_keys_takes_linear_time(tmp_path):
    def seconds(count):
        file = read_gguf(TINY_MODEL)
        for key in [f"{group}.k{i}" for group in ("tokenizer.ggml", "other") for i in range(count)]:
            file.set(key, 1, "u8")
        file.write(tmp_path / "many")
        before = os.times().children_user
        ggkit("edit", tmp_path / "many", "--tokenizer-from", TINY_MODEL, "--dry-run")
        return os.times().children_user - before

    assert seconds(30_000) < 30 * max(seconds(3_000), 0.02)


def test_outputs_never_replace_inputs_or_unasked(model, tmp_path):
    os.link(model, tmp_path / "hard")
    (tmp_path / "soft").symlink_to(model)
    for name in "hard", "soft":
        assert "same file" in refusal("edit", model, "-o", tmp_path / name, "--force")
    assert "--force" in refusal("edit", TINY_MODEL, "-o", model)
    assert "folder" in refusal("edit", model, "-o", tmp_path, "--force")
    assert "No such file" in refusal("edit", model, "-o", tmp_path / "absent" / "out")


@pytest.fixture
def shards(model, tmp_path):
    ggkit("split", model, tmp_path / "part", "--split-max-size", "170K")
    return sorted(tmp_path.glob("part-*"))


def test_split_and_merge(model, shards, tmp_path):
    assert [path.name for path in shards] == [f"part-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert all(path.stat().st_size <= 170_000 for path in shards)
    assert verdicts(shards[0], "hashes", 0) == ["ok"]
    ggkit("merge", shards[0])
    assert (tmp_path / "part.gguf").read_bytes() == model.read_bytes()


@pytest.mark.parametrize("name", ["short", "long" * 3000], ids=["in place", "rewritten"])
def test_editing_a_split_model(name, shards):
    ggkit("edit", shards[0], "--set", f"general.name={name}")
    assert read_gguf(shards[0]).values["general.name"] == name
    assert verdicts(shards[0], "hashes", 0) == ["ok"]


def test_mistakes_with_shards(model, shards, tmp_path):
    assert shards[0].name in refusal("run", shards[1])
    (tmp_path / "all").write_bytes(b"".join(path.read_bytes() for path in shards))
    assert "joined with cat" in refusal("inspect", tmp_path / "all")
    ggkit("merge", tmp_path / "all", tmp_path / "repaired")
    assert (tmp_path / "repaired").read_bytes() == model.read_bytes()
    shards[2].replace(shards[1])
    assert "not part 2 of 3" in refusal("verify", shards[0])
    shards[1].unlink()
    assert "part 2 of 3 is missing" in refusal("merge", shards[0])
    assert "nothing to merge" in refusal("merge", model, tmp_path / "out")


def test_byte_parts(model, tmp_path):
    whole, first, second = model.read_bytes(), tmp_path / "m.gguf.part1of2", tmp_path / "m.gguf.part2of2"
    first.write_bytes(whole[:100_000])
    second.write_bytes(whole[100_000:-100])
    assert all("ggkit merge" in refusal("inspect", part) for part in (first, second))
    assert "add up to" in refusal("merge", first)
    second.write_bytes(whole[100_000:])
    ggkit("merge", first)
    assert (tmp_path / "m.gguf").read_bytes() == whole


def test_llama_cpp_agrees_on_shards_and_hashes(llama, model, shards, tmp_path):
    def peer(program, *args):
        return subprocess.run([llama / program, *args], capture_output=True, text=True, check=True).stdout

    assert peer("llama-gguf-hash", model) == ggkit("hash", model).stdout
    peer("llama-gguf-split", "--merge", shards[0], tmp_path / "merged.gguf")
    assert verdicts(tmp_path / "merged.gguf", "hashes", 0) == ["ok"]
    peer("llama-gguf-split", "--split-max-tensors", "8", model, tmp_path / "theirs")
    ggkit("merge", tmp_path / "theirs-00001-of-00003.gguf")
    assert (tmp_path / "theirs.gguf").read_bytes() == model.read_bytes()
    peer("llama-quantize", "--allow-requantize", model, tmp_path / "q8.gguf", "Q8_0", "1")
    assert "stale" in findings(tmp_path / "q8.gguf", "hashes", 0)[0]["text"]
    ggkit("edit", shards[0], "--set", "general.name=edited in place")
    peer("llama-bench", "-m", shards[0], "-p", "1", "-n", "0", "-r", "1", "-t", "1")
