"""Sensitivities, and the mix that ggkit quantize chooses from them."""

import json
import re

import numpy as np
import pytest
from support import DATA, TINY_MODEL, Tensor, ggkit, read_gguf, refusal

TEXT = DATA / "measure" / "text.txt"
CHUNKS = ["-c", 64, "--chunks", 24, "-t", 2]


def variant(path, change=None):
    """The tiny model in F32, moved off the grid of Q4_0, which would otherwise hold it exactly."""
    ggkit("quantize", TINY_MODEL, path, "F32", "--allow-requantize")
    model, random = read_gguf(path), np.random.default_rng(2)
    for tensor in model.tensors.values():
        values = np.frombuffer(tensor.data, "<f4")
        if len(tensor.shape) == 2:
            tensor.data = (values + values.std() * random.uniform(-0.2, 0.2, values.size)).astype("<f4").tobytes()
    model.values.pop("ggkit.hash.xxh3")
    if change:
        change(model.tensors)
    return model.write(path)


def scale(tensor, factor):
    if tensor.type == "BF16":
        tensor.type, tensor.data = "F32", (np.frombuffer(tensor.data, "<u2").astype("<u4") << 16).tobytes()
    tensor.data = (np.frombuffer(tensor.data, "<f4") * np.float32(factor)).tobytes()


def calibrated(folder, change=None):
    model = variant(folder / "model.gguf", change)
    ggkit("imatrix", model, "-f", TEXT, *CHUNKS, "-o", folder / "imatrix.gguf")
    return [model, "--imatrix", folder / "imatrix.gguf", "-t", 2]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("calibrated"))


def quantize(source, out, *flags):
    return json.loads(ggkit("quantize", *source, out, *flags, "--json").stdout)


def divergences(base, *others):
    """An estimate is for every position of a chunk, and compare scores the later half: so halve the chunks."""
    command = ["compare", base, *others, "-f", TEXT, "-c", 32, "--chunks", 48, "-t", 2, "--json"]
    rows = json.loads(ggkit(*command).stdout)["models"]
    return [row["kl_mean"] for row in rows[1:]]


def is_close(estimate, measured):
    """Both are samples, of different positions. A bit per weight is a factor of four."""
    return estimate == pytest.approx(measured, rel=0.3)


def types(path):
    return {name.removesuffix(".weight"): tensor.type for name, tensor in read_gguf(path).tensors.items()}


@pytest.mark.parametrize("name", ["token_embd", "output", "blk.0.attn_k", "blk.0.ffn_down", "blk.1.attn_v"])
def test_the_estimate_for_one_tensor_is_what_it_measures(source, tmp_path, name):
    others = ["--tensor-type", rf"^(?!{name}\.)=f32"]
    least = re.search(
        r"smallest is --target-size (\d+)", refusal("quantize", *source, "--dry-run", "--target-size", 1, *others)
    )
    size = int(least[1]) + int(np.prod(read_gguf(source[0]).tensors[f"{name}.weight"].shape)) // 32  # 4.5 bits.
    estimate = quantize(source, tmp_path / "out.gguf", "--target-size", size, *others)["estimated_divergence"]
    assert is_close(estimate, divergences(source[0], tmp_path / "out.gguf")[0])


def test_a_tied_embedding_is_priced_for_both_uses(tmp_path):
    source = calibrated(tmp_path, lambda tensors: tensors.pop("output.weight"))
    flags = ["--tensor-type", "blk=q8_0", "--target-bpw", 7.9]
    estimate = quantize(source, tmp_path / "out.gguf", *flags)["estimated_divergence"]
    assert is_close(estimate, divergences(source[0], tmp_path / "out.gguf")[0])


@pytest.mark.parametrize(("name", "share"), [("Q4_0", 0.5), ("Q5_0", 0.9), ("Q5_1", 0.95)])
def test_a_mix_beats_a_recipe_of_its_size(source, tmp_path, name, share):
    """There is least to gain at Q5_1: for rows this short, the next type up is Q8_0."""
    recipe, mix = tmp_path / "recipe.gguf", tmp_path / "mix.gguf"
    quantize(source, recipe, name)
    target = recipe.stat().st_size
    quantize(source, mix, "--target-size", target)
    assert 0.99 * target <= mix.stat().st_size <= target
    plain, mixed = divergences(source[0], recipe, mix)
    assert mixed < share * plain


def test_more_bits_never_estimate_worse(source):
    reports = [quantize(source, "--dry-run", "--target-bpw", bits) for bits in (4.7, 5.5, 7, 12, 32)]
    estimates = [report["estimated_divergence"] for report in reports]
    assert estimates == sorted(set(estimates), reverse=True) and estimates[-1] == 0


