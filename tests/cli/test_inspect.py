"""Reading GGUF: every value type and variant, the wrong kinds of file, and the limits."""

import gzip
import io
import json
import resource
import struct
import subprocess
import zipfile

import numpy as np
import pytest
from support import BUILD, DATA, TINY_MODEL, Gguf, Tensor, ggkit, read_gguf, refusal

VALUES = {
    "u8": 255,
    "i8": -128,
    "u16": 65535,
    "i16": -32768,
    "u32": 2**32 - 1,
    "i32": -(2**31),
    "f32": 0.15625,
    "bool": True,
    "string": "naïve \0 text",
    "u64": 2**64 - 1,
    "i64": -(2**63),
    "f64": 0.1,
    "i16[]": [-1, 2],
    "f32[]": [1.0, -2.5],
    "string[]": ["", "a"],
    "u8[]": [],
    "u32[][]": [[1], [], [2, 3]],
}


def sample():
    model = Gguf(dict(VALUES), {key: key for key in VALUES})
    model.tensors["plain"] = Tensor("F32", (2, 3), np.array([1, -2, np.nan, 4, np.inf, 9], "f4").tobytes())
    model.tensors["opaque"] = Tensor("IQ2_XXS", (256, 1, 2), bytes(132))
    return model


def inspect(*args):
    return json.loads(ggkit("inspect", "--json", *args).stdout)


@pytest.mark.parametrize(("version", "order"), [(1, "<"), (2, "<"), (3, "<"), (3, ">")])
def test_every_value_type_in_every_variant(version, order, tmp_path):
    path = sample().write(tmp_path / "a file.gguf", version=version, order=order)
    found = inspect(path)
    assert found["metadata"] == VALUES
    assert found["metadata_types"]["string[]"] == "string[2]"
    assert [(t["name"], t["type"], t["shape"], t["bytes"]) for t in found["tensors"]] == [
        ("plain", "F32", [2, 3], 24),
        ("opaque", "IQ2_XXS", [256, 1, 2], 132),
    ]
    assert (found["version"], found["parameters"], found["bits_per_weight"]) == (version, 518, 8 * 156 / 518)
    assert found["canonical"] == ((version, order) == (3, "<"))
    assert found["upgrade"] == (f"ggkit migrate '{path}'" if version < 3 else None)  # IQ2_XXS cannot be swapped.


def test_copying_keeps_every_value_and_byte(tmp_path):
    ggkit("edit", sample().write(tmp_path / "in", version=1), "-o", tmp_path / "out")
    copy = read_gguf(tmp_path / "out")
    assert {key: copy.values[key] for key in VALUES} == VALUES
    assert all(copy.types[key] == key for key in VALUES)
    assert copy.tensors == sample().tensors


def test_stats_filters_and_get(tmp_path):
    path = sample().write(tmp_path / "file")
    found = inspect(path, "--stats", "--tensors", "^PL", "--keys", "^u.$")
    assert list(found["metadata"]) == ["u8"]
    [plain] = found["tensors"]
    assert [plain[key] for key in ["min", "max", "mean", "nans", "infinities"]] == [-2, 9, 3, 1, 1]
    assert ggkit("inspect", path, "--get", "string").stdout == VALUES["string"] + "\n"
    assert ggkit("inspect", path, "--get", "f32[]").stdout == "1\n-2.5\n"
    assert "did you mean string?" in refusal("inspect", path, "--get", "strnig")
    assert "regular expression" in refusal("inspect", path, "--keys", "(", status=2)


def test_memory_estimate(tmp_path):
    path = read_gguf(TINY_MODEL).set("llama.context_length", 9000).write(tmp_path / "long")
    assert [inspect(path, *flags)["memory"]["context"] for flags in [[], ["-c", 0]]] == [4096, 9000]
    memory = inspect(TINY_MODEL, "-c", 1000)["memory"]
    layers, kv_heads, head_size = 2, 2, 16
    assert memory["cache"] == 1000 * layers * kv_heads * head_size * 2 * 2
    assert memory["weights"] == sum(len(tensor.data) for tensor in read_gguf(TINY_MODEL).tensors.values())


