"""The codebook, FP4, FP8, ternary and one-bit types. tests/data/types/make.py recorded the other programs' answers."""

import hashlib
import json
import re
import subprocess

import numpy as np
import pytest
from quantize_models import CODEBOOK_TYPES
from random_blocks import TYPES, random_blocks
from support import DATA, ROOT, TENSOR_TYPES, TINY_MODEL, Tensor, ggkit, llama_perplexity, read_gguf, refusal


def decoded(tmp_path, type, data):
    _, block_len, block_bytes = TENSOR_TYPES[type]
    model = read_gguf(TINY_MODEL)
    model.tensors["probe.weight"] = Tensor(type, (256, len(data) // block_bytes * block_len // 256), data)
    ggkit("quantize", model.write(tmp_path / "in.gguf"), tmp_path / "out.gguf", "f32")
    return read_gguf(tmp_path / "out.gguf").tensors["probe.weight"].data


@pytest.mark.parametrize("type", TYPES)
def test_decoding_equals_other_programs_bit_for_bit(type, tmp_path):
    known = json.loads((DATA / "types" / "sha256.json").read_text())
    assert hashlib.sha256(decoded(tmp_path, type, random_blocks(type))).hexdigest() == known[type]


@pytest.mark.parametrize(
    "type, high_byte, scale, shift",
    [("IQ2_XXS", 3, 8, 0), ("IQ2_XS", 3, 8, 0), ("IQ2_S", 66, 8, 0), ("IQ3_XXS", 3, 4, 0), ("IQ3_S", 66, 1, 0)]
    + [("IQ1_S", 34, 1, 0.125)],
)
def test_the_spec_has_every_row_of_the_codebook(type, high_byte, scale, shift, tmp_path):
    levels, text = re.search(
        rf"## {type}\b.*?Levels: (.*?)\.\n\n```(.*?)```", (ROOT / "spec" / "codebooks.md").read_text(), re.S
    ).groups()
    digits = [list(map(int, row)) for row in re.sub(r"\d+:", "", text).split()]
    rows = np.array(json.loads(f"[{levels}]"))[digits]
    blocks = np.zeros((len(rows), TENSOR_TYPES[type][2]), np.uint8)
    blocks[:, 1] = 0x3C
    blocks[:, high_byte], blocks[:, 2] = np.divmod(np.arange(len(rows)), 256)
    values = np.frombuffer(decoded(tmp_path, type, blocks.tobytes()), "<f4").reshape(-1, 256)
    assert len(rows) >= 256 and np.array_equal(values[:, : rows.shape[1]] * scale - shift, rows)


@pytest.mark.parametrize("type, at, byte", [("F8_E4M3", 300, 0x7F), ("MXFP4", 17, 0xFF), ("IQ2_S", 1, 0x7C)])
def test_verify_finds_what_is_not_finite(type, at, byte, tmp_path):
    model = read_gguf(TINY_MODEL)
    for key in [key for key in model.values if key.startswith("ggkit.")]:
        del model.values[key]
    _, block_len, block_bytes = TENSOR_TYPES[type]
    data = bytearray(random_blocks(type)[: 512 // block_len * block_bytes])
    for damaged in False, True:
        data[at] = byte if damaged else data[at]
        model.tensors["probe.weight"] = Tensor(type, (256, 2), bytes(data))
        report = ggkit("verify", model.write(tmp_path / "m.gguf"), status=None).stdout
        assert bool(re.search("NaN.*probe|probe.*NaN", report)) == damaged, report


def test_an_unknown_type_is_listed_and_otherwise_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(TENSOR_TYPES, "future", (142, 64, 24))
    model = read_gguf(TINY_MODEL)
    model.tensors = {"first": Tensor("future", (128, 8), bytes(384)), **model.tensors}
    model.tensors["last"] = Tensor("future", (64, 4), bytes(96))
    path = model.write(tmp_path / "m.gguf")
    found = json.loads(ggkit("inspect", path, "--json", "--stats").stdout)
    listed = [(tensor["name"], tensor["type"], tensor["bytes"]) for tensor in found["tensors"]]
    assert listed[0] == ("first", "type 142", 384) and listed[-1] == ("last", "type 142", 96)
    assert len(listed) == len(model.tensors) and "unknown type 142" in found["obstacle"]
    assert "2 of unknown types" in ggkit("inspect", path).stdout
    for command in ["run", path, "a"], ["quantize", path, tmp_path / "out.gguf", "COPY"]:
        assert "unknown type 142" in refusal(*command)


def test_input_scales_change_nothing(tmp_path):
    model = read_gguf(TINY_MODEL)
    model.tensors["blk.0.attn_q.input_scale"] = Tensor("F32", (1,), np.float32(3).tobytes())
    texts = [
        ggkit("run", path, "The", "-n", 8, "--temp", 0).stdout for path in (TINY_MODEL, model.write(tmp_path / "m"))
    ]
    assert texts[0] == texts[1]


@pytest.fixture(scope="module")
def calibrated(shared, tmp_path_factory):
    """A trained model whose rows fit every type, its importance matrix, and a text."""
    folder, text = tmp_path_factory.mktemp("types"), shared / "corpus" / "eval.txt"
    ggkit("migrate", shared / "corpus" / "llama" / "wide-ggjt3-q3_k_l.bin", folder / "old.gguf", "--no-trial")
    ggkit("quantize", folder / "old.gguf", folder / "f16.gguf", "F16")
    ggkit("imatrix", "-m", folder / "f16.gguf", "-f", text, "-c", 128, "--chunks", 4, "-o", folder / "imatrix.gguf")
    return folder / "f16.gguf", folder / "imatrix.gguf", text


@pytest.mark.parametrize("type", TYPES)
def test_llama_quantize_s_file_has_llama_cpp_s_perplexity(type, llama, calibrated, tmp_path):
    model, imatrix, text = calibrated
    made = subprocess.run(
        [
            llama / "llama-quantize",
            "--imatrix",
            imatrix,
            "--tensor-type",
            f"ffn_up={type}",
            model,
            tmp_path / "q",
            "Q8_0",
        ],
        capture_output=True,
        errors="replace",
    )
    if "invalid ggml_type" in made.stderr:
        pytest.skip(f"this llama.cpp has no {type}")
    assert type in {tensor.type for tensor in read_gguf(tmp_path / "q").tensors.values()}, made.stderr
    check_perplexity(llama, tmp_path / "q", text)


@pytest.mark.parametrize("type", [*CODEBOOK_TYPES, "MXFP4"])
def test_our_file_has_the_same_perplexity_in_llama_cpp(type, llama, calibrated, tmp_path):
    model, imatrix, text = calibrated
    ggkit("quantize", model, tmp_path / "q", "Q8_0", "--imatrix", imatrix, "--tensor-type", f"ffn_up|attn_q={type}")
    assert type in {tensor.type for tensor in read_gguf(tmp_path / "q").tensors.values()}
    check_perplexity(llama, tmp_path / "q", text)


def check_perplexity(llama, model, text):
    options = ["-m", model, "-f", text, "-c", "128", "--chunks", "4", "-t", "1"]
    ours = json.loads(ggkit("perplexity", *options, "--json").stdout)["perplexity"]
    assert ours == pytest.approx(llama_perplexity(llama, *options), rel=0.005)