def test_what_happens_downstream_decides(tmp_path):
    """The last layer's gate and up see the same inputs as ever, but now hardly reach the output."""

    def change(tensors):
        scale(tensors["blk.1.ffn_down.weight"], 0.01)

    quantize(calibrated(tmp_path, change), tmp_path / "out.gguf", "--target-bpw", 7)
    chosen = types(tmp_path / "out.gguf")
    assert {chosen["blk.1.ffn_up"], chosen["blk.1.ffn_gate"]} == {"MXFP4"}
    assert {chosen["blk.0.ffn_up"], chosen["blk.0.ffn_gate"]} <= {"Q5_1", "Q8_0"}


def test_rules_win_and_the_recipe_repeats_the_mix(source, tmp_path):
    first, second, recipe = (tmp_path / name for name in ("first.gguf", "second.gguf", "recipe.txt"))
    quantize(source, first, "--target-bpw", 5.5, "--tensor-type", "attn_q=f16", "--save-recipe", recipe)
    assert types(first)["blk.1.attn_q"] == "F16"
    quantize(source, second, "--recipe", recipe)
    assert read_gguf(first).tensors == read_gguf(second).tensors


def test_the_summary_keeps_a_kind_together(source, tmp_path):
    rules = ["--tensor-type", r"blk\.1\.attn_q=q8_0"]
    lines = ggkit("quantize", *source, tmp_path / "out.gguf", "Q4_0", *rules).stdout
    assert re.search(r"^attn_q +Q4_0 +1 .*\nattn_q +Q8_0 +1 ", lines, re.MULTILINE)


def test_one_command_equals_two(source, tmp_path):
    quantize(source, tmp_path / "two.gguf", "--target-bpw", 5)
    quantize([source[0], "--calibrate", TEXT, *CHUNKS], tmp_path / "one.gguf", "--target-bpw", 5)
    assert read_gguf(tmp_path / "one.gguf").tensors == read_gguf(tmp_path / "two.gguf").tensors


def test_a_checkpoint_is_calibrated_without_a_file_between(tmp_path):
    checkpoint = [DATA / "convert" / "models" / "neox", "--calibrate", TEXT, "-c", 16, "--chunks", 4]
    assert quantize(checkpoint, tmp_path / "out.gguf", "--target-bpw", 14)["estimated_divergence"] > 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, name: tensors.pop(name), "no sensitivities for blk.0.attn_v.weight"),
        (lambda tensors, name: scale(tensors[name], np.nan), "damaged"),
        (lambda tensors, name: tensors.update({name: Tensor("F32", (8,), bytes(32))}), "another model"),
    ],
)
def test_unusable_sensitivities(source, tmp_path, damage, cause):
    file = read_gguf(source[2])
    file.values.pop("ggkit.hash.xxh3")
    damage(file.tensors, "blk.0.attn_v.weight.grad_sketch")
    flags = ["--imatrix", file.write(tmp_path / "imatrix.gguf"), "--target-bpw", 5]
    assert cause in refusal("quantize", source[0], tmp_path / "out.gguf", *flags)
    assert not (tmp_path / "out.gguf").exists()


def test_a_mix_makes_room_for_a_tensor_that_is_out_of_range(source, tmp_path):
    model = variant(tmp_path / "huge.gguf", lambda tensors: scale(tensors["blk.1.attn_k.weight"], 1e9))
    report = quantize([model, *source[1:]], tmp_path / "out.gguf", "--target-bpw", 6)
    assert [entry["name"] for entry in report["tensors"] if "out_of_range" in entry] == ["blk.1.attn_k.weight"]
    assert types(tmp_path / "out.gguf")["blk.1.attn_k"] == "F32" and 5.8 < report["bits_per_weight"] <= 6


def test_a_matrix_follows_the_output_when_it_is_untied(tmp_path):
    source = calibrated(tmp_path, lambda tensors: tensors.pop("output.weight"))
    for name, flags in ("tied", []), ("untied", ["--untie"]):
        quantize(source, tmp_path / name, "q4_0", "--pure", *flags)
    quantize(source[:1], tmp_path / "plain", "q4_0", "--pure", "--untie")
    tied, untied, plain = (read_gguf(tmp_path / name).tensors for name in ("tied", "untied", "plain"))
    assert untied["output.weight"] == tied["token_embd.weight"] != plain["output.weight"]
    assert untied["token_embd.weight"] == plain["token_embd.weight"]
    assert quantize(source, tmp_path / "mix", "--untie", "--target-bpw", 6)["bits_per_weight"] <= 6


def test_a_damaged_matrix_is_refused(source, tmp_path):
    imatrix = read_gguf(source[2])
    scale(imatrix.tensors["blk.0.attn_q.weight.grad_rows"], 2)
    flags = ["--imatrix", imatrix.write(tmp_path / "damaged.gguf"), "--target-bpw", 6]
    assert "grad_rows does not match" in refusal("quantize", source[0], tmp_path / "out.gguf", *flags)