def test_an_old_file_comes_with_its_upgrade_command():
    path = DATA / "legacy" / "small-ggjt1-q4_0.bin"
    found = inspect(path)
    assert (found["format"], found["version"], found["architecture"]) == ("ggjt", 1, "LLaMA")
    assert (len(found["tensors"]), found["canonical"]) == (39, False)
    assert "ggkit migrate" in ggkit("inspect", path).stdout


def wide_key(model):
    model.set("llama.block_count", 2, "u64")


def repeated_token(model):
    model.values["tokenizer.ggml.tokens"][-1] = model.values["tokenizer.ggml.tokens"][-2]


def experts_apart(model, count=2):
    model.set("llama.expert_count", 2, "u32")
    model.tensors |= {f"blk.0.ffn_up.{i}.weight": model.tensors["blk.0.ffn_up.weight"] for i in range(count)}


@pytest.mark.parametrize("make_stale", [wide_key, repeated_token, experts_apart])
def test_a_stale_model_in_a_sound_container_comes_with_a_command_that_works(make_stale, tmp_path):
    model = read_gguf(TINY_MODEL)
    make_stale(model)
    path = model.write(tmp_path / "it's $HOME `id`.gguf")
    found = inspect(path)
    assert not found["canonical"] and found["obstacle"]
    assert "not canonical" in ggkit("verify", path, status=None).stdout
    subprocess.run(f'"{BUILD}"/{found["upgrade"]} new.gguf', shell=True, cwd=tmp_path, check=True)
    found = inspect(tmp_path / "new.gguf")
    assert found["canonical"] and not found["upgrade"]


def test_no_upgrade_is_offered_where_migrate_would_refuse(tmp_path):
    model = read_gguf(TINY_MODEL)
    experts_apart(model, 1)
    found = inspect(model.write(tmp_path / "stale", version=2))
    assert not found["upgrade"] and "incomplete" in found["obstacle"]
    (tmp_path / "rwkv.bin").write_bytes(struct.pack("<6I", 0x67676D66, 101, 50277, 768, 12, 1))
    found = inspect(tmp_path / "rwkv.bin")
    assert not found["upgrade"] and "not upgrade" in found["obstacle"]


def test_a_pre_tokenizer_that_ggkit_lacks_is_an_obstacle(tmp_path):
    model = read_gguf(TINY_MODEL).set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.merges", ["a b"], "string[]")
    assert (
        "tomorrow" in inspect(model.set("tokenizer.ggml.pre", "tomorrow", "string").write(tmp_path / "m"))["obstacle"]
    )


def test_text_from_a_file_cannot_act_on_the_terminal(tmp_path):
    hostile = b"\x1b]0;x\x07\xc2\x9b\xe2\x80\xae\xff"
    model = Gguf(tensors={hostile: Tensor("F32", (1,), bytes(4))})
    path = model.set(hostile, hostile, "string").set("general.architecture", hostile, "string").write(tmp_path / "file")
    for command in ["inspect", "verify", "hash", "run"]:
        result = ggkit(command, path, status=None, text=False)
        shown = result.stdout + result.stderr
        assert rb"\x1b]0;x\x07\u009b\u202e\xff" in shown and shown.isascii() and b"\x1b" not in shown
    assert inspect(path)["architecture"] == hostile.decode(errors="replace")


def zipped(name):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(name, "content")
    return out.getvalue()


