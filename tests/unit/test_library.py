"""The public API and its examples."""

import ctypes as c
import io
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from binding import (
    CANONICAL,
    GGJT,
    REPORT,
    STORED,
    Array,
    Content,
    Error,
    Failure,
    File,
    Finding,
    OpenOptions,
    Progress,
    QuantizeOptions,
    Str,
    TensorInfo,
    Value,
    load,
    record,
)
from old_files import BYTE_TOKENS, EXPECTED, LEGACY, OldFile, Record, tensors_sha256
from support import BUILD, DATA, GGKIT, ROOT, TENSOR_TYPES, TINY_MODEL, ggkit, read_gguf

shared_library = pytest.mark.skipif(b"san_" in GGKIT.read_bytes(), reason="Python cannot load a sanitized library")
CHECKPOINT, GQA = DATA / "convert/models/llama", LEGACY / "gqa-ggjt3-q4_0.bin"
SCALARS = dict(u8=255, i8=-128, u16=65535, i16=-32768, u32=2**32 - 1, i32=-(2**31), u64=2**64 - 1, i64=-(2**63))
SCALARS |= dict(f32=-1.5, f64=0.1, bool=True, string="naïve")
VALUES = {"general.architecture": ("string", "test")} | {
    f"one.{type}": (type, value) for type, value in SCALARS.items()
}
VALUES |= {
    f"many.{type}": (f"{type}[]", [value, type_zero, value])
    for type, value in SCALARS.items()
    for type_zero in [value * 0]
}


def noise(type, rows, layout=TENSOR_TYPES):
    """Two blocks to a row. Bytes below 64 make every scale finite."""
    _, length, size = layout[type]
    return type, (2 * length, rows), np.random.default_rng(size).integers(1, 64, 2 * size * rows, np.uint8).tobytes()


def fill(file, values, tensors):
    for key, value in values.items():
        file.set(key, *value)
    for name, tensor in tensors.items():
        file.put(name, *tensor)