WRONG_FILES = {
    "HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\r\noid sha256:12\r\nsize 5\r\n",
    "gzip": gzip.compress(b"no model"),
    "zip archive": zipped("model.gguf"),
    "empty": b"",
    "zeros": bytes(10000),
    "PyTorch": zipped("archive/data.pkl"),
    "safetensors": struct.pack("<Q", 8) + b"{}      ",
}
READERS = ["inspect", "verify", "hash", "split", "merge {} out", "edit --set a=u8:1", "run", "tokenize -p a -m"]
READERS += ["migrate {} out", "export --format ggjt3 {} out", "quantize {} out q8_0", "convert {} out"]


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_every_command_says_what_it_was_handed(kind, tmp_path):
    (tmp_path / "model").write_bytes(WRONG_FILES[kind])
    for command in READERS:
        if kind in ("PyTorch", "safetensors") and command.startswith(("export", "quantize", "convert")):
            continue  # These take checkpoints.
        words = command.format("model").split() if "{}" in command else [*command.split(), "model"]
        assert kind in refusal(*words, cwd=tmp_path), command
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_cut_off_download_names_what_is_missing(tmp_path):
    whole = TINY_MODEL.read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-1000])
    message = refusal("inspect", tmp_path / "cut")
    assert (
        f"1000 of {len(whole)} bytes" in message and "2 of 21 tensors (blk.1.attn_norm.weight to blk.1.ffn" in message
    )


def test_every_truncation_of_a_header_is_refused(tmp_path):
    whole = sample().to_bytes()
    paths = [tmp_path / str(size) for size in range(4, len(whole) - 28)]
    for path in paths:
        path.write_bytes(whole[: int(path.name)])
    assert ggkit("hash", *paths, status=1).stderr.count("cut off") == len(paths)


def header(tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def entry(key, type, *rest):
    return struct.pack("<Q", len(key)) + key + struct.pack("<I", type) + b"".join(rest)


def array_of(type, count):
    return struct.pack("<IQ", type, count)


def table_entry(name=b"t", dims=(32,), type=0, offset=0):
    return struct.pack(f"<Q{len(name)}sI{len(dims)}QIQ", len(name), name, len(dims), *dims, type, offset)


DAMAGED = {
    "limit of 65536": header(keys=65537),
    "limit of 1048576": header(tensors=2**20 + 1),
    "limit of 67108864;": header() + entry(b"a", 9, array_of(0, 2**26 + 1)),
    "limit of 4194304": header() + entry(b"tokenizer.ggml.tokens", 9, array_of(8, 2**22 + 1)),
    "bytes in a string": header() + entry(b"a", 8, struct.pack("<Q", 2**64 - 1)),
    "limit of 8": header() + entry(b"a", 9, array_of(9, 1) * 8, array_of(0, 0)),
    "ends inside its header": header() + entry(b"a", 9, array_of(8, 2**26)),
    "version 4": b"GGUF" + struct.pack("<IQQ", 4, 0, 0),
    "has no name": header() + entry(b"", 0, b"x"),
    "occurs twice": header(keys=2) + entry(b"a", 0, b"x") * 2,
    "value type 13": header() + entry(b"a", 13),
    "general.alignment": header() + entry(b"general.alignment", 4, bytes(4)),
    "5 dimensions": header(1, 0) + table_entry(dims=(1,) * 5),
    "shape [4294967296, 4294967296]": header(1, 0) + table_entry(dims=(2**32, 2**32)),
    "shape [31]": header(1, 0) + table_entry(dims=(31,), type=2),
    "impossible offset": header(1, 0) + table_entry(offset=2**64 - 32),
    "two tensors are named t": header(2, 0) + table_entry() + table_entry(offset=128),
    "overlap": header(9, 0) + b"".join(table_entry(b"%d" % i, (200,)) for i in range(9)),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(cause, tmp_path):
    (tmp_path / "file").write_bytes(DAMAGED[cause] + bytes(1000))
    assert cause in refusal("inspect", tmp_path / "file")


def test_oversized_metadata_is_refused_before_memory_goes_on_it(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        file.write(header(keys=3))
        for key in b"a", b"b", b"c":
            file.write(entry(key, 9, array_of(10, 2**26)))
            file.seek(2**29, io.SEEK_CUR)
        file.truncate()

    def cap_memory():
        if b"__asan_init" not in (BUILD / "ggkit").read_bytes():
            resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))

    assert "limit of 1 GiB" in refusal("inspect", tmp_path / "file", preexec_fn=cap_memory)


def test_too_many_layers(tmp_path):
    path = read_gguf(TINY_MODEL).set("llama.block_count", 4097).write(tmp_path / "file")
    assert "1 to 4096" in refusal("run", path, "a")