def example(name, *args, status=0):
    result = subprocess.run([BUILD / "examples" / name, *args], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout


@shared_library
def test_what_is_written_reads_back(tmp_path):
    values = VALUES | {"nested": ("i16[][]", [[1], [-2, 3]]), "empty": ("f32[]", [])}
    tensors = {type.lower(): noise(type, 3) for type in TENSOR_TYPES}
    with File() as file:
        fill(file, values, tensors)
        model = read_gguf(file.write(tmp_path / "plain.gguf", plain=True))
        file.write(tmp_path / "set", split_max_tensors=len(tensors) - 1)
    assert {key: (model.types[key], value) for key, value in model.values.items()} == values
    assert {name: (t.type, t.shape, t.data) for name, t in model.tensors.items()} == tensors
    with File(tmp_path / "set-00001-of-00002.gguf") as file:
        assert (
            file.values().items() > values.items() and "ggkit.hash.xxh3" in file.values() and file.tensors() == tensors
        )


@shared_library
def test_the_gguf_package_reads_every_type(gguf, tmp_path):
    layout = {type.name: (type.value, *sizes) for type, sizes in gguf.GGML_QUANT_SIZES.items()}
    # For Q8_1, which no model holds, the package still has the size from before its scales were halved.
    tensors = {name.lower(): noise(name, 3, layout) for name in layout if name != "Q8_1"}
    with File() as file:
        fill(file, VALUES, tensors)
        reader = gguf.GGUFReader(file.write(tmp_path / "all.gguf"))
        for name in ("f16", "q4_0", "q5_1", "q2_k", "q6_k", "iq4_xs"):
            tensor, row = reader.tensors[file.find(name)], np.empty(tensors[name][1][0], "f4")
            file.call("read_floats", file.find(name), 2, 1, row.ctypes.data_as(c.c_void_p))
            assert np.allclose(row, gguf.dequantize(tensor.data, tensor.tensor_type)[2], rtol=1e-6, atol=0)
    assert {key: reader.fields[key].contents() for key in VALUES} == {key: value for key, (_, value) in VALUES.items()}
    found = {t.name: (t.tensor_type.name, tuple(t.shape), t.data.tobytes()) for t in reader.tensors}
    assert found == tensors and len(found) > 30


@shared_library
def test_ggjt_from_nothing(tmp_path):
    header = dict(n_vocab=259, n_embd=64, n_mult=32, n_head=2, n_layer=1, n_rot=32, ftype=1)
    tensors = {type: noise(type, 2) for type in list(TENSOR_TYPES)[:12]}
    values = {key: ("u32", value) for key, value in header.items()} | {"scores": ("f32[]", [-1.0] * 259)}
    values["tokens"] = ("string[]", [token.decode(errors="surrogateescape") for token in BYTE_TOKENS])
    records = {name: Record(TENSOR_TYPES[type][0], shape, data) for name, (type, shape, data) in tensors.items()}
    expected = OldFile("ggjt3", list(header.values()), BYTE_TOKENS, [-1] * 259, records).write(tmp_path / "expected")
    with File() as file:
        fill(file, values, tensors)
        assert file.write(tmp_path / "ours", container=GGJT).read_bytes() == expected.read_bytes()
        file.put("new", *noise("IQ4_NL", 1))
        with pytest.raises(Failure, match="IQ4_NL .* cannot hold"):
            file.write(tmp_path / "other", container=GGJT)
        file.set("general.name", "string", "lost")
        with pytest.raises(Failure, match="just the keys"):
            file.write(tmp_path / "other", container=GGJT)


@shared_library
def test_an_old_file_in_both_forms(tmp_path):
    with File(GQA, "open_stored") as file:
        assert file.values()["n_layer"][1] == 2 and file.find("token_embd.weight") == file.find("tok_embeddings.weight")
        assert file.write(tmp_path / "copy.bin", container=GGJT).read_bytes() == GQA.read_bytes()
        with pytest.raises(Failure, match="as canonical"):
            file.write(tmp_path / "no.gguf")
    with File(tmp_path / "copy.bin", "open_with", OpenOptions(CANONICAL)) as file:
        assert file.raw("note", file.handle, 0).startswith(b"measured") and file.raw("note", file.handle, 99) is None
        assert file.write(tmp_path / "back.bin", container=GGJT).read_bytes() == GQA.read_bytes()
        assert tensors_sha256(read_gguf(file.write(tmp_path / "new.gguf"))) == EXPECTED[GQA.name]["tensors_sha256"]
        for container in (0, GGJT):
            with pytest.raises(Failure, match="input"):
                file.write(tmp_path / "copy.bin", container=container, overwrite=True)
    with pytest.raises(Failure, match="before GGUF; upgrade it first$"):
        File(GQA)


@shared_library
def test_a_checkpoint_in_both_forms(tmp_path):
    ggkit("quantize", CHECKPOINT, tmp_path / "program.gguf", "Q4_0", "--tensor-type", "ffn_up=q8_0")
    with File(CHECKPOINT, "open_with", OpenOptions(STORED)) as stored, File(CHECKPOINT, "open_with", None) as file:
        assert stored.tensors()["model.layers.0.mlp.up_proj.weight"] == file.tensors()["blk.0.ffn_up.weight"]
        file.call("quantize", QuantizeOptions(b"q4_0", (c.c_char_p * 1)(b"ffn_up=q8_0"), 1))
        assert file.write(tmp_path / "library.gguf").read_bytes() == (tmp_path / "program.gguf").read_bytes()


@shared_library
def test_the_library_calibrates_as_the_program_does(tmp_path):
    ggkit("quantize", CHECKPOINT, tmp_path / "program.gguf", "Q4_0", "--self-calibrate")
    with File(CHECKPOINT, "open_with", None) as file:
        file.call("quantize", QuantizeOptions(b"q4_0", self_calibrate=True))
        assert file.write(tmp_path / "library.gguf").read_bytes() == (tmp_path / "program.gguf").read_bytes()


@shared_library
def test_rows_come_from_a_callback_one_call_at_a_time(tmp_path):
    weights, inside = np.arange(4096 * 1024, dtype="f4").reshape(-1, 1024), []

    def rows(first, count):
        inside.append(first)
        data = weights[first : first + count].tobytes()
        return data if inside.pop() == first and not inside and count < len(weights) else None

    with File(TINY_MODEL) as file:
        file.put("output.weight", "F32", (1024, 4096), rows)
        file.call("drop_tensor", "output_norm.weight")
        tensors = read_gguf(file.write(tmp_path / "out.gguf", threads=3)).tensors
        assert tensors["output.weight"].data == weights.tobytes()
        assert list(tensors) == [name for name in read_gguf(TINY_MODEL).tensors if name != "output_norm.weight"]
        with pytest.raises(Failure, match="interrupted"):
            file.write(tmp_path / "cancelled.gguf", progress=Progress(REPORT(lambda *_: False)))
        file.put("output.weight", "F32", (1024, 4096), lambda *_: None)
        with pytest.raises(Failure, match="source stopped"):
            file.write(tmp_path / "out.gguf", overwrite=True)
        with pytest.raises(Failure, match="write it first"):
            file.call("save", None)
    assert read_gguf(tmp_path / "out.gguf").tensors == tensors and len(list(tmp_path.iterdir())) == 1


def failed_checks(file):
    at, failed = c.c_void_p(), []
    file.call("verify", 0, None, c.byref(at))
    while at.value:
        finding = Finding.from_address(at.value)
        failed += [finding.check.decode()] * (finding.verdict == 3)
        at = c.c_void_p(finding.next)
    return failed


@shared_library
def test_save_and_verify(tmp_path):
    path = tmp_path / "model.gguf"
    with File(TINY_MODEL) as file:
        inode = file.write(path).stat().st_ino
    with File(path) as file:
        for length, in_place in (100, True), (20000, False):
            file.set("general.name", "string", "x" * length)
            file.call("save", None)
            assert read_gguf(path).values["general.name"] == file.values()["general.name"][1] == "x" * length
            assert (path.stat().st_ino == inode) == in_place and failed_checks(file) == []
    content = bytearray(path.read_bytes())
    content[read_gguf(path).tensors["output.weight"].offset + 5] ^= 1
    path.write_bytes(content)
    with File(path) as file, pytest.raises(Failure, match="output.weight does not match"):
        assert failed_checks(file) == ["hashes"]
        file.write(tmp_path / "copy.gguf")


@shared_library
@pytest.mark.parametrize(
    "misuse, cause",
    [
        (lambda file: file.set("a", "u8", 256), "does not fit in u8"),
        (lambda file: file.set("a", "f32", 1e39), "does not fit in f32"),
        (lambda file: file.set("", "u8", 1), "ASCII"),
        (lambda file: file.set("general.alignment", "u32", 64), "layout"),
        (lambda file: file.set("llama.context_length", "u64", 64), "only as u32"),
        (lambda file: file.call("remove", "absent"), "no key absent"),
        (lambda file: file.call("drop_tensor", "absent"), "no tensor absent"),
        (lambda file: file.put("t", "Q4_2", (32,), bytes(20)), "no type"),
        (lambda file: file.put("t", "Q4_0", (33,), bytes(18)), "multiple of 32"),
        (lambda file: file.put("t", "F32", (4, -1), bytes(16)), "not valid"),
        (lambda file: file.put("t", "F32", (4, 2), bytes(16)), "32 bytes, not 16"),
        (lambda file: file.put("t" * 64, "F32", (4,), bytes(16)), "63 bytes"),
        (lambda file: file.call("read_rows", 0, 1, 2**63 - 1, None), "rows"),
        (lambda file: file.put("t", "F32", (0, 2), b""), "not valid"),
        (lambda file: file.call("put_tensor", TensorInfo(file.text("t"), b"F32", 1, (1, 2), 4), b"1234"), "its rank"),
        (lambda file: file.call("put_tensor", TensorInfo(Str(None, 1), b"F32", 1, (1,), 4), b"1234"), "name"),
        (lambda file: file.call("put_tensor", None, b"1234"), "info is NULL"),
        (lambda file: file.call("put_rows", None, None), "info is NULL"),
        (lambda file: file.call("set", None, file.encode("u8", 1)), "gk_file_set: key is NULL"),
        (lambda file: file.call("set", "a", None), "value is NULL"),
        (lambda file: file.call("set", "a", Value(8, Content(s=Str(None, 1)))), "no bytes"),
        (lambda file: file.call("set", "a", Value(9, Content(array=Array(0, 1, None)))), "no items"),
        (lambda file: file.call("remove", None), "key is NULL"),
        (lambda file: file.call("drop_tensor", None), "name is NULL"),
        (lambda file: file.call("write", None, None), "path is NULL"),
        (lambda file: file.call("read_rows", 0, 0, 1, None), "dst is NULL"),
        (lambda file: file.call("read_floats", 0, 0, 1, None), "dst is NULL"),
        (lambda file: file.call("quantize", QuantizeOptions(rule_count=1)), "rules is NULL"),
        (lambda file: file.check("open", None, c.byref(c.c_void_p())), "path is NULL"),
        (lambda file: file.check("open_stored", None, c.byref(c.c_void_p())), "path is NULL"),
        (lambda file: file.check("open_with", None, None, c.byref(c.c_void_p())), "path is NULL"),
        (lambda file: File(TINY_MODEL, "open_with", OpenOptions(form=9)), "9 is no gk_form"),
        (lambda file: file.call("read_floats", 999, 0, 1, None), "index 999"),
    ],
)
def test_misuse_changes_nothing(misuse, cause):
    with File(TINY_MODEL) as file:
        before = file.values(), file.tensors()
        with pytest.raises(Failure, match=cause):
            misuse(file)
        assert (file.values(), file.tensors()) == before


@shared_library
def test_devices_and_the_logits_of_every_token():
    lib, model, context, last = load(), c.c_void_p(), c.c_void_p(), c.POINTER(c.c_float)()
    device = record(name=c.c_char * 32, text=c.c_char * 256, memory=c.c_uint64 * 2, flags=c.c_bool * 2)()
    assert lib.gk_devices(c.byref(device), c.c_size_t(1)) >= 2 and device.name == b"cpu"
    error, options = c.byref(Error()), (c.c_int * 20)(64, 16)
    assert lib.gk_model_load(bytes(TINY_MODEL), None, c.byref(model), error) == 0
    assert lib.gk_context_create(model, options, c.byref(context), error) == 0
    tokens, logits = np.arange(300, 340, dtype="i4"), np.empty((40, lib.gk_model_vocab_size(model)), "f4")
    pointer = tokens.ctypes.data_as(c.c_void_p)
    assert lib.gk_context_eval_all(context, pointer, c.c_size_t(40), logits.ctypes.data_as(c.c_void_p), error) == 0
    for count in (1, 17, 40):
        lib.gk_context_truncate(context, c.c_size_t(0))
        assert lib.gk_context_eval(context, pointer, c.c_size_t(count), c.byref(last), error) == 0
        assert np.abs(logits[count - 1] - last[: logits.shape[1]]).max() < 0.1 * logits.std()
    lib.gk_context_free(context)
    lib.gk_model_free(model)


def test_examples(tmp_path):
    example("write", tmp_path / "new.gguf")
    assert read_gguf(tmp_path / "new.gguf").values["example.labels"] == ["left", "right"]
    assert example("tensor", tmp_path / "new.gguf", "classifier.weight") == "1 2 3 4\n"
    example("write", tmp_path / "new.gguf", status=1)
    example("tensor", GQA, "absent", status=1)
    assert example("tensor", GQA, "tok_embeddings.weight") == example("tensor", TINY_MODEL, "token_embd.weight")
    for number, source in enumerate([TINY_MODEL, LEGACY / "small-ggjt1-q4_0.bin", CHECKPOINT]):
        example("shrink", source, tmp_path / str(number), "q5_0")
        tensors = read_gguf(tmp_path / str(number)).tensors
        assert tensors["blk.0.attn_q.weight"].type == "Q5_0"
        assert tensors.get("output.weight", tensors["token_embd.weight"]).type == "F16"


@shared_library
@pytest.mark.parametrize("name", ["metadata", "tensor", "write"])
def test_files_alone_need_no_runtime(name, tmp_path):
    words = [ROOT / f"examples/{name}.c", f"-I{ROOT}/include", BUILD / "libggkit.a", "-lutf8proc", "-lm", "-pthread"]
    subprocess.run(["cc", *words, "-o", tmp_path / name], check=True)
    symbols = subprocess.check_output(["nm", tmp_path / name], text=True)
    assert "gk_file_close" in symbols and "gk_model_load" not in symbols and "gk_tokenize" not in symbols


@shared_library
def test_programs_built_for_the_release_still_work(tmp_path):
    archive = subprocess.run(["git", "archive", "8b26678", "include", "examples"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the history lacks the release")
    tarfile.open(fileobj=io.BytesIO(archive.stdout)).extractall(tmp_path)
    shutil.copy(BUILD / "libggkit.so", tmp_path / "libggkit.so.0")
    runs = {"upgrade": [GQA, "new.gguf"], "metadata": ["new.gguf"], "simple": ["new.gguf", "The king"]}
    for name, args in runs.items():
        source = f"examples/{name}.c"
        subprocess.run(["cc", "-fsyntax-only", "-Werror", source, f"-I{ROOT}/include"], cwd=tmp_path, check=True)
        subprocess.run(
            ["cc", source, "-Iinclude", "libggkit.so.0", "-Wl,-rpath,.", "-o", name], cwd=tmp_path, check=True
        )
        subprocess.run([f"./{name}", *args], cwd=tmp_path, check=True, capture_output=True)
    assert tensors_sha256(read_gguf(tmp_path / "new.gguf")) == EXPECTED[GQA.name]["tensors_sha256"]
